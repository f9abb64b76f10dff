//! Keeps the XDP program's tables in step with the router. It hears the same changes, and takes a packet
//! exactly when the router has a use for it.

use std::collections::{HashMap, HashSet};
use std::io;

use ipnet::IpNet;
use lanegate_packet::ethernet::Mac;
use lanegate_ports::xdp::{PortEntry, Program, Request, class};
use lanegate_router::{HostView, NatConfig, PortConfig, RouterChange};

/// A peer that owns every address does not get these.
const NEVER_ROUTED: [&str; 6] =
    ["127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3", "::/127", "fe80::/10", "ff00::/8"];

/// What the host and the ports say of a prefix.
#[derive(Clone, Copy, PartialEq)]
struct Claim {
    class: u8,
    /// Otherwise a peer with the same prefix wins.
    is_firm: bool,
}

struct Port {
    config: PortConfig,
    /// With XDP.
    link: Option<(Request, Mac)>,
}

pub struct Steering {
    program: Program,
    is_open: bool,
    ports: Vec<Port>,
    host: HostView,
    nat: Option<NatConfig>,
    listen_udp: u16,
    listen_tcp: Option<u16>,
    tunnels: HashSet<IpNet>,
    /// These three are as the program has them.
    claims: HashMap<IpNet, Claim>,
    are_tunnels_routes: bool,
    forwards: HashSet<(bool, u8, u16)>,
}

impl Steering {
    pub fn new(program: Program, ports: impl Iterator<Item = (PortConfig, Option<(Request, Mac)>)>) -> Self {
        Self {
            program,
            is_open: false,
            ports: ports.map(|(config, link)| Port { config, link }).collect(),
            host: HostView::default(),
            nat: None,
            listen_udp: 0,
            listen_tcp: None,
            tunnels: HashSet::new(),
            claims: HashMap::new(),
            are_tunnels_routes: true,
            forwards: HashSet::new(),
        }
    }

    /// The program takes nothing before this, so that it never works from half a picture of the host.
    pub fn open(&mut self) -> io::Result<()> {
        self.is_open = true;
        self.write_ports()
    }

    pub fn follow<'a>(&mut self, changes: impl Iterator<Item = &'a RouterChange>) -> io::Result<()> {
        let (mut prefixes, mut is_reshaped, mut listens_anew) = (Vec::new(), false, false);
        for change in changes {
            is_reshaped |=
                matches!(change, RouterChange::Host(_) | RouterChange::Port(..) | RouterChange::Nat(_));
            listens_anew |= matches!(change, RouterChange::ListenPort(_) | RouterChange::ListenTcp(_));
            match change {
                RouterChange::Allow(prefix, _) => prefixes.push((*prefix, true)),
                RouterChange::Disallow(prefix) => prefixes.push((*prefix, false)),
                RouterChange::ListenPort(port) => self.listen_udp = *port,
                RouterChange::ListenTcp(port) => self.listen_tcp = *port,
                RouterChange::Nat(nat) => self.nat = nat.as_deref().cloned(),
                RouterChange::Host(host) => self.host.clone_from(host),
                RouterChange::Port(position, config, mac) => {
                    let port = &mut self.ports[usize::from(*position)];
                    port.config.clone_from(config);
                    port.link.iter_mut().for_each(|(_, known)| *known = *mac);
                }
                _ => {}
            }
        }
        if is_reshaped {
            self.write_claims()?;
            self.write_forwards()?;
        }
        for (prefix, is_tunnel) in prefixes {
            let before = self.class_of(&prefix);
            if is_tunnel {
                self.tunnels.insert(prefix)
            } else {
                self.tunnels.remove(&prefix)
            };
            self.write_destination(prefix, before)?;
        }
        if is_reshaped || listens_anew { self.write_ports() } else { Ok(()) }
    }

    fn class_of(&self, prefix: &IpNet) -> Option<u8> {
        match self.claims.get(prefix) {
            Some(claim) if claim.is_firm => Some(claim.class),
            _ if self.are_tunnels_routes && self.tunnels.contains(prefix) => Some(class::TUNNEL),
            claim => claim.map(|claim| claim.class),
        }
    }

    fn write_destination(&mut self, prefix: IpNet, before: Option<u8>) -> io::Result<()> {
        let class = self.class_of(&prefix);
        if class == before { Ok(()) } else { self.program.set_destination(prefix, class) }
    }

    /// As in the router's table, a later entry for a prefix wins.
    fn current_claims(&self) -> HashMap<IpNet, Claim> {
        let mut claims = HashMap::new();
        let mut claim = |prefix: IpNet, class: u8, is_firm: bool| {
            claims.insert(prefix.trunc(), Claim { class, is_firm });
        };
        for port in &self.ports {
            let subnets = port.config.addresses.iter().copied().filter(|_| port.link.is_none());
            let prefixes = port.config.routes.iter().map(|route| route.prefix).chain(subnets);
            prefixes.for_each(|prefix| claim(prefix, class::KERNEL, false));
        }
        // The host's own addresses are among its networks.
        self.host
            .networks
            .iter()
            .for_each(|it| claim(*it, class::KERNEL, it.prefix_len() == it.max_prefix_len()));
        self.host.steered.iter().flatten().for_each(|prefix| claim(*prefix, class::TUNNEL, true));
        NEVER_ROUTED.iter().flat_map(|it| it.parse()).for_each(|prefix| claim(prefix, class::KERNEL, true));
        self.host.addresses.iter().for_each(|address| claim(address.addr().into(), class::KERNEL, true));
        for port in &self.ports {
            let class = if port.link.is_some() { class::OWN } else { class::KERNEL };
            port.config.addresses.iter().for_each(|address| claim(address.addr().into(), class, true));
        }
        for nat in self.nat.iter().filter(|nat| self.ports[usize::from(nat.port)].link.is_some()) {
            for address in &nat.addresses {
                let is_first =
                    nat.addresses.iter().find(|it| it.is_ipv4() == address.is_ipv4()) == Some(address);
                claim(
                    (*address).into(),
                    class::OWN | class::NAT | if is_first { class::FORWARDS } else { 0 },
                    true,
                );
            }
        }
        claims
    }

    fn write_claims(&mut self) -> io::Result<()> {
        let (claims, are_tunnels_routes) = (self.current_claims(), self.host.steered.is_none());
        let tunnels = self.tunnels.iter().take_while(|_| are_tunnels_routes != self.are_tunnels_routes);
        let touched: HashSet<_> = claims.keys().chain(self.claims.keys()).chain(tunnels).copied().collect();
        let mut before: Vec<_> = touched.into_iter().map(|it| (it, self.class_of(&it))).collect();
        (self.claims, self.are_tunnels_routes) = (claims, are_tunnels_routes);
        // The host's narrow prefixes must be there before a wide one leads to us.
        before.sort_by_key(|(prefix, _)| std::cmp::Reverse(prefix.prefix_len()));
        before.into_iter().try_for_each(|(prefix, before)| self.write_destination(prefix, before))
    }

    fn write_forwards(&mut self) -> io::Result<()> {
        let all = self.nat.iter().flat_map(|nat| &nat.forwards);
        let wanted: HashSet<_> = all.map(|it| (it.target.is_ipv4(), it.protocol, it.port)).collect();
        for forward @ &(is_v4, protocol, port) in wanted.symmetric_difference(&self.forwards) {
            self.program.set_forward(is_v4, protocol, port, wanted.contains(forward))?;
        }
        self.forwards = wanted;
        Ok(())
    }

    fn write_ports(&mut self) -> io::Result<()> {
        for (position, port) in (0..).zip(&self.ports).filter(|_| self.is_open) {
            let Some((request, mac)) = &port.link else { continue };
            let entry = PortEntry {
                mac: *mac,
                is_bridge: request.is_bridge,
                first_socket: request.first_socket,
                queues: request.queues,
                listen_udp: self.listen_udp,
                listen_tcp: self.listen_tcp.unwrap_or(0),
                nat_ports: self.nat.as_ref().filter(|nat| nat.port == position).map(|nat| nat.ports.clone()),
            };
            self.program.set_port(request.link, &entry)?;
        }
        Ok(())
    }
}
