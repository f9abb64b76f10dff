//! The forwarding tables: the peers' prefixes, the gateway's own addresses and configured routes, and the mirror of the
//! kernel's routes. The underlay (the tunnels' outer packets) is never routed into a tunnel, so a peer that is allowed
//! every address makes no routing loop.

mod mirror;
mod multipath;
mod route_cache;
mod routed;
mod rules;

use std::sync::Arc;

use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_packet::tunnel::TunnelId;

use self::mirror::{KernelRoute, Mirror};
pub use self::mirror::{
    MAIN_TABLE, MirrorChanges, MirrorVersion, MirrorWriter, NextHop, Rejection, RouteAction, RouteSet,
    RouteSetId,
};
pub use self::multipath::{choose_hop, flow_hash, mix};
pub use self::route_cache::{AddressTable, CachedRoute, RouteCache, address_table, slot};
use self::routed::RoutedIps;
pub(crate) use self::rules::Flow;
pub use self::rules::{RoutingRule, RoutingRules, RuleAction, Selectors};
use crate::config::HostView;
use crate::link::Port;
use crate::prefix::{Match, PrefixTable};

/// Where the route for an inner packet leads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// To an address of a port or of the NAT, or to a service address.
    Local,
    /// To one of the host's addresses on the TUN link.
    Host,
    /// To a network that the host reaches by a link that is not a bypass port, or by a route that is left to it.
    BehindHost,
    Tunnel(TunnelId),
    /// Out of a port. `is_default` marks a default route.
    Port {
        port: u16,
        via: Option<Address>,
        is_default: bool,
    },
    /// The kernel routes the address to the TUN link, but it is in no peer's allowed IPs.
    TunLink,
    Broadcast,
    Unreachable,
    Rejected(Rejection),
}

/// The result of a lookup, before one of several next hops is chosen.
#[derive(Clone, Copy)]
pub(crate) enum Found<'a> {
    Own(Target),
    /// The kernel's routes decide. They may have none for the address.
    Kernel(Option<KernelRoute<'a>>),
}

impl Found<'_> {
    #[inline(always)]
    pub fn target(self) -> Target {
        match self {
            Self::Own(target) => target,
            Self::Kernel(route) => route.map_or(Target::Unreachable, KernelRoute::target),
        }
    }
}

impl KernelRoute<'_> {
    /// Where the packet goes. If the route has several next hops, this is the first.
    #[inline]
    pub fn target(self) -> Target {
        match self.action {
            RouteAction::Ports { hops, .. } => {
                hops.first().map_or(Target::Unreachable, |(hop, _)| self.target_by(*hop))
            }
            // A default route leads to an uplink, by which the kernel would send a peer's packets untranslated.
            RouteAction::Host if self.len == 0 => Target::Unreachable,
            RouteAction::Host | RouteAction::LeftToKernel(_) => Target::BehindHost,
            RouteAction::Reject(rejection) => Target::Rejected(*rejection),
            RouteAction::Throw => Target::Unreachable,
            RouteAction::TunLink => Target::TunLink,
        }
    }

    #[inline]
    pub fn target_by(self, NextHop { port, via }: NextHop) -> Target {
        Target::Port { port, via, is_default: self.len == 0 }
    }
}

#[derive(Default)]
pub struct Fib {
    /// The peers' allowed IPs.
    pub tunnels: PrefixTable<TunnelId>,
    pub routed: RoutedIps,
    /// Changing this takes effect at the next [`Fib::rebuild`].
    pub host: HostView,
    pub(crate) mirror: Arc<Mirror>,
    /// The host's and the ports' addresses, and the configured routes of DPDK ports.
    own: PrefixTable<Target>,
    /// The part of `own` that applies to the underlay.
    own_underlay: PrefixTable<Target>,
    has_kernel_sockets: bool,
}

fn broadcast(subnet: &IpNet) -> Option<IpNet> {
    (matches!(subnet, IpNet::V4(_)) && subnet.prefix_len() < 31).then(|| subnet.broadcast().into())
}

#[inline(always)]
fn is_host_route<V>(found: &Match<V>, address: Address) -> bool {
    found.len == if address.is_v4() { 32 } else { 128 }
}

impl Fib {
    /// Rebuilds the gateway's own routes. Of two routes for the same prefix, the one inserted later wins.
    pub fn rebuild(&mut self, ports: &[Port]) {
        self.own = PrefixTable::default();
        self.own_underlay = PrefixTable::default();
        self.has_kernel_sockets = ports.iter().any(Port::is_mirrored);
        for address in self.host.other_addresses.iter().map(|it| it.addr().into()) {
            self.own.insert(address, Target::BehindHost);
            if self.has_kernel_sockets {
                self.own_underlay.insert(address, Target::BehindHost);
            }
        }
        // An address in the tunnel's subnet that is no peer's must not follow a default route unencrypted.
        for &subnet in &self.host.addresses {
            self.own.insert(subnet, Target::Unreachable);
        }
        for port in ports.iter().rev() {
            for route in port.all_routes() {
                let (via, is_default) = (route.via.map(Address::from), route.prefix.prefix_len() == 0);
                let target = Target::Port { port: port.index, via, is_default };
                self.own.insert(route.prefix, target);
                self.own_underlay.insert(route.prefix, target);
            }
        }
        let port_addresses = || ports.iter().flat_map(|port| &port.config.addresses);
        for broadcast in port_addresses().filter_map(broadcast) {
            self.own.insert(broadcast, Target::Broadcast);
        }
        for address in &self.host.addresses {
            self.own.insert(address.addr().into(), Target::Host);
        }
        // Aggregating makes one entry of a NAT's block of addresses, which keeps the table short.
        let own = ports.iter().flat_map(Port::all_addresses).filter(|address| address.is_routable());
        let blocks = IpNet::aggregate(&own.map(|address| address.ip().into()).collect());
        let single = port_addresses().map(IpNet::addr).chain(self.host.service_addresses.iter().copied());
        for block in blocks.into_iter().chain(single.map(IpNet::from)) {
            self.own.insert(block, Target::Local);
        }
    }

    /// The route for an inner packet, by the main table.
    #[inline(always)]
    pub fn lookup(&self, destination: Address) -> Target {
        self.find(destination).target()
    }

    #[inline(always)]
    fn find(&self, destination: Address) -> Found<'_> {
        let (own, is_steered) = (self.own.lookup(destination), self.host.follows_kernel_routes);
        if let Some(Match { value: target @ (Target::Local | Target::Host), .. }) = own {
            return Found::Own(target);
        }
        let tunnel = self.tunnels.lookup(destination);
        if let Some(tunnel) = tunnel.filter(|tunnel| !is_steered && is_host_route(tunnel, destination)) {
            return Found::Own(Target::Tunnel(tunnel.value));
        }
        if let Some(tunnel) = self.routed_in_main_table(own, destination) {
            return Found::Own(Target::Tunnel(tunnel));
        }
        let Some((len, other)) = self.find_beside_tunnels(own, destination) else {
            return Found::Own(Target::Rejected(Rejection::Unknown));
        };
        match (other, tunnel) {
            (Found::Own(Target::TunLink), Some(tunnel)) => Found::Own(Target::Tunnel(tunnel.value)),
            (Found::Own(Target::Unreachable), Some(tunnel)) if !is_steered => {
                Found::Own(Target::Tunnel(tunnel.value))
            }
            (_, Some(tunnel)) if !is_steered && tunnel.len >= len => Found::Own(Target::Tunnel(tunnel.value)),
            _ => other,
        }
    }

    /// The better of our `own` route and the kernel's, with its prefix length. `None` if the mirror cannot tell.
    #[inline(always)]
    fn find_beside_tunnels(
        &self,
        own: Option<Match<Target>>,
        destination: Address,
    ) -> Option<(u8, Found<'_>)> {
        let as_found = |own: Match<Target>| (own.len, Found::Own(own.value));
        if self.mirror.is_incomplete {
            return own.filter(|own| is_host_route(own, destination)).map(as_found);
        }
        let Some((len, route)) = self.mirror.main_or_tun(destination) else {
            return Some(own.map_or((0, Found::Kernel(None)), as_found));
        };
        let own_wins = |own: &Match<Target>| match own.value {
            // The host reaches a DPDK port's networks through the TUN link, so that route means no tunnel by itself.
            Target::Port { is_default, .. } if route.is_none() => {
                own.len > len || !(is_default || self.host.follows_kernel_routes)
            }
            Target::Unreachable => own.len > len,
            _ => own.len >= len,
        };
        let kernels = route.map_or(Found::Own(Target::TunLink), |route| Found::Kernel(Some(route)));
        Some(own.filter(own_wins).map_or((len, kernels), as_found))
    }

    /// The route for a peer's packet. The kernel's rules apply unless it is for a tunnel or for one of our own routes.
    #[inline(always)]
    pub(crate) fn find_for_peer(&self, destination: Address, flow: impl FnOnce() -> Flow) -> Found<'_> {
        match (self.find(destination), &self.mirror.rules.from_peers) {
            (Found::Kernel(_), Some(rules)) => {
                match self.mirror.route_by_rules(rules, &flow(), Mirror::route_or_tun_in) {
                    Some(KernelRoute { action: RouteAction::TunLink, .. }) => {
                        Found::Own(self.tunnel_towards(destination).map_or(Target::TunLink, Target::Tunnel))
                    }
                    route => Found::Kernel(route),
                }
            }
            (found, _) => found,
        }
    }

    /// Whether this is the host's own address on a link that is neither the TUN link nor a bypass port.
    fn is_on_another_link(&self, address: Address) -> bool {
        self.own.lookup(address).is_some_and(|found| found.value == Target::BehindHost)
    }

    fn has_rule_for_source(&self, source: Address) -> bool {
        let mut rules = self.mirror.rules.from_peers.iter().flatten();
        rules.any(|rule| rule.selectors.from.prefix_len() > 0 && rule.selectors.from.contains(&source.ip()))
    }

    pub(crate) fn find_for_underlay(&self, flow: &Flow) -> Found<'_> {
        let remote = flow.destination;
        let route = match &self.mirror.rules.underlay {
            _ if !self.has_kernel_sockets => None,
            _ if self.mirror.is_incomplete => return Found::Own(Target::BehindHost),
            Some(rules) => self.mirror.route_by_rules(rules, flow, Mirror::route_in),
            None => self.mirror.route_in(MAIN_TABLE, remote),
        };
        let own = self.own_underlay.lookup(remote).filter(|own| route.is_none_or(|it| own.len >= it.len));
        own.map_or(Found::Kernel(route), |own| Found::Own(own.value))
    }

    #[inline]
    pub fn is_service_address(&self, address: Address) -> bool {
        self.host.service_addresses.iter().any(|it| Address::from(*it) == address)
    }

    /// The reverse-path check: whether a route back to `source` leads out of `port`. Any next hop of the route will
    /// do, and so will the route of any table that a rule leads to.
    #[inline(always)]
    pub fn is_behind_port(&self, source: Address, port: u16) -> bool {
        let leads_out = |route: Option<KernelRoute>| route.is_some_and(|it| it.action.leads_out_of(port));
        let by_rule = |rule: &RoutingRule| match rule.action {
            RuleAction::Lookup { table, .. } => leads_out(self.mirror.route_in(table, source)),
            RuleAction::Reject(_) => false,
        };
        match self.find(source) {
            Found::Own(target) => matches!(target, Target::Port { port: found, .. } if found == port),
            Found::Kernel(route) => {
                leads_out(route) || self.mirror.rules.from_peers.iter().flatten().any(by_rule)
            }
        }
    }

    /// The host's first address on the TUN link that has the IP version of `other`.
    pub fn host_address_like(&self, other: Address) -> Option<Address> {
        self.host.addresses.iter().map(|it| Address::from(it.addr())).find(|it| it.is_v4() == other.is_v4())
    }
}
