//! An ordered ring of jobs. One thread submits them, any thread runs them, and one collects them in the order of
//! submission. Jobs are swapped in and out, so that their memory is reused.

use super::atomic::AtomicUsize;
use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::{CachePadded, Mutex, lock};

#[derive(Default)]
struct Slot<T> {
    /// The ring's counters give a slot to one thread at a time, so no thread ever waits for this lock.
    job: Mutex<T>,
    /// One more than the number of the last job that was finished in this slot.
    done: AtomicUsize,
}

/// Invariant: collected <= claimed <= submitted <= collected + the number of slots.
pub struct JobRing<T> {
    slots: Box<[CachePadded<Slot<T>>]>,
    submitted: CachePadded<AtomicUsize>,
    claimed: CachePadded<AtomicUsize>,
    collected: CachePadded<AtomicUsize>,
}

impl<T: Default> JobRing<T> {
    /// `slots` is a power of two.
    pub fn new(slots: usize) -> Self {
        Self {
            slots: (0..slots).map(|_| CachePadded::default()).collect(),
            submitted: CachePadded::default(),
            claimed: CachePadded::default(),
            collected: CachePadded::default(),
        }
    }
}

impl<T> JobRing<T> {
    #[inline]
    fn slot(&self, number: usize) -> &Slot<T> {
        &self.slots[number & (self.slots.len() - 1)]
    }

    /// The number of jobs submitted and not yet collected. Only the submitting thread may rely on it.
    #[inline]
    pub fn len(&self) -> usize {
        self.submitted.load(Relaxed).wrapping_sub(self.collected.load(Acquire))
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.len() < self.slots.len()
    }

    /// Swaps `job` for an empty one. The ring must have room.
    #[inline]
    pub fn submit(&self, job: &mut T) {
        assert!(self.has_room());
        let number = self.submitted.load(Relaxed);
        std::mem::swap(&mut *lock(&self.slot(number).job), job);
        self.submitted.store(number.wrapping_add(1), Release);
    }

    #[inline]
    pub fn has_unclaimed(&self) -> bool {
        self.claimed.load(Acquire) != self.submitted.load(Acquire)
    }

    /// Runs the oldest job that no other thread has claimed. Returns whether there was one.
    #[inline]
    pub fn run_next(&self, work: impl FnOnce(&mut T)) -> bool {
        // Acquiring the last claim keeps us from reading an older `submitted` than its claimer did.
        let claim = |number: usize| (number != self.submitted.load(Acquire)).then(|| number.wrapping_add(1));
        let Ok(number) = self.claimed.fetch_update(Release, Acquire, claim) else { return false };
        let slot = self.slot(number);
        work(&mut lock(&slot.job));
        slot.done.store(number.wrapping_add(1), Release);
        true
    }

    /// Whether the oldest job is finished. Only the collecting thread may rely on it.
    #[inline]
    pub fn has_finished(&self) -> bool {
        let number = self.collected.load(Relaxed);
        self.slot(number).done.load(Acquire) == number.wrapping_add(1)
    }

    /// Swaps the oldest job for `empty`, if it is finished.
    #[inline]
    pub fn collect(&self, empty: &mut T) -> bool {
        let is_done = self.has_finished();
        if is_done {
            let number = self.collected.load(Relaxed);
            std::mem::swap(&mut *lock(&self.slot(number).job), empty);
            self.collected.store(number.wrapping_add(1), Release);
        }
        is_done
    }
}
