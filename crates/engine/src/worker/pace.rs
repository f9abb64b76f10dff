//! How a worker without bypass ports waits. It normally sleeps, but a wake-up costs far more than a small packet does.
//! So it busy-polls for a quick reply, and batches a stream from the TUN device. `lanegate-bench compare` shows both.

use std::time::Duration;

use lanegate_packet::{BURST, Time};

/// If the last single packet got its reply within this time, the worker busy-polls this long for the next reply.
const SPIN_TIME: Duration = Duration::from_micros(250);
/// Busy-polling takes at most one part in this many of the time, with a burst allowance of `SPIN_CREDIT`.
const SPIN_SHARE: u32 = 10;
const SPIN_CREDIT: Duration = Duration::from_millis(10);
/// After this many wake-ups in a row by the TUN device, each within `STREAM_PAUSE`, it is read only once per pause, as
/// a NIC moderates its interrupts. That stops when a pause yields fewer than `WORTHWHILE_BATCH` packets.
const STREAM_WAKEUPS: u32 = 8;
const STREAM_PAUSE: Duration = Duration::from_micros(60);
const WORTHWHILE_BATCH: usize = 6;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Host,
    Underlay,
}

#[derive(Debug, PartialEq)]
pub enum Wait {
    Sleep,
    SpinUntil(Time),
    /// Sleep this long, and wake for anything but the TUN device.
    PauseHost(Duration),
}

#[derive(Default)]
pub struct Pace {
    last_batch: Option<(Side, usize)>,
    idle_since: Time,
    is_answered_soon: [bool; 2],
    spins_paid_until: Time,
    quick_wakeups: u32,
    pause_until: Time,
}

impl Pace {
    /// Call this when the worker has run out of work.
    pub fn next_wait(&mut self, now: Time) -> Wait {
        self.idle_since = now;
        match self.last_batch {
            _ if now < self.pause_until => Wait::PauseHost(self.pause_until.since(now)),
            Some((side, 1))
                if self.is_answered_soon[side as usize] && self.spins_paid_until < now + SPIN_CREDIT =>
            {
                Wait::SpinUntil(now + SPIN_TIME)
            }
            _ => Wait::Sleep,
        }
    }

    pub fn on_spun(&mut self, now: Time, was_answered: bool) {
        self.spins_paid_until =
            self.spins_paid_until.max(self.idle_since) + now.since(self.idle_since) * SPIN_SHARE;
        if !was_answered {
            self.last_batch.take().inspect(|(side, _)| self.is_answered_soon[*side as usize] = false);
        }
    }

    pub fn on_batch(&mut self, side: Side, packets: usize, now: Time) {
        let gap = now.since(self.idle_since);
        if let Some((earlier, _)) = self.last_batch.replace((side, packets)) {
            self.is_answered_soon[earlier as usize] = earlier != side && gap < SPIN_TIME;
        }
        if side == Side::Host {
            let is_pausing = self.quick_wakeups >= STREAM_WAKEUPS;
            let goes_on = if is_pausing { packets >= WORTHWHILE_BATCH } else { gap < STREAM_PAUSE };
            self.quick_wakeups = if goes_on { STREAM_WAKEUPS.min(self.quick_wakeups + 1) } else { 0 };
            if self.quick_wakeups >= STREAM_WAKEUPS && packets < BURST / 2 {
                self.pause_until = now + STREAM_PAUSE;
            }
        } else if self.quick_wakeups < STREAM_WAKEUPS {
            // Requests that alternate quickly with replies are not a stream, and must not be delayed.
            self.quick_wakeups = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each batch comes some microseconds after the last. Returns what follows each.
    fn waits(batches: impl IntoIterator<Item = (Side, usize, u64)>) -> Vec<Wait> {
        let (mut pace, mut now) = (Pace::default(), Time(0));
        let wait_after = |(side, packets, gap)| {
            now = now + Duration::from_micros(gap);
            pace.on_batch(side, packets, now);
            pace.next_wait(now)
        };
        batches.into_iter().map(wait_after).collect()
    }

    #[test]
    fn only_an_answer_that_tends_to_come_soon_is_awaited_awake() {
        let pings = |round_trip| waits([(Side::Host, 1, 5000), (Side::Underlay, 1, round_trip)].repeat(2));
        assert!(matches!(pings(100)[..], [Wait::Sleep, Wait::Sleep, Wait::SpinUntil(_), Wait::Sleep]));
        assert!(pings(20_000).iter().all(|wait| *wait == Wait::Sleep));
    }

    #[test]
    fn only_a_lasting_stream_of_small_batches_is_paused() {
        let pauses = |batches: &[_]| {
            waits(batches.to_vec()).iter().filter(|it| matches!(it, Wait::PauseHost(_))).count()
        };
        assert_eq!(pauses(&[(Side::Host, 1, 10); 7]), 0);
        assert_eq!(pauses(&[(Side::Host, 45, 10); 50]), 0);
        assert_eq!(pauses(&[(Side::Host, 1, 10), (Side::Underlay, 1, 10)].repeat(50)), 0);
        assert_eq!(
            pauses(
                &[&[(Side::Host, 1, 10); 8][..], &[(Side::Host, 20, 70); 5], &[(Side::Host, 1, 500); 5]]
                    .concat()
            ),
            6
        );
    }
}
