//! Notices a tunnel whose data flows in only one direction, which is how a missing return route looks from here.
//!
//! Every conversation ends with packets that get no reply, and begins with some that have none yet. So a tunnel counts
//! as one-way only after data at several separate moments, with none the other way in between.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use lanegate_packet::Time;
use serde::{Deserialize, Serialize};

/// Time is kept in ticks of 2^29 ns, about half a second. A 29-bit count of ticks wraps after nine years.
const TICK_SHIFT: u32 = 29;
const TICK_MASK: u32 = u32::MAX >> 3;
/// The data must come in this many ticks, each at most `MAX_GAP` ticks after the one before.
const ENOUGH_TICKS: u32 = 3;
const MAX_GAP: u32 = 6;
/// For how many ticks after the last data it is still reported: about a minute.
const MEMORY: u32 = 112;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum OneWay {
    FromPeer,
    ToPeer,
}

/// From the highest bits down: the tick of the latest data, in how many ticks data has gone that way (2 bits), and that
/// direction (1 bit). Workers may overwrite each other's updates, which the next batch puts right.
#[derive(Default)]
pub struct OneWayDetector(AtomicU32);

/// The direction, the count of ticks, and how many ticks have passed since the latest data.
#[inline]
fn unpack(word: u32, now: Time) -> (OneWay, u32, u32) {
    let direction = if word & 1 == 0 { OneWay::FromPeer } else { OneWay::ToPeer };
    // Another worker's reading of the clock may be a tick ahead of ours, which counts as no time.
    let age = (tick(now).wrapping_sub(word >> 3).wrapping_add(1) & TICK_MASK).saturating_sub(1);
    (direction, word >> 1 & 3, age)
}

#[inline]
fn tick(now: Time) -> u32 {
    (now.0 >> TICK_SHIFT) as u32
}

impl OneWayDetector {
    #[inline]
    pub fn on_data(&self, direction: OneWay, now: Time) {
        let ticks = match unpack(self.0.load(Relaxed), now) {
            (earlier, ..) if earlier != direction => 1,
            (_, 1.., 0) => return,
            (_, ENOUGH_TICKS, ..=MEMORY) => ENOUGH_TICKS,
            (_, ticks, ..=MAX_GAP) => ticks + 1,
            _ => 1,
        };
        self.0.store(tick(now) << 3 | ticks << 1 | direction as u32, Relaxed);
    }

    pub fn get(&self, now: Time) -> Option<OneWay> {
        let (direction, ticks, age) = unpack(self.0.load(Relaxed), now);
        (ticks == ENOUGH_TICKS && age <= MEMORY).then_some(direction)
    }
}

#[cfg(test)]
mod tests {
    use super::OneWay::*;
    use super::*;

    /// What is reported at `end`, after data at these times. All are in milliseconds.
    fn after(data: &[(OneWay, u64)], end: u64) -> Option<OneWay> {
        let (detector, time) = (OneWayDetector::default(), |millis| Time((1_000_000 + millis) * 1_000_000));
        data.iter().for_each(|(direction, at)| detector.on_data(*direction, time(*at)));
        detector.get(time(end))
    }

    #[test]
    fn three_pings_without_a_reply_are_reported_for_a_minute_or_until_one_comes() {
        for (there, back) in [(FromPeer, ToPeer), (ToPeer, FromPeer)] {
            let pings = [(there, 0), (there, 1000), (there, 2000)];
            assert_eq!(
                [2000, 55_000, 65_000].map(|end| after(&pings, end)),
                [Some(there), Some(there), None]
            );
            assert_eq!(after(&[&pings[..], &[(there, 30_000)]].concat(), 80_000), Some(there));
            assert_eq!(after(&[&pings[..], &[(back, 2001)]].concat(), 2001), None);
        }
    }

    #[test]
    fn a_burst_and_lone_packets_are_not_reported() {
        let burst: Vec<_> = (0..500).map(|at| (FromPeer, at)).collect();
        let lone: Vec<_> = (0..10).map(|at| (ToPeer, at * 4000)).collect();
        assert_eq!([after(&[], 0), after(&burst, 500), after(&lone, 36_000)], [None; 3]);
    }
}
