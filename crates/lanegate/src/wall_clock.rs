//! The date and time by which peers expire, and which the audit log shows.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use lanegate_engine::clock;

/// In a debug build, a test can step this clock: it is ahead by the number of seconds in the file that this names.
const OFFSET_FILE_VARIABLE: &str = "LANEGATE_CLOCK_OFFSET_FILE";

fn offset() -> Option<SignedDuration> {
    let file = cfg!(debug_assertions).then(|| std::env::var_os(OFFSET_FILE_VARIABLE))??;
    std::fs::read_to_string(file).ok()?.trim().parse().ok().map(SignedDuration::from_secs)
}

/// For a reading of the system's clock, since the Unix epoch.
pub fn at(reading: Duration) -> Timestamp {
    let time = Timestamp::UNIX_EPOCH.checked_add(reading).unwrap_or(Timestamp::MAX);
    offset().and_then(|offset| time.checked_add(offset).ok()).unwrap_or(time)
}

pub fn now() -> Timestamp {
    at(clock::now().wall)
}
