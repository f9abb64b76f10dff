//! Routes, neighbours and ICMP, with no I/O and no clock. It sees tunnel identifiers and IP packets, and
//! knows no VPN protocol.
//!
//! Without ports the host's kernel routes, and this only chooses tunnels and checks sources.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]
#![forbid(unsafe_code)]

mod arp;
mod carrier;
mod config;
mod forward;
mod icmp;
mod ingress;
mod interface;
mod mss;
mod ndp;
mod neighbours;
mod prefix;
mod routes;

use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::{Context, Datagram, Inner, TunnelId};
use lanegate_packet::{Frame, Path, Time};

pub use crate::config::{Change, Device, PortConfig, Role, Route};
use crate::icmp::{IcmpError, TokenBucket};
use crate::interface::Interface;
use crate::routes::Routes;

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
    /// What the carrier brought in through the ports.
    pub received: Vec<Datagram>,
    ports: Vec<Interface>,
    routes: Routes,
    tunnel_mtu: usize,
    listen_port: u16,
    icmp_allowance: TokenBucket,
    next_id: u16,
}

impl Router {
    pub fn new(ports: Vec<(PortConfig, Device)>, tunnel_mtu: usize) -> Self {
        let ports: Vec<_> =
            ports.into_iter().map(|(config, device)| Interface::new(config, device)).collect();
        Self {
            to_host: Vec::new(),
            to_tunnels: Vec::new(),
            nested: Vec::new(),
            received: Vec::new(),
            routes: Routes::new(&ports),
            ports,
            tunnel_mtu,
            listen_port: 0,
            icmp_allowance: TokenBucket::default(),
            next_id: 0,
        }
    }

    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Allow(prefix, tunnel) => self.routes.tunnels.insert(prefix, tunnel),
            Change::Disallow(prefix) => self.routes.tunnels.remove(prefix),
            Change::Closed(tunnel) => self.ports.iter_mut().for_each(|port| port.neighbours.disown(tunnel)),
            Change::TunnelMtu(mtu) => self.tunnel_mtu = mtu,
            Change::ListenPort(port) => self.listen_port = port,
            Change::Host { addresses, networks } => self.routes.rebuild(&self.ports, &addresses, &networks),
        }
    }

    pub fn tunnel_mtu(&self) -> usize {
        self.tunnel_mtu
    }

    /// Ethernet frames that are ready to leave.
    pub fn to_port(&mut self, port: usize) -> &mut Vec<Frame> {
        &mut self.ports[port].outgoing
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.ports.iter().filter_map(Interface::next_deadline).min()
    }

    pub fn on_deadline(&mut self, context: &mut Context) {
        for port in 0..self.ports.len() {
            for (origin, frame) in self.ports[port].on_deadline(context) {
                self.refuse(origin, frame, IcmpError::NoNeighbour, context);
            }
        }
    }

    fn fresh_id(&mut self) -> u16 {
        self.next_id = self.next_id.wrapping_add(1);
        self.next_id
    }
}
