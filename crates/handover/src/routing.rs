//! What the routers have learned from packets. The routes and the configuration come from the new supervisor.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::Moment;

/// An IP address, with a TCP or UDP port or an ICMP identifier.
pub type TransportAddress = (IpAddr, u16);

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// Each flow, with what its inside address and port become.
    pub nat_flows: Vec<(Flow, TransportAddress)>,
    /// The connections that remote hosts have opened to peers with rules.
    pub policy_flows: Vec<Flow>,
    pub neighbours: Vec<Neighbour>,
    pub path_mtus: Vec<PathMtu>,
}

impl State {
    pub fn append(&mut self, mut other: Self) {
        // The first worker's flows stay where they are, as there may be millions.
        if self.nat_flows.is_empty() {
            std::mem::swap(&mut self.nat_flows, &mut other.nat_flows);
        }
        self.nat_flows.extend(other.nat_flows);
        self.policy_flows.extend(other.policy_flows);
        self.neighbours.extend(other.neighbours);
        self.path_mtus.extend(other.path_mtus);
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Flow {
    pub tunnel: u32,
    pub protocol: u8,
    pub inside: TransportAddress,
    pub remote: TransportAddress,
    /// In seconds of `CLOCK_BOOTTIME`.
    pub last_used: u32,
    /// From the lowest bit up: a segment from the peer, one to the peer, a FIN from the peer, one to it, and a reset.
    pub tcp_state: u8,
    /// The high half of the last TCP acknowledgement number from the peer, and of the last to the peer.
    pub acknowledged: [u16; 2],
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Neighbour {
    /// The index of the bypass port.
    pub port: u16,
    pub address: IpAddr,
    pub mac: [u8; 6],
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PathMtu {
    pub remote: IpAddr,
    pub mtu: u32,
    pub expiry: Moment,
}
