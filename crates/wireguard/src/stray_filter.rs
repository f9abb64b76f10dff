//! *Stray data* is a data message for a session that we do not have. From a client's endpoint, it means that the
//! network has moved the client here from another node of a pool.
//!
//! Anyone can send it, so the workers pass on only what this filter lets through.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use lanegate_packet::{Address, Path, Time};

use crate::last_heard::tick;
use crate::limits::MAX_PEERS;

/// A client's address and UDP port, and the service address that it sends to. A second one may lead to another node.
pub type Endpoint = (Address, u16, Address);

pub fn endpoint_of(path: &Path) -> Endpoint {
    (path.remote, path.port, path.local)
}

/// Each slot stands for the endpoints with one hash. It is zero if no client has had any of them, and otherwise has the
/// tick from which the next report may be made.
#[derive(Clone)]
pub struct StrayFilter {
    slots: Arc<[AtomicU32]>,
    hasher: RandomState,
}

impl StrayFilter {
    pub fn new() -> Self {
        Self { slots: (0..MAX_PEERS).map(|_| AtomicU32::new(0)).collect(), hasher: RandomState::new() }
    }

    fn slot(&self, endpoint: Endpoint) -> &AtomicU32 {
        &self.slots[self.hasher.hash_one(endpoint) as usize % self.slots.len()]
    }

    /// Lets stray data from the endpoint be reported.
    pub fn admit(&self, endpoint: Endpoint) {
        self.slot(endpoint).fetch_max(1, Relaxed);
    }

    /// If this returns true, the slot reports nothing more until [`Self::release`], which bounds the event queue.
    pub fn claim(&self, endpoint: Endpoint, now: Time, is_within_rate: impl FnOnce() -> bool) -> bool {
        let (slot, is_open) = (self.slot(endpoint), |earliest| (1..=tick(now)).contains(&earliest));
        let earliest = slot.load(Relaxed);
        is_open(earliest)
            && is_within_rate()
            && slot.compare_exchange(earliest, u32::MAX, Relaxed, Relaxed).is_ok()
    }

    pub fn release(&self, endpoint: Endpoint, now: Time) {
        self.slot(endpoint).store(tick(now) + 1, Relaxed);
    }
}
