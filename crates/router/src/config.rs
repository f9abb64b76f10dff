//! What the router is told.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU64;
use std::ops::RangeInclusive;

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
    pub vlan: Option<u16>,
    /// Ours, each with the length of its subnet.
    pub addresses: Vec<IpNet>,
    pub routes: Vec<Route>,
    pub neighbours: Vec<(IpAddr, Mac)>,
}

/// What is known of a port only once its device is open.
#[derive(Clone, Copy, Debug)]
pub struct DeviceInfo {
    /// Ports with different VLAN tags may have the same.
    pub index: usize,
    pub mac: Mac,
    pub finishes_checksums: bool,
    /// The kernel's index for the link, if it keeps it.
    pub kernel_link: Option<u32>,
}

/// Above every index that the kernel gives a link by itself.
pub const FIRST_LINK_BESIDE_KERNEL: u32 = 1 << 30;

/// How paths name each port, given the kernel's index for those that it shares.
pub fn link_numbers(kernel_links: &[Option<u32>]) -> Vec<u32> {
    let first = if kernel_links.iter().any(Option::is_some) { FIRST_LINK_BESIDE_KERNEL } else { 1 };
    kernel_links.iter().zip(first..).map(|(link, own)| link.unwrap_or(own)).collect()
}

/// The TCP carrier opens its connections from these ports, so NAT leaves them alone.
pub const DIAL_PORTS: RangeInclusive<u16> = 65_472..=65_535;
pub const MAX_NAT_ADDRESSES: usize = 256;

/// A port of the first NAT address of the target's IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Forward {
    /// TCP's or UDP's number.
    pub protocol: u8,
    pub port: u16,
    /// No two forwards of a protocol have the same.
    pub target: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NatConfig {
    /// The position of the port by which peers leave.
    pub port: u16,
    pub addresses: Vec<IpAddr>,
    pub ports: RangeInclusive<u16>,
    pub forwards: Vec<Forward>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    Tcp,
    Udp,
    Icmp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub prefix: IpNet,
    /// `None` means any.
    pub protocol: Option<Protocol>,
    /// Empty means any.
    pub ports: Vec<RangeInclusive<u16>>,
}

/// Each part that a peer leaves empty is taken from the default policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub permit: Vec<Rule>,
    pub deny: Vec<Rule>,
    pub bits_per_second: Option<NonZeroU64>,
}

impl Policy {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.permit.is_empty() && self.deny.is_empty() && self.bits_per_second.is_none()
    }
}

/// What the router must know of the host's own network.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostView {
    /// On the tunnel's link, each with its subnet.
    pub addresses: Vec<IpNet>,
    /// Reached by its other links.
    pub networks: Vec<IpNet>,
    /// If given, only these prefixes lead into tunnels, and the allowed IPs only choose among them.
    pub steered: Option<Vec<IpNet>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RouterChange {
    /// The prefix leads into this tunnel, and only this tunnel may send from it.
    Allow(IpNet, TunnelId),
    Disallow(IpNet),
    /// The tunnel's peer is gone, and its identifier may go to another.
    Closed(TunnelId),
    TunnelMtu(usize),
    ListenPort(u16),
    ListenTcp(Option<u16>),
    Relay(bool),
    /// For one peer, or the default.
    Policy(Option<TunnelId>, Box<Policy>),
    Nat(Option<Box<NatConfig>>),
    Host(Box<HostView>),
    /// What the kernel now has for the shared port at this position.
    Port(u16, Box<PortConfig>, Mac),
    /// What the kernel knows of a shared port's neighbour.
    Neighbour(u16, IpAddr, Option<Mac>),
}
