//! For the benchmark only: numbers each packet under a lock, so that it can show what that costs.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, PoisonError};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClassicLock {
    Mutex,
    Spin,
}

/// A session's.
#[derive(Default)]
pub struct Locks {
    mutex: Mutex<()>,
    is_taken: AtomicBool,
}

impl Locks {
    #[inline]
    pub fn hold<T>(&self, kind: ClassicLock, work: impl FnOnce() -> T) -> T {
        if kind == ClassicLock::Mutex {
            let _guard = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
            return work();
        }
        while self.is_taken.swap(true, Acquire) {
            while self.is_taken.load(Relaxed) {
                std::hint::spin_loop();
            }
        }
        let outcome = work();
        self.is_taken.store(false, Release);
        outcome
    }
}
