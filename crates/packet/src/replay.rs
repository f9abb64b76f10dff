//! The replay window: which counters a session has received, as a ring of bits (RFC 6479).

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

const WORDS: u64 = 128;
/// How far a counter may lag the highest. One word of the ring is always partly ahead, and does not count.
pub const WINDOW_LEN: u64 = (WORDS - 1) * 64;
/// No counter from here on is accepted, so that the window never wraps.
pub const COUNTER_LIMIT: u64 = u64::MAX - (1 << 13);

/// The words are atomic only so that they need no lock when there is one worker. Packets in order touch just `highest`
/// and `newest`.
#[repr(C)]
pub struct ReplayWindow {
    highest: AtomicU64,
    /// The word that holds the bit of `highest`. It is outside the ring.
    newest: AtomicU64,
    older: Box<[AtomicU64; WORDS as usize]>,
    lock: Mutex<()>,
}

impl Default for ReplayWindow {
    fn default() -> Self {
        let older = Box::new([const { AtomicU64::new(0) }; _]);
        Self { highest: 0.into(), newest: 0.into(), older, lock: Mutex::new(()) }
    }
}

impl ReplayWindow {
    /// `is_shared` says that other threads may open the window too.
    #[inline(always)]
    pub fn open(&self, is_shared: bool) -> OpenWindow<'_> {
        OpenWindow { window: self, _guard: is_shared.then(|| crate::lock(&self.lock)) }
    }

    /// The highest counter that has been accepted.
    #[inline]
    pub fn highest(&self) -> u64 {
        self.highest.load(Relaxed)
    }

    /// The words of the window, from the newest back.
    fn words(&self) -> impl Iterator<Item = &AtomicU64> {
        let older = (0..self.highest.load(Relaxed) / 64).rev().take(WORDS as usize - 1);
        std::iter::once(&self.newest).chain(older.map(|word| self.in_ring(word)))
    }

    /// The words from the newest back to the oldest that has a gap, so after traffic without loss there is one.
    pub fn export(&self) -> Vec<u64> {
        let gaps = self.words().enumerate().filter(|(_, word)| word.load(Relaxed) != u64::MAX);
        let len = gaps.last().map_or(0, |(at, _)| at + 1);
        self.words().take(len).map(|word| word.load(Relaxed)).collect()
    }

    pub fn import(&self, highest: u64, words: &[u64]) {
        self.highest.store(highest, Relaxed);
        let bits = words.iter().copied().chain(std::iter::repeat(u64::MAX));
        self.words().zip(bits).for_each(|(word, bits)| word.store(bits, Relaxed));
    }
}

/// A replay window that no other thread uses meanwhile.
pub struct OpenWindow<'a> {
    window: &'a ReplayWindow,
    _guard: Option<MutexGuard<'a, ()>>,
}

impl OpenWindow<'_> {
    /// Records the counter of an authentic message. False if it was seen before, or is too old to tell.
    #[inline(always)]
    pub fn accept(&mut self, counter: u64) -> bool {
        let ReplayWindow { highest, newest, .. } = self.window;
        let before = highest.load(Relaxed);
        if counter >= COUNTER_LIMIT || counter + WINDOW_LEN < before {
            return false;
        }
        let (counter_word, newest_word) = (counter / 64, before / 64);
        if counter_word > newest_word {
            self.window.advance(newest_word, counter_word);
        }
        highest.store(before.max(counter), Relaxed);
        if counter_word < newest_word { self.window.mark_older(counter) } else { mark(newest, counter) }
    }
}

/// Sets the counter's bit in its word. False if it was set already.
#[inline(always)]
fn mark(word: &AtomicU64, counter: u64) -> bool {
    let (bits, bit) = (word.load(Relaxed), 1 << (counter % 64));
    word.store(bits | bit, Relaxed);
    bits & bit == 0
}

/// If these were inlined, the compiler would read the ring's address for every packet, from another cache line.
impl ReplayWindow {
    fn in_ring(&self, word: u64) -> &AtomicU64 {
        &self.older[(word % WORDS) as usize]
    }

    /// Moves the newest word, number `from`, into the ring, and makes word number `to` the newest.
    #[inline(never)]
    fn advance(&self, from: u64, to: u64) {
        self.in_ring(from).store(self.newest.load(Relaxed), Relaxed);
        self.newest.store(0, Relaxed);
        (from + 1..to).take(WORDS as usize).for_each(|skipped| self.in_ring(skipped).store(0, Relaxed));
    }

    #[inline(never)]
    fn mark_older(&self, counter: u64) -> bool {
        mark(self.in_ring(counter / 64), counter)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_window_accepts_each_recent_counter_once(
            start in prop_oneof![Just(0), Just(u64::from(u32::MAX)), Just(COUNTER_LIMIT - 20_000)],
            steps in vec(prop_oneof![-70i64..70, -8200i64..-8100, 8100i64..8300, -30_000i64..30_000], 0..400),
            hand_over_every in 1..500usize,
        ) {
            let (mut window, mut model) = (ReplayWindow::default(), BTreeSet::new());
            for (number, step) in (1..).zip(steps) {
                if number % hand_over_every == 0 {
                    let old = std::mem::take(&mut window);
                    window.import(old.highest(), &old.export());
                }
                let highest = model.last().copied();
                let counter = highest.unwrap_or(start).saturating_add_signed(step);
                let in_reach = highest.unwrap_or(0).saturating_sub(counter) <= 8128;
                let expected = counter < COUNTER_LIMIT && in_reach && model.insert(counter);
                prop_assert_eq!(window.open(false).accept(counter), expected);
            }
        }
    }

    #[test]
    fn full_words_are_left_out_of_the_record_and_still_refuse_their_counters() {
        let (old, new) = (ReplayWindow::default(), ReplayWindow::default());
        assert!((0..10_000).filter(|it| *it != 9900).all(|it| old.open(false).accept(it)));
        assert_eq!(old.export().len(), 3);
        new.import(old.highest(), &old.export());
        let accepted: Vec<_> = (0..10_001).filter(|it| new.open(false).accept(*it)).collect();
        assert_eq!(accepted, [9900, 10_000]);
    }

    #[test]
    fn of_several_workers_only_one_accepts_a_counter() {
        let window = ReplayWindow::default();
        let accept_all = || (0..200_000).filter(|it| window.open(true).accept(*it)).count();
        let accepted = std::thread::scope(|scope| {
            [(); 3].map(|()| scope.spawn(accept_all)).map(|thread| thread.join().unwrap())
        });
        assert_eq!(accepted.iter().sum::<usize>(), 200_000);
    }

    #[test]
    fn the_edge_of_the_window_is_exact() {
        for highest in 10_000..10_064 {
            let window = ReplayWindow::default();
            let mut window = window.open(true);
            assert!(window.accept(highest));
            assert!(!window.accept(highest - 8129));
            assert!((highest - 8128..highest).all(|counter| window.accept(counter)));
            assert!((highest - 8128..=highest).all(|counter| !window.accept(counter)));
        }
    }
}
