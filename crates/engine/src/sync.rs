//! What the hand-overs between threads are built from. In the unit tests these are loom's, which tries
//! every interleaving.

use std::ops::Deref;
use std::sync::PoisonError;
#[cfg(not(test))]
pub use std::sync::{Condvar, Mutex, MutexGuard, atomic};

#[cfg(test)]
pub use loom::sync::{Condvar, Mutex, MutexGuard, atomic};

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// On cache lines of its own, so that writing it does not slow the readers of its neighbours.
#[derive(Default)]
#[repr(align(128))]
pub struct Apart<T>(pub T);

impl<T> Deref for Apart<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}
