//! What a gateway may know of a peer from an earlier run. It holds no key and no counter.

use std::time::Duration;

use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Path, Time};
use serde::{Deserialize, Serialize};

use super::timestamp::Timestamp;
use super::{WireGuardControl, peer_mut};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timestamps {
    /// Of the peer's newest initiation, in TAI64N. Older ones are replays.
    pub theirs: [u8; 12],
    /// The earliest that our next initiation may bear, since the Unix epoch.
    pub ours: Duration,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedPeer {
    pub timestamps: Timestamps,
    /// It is tried first, and then in turn with the endpoint that the peer has already, until one answers.
    pub endpoint: Option<Path>,
    /// The peer may still use a session that we have lost, and would notice only after 15 seconds.
    pub needs_call: bool,
}

impl WireGuardControl {
    pub fn restore_peer(&mut self, tunnel: TunnelId, memory: &SavedPeer, now: Time) {
        let endpoint = memory.endpoint.map(|path| self.sources.complete(path));
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        peer.newest_timestamp = peer.newest_timestamp.max(Timestamp(memory.timestamps.theirs));
        peer.clock.earliest = peer.clock.earliest.max(memory.timestamps.ours);
        if peer.link.lock().snapshot.keypairs.iter().next().is_some() {
            return;
        }
        if let Some(path) = endpoint {
            let earlier = peer.link.update(|shared| shared.endpoint.replace(path));
            peer.fallback = peer.fallback.take().or(earlier.map(Box::new));
        }
        peer.needs_call |= memory.needs_call;
        self.resume(tunnel, now);
    }
}
