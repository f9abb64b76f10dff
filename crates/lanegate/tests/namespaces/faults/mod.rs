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

use crate::support::lab::{Host, eventually};

/// A gateway's counts of dropped packets, as `lanegate status` gives them.
struct Drops<'a>(&'a Host, &'a str);

impl Drops<'_> {
    #[track_caller]
    fn of(&self, reason: &str) -> u64 {
        self.0.status(self.1)["drops"][reason].as_u64().expect("the status has this reason")
    }

    #[track_caller]
    fn await_exactly(&self, reason: &str, count: u64) {
        eventually(&format!("{count} count as {reason}"), || self.of(reason) >= count);
        assert_eq!(self.of(reason), count, "{reason}");
    }

    #[track_caller]
    fn await_some(&self, reason: &str) {
        eventually(&format!("some count as {reason}"), || self.of(reason) > 0);
    }

    /// Repeats `cause` until the count has risen.
    #[track_caller]
    fn provoke(&self, reason: &str, mut cause: impl FnMut()) {
        let before = self.of(reason);
        eventually(&format!("more count as {reason}"), || {
            cause();
            self.of(reason) > before
        });
    }
}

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
