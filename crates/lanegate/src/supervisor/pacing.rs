//! Spaces out recurring work whose cost grows with the host, such as reading all of its routes.

use std::time::Duration;

#[derive(Clone, Copy, Default)]
pub struct Pacer {
    last_work: Duration,
}

impl Pacer {
    /// Returns `factor` times the shorter of the last two run times, and at least `work`. One slow run has probably
    /// only waited for a CPU. Work that was skipped has no run time, and does not count.
    pub fn pause_after(&mut self, work: Duration, factor: u32) -> Duration {
        let shorter = work.min(self.last_work);
        if !work.is_zero() {
            self.last_work = work;
        }
        work.max(shorter * factor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_work_that_stays_slow_is_followed_by_a_long_pause() {
        let mut pacer = Pacer::default();
        let pauses = [2, 2, 1500, 2, 1500, 0, 1500]
            .map(|work| pacer.pause_after(Duration::from_millis(work), 20).as_millis());
        assert_eq!(pauses, [2, 40, 1500, 40, 1500, 0, 30_000]);
    }
}
