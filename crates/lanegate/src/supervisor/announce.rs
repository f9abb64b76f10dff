//! Keeps the `AnnounceTable`, from which a routing daemon learns whether this node serves and which peers it has.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ipnet::IpNet;
use lanegate_dataplane::peers::MAX_MOVES;
use lanegate_packet::tunnel::TunnelId;
use rustix::io::Errno;

use super::Supervisor;
use super::pacing::Pacer;
use crate::config::Interface;
use crate::host::netlink::announcements::AnnounceTable;
use crate::host::netlink::{Action, Netlink};
use crate::tunnels::{Edits, Tunnels};

/// How often the packet process is asked which peers have come or gone.
const MOVES_INTERVAL: Duration = Duration::from_millis(50);
const HEALTH_INTERVAL: Duration = Duration::from_millis(500);
/// The table is read back this often, in case another program has changed it. A large one is read less often, so that
/// this takes one part in `AUDIT_PAUSE_FACTOR` of the time.
const AUDIT_INTERVAL: Duration = Duration::from_secs(2);
const AUDIT_PAUSE_FACTOR: u32 = 200;
/// The same on every node, so that the network spreads the clients over all of them.
const SERVICE_METRIC: u32 = 1;

/// The later a peer has come, the lower and so the better its metric is.
fn metric_of(arrival: Duration) -> u32 {
    u32::MAX.saturating_sub(arrival.as_secs().try_into().unwrap_or(u32::MAX)).max(1)
}

pub struct Announcer {
    table: u32,
    service_prefixes: Vec<IpNet>,
    pub is_drained: bool,
    is_serving: bool,
    /// The metric of each peer that is here.
    present: HashMap<TunnelId, u32>,
    /// The metric of each route in the table.
    written: HashMap<IpNet, u32>,
    /// The prefixes whose route may have to change.
    dirty: Vec<IpNet>,
    failure: Option<io::Error>,
    next_moves: Instant,
    next_health: Instant,
    next_audit: Instant,
    audit_pacer: Pacer,
}

impl Announcer {
    pub fn new(interface: &Interface) -> Option<Self> {
        let now = Instant::now();
        Some(Self {
            table: interface.announce_table?,
            service_prefixes: interface.service_addresses.iter().copied().map(IpNet::from).collect(),
            is_drained: false,
            is_serving: false,
            present: HashMap::new(),
            written: HashMap::new(),
            dirty: Vec::new(),
            failure: None,
            next_moves: now,
            next_health: now,
            next_audit: now,
            audit_pacer: Pacer::default(),
        })
    }

    pub fn check_health_soon(&mut self) {
        self.next_health = Instant::now();
    }

    pub fn note_edits(&mut self, edits: &Edits) {
        edits.successors.keys().for_each(|removed| _ = self.present.remove(removed));
        self.dirty.extend(edits.earlier_owners.keys());
    }

    pub fn problem(&self) -> Option<String> {
        let error = self.failure.as_ref()?;
        Some(format!(
            "the kernel refuses a change to the AnnounceTable {} ({error}); it is tried again",
            self.table
        ))
    }

    fn note_move(&mut self, tunnel: TunnelId, arrival: Option<Duration>, tunnels: &Tunnels) {
        match arrival.filter(|_| tunnels.serial(tunnel).is_some()) {
            Some(arrival) => self.present.insert(tunnel, metric_of(arrival)),
            None => self.present.remove(&tunnel),
        };
        self.dirty.extend(tunnels.prefixes_of(tunnel));
    }

    fn wanted_metric(&self, prefix: &IpNet, tunnels: &Tunnels) -> Option<u32> {
        match self.service_prefixes.contains(prefix) {
            true => self.is_serving.then_some(SERVICE_METRIC),
            false => self.present.get(&tunnels.owner(prefix)?).copied(),
        }
    }

    /// Takes the table as it is, which after an upgrade is as the last supervisor has left it.
    fn audit(&mut self, table: AnnounceTable, netlink: &mut Netlink, tunnels: &Tunnels) -> io::Result<()> {
        let started = Instant::now();
        self.next_audit = started + AUDIT_INTERVAL;
        let routes = table.read()?;
        self.written.clear();
        for (prefix, metric) in routes {
            if let Some(second) = self.written.insert(prefix, metric) {
                table.change(netlink, Action::Remove, prefix, second)?;
            }
        }
        let wanted = self.present.keys().flat_map(|tunnel| tunnels.prefixes_of(*tunnel));
        let all = wanted.chain(self.written.keys().chain(&self.service_prefixes).copied());
        self.dirty =
            all.filter(|it| self.wanted_metric(it, tunnels) != self.written.get(it).copied()).collect();
        let pause = self.audit_pacer.pause_after(started.elapsed(), AUDIT_PAUSE_FACTOR);
        self.next_audit = self.next_audit.max(Instant::now() + pause);
        Ok(())
    }

    /// A prefix that fails is left to the next audit.
    fn write(&mut self, table: AnnounceTable, netlink: &mut Netlink, tunnels: &Tunnels) -> io::Result<()> {
        let mut outcome = Ok(());
        for prefix in std::mem::take(&mut self.dirty) {
            let wanted = self.wanted_metric(&prefix, tunnels);
            let earlier = match wanted {
                Some(metric) => self.written.insert(prefix, metric),
                None => self.written.remove(&prefix),
            };
            // The old route goes first, as FRR forgets an imported prefix when any of its routes is deleted.
            let changes =
                [(Action::Remove, earlier), (Action::Add, wanted)].into_iter().filter(|_| wanted != earlier);
            for (action, metric) in changes.filter_map(|(action, metric)| Some((action, metric?))) {
                match table.change(netlink, action, prefix, metric) {
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                    Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => {}
                    changed => outcome = outcome.and(changed),
                }
            }
        }
        outcome
    }
}

impl Supervisor {
    pub(super) fn is_drained(&self) -> bool {
        self.announcer.as_ref().is_some_and(|announcer| announcer.is_drained)
    }

    /// Returns once the table has changed.
    pub(super) fn set_drained(&mut self, is_drained: bool) -> Result<()> {
        let announcer = self.announcer.as_mut().filter(|announcer| !announcer.service_prefixes.is_empty());
        let lacking =
            || format!("{} announces no address; its file needs ServiceAddress and AnnounceTable", self.name);
        let announcer = announcer.with_context(lacking)?;
        (announcer.is_drained, announcer.next_health, announcer.next_moves) =
            (is_drained, Instant::now(), Instant::now());
        self.announce();
        self.announcer
            .as_ref()
            .and_then(Announcer::problem)
            .map_or(Ok(()), |problem| Err(anyhow::anyhow!(problem)))
    }

    /// Does what is due, and returns when to be called again.
    pub(super) fn announce(&mut self) -> Option<Instant> {
        let mut announcer = self.announcer.take_if(|_| self.is_up)?;
        let now = Instant::now();
        if now >= announcer.next_moves {
            announcer.next_moves = now + MOVES_INTERVAL;
            // If the packet process has ended, an event says so.
            if let Ok(has_all_moves) = self.gather_announcements(&mut announcer, now) {
                self.write_announcements(&mut announcer, has_all_moves, now);
            }
        }
        Some(self.announcer.insert(announcer).next_moves)
    }

    /// Returns whether the announcer now knows of every move.
    fn gather_announcements(&mut self, announcer: &mut Announcer, now: Instant) -> Result<bool> {
        let moves = self.packet_process.moves()?;
        let has_more = moves.len() >= MAX_MOVES;
        moves.into_iter().for_each(|(tunnel, arrival)| announcer.note_move(tunnel, arrival, &self.tunnels));
        if has_more {
            announcer.next_moves = now;
        }
        if now >= announcer.next_health && !announcer.service_prefixes.is_empty() {
            announcer.next_health = now + HEALTH_INTERVAL;
            let statistics = self.packet_process.statistics()?;
            let problems =
                self.health(&statistics).map_or_else(|error| vec![format!("{error:#}")], |it| it.problems);
            let obstacle =
                announcer.is_drained.then_some("it is drained").or(problems.first().map(String::as_str));
            if std::mem::replace(&mut announcer.is_serving, obstacle.is_none()) != obstacle.is_none() {
                announcer.dirty.extend(&announcer.service_prefixes);
                match obstacle {
                    None => tracing::info!("{} announces its service address", self.name),
                    Some(obstacle) => {
                        tracing::info!("{} withdraws its service address, as {obstacle}", self.name)
                    }
                }
            }
        }
        Ok(!has_more)
    }

    fn write_announcements(&mut self, announcer: &mut Announcer, has_all_moves: bool, now: Instant) {
        // The kernel deletes a link's routes when it goes down.
        if !self.link_state.is_up || self.link.is_moved() {
            (announcer.next_audit, announcer.dirty) = (now, Vec::new());
            return;
        }
        let (table, netlink) =
            (AnnounceTable { table: announcer.table, link: self.setup.link }, &mut self.setup.netlink);
        // After an upgrade, an earlier audit would withdraw the routes of the peers that are not reported yet.
        let is_audit = has_all_moves && now >= announcer.next_audit;
        let audited = if is_audit { announcer.audit(table, netlink, &self.tunnels) } else { Ok(()) };
        let failure = audited.and(announcer.write(table, netlink, &self.tunnels)).err();
        if is_audit || failure.is_some() {
            let had_failed = std::mem::replace(&mut announcer.failure, failure).is_some();
            announcer.problem().filter(|_| !had_failed).inspect(|problem| tracing::error!("{problem}"));
        }
    }
}
