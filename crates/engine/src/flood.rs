//! Detects a flood of handshakes, during which the control thread pauses whenever its inbox is empty. Waking it for
//! each burst would cost a worker more than the flood's packets do.

use std::time::Duration;

use lanegate_packet::Time;

const PERIOD: Duration = Duration::from_millis(10);
/// This many messages in one period are a flood: it is more handshakes than one core can answer.
const FLOOD_MESSAGES: usize = 200;
/// The pause is too short for a flood that the thread can keep up with to reach `UNDER_LOAD_MESSAGES` in the inbox.
const PAUSE: Duration = Duration::from_micros(500);

#[derive(Default)]
pub struct FloodDetector {
    period_end: Time,
    messages: usize,
    was_flooded: bool,
}

impl FloodDetector {
    /// Counts one loop iteration's messages. Returns how long the control thread should pause if its inbox is empty.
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
        let mut detector = FloodDetector::default();
        let mut pauses = |millis: std::ops::Range<u64>, each: usize| {
            millis.filter_map(|at| detector.pause_after(each, Time(at * 1_000_000))).count()
        };
        assert_eq!(pauses(0..100, 10), 0);
        assert_eq!(pauses(100..200, 100), 90);
        assert_eq!(pauses(1000..1100, 1), 0);
    }
}
