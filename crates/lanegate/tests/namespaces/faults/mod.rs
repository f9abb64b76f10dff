//! Floods and outages. Legitimate traffic must go on or resume, and each drop must be counted under the right reason.

mod fairness;
mod full_tables;
mod known_elsewhere;
mod loops;
mod outages;
mod stalled_log;
mod unauthenticated;
mod wiretap;

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use crate::support::health::Drops;

/// Repeats `burst` until `legitimate` has ended, at most five times a second and for a bounded time.
fn during_flood(mut burst: impl FnMut() + Send, legitimate: impl FnOnce()) {
    const GAP: Duration = Duration::from_millis(200);
    let (running, end) = channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let goes_on = |_: &u32| end.recv_timeout(GAP) == Err(RecvTimeoutError::Timeout);
            burst();
            (0..300).take_while(goes_on).for_each(|_| burst());
        });
        // Dropping the sender stops the flood, also if `legitimate` panics.
        let _running = running;
        legitimate();
    });
}
