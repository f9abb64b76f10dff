//! Whether a peer is *here*: it has lately sent authenticated data on a session of ours. An initiation never counts,
//! as it may be a replay of one that another node of a pool has answered.

use std::time::Duration;

use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Now, Time};

use super::peer::Peer;
use super::{WireGuardControl, peer_mut};
use crate::limits::REJECT_AFTER_TIME;

/// Above the 10 s within which a live peer answers our data, and below the 15 s after which our timer calls it.
const RECENT: Duration = Duration::from_secs(13);

#[derive(Clone, Copy)]
pub struct Presence {
    /// When the peer has come, since the Unix epoch.
    pub since: Duration,
    /// It has been heard at this time or later.
    pub heard: Time,
}

impl Presence {
    /// No session outlives this, unless the peer is heard again.
    pub fn deadline(&self) -> Time {
        self.heard + REJECT_AFTER_TIME
    }
}

impl Peer {
    pub fn was_heard_within(&self, span: Duration, now: Time) -> bool {
        self.shared.activity.last_heard.get().is_some_and(|heard| now < heard + span)
    }

    pub fn was_heard_recently(&self, now: Time) -> bool {
        self.was_heard_within(RECENT, now)
    }

    pub fn latest_presence(&self) -> Option<Presence> {
        let heard = self.shared.activity.last_heard.get().unwrap_or_default();
        self.presence.map(|presence| Presence { heard: presence.heard.max(heard), ..presence })
    }

    /// Makes the peer's next data count as a new arrival.
    pub fn await_arrival(&mut self) {
        self.presence = self.latest_presence();
        self.shared.activity.last_heard.forget();
    }
}

impl WireGuardControl {
    pub(super) fn on_arrival(&mut self, tunnel: TunnelId, now: Now) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        // The event may have waited while the sessions were erased, or the tunnel went to another peer.
        if peer.shared.activity.last_heard.get().is_some() {
            peer.presence = Some(Presence { since: now.wall, heard: now.time });
            self.moved.insert(tunnel);
            self.changed.insert(tunnel);
        }
    }

    pub(super) fn on_departure(&mut self, tunnel: TunnelId) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        peer.shared.activity.last_heard.forget();
        if peer.presence.take().is_some() {
            self.moved.insert(tunnel);
            self.changed.insert(tunnel);
        }
    }

    pub(super) fn expire_presence(&mut self, tunnel: TunnelId, now: Time) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        peer.presence = peer.latest_presence();
        if peer.presence.is_some_and(|presence| presence.deadline() <= now) {
            self.on_departure(tunnel);
        }
    }

    /// Up to `most` of the peers that have come or gone since they were last reported, each with the time since which
    /// it is here.
    pub fn take_moved_peers(&mut self, most: usize) -> Vec<(TunnelId, Option<Duration>)> {
        let since = |tunnel: TunnelId| Some(self.peers.get(tunnel.index())?.as_ref()?.presence?.since);
        std::iter::from_fn(|| self.moved.pop_first())
            .take(most)
            .map(|tunnel| (tunnel, since(tunnel)))
            .collect()
    }
}
