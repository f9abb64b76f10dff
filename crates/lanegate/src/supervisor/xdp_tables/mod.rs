//! Derives the XDP program's tables from the routing state, the tunnel registry and the kernel's routes, so that the
//! program redirects only the packets that the router handles. It remembers what it has written, and writes only the
//! difference. What the kernel refuses, as for lack of memory, stays to be written by the next [`XdpTables::flush`].

mod destinations;

use std::collections::{BTreeSet, HashSet};
use std::io;

use lanegate_dataplane::messages::PortDevice;
use lanegate_ports::xdp::{LinkSpec, PortEntry, Program};
use lanegate_router::MirrorChanges;

use self::destinations::Destinations;
use super::routing::Routing;
use crate::tunnels::{Edits, Tunnels};

/// A port forward: whether it is for IPv4, its IP protocol, and its TCP or UDP port.
type Forward = (bool, u8, u16);

pub struct XdpTables {
    pub program: Program,
    is_enabled: bool,
    destinations: Destinations,
    wanted_forwards: HashSet<Forward>,
    written_forwards: HashSet<Forward>,
    /// The SPIs that the kernel carries itself.
    wanted_spis: BTreeSet<u32>,
    written_spis: BTreeSet<u32>,
    /// The links whose entries are still to be written.
    unwritten_ports: Vec<(u32, PortEntry)>,
    failure: Option<io::Error>,
}

impl XdpTables {
    pub fn new(program: Program) -> Self {
        Self {
            program,
            is_enabled: false,
            destinations: Destinations::default(),
            wanted_forwards: HashSet::new(),
            written_forwards: HashSet::new(),
            wanted_spis: BTreeSet::new(),
            written_spis: BTreeSet::new(),
            unwritten_ports: Vec::new(),
            failure: None,
        }
    }

    /// Lets the program start redirecting packets. Call it only once the host's routes are in the program's tables.
    pub fn enable(&mut self, routing: &Routing, udp_port: u16, tunnels: &Tunnels) -> io::Result<()> {
        self.is_enabled = true;
        self.note_ports(routing, udp_port);
        self.write(tunnels)
    }

    /// Without a changed `routing`, this visits only the prefixes in `edits`.
    pub fn update(&mut self, routing: Option<&Routing>, udp_port: u16, tunnels: &Tunnels, edits: &Edits) {
        self.destinations.note_tunnel_prefixes(edits.earlier_owners.keys().copied());
        if let Some(routing) = routing {
            self.destinations.note_routing(routing, tunnels);
            let forwards = routing.nat().into_iter().flat_map(|nat| nat.forwards);
            self.wanted_forwards = forwards.map(|it| (it.target.is_ipv4(), it.protocol, it.port)).collect();
            self.note_ports(routing, udp_port);
        }
        self.flush(tunnels);
    }

    pub fn follow_listeners(&mut self, routing: &Routing, udp_port: u16, tunnels: &Tunnels) {
        self.wanted_spis.clone_from(&routing.listeners.numbers_of_host);
        self.note_ports(routing, udp_port);
        self.flush(tunnels);
    }

    /// The changes take effect at the next [`XdpTables::flush`].
    pub fn note_kernel_routes(&mut self, changes: &MirrorChanges) {
        self.destinations.note_kernel_routes(changes);
    }

    fn note_ports(&mut self, routing: &Routing, udp_port: u16) {
        self.unwritten_ports.clear();
        for (position, port) in (0..).zip(&routing.ports).filter(|_| self.is_enabled) {
            let PortDevice::Xdp(request, mac) = &port.device else { continue };
            let entry = PortEntry {
                mac: *mac,
                is_bridge: request.is_bridge,
                first_socket: request.first_socket,
                queues: request.queues,
                listen_udp: udp_port,
                listen_tcp: routing.settings.listen_tcp.unwrap_or(0),
                listen_esp: routing.listeners.udp_port().unwrap_or(0),
                nat_ports: routing
                    .nat()
                    .filter(|nat| nat.addresses_on(position).is_some())
                    .map(|nat| nat.ports),
            };
            self.unwritten_ports.push((request.link, entry));
        }
    }

    /// Writes all that is outstanding. A failure is logged once, and is a [`XdpTables::problem`] while it lasts.
    pub fn flush(&mut self, tunnels: &Tunnels) {
        let had_failed = self.failure.is_some();
        self.failure = self.write(tunnels).err();
        match self.problem() {
            Some(problem) if !had_failed => tracing::error!("{problem}"),
            None if had_failed => tracing::info!("the XDP program's tables are up to date again"),
            _ => {}
        }
    }

    pub fn problem(&self) -> Option<String> {
        self.failure.as_ref().map(|error| {
            format!(
                "the XDP program's tables are out of date, as the kernel refuses a change ({error}); \
                 it is tried every second, so free memory or raise the gateway's limit on it"
            )
        })
    }

    fn write(&mut self, tunnels: &Tunnels) -> io::Result<()> {
        self.destinations.flush(tunnels, |prefix, class| self.program.set_destination(prefix, class))?;
        for (is_wanted, forwards) in [
            (false, &self.written_forwards - &self.wanted_forwards),
            (true, &self.wanted_forwards - &self.written_forwards),
        ] {
            for forward @ (is_v4, protocol, port) in forwards {
                self.program.set_forward(is_v4, protocol, port, is_wanted)?;
                if is_wanted {
                    self.written_forwards.insert(forward)
                } else {
                    self.written_forwards.remove(&forward)
                };
            }
        }
        for spi in &self.written_spis ^ &self.wanted_spis {
            let is_wanted = self.wanted_spis.contains(&spi);
            self.program.set_spi_of_host(spi, is_wanted)?;
            _ = if is_wanted { self.written_spis.insert(spi) } else { self.written_spis.remove(&spi) };
        }
        while let Some((link, entry)) = self.unwritten_ports.last() {
            self.program.set_port(*link, entry)?;
            self.unwritten_ports.pop();
        }
        Ok(())
    }

    /// How many of the router's packets the program has had no socket or no room for.
    pub fn missed_packets(&self, link: &LinkSpec) -> u64 {
        self.program.missed_packets(link.first_socket)
    }
}
