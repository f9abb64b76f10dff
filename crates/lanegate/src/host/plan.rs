//! What the host should have for a configuration, as a list that can be compared with an earlier one.

use std::collections::HashSet;
use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use anyhow::Result;
use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_packet::ip::{V6_HEADER_LEN, V6_MIN_MTU};
use lanegate_packet::transport::UDP_HEADER_LEN;
use lanegate_packet::tunnel::DataPlane;
use lanegate_router::Role;
use lanegate_wireguard::WireGuardData;
use serde::{Deserialize, Serialize};

use super::firewall::Guard;
use super::nat::KernelNat;
use super::netlink::{MAIN_TABLE, Netlink, RouteInfo, Rule};
use crate::config::{Config, MIN_MTU, Port, Table};

const FIRST_AUTOMATIC_TABLE: u32 = 51_820;
/// Added to the link's index, so that two tunnels never collide. Any ordinary route is better.
pub const FENCE_METRIC: u32 = 4_000_000_000;
const OVERHEAD: u32 = (V6_HEADER_LEN + UDP_HEADER_LEN + WireGuardData::OVERHEAD) as u32;
const ETHERNET_MTU: u32 = 1500;

/// Items are stored in the journal, so their names and fields are a format.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Item {
    Address(IpNet),
    LinkUp,
    Dns {
        servers: Vec<IpAddr>,
        domains: Vec<String>,
    },
    Route {
        prefix: IpNet,
        table: u32,
    },
    /// For the host's own traffic to a network behind a bypass port. Any route that it has already is better.
    PortRoute(IpNet),
    /// An unreachable route behind one of ours. After a crash it refuses what would leave in the clear.
    Fence {
        prefix: IpNet,
        table: u32,
        metric: u32,
    },
    Rule {
        is_v4: bool,
        rule: Rule,
    },
    Firewall(Box<Guard>),
    /// The reverse-path filter heeds marks.
    ValidMarks,
    Nat(Box<KernelNat>),
    /// So that the host answers for one of the NAT's addresses.
    NatAddress {
        link: u32,
        address: IpAddr,
    },
    /// Ports of a NAT on XDP, which the kernel must not give to the host's own connections.
    ReservedPorts(RangeInclusive<u16>),
}

impl Item {
    pub fn outlives_link(&self) -> bool {
        !matches!(self, Self::Address(_) | Self::LinkUp | Self::Route { .. } | Self::PortRoute(_))
    }

    /// While there is no link, these keep the tunnel's traffic from leaving in the clear.
    pub fn fails_closed(&self) -> bool {
        matches!(self, Self::Fence { .. } | Self::Rule { .. } | Self::ValidMarks)
    }

    /// The host has room for only one of the two.
    pub fn displaces(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Dns { .. }, Self::Dns { .. }) | (Self::Nat(_), Self::Nat(_)) => true,
            (Self::Firewall(one), Self::Firewall(other)) => one.is_v4 == other.is_v4,
            _ => false,
        }
    }

    pub fn is_v6(&self) -> bool {
        match self {
            Self::Address(prefix)
            | Self::PortRoute(prefix)
            | Self::Route { prefix, .. }
            | Self::Fence { prefix, .. } => prefix.addr().is_ipv6(),
            Self::Rule { is_v4, .. } => !is_v4,
            _ => false,
        }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Address(address) => write!(out, "the address {address}"),
            Self::LinkUp => write!(out, "the link"),
            Self::Dns { .. } => write!(out, "the name servers"),
            Self::Route { prefix, .. } | Self::PortRoute(prefix) => write!(out, "the route to {prefix}"),
            Self::Fence { prefix, .. } => write!(out, "the unreachable route to {prefix}"),
            Self::Rule { .. } => write!(out, "a routing rule"),
            Self::Firewall(_) => write!(out, "the firewall rules"),
            Self::Nat(_) => write!(out, "NAT"),
            Self::NatAddress { address, .. } => write!(out, "the NAT address {address}"),
            Self::ReservedPorts(_) => write!(out, "net.ipv4.ip_local_reserved_ports"),
            Self::ValidMarks => write!(out, "net.ipv4.conf.all.src_valid_mark"),
        }
    }
}

/// Whether a default route needs a table of its own, named like the carrier's mark.
pub fn needs_mark(config: &Config, prefixes: &[IpNet]) -> bool {
    config.interface.table == Table::Auto && prefixes.iter().any(|prefix| prefix.prefix_len() == 0)
}

pub fn free_table(netlink: &mut Netlink) -> Result<u32> {
    let mut used = HashSet::new();
    netlink.routes(|route| used.extend([route.table]))?;
    Ok((FIRST_AUTOMATIC_TABLE..u32::MAX).find(|table| !used.contains(table)).unwrap_or(u32::MAX))
}

/// In the order in which to add them.
pub fn items(config: &Config, prefixes: &[IpNet], mark: u32, link: u32) -> Vec<Item> {
    let interface = &config.interface;
    let mut items: Vec<_> =
        interface.addresses.iter().copied().map(Item::Address).chain([Item::LinkUp]).collect();
    if !interface.dns_servers.is_empty() {
        items.push(Item::Dns {
            servers: interface.dns_servers.clone(),
            domains: interface.dns_domains.clone(),
        });
    }
    if interface.table == Table::Off {
        return items;
    }
    let fence = |prefix: IpNet, table: u32| {
        let is_shared = Address::from(prefix.addr()).is_link_local() || prefix.addr().is_multicast();
        (!is_shared).then_some(Item::Fence { prefix, table, metric: FENCE_METRIC.saturating_add(link) })
    };
    let has_route = |address: &&IpNet| (1..address.max_prefix_len()).contains(&address.prefix_len());
    let mut subnets: Vec<_> = interface.addresses.iter().filter(has_route).map(IpNet::trunc).collect();
    subnets.sort_unstable();
    subnets.dedup();
    if interface.table == Table::Auto {
        items.extend(subnets.iter().filter_map(|&subnet| fence(subnet, MAIN_TABLE)));
    }
    for &prefix in prefixes {
        let table = match interface.table {
            Table::Id(table) => table,
            _ if prefix.prefix_len() == 0 => mark,
            _ if subnets.iter().chain(&interface.addresses).any(|it| it.contains(&prefix)) => continue,
            _ => MAIN_TABLE,
        };
        items.extend(fence(prefix, table).into_iter().chain([Item::Route { prefix, table }]));
    }
    for default in prefixes.iter().filter(|prefix| interface.table == Table::Auto && prefix.prefix_len() == 0)
    {
        let is_v4 = default.addr().is_ipv4();
        let addresses =
            interface.addresses.iter().map(IpNet::addr).filter(|ip| ip.is_ipv4() == is_v4).collect();
        // A later rule is looked at earlier.
        items.extend([Rule::Unmarked(mark), Rule::MainWithoutDefault].map(|rule| Item::Rule { is_v4, rule }));
        items.push(Item::Firewall(Box::new(Guard { is_v4, addresses, mark })));
        items.extend(is_v4.then_some(Item::ValidMarks));
    }
    items.extend(inside_networks(config).into_iter().map(Item::PortRoute));
    items
}

/// Beside a default route into a tunnel, whoever reaches the host at one of these addresses is still answered
/// the way they came. Otherwise a peer that owns every address would lock the operator out.
pub fn with_direct_answers(mut items: Vec<Item>, addresses: &[IpAddr]) -> Vec<Item> {
    items.retain(|item| !matches!(item, Item::Rule { rule: Rule::MainFrom(_), .. }));
    for is_v4 in [true, false] {
        if items.contains(&Item::Rule { is_v4, rule: Rule::MainWithoutDefault }) {
            let of_version = addresses.iter().filter(|address| address.is_ipv4() == is_v4);
            items.extend(of_version.map(|address| Item::Rule { is_v4, rule: Rule::MainFrom(*address) }));
        }
    }
    items
}

pub fn inside_networks(config: &Config) -> Vec<IpNet> {
    let ports = config.ports.iter().filter_map(Port::router).filter(|port| port.role == Role::Inside);
    let networks = ports.flat_map(|port| {
        port.addresses.iter().map(IpNet::trunc).chain(port.routes.iter().map(|it| it.prefix))
    });
    let mut networks: Vec<_> =
        networks.filter(|it| it.prefix_len() > 0 && !Address::from(it.addr()).is_link_local()).collect();
    networks.sort_unstable();
    networks.dedup();
    networks
}

/// The file's, or else what fits the narrowest way to the endpoints.
pub fn mtu(
    config: &Config,
    endpoints: &HashSet<IpAddr>,
    mark: u32,
    own_link: u32,
    netlink: &mut Netlink,
) -> Result<u32> {
    if let Some(mtu) = config.interface.mtu {
        return Ok(mtu.into());
    }
    let port_mtu = |role: Role| {
        config
            .ports
            .iter()
            .filter_map(Port::router)
            .filter(|it| it.role == role)
            .map(|it| it.mtu as u32)
            .min()
    };
    let has_kernel_links = config.ports.iter().any(|port| port.kernel_link().is_some());
    let carrier_mtu = match port_mtu(Role::Outside).or(port_mtu(Role::Inside).filter(|_| !has_kernel_links)) {
        Some(mtu) => mtu,
        None => host_mtu(endpoints, mark, own_link, netlink)?.unwrap_or(ETHERNET_MTU),
    };
    let needs_v6 =
        config.interface.addresses.iter().copied().chain(config.prefixes()).any(|it| it.addr().is_ipv6());
    // IPv6 needs its minimum even if the carrier must then fragment.
    Ok(carrier_mtu.min(u16::MAX.into()).saturating_sub(OVERHEAD).max(if needs_v6 {
        V6_MIN_MTU as u32
    } else {
        MIN_MTU.into()
    }))
}

fn host_mtu(
    endpoints: &HashSet<IpAddr>,
    mark: u32,
    own_link: u32,
    netlink: &mut Netlink,
) -> Result<Option<u32>> {
    let mut ways = HashSet::new();
    let way = |route: RouteInfo| route.link.filter(|link| *link != own_link).map(|link| (link, route.mtu));
    ways.extend(endpoints.iter().filter_map(|&ip| netlink.route_to(ip, None, mark).and_then(way)));
    if ways.is_empty() {
        netlink.routes(|route| {
            if ways.is_empty()
                && route.table == MAIN_TABLE
                && route.prefix.prefix_len() == 0
                && route.prefix.addr().is_ipv4()
            {
                ways.extend(way(route));
            }
        })?;
    }
    Ok(ways
        .into_iter()
        .filter_map(|(link, mtu)| mtu.or_else(|| Some(netlink.link_at(link).ok()??.mtu)))
        .min())
}
