//! The audit log's records of NAT mappings. They come from the packet process, or on the kernel path from the kernel's
//! connection tracking.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::Timestamp;
use lanegate_engine::clock;
use lanegate_packet::Time;
use lanegate_packet::tunnel::TunnelId;
use lanegate_router::{Mapping, MappingEvent, MappingEvents};

use super::Audit;
use super::peers::FormerPeers;
use crate::audit::{Event, Identity};
use crate::host::netlink::conntrack_events::{FlowEvent, FlowEvents};
use crate::status::protocol_name;
use crate::supervisor::Supervisor;
use crate::supervisor::kernel_flows::{once_for_each_address, source_nat_flows};
use crate::tunnels::Edits;
use crate::wall_clock;

const FETCH_INTERVAL: Duration = Duration::from_millis(100);

pub struct MappingSource {
    /// `None` with bypass ports.
    kernel: Option<FlowEvents>,
    pub next_fetch: Instant,
    last_fetch: Timestamp,
}

/// The change that has just been made, if any. Mapping events that are not fetched yet predate it, so they belong to
/// the addresses' earlier peers.
#[derive(Default)]
pub struct LastChange<'a> {
    pub former_peers: FormerPeers,
    pub edits: Option<&'a Edits>,
}

impl Audit {
    fn identity(&self, tunnel: TunnelId) -> Option<&Identity> {
        self.peers.get(&tunnel).map(|peer| &peer.settings.identity)
    }

    fn write_start(
        &self,
        time: Timestamp,
        mapping: Mapping,
        remote: Option<SocketAddr>,
        identity: Option<&Identity>,
    ) {
        let Mapping { protocol, inside, outside } = mapping;
        self.log.write(
            time,
            Event::NatStart { identity, protocol: &protocol_name(protocol), inside, outside, remote },
        );
    }

    fn write_end(
        &self,
        time: Timestamp,
        Mapping { protocol, inside, outside }: Mapping,
        remote: Option<SocketAddr>,
    ) {
        self.log.write(time, Event::NatEnd { protocol: &protocol_name(protocol), inside, outside, remote });
    }

    fn write_router_events(
        &self,
        events: &[MappingEvent],
        former: &FormerPeers,
        wall: impl Fn(Time) -> Timestamp,
    ) {
        let removal = |(at, event): (usize, &MappingEvent)| match event {
            MappingEvent::TunnelRemoved(tunnel) => Some((*tunnel, at)),
            _ => None,
        };
        let removals: HashMap<_, _> = events.iter().enumerate().filter_map(removal).collect();
        for (at, event) in events.iter().enumerate() {
            match *event {
                MappingEvent::Start(time, mapping, tunnel) => {
                    let is_former = removals.get(&tunnel).is_some_and(|removed_at| at < *removed_at);
                    let identity = if is_former { former.get(&tunnel) } else { self.identity(tunnel) };
                    self.write_start(wall(time), mapping, None, identity);
                }
                MappingEvent::End(time, mapping) => self.write_end(wall(time), mapping, None),
                MappingEvent::TunnelRemoved(_) => {}
            }
        }
    }
}

impl Supervisor {
    pub(super) fn mapping_source(&self) -> Result<Option<MappingSource>> {
        if !self.config.interface.audits_flows {
            return Ok(None);
        }
        let kernel = self.config.ports.is_empty().then(FlowEvents::listen).transpose();
        let kernel = kernel.context("AuditFlows cannot follow the kernel's connection tracking")?;
        Ok(Some(MappingSource { kernel, next_fetch: Instant::now(), last_fetch: wall_clock::now() }))
    }

    /// When `AuditFlows` is turned on, the mappings that exist already are logged as if they began then.
    pub(super) fn follow_mapping_settings(&mut self, audit: &mut Audit) -> Result<()> {
        if !self.config.interface.audits_flows {
            self.fetch_mappings(audit, false, &LastChange::default());
            audit.mappings = None;
        }
        if audit.mappings.is_some() {
            return Ok(());
        }
        let Some(source) = self.mapping_source()? else { return Ok(()) };
        let now = wall_clock::now();
        if audit.mappings.insert(source).kernel.is_some() {
            let time = clock::time();
            let start = |(mapping, remote)| FlowEvent { time, is_new: true, mapping, remote };
            let starts = source_nat_flows()?.into_iter().map(start);
            self.write_kernel_events(audit, starts, &LastChange::default(), |_| now);
            return Ok(());
        }
        self.packet_process.log_mappings(true)?;
        let (mut page, mut has_more, mut logged) = (0, true, HashSet::new());
        while has_more {
            let flows;
            (flows, has_more) = self.packet_process.nat_flows(page)?;
            // A mapping has a flow for each remote end.
            for flow in flows.into_iter().filter(|flow| logged.insert(flow.mapping)) {
                audit.write_start(now, flow.mapping, None, audit.identity(flow.tunnel));
            }
            page += 1;
        }
        Ok(())
    }

    /// Logs the start or end of each flow that belongs to a peer.
    fn write_kernel_events(
        &self,
        audit: &Audit,
        events: impl IntoIterator<Item = FlowEvent>,
        change: &LastChange,
        wall: impl Fn(Time) -> Timestamp,
    ) {
        let identity = |tunnel: TunnelId| change.former_peers.get(&tunnel).or(audit.identity(tunnel));
        let mut owner = once_for_each_address(|address| {
            self.owner_of_kernel_flow(address, change.edits).map(|tunnel| tunnel.and_then(identity))
        });
        for FlowEvent { time, is_new, mapping, remote } in events {
            match owner(mapping.inside.ip()) {
                Some(identity) if is_new => audit.write_start(wall(time), mapping, Some(remote), identity),
                Some(_) => audit.write_end(wall(time), mapping, Some(remote)),
                None => {}
            }
        }
    }

    pub(super) fn fetch_mappings(&mut self, audit: &mut Audit, stays_on: bool, change: &LastChange) {
        let Some(source) = &mut audit.mappings else { return };
        let (kernel_events, router_events) = match &source.kernel {
            Some(kernel) => (kernel.take(), MappingEvents::default()),
            // An error means that the packet process has ended, which the supervisor learns separately.
            None => (Default::default(), self.packet_process.log_mappings(stays_on).unwrap_or_default()),
        };
        let (now, wall_now) = (clock::time(), wall_clock::now());
        let wall = |time: Time| wall_now.checked_sub(now.since(time)).unwrap_or(wall_now);
        source.next_fetch = Instant::now() + FETCH_INTERVAL;
        let since = std::mem::replace(&mut source.last_fetch, wall_now);
        audit.write_router_events(&router_events.events, &change.former_peers, wall);
        let (events, lost_by_kernel) = kernel_events;
        self.write_kernel_events(audit, events, change, wall);
        audit.log.count_lost(router_events.lost.saturating_add(lost_by_kernel), since);
    }

    pub(in crate::supervisor) fn audit_mappings(&mut self, change: &LastChange) {
        self.with_audit(|this, audit| this.fetch_mappings(audit, true, change));
    }

    /// For a flow that we end because its address has left its peer. When the kernel tells of that, the flow no longer
    /// looks like a peer's.
    pub(in crate::supervisor) fn audit_ended_flows(&mut self, flows: Vec<(Mapping, SocketAddr)>) {
        self.with_audit(|this, audit| {
            let mut is_orphan =
                once_for_each_address(|address| this.owner_of_kernel_flow(address, None).is_none());
            let now = wall_clock::now();
            let flows = flows.into_iter().filter(|_| audit.mappings.is_some());
            for (mapping, remote) in flows.filter(|(mapping, _)| is_orphan(mapping.inside.ip())) {
                audit.write_end(now, mapping, Some(remote));
            }
        });
    }

    /// For a successor while both packet processes are paused. The predecessor logs all that has happened so far.
    pub(in crate::supervisor) fn take_over_mappings(&mut self) -> Result<()> {
        match self.audit.as_ref().and_then(|audit| audit.mappings.as_ref()) {
            Some(MappingSource { kernel: Some(kernel), .. }) => drop(kernel.take()),
            Some(_) => drop(self.packet_process.log_mappings(true)?),
            None => {}
        }
        Ok(())
    }
}
