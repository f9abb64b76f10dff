//! The forwarding tables: one for inner (unencrypted) packets, and one for the underlay (the tunnels' outer packets).
//! The underlay's table never leads into a tunnel, so a peer that is allowed every address makes no routing loop.

mod route_cache;

use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_packet::tunnel::TunnelId;

pub use self::route_cache::{AddressTable, CachedRoute, NextHop, RouteCache, address_table, slot};
use crate::config::HostView;
use crate::link::Port;
use crate::prefix::{Match, PrefixTable};

/// Where the route for an inner packet leads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// To an address of a port or of the NAT.
    Local,
    /// To one of the host's addresses on the TUN link.
    Host,
    /// To a network that the host reaches by a link that is not a bypass port.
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
}

#[derive(Default)]
pub struct Fib {
    /// The peers' allowed IPs.
    pub tunnels: PrefixTable<TunnelId>,
    /// Changing this takes effect at the next [`Fib::rebuild`].
    pub host: HostView,
    /// Every route for inner packets that is not a peer's.
    others: PrefixTable<Target>,
    /// The port by which the underlay's packets leave. `None` leaves them to the kernel's sockets.
    underlay: PrefixTable<Option<u16>>,
}

fn broadcast(subnet: &IpNet) -> Option<IpNet> {
    (matches!(subnet, IpNet::V4(_)) && subnet.prefix_len() < 31).then(|| subnet.broadcast().into())
}

#[inline]
fn beats_tunnel(other: Match<Target>, tunnel_len: u8) -> bool {
    match other.value {
        Target::Local | Target::Host => true,
        Target::Unreachable => false,
        _ => other.len > tunnel_len,
    }
}

impl Fib {
    /// Rebuilds all but the peers' routes. Of two routes for the same prefix, the one inserted later wins.
    pub fn rebuild(&mut self, ports: &[Port]) {
        self.others = PrefixTable::default();
        self.underlay = PrefixTable::default();
        let has_kernel_sockets = ports.iter().any(Port::is_mirrored);
        for &network in &self.host.networks {
            self.others.insert(network, Target::BehindHost);
            if has_kernel_sockets {
                self.underlay.insert(network, None);
            }
        }
        // An address in the tunnel's subnet that is no peer's must not follow a default route unencrypted.
        for &subnet in &self.host.addresses {
            self.others.insert(subnet, Target::Unreachable);
        }
        for port in ports.iter().rev() {
            for route in port.all_routes() {
                let (via, is_default) = (route.via.map(Address::from), route.prefix.prefix_len() == 0);
                self.others.insert(route.prefix, Target::Port { port: port.index, via, is_default });
                self.underlay.insert(route.prefix, Some(port.index));
            }
        }
        for &prefix in self.host.tun_routes.iter().flatten() {
            self.others.insert(prefix, Target::TunLink);
        }
        let port_addresses = || ports.iter().flat_map(|port| &port.config.addresses);
        for broadcast in port_addresses().filter_map(broadcast) {
            self.others.insert(broadcast, Target::Broadcast);
        }
        for address in &self.host.addresses {
            self.others.insert(address.addr().into(), Target::Host);
        }
        // Aggregating makes one entry of a NAT's block of addresses, which keeps the table short.
        let own = ports.iter().flat_map(Port::all_addresses).filter(|address| address.is_routable());
        let blocks = IpNet::aggregate(&own.map(|address| address.ip().into()).collect());
        for block in blocks.into_iter().chain(port_addresses().map(|address| address.addr().into())) {
            self.others.insert(block, Target::Local);
        }
    }

    /// The route for an inner packet.
    #[inline(always)]
    pub fn lookup(&self, destination: Address) -> Target {
        match (self.others.lookup(destination), self.tunnels.lookup(destination)) {
            (Some(Match { value: Target::TunLink, .. }), Some(tunnel)) => Target::Tunnel(tunnel.value),
            (other, _) if self.host.tun_routes.is_some() => other.map_or(Target::Unreachable, |it| it.value),
            (Some(other), Some(tunnel)) if beats_tunnel(other, tunnel.len) => other.value,
            (_, Some(tunnel)) => Target::Tunnel(tunnel.value),
            (Some(other), None) => other.value,
            (None, None) => Target::Unreachable,
        }
    }

    /// The tunnel whose allowed IPs include the address.
    #[inline(always)]
    pub fn tunnel(&self, address: Address) -> Option<TunnelId> {
        self.tunnels.lookup(address).map(|found| found.value)
    }

    /// The reverse-path check: whether the route back to `source` leads out of `port`.
    #[inline(always)]
    pub fn is_behind_port(&self, source: Address, port: u16) -> bool {
        matches!(self.lookup(source), Target::Port { port: found, .. } if found == port)
    }

    pub fn underlay_port(&self, remote: Address) -> Option<u16> {
        self.underlay.lookup(remote)?.value
    }

    /// The host's first address on the TUN link that has the IP version of `other`.
    pub fn host_address_like(&self, other: Address) -> Option<Address> {
        self.host.addresses.iter().map(|it| Address::from(it.addr())).find(|it| it.is_v4() == other.is_v4())
    }
}
