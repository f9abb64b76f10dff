//! The replay window: which counters a session has received, as a ring of bits (RFC 6479).

use crate::limits::REJECT_AFTER_MESSAGES;

const WORDS: u64 = 128;
/// How far a counter may lag the highest. One word of the ring is always partly ahead, and does not count.
const WINDOW_LEN: u64 = (WORDS - 1) * 64;

pub struct ReplayWindow {
    highest: u64,
    /// The word that holds the bit of `highest`. It is outside the ring, so packets in order never touch the ring.
    newest: u64,
    older: Box<[u64; WORDS as usize]>,
}

impl Default for ReplayWindow {
    fn default() -> Self {
        Self { highest: 0, newest: 0, older: Box::new([0; _]) }
    }
}

#[inline]
fn slot(word: u64) -> usize {
    (word % WORDS) as usize
}

impl ReplayWindow {
    /// Records the counter of an authentic message. False if it was seen before, or is too old to tell.
    #[inline]
    pub fn accept(&mut self, counter: u64) -> bool {
        if counter >= REJECT_AFTER_MESSAGES || counter + WINDOW_LEN < self.highest {
            return false;
        }
        let (counter_word, newest_word) = (counter / 64, self.highest / 64);
        if counter_word > newest_word {
            self.older[slot(newest_word)] = std::mem::take(&mut self.newest);
            let skipped = (newest_word + 1..counter_word).take(WORDS as usize);
            skipped.for_each(|word| self.older[slot(word)] = 0);
        }
        self.highest = self.highest.max(counter);
        let word =
            if counter_word < newest_word { &mut self.older[slot(counter_word)] } else { &mut self.newest };
        let bit = 1 << (counter % 64);
        let fresh = *word & bit == 0;
        *word |= bit;
        fresh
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
            start in prop_oneof![Just(0), Just(u64::from(u32::MAX)), Just(REJECT_AFTER_MESSAGES - 20_000)],
            steps in vec(prop_oneof![-70i64..70, -8200i64..-8100, 8100i64..8300, -30_000i64..30_000], 0..400),
        ) {
            let (mut window, mut model) = (ReplayWindow::default(), BTreeSet::new());
            for step in steps {
                let highest = model.last().copied();
                let counter = highest.unwrap_or(start).saturating_add_signed(step);
                let in_reach = highest.unwrap_or(0).saturating_sub(counter) <= 8128;
                let expected = counter < REJECT_AFTER_MESSAGES && in_reach && model.insert(counter);
                prop_assert_eq!(window.accept(counter), expected);
            }
        }
    }

    #[test]
    fn the_edge_of_the_window_is_exact() {
        for highest in 10_000..10_064 {
            let mut window = ReplayWindow::default();
            assert!(window.accept(highest));
            assert!(!window.accept(highest - 8129));
            assert!((highest - 8128..highest).all(|counter| window.accept(counter)));
            assert!((highest - 8128..=highest).all(|counter| !window.accept(counter)));
        }
    }
}
