//! Whether a tunnel is connected, and what the control plane reports of tunnels and SAs.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Now, Path};
use serde::{Deserialize, Serialize};

use super::EspControl;
use crate::config::{SaId, Usage};
use crate::sa::Counters;

/// When an address changes, the IKE daemon deletes the SAs and adds them again. That is no end of the connection.
const GRACE: Duration = Duration::from_secs(2);

/// Times are since the Unix epoch.
pub struct TunnelStatus {
    pub endpoint: Option<Path>,
    /// The tunnel is up, and has an SA in each direction.
    pub is_connected: bool,
    /// This outlasts a short gap in `is_connected`.
    pub connected_since: Option<Duration>,
    pub last_keyed: Option<Duration>,
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SaReport {
    pub usage: Usage,
    pub last_sent: u64,
    pub highest_received: u64,
}

impl EspControl {
    pub(super) fn follow_connection(&mut self, id: TunnelId, now: Now) {
        let Some(state) = self.tunnels.get_mut(&id) else { return };
        let (since, endpoint) = (state.connected_since, state.endpoint);
        let deadline = state.disconnects_at.take().inspect(|time| _ = self.deadlines.remove(&(*time, id)));
        state.endpoint = state.path.or(endpoint);
        if self.is_up && state.path.is_some() {
            state.connected_since.get_or_insert(now.wall);
        } else if since.is_some() && self.is_up && deadline.is_none_or(|deadline| now.time < deadline) {
            self.deadlines.insert((*state.disconnects_at.insert(deadline.unwrap_or(now.time + GRACE)), id));
        } else {
            state.connected_since = None;
        }
        self.moved.extend((state.connected_since != since).then_some(id));
        self.changed.extend(((state.connected_since, state.endpoint) != (since, endpoint)).then_some(id));
    }

    pub fn status(&self, id: TunnelId) -> Option<TunnelStatus> {
        self.tunnels.get(&id).map(|state| TunnelStatus {
            endpoint: state.endpoint,
            is_connected: self.is_up && state.path.is_some(),
            connected_since: state.connected_since,
            last_keyed: state.last_keyed,
            received_bytes: state.shared.received_bytes.load(Relaxed),
            sent_bytes: state.shared.sent_bytes.load(Relaxed),
        })
    }

    /// The tunnels whose endpoint or `connected_since` has changed since the last call.
    pub fn take_changed(&mut self) -> BTreeSet<TunnelId> {
        std::mem::take(&mut self.changed)
    }

    /// A tunnel that has come or gone since it was last returned. It may have been removed.
    pub fn take_moved(&mut self) -> Option<TunnelId> {
        self.moved.pop_first()
    }

    /// One for each key that has not been forgotten.
    pub fn reports(&self) -> Vec<(SaId, SaReport)> {
        let report = |it: &Counters| SaReport {
            usage: it.usage(),
            last_sent: it.last_sent.load(Relaxed),
            highest_received: it.window.highest(),
        };
        self.counters.iter().map(|(id, counters)| (*id, report(counters))).collect()
    }
}
