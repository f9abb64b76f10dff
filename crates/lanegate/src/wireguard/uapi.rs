//! WireGuard's cross-platform control protocol, which `wg` speaks: its lines, `get` and `set`.

use std::io::{self, BufRead, Read, Write};

use ipnet::IpNet;
use lanegate_packet::tunnel::TunnelId;
use lanegate_wireguard::{PeerStatus, PublicKey, SecretKey};
use rustix::io::Errno;
use zeroize::Zeroizing;

use crate::config::{Endpoint, MAX_PEERS, MAX_PREFIXES};
use crate::resolve::Scopes;
use crate::tunnels::Tunnels;
use crate::wireguard::model::{Model, Peer};
use crate::wireguard::model::{PeerUpdate, PrefixUpdate, Update};

/// No valid line is nearly as long.
const MAX_LINE_LEN: u64 = 16 << 10;

/// Reads `key=value` lines up to an empty one, in bounded memory.
pub struct Lines<R> {
    pub reader: R,
    line: Zeroizing<Vec<u8>>,
}

impl<R: BufRead> Lines<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, line: Zeroizing::new(Vec::with_capacity(256)) }
    }

    /// `None` for the empty line, and for the end of the stream, which some clients send instead.
    pub fn next(&mut self) -> io::Result<Option<&str>> {
        self.line.clear();
        let len = self.reader.by_ref().take(MAX_LINE_LEN).read_until(b'\n', &mut self.line)?;
        if len > 0 && self.line.pop() != Some(b'\n') {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok((!self.line.is_empty()).then(|| str::from_utf8(&self.line).unwrap_or("\u{fffd}")))
    }
}

/// A copy of all that `wg show` prints, so that a slow client can read it while the gateway goes on.
pub struct Snapshot {
    pub private_key: SecretKey,
    pub listen_port: u16,
    pub fwmark: u32,
    pub peers: Vec<(Peer, Vec<IpNet>, PeerStatus)>,
}

impl Model {
    /// The snapshot lacks the UDP port and the mark, which belong to the underlay.
    pub fn snapshot(&self, tunnels: &Tunnels, statuses: Vec<(TunnelId, PeerStatus)>) -> Snapshot {
        let peer =
            |(id, status)| Some((self.peers.get(&id)?.clone(), tunnels.prefixes_of(id).collect(), status));
        let peers = statuses.into_iter().filter_map(peer).collect();
        Snapshot { private_key: self.private_key.clone(), listen_port: 0, fwmark: 0, peers }
    }
}

pub fn secret_hex(key: &SecretKey) -> Zeroizing<String> {
    Zeroizing::new(hex::encode(key.expose()))
}

pub fn write_get(snapshot: &Snapshot, out: &mut impl Write) -> io::Result<()> {
    if snapshot.private_key.is_set() {
        writeln!(out, "private_key={}", *secret_hex(&snapshot.private_key))?;
    }
    if snapshot.listen_port != 0 {
        writeln!(out, "listen_port={}", snapshot.listen_port)?;
    }
    if snapshot.fwmark != 0 {
        writeln!(out, "fwmark={}", snapshot.fwmark)?;
    }
    for (peer, prefixes, status) in &snapshot.peers {
        writeln!(out, "public_key={}", hex::encode(peer.public_key.0))?;
        writeln!(out, "preshared_key={}\nprotocol_version=1", *secret_hex(&peer.preshared_key))?;
        if let Some(path) = status.endpoint {
            writeln!(out, "endpoint={}", path.socket_address())?;
        }
        let handshake = status.last_handshake.unwrap_or_default();
        writeln!(out, "last_handshake_time_sec={}", handshake.as_secs())?;
        writeln!(out, "last_handshake_time_nsec={}", handshake.subsec_nanos())?;
        writeln!(out, "tx_bytes={}\nrx_bytes={}", status.tx_bytes, status.rx_bytes)?;
        writeln!(out, "persistent_keepalive_interval={}", peer.persistent_keepalive)?;
        prefixes.iter().try_for_each(|prefix| writeln!(out, "allowed_ip={prefix}"))?;
    }
    Ok(())
}

fn key_bytes(text: &str) -> Option<Zeroizing<[u8; 32]>> {
    let mut bytes = Zeroizing::new([0; 32]);
    hex::decode_to_slice(text, bytes.as_mut_slice()).ok().map(|()| bytes)
}

fn number<N: std::str::FromStr>(text: &str) -> Option<N> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

/// Reads a whole `set` request, even after an error, because `wg` writes all of it before it reads the reply.
pub fn read_set(lines: &mut Lines<impl BufRead>, scopes: &Scopes) -> io::Result<Result<Update, Errno>> {
    let (mut outcome, mut prefixes) = (Ok(Update::default()), 0);
    while let Some(line) = lines.next()? {
        outcome = outcome.and_then(|mut update: Update| {
            let (key, value) = line.split_once('=').ok_or(Errno::PROTO)?;
            prefixes += usize::from(key == "allowed_ip");
            // `wg syncconf` may remove as much as it adds, so a request may be twice as large as the limits.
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
            let ends_with_port = value.ends_with(|last: char| last.is_ascii_digit());
            let endpoint = value.parse::<Endpoint>().ok().filter(|_| ends_with_port)?;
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
