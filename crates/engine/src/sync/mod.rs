//! The structures through which threads pass work to each other. The unit tests build them from loom's mutexes and
//! atomics, to check them under a bounded set of interleavings.

mod doorbell;
mod inbox;
mod job_ring;
#[cfg(test)]
mod loom_tests;
mod mailbox;

use std::ops::Deref;
use std::sync::PoisonError;
#[cfg(not(test))]
pub use std::sync::{Condvar, Mutex, MutexGuard, atomic};

#[cfg(test)]
pub use loom::sync::{Condvar, Mutex, MutexGuard, atomic};

pub use self::doorbell::{Doorbell, EventFd};
pub use self::inbox::{Inbox, MAX_MESSAGES, Work};
pub use self::job_ring::JobRing;
pub use self::mailbox::Mailbox;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A value on cache lines of its own, which prevents false sharing with what lies beside it.
#[derive(Default)]
#[repr(align(128))]
pub struct CachePadded<T>(pub T);

impl<T> Deref for CachePadded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}
