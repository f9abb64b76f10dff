//! Wakes a thread that sleeps. Ringing a thread that is awake costs no system call.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use super::CachePadded;
use super::atomic::{AtomicBool, Ordering, fence};

/// Ends a thread's present sleep, or else its next one.
pub trait Waker {
    fn wake(&self);
}

pub struct EventFd(OwnedFd);

impl Waker for EventFd {
    fn wake(&self) {
        // The write fails only if the counter is full, and then the descriptor is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

pub struct Doorbell<A = EventFd> {
    is_asleep: CachePadded<AtomicBool>,
    waker: A,
}

impl<A: Waker> Doorbell<A> {
    pub fn with_waker(waker: A) -> Self {
        Self { is_asleep: CachePadded::default(), waker }
    }

    /// Call this after making work visible to the thread. Returns whether the thread was asleep.
    #[inline]
    pub fn ring(&self) -> bool {
        // Pairs with the fence in `sleep_unless`: either the sleeper sees the work, or we see the sleeper.
        fence(Ordering::SeqCst);
        let slept = self.is_asleep.load(Ordering::Relaxed)
            && self.is_asleep.compare_exchange(true, false, Ordering::Relaxed, Ordering::Relaxed).is_ok();
        if slept {
            self.waker.wake();
        }
        slept
    }

    /// Runs `sleep` unless there is work. `sleep` must return when its argument's `wake` is called.
    pub fn sleep_unless<T>(&self, has_work: impl FnOnce() -> bool, sleep: impl FnOnce(&A) -> T) -> Option<T> {
        self.is_asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let outcome = (!has_work()).then(|| sleep(&self.waker));
        self.is_asleep.store(false, Ordering::Relaxed);
        outcome
    }
}

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        Ok(Self::with_waker(EventFd(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }
}

impl EventFd {
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    pub fn reset(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}
