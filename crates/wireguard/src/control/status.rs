//! What the control plane reports about peers, and about senders that it could not authenticate.

use std::time::Duration;

use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{DropReason, Path, Time};
use serde::{Deserialize, Serialize};

use super::peer::Peer;
use super::{Timestamps, WireGuardControl, peer_mut};
use crate::key::PublicKey;
use crate::one_way::OneWay;

/// How many handshakes must be incomplete to count as a failure. A single one may still be in flight.
const FAILED_ATTEMPTS: u32 = 2;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PeerStatus {
    pub endpoint: Option<Path>,
    /// Since the Unix epoch.
    pub last_handshake: Option<Duration>,
    /// The peer has a session, and has not stopped answering.
    pub is_connected: bool,
    /// The Unix time since which the peer has been sending authenticated data, unless it has fallen silent.
    pub here_since: Option<Duration>,
    /// Never set while the peer is connected.
    pub failure: Option<HandshakeFailure>,
    pub unanswered_initiations: u32,
    pub timestamps: Timestamps,
    pub rx_bytes: u64,
    pub tx_bytes: u64,
    /// Set if data has lately gone only in this direction.
    pub one_way: Option<OneWay>,
}

/// Why handshakes with a peer fail.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum HandshakeFailure {
    /// The peer's initiation was no newer than an earlier one.
    StaleTimestamp,
    /// A response to our initiation did not decrypt.
    BadResponse,
    /// The peer's public key has low order, so no secret can be agreed with it.
    WeakKey,
    /// We answer the peer's initiations, but it never uses the sessions.
    Unconfirmed,
    /// Our initiations get no answer, and nothing shows that the keys are right.
    Unanswered,
    /// Our initiations get no answer from a peer that has answered before.
    Silent,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnknownSender {
    pub path: Path,
    /// Since the Unix epoch.
    pub seen: Duration,
}

/// Unauthenticated senders of handshakes. Only the last of each kind is kept, because anyone can add to them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct UnknownSenders {
    /// A sender whose mac1 was wrong: its handshake was meant for another public key than ours.
    pub wrong_mac1: Option<UnknownSender>,
    /// A sender whose initiation named this static key, which belongs to no peer.
    pub unknown: Option<(UnknownSender, PublicKey)>,
}

impl Peer {
    fn status(&self, now: Time) -> PeerStatus {
        let state = self.shared.lock();
        let unanswered = self.timers.unanswered;
        let has_session = state.snapshot.keypairs.current.as_ref().is_some_and(|it| it.can_send(now));
        let is_connected = has_session && unanswered < FAILED_ATTEMPTS;
        // The timestamp of the peer's last initiation outlives a restart, and it too proves both public keys.
        let has_answered = self.has_connected || self.newest_timestamp.0 != [0; _];
        let no_answer = if has_answered { HandshakeFailure::Silent } else { HandshakeFailure::Unanswered };
        let failure = (self.refusal)
            .or((self.unconfirmed_responses >= FAILED_ATTEMPTS).then_some(HandshakeFailure::Unconfirmed))
            .or((unanswered >= FAILED_ATTEMPTS).then_some(no_answer));
        PeerStatus {
            endpoint: state.snapshot.endpoint,
            last_handshake: self.last_handshake,
            is_connected,
            here_since: self.presence.map(|presence| presence.since),
            failure: failure.filter(|_| !is_connected && !self.is_disabled),
            unanswered_initiations: unanswered,
            timestamps: Timestamps { theirs: self.newest_timestamp.0, ours: self.clock.earliest },
            rx_bytes: self.shared.activity.rx_bytes(),
            tx_bytes: self.shared.activity.tx_bytes(),
            one_way: self.shared.activity.one_way.get(now),
        }
    }
}

impl WireGuardControl {
    pub fn status(&self, tunnel: TunnelId, now: Time) -> Option<PeerStatus> {
        Some(self.peers.get(tunnel.index())?.as_ref()?.status(now))
    }

    pub fn unknown_senders(&self) -> UnknownSenders {
        self.unknown_senders
    }

    /// The peers whose endpoint, handshakes or presence have changed since the last call.
    pub fn take_changed_peers(&mut self, now: Time) -> Vec<(TunnelId, PeerStatus)> {
        let describe = |tunnel: TunnelId| {
            let peer = peer_mut(&mut self.peers, tunnel)?;
            peer.shared.activity.reset_roamed();
            Some((tunnel, peer.status(now)))
        };
        std::mem::take(&mut self.changed).into_iter().filter_map(describe).collect()
    }

    /// Counts staged packets that have waited for a session in vain.
    pub(super) fn count_unsent(&mut self, tunnel: TunnelId, packets: usize) {
        self.drops.add(DropReason::NoSession, packets);
        self.tunnel_drops.add(tunnel, DropReason::NoSession, packets);
    }

    /// Anyone can replay an old message, so the peer counts as changed only if the kind of failure is new.
    pub(super) fn note_refusal(&mut self, tunnel: TunnelId, failure: HandshakeFailure) {
        match failure {
            HandshakeFailure::StaleTimestamp => self.tunnel_drops.add(tunnel, DropReason::StaleTimestamp, 1),
            HandshakeFailure::BadResponse => self.tunnel_drops.add(tunnel, DropReason::BadHandshake, 1),
            _ => {}
        }
        if peer_mut(&mut self.peers, tunnel).is_some_and(|it| it.refusal.replace(failure) != Some(failure)) {
            self.changed.insert(tunnel);
        }
    }
}
