//! The state of one peer that the control plane and the workers share.

use std::sync::atomic::Ordering::{Acquire, Release};

use lanegate_packet::Path;

use super::activity::Activity;
use super::sync::{AtomicU32, Mutex, MutexGuard, lock};
use crate::session::Keypairs;
use crate::staged::Staged;

/// The part that each worker caches, so that it takes the lock only after a change.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub keypairs: Keypairs,
    pub endpoint: Option<Path>,
    /// The peer has shown that it propagates ECN congestion marks. Until then the outer header must not be ECN-capable,
    /// because the marks would be lost (RFC 6040, section 4.3).
    pub supports_ecn: bool,
}

#[derive(Default)]
pub struct LockedState {
    pub snapshot: Snapshot,
    pub staged: Staged,
}

/// The fields that a packet touches come first, in one cache line.
#[derive(Default)]
#[repr(C, align(64))]
pub struct SharedPeer {
    version: AtomicU32,
    pub activity: Activity,
    state: Mutex<LockedState>,
}

// Loom's atomics are larger than the real ones.
#[cfg(not(test))]
const _: () = assert!(std::mem::offset_of!(SharedPeer, activity) + Activity::HOT_LEN <= 64);

impl SharedPeer {
    /// For reading, and for staging packets. Change the snapshot only through [`SharedPeer::update`].
    pub fn lock(&self) -> MutexGuard<'_, LockedState> {
        lock(&self.state)
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Snapshot) -> T) -> T {
        let mut state = self.lock();
        self.version.fetch_add(1, Release);
        change(&mut state.snapshot)
    }

    /// Counts the updates of the snapshot. It does not change while the lock is held.
    #[inline]
    pub fn version(&self) -> u32 {
        self.version.load(Acquire)
    }
}
