//! The table from a receiver index to the peer that may own it.
//!
//! We choose our own indices, so we draw until one falls on a free slot: a lookup is then one load. Slots are never
//! cleared. A stale slot names a peer that no longer has the index, which callers check anyway.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use lanegate_packet::tunnel::TunnelId;

use crate::limits::MAX_PEERS;

/// A peer holds at most two sessions and a handshake, so a quarter of the slots is always free.
const SLOTS_PER_PEER: usize = 4;

/// Only the control plane writes. Clones share the slots.
#[derive(Clone)]
pub struct IndexTable(Arc<[AtomicU32]>);

impl IndexTable {
    pub fn for_peers(peers: usize) -> Self {
        let slots = (peers * SLOTS_PER_PEER).next_power_of_two().max(256);
        Self((0..slots).map(|_| AtomicU32::new(u32::MAX)).collect())
    }

    /// `None` if no number of peers needs a table of this size.
    pub fn with_slots(slots: usize) -> Option<Self> {
        let peers = slots / SLOTS_PER_PEER;
        (slots.is_power_of_two() && peers <= MAX_PEERS).then(|| Self::for_peers(peers))
    }

    pub fn slots(&self) -> usize {
        self.0.len()
    }

    pub fn has_room_for(&self, peers: usize) -> bool {
        peers * SLOTS_PER_PEER <= self.0.len()
    }

    /// Indices that have different slots also have different slots in any larger table.
    #[inline]
    pub fn slot(&self, index: u32) -> usize {
        index as usize & (self.0.len() - 1)
    }

    #[inline]
    pub fn owner(&self, index: u32) -> TunnelId {
        TunnelId(self.0[self.slot(index)].load(Acquire))
    }

    pub fn assign(&self, index: u32, tunnel: TunnelId) {
        self.0[self.slot(index)].store(tunnel.0, Release);
    }
}
