//! The order in which we start handshakes. One core makes about ten thousand initiations a second, so with many dead
//! peers they have to wait, and those for real traffic must not wait behind those for keepalives.

use std::collections::VecDeque;

use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Now, Time};

use super::peer::Peer;
use super::{WireGuardControl, peer_mut};

/// A peer that has left this many initiations unanswered is probably dead.
const SILENT_AFTER: u32 = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    /// Packets wait for the handshake.
    High,
    /// A session needs new keys, or packets wait for a peer that is probably dead.
    Medium,
    /// The handshake is only for a keepalive, or to tell the peer of a restart.
    Low,
}

impl Priority {
    pub fn of(peer: &Peer, now: Time) -> Self {
        let state = peer.shared.lock();
        let has_session = state.snapshot.keypairs.current.as_ref().is_some_and(|it| it.can_send(now));
        match state.staged.has_data() || peer.is_being_called() {
            true if peer.timers.unanswered < SILENT_AFTER => Self::High,
            false if !has_session => Self::Low,
            _ => Self::Medium,
        }
    }
}

/// A tunnel is in each priority's queue at most once. Entries are not removed early: a peer's timers say whether it
/// still needs the initiation.
#[derive(Default)]
pub struct InitiationQueue {
    queues: [VecDeque<TunnelId>; 3],
    /// By tunnel, then by priority.
    is_queued: Vec<[bool; 3]>,
    turn: u8,
}

impl InitiationQueue {
    pub fn is_empty(&self) -> bool {
        self.queues.iter().all(VecDeque::is_empty)
    }

    fn push(&mut self, tunnel: TunnelId, priority: Priority) {
        self.is_queued.resize(self.is_queued.len().max(tunnel.index() + 1), [false; 3]);
        if !std::mem::replace(&mut self.is_queued[tunnel.index()][priority as usize], true) {
            self.queues[priority as usize].push_back(tunnel);
        }
    }

    /// The highest priority goes first. So that none starves, of every 16 turns three are `Medium`'s and one `Low`'s.
    fn pop(&mut self) -> Option<TunnelId> {
        self.turn = (self.turn + 1) % 16;
        let favoured = match self.turn {
            0 => Priority::Low,
            4 | 8 | 12 => Priority::Medium,
            _ => Priority::High,
        };
        [favoured, Priority::High, Priority::Medium, Priority::Low].into_iter().find_map(|priority| {
            let tunnel = self.queues[priority as usize].pop_front()?;
            self.is_queued[tunnel.index()][priority as usize] = false;
            Some(tunnel)
        })
    }
}

impl WireGuardControl {
    /// A peer that is queued already moves up if its priority has risen.
    pub(super) fn queue_initiation(&mut self, tunnel: TunnelId, now: Time) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        peer.timers.is_initiation_queued = true;
        self.initiations.push(tunnel, Priority::of(peer, now));
    }

    pub(super) fn send_next_initiation(&mut self, now: Now) {
        let Some(tunnel) = self.initiations.pop() else { return };
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        if std::mem::take(&mut peer.timers.is_initiation_queued) {
            self.initiate(tunnel, now);
            self.reschedule(tunnel, now.time);
        } else {
            peer.take_call();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_priority_starves_and_none_holds_a_tunnel_twice() {
        let mut queue = InitiationQueue::default();
        for (first, priority) in [(200, Priority::Low), (100, Priority::Medium), (0, Priority::High)] {
            (0..200).for_each(|number| queue.push(TunnelId(first + number / 2), priority));
        }
        let order: Vec<_> = std::iter::from_fn(|| queue.pop()).map(|tunnel| tunnel.0 / 100).collect();
        assert_eq!(order.len(), 300);
        assert_eq!([0, 1, 2].map(|level| order[..64].iter().filter(|it| **it == level).count()), [48, 12, 4]);
    }
}
