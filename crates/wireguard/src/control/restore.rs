//! Restores what an earlier run of the gateway saved about a peer. That never includes a key or a counter.

use std::time::Duration;

use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Path, Time};
use serde::{Deserialize, Serialize};

use super::peer::Peer;
use super::timestamp::Timestamp;
use super::{WireGuardControl, peer_mut};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timestamps {
    /// The timestamp of the peer's newest initiation, in TAI64N. Older initiations are replays.
    pub theirs: [u8; 12],
    /// The earliest timestamp that our next initiation may carry, since the Unix epoch.
    pub ours: Duration,
}

impl Timestamps {
    pub fn is_theirs_far_ahead_of(&self, wall: Duration) -> bool {
        Timestamp(self.theirs).is_far_ahead_of(wall)
    }
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedPeer {
    pub timestamps: Timestamps,
    /// This endpoint is tried first, and then in turn with the one that the peer has already, until one answers.
    pub endpoint: Option<Path>,
    /// Start a handshake: the peer may still use a session that we have lost, and would notice only after 15 seconds.
    pub needs_handshake: bool,
}

impl Peer {
    pub fn raise_timestamps(&mut self, saved: &Timestamps) {
        self.newest_timestamp = self.newest_timestamp.max(Timestamp(saved.theirs));
        self.clock.earliest = self.clock.earliest.max(saved.ours);
    }
}

impl WireGuardControl {
    pub fn restore_peer(&mut self, tunnel: TunnelId, saved: &SavedPeer, now: Time) {
        let endpoint = saved.endpoint.map(|path| self.sources.fill_in(path));
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        peer.raise_timestamps(&saved.timestamps);
        if peer.shared.lock().snapshot.keypairs.iter().next().is_some() {
            return;
        }
        if let Some(path) = endpoint {
            let earlier = peer.shared.update(|snapshot| snapshot.endpoint.replace(path));
            peer.fallback = peer.fallback.take().or(earlier.map(Box::new));
        }
        peer.needs_handshake |= saved.needs_handshake;
        self.recognise_endpoint(tunnel, now);
        self.resume(tunnel, now);
    }
}
