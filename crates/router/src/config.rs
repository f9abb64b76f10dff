//! What the router is told.

use std::net::IpAddr;

use ipnet::IpNet;
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::TunnelId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Admits the sources that it has a route back to.
    Inside,
    /// Admits only the carrier, and answers neighbours and pings.
    Outside,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub prefix: IpNet,
    /// `None` if the prefix is on the link.
    pub via: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortConfig {
    pub role: Role,
    pub mtu: usize,
    /// Ours, each with the length of its subnet.
    pub addresses: Vec<IpNet>,
    pub routes: Vec<Route>,
    pub neighbours: Vec<(IpAddr, Mac)>,
}

/// What is known of a port only once it is open.
#[derive(Clone, Copy, Debug)]
pub struct Device {
    pub mac: Mac,
    pub finishes_checksums: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// The prefix leads into this tunnel, and only this tunnel may send from it.
    Allow(IpNet, TunnelId),
    Disallow(IpNet),
    /// The tunnel's peer is gone, and its identifier may go to another.
    Closed(TunnelId),
    TunnelMtu(usize),
    ListenPort(u16),
    /// The host's addresses on the tunnel's link, and the networks on its other links.
    Host {
        addresses: Vec<IpNet>,
        networks: Vec<IpNet>,
    },
}
