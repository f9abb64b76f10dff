//! The *plan*: the list of items that a configuration needs on the host, which can be compared with an earlier one.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use anyhow::{Result, bail};
use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_router::{PortConfig, Role};
use serde::{Deserialize, Serialize};

use super::firewall::DefaultRouteRules;
use super::nat::KernelNat;
use super::netlink::{MAIN_TABLE, Rule};
use crate::config::values::NameServer;
use crate::config::{Config, Port, Table};

/// The metric of our unreachable routes, so high that any ordinary route wins. The link's index is added to it, so that
/// the routes of two gateways never collide.
pub const UNREACHABLE_METRIC: u32 = 4_000_000_000;
/// The metric of an [`Item::PortRoute`]. The link's index is added to it too.
pub const PORT_ROUTE_METRIC: u32 = 1_000_000;

/// One thing that the gateway puts on the host. The journal stores items, so their names and fields must not change.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Item {
    /// An address on the tunnel's link.
    Address(IpNet),
    /// The tunnel's link is up.
    LinkUp,
    /// The record that `resolvconf` has of the tunnel.
    Dns { servers: Vec<NameServer>, domains: Vec<String> },
    /// A route into the tunnel's link.
    Route { prefix: IpNet, table: u32 },
    /// A route into the tunnel's link, for the host to reach a network behind a DPDK port. The host's own routes win.
    PortRoute(IpNet),
    /// An unreachable route with a worse metric than ours. After a crash it keeps traffic from leaving in the clear.
    #[serde(rename = "Fence")]
    Unreachable { prefix: IpNet, table: u32, metric: u32 },
    /// A routing rule, which a default route into the tunnel needs.
    Rule { is_v4: bool, rule: Rule },
    /// The firewall rules that go with a default route into the tunnel.
    Firewall(Box<DefaultRouteRules>),
    /// The sysctl `src_valid_mark`, which makes the reverse-path filter heed marks.
    ValidMarks,
    /// NAT on the kernel path.
    Nat(Box<KernelNat>),
    /// One of the NAT's addresses, put on a link so that the host answers ARP and NDP for it.
    NatAddress { link: u32, address: IpAddr },
    /// A `ServiceAddress` on the loopback link.
    ServiceAddress(IpAddr),
    /// TCP and UDP ports of a NAT on XDP, which the kernel must not give to the host's own connections.
    ReservedPorts(RangeInclusive<u16>),
}

impl Item {
    pub fn outlives_link(&self) -> bool {
        !matches!(self, Self::Address(_) | Self::LinkUp | Self::Route { .. } | Self::PortRoute(_))
    }

    /// While there is no link, these keep the tunnel's traffic from leaving in the clear.
    pub fn fails_closed(&self) -> bool {
        matches!(self, Self::Unreachable { .. } | Self::Rule { .. } | Self::ValidMarks)
    }

    pub fn is_nat(&self) -> bool {
        matches!(self, Self::Nat(_) | Self::NatAddress { .. } | Self::ReservedPorts(_))
    }

    /// Whether the host can have only one of the two items, so that adding one replaces the other.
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
            | Self::Unreachable { prefix, .. } => prefix.addr().is_ipv6(),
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
            Self::Unreachable { prefix, .. } => write!(out, "the unreachable route to {prefix}"),
            Self::Rule { is_v4, rule } => {
                write!(out, "the IPv{} routing rule ", if *is_v4 { 4 } else { 6 })?;
                match rule {
                    Rule::Unmarked(mark) => write!(out, "`not fwmark {mark} lookup {mark}`"),
                    Rule::UnmarkedIfRefused(mark) => {
                        write!(out, "`not fwmark {mark} lookup {mark} suppress_prefixlength 0`")
                    }
                    Rule::MainWithoutDefault => write!(out, "`lookup main suppress_prefixlength 0`"),
                    Rule::MainFrom(address) => write!(out, "`from {address} lookup main`"),
                }
            }
            Self::Firewall(rules) => write!(out, "the IPv{} firewall rules", if rules.is_v4 { 4 } else { 6 }),
            Self::Nat(_) => write!(out, "the NAT's firewall table"),
            Self::NatAddress { address, .. } => write!(out, "the NAT address {address}"),
            Self::ServiceAddress(address) => write!(out, "the service address {address}"),
            Self::ReservedPorts(_) => write!(out, "net.ipv4.ip_local_reserved_ports"),
            Self::ValidMarks => write!(out, "net.ipv4.conf.all.src_valid_mark"),
        }
    }
}

pub fn route_taken(prefix: IpNet) -> String {
    format!(
        "the host has a route to {prefix} on another link; remove it, change AllowedIPs, or set `Table = off`"
    )
}

/// Whether a default route needs a table of its own, whose number is also the underlay's mark.
pub fn needs_mark(config: &Config, prefixes: &[IpNet]) -> bool {
    config.interface.table == Table::Auto && prefixes.iter().any(|prefix| prefix.prefix_len() == 0)
}

/// Whether the kernel adds a route to the subnet of this address.
pub fn has_subnet(address: &IpNet) -> bool {
    (1..address.max_prefix_len()).contains(&address.prefix_len())
}

/// The items for a configuration, except for NAT, in the order in which to add them.
pub fn items(config: &Config, prefixes: &[IpNet], mark: u32, link: u32) -> Result<Vec<Item>> {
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
        return Ok(items);
    }
    if let Table::Unknown(name) = &interface.table {
        bail!("{name} is no routing table; add it to /etc/iproute2/rt_tables, or correct the Table line");
    }
    let is_shared =
        |prefix: &IpNet| Address::from(prefix.addr()).is_link_local() || prefix.addr().is_multicast();
    let unreachable = |prefix: IpNet, table: u32| {
        let metric = UNREACHABLE_METRIC.saturating_add(link);
        (!is_shared(&prefix)).then_some(Item::Unreachable { prefix, table, metric })
    };
    let mut subnets: Vec<_> =
        interface.addresses.iter().copied().filter(has_subnet).map(|it| it.trunc()).collect();
    subnets.sort_unstable();
    subnets.dedup();
    if interface.table == Table::Auto {
        items.extend(subnets.iter().filter_map(|&subnet| unreachable(subnet, MAIN_TABLE)));
    }
    // The routing daemon adds the real routes. Unlike those above, this one counts while the gateway runs too.
    let table = if let Table::Id(table) = interface.table { table } else { MAIN_TABLE };
    let routed =
        config.routed_prefixes().into_iter().filter(|prefix| prefix.prefix_len() > 0 && !is_shared(prefix));
    items.extend(routed.map(|prefix| Item::Unreachable { prefix, table, metric: u32::MAX - link }));
    for &prefix in prefixes {
        let table = match interface.table {
            Table::Id(table) => table,
            _ if prefix.prefix_len() == 0 => mark,
            _ if subnets.iter().chain(&interface.addresses).any(|it| it.contains(&prefix)) => continue,
            _ => MAIN_TABLE,
        };
        items.extend(unreachable(prefix, table).into_iter().chain([Item::Route { prefix, table }]));
    }
    for default in prefixes.iter().filter(|prefix| interface.table == Table::Auto && prefix.prefix_len() == 0)
    {
        let is_v4 = default.addr().is_ipv4();
        let addresses =
            interface.addresses.iter().map(IpNet::addr).filter(|ip| ip.is_ipv4() == is_v4).collect();
        // The kernel tries the rule that was added last first.
        items.extend([Rule::Unmarked(mark), Rule::MainWithoutDefault].map(|rule| Item::Rule { is_v4, rule }));
        items.push(Item::Firewall(Box::new(DefaultRouteRules { is_v4, addresses, mark })));
        items.extend(is_v4.then_some(Item::ValidMarks));
    }
    items.extend(inside_networks(config).into_iter().map(Item::PortRoute));
    Ok(items)
}

/// With a default route into a tunnel, adds rules so that the host's replies from these addresses still use the main
/// table. Otherwise a peer that is allowed every address would lock the operator out.
pub fn with_reply_rules(mut items: Vec<Item>, addresses: &[IpAddr]) -> Vec<Item> {
    items.retain(|item| {
        !matches!(item, Item::Rule { rule: Rule::MainFrom(_) | Rule::UnmarkedIfRefused(_), .. })
    });
    for is_v4 in [true, false] {
        let mark_rule = |(at, item): (usize, &Item)| match *item {
            Item::Rule { is_v4: version, rule: Rule::Unmarked(mark) } if version == is_v4 => Some((at, mark)),
            _ => None,
        };
        let Some((at, mark)) = items.iter().enumerate().find_map(mark_rule) else { continue };
        let mut rules: Vec<_> =
            addresses.iter().filter(|it| it.is_ipv4() == is_v4).copied().map(Rule::MainFrom).collect();
        // If IPv6 finds no route for a new connection, it picks a source address and tries again. Without this rule,
        // the connection would then pass for a reply, and leave in the clear.
        rules.extend((!is_v4 && !rules.is_empty()).then_some(Rule::UnmarkedIfRefused(mark)));
        items.splice(at + 1..at + 1, rules.into_iter().map(|rule| Item::Rule { is_v4, rule }));
    }
    items
}

pub fn dpdk_ports(config: &Config, role: Role) -> impl Iterator<Item = &PortConfig> {
    config.ports.iter().filter_map(Port::static_router).filter(move |port| port.role == role)
}

pub fn inside_networks(config: &Config) -> Vec<IpNet> {
    let networks = dpdk_ports(config, Role::Inside).flat_map(|port| {
        port.addresses.iter().map(IpNet::trunc).chain(port.routes.iter().map(|it| it.prefix))
    });
    let mut networks: Vec<_> =
        networks.filter(|it| it.prefix_len() > 0 && !Address::from(it.addr()).is_link_local()).collect();
    networks.sort_unstable();
    networks.dedup();
    networks
}
