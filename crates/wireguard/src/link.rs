//! What the control plane and the packet threads share about one peer.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};

use lanegate_packet::Path;
use lanegate_packet::cache::prefetch;

use crate::activity::Activity;
use crate::session::Keypairs;
use crate::staged::Staged;

/// What a packet thread keeps a copy of, so that it takes the lock only after a change.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub keypairs: Keypairs,
    pub endpoint: Option<Path>,
    /// The peer has shown that it passes congestion marks on. Without that they would be lost, so the
    /// carrier must not invite them (RFC 6040, section 4.3).
    pub knows_ecn: bool,
}

#[derive(Default)]
pub struct State {
    pub snapshot: Snapshot,
    pub staged: Staged,
}

/// The order is for [`Link::prefetch`].
#[derive(Default)]
#[repr(C)]
pub struct Link {
    version: AtomicU32,
    pub activity: Activity,
    state: Mutex<State>,
}

impl Link {
    /// For reading, and for the staged packets. The snapshot changes through [`Link::update`].
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Snapshot) -> T) -> T {
        let mut state = self.lock();
        self.version.fetch_add(1, Release);
        change(&mut state.snapshot)
    }

    /// All that a packet touches.
    #[inline(always)]
    pub fn prefetch(&self) {
        prefetch::<{ std::mem::offset_of!(Link, activity) + Activity::HOT_LEN }>(
            std::ptr::from_ref(self).cast(),
        );
    }

    /// Stable while the lock is held.
    #[inline]
    pub fn version(&self) -> u32 {
        self.version.load(Acquire)
    }
}
