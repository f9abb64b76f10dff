//! The route tables. Inner packets may be routed into tunnels; the carrier's never are, so a peer that
//! owns every address makes no loop.

use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_packet::tunnel::TunnelId;

use crate::config::HostView;
use crate::interface::Interface;
use crate::prefix::{Match, PrefixTable};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hop {
    /// One of the ports' addresses.
    Local,
    /// One of the host's addresses.
    Host,
    /// On one of the host's other links.
    BehindHost,
    Tunnel(TunnelId),
    /// `is_default` marks a route of length zero.
    Port {
        port: u16,
        via: Option<Address>,
        is_default: bool,
    },
    /// The host routes it to the tunnel's link.
    TunnelLink,
    Broadcast,
    Unreachable,
}

#[derive(Default)]
pub struct Routes {
    pub tunnels: PrefixTable<TunnelId>,
    /// Everything else that an inner packet can reach.
    plain: PrefixTable<Hop>,
    /// The port by which the carrier's packets leave. `None` leaves them to the kernel.
    carrier: PrefixTable<Option<u16>>,
    host_addresses: Vec<Address>,
    is_steered: bool,
}

fn broadcast(subnet: &IpNet) -> Option<IpNet> {
    (matches!(subnet, IpNet::V4(_)) && subnet.prefix_len() < 31).then(|| subnet.broadcast().into())
}

#[inline]
fn beats_tunnel(plain: Match<Hop>, tunnel_len: u8) -> bool {
    match plain.value {
        Hop::Local | Hop::Host => true,
        Hop::Unreachable => false,
        _ => plain.len > tunnel_len,
    }
}

impl Routes {
    /// For one prefix, what is inserted later wins.
    pub fn rebuild(&mut self, ports: &[Interface], host: &HostView) {
        let host_addresses = &host.addresses;
        (self.plain, self.carrier) = Default::default();
        self.host_addresses = host_addresses.iter().map(|address| address.addr().into()).collect();
        self.is_steered = host.steered.is_some();
        let has_kernel_carrier = ports.iter().any(Interface::is_shared);
        for &network in &host.networks {
            self.plain.insert(network, Hop::BehindHost);
            if has_kernel_carrier {
                self.carrier.insert(network, None);
            }
        }
        // What no peer owns in the tunnel's subnet must not follow a default route, in the clear.
        for &subnet in host_addresses {
            self.plain.insert(subnet, Hop::Unreachable);
        }
        for (port, interface) in ports.iter().enumerate().rev() {
            for route in interface.all_routes() {
                let (port, is_default) = (port as u16, route.prefix.prefix_len() == 0);
                self.plain
                    .insert(route.prefix, Hop::Port { port, via: route.via.map(Address::from), is_default });
                self.carrier.insert(route.prefix, Some(port));
            }
        }
        for &prefix in host.steered.iter().flatten() {
            self.plain.insert(prefix, Hop::TunnelLink);
        }
        let port_addresses = || ports.iter().flat_map(|port| &port.config.addresses);
        for broadcast in port_addresses().filter_map(broadcast) {
            self.plain.insert(broadcast, Hop::Broadcast);
        }
        for address in host_addresses {
            self.plain.insert(address.addr().into(), Hop::Host);
        }
        // A NAT's block of addresses is one entry, which keeps the table short.
        let own = ports.iter().flat_map(Interface::all_addresses).filter(|address| address.is_routable());
        let blocks = IpNet::aggregate(&own.map(|address| address.ip().into()).collect());
        for block in blocks.into_iter().chain(port_addresses().map(|address| address.addr().into())) {
            self.plain.insert(block, Hop::Local);
        }
    }

    #[inline(always)]
    pub fn inner(&self, destination: Address) -> Hop {
        match (self.plain.lookup(destination), self.tunnels.lookup(destination)) {
            (Some(Match { value: Hop::TunnelLink, .. }), Some(tunnel)) => Hop::Tunnel(tunnel.value),
            (plain, _) if self.is_steered => plain.map_or(Hop::Unreachable, |plain| plain.value),
            (Some(plain), Some(tunnel)) if beats_tunnel(plain, tunnel.len) => plain.value,
            (_, Some(tunnel)) => Hop::Tunnel(tunnel.value),
            (Some(plain), None) => plain.value,
            (None, None) => Hop::Unreachable,
        }
    }

    #[inline(always)]
    pub fn tunnel(&self, address: Address) -> Option<TunnelId> {
        self.tunnels.lookup(address).map(|found| found.value)
    }

    /// Whether an inner packet for `address` would leave by this port.
    #[inline(always)]
    pub fn leads_out_of(&self, address: Address, port: u16) -> bool {
        matches!(self.inner(address), Hop::Port { port: way, .. } if way == port)
    }

    pub fn carrier_port(&self, remote: Address) -> Option<u16> {
        self.carrier.lookup(remote)?.value
    }

    pub fn host_address_like(&self, other: Address) -> Option<Address> {
        self.host_addresses.iter().copied().find(|address| address.is_v4() == other.is_v4())
    }
}
