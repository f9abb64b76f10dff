//! From any thread to one. The lock is taken once for a batch, and not at all to find the box empty.

use std::collections::VecDeque;

use crate::sync::atomic::{AtomicBool, Ordering};
use crate::sync::{Apart, Mutex, lock};

pub struct Mailbox<T> {
    items: Mutex<VecDeque<T>>,
    /// Written under the lock.
    has_items: Apart<AtomicBool>,
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self { items: Mutex::new(VecDeque::new()), has_items: Apart::default() }
    }
}

impl<T> Mailbox<T> {
    /// The receiver sees all that one call adds at once. An item stays in `items` if the box already holds
    /// its `limit`.
    pub fn post(&self, items: &mut Vec<T>, limit: impl Fn(&T) -> usize) {
        let mut held = lock(&self.items);
        let mut count = held.len();
        held.extend(items.extract_if(.., |item| {
            let fits = count < limit(item);
            count += usize::from(fits);
            fits
        }));
        self.has_items.store(count > 0, Ordering::Relaxed);
    }

    #[inline]
    pub fn has_items(&self) -> bool {
        self.has_items.load(Ordering::Relaxed)
    }

    /// Swaps all that waits for `empty`, unless that still holds something.
    #[inline]
    pub fn take(&self, empty: &mut VecDeque<T>) {
        if empty.is_empty() && self.has_items() {
            let mut held = lock(&self.items);
            self.has_items.store(false, Ordering::Relaxed);
            std::mem::swap(&mut *held, empty);
        }
    }
}
