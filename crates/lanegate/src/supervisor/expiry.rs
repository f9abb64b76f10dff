//! Disables each peer when its `Expires` comes.

use std::time::{Duration, Instant};

use super::Supervisor;
use super::reconcile::Desired;
use crate::audit::{Actor, Via};
use crate::wall_clock;
use crate::wireguard::model::Update;

impl Supervisor {
    /// Does what is due, and returns when the next peer expires. The clock may be stepped or the machine suspended
    /// before that, so this must also be called at each poll.
    pub(super) fn expire_peers(&mut self) -> Option<Instant> {
        if !self.wireguard.has_expiries() || self.upgrade_part.is_some() {
            return None;
        }
        let now = wall_clock::now();
        if self.wireguard.is_outdated(now) {
            let (wireguard, by) =
                (Update { now: Some(now), ..Update::default() }, Some(Actor { via: Via::Clock, user: None }));
            if let Err(error) = self.reconcile(Desired { wireguard, by, ..Desired::default() }) {
                tracing::error!("cannot apply a peer's expiry: {error:#}");
            }
        }
        let left = self.wireguard.next_expiry()?.duration_since(wall_clock::now());
        let has_failed = self.wireguard.is_outdated(now);
        Instant::now().checked_add(Duration::try_from(left).unwrap_or_default()).filter(|_| !has_failed)
    }
}
