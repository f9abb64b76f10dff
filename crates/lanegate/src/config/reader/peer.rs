//! Collects the peers, and treats repeated peers and repeated prefixes as wg(8) does.

use std::collections::HashMap;
use std::mem::{swap, take};

use ipnet::IpNet;
use lanegate_wireguard::{PublicKey, SecretKey};

use super::{KeyLine, Lines};
use crate::config::problem::Problems;
use crate::config::syntax::Entry;
use crate::config::values::{self, Parsed, Sign};
use crate::config::{Client, MAX_PEERS, MAX_PREFIXES, Peer};

/// A `[Peer]` while it is read. `peer` gets its public key and its prefixes when the section ends.
pub struct PeerDraft<'a> {
    pub peer: Peer,
    pub public_key: Option<PublicKey>,
    /// Each key's name and line, to be read again if the section turns out to repeat an earlier peer.
    pub(super) entries: Vec<(&'static str, Entry<'a>)>,
    /// The items of `AllowedIPs`, each with its line number.
    prefixes: Vec<(Sign, IpNet, u32)>,
    /// `AllowedIPs` has signs, so it edits the list from the peer's earlier sections instead of replacing it.
    keeps_earlier_prefixes: bool,
    /// How many prefixes the file's earlier sections have.
    prefixes_before: usize,
}

pub(super) fn network_of(prefix: IpNet, line: &mut KeyLine) -> IpNet {
    let (network, host) = (prefix.trunc(), IpNet::from(prefix.addr()));
    if prefix != network {
        line.problems
            .warn(line.number, format!("{prefix} means all of {network}; for one address write {host}"));
    }
    network
}

impl PeerDraft<'_> {
    pub fn add_allowed_ips(&mut self, value: &str, line: &mut KeyLine) -> Parsed<()> {
        // The commas are counted first, so that a huge list is refused before it takes memory.
        self.check_prefix_count(value.bytes().filter(|byte| *byte == b',').count(), line.problems)?;
        let prefixes = values::list(value, values::signed_prefix)?;
        self.check_prefix_count(prefixes.len(), line.problems)?;
        if !prefixes.is_empty() {
            self.keeps_earlier_prefixes = prefixes.iter().any(|(sign, _)| *sign != Sign::None);
        }
        for (sign, prefix) in prefixes {
            self.prefixes.push((sign, network_of(prefix, line), line.number as u32));
        }
        Ok(())
    }

    pub fn add_routed_ips(&mut self, value: &str, line: &mut KeyLine) -> Parsed<()> {
        self.check_prefix_count(value.split(',').count(), line.problems)?;
        let prefixes = values::list(value, values::prefix)?;
        self.peer.routed_ips.extend(prefixes.into_iter().map(|prefix| network_of(prefix, line)));
        Ok(())
    }

    fn check_prefix_count(&self, more: usize, problems: &mut Problems) -> Parsed<()> {
        if self.prefixes_before + self.prefixes.len() + self.peer.routed_ips.len() + more > MAX_PREFIXES {
            problems.is_over_limit = true;
            return Err(format!("the limit is {MAX_PREFIXES} prefixes in one file"));
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Peers {
    /// Until `finish`, a peer's `allowed_ips` may still hold prefixes that `owners` gives to another peer.
    peers: Vec<Peer>,
    /// For each peer, the line number of its first `PublicKey`.
    key_lines: Vec<u32>,
    by_key: HashMap<PublicKey, u32>,
    owners: HashMap<IpNet, u32>,
    prefixes_read: usize,
}

impl Peers {
    pub fn draft<'a>(&self) -> PeerDraft<'a> {
        PeerDraft {
            peer: Peer::new(PublicKey([0; 32])),
            public_key: None,
            entries: Vec::new(),
            prefixes: Vec::new(),
            keeps_earlier_prefixes: false,
            prefixes_before: self.prefixes_read,
        }
    }

    pub fn add(&mut self, mut draft: PeerDraft, lines: &Lines, problems: &mut Problems) {
        self.prefixes_read += draft.prefixes.len() + draft.peer.routed_ips.len();
        let line = lines.of(Peer::PublicKey);
        let Some(public_key) = draft.public_key else {
            if !lines.keys.contains_key(Peer::PublicKey) {
                problems.error(line, "this peer has no PublicKey; add it, or remove the section");
            }
            return;
        };
        let at = *self.by_key.entry(public_key).or_insert(self.peers.len() as u32);
        if let Some(earlier) = self.key_lines.get(at as usize) {
            let warning = format!("line {earlier} has the same PublicKey, so this section changes that peer");
            problems.warn(line, warning);
            // Read the section again, this time on top of the earlier peer. Only what the two add up to can fail.
            swap(&mut draft.peer, &mut self.peers[at as usize]);
            draft.entries.retain(|(key, _)| *key != Peer::AllowedIPs);
            for (key, entry) in &take(&mut draft.entries) {
                if let Err(error) =
                    Peer::read(key, &mut draft, &mut KeyLine { entry, number: line, problems })
                {
                    problems.error(line, format!("{key}: with this peer's earlier sections, {error}"));
                    break;
                }
            }
            self.peers[at as usize] = draft.peer;
        } else if self.peers.len() == MAX_PEERS {
            problems.is_over_limit = true;
            return problems.error(lines.header, format!("the limit is {MAX_PEERS} peers"));
        } else {
            self.peers.push(Peer { public_key, ..draft.peer });
            self.key_lines.push(line as u32);
        }

        if !draft.keeps_earlier_prefixes {
            take(&mut self.peers[at as usize].allowed_ips)
                .into_iter()
                .for_each(|prefix| self.release(prefix, at));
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
            let warning = format!("{prefix} goes to peer {winner}, so peer {loser} (line {since}) loses it");
            problems.warn(line, warning);
        }
        self.peers[at as usize].allowed_ips.push(prefix);
    }

    pub fn finish(mut self, private_key: &SecretKey, problems: &mut Problems) -> Vec<Peer> {
        for (at, peer) in (0..).zip(&mut self.peers) {
            let owns = |it: &IpNet| self.owners.get(it) == Some(&at) && self.owners.remove(it).is_some();
            peer.allowed_ips.retain(owns);
            peer.client.take_if(|client| **client == Client::default());
        }
        let line_of = |key: &PublicKey| self.by_key.get(key).map(|&at| self.key_lines[at as usize] as usize);
        let misplaced =
            |secret: &SecretKey| line_of(&PublicKey(*secret.expose())).filter(|_| secret.is_set());
        if let Some(line) = misplaced(private_key) {
            let advice = "put the peer's public key here";
            problems.error(line, format!("this PublicKey is the interface's private key; {advice}"));
        }
        for line in self.peers.iter().filter_map(|peer| misplaced(&peer.preshared_key)) {
            problems.error(line, "this PublicKey is also a PresharedKey; correct one of the two");
        }
        if let Some((own, line)) = private_key.public_key().and_then(|own| Some((own, line_of(&own)?))) {
            problems.warn(line, "this PublicKey is the interface's own, so the peer is ignored");
            self.peers.retain(|peer| peer.public_key != own);
        }
        self.peers.shrink_to_fit();
        self.peers
    }
}
