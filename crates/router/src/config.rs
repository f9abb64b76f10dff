//! The router's settings, and the messages by which the supervisor changes them.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU64;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::TunnelId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Accepts packets from any source whose route leads back out of this port.
    Inside,
    /// Accepts only tunnel datagrams and NAT replies, and answers ARP, NDP and pings.
    Outside,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub prefix: IpNet,
    /// The gateway, or `None` if the prefix is directly connected.
    pub via: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortConfig {
    pub role: Role,
    pub mtu: usize,
    pub vlan: Option<u16>,
    /// The port's own addresses, each with the prefix length of its subnet.
    pub addresses: Vec<IpNet>,
    /// The configured routes. An XDP port has none, as its routes are in the mirror of the kernel's routes.
    pub routes: Vec<Route>,
    pub neighbours: Vec<(IpAddr, Mac)>,
}

/// What is known of a port only once its device is open.
#[derive(Clone, Copy, Debug)]
pub struct DeviceInfo {
    /// The device's position among the engine's devices. Ports with different VLAN tags may share a device.
    pub index: usize,
    pub mac: Mac,
    pub finishes_checksums: bool,
    /// The kernel's interface index, if the port is mirrored: it copies a kernel link's addresses and routes.
    pub kernel_link: Option<u32>,
    /// For a mirrored DPDK port, the position of its host link's TAP device among the engine's devices.
    pub host_link: Option<usize>,
}

/// If any port is mirrored, the other ports are numbered from here, above any interface index that the kernel assigns.
pub const FIRST_UNMIRRORED_LINK: u32 = 1 << 30;

/// The number by which a `Path` names each port. A mirrored port's is its interface index in `kernel_links`.
pub fn link_numbers(kernel_links: &[Option<u32>]) -> Vec<u32> {
    let first = if kernel_links.iter().any(Option::is_some) { FIRST_UNMIRRORED_LINK } else { 1 };
    kernel_links.iter().zip(first..).map(|(link, own)| link.unwrap_or(own)).collect()
}

/// Our own TCP stack opens tunnel connections from these TCP ports, so the NAT never allocates them.
pub const DIAL_PORTS: RangeInclusive<u16> = 65_472..=65_535;
pub const MAX_NAT_ADDRESSES: usize = 256;

/// A port forward. It listens on the first NAT address of the target's IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Forward {
    /// The IP protocol number of TCP or UDP.
    pub protocol: u8,
    pub port: u16,
    /// No two forwards of one protocol have the same target.
    pub target: SocketAddr,
}

/// A port whose outgoing traffic is translated, and the addresses that it is translated to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uplink {
    pub port: u16,
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NatConfig {
    pub uplinks: Vec<Uplink>,
    pub ports: RangeInclusive<u16>,
    pub forwards: Vec<Forward>,
}

impl NatConfig {
    /// `None` unless the port is an uplink.
    pub fn addresses_on(&self, port: u16) -> Option<&[IpAddr]> {
        self.uplinks.iter().find(|uplink| uplink.port == port).map(|uplink| &uplink.addresses[..])
    }

    /// The address on which the port forwards of this IP version listen.
    pub fn first_address(&self, is_v4: bool) -> Option<IpAddr> {
        self.uplinks.first()?.addresses.iter().copied().find(|ip| ip.is_ipv4() == is_v4)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Protocol {
    Tcp,
    Udp,
    Icmp,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rule {
    pub prefix: IpNet,
    /// `None` matches any protocol.
    pub protocol: Option<Protocol>,
    /// The destination's TCP or UDP ports. An empty list matches any.
    pub ports: Vec<RangeInclusive<u16>>,
}

/// A peer's `Permit`, `Deny` and `RateLimit`. Each one that is empty is taken from the default policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
    /// The host's addresses on the TUN link, each with the prefix length of its subnet.
    pub addresses: Vec<IpNet>,
    /// The host's addresses on its other links, in the same form.
    pub other_addresses: Vec<IpNet>,
    /// The addresses that the nodes of a pool share. Every port takes tunnel datagrams for them.
    pub service_addresses: Vec<IpAddr>,
    /// With `Table = off`, only destinations that the kernel routes to the TUN link go into tunnels.
    pub follows_kernel_routes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Listener {
    /// Datagrams that directly follow the IP header, with this protocol number.
    Ip(u8),
    Udp(u16),
}

/// Where the ports take tunnel datagrams, besides the listening UDP port. `Via::Listener` has a position in `table`.
///
/// The host uses the same protocols and ports, so each datagram must start with a 32-bit number that tells whose it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listeners {
    pub table: Vec<Listener>,
    /// Datagrams that start with one of these or with zero are the host's.
    pub numbers_of_host: BTreeSet<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RouterChange {
    /// The prefix leads into this tunnel, and only this tunnel may send from it.
    Allow(IpNet, TunnelId),
    Disallow(IpNet),
    /// Replaces the tunnel's routed IPs.
    Routed(TunnelId, Vec<IpNet>),
    /// The tunnel's peer is gone, and the tunnel identifier may be reused for another peer.
    TunnelRemoved(TunnelId),
    /// The tunnel's peer is disabled. Its flows end, and its prefixes and policy stay.
    EndFlows(TunnelId),
    TunnelMtu(usize),
    ListenPort(u16),
    ListenTcp(Option<u16>),
    Listeners(Box<Listeners>),
    Relay(bool),
    /// Without ports: refuses a packet from peer to peer, instead of leaving it to the kernel.
    Isolate(bool),
    /// Sets one tunnel's policy, or with `None` the default policy.
    Policy(Option<TunnelId>, Box<Policy>),
    Nat(Option<Box<NatConfig>>),
    Host(Box<HostView>),
    /// The kernel's present settings for the mirrored port with this index, and an XDP port's MAC address.
    Port(u16, Box<PortConfig>, Option<Mac>),
    /// The kernel has resolved a neighbour of the mirrored port with this index, or with `None` has lost it.
    Neighbour(u16, IpAddr, Option<Mac>),
}
