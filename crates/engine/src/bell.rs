//! Wakes a thread that sleeps, and costs no system call while it does not.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::sync::Apart;
use crate::sync::atomic::{AtomicBool, Ordering, fence};

/// Once raised, it ends the current sleep or the next.
pub trait Alarm {
    fn raise(&self);
}

pub struct EventAlarm(OwnedFd);

impl Alarm for EventAlarm {
    fn raise(&self) {
        // It can fail only when the counter is full, and then it is raised already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

pub struct Bell<A = EventAlarm> {
    is_asleep: Apart<AtomicBool>,
    alarm: A,
}

impl<A: Alarm> Bell<A> {
    pub fn with_alarm(alarm: A) -> Self {
        Self { is_asleep: Apart::default(), alarm }
    }

    /// Call it after making work visible. Returns whether the thread slept.
    #[inline]
    pub fn ring(&self) -> bool {
        // With the fence in `sleep_unless`: either the sleeper sees the work, or we see the sleeper.
        fence(Ordering::SeqCst);
        let slept = self.is_asleep.load(Ordering::Relaxed)
            && self.is_asleep.compare_exchange(true, false, Ordering::Relaxed, Ordering::Relaxed).is_ok();
        if slept {
            self.alarm.raise();
        }
        slept
    }

    /// Runs `sleep`, which must end when the alarm is raised, unless there is work.
    pub fn sleep_unless<T>(&self, has_work: impl FnOnce() -> bool, sleep: impl FnOnce(&A) -> T) -> Option<T> {
        self.is_asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let outcome = (!has_work()).then(|| sleep(&self.alarm));
        self.is_asleep.store(false, Ordering::Relaxed);
        outcome
    }
}

impl Bell {
    pub fn new() -> io::Result<Self> {
        Ok(Self::with_alarm(EventAlarm(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }
}

impl EventAlarm {
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    pub fn silence(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}
