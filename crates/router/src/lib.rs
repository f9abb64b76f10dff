//! Routes, neighbours, ICMP, fragments, NAT and policy, with no I/O and no clock. It sees tunnel
//! identifiers and IP packets, and knows no VPN protocol.
//!
//! Without ports the host's kernel routes, and this only chooses tunnels, checks sources, applies policy
//! and relays.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]
#![forbid(unsafe_code)]

mod arp;
mod carrier;
mod config;
mod exit;
mod express;
mod flows;
mod forward;
mod icmp;
mod ingress;
mod interface;
mod mss;
mod nat;
mod ndp;
mod neighbours;
mod path_mtu;
mod policy;
mod prefix;
mod reassembly;
mod reserved;
mod routes;
mod team;

use ahash::RandomState;
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::{Context, Datagram, Inner, TunnelId};
use lanegate_packet::{Address, Frame, Path, Time, TokenBucket};

pub use crate::config::*;
use crate::express::Express;
use crate::icmp::IcmpError;
use crate::interface::Interface;
pub use crate::nat::EchoIds;
use crate::nat::{Nat, OwnPorts};
use crate::neighbours::{Evidence, Report};
use crate::path_mtu::PathMtus;
use crate::policy::Policies;
use crate::reassembly::Reassembly;
use crate::routes::Routes;
pub use crate::team::{Handoff, Shard};

/// Where a packet came from, and so where an answer goes.
#[derive(Clone, Copy)]
enum Origin {
    Host,
    Tunnel(TunnelId),
    Port { port: u16, sender: Mac },
}

pub struct Router {
    /// The router fills these queues and the ports' own, and the caller empties them.
    pub to_host: Vec<Frame>,
    pub to_tunnels: Vec<Inner>,
    /// Our own datagrams that the host has routed into a tunnel, each with its destination.
    pub nested: Vec<(Inner, Path)>,
    /// What the UDP carrier brought in through the ports.
    pub received: Vec<Datagram>,
    /// IP packets of the TCP carrier.
    pub to_streams: Vec<Frame>,
    /// The carrier's datagrams that no port has a route for.
    pub unrouted: Vec<Datagram>,
    /// Each with the router of the team that it is for.
    pub errands: Vec<(usize, Handoff)>,
    seat: Shard,
    /// How often each tunnel has been closed.
    closures: Vec<u16>,
    nats_made: u64,
    ports: Vec<Interface>,
    routes: Routes,
    express: Express,
    host: HostView,
    nat: Option<Box<Nat>>,
    policies: Policies,
    relays: bool,
    tunnel_mtu: usize,
    /// Of the tunnel and the ports.
    narrowest_mtu: usize,
    own_ports: OwnPorts,
    path_mtus: PathMtus,
    /// Apart, so that strangers' fragments cannot push out those of peers.
    port_fragments: Reassembly,
    inner_fragments: Reassembly,
    icmp_allowance: TokenBucket,
    /// Apart, because transfers stall without these, and anyone can use up the other.
    too_big_allowance: TokenBucket,
    report_allowance: TokenBucket,
    next_id: u16,
    /// So that no two routers of a team use one identifier.
    id_step: u16,
    id_hasher: RandomState,
    packets_cut: u64,
}

impl Router {
    pub fn new(ports: Vec<(PortConfig, DeviceInfo)>, tunnel_mtu: usize, seat: Shard) -> Self {
        let links = link_numbers(&ports.iter().map(|(_, device)| device.kernel_link).collect::<Vec<_>>());
        let interface = |((config, device), link)| Interface::new(config, device, link, seat.index == 0);
        let mut router = Self {
            to_host: Vec::new(),
            to_tunnels: Vec::new(),
            nested: Vec::new(),
            received: Vec::new(),
            to_streams: Vec::new(),
            unrouted: Vec::new(),
            errands: Vec::new(),
            closures: Vec::new(),
            nats_made: 0,
            ports: ports.into_iter().zip(links).map(interface).collect(),
            routes: Routes::default(),
            express: Express::default(),
            host: HostView::default(),
            nat: None,
            policies: Policies::default(),
            relays: false,
            tunnel_mtu: 0,
            narrowest_mtu: 0,
            own_ports: OwnPorts::default(),
            path_mtus: PathMtus::default(),
            port_fragments: Reassembly::default(),
            inner_fragments: Reassembly::default(),
            icmp_allowance: TokenBucket::default(),
            too_big_allowance: TokenBucket::default(),
            report_allowance: TokenBucket::default(),
            next_id: seat.index as u16,
            id_step: seat.size.next_power_of_two() as u16,
            id_hasher: RandomState::new(),
            packets_cut: 0,
            seat,
        };
        router.routes.rebuild(&router.ports, &router.host);
        router.set_tunnel_mtu(tunnel_mtu);
        router
    }

    pub fn apply(&mut self, change: RouterChange, context: &mut Context) {
        if matches!(
            change,
            RouterChange::Allow(..)
                | RouterChange::Disallow(_)
                | RouterChange::Nat(_)
                | RouterChange::Host(_)
                | RouterChange::Port(..)
        ) {
            self.express.forget_routes();
        }
        match change {
            RouterChange::Allow(prefix, tunnel) => self.routes.tunnels.insert(prefix, tunnel),
            RouterChange::Disallow(prefix) => self.routes.tunnels.remove(prefix),
            RouterChange::Closed(tunnel) => {
                self.ports.iter_mut().for_each(|port| port.neighbours.disown(tunnel));
                self.nat.iter_mut().for_each(|nat| nat.flows.disown(tunnel));
                self.policies.close(tunnel);
                self.count_closure(tunnel);
                self.inner_fragments.forget(tunnel.0, context);
            }
            RouterChange::TunnelMtu(mtu) => self.set_tunnel_mtu(mtu),
            RouterChange::ListenPort(port) => self.own_ports.udp = port,
            RouterChange::ListenTcp(port) => self.own_ports.tcp = port,
            RouterChange::Relay(relays) => self.relays = relays,
            RouterChange::Policy(tunnel, policy) => self.policies.set(tunnel, *policy),
            RouterChange::Nat(config) => self.set_nat(config.map(|config| *config)),
            RouterChange::Host(host) => {
                self.host = *host;
                self.routes.rebuild(&self.ports, &self.host);
            }
            RouterChange::Port(port, config, mac) => {
                let Some(port) = self.ports.get_mut(usize::from(port)) else { return };
                port.device.mac = mac;
                port.configure(*config);
                self.routes.rebuild(&self.ports, &self.host);
                self.set_tunnel_mtu(self.tunnel_mtu);
            }
            RouterChange::Neighbour(port, ip, mac) => match (self.ports.get_mut(usize::from(port)), mac) {
                (Some(port), Some(_)) => {
                    let evidence = Evidence { may_create: true, may_change: true, confirms: true };
                    port.take_report(Report { address: ip.into(), mac, evidence }, context);
                }
                (Some(port), None) => port.neighbours.forget(ip.into()),
                (None, _) => {}
            },
        }
    }

    fn set_tunnel_mtu(&mut self, mtu: usize) {
        self.tunnel_mtu = mtu;
        self.narrowest_mtu = self.ports.iter().map(|port| port.config.mtu).fold(mtu, usize::min);
    }

    /// Flows survive a change of the forwarded ports, and no other.
    fn set_nat(&mut self, config: Option<NatConfig>) {
        let config = config.filter(|config| usize::from(config.port) < self.ports.len());
        if let (Some(nat), Some(new)) = (&mut self.nat, &config)
            && (nat.config.port, &nat.config.addresses, &nat.config.ports)
                == (new.port, &new.addresses, &new.ports)
        {
            return nat.set_forwards(new.forwards.clone());
        }
        for (index, port) in (0..).zip(&mut self.ports) {
            let own =
                config.iter().filter(|config| config.port == index).flat_map(|config| &config.addresses);
            port.answer_for(own.copied().map(Address::from).collect());
        }
        self.nats_made += 1;
        self.nat = config.map(|config| Box::new(Nat::new(config, &self.seat, self.nats_made)));
        self.routes.rebuild(&self.ports, &self.host);
    }

    /// For the tests, which compare the short cut with the general way.
    pub fn take_no_short_cuts(&mut self) {
        self.express.is_on = false;
    }

    pub fn tunnel_mtu(&self) -> usize {
        self.tunnel_mtu
    }

    pub fn nat_flows(&self) -> usize {
        self.nat.as_ref().map_or(0, |nat| nat.flows.len())
    }

    /// For each port, its device and the Ethernet frames that are ready to leave.
    pub fn to_devices(&mut self) -> impl Iterator<Item = (usize, &mut Vec<Frame>)> {
        self.ports.iter_mut().map(|port| (port.device.index, &mut port.outgoing))
    }

    /// The neighbours of shared ports that the kernel is to ask for, each with the position of its port.
    pub fn wanted_neighbours(&mut self) -> impl Iterator<Item = (u16, Address)> {
        (0..).zip(&mut self.ports).flat_map(|(at, port)| port.wanted.drain(..).map(move |it| (at, it)))
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let tables = [
            self.nat.as_ref().and_then(|nat| nat.flows.next_deadline()),
            self.policies.next_deadline(),
            self.port_fragments.next_deadline(),
            self.inner_fragments.next_deadline(),
        ];
        self.ports.iter().map(Interface::next_deadline).chain(tables).flatten().min()
    }

    /// Does a bounded amount of work; the next deadline may be due already.
    pub fn on_deadline(&mut self, context: &mut Context) {
        for port in 0..self.ports.len() {
            for (origin, mut frame) in self.ports[port].on_deadline(context) {
                self.nat.as_ref().and_then(|nat| nat.restore_source(&mut frame));
                self.refuse(origin, frame, IcmpError::NoNeighbour, context);
            }
        }
        self.nat.iter_mut().for_each(|nat| nat.expire(context.now));
        self.policies.expire(context.now);
        while let Some((origin, mut first)) =
            self.port_fragments.pop_expired(context).or_else(|| self.inner_fragments.pop_expired(context))
        {
            if !matches!(origin, Origin::Port { port, .. } if self.role(port) == Role::Outside) {
                self.send_error(origin, &mut first, IcmpError::ReassemblyExpired, context);
            }
        }
    }

    #[inline]
    fn fresh_id(&mut self) -> u16 {
        self.next_id = self.next_id.wrapping_add(self.id_step);
        self.next_id
    }
}
