//! Points in time, as the caller supplies them to code that reads no clock.

use std::ops::Add;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Nanoseconds on a clock that never steps back and keeps running while the machine is suspended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    #[inline]
    pub fn since(self, earlier: Time) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Time {
    type Output = Time;

    #[inline]
    fn add(self, span: Duration) -> Time {
        Time(self.0 + span.as_nanos() as u64)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub time: Time,
    /// The time since the Unix epoch, which may step forwards or backwards.
    pub wall: Duration,
}
