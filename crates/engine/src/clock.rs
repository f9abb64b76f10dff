//! The one place where the engine reads the time.

use std::time::SystemTime;

use lanegate_packet::{Now, Time};
use rustix::time::{ClockId, clock_gettime};

/// This clock keeps running while the machine is suspended, so that keys expire then too.
#[inline]
pub fn time() -> Time {
    let time = clock_gettime(ClockId::Boottime);
    Time(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

pub fn now() -> Now {
    Now { time: time(), wall: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() }
}
