//! Whether other workers may update a peer's counters and replay window too.
//!
//! With many peers nearly every packet of a batch is for another peer, and an atomic read-modify-write for each would
//! cost as much as encrypting a short one. A gateway with one worker can do without, as the control plane only
//! reads these values.

use std::sync::atomic::Ordering::Relaxed;

use super::sync::AtomicU64;

#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    OnlyWorker,
    SeveralWorkers,
}

impl Sharing {
    #[inline(always)]
    pub fn add(self, counter: &AtomicU64, amount: u64) {
        match self {
            Self::OnlyWorker => counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed),
            Self::SeveralWorkers => _ = counter.fetch_add(amount, Relaxed),
        }
    }

    /// Returns the earlier value, unless `change` refuses.
    #[inline(always)]
    pub fn update(self, counter: &AtomicU64, change: impl Fn(u64) -> Option<u64>) -> Option<u64> {
        if self == Self::SeveralWorkers {
            return counter.fetch_update(Relaxed, Relaxed, change).ok();
        }
        let earlier = counter.load(Relaxed);
        counter.store(change(earlier)?, Relaxed);
        Some(earlier)
    }
}
