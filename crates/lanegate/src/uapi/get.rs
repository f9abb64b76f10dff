//! The reply to a `get` request.

use std::io::{self, Write};

use lanegate_wireguard::SecretKey;
use zeroize::Zeroizing;

use crate::gateway::Snapshot;

pub fn secret_hex(key: &SecretKey) -> Zeroizing<String> {
    Zeroizing::new(hex::encode(key.expose()))
}

pub fn write(snapshot: &Snapshot, out: &mut impl Write) -> io::Result<()> {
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
