//! Spaces out recurring work whose cost grows with the host, such as reading all of its routes.

use std::time::Duration;

#[derive(Clone, Copy, Default)]
pub struct Pacer {
    last_work: Duration,
}

impl Pacer {
    /// The pause after `work`, which is `factor` times as long. Work that is slow only once has probably waited for a
    /// CPU, and must not delay the next for that long. So the shorter of the last two times counts.
    pub fn pause_after(&mut self, work: Duration, factor: u32) -> Duration {
        let usual = work.min(std::mem::replace(&mut self.last_work, work));
        work.max(usual * factor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_work_that_stays_slow_is_followed_by_a_long_pause() {
        let mut pacer = Pacer::default();
        let pauses = [2, 2, 1500, 2, 1500, 1500]
            .map(|work| pacer.pause_after(Duration::from_millis(work), 20).as_millis());
        assert_eq!(pauses, [2, 40, 1500, 40, 1500, 30_000]);
    }
}
