//! The `set` request. All of it is checked before any of it is applied.

use std::io::{self, BufRead};

use lanegate_wireguard::{PublicKey, SecretKey};
use rustix::io::Errno;
use zeroize::Zeroizing;

use super::lines::Lines;
use crate::config::{Endpoint, MAX_PEERS, MAX_PREFIXES};
use crate::gateway::{PeerUpdate, PrefixUpdate, Update};
use crate::resolve::Scopes;

pub fn key_bytes(text: &str) -> Option<Zeroizing<[u8; 32]>> {
    let mut bytes = Zeroizing::new([0; 32]);
    hex::decode_to_slice(text, bytes.as_mut_slice()).ok().map(|()| bytes)
}

fn number<N: std::str::FromStr>(text: &str) -> Option<N> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

/// Reads to the end even after an error, because `wg` writes all before it reads.
pub fn read(lines: &mut Lines<impl BufRead>, scopes: &Scopes) -> io::Result<Result<Update, Errno>> {
    let (mut outcome, mut prefixes) = (Ok(Update::default()), 0);
    while let Some(line) = lines.next()? {
        outcome = outcome.and_then(|mut update: Update| {
            let (key, value) = line.split_once('=').ok_or(Errno::PROTO)?;
            prefixes += usize::from(key == "allowed_ip");
            // `wg syncconf` may remove as much as it adds.
            let is_bounded = update.peers.len() <= 2 * MAX_PEERS && prefixes <= 2 * MAX_PREFIXES;
            take(&mut update, key, value, scopes).filter(|()| is_bounded).map(|()| update).ok_or(Errno::INVAL)
        });
    }
    Ok(outcome)
}

fn take(update: &mut Update, key: &str, value: &str, scopes: &Scopes) -> Option<()> {
    let secret = || key_bytes(value).map(|bytes| SecretKey::new(&bytes));
    match (update.peers.last_mut(), key, value) {
        (_, "public_key", _) => update.peers.push(PeerUpdate::new(PublicKey(*key_bytes(value)?))),
        (None, "private_key", _) => update.private_key = Some(secret()?),
        (None, "listen_port", _) => update.listen_port = Some(number(value)?),
        (None, "fwmark", _) => update.fwmark = Some(number(value)?),
        (None, "replace_peers", "true") => update.replace_peers = true,
        (Some(peer), "remove", "true") => peer.remove = true,
        (Some(peer), "update_only", "true") => peer.update_only = true,
        (Some(peer), "preshared_key", _) => peer.preshared_key = Some(secret()?),
        (Some(peer), "endpoint", _) => {
            let endpoint = value
                .parse::<Endpoint>()
                .ok()
                .filter(|_| value.ends_with(|last: char| last.is_ascii_digit()))?;
            peer.endpoint = Some(scopes.literal(&endpoint).filter(|_| !endpoint.over_tcp)?.ok()?);
        }
        (Some(peer), "persistent_keepalive_interval", _) => peer.persistent_keepalive = Some(number(value)?),
        (Some(peer), "replace_allowed_ips", "true") => {
            (peer.replace_prefixes, peer.prefixes) = (true, Vec::new())
        }
        (Some(peer), "allowed_ip", _) => {
            // Most peers have one prefix, and there may be a million peers.
            peer.prefixes.reserve_exact(usize::from(peer.prefixes.is_empty()));
            peer.prefixes.push(match value.strip_prefix('-') {
                Some(prefix) => PrefixUpdate::Remove(prefix.parse().ok()?),
                None => PrefixUpdate::Add(value.parse().ok()?),
            });
        }
        (Some(_), "protocol_version", "1") => {}
        _ => return None,
    }
    Some(())
}
