//! The supervisor's routing state: ports, the host's addresses and NAT. The router and the XDP tables are derived from
//! it.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_router::{HostView, Listeners, NatConfig, Policy, Role, RouterChange, Uplink};

use super::ports::Port;
use crate::config::nat_and_policy::every_address;
use crate::config::{Config, Relay, Table};
use crate::host::nat_ports;
use crate::resolve::Scopes;

pub const DEFAULT_NAT_PORTS: RangeInclusive<u16> = 1024..=65_535;

/// What the file says of the whole gateway beyond WireGuard itself. `wg` cannot change any of it.
#[derive(Default)]
pub struct Settings {
    pub relays: bool,
    isolates: bool,
    pub has_routed_ips: bool,
    /// With `Table = off`, the kernel's routes decide what enters a tunnel.
    pub follows_kernel_routes: bool,
    pub listen_tcp: Option<u16>,
    pub uses_tcp: bool,
    pub metrics: Option<SocketAddr>,
    /// The NAT, with only the addresses that the file names. `None` on the kernel path, where nftables translates.
    nat: Option<NatConfig>,
    pub default_policy: Policy,
}

impl Settings {
    pub fn of(config: &Config) -> Self {
        let Config { interface, peers, .. } = config;
        let uplink = |(order, (port, _))| Uplink {
            port,
            addresses: if order == 0 { every_address(&interface.nat.addresses) } else { Vec::new() },
        };
        let uplinks: Vec<_> = config.nat_ports().into_iter().enumerate().map(uplink).collect();
        let nat = (!uplinks.is_empty()).then(|| NatConfig {
            uplinks,
            ports: match config.has_mirrored_nat() {
                true => nat_ports::range(&interface.nat),
                false => interface.nat.ports.clone().unwrap_or(DEFAULT_NAT_PORTS),
            },
            forwards: interface.nat.forwards.clone(),
        });
        let dials_tcp = peers.iter().any(|peer| peer.endpoint.as_ref().is_some_and(|it| it.over_tcp));
        Self {
            relays: interface.relay == Relay::On,
            isolates: interface.relay == Relay::Never,
            has_routed_ips: !config.routed_prefixes().is_empty(),
            follows_kernel_routes: interface.table == Table::Off,
            listen_tcp: interface.listen_tcp,
            uses_tcp: dials_tcp || interface.listen_tcp.is_some(),
            metrics: interface.metrics,
            nat,
            default_policy: interface.policy.clone(),
        }
    }
}

/// The kernel's addresses at one moment, and the routes that follow from them. The mirror has all other routes.
pub struct KernelRoutes {
    pub host: HostView,
    /// Every bypass port. The mirrored ports have the addresses of their links.
    pub ports: Vec<Port>,
}

#[derive(Default)]
pub struct Routing {
    pub settings: Settings,
    pub ports: Vec<Port>,
    pub host: HostView,
    pub tunnel_mtu: u32,
    pub listeners: Listeners,
}

impl Routing {
    /// Stores the new settings, kernel routes and MTU, and returns the resulting changes for the router.
    pub fn update(
        &mut self,
        settings: Option<Settings>,
        kernel: Option<KernelRoutes>,
        mtu: u32,
    ) -> Vec<RouterChange> {
        let (old_nat, mut changes) = (self.nat(), Vec::new());
        if std::mem::replace(&mut self.tunnel_mtu, mtu) != mtu {
            changes.push(RouterChange::TunnelMtu(mtu as usize));
        }
        if let Some(new) = settings {
            changes.extend([RouterChange::Relay(new.relays), RouterChange::Isolate(new.isolates)]);
            changes.push(RouterChange::ListenTcp(new.listen_tcp));
            changes.push(RouterChange::Policy(None, new.default_policy.clone().into()));
            self.settings = new;
        }
        if let Some(KernelRoutes { host, ports }) = kernel {
            for (position, (old, new)) in (0..).zip(self.ports.iter().zip(&ports)) {
                if (old.xdp_mac(), &old.config) != (new.xdp_mac(), &new.config) {
                    changes.push(RouterChange::Port(position, new.config.clone().into(), new.xdp_mac()));
                }
            }
            changes.extend((host != self.host).then(|| RouterChange::Host(host.clone().into())));
            (self.host, self.ports) = (host, ports);
        }
        let nat = self.nat();
        changes.extend((nat != old_nat).then(|| RouterChange::Nat(nat.map(Box::new))));
        changes
    }

    /// For an IP version of which the file names no address, NAT takes the first address of its port.
    pub fn nat(&self) -> Option<NatConfig> {
        let mut nat = self.settings.nat.clone()?;
        for Uplink { port, addresses } in &mut nat.uplinks {
            for own in self.ports[usize::from(*port)].config.addresses.iter().map(IpNet::addr) {
                if Address::from(own).is_routable()
                    && addresses.iter().all(|ip| ip.is_ipv4() != own.is_ipv4())
                {
                    addresses.push(own);
                }
            }
        }
        Some(nat)
    }

    /// The routable addresses of the mirrored outside ports.
    pub fn outside_addresses(&self) -> Vec<IpAddr> {
        let outside =
            self.ports.iter().filter(|it| it.mirrored_link().is_some() && it.config.role == Role::Outside);
        let addresses = outside.flat_map(|port| &port.config.addresses).map(IpNet::addr);
        addresses.filter(|ip| Address::from(*ip).is_routable()).collect()
    }

    pub fn scopes(&self) -> Scopes {
        let (names, links) = self.ports.iter().map(|port| (port.name.clone(), port.mirrored_link())).unzip();
        Scopes::new(names, links)
    }
}
