//! The XDP program's table of destinations, which says by prefix whether the kernel or the router gets a packet.
//!
//! The kernel gets what matches no entry. So one of its routes needs an entry only if it is an exception within a
//! prefix that leads into a tunnel, and beside peers with narrow prefixes a full Internet table needs none.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io;

use ipnet::IpNet;
use lanegate_ports::xdp::class;
use lanegate_router::{MAIN_TABLE, MirrorChanges};
use prefix_trie::joint::{JointPrefixMap, JointPrefixSet};

use crate::supervisor::routing::Routing;
use crate::tunnels::Tunnels;

/// Loopback, link-local and multicast addresses stay with the kernel, even if a peer owns every address.
const NEVER_ROUTED: [&str; 6] =
    ["127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3", "::/127", "fe80::/10", "ff00::/8"];

#[derive(Clone, Copy, PartialEq)]
struct OwnEntry {
    class: u8,
    /// Whether it wins over a tunnel that has the same prefix.
    beats_tunnel: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum KernelRoute {
    ToTunLink,
    /// Into the TUN link by a gateway, which may choose a peer by its `RoutedIPs`.
    ViaPeer,
    Elsewhere,
}

#[derive(Default)]
pub struct Destinations {
    /// The addresses of the host, the ports and the NAT, and the routes of DPDK ports.
    own: HashMap<IpNet, OwnEntry>,
    /// With `Table = off`, the kernel's routes to the TUN link stand in for the tunnels' prefixes.
    follows_kernel_routes: bool,
    kernel_routes: JointPrefixMap<IpNet, KernelRoute>,
    /// What each of the mirror's route sets means for this table.
    route_sets: Vec<Option<KernelRoute>>,
    /// The prefixes that lead into tunnels, and are wide enough to have exceptions.
    tunnel_prefixes: JointPrefixSet<IpNet>,
    written: JointPrefixMap<IpNet, u8>,
    /// The prefixes whose entries may have to change.
    dirty: Vec<IpNet>,
}

/// As in the router's table, a later entry for a prefix wins.
fn own_entries(routing: &Routing) -> HashMap<IpNet, OwnEntry> {
    let Routing { ports, host, .. } = routing;
    let mut entries = HashMap::new();
    let mut add = |prefix: IpNet, class: u8, beats_tunnel: bool| {
        entries.insert(prefix.trunc(), OwnEntry { class, beats_tunnel });
    };
    for port in ports.iter().filter(|port| port.xdp_link().is_none()) {
        let prefixes = port.config.routes.iter().map(|route| &route.prefix).chain(&port.config.addresses);
        prefixes.for_each(|prefix| add(*prefix, class::KERNEL, false));
    }
    NEVER_ROUTED.iter().flat_map(|it| it.parse()).for_each(|prefix| add(prefix, class::KERNEL, true));
    host.addresses
        .iter()
        .chain(&host.other_addresses)
        .for_each(|address| add(address.addr().into(), class::KERNEL, true));
    host.service_addresses.iter().for_each(|address| add((*address).into(), class::OWN, true));
    for port in ports {
        let class = if port.xdp_link().is_some() { class::OWN } else { class::KERNEL };
        port.config.addresses.iter().for_each(|address| add(address.addr().into(), class, true));
    }
    if let Some(nat) = routing.nat() {
        let on_xdp = nat.uplinks.iter().filter(|uplink| ports[usize::from(uplink.port)].xdp_link().is_some());
        for &address in on_xdp.flat_map(|uplink| &uplink.addresses) {
            let forwards =
                if nat.first_address(address.is_ipv4()) == Some(address) { class::FORWARDS } else { 0 };
            add(address.into(), class::OWN | class::NAT | forwards, true);
        }
    }
    entries
}

impl Destinations {
    pub fn note_routing(&mut self, routing: &Routing, tunnels: &Tunnels) {
        let earlier = std::mem::replace(&mut self.own, own_entries(routing));
        self.dirty.extend(earlier.keys().chain(self.own.keys()));
        if self.follows_kernel_routes != routing.host.follows_kernel_routes {
            self.follows_kernel_routes = routing.host.follows_kernel_routes;
            self.dirty.extend(tunnels.all_prefixes().chain(self.kernel_routes.keys()));
        }
    }

    pub fn note_tunnel_prefixes(&mut self, prefixes: impl Iterator<Item = IpNet>) {
        self.dirty.extend(prefixes);
    }

    pub fn note_kernel_routes(&mut self, changes: &MirrorChanges) {
        for (id, set) in &changes.sets {
            self.route_sets.resize(self.route_sets.len().max(id.0 as usize + 1), None);
            let elsewhere = set.action(MAIN_TABLE).map(|_| KernelRoute::Elsewhere);
            self.route_sets[id.0 as usize] = match (set.is_to_tun, set.tun_gateways.is_empty()) {
                (true, true) => Some(KernelRoute::ToTunLink),
                (true, false) => Some(KernelRoute::ViaPeer),
                (false, _) => elsewhere,
            };
        }
        for &(prefix, id) in &changes.prefixes {
            let route = id.and_then(|id| *self.route_sets.get(id.0 as usize)?);
            let earlier = match route {
                Some(route) => self.kernel_routes.insert(prefix, route),
                None => self.kernel_routes.remove(&prefix),
            };
            self.dirty.extend((earlier != route).then_some(prefix));
        }
    }

    fn leads_into_tunnel(&self, prefix: &IpNet, tunnels: &Tunnels) -> bool {
        match self.kernel_routes.get(prefix) {
            Some(KernelRoute::ViaPeer) => true,
            route if self.follows_kernel_routes => route == Some(&KernelRoute::ToTunLink),
            _ => tunnels.owner(prefix).is_some(),
        }
    }

    fn wanted_class(&self, prefix: &IpNet, tunnels: &Tunnels) -> Option<u8> {
        match self.own.get(prefix) {
            Some(own) if own.beats_tunnel => Some(own.class),
            _ if self.leads_into_tunnel(prefix, tunnels) => Some(class::TUNNEL),
            Some(own) => Some(own.class),
            None if !self.tunnel_prefixes.is_covered(prefix) => None,
            None => self.kernel_routes.get(prefix).map(|route| match route {
                KernelRoute::ToTunLink | KernelRoute::ViaPeer => class::TUNNEL,
                KernelRoute::Elsewhere => class::KERNEL,
            }),
        }
    }

    /// Calls `write` for each entry that differs from what was written. After an error, the next call goes on there.
    pub fn flush(
        &mut self,
        tunnels: &Tunnels,
        mut write: impl FnMut(IpNet, Option<u8>) -> io::Result<()>,
    ) -> io::Result<()> {
        let (dirty, mut within) = (std::mem::take(&mut self.dirty), Vec::new());
        for prefix in dirty.iter().filter(|prefix| prefix.prefix_len() < prefix.max_prefix_len()) {
            let has_changed = match self.leads_into_tunnel(prefix, tunnels) {
                true => self.tunnel_prefixes.insert(*prefix),
                false => self.tunnel_prefixes.remove(prefix),
            };
            if has_changed {
                within.extend(self.kernel_routes.children(prefix).map(|(route, _)| route));
            }
        }
        let wanted =
            dirty.into_iter().chain(within).map(|prefix| (prefix, self.wanted_class(&prefix, tunnels)));
        let mut writes: Vec<_> =
            wanted.filter(|(prefix, class)| self.written.get(prefix) != class.as_ref()).collect();
        // A tunnel's wide prefix is added after its exceptions and removed before them, so it never takes the host's
        // packets.
        writes.sort_unstable_by_key(|&(prefix, class)| match class {
            Some(_) => (0, Reverse(prefix.prefix_len()), prefix),
            None => (1 + prefix.prefix_len(), Reverse(0), prefix),
        });
        writes.dedup();
        for (done, &(prefix, class)) in writes.iter().enumerate() {
            write(prefix, class).inspect_err(|_| self.dirty.extend(writes[done..].iter().map(|it| it.0)))?;
            match class {
                Some(class) => self.written.insert(prefix, class),
                None => self.written.remove(&prefix),
            };
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use lanegate_router::{RouteAction, RouteSet, RouteSetId};

    use super::*;

    fn net(text: &str) -> IpNet {
        text.parse().unwrap()
    }

    fn with_routes(prefixes: &[&str]) -> Destinations {
        let set = RouteSet { actions: vec![(MAIN_TABLE, RouteAction::Host)], ..RouteSet::default() };
        let prefixes = prefixes.iter().map(|it| (net(it), Some(RouteSetId(0)))).collect();
        let mut destinations = Destinations::default();
        let sets = vec![(RouteSetId(0), set)];
        destinations.note_kernel_routes(&MirrorChanges { sets, prefixes, ..MirrorChanges::default() });
        destinations
    }

    /// The writes that succeed, if there is room for only so many.
    fn flush(
        destinations: &mut Destinations,
        tunnels: &mut Tunnels,
        room: usize,
    ) -> Vec<(IpNet, Option<u8>)> {
        destinations.note_tunnel_prefixes(std::mem::take(&mut tunnels.edits).earlier_owners.into_keys());
        let mut writes = Vec::new();
        let _ = destinations.flush(tunnels, |prefix, class| {
            (writes.len() < room)
                .then(|| writes.push((prefix, class)))
                .ok_or(io::ErrorKind::OutOfMemory.into())
        });
        writes
    }

    #[test]
    fn only_routes_within_a_tunnel_s_prefix_get_entries() {
        let (mut destinations, mut tunnels) =
            (with_routes(&["0.0.0.0/0", "10.1.0.0/24", "11.1.0.0/24"]), Tunnels::default());
        assert_eq!(flush(&mut destinations, &mut tunnels, 9), []);
        let (tunnel, wide, exception) = (tunnels.add(), net("10.0.0.0/8"), net("10.1.0.0/24"));
        tunnels.set_owner(wide, Some(tunnel));
        let added = [(exception, Some(class::KERNEL)), (wide, Some(class::TUNNEL))];
        assert_eq!(flush(&mut destinations, &mut tunnels, 9), added);
        tunnels.remove(tunnel);
        assert_eq!(flush(&mut destinations, &mut tunnels, 9), [(wide, None), (exception, None)]);
    }

    #[test]
    fn a_write_that_failed_is_made_by_the_next_flush() {
        let (mut destinations, mut tunnels) = (with_routes(&["10.1.0.0/24"]), Tunnels::default());
        let tunnel = tunnels.add();
        tunnels.set_owner(net("10.0.0.0/8"), Some(tunnel));
        assert_eq!(flush(&mut destinations, &mut tunnels, 1), [(net("10.1.0.0/24"), Some(class::KERNEL))]);
        assert_eq!(flush(&mut destinations, &mut tunnels, 0), []);
        assert_eq!(flush(&mut destinations, &mut tunnels, 9), [(net("10.0.0.0/8"), Some(class::TUNNEL))]);
        assert_eq!(flush(&mut destinations, &mut tunnels, 9), []);
    }
}
