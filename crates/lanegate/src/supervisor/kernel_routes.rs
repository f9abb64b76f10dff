//! Reads the kernel's addresses and routes into the form that the router needs. With a full table this takes seconds.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use ipnet::IpNet;
use lanegate_dataplane::messages::PortDevice;
use lanegate_packet::Address;
use lanegate_ports::xdp;
use lanegate_router::{Role, Route};

use super::ports::Port;
use super::routing::KernelRoutes;
use crate::host::netlink::{LOCAL_TABLE, MAIN_TABLE, Netlink, RouteInfo};
use crate::host::plan::UNREACHABLE_METRIC;

/// How many routes of the main table XDP ports can follow.
const MAX_ROUTES: usize = 65_536;
/// How many of the host's networks the router learns. Packets for any others may match a peer's wider prefix.
const MAX_NETWORKS: usize = 65_536;
const MAX_WARNINGS: usize = 32;

/// Descriptions of the kernel's routes, rules and link settings that XDP ports cannot mirror.
type Unsupported = BTreeSet<String>;

fn is_routable(prefix: &IpNet) -> bool {
    prefix.prefix_len() < 8 || Address::from(prefix.addr()).is_routable()
}

impl KernelRoutes {
    /// Fills in `host` and the XDP ports from the kernel. `warned` lists what the ports could not mirror the last time,
    /// so that each warning is logged once.
    pub fn read(
        &mut self,
        own_link: u32,
        mark: u32,
        with_routes: bool,
        warned: &mut Unsupported,
    ) -> Result<()> {
        let (Self { host, ports }, mut netlink) = (self, Netlink::open()?);
        let xdp_links: Vec<_> = ports.iter().filter_map(Port::xdp_link).collect();
        let (addresses, mut best) = (netlink.addresses()?, BestRoutes::default());
        for &(link, address) in addresses.iter().filter(|(_, address)| is_routable(address)) {
            if link == own_link {
                host.addresses.push(address)
            } else {
                host.other_addresses.push(address);
                host.networks.push(address.addr().into())
            }
        }
        if with_routes {
            netlink.routes(|route| {
                let is_to_tunnel = route.link == Some(own_link);
                if route.link.is_some() && is_routable(&route.prefix) && route.table != LOCAL_TABLE {
                    let is_network = route.table == MAIN_TABLE && route.prefix.prefix_len() > 0;
                    if is_to_tunnel {
                        host.tun_routes.iter_mut().for_each(|tun_routes| tun_routes.push(route.prefix));
                    } else if is_network && host.networks.len() < MAX_NETWORKS {
                        host.networks.push(route.prefix);
                    }
                }
                if !is_to_tunnel && route.metric < UNREACHABLE_METRIC && !xdp_links.is_empty() {
                    best.consider(route);
                }
            })?;
        }
        host.networks.extend(best.left_to_kernel().filter(is_routable));

        let mut unsupported = best.unsupported(&xdp_links);
        let mtu_at_start = ports.iter().filter_map(|port| Some(port.device.xdp()?.mtu)).max();
        let max_mtu = xdp::max_mtu_for(mtu_at_start.unwrap_or(0));
        for port in ports {
            mirror(port, &addresses, &best, max_mtu, &mut netlink, &mut unsupported)?;
        }
        if !xdp_links.is_empty() {
            unsupported.extend(netlink.foreign_rules(mark)?.into_iter().map(|(is_v4, priority)| {
                format!("rule {priority} of `ip -{} rule`", if is_v4 { 4 } else { 6 })
            }));
        }
        for what in unsupported.difference(warned).take(MAX_WARNINGS) {
            tracing::warn!("XDP ports cannot follow {what}");
        }
        *warned = unsupported;
        Ok(())
    }
}

/// The route that the kernel prefers for each prefix of the main table.
#[derive(Default)]
struct BestRoutes {
    routes: BTreeMap<IpNet, RouteInfo>,
    are_too_many: bool,
    /// The links that any default route of any table names.
    uplinks: BTreeSet<u32>,
}

impl BestRoutes {
    fn consider(&mut self, route: RouteInfo) {
        if route.prefix.prefix_len() == 0 {
            self.uplinks.extend(route.link.iter().chain(&route.hop_links));
        }
        if route.table != MAIN_TABLE {
            return;
        }
        let is_full = self.routes.len() >= MAX_ROUTES;
        match self.routes.get_mut(&route.prefix) {
            Some(best) if route.metric < best.metric => *best = route,
            Some(_) => {}
            None if is_full && route.prefix.prefix_len() > 0 => self.are_too_many = true,
            None => drop(self.routes.insert(route.prefix, route)),
        }
    }

    /// The prefixes whose routes have no link, such as blackholes, or have an attribute that no port can mirror.
    fn left_to_kernel(&self) -> impl Iterator<Item = IpNet> {
        let unusable = self.routes.values().filter(|route| route.link.is_none() || route.extra.is_some());
        unusable.map(|route| route.prefix).filter(|it| it.prefix_len() > 0)
    }

    /// Describes the routes that the XDP ports on these links cannot mirror.
    fn unsupported(&self, links: &[u32]) -> Unsupported {
        let relevant = self.routes.values().filter(|route| route.link.is_none_or(|it| links.contains(&it)));
        let describe = |route: &RouteInfo| match (route.extra, route.mtu) {
            (Some(extra), _) => Some(format!("the route to {}, which has {extra}", route.prefix)),
            (None, Some(_)) => Some(format!("the MTU of the route to {}", route.prefix)),
            (None, None) => None,
        };
        let too_many = self.are_too_many.then(|| format!("more than {MAX_ROUTES} routes"));
        relevant.filter_map(describe).chain(too_many).collect()
    }
}

/// Gives an XDP port its link's addresses, routes, MTU and MAC address, and the role that follows from them.
fn mirror(
    port: &mut Port,
    addresses: &[(u32, IpNet)],
    best: &BestRoutes,
    max_mtu: usize,
    netlink: &mut Netlink,
    unsupported: &mut Unsupported,
) -> Result<()> {
    let PortDevice::Xdp(xdp::LinkSpec { name, link, queues, .. }, mac) = &mut port.device else {
        return Ok(());
    };
    let info = netlink.link_at(*link)?.with_context(|| format!("{name} is gone"))?;
    if info.mtu as usize > max_mtu {
        unsupported.insert(format!("the MTU of {name} beyond {max_mtu} without a restart"));
    }
    if lanegate_sys::ethtool::describe(name).receive_queues.is_some_and(|(now, _)| now > u32::from(*queues)) {
        unsupported.insert(format!("the new queues of {name} without a restart"));
    }
    let config = &mut port.config;
    *mac = info.mac.unwrap_or_default();
    config.mtu = max_mtu.min(info.mtu as usize);
    config.addresses = addresses.iter().filter(|(on, _)| on == link).map(|(_, it)| *it).collect();
    let routes = best.routes.values().filter(|route| route.link == Some(*link) && route.extra.is_none());
    let routes = routes.filter(|route| !Address::from(route.prefix.addr()).is_link_local());
    config.routes = routes.map(|it| Route { prefix: it.prefix, via: it.gateway }).collect();

    port.fixed_role = port.fixed_role.or(best.uplinks.contains(link).then_some(Role::Outside));
    // A link without an address may be an uplink that still waits for its DHCP lease.
    let has_address = config.addresses.iter().any(|it| Address::from(it.addr()).is_routable());
    config.role = port.fixed_role.unwrap_or(if has_address { Role::Inside } else { Role::Outside });
    if port.logged_role.replace(config.role) != Some(config.role) {
        let role = if config.role == Role::Inside { "inside" } else { "outside" };
        tracing::info!("{name} is an {role} port");
    }
    Ok(())
}
