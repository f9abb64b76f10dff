//! A queue from many threads to one. Its lock is taken once for a batch, and not at all to find it empty.

use std::collections::VecDeque;

use super::atomic::{AtomicBool, Ordering};
use super::{CachePadded, Mutex, lock};

pub struct Mailbox<T> {
    items: Mutex<VecDeque<T>>,
    /// Whether `items` has any. It is written only under the lock.
    has_items: CachePadded<AtomicBool>,
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self { items: Mutex::new(VecDeque::new()), has_items: CachePadded::default() }
    }
}

impl<T> Mailbox<T> {
    /// The receiver sees all that one call adds at once. An item is refused, and stays in `items`, if the mailbox
    /// already holds as many as `limit` gives for that item.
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

    /// Moves all items into `empty`. Does nothing while `empty` still has items from the last call.
    #[inline]
    pub fn take(&self, empty: &mut VecDeque<T>) {
        if empty.is_empty() && self.has_items() {
            let mut held = lock(&self.items);
            self.has_items.store(false, Ordering::Relaxed);
            std::mem::swap(&mut *held, empty);
        }
    }
}
