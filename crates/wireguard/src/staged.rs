//! Staged packets: those that wait for a handshake. They are copies, so they hold no receive buffer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The limit for one peer. Beyond it, the oldest packet is dropped.
const MAX_PACKETS: usize = 128;
/// The limit for all peers together. Beyond it, a peer's older packets make room, or the new one is dropped.
const MAX_BYTES: usize = 32 << 20;
/// What a packet costs besides its bytes, roughly.
const OVERHEAD: usize = 64;

/// Counts the bytes staged for all peers, against [`MAX_BYTES`].
#[derive(Clone, Default)]
pub struct Budget(Arc<AtomicUsize>);

pub struct StagedPacket {
    /// Empty for a keepalive.
    pub bytes: Box<[u8]>,
    pub ecn: u8,
    /// True also for a keepalive that stands in for a packet for which the budget had no room.
    is_data: bool,
    /// Only the worker that staged a packet sends it, so that its later packets cannot overtake. `None` is any worker.
    worker: Option<u32>,
    budget: Budget,
}

impl StagedPacket {
    fn waits_for(&self, worker: u32) -> bool {
        self.worker.is_none_or(|stager| stager == worker)
    }
}

impl Drop for StagedPacket {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes.len() + OVERHEAD, Relaxed);
    }
}

#[derive(Default)]
pub struct Staged(VecDeque<StagedPacket>);

impl Staged {
    /// Returns how many packets were lost to make room. A keepalive always finds room.
    pub fn push(&mut self, mut bytes: &[u8], ecn: u8, worker: Option<u32>, budget: &Budget) -> usize {
        let (mut lost, is_data) = (0, !bytes.is_empty());
        while self.0.len() >= MAX_PACKETS
            || (!bytes.is_empty() && budget.0.load(Relaxed) + bytes.len() > MAX_BYTES)
        {
            match self.0.pop_front() {
                Some(oldest) => lost += usize::from(!oldest.bytes.is_empty()),
                // Other peers, maybe dead ones, have taken the budget. This peer's handshake must still count as
                // urgent.
                None => (lost, bytes) = (lost + 1, &[]),
            }
        }
        budget.0.fetch_add(bytes.len() + OVERHEAD, Relaxed);
        self.0.push_back(StagedPacket { bytes: bytes.into(), ecn, is_data, worker, budget: budget.clone() });
        lost
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn packets(&self) -> impl Iterator<Item = &StagedPacket> {
        self.0.iter()
    }

    /// Whether more than a keepalive waits.
    pub fn has_data(&self) -> bool {
        self.0.iter().any(|packet| packet.is_data)
    }

    pub fn waits_for(&self, worker: u32) -> bool {
        self.0.iter().any(|packet| packet.waits_for(worker))
    }

    pub fn take(&mut self, worker: u32) -> VecDeque<StagedPacket> {
        let taken;
        (taken, self.0) = std::mem::take(&mut self.0).into_iter().partition(|it| it.waits_for(worker));
        taken
    }

    /// Returns how many packets were lost.
    pub fn clear(&mut self) -> usize {
        std::mem::take(&mut self.0).iter().filter(|packet| !packet.bytes.is_empty()).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_peers_together_stay_within_the_budget() {
        let budget = Budget::default();
        let mut peers: Vec<_> = (0..10).map(|_| Staged::default()).collect();
        let lost: usize = (0..1000).map(|n| peers[n / 100].push(&[0; 60_000], 0, None, &budget)).sum();
        assert!(peers.iter().all(Staged::has_data), "also those for whom there was no room");
        let kept: usize = peers.iter_mut().map(Staged::clear).sum();
        assert_eq!((kept, lost), (MAX_BYTES / (60_000 + OVERHEAD), 1000 - kept));
        assert_eq!(budget.0.load(Relaxed), 0);
    }
}
