//! The audit log's records of peers: their settings, their connections and their bytes.
//!
//! A *connection* lasts for as long as a peer is here, which means that it has lately sent authenticated data.
//! An IPsec tunnel's lasts for as long as that has SAs.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use jiff::Timestamp;
use lanegate_dataplane::wireguard::Change;
use lanegate_dataplane::{esp, messages};
use lanegate_packet::tunnel::TunnelId;
use lanegate_wireguard::PeerStatus;
use serde::{Deserialize, Serialize};

use super::Audit;
use crate::audit::{Actor, Cause, Event, Identity, Log, PeerSettings, Via};
use crate::config::PeerState;
use crate::status::Access;
use crate::supervisor::Supervisor;
use crate::tunnels::Edits;
use crate::wall_clock;
use crate::wireguard::diagnosis::show_path;

/// The identities of the peers that have just been removed, by the tunnels that they had.
pub type FormerPeers = HashMap<TunnelId, Identity>;

/// The start of the hour.
pub fn hour_of(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second() - time.as_second() % 3600).unwrap_or(time)
}

/// It passes to the next supervisor in an upgrade, so the names of the fields must stay.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Accounting {
    /// The peer's counters, received and sent, as of its last `totals` record.
    logged_bytes: [u64; 2],
    connection: Option<Connection>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Connection {
    since: Timestamp,
    endpoint: String,
    /// `logged_bytes` when the connection began.
    earlier_bytes: [u64; 2],
}

pub struct Tracked {
    serial: u64,
    pub settings: PeerSettings,
    is_ipsec: bool,
    /// The endpoint that `wg` has set in place of the file's.
    endpoint_from_wg: Option<String>,
    pub accounting: Accounting,
}

fn bytes_between(earlier: [u64; 2], later: [u64; 2]) -> [u64; 2] {
    [0, 1].map(|direction| later[direction].saturating_sub(earlier[direction]))
}

impl Tracked {
    fn write_totals(&mut self, status: &PeerStatus, now: Timestamp, hour: Timestamp, log: &Log) {
        let counters = [status.rx_bytes, status.tx_bytes];
        let [rx_bytes, tx_bytes] =
            bytes_between(std::mem::replace(&mut self.accounting.logged_bytes, counters), counters);
        if [rx_bytes, tx_bytes] != [0, 0] {
            log.write(now, Event::Totals { identity: &self.settings.identity, hour, rx_bytes, tx_bytes });
        }
    }

    /// Write the totals first, as the connection's bytes come from them.
    fn disconnect(&mut self, cause: Cause, now: Timestamp, log: &Log) {
        let Some(Connection { since, endpoint, earlier_bytes }) = self.accounting.connection.take() else {
            return;
        };
        let [rx_bytes, tx_bytes] = bytes_between(earlier_bytes, self.accounting.logged_bytes);
        let (identity, duration_seconds) =
            (&self.settings.identity, now.duration_since(since).as_secs().max(0));
        log.write(
            now,
            Event::Disconnect { identity, endpoint: &endpoint, cause, duration_seconds, rx_bytes, tx_bytes },
        );
    }

    /// Writes a record if the peer has come, moved or gone.
    fn follow(&mut self, status: &PeerStatus, now: Timestamp, hour: Timestamp, log: &Log) {
        let (identity, endpoint) =
            (&self.settings.identity, status.endpoint.as_ref().map(show_path).unwrap_or_default());
        match (status.here_since, &mut self.accounting.connection) {
            (Some(since), None) => {
                let since = wall_clock::at(since);
                log.write(since, Event::Connect { identity, endpoint: &endpoint });
                self.accounting.connection =
                    Some(Connection { since, endpoint, earlier_bytes: self.accounting.logged_bytes });
            }
            (Some(_), Some(connection)) if connection.endpoint != endpoint => {
                log.write(
                    now,
                    Event::Roam { identity, endpoint: &endpoint, earlier_endpoint: &connection.endpoint },
                );
                connection.endpoint = endpoint;
            }
            (None, Some(_)) => {
                let cause = match self.settings.access.state {
                    PeerState::Enabled if self.is_ipsec => Cause::Closed,
                    PeerState::Enabled => Cause::Silent,
                    PeerState::Disabled => Cause::Disabled,
                    PeerState::Expired => Cause::Expired,
                };
                self.write_totals(status, now, hour, log);
                self.disconnect(cause, now, log);
            }
            _ => {}
        }
    }
}

impl Supervisor {
    fn track(&self, tunnel: TunnelId, defaults: &Access) -> Option<Tracked> {
        let (preshared_key, persistent_keepalive) =
            self.wireguard.session_settings(tunnel).unwrap_or_default();
        let settings = PeerSettings {
            identity: Identity { peer: self.label(tunnel)?, public_key: self.identity(tunnel)? },
            access: self.access(tunnel, defaults),
            endpoint: self.tunnels.settings(tunnel).endpoint.as_ref().map(ToString::to_string),
            persistent_keepalive,
            preshared_key,
        };
        Some(Tracked {
            serial: self.tunnels.serial(tunnel)?,
            settings,
            is_ipsec: self.ipsec.model.interface_id(tunnel).is_some(),
            endpoint_from_wg: None,
            accounting: Accounting::default(),
        })
    }

    pub(super) fn track_all_peers(&self) -> HashMap<TunnelId, Tracked> {
        let defaults = self.default_access();
        self.tunnels
            .ids()
            .into_iter()
            .filter_map(|tunnel| Some((tunnel, self.track(tunnel, &defaults)?)))
            .collect()
    }

    /// Begins a log with each peer's settings. The bytes from before are no part of it.
    pub(super) fn load_audited_peers(&mut self, audit: &mut Audit) -> Result<()> {
        audit.peers = self.track_all_peers();
        let now = wall_clock::now();
        for (tunnel, status) in self.packet_process.statuses(self.tunnels.ids())? {
            let Some(peer) = audit.peers.get_mut(&tunnel) else { continue };
            audit.log.write(now, Event::PeerLoaded(&peer.settings));
            peer.accounting.logged_bytes = [status.rx_bytes, status.tx_bytes];
            peer.follow(&status, now, audit.hour, &audit.log);
        }
        Ok(())
    }

    /// Writes the last totals of these tunnels, and ends their connections.
    pub(super) fn close_accounts(&mut self, audit: &mut Audit, tunnels: Vec<TunnelId>, cause: Cause) {
        let statuses = self.packet_process.statuses(tunnels.clone());
        let cause = if statuses.is_ok() { cause } else { Cause::Crash };
        if statuses.is_err() {
            // The counters have ended with the packet process, so each connection's last totals are missing.
            let is_connected =
                |it: &&TunnelId| audit.peers.get(it).is_some_and(|it| it.accounting.connection.is_some());
            audit.log.count_lost(tunnels.iter().filter(is_connected).count() as u64, audit.hour);
        }
        let statuses: HashMap<_, _> = statuses.into_iter().flatten().collect();
        let now = wall_clock::now();
        for tunnel in tunnels {
            let Some(peer) = audit.peers.get_mut(&tunnel) else { continue };
            if let Some(status) = statuses.get(&tunnel) {
                // The peer may have come or moved since the last poll.
                status.here_since.inspect(|_| peer.follow(status, now, audit.hour, &audit.log));
                peer.write_totals(status, now, audit.hour, &audit.log);
            }
            peer.disconnect(cause, now, &audit.log);
        }
    }

    /// For the poll of each second. `changed` are the peers whose status the packet process has reported.
    pub(in crate::supervisor) fn audit_connections(&mut self, changed: &[(TunnelId, PeerStatus)]) {
        self.with_audit(|this, audit| {
            // During an upgrade, the byte totals and connections have been exported to the successor, so neither
            // supervisor may change them.
            if this.upgrade_part.is_some() {
                return audit.has_missed_events = true;
            }
            let now = wall_clock::now();
            let is_new_hour = audit.hour != hour_of(now);
            let needs_all = is_new_hour | std::mem::take(&mut audit.has_missed_events);
            let all = needs_all.then(|| this.packet_process.statuses(this.tunnels.ids()).ok()).flatten();
            for (tunnel, status) in all.as_deref().unwrap_or(changed) {
                let Some(peer) = audit.peers.get_mut(tunnel) else { continue };
                peer.follow(status, now, audit.hour, &audit.log);
                is_new_hour.then(|| peer.write_totals(status, now, audit.hour, &audit.log));
            }
            audit.hour = hour_of(now);
        });
    }

    /// Call this when our own state has `changes` and `edits`, and the packet process does not have them yet.
    pub(in crate::supervisor) fn audit_changes(
        &mut self,
        changes: &[messages::Change],
        edits: &Edits,
        by: Option<&Actor>,
    ) -> FormerPeers {
        self.with_audit(|this, audit| this.write_changes(audit, changes, edits, by)).unwrap_or_default()
    }

    fn write_changes(
        &mut self,
        audit: &mut Audit,
        changes: &[messages::Change],
        edits: &Edits,
        by: Option<&Actor>,
    ) -> FormerPeers {
        let owners =
            edits.earlier_owners.iter().flat_map(|(prefix, earlier)| [*earlier, self.tunnels.owner(prefix)]);
        let mut affected: BTreeSet<_> = owners.flatten().collect();
        affected.extend(edits.may_affect_all.then(|| self.tunnels.ids()).into_iter().flatten());
        let (mut endpoints, mut disabled) = (HashMap::new(), Vec::new());
        for change in changes {
            if let messages::Change::Esp(
                esp::Change::SetTunnel(tunnel, _) | esp::Change::RemoveTunnel(tunnel),
            ) = change
            {
                affected.insert(*tunnel);
            }
            let messages::Change::WireGuard(change) = change else { continue };
            match *change {
                Change::AddPeer(tunnel, _) | Change::RemovePeer(tunnel) => _ = affected.insert(tunnel),
                Change::PresharedKey(tunnel, _) | Change::Keepalive(tunnel, _) => _ = affected.insert(tunnel),
                Change::Disabled(tunnel, is_disabled) => {
                    affected.insert(tunnel);
                    disabled.extend(is_disabled.then_some(tunnel));
                }
                // Without an actor, the gateway itself follows an endpoint's name.
                Change::Endpoint(tunnel, path) if by.is_some() => _ = endpoints.insert(tunnel, path),
                _ => {}
            }
        }
        affected.extend(endpoints.keys());

        let is_removed = |it: &TunnelId| {
            audit.peers.get(it).is_some_and(|peer| Some(peer.serial) != self.tunnels.serial(*it))
        };
        let removed: Vec<_> = affected.iter().copied().filter(is_removed).collect();
        if !removed.is_empty() {
            self.close_accounts(audit, removed.clone(), Cause::Removed);
        }
        let former: FormerPeers =
            removed.iter().map(|it| (*it, audit.peers[it].settings.identity.clone())).collect();
        // `wg setconf` removes every peer and adds it again, which is no change of its settings.
        let removed = removed.iter().filter_map(|tunnel| audit.peers.remove(tunnel));
        let mut removed: HashMap<_, _> =
            removed.map(|it| (it.settings.identity.public_key.clone(), it.settings)).collect();
        // A connection that is about to be cut may be too young to have been logged.
        disabled.retain(|tunnel| audit.peers.contains_key(tunnel));
        let now = wall_clock::now();
        for (tunnel, status) in (!disabled.is_empty())
            .then(|| self.packet_process.statuses(disabled))
            .into_iter()
            .flatten()
            .flatten()
        {
            audit.peers.entry(tunnel).and_modify(|peer| peer.follow(&status, now, audit.hour, &audit.log));
        }

        let (defaults, is_by_wg) = (self.default_access(), by.is_some_and(|it| matches!(it.via, Via::Wg)));
        for tunnel in affected {
            let Some(mut peer) = self.track(tunnel, &defaults) else { continue };
            let old_settings = match audit.peers.remove(&tunnel) {
                Some(old) => {
                    (peer.accounting, peer.endpoint_from_wg) = (old.accounting, old.endpoint_from_wg);
                    Some(old.settings)
                }
                None => removed.remove(&peer.settings.identity.public_key),
            };
            if let Some(path) = endpoints.get(&tunnel) {
                peer.endpoint_from_wg = is_by_wg.then(|| show_path(path));
            }
            peer.settings.endpoint = peer.endpoint_from_wg.clone().or(peer.settings.endpoint);
            if let Some(event) = Event::of_change(old_settings.as_ref(), Some(&peer.settings), by) {
                audit.log.write(now, event);
            }
            audit.peers.insert(tunnel, peer);
        }
        for settings in removed.values() {
            audit.log.write(now, Event::PeerRemoved { identity: &settings.identity, by });
        }
        former
    }
}
