//! Selects the route that the kernel would take from those of a prefix, and says what it means for the ports.

use lanegate_router::{MAIN_TABLE, NextHop, Rejection, RouteAction, RouteSet};

use super::Scope;
use super::rib::{Rib, SharedList};
use crate::host::netlink::LOCAL_TABLE;
use crate::host::netlink::routing_messages::{Hop, Route, Target};
use crate::host::plan::UNREACHABLE_METRIC;

/// A route that the kernel does not skip, with those of its next hops that are not dead.
struct Usable<'a> {
    route: &'a Route,
    hops: Vec<Hop>,
}

impl Usable<'_> {
    /// Whether the route is only for packets with a certain TOS or source.
    fn is_selective(&self) -> bool {
        self.route.key.tos != 0 || self.route.key.source.is_some()
    }

    /// IPv6 lists the next hops of a multipath route as routes of their own.
    fn is_sibling_of(&self, other: &Self) -> bool {
        self.route.key == other.route.key && self.route.can_have_siblings && other.route.can_have_siblings
    }
}

pub struct Selector<'a> {
    pub rib: &'a Rib,
    pub scope: &'a Scope,
}

impl Selector<'_> {
    pub fn route_set(&self, routes: &[Route]) -> RouteSet {
        let mut set = RouteSet::default();
        for of_table in routes.chunk_by(|one, other| one.key.table == other.key.table) {
            let table = of_table[0].key.table;
            let mut usable: Vec<_> = of_table.iter().filter_map(|route| self.usable(route)).collect();
            usable.sort_by_key(|it| (it.route.key.metric, -it.route.preference));
            let is_to_tun = |it: &Usable| it.hops.iter().any(|hop| Some(hop.link) == self.scope.own_link);
            if let Some(best) = usable.first().filter(|it| is_to_tun(it)) {
                if table == MAIN_TABLE || set.tun_tables.is_empty() {
                    let in_use = usable.iter().filter(|it| std::ptr::eq(*it, best) || it.is_sibling_of(best));
                    let hops =
                        in_use.flat_map(|it| &it.hops).filter(|hop| Some(hop.link) == self.scope.own_link);
                    set.tun_gateways =
                        hops.filter_map(|hop| Some((hop.gateway?.into(), hop.weight))).collect();
                }
                set.is_to_tun |= table == MAIN_TABLE || self.scope.follows_kernel_routes;
                set.tun_tables.push(table);
            }
            usable.retain(|it| !is_to_tun(it));
            set.actions.extend(self.action(&usable).map(|action| (table, action)));
        }
        // The kernel looks in the local table first, so what is routed to the host there never enters a tunnel.
        if set.action(LOCAL_TABLE) == Some(&RouteAction::Host) {
            set.actions.insert(0, (MAIN_TABLE, RouteAction::Host));
        }
        set
    }

    fn usable<'a>(&self, route: &'a Route) -> Option<Usable<'a>> {
        // Our own unreachable routes only stand in for the link after a crash.
        if Some(route.key.metric) == self.scope.own_link.map(|link| UNREACHABLE_METRIC.saturating_add(link)) {
            return None;
        }
        let mut hops = self.rib.hops(route);
        hops.retain(|hop| self.rib.is_alive(hop));
        let needs_hop = matches!(route.target, Target::Hops(_) | Target::Object(_));
        (!needs_hop || !hops.is_empty() || self.rib.has_blackhole_object(route))
            .then_some(Usable { route, hops })
    }

    fn port(&self, hop: &Hop) -> Option<u16> {
        self.scope.ports.iter().find(|(_, link)| *link == hop.link).map(|(port, _)| *port)
    }

    /// `usable` has the routes of one table, the best first.
    fn action(&self, usable: &[Usable]) -> Option<RouteAction> {
        let Some(best) = usable.iter().find(|it| !it.is_selective()) else {
            // Some packets take one of these routes, and the others a wider one.
            return usable.first().map(|_| RouteAction::Reject(Rejection::Unknown));
        };
        let in_use =
            usable.iter().filter(|it| std::ptr::eq(*it, best) || it.is_sibling_of(best) || it.is_selective());
        let mut hops: Vec<_> = in_use.flat_map(|it| &it.hops).collect();
        if usable.iter().any(Usable::is_selective) || hops.iter().any(|hop| hop.encapsulation.is_some()) {
            let ports: Vec<_> = hops.iter().filter_map(|hop| self.port(hop)).collect();
            return Some(if ports.is_empty() { RouteAction::Host } else { RouteAction::LeftToKernel(ports) });
        }
        if hops.iter().any(|hop| self.rib.has_carrier(hop)) {
            hops.retain(|hop| self.rib.has_carrier(hop));
        }
        let on_port = |hop: &&Hop| {
            Some((NextHop { port: self.port(hop)?, via: hop.gateway.map(Into::into) }, hop.weight))
        };
        let on_ports: Vec<_> = hops.iter().filter_map(on_port).collect();
        Some(match best.route.target {
            Target::Reject(rejection) => RouteAction::Reject(rejection),
            Target::Throw => RouteAction::Throw,
            Target::Object(_) if hops.is_empty() => RouteAction::Reject(Rejection::Blackhole),
            _ if on_ports.is_empty() => RouteAction::Host,
            _ => RouteAction::Ports { has_other_links: on_ports.len() < hops.len(), hops: on_ports },
        })
    }

    /// Describes what the ports cannot do of the list's routes.
    pub fn unsupported(&self, list: &SharedList) -> impl Iterator<Item = String> {
        list.routes.iter().filter_map(|route| {
            let (hops, prefix) = (self.rib.hops(route), list.example);
            hops.iter().find_map(|hop| self.port(hop))?;
            let extra = match route.key {
                key if key.tos != 0 => "a TOS",
                key if key.source.is_some() => "a source prefix",
                _ if hops.iter().any(|hop| hop.encapsulation.is_some()) => "an encapsulation",
                _ => return route.has_mtu.then(|| format!("the MTU of the route to {prefix}")),
            };
            Some(format!("the route to {prefix}, which has {extra}"))
        })
    }
}
