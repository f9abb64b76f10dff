//! The TAI64N timestamps in initiations, by which a responder tells a new one from a replay.

use std::time::Duration;

/// Big-endian, so the order of the bytes is the order in time.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub [u8; 12]);

const UNIX_EPOCH_LABEL: u64 = 0x4000_0000_0000_000a;
/// Timestamps are rounded down to this step, as a finer time would tell the peer too much about our clock.
const STEP_NANOS: u32 = 1 << 24;

/// A peer's clock counts as wrong if it is this far ahead of ours. A wrong time zone makes less of a difference.
const MAX_LEAD: Duration = Duration::from_secs(2 * 24 * 3600);

impl Timestamp {
    fn at(time: Duration) -> Self {
        let mut bytes = [0; 12];
        bytes[..8].copy_from_slice(&(UNIX_EPOCH_LABEL + time.as_secs()).to_be_bytes());
        bytes[8..].copy_from_slice(&time.subsec_nanos().to_be_bytes());
        Self(bytes)
    }

    pub fn is_far_ahead_of(self, wall: Duration) -> bool {
        self > Self::at(wall + MAX_LEAD)
    }
}

/// Makes the timestamps for one peer rise even when the wall clock steps back. The peer would refuse them otherwise.
#[derive(Default)]
pub struct RisingClock {
    pub earliest: Duration,
}

impl RisingClock {
    pub fn next(&mut self, wall: Duration) -> Timestamp {
        let time = wall.max(self.earliest);
        let time = Duration::new(time.as_secs(), time.subsec_nanos() / STEP_NANOS * STEP_NANOS);
        self.earliest = time + Duration::from_nanos(STEP_NANOS.into());
        Timestamp::at(time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_is_coarse_tai64n() {
        let stamp = RisingClock::default().next(Duration::new(0x100, 0x12ff_ffff));
        assert_eq!(stamp.0, [0x40, 0, 0, 0, 0, 0, 1, 0x0a, 0x12, 0, 0, 0]);
    }

    #[test]
    fn stamps_rise_while_the_clock_falls() {
        let mut clock = RisingClock::default();
        let stamps: Vec<_> = (0..200).rev().map(|secs| clock.next(Duration::from_secs(secs))).collect();
        assert!(stamps.is_sorted_by(|earlier, later| earlier < later));
    }
}
