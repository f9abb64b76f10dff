//! The keys of `[Peer]`, and what wg(8) makes of repeated peers and prefixes.

use std::collections::HashMap;

use ipnet::IpNet;
use lanegate_router::Policy;
use lanegate_wireguard::{PublicKey, SecretKey};

use super::Lines;
use crate::config::keys::Key;
use crate::config::problem::Problems;
use crate::config::values::{self, Parsed, Sign};
use crate::config::{Endpoint, MAX_PEERS, MAX_PREFIXES, Peer, role_values};

#[derive(Default)]
pub struct PeerDraft {
    public_key: Option<PublicKey>,
    name: Option<Box<str>>,
    preshared_key: Option<SecretKey>,
    endpoint: Option<Endpoint>,
    persistent_keepalive: Option<u16>,
    /// Each with its line.
    prefixes: Vec<(Sign, IpNet, u32)>,
    keeps_earlier_prefixes: bool,
    policy: Option<Box<Policy>>,
}

impl PeerDraft {
    pub fn set(
        &mut self,
        key: Key,
        value: &str,
        line: usize,
        peers: &mut Peers,
        problems: &mut Problems,
    ) -> Parsed<()> {
        match key {
            Key::PublicKey => self.public_key = Some(values::key(value)?),
            Key::Name => self.name = Some(values::name(value)?.into()),
            Key::PresharedKey => self.preshared_key = Some(values::key(value)?),
            Key::Endpoint => self.endpoint = Some(value.parse()?),
            Key::PersistentKeepalive => self.persistent_keepalive = Some(values::keepalive(value)?),
            Key::Permit | Key::Deny | Key::RateLimit => {
                role_values::set_policy(self.policy.get_or_insert_default(), key, value)?
            }
            Key::AllowedIPs => {
                peers.check_prefix_count(value.bytes().filter(|byte| *byte == b',').count())?;
                let prefixes = values::list(value, values::signed_prefix)?;
                peers.check_prefix_count(prefixes.len())?;
                peers.prefixes_read += prefixes.len();
                if !prefixes.is_empty() {
                    self.keeps_earlier_prefixes = prefixes.iter().any(|(sign, _)| *sign != Sign::None);
                }
                for (sign, prefix) in prefixes {
                    if prefix != prefix.trunc() {
                        let (network, host) = (prefix.trunc(), IpNet::from(prefix.addr()));
                        problems.warn(
                            line,
                            format!("{prefix} means all of {network}; for one address write {host}"),
                        );
                    }
                    self.prefixes.push((sign, prefix.trunc(), line as u32));
                }
            }
            _ => unreachable!("{key:?} is no key of [Peer]"),
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Peers {
    /// A peer's list may hold prefixes that it has since lost; `owners` is the truth until the end.
    peers: Vec<Peer>,
    key_lines: Vec<u32>,
    by_key: HashMap<PublicKey, u32>,
    owners: HashMap<IpNet, u32>,
    prefixes_read: usize,
    pub is_over_limit: bool,
}

impl Peers {
    fn check_prefix_count(&mut self, more: usize) -> Parsed<()> {
        self.is_over_limit |= self.prefixes_read + more > MAX_PREFIXES;
        if self.is_over_limit {
            Err(format!("the limit is {MAX_PREFIXES} prefixes in one file"))
        } else {
            Ok(())
        }
    }

    pub fn add(&mut self, draft: PeerDraft, lines: &Lines, problems: &mut Problems) {
        let line = lines.of(Key::PublicKey);
        let Some(public_key) = draft.public_key else {
            if lines.find(Key::PublicKey).is_none() {
                problems.error(line, "this peer has no PublicKey; add it, or remove the section");
            }
            return;
        };
        let at = *self.by_key.entry(public_key).or_insert(self.peers.len() as u32);
        if let Some(earlier) = self.key_lines.get(at as usize) {
            problems.warn(
                line,
                format!("line {earlier} has the same PublicKey, so this section changes that peer"),
            );
        } else if self.peers.len() == MAX_PEERS {
            self.is_over_limit = true;
            return problems.error(lines.header, format!("the limit is {MAX_PEERS} peers"));
        } else {
            self.peers.push(Peer::new(public_key));
            self.key_lines.push(line as u32);
        }

        let peer = &mut self.peers[at as usize];
        peer.name = draft.name.or(peer.name.take());
        peer.endpoint = draft.endpoint.or(peer.endpoint.take());
        peer.persistent_keepalive = draft.persistent_keepalive.unwrap_or(peer.persistent_keepalive);
        if let Some(more) = draft.policy {
            let policy = peer.policy.get_or_insert_default();
            policy.permit.extend(more.permit);
            policy.deny.extend(more.deny);
            policy.bits_per_second = more.bits_per_second.or(policy.bits_per_second);
        }
        if let Some(key) = draft.preshared_key {
            peer.preshared_key = key;
        }
        if !draft.keeps_earlier_prefixes {
            std::mem::take(&mut peer.allowed_ips).into_iter().for_each(|prefix| self.release(prefix, at));
        }
        self.peers[at as usize].allowed_ips.reserve_exact(draft.prefixes.len());
        for (sign, prefix, line) in draft.prefixes {
            match sign {
                Sign::Remove => self.release(prefix, at),
                Sign::None | Sign::Add => self.claim(prefix, at, line as usize, problems),
            }
        }
    }

    fn release(&mut self, prefix: IpNet, at: u32) {
        if self.owners.get(&prefix) == Some(&at) {
            self.owners.remove(&prefix);
        }
    }

    fn claim(&mut self, prefix: IpNet, at: u32, line: usize, problems: &mut Problems) {
        if let Some(earlier) = self.owners.insert(prefix, at).filter(|earlier| *earlier != at) {
            let [loser, winner] = [earlier, at].map(|at| self.peers[at as usize].label());
            let since = self.key_lines[earlier as usize];
            problems.warn(
                line,
                format!("{prefix} goes to peer {winner}, so peer {loser} (line {since}) loses it"),
            );
        }
        self.peers[at as usize].allowed_ips.push(prefix);
    }

    pub fn finish(mut self, private_key: &SecretKey, problems: &mut Problems) -> Vec<Peer> {
        for (at, peer) in (0..).zip(&mut self.peers) {
            let owners = &mut self.owners;
            peer.allowed_ips
                .retain(|prefix| owners.get(prefix) == Some(&at) && owners.remove(prefix).is_some());
        }
        let find = |key: &PublicKey| {
            self.by_key.get(key).map(|&at| (at as usize, self.key_lines[at as usize] as usize))
        };
        if let Some((_, line)) = find(&PublicKey(*private_key.expose())).filter(|_| private_key.is_set()) {
            problems
                .error(line, "this PublicKey is the interface's private key; put the peer's public key here");
        }
        for secret in self.peers.iter().map(|peer| &peer.preshared_key).filter(|key| key.is_set()) {
            if let Some((_, line)) = find(&PublicKey(*secret.expose())) {
                problems.error(line, "this PublicKey is also a PresharedKey; correct one of the two");
            }
        }
        if let Some((at, line)) = private_key.public_key().as_ref().and_then(find) {
            problems.warn(line, "this PublicKey is the interface's own, so the peer is ignored");
            self.peers.remove(at);
        }
        self.peers.shrink_to_fit();
        self.peers
    }
}
