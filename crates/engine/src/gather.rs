//! Under a flood the control thread lets messages gather. Waking it for each burst would cost a packet thread
//! more than the flood's packets do.

use std::time::Duration;

use lanegate_packet::Time;

const PERIOD: Duration = Duration::from_millis(10);
/// In a period. That is more than a core can answer with handshakes.
const FLOOD_MESSAGES: usize = 200;
/// Too short for a flood that the thread can keep up with to crowd the inbox.
const PAUSE: Duration = Duration::from_micros(500);

#[derive(Default)]
pub struct Gatherer {
    period_end: Time,
    messages: usize,
    was_flooded: bool,
}

impl Gatherer {
    /// Counts a turn's messages. Returns how long to let more gather, if the inbox is empty now.
    pub fn pause_after(&mut self, messages: usize, now: Time) -> Option<Duration> {
        if now >= self.period_end {
            let was_flooded = self.messages >= FLOOD_MESSAGES && now < self.period_end + PERIOD;
            *self = Self { period_end: now + PERIOD, messages: 0, was_flooded };
        }
        self.messages += messages;
        (self.was_flooded && messages > 0).then_some(PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_flood_causes_pauses_and_they_end_with_it() {
        let mut gatherer = Gatherer::default();
        let mut pauses = |millis: std::ops::Range<u64>, each: usize| {
            millis.filter_map(|at| gatherer.pause_after(each, Time(at * 1_000_000))).count()
        };
        assert_eq!(pauses(0..100, 10), 0);
        assert_eq!(pauses(100..200, 100), 90);
        assert_eq!(pauses(1000..1100, 1), 0);
    }
}
