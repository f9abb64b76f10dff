//! A ring of jobs. One thread loads them, any thread works on them, and one unloads them in the order of
//! their loading. Jobs are swapped in and out, so their memory is used again.

use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{Apart, Mutex, lock};

#[derive(Default)]
struct Slot<T> {
    /// The counters give it one user at a time, so no one ever waits for this lock.
    job: Mutex<T>,
    /// One more than the number of the last job done here.
    done: AtomicUsize,
}

/// Invariant: unloaded <= claimed <= loaded <= unloaded + the number of slots.
pub struct Conveyor<T> {
    slots: Box<[Apart<Slot<T>>]>,
    loaded: Apart<AtomicUsize>,
    claimed: Apart<AtomicUsize>,
    unloaded: Apart<AtomicUsize>,
}

impl<T: Default> Conveyor<T> {
    /// `slots` is a power of two.
    pub fn new(slots: usize) -> Self {
        let (loaded, claimed, unloaded) = Default::default();
        Self { slots: (0..slots).map(|_| Apart::default()).collect(), loaded, claimed, unloaded }
    }
}

impl<T> Conveyor<T> {
    #[inline]
    fn slot(&self, number: usize) -> &Slot<T> {
        &self.slots[number & (self.slots.len() - 1)]
    }

    /// For the loading thread.
    #[inline]
    pub fn len(&self) -> usize {
        self.loaded.load(Relaxed).wrapping_sub(self.unloaded.load(Acquire))
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.len() < self.slots.len()
    }

    /// Leaves a finished job's memory in `job`. There must be room.
    #[inline]
    pub fn load(&self, job: &mut T) {
        assert!(self.has_room());
        let number = self.loaded.load(Relaxed);
        std::mem::swap(&mut *lock(&self.slot(number).job), job);
        self.loaded.store(number.wrapping_add(1), Release);
    }

    #[inline]
    pub fn has_unclaimed(&self) -> bool {
        self.claimed.load(Acquire) != self.loaded.load(Acquire)
    }

    /// Does the oldest job that no other thread has taken, if there is one.
    #[inline]
    pub fn work(&self, work: impl FnOnce(&mut T)) -> bool {
        // Acquiring the last claim keeps us from reading an older `loaded` than its claimer did.
        let claim = |number: usize| (number != self.loaded.load(Acquire)).then(|| number.wrapping_add(1));
        let Ok(number) = self.claimed.fetch_update(Release, Acquire, claim) else { return false };
        let slot = self.slot(number);
        work(&mut lock(&slot.job));
        slot.done.store(number.wrapping_add(1), Release);
        true
    }

    /// For the unloading thread.
    #[inline]
    pub fn has_finished(&self) -> bool {
        let number = self.unloaded.load(Relaxed);
        self.slot(number).done.load(Acquire) == number.wrapping_add(1)
    }

    /// Swaps the oldest job for `empty`, if it is done.
    #[inline]
    pub fn unload(&self, empty: &mut T) -> bool {
        let is_done = self.has_finished();
        if is_done {
            let number = self.unloaded.load(Relaxed);
            std::mem::swap(&mut *lock(&self.slot(number).job), empty);
            self.unloaded.store(number.wrapping_add(1), Release);
        }
        is_done
    }
}
