//! Derives the XDP program's tables from the routing state and the tunnel registry, so that the program redirects only
//! the packets that the router handles. It remembers what it has written, and writes only the difference.

use std::collections::{HashMap, HashSet};
use std::io;

use ipnet::IpNet;
use lanegate_dataplane::messages::PortDevice;
use lanegate_ports::xdp::{PortEntry, Program, class};

use super::routing::Routing;
use crate::tunnels::{Edits, Tunnels};

/// Loopback, link-local and multicast addresses stay with the kernel, even if a peer owns every address.
const NEVER_ROUTED: [&str; 6] =
    ["127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3", "::/127", "fe80::/10", "ff00::/8"];

/// A prefix's entry in the XDP program's table. Its class says whether the kernel or the router gets the packets.
#[derive(Clone, Copy)]
struct Destination {
    class: u8,
    /// Whether it wins over a tunnel that has the same prefix.
    beats_tunnel: bool,
}

/// The program's table of destinations, except for the tunnels' own prefixes.
#[derive(Default)]
struct Destinations {
    by_prefix: HashMap<IpNet, Destination>,
    /// With `Table = off`, the kernel's routes stand in for the tunnels' prefixes.
    ignores_tunnels: bool,
}

impl Destinations {
    /// As in the router's table, a later entry for a prefix wins.
    fn of(routing: &Routing) -> Self {
        let Routing { ports, host, .. } = routing;
        let mut by_prefix = HashMap::new();
        let mut add = |prefix: IpNet, class: u8, beats_tunnel: bool| {
            by_prefix.insert(prefix.trunc(), Destination { class, beats_tunnel });
        };
        for port in ports {
            let subnets = port.config.addresses.iter().copied().filter(|_| port.xdp_link().is_none());
            let prefixes = port.config.routes.iter().map(|route| route.prefix).chain(subnets);
            prefixes.for_each(|prefix| add(prefix, class::KERNEL, false));
        }
        // The host's own addresses are among its networks, as full-length prefixes.
        host.networks.iter().for_each(|it| add(*it, class::KERNEL, it.prefix_len() == it.max_prefix_len()));
        host.tun_routes.iter().flatten().for_each(|prefix| add(*prefix, class::TUNNEL, true));
        NEVER_ROUTED.iter().flat_map(|it| it.parse()).for_each(|prefix| add(prefix, class::KERNEL, true));
        host.addresses.iter().for_each(|address| add(address.addr().into(), class::KERNEL, true));
        for port in ports {
            let class = if port.xdp_link().is_some() { class::OWN } else { class::KERNEL };
            port.config.addresses.iter().for_each(|address| add(address.addr().into(), class, true));
        }
        if let Some(nat) = routing.nat().filter(|nat| ports[usize::from(nat.port)].xdp_link().is_some()) {
            for address in &nat.addresses {
                let is_first =
                    nat.addresses.iter().find(|it| it.is_ipv4() == address.is_ipv4()) == Some(address);
                let forwards = if is_first { class::FORWARDS } else { 0 };
                add((*address).into(), class::OWN | class::NAT | forwards, true);
            }
        }
        Self { by_prefix, ignores_tunnels: host.tun_routes.is_some() }
    }

    fn class_of(&self, prefix: &IpNet, has_tunnel: bool) -> Option<u8> {
        match self.by_prefix.get(prefix) {
            Some(destination) if destination.beats_tunnel => Some(destination.class),
            _ if has_tunnel && !self.ignores_tunnels => Some(class::TUNNEL),
            destination => destination.map(|it| it.class),
        }
    }
}

pub struct XdpTables {
    program: Program,
    is_enabled: bool,
    destinations: Destinations,
    /// Each port forward: whether it is for IPv4, its IP protocol, and its TCP or UDP port.
    forwards: HashSet<(bool, u8, u16)>,
}

impl XdpTables {
    pub fn new(program: Program) -> Self {
        Self { program, is_enabled: false, destinations: Destinations::default(), forwards: HashSet::new() }
    }

    /// Lets the program start redirecting packets. Call it only once the host's routes are in the program's tables.
    pub fn enable(&mut self, routing: &Routing, udp_port: u16) -> io::Result<()> {
        self.is_enabled = true;
        self.write_ports(routing, udp_port)
    }

    /// Updates the destinations and port forwards. Without a changed `routing`, it visits only the prefixes in `edits`.
    pub fn write_routes(
        &mut self,
        routing: Option<&Routing>,
        tunnels: &Tunnels,
        edits: &Edits,
    ) -> io::Result<()> {
        let replaced = routing.map(|it| std::mem::replace(&mut self.destinations, Destinations::of(it)));
        let (old, new) = (replaced.as_ref().unwrap_or(&self.destinations), &self.destinations);
        let mut touched: Vec<_> = edits.earlier_owners.keys().copied().collect();
        if replaced.is_some() {
            touched.extend(old.by_prefix.keys().chain(new.by_prefix.keys()));
            touched.extend(tunnels.all_prefixes().take_while(|_| old.ignores_tunnels != new.ignores_tunnels));
        }
        // Longest prefixes first, so that a tunnel's wide prefix never captures the host's packets for a moment.
        touched.sort_unstable_by_key(|prefix| (std::cmp::Reverse(prefix.prefix_len()), *prefix));
        touched.dedup();
        for prefix in touched {
            let has_tunnel = tunnels.owner(&prefix).is_some();
            let had_tunnel = edits.earlier_owners.get(&prefix).map_or(has_tunnel, Option::is_some);
            let class = new.class_of(&prefix, has_tunnel);
            if class != old.class_of(&prefix, had_tunnel) {
                self.program.set_destination(prefix, class)?;
            }
        }
        routing.map_or(Ok(()), |routing| self.write_forwards(routing))
    }

    fn write_forwards(&mut self, routing: &Routing) -> io::Result<()> {
        let all = routing.nat().into_iter().flat_map(|nat| nat.forwards);
        let wanted: HashSet<_> = all.map(|it| (it.target.is_ipv4(), it.protocol, it.port)).collect();
        for forward @ &(is_v4, protocol, port) in wanted.symmetric_difference(&self.forwards) {
            self.program.set_forward(is_v4, protocol, port, wanted.contains(forward))?;
        }
        self.forwards = wanted;
        Ok(())
    }

    pub fn write_ports(&mut self, routing: &Routing, udp_port: u16) -> io::Result<()> {
        for (position, port) in (0..).zip(&routing.ports).filter(|_| self.is_enabled) {
            let PortDevice::Xdp(request, mac) = &port.device else { continue };
            let entry = PortEntry {
                mac: *mac,
                is_bridge: request.is_bridge,
                first_socket: request.first_socket,
                queues: request.queues,
                listen_udp: udp_port,
                listen_tcp: routing.settings.listen_tcp.unwrap_or(0),
                nat_ports: routing.nat().filter(|nat| nat.port == position).map(|nat| nat.ports),
            };
            self.program.set_port(request.link, &entry)?;
        }
        Ok(())
    }
}
