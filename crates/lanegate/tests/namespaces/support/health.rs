//! Waiting for a gateway's status to say something.

use crate::support::lab::{Host, eventually};

impl Host {
    #[track_caller]
    pub fn await_healthy(&self, link: &str) {
        eventually("the gateway is healthy", || self.succeeds(&format!("lanegate status {link}")));
    }

    /// Waits until the gateway is unhealthy, for a problem that includes `text`.
    #[track_caller]
    pub fn await_problem(&self, link: &str, text: &str) {
        eventually(&format!("the status says \"{text}\""), || {
            let status = self.status(link);
            status["healthy"] == false && status["problems"].to_string().contains(text)
        });
    }
}

/// A gateway's counts of dropped packets, as `lanegate status` gives them.
pub struct Drops<'a>(pub &'a Host, pub &'a str);

impl Drops<'_> {
    #[track_caller]
    pub fn of(&self, reason: &str) -> u64 {
        self.0.status(self.1)["drops"][reason].as_u64().expect("the status has this reason")
    }

    #[track_caller]
    pub fn await_exactly(&self, reason: &str, count: u64) {
        eventually(&format!("{count} count as {reason}"), || self.of(reason) >= count);
        assert_eq!(self.of(reason), count, "{reason}");
    }

    #[track_caller]
    pub fn await_some(&self, reason: &str) {
        eventually(&format!("some count as {reason}"), || self.of(reason) > 0);
    }

    /// Repeats `cause` until the count has risen.
    #[track_caller]
    pub fn provoke(&self, reason: &str, mut cause: impl FnMut()) {
        let before = self.of(reason);
        eventually(&format!("more count as {reason}"), || {
            cause();
            self.of(reason) > before
        });
    }
}
