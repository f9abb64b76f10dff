//! Logs what happens to peers, at a bounded rate.

use std::collections::HashMap;
use std::time::Duration;

use lanegate_engine::clock;
use lanegate_packet::TokenBucket;
use lanegate_packet::tunnel::TunnelId;
use lanegate_wireguard::{HandshakeFailure, PeerStatus, UnknownSenders};
use tracing::Level;

use super::Supervisor;
use super::findings::recent_loop;
use crate::wireguard::diagnosis::{explain_failure, explain_unknown_senders, show_path};

/// The rate limit for all peers together: a burst of `LINE_BURST` lines, and then five a second.
const LINE_COST: Duration = Duration::from_millis(200);
const LINE_BURST: u32 = 200;
/// Handshakes from unknown senders get one line in this time for each cause: a wrong `mac1`, or an unknown key.
const UNKNOWN_SENDER_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, PartialEq)]
enum PeerState {
    Idle,
    ConnectedAt(String),
    Failing(HandshakeFailure),
}

#[derive(Default)]
pub struct EventLog {
    /// Each tunnel's serial number, and its state at the last event.
    states: HashMap<TunnelId, (u64, PeerState)>,
    rate_limit: TokenBucket,
    left_out: u64,
    /// For each kind of unknown sender: when the one last logged was seen, and the kind's own rate limit.
    unknown_senders: [(Duration, TokenBucket); 2],
}

impl EventLog {
    /// Notes a tunnel's status, and describes the change if there is one worth a line.
    fn transition(&mut self, tunnel: TunnelId, serial: u64, status: &PeerStatus) -> Option<(Level, String)> {
        let state = match (status.endpoint.filter(|_| status.is_connected), status.failure) {
            (Some(path), _) => PeerState::ConnectedAt(show_path(&path)),
            (None, Some(failure)) => PeerState::Failing(failure),
            (None, None) => PeerState::Idle,
        };
        let earlier =
            self.states.insert(tunnel, (serial, state.clone())).filter(|(known, _)| *known == serial);
        Some(match (earlier.map_or(PeerState::Idle, |(_, it)| it), state) {
            (earlier, state) if earlier == state => return None,
            (_, PeerState::Idle) => return None,
            (PeerState::ConnectedAt(from), PeerState::ConnectedAt(to)) => {
                (Level::INFO, format!("has roamed from {from} to {to}"))
            }
            (_, PeerState::ConnectedAt(at)) => (Level::INFO, format!("is connected at {at}")),
            (_, PeerState::Failing(why @ HandshakeFailure::Silent)) => {
                (Level::INFO, format!("is no longer connected: {}", explain_failure(why, status)))
            }
            (_, PeerState::Failing(why)) => {
                (Level::WARN, format!("cannot connect: {}", explain_failure(why, status)))
            }
        })
    }
}

impl Supervisor {
    /// Handshakes that fail in a routing loop or for lack of a route are no fault of the peer's, so the routing fault
    /// is logged instead.
    fn routing_event(&mut self, tunnel: TunnelId, status: &PeerStatus) -> Option<(Level, String)> {
        status.failure?;
        let drops = self.packet_process.tunnel_drops(vec![tunnel]).ok()?.pop().map(|(_, drops)| drops);
        let routing_loop = self
            .routing_loop(tunnel, status, &self.host_facts())
            .or_else(|| recent_loop(status, &drops.unwrap_or_default()));
        let fault = routing_loop.or_else(|| self.missing_route_to_endpoint(status))?;
        Some((Level::WARN, format!("cannot connect: {fault}")))
    }

    /// After an upgrade: takes the peers' present states as logged already.
    pub(super) fn note_logged_states(&mut self, statuses: &[(TunnelId, PeerStatus)]) {
        for (tunnel, status) in statuses {
            self.tunnels
                .serial(*tunnel)
                .and_then(|serial| self.event_log.transition(*tunnel, serial, status));
        }
    }

    pub(super) fn log_events(
        &mut self,
        changed: &[(TunnelId, PeerStatus)],
        unknown_senders: &UnknownSenders,
    ) {
        let now = clock::time();
        for (tunnel, status) in changed {
            let transition =
                self.tunnels.serial(*tunnel).and_then(|it| self.event_log.transition(*tunnel, it, status));
            let Some(transition) = transition else { continue };
            if !self.event_log.rate_limit.take(now, LINE_COST, LINE_BURST) {
                self.event_log.left_out += 1;
                continue;
            }
            let (level, event) = self.routing_event(*tunnel, status).unwrap_or(transition);
            let line = format!("peer {} {event}", self.label(*tunnel).unwrap_or_default());
            if level == Level::WARN { tracing::warn!("{line}") } else { tracing::info!("{line}") }
        }
        let log = &mut self.event_log;
        if let count @ 1.. = std::mem::take(&mut log.left_out) {
            tracing::info!("{count} more events of peers are left out; `lanegate status` shows each peer");
        }
        for (kind, latest) in explain_unknown_senders(unknown_senders).into_iter().enumerate() {
            let (last_logged, rate_limit) = &mut log.unknown_senders[kind];
            if let Some((seen, message)) = latest
                && seen != *last_logged
                && rate_limit.take(now, UNKNOWN_SENDER_INTERVAL, 1)
            {
                *last_logged = seen;
                tracing::info!("{message}");
            }
        }
    }
}
