//! The router: tables of routes, neighbours, NAT flows and policy, and the functions in [`forward`] that take a batch
//! of packets through them. It does no I/O, reads no clock and knows no VPN protocol: a tunnel is only a number.
//!
//! Without bypass ports the kernel routes, and the router only chooses tunnels, checks sources, applies policy and
//! relays between peers.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]
#![forbid(unsafe_code)]

mod batch;
mod config;
mod fib;
mod flows;
mod forward;
mod handover;
mod icmp;
mod ip_ids;
mod link;
mod listeners;
mod nat;
mod neighbours;
mod own_addresses;
mod path_mtu;
mod policy;
mod prefix;
mod reassembly;
mod reserved;
mod shaper;
mod shard;

use std::ops::Range;
use std::sync::Arc;

use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Address, Time};

pub use crate::batch::{Batch, Notice, PacketHandoff};
pub use crate::config::*;
use crate::fib::{Fib, RouteCache};
pub use crate::fib::{
    MAIN_TABLE, MirrorChanges, MirrorVersion, MirrorWriter, NextHop, Rejection, RouteAction, RouteSet,
    RouteSetId, RoutingRule, RoutingRules, RuleAction, Selectors,
};
use crate::forward::{FastPath, Resumption};
use crate::icmp::{IcmpError, IcmpLimits};
use crate::ip_ids::IpIds;
use crate::link::Port;
pub use crate::link::multicast_groups;
pub use crate::nat::{
    EchoIds, MAX_FLOWS as MAX_NAT_FLOWS, Mapping, MappingEvent, MappingEvents, MappingLog, NatFlow, PortUsage,
};
use crate::nat::{ListenPorts, Nat};
use crate::neighbours::{Evidence, Report};
use crate::own_addresses::OwnAddresses;
use crate::path_mtu::PathMtus;
use crate::policy::Policies;
use crate::reassembly::Reassembly;
use crate::shaper::Shaper;
pub use crate::shard::Shard;

/// Where a packet came from, which is also where an ICMP message about it goes.
#[derive(Clone, Copy)]
enum Origin {
    Host,
    Tunnel(TunnelId),
    Port { port: u16, sender: Mac },
}

/// One worker's tables. The packets that it has routed wait in the worker's [`Batch`].
pub struct Router {
    shard: Shard,
    ports: Vec<Port>,
    fib: Fib,
    route_cache: RouteCache,
    fast_path: FastPath,
    nat: Option<Box<Nat>>,
    policies: Policies,
    shaper: Shaper<Resumption>,
    relays: bool,
    isolates: bool,
    tunnel_mtu: usize,
    /// The smallest MTU among the tunnel's and the ports', to which TCP's segment size is clamped.
    smallest_mtu: usize,
    listen_ports: ListenPorts,
    listeners: Listeners,
    path_mtus: PathMtus,
    /// Reassembly has two tables, so that fragments from ports cannot evict those that peers and the host have sent.
    port_fragments: Reassembly,
    inner_fragments: Reassembly,
    icmp_limits: IcmpLimits,
    ip_ids: IpIds,
}

impl Router {
    pub fn new(ports: Vec<(PortConfig, DeviceInfo)>, tunnel_mtu: usize, shard: Shard) -> Self {
        let links = link_numbers(&ports.iter().map(|(_, device)| device.kernel_link).collect::<Vec<_>>());
        let port = |(index, (config, device))| {
            Port::new(index, config, device, links[usize::from(index)], shard.announces_addresses())
        };
        let mut router = Self {
            ports: (0..).zip(ports).map(port).collect(),
            fib: Fib::default(),
            route_cache: RouteCache::default(),
            fast_path: FastPath::default(),
            nat: None,
            policies: Policies::default(),
            shaper: Shaper::default(),
            relays: false,
            isolates: false,
            tunnel_mtu: 0,
            smallest_mtu: 0,
            listen_ports: ListenPorts::default(),
            listeners: Listeners::default(),
            path_mtus: PathMtus::default(),
            port_fragments: Reassembly::default(),
            inner_fragments: Reassembly::default(),
            icmp_limits: IcmpLimits::default(),
            ip_ids: IpIds::new(shard.index, shard.count),
            shard,
        };
        router.follow_addresses();
        router.set_tunnel_mtu(tunnel_mtu);
        router
    }

    pub fn apply(&mut self, change: RouterChange, batch: &mut Batch) {
        use RouterChange::*;
        if matches!(change, Allow(..) | Disallow(_) | Routed(..) | Nat(_) | Host(_) | Port(..)) {
            self.route_cache.invalidate();
        }
        match change {
            Allow(prefix, tunnel) => self.fib.tunnels.insert(prefix, tunnel),
            Disallow(prefix) => self.fib.tunnels.remove(prefix),
            Routed(tunnel, prefixes) => self.fib.routed.set(tunnel, &prefixes),
            TunnelRemoved(tunnel) => {
                if self.fib.routed.remove(tunnel) {
                    self.route_cache.invalidate();
                }
                self.end_flows(tunnel, batch);
                self.policies.table.set(tunnel, config::Policy::default());
                if self.shard.other_owner(tunnel).is_none() {
                    self.shard.mapping_log().note_removal(tunnel);
                }
            }
            EndFlows(tunnel) => self.end_flows(tunnel, batch),
            TunnelMtu(mtu) => self.set_tunnel_mtu(mtu),
            ListenPort(port) => self.listen_ports.udp = port,
            ListenTcp(port) => self.listen_ports.tcp = port,
            Listeners(listeners) => {
                self.listen_ports.other_udp = listeners.udp_port();
                self.listeners = *listeners;
            }
            Relay(relays) => self.relays = relays,
            Isolate(isolates) => self.isolates = isolates,
            Policy(Some(tunnel), policy) => self.policies.table.set(tunnel, *policy),
            Policy(None, policy) => self.policies.table.set_default(*policy),
            Nat(config) => self.set_nat(config.map(|config| *config), batch.context.now),
            Host(host) => {
                self.fib.host = *host;
                self.follow_addresses();
            }
            Port(port, config, mac) => {
                let Some(port) = self.ports.get_mut(usize::from(port)) else { return };
                port.device.mac = mac.unwrap_or(port.device.mac);
                port.configure(*config);
                self.follow_addresses();
                self.set_tunnel_mtu(self.tunnel_mtu);
            }
            Neighbour(port, ip, mac) => match (self.ports.get_mut(usize::from(port)), mac) {
                (Some(port), Some(_)) => {
                    let evidence = Evidence { may_create: true, may_change: true, confirms: true };
                    port.apply_report(Report { address: ip.into(), mac, evidence }, batch);
                }
                (Some(port), None) => port.neighbours.forget(ip.into()),
                (None, _) => {}
            },
        }
    }

    /// Also drops the tunnel's packets that wait anywhere in the router.
    fn end_flows(&mut self, tunnel: TunnelId, batch: &mut Batch) {
        self.ports.iter_mut().for_each(|port| port.neighbours.forget_tunnel(tunnel));
        self.nat.iter_mut().for_each(|nat| nat.flows.forget_tunnel(tunnel));
        self.policies.end_flows(tunnel);
        self.shaper.forget_tunnel(tunnel);
        self.shard.start_next_generation(tunnel);
        self.inner_fragments.forget_tunnel(tunnel, &mut batch.context);
    }

    /// Switches to a new version of the kernel's routes. The time that this takes does not depend on their number.
    pub fn set_mirror(&mut self, version: MirrorVersion) {
        self.fib.mirror = version.mirror;
        match version.changed {
            Some(prefixes) => prefixes.into_iter().for_each(|prefix| self.route_cache.forget(prefix)),
            None => self.route_cache.invalidate(),
        }
    }

    /// Learns what another worker's router has heard from the network.
    pub fn apply_notice(&mut self, notice: Notice, batch: &mut Batch) {
        match notice {
            Notice::Neighbour(port, report) => self.ports[usize::from(port)].apply_report(report, batch),
            Notice::PathMtu(remote, mtu) => self.path_mtus.on_report(remote, mtu, batch.context.now),
        };
    }

    /// Rebuilds the tables that depend on the addresses of the host, the ports and the NAT.
    fn follow_addresses(&mut self) {
        self.fib.rebuild(&self.ports);
        self.policies.own_addresses = OwnAddresses::new(&self.fib.host, &self.ports);
    }

    fn set_tunnel_mtu(&mut self, mtu: usize) {
        self.tunnel_mtu = mtu;
        self.smallest_mtu = self.ports.iter().map(|port| port.config.mtu).fold(mtu, usize::min);
    }

    /// Another range of ports starts an empty NAT. [`Nat::update`] says which flows survive other changes.
    fn set_nat(&mut self, config: Option<NatConfig>, now: Time) {
        let config =
            config.filter(|config| config.uplinks.iter().all(|it| usize::from(it.port) < self.ports.len()));
        for port in &mut self.ports {
            let addresses =
                config.as_ref().and_then(|config| config.addresses_on(port.index)).unwrap_or_default();
            port.set_nat_addresses(addresses.iter().copied().map(Address::from).collect());
        }
        match (&mut self.nat, config) {
            (Some(nat), Some(new)) if nat.config.ports == new.ports => nat.update(new, now),
            (nat, config) => {
                nat.iter_mut().for_each(|nat| nat.close(now));
                *nat = config.map(|config| Box::new(self.shard.new_nat(config)));
            }
        }
        self.follow_addresses();
    }

    /// For the tests that compare the fast path with the slow path.
    pub fn disable_fast_path(&mut self) {
        self.fast_path.is_enabled = false;
    }

    pub fn tunnel_mtu(&self) -> usize {
        self.tunnel_mtu
    }

    pub fn listen_port(&self) -> u16 {
        self.listen_ports.udp
    }

    pub fn nat_flows(&self) -> usize {
        self.nat.as_ref().map_or(0, |nat| nat.flows.len())
    }

    /// The flows in some slots of the NAT's table, and whether it has further slots.
    pub fn list_nat_flows(&self, slots: Range<usize>) -> (Vec<NatFlow>, bool) {
        self.nat.as_ref().map(|nat| nat.list(slots)).unwrap_or_default()
    }

    pub fn mapping_log(&self) -> Arc<MappingLog> {
        self.shard.mapping_log().clone()
    }

    /// All routers give the same answer, as they share the ports.
    pub fn nat_port_usage(&self) -> PortUsage {
        self.nat.as_ref().map(|nat| nat.port_usage()).unwrap_or_default()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let tables = [
            self.nat.as_ref().and_then(|nat| nat.flows.next_deadline()),
            self.policies.next_deadline(),
            self.shaper.next_deadline(),
            self.port_fragments.next_deadline(),
            self.inner_fragments.next_deadline(),
        ];
        self.ports.iter().map(Port::next_deadline).chain(tables).flatten().min()
    }

    /// Runs the timers that are due. The work of one call is bounded, so the next deadline may be due already.
    pub fn on_deadline(&mut self, batch: &mut Batch) {
        for port in 0..self.ports.len() {
            for (origin, mut frame) in self.ports[port].on_deadline(batch) {
                self.nat.as_ref().and_then(|nat| nat.restore_source(&mut frame));
                self.reject(origin, frame, IcmpError::NoNeighbour, batch);
            }
        }
        self.nat.iter_mut().for_each(|nat| nat.expire(batch.context.now));
        self.policies.expire(batch.context.now);
        self.release_delayed(batch.context.now, batch);
        while let Some((origin, mut first_fragment)) = (self.port_fragments.pop_expired(&mut batch.context))
            .or_else(|| self.inner_fragments.pop_expired(&mut batch.context))
        {
            if !self.is_outside(origin) {
                self.send_error(origin, &mut first_fragment, IcmpError::ReassemblyExpired, batch);
            }
        }
    }

    #[inline(always)]
    fn port(&self, index: u16) -> &Port {
        &self.ports[usize::from(index)]
    }

    fn is_outside(&self, origin: Origin) -> bool {
        matches!(origin, Origin::Port { port, .. } if self.port(port).config.role == Role::Outside)
    }
}
