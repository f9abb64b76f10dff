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
