//! An XDP port's addresses and routes, as the kernel has them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_packet::ethernet::Mac;
use lanegate_router::{PortConfig, Role, Route};

use crate::host::netlink::{MAIN_TABLE, Netlink, RouteInfo};
use crate::host::xdp::XdpLink;

/// Of the main table.
const MAX_ROUTES: usize = 65_536;

pub struct KernelPort {
    pub position: u16,
    pub name: String,
    pub link: u32,
    /// Once settled it stays. A port whose default route has gone for a moment must not open up.
    role: Option<Role>,
    last_role: Option<Role>,
    largest_mtu: usize,
    queues: u32,
    pub outside_addresses: Vec<IpAddr>,
}

/// The kernel's choice for each prefix of the main table.
#[derive(Default)]
pub struct BestRoutes {
    routes: BTreeMap<IpNet, RouteInfo>,
    are_too_many: bool,
    /// The links that any default route of any table names.
    uplinks: BTreeSet<u32>,
}

impl BestRoutes {
    pub fn consider(&mut self, route: RouteInfo) {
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

    /// Those that lead nowhere or that no port can follow. Their packets are left to the kernel.
    pub fn unfollowed(&self) -> impl Iterator<Item = IpNet> {
        let is_unfollowed = |route: &&RouteInfo| route.link.is_none() || route.extra.is_some();
        self.routes.values().filter(is_unfollowed).map(|route| route.prefix).filter(|it| it.prefix_len() > 0)
    }

    pub fn complaints(&self, ports: &[KernelPort]) -> BTreeSet<String> {
        let is_of_port =
            |route: &&RouteInfo| route.link.is_none_or(|link| ports.iter().any(|it| it.link == link));
        let complaint = |route: &RouteInfo| match (route.extra, route.mtu) {
            (Some(extra), _) => Some(format!("the route to {}, which has {extra}", route.prefix)),
            (None, Some(_)) => Some(format!("the MTU of the route to {}", route.prefix)),
            (None, None) => None,
        };
        let too_many = self.are_too_many.then(|| format!("more than {MAX_ROUTES} routes"));
        self.routes.values().filter(is_of_port).filter_map(complaint).chain(too_many).collect()
    }
}

impl KernelPort {
    pub fn new(position: usize, link: &XdpLink, role: Option<Role>, largest_mtu: usize) -> Self {
        Self {
            position: position as u16,
            name: link.name.clone(),
            link: link.index,
            role,
            last_role: None,
            largest_mtu,
            queues: link.queues().into(),
            outside_addresses: Vec::new(),
        }
    }

    pub fn look(
        &mut self,
        addresses: &[(u32, IpNet)],
        best: &BestRoutes,
        netlink: &mut Netlink,
        complaints: &mut BTreeSet<String>,
    ) -> Result<(u16, PortConfig, Mac)> {
        let info = netlink.link_at(self.link)?.with_context(|| format!("{} is gone", self.name))?;
        if info.mtu as usize > self.largest_mtu {
            complaints
                .insert(format!("the MTU of {} beyond {} without a restart", self.name, self.largest_mtu));
        }
        let is_ours = |route: &&RouteInfo| {
            route.link == Some(self.link)
                && route.extra.is_none()
                && !Address::from(route.prefix.addr()).is_link_local()
        };
        let routes: Vec<_> = best
            .routes
            .values()
            .filter(is_ours)
            .map(|it| Route { prefix: it.prefix, via: it.gateway })
            .collect();
        if self.role.is_none() && best.uplinks.contains(&self.link) {
            self.role = Some(Role::Outside);
        }
        let addresses: Vec<_> =
            addresses.iter().filter(|(link, _)| *link == self.link).map(|(_, it)| *it).collect();
        let routable: Vec<_> =
            addresses.iter().map(IpNet::addr).filter(|ip| Address::from(*ip).is_routable()).collect();
        // Without an address it may be an uplink that waits for its lease.
        let role = self.role.unwrap_or(if routable.is_empty() { Role::Outside } else { Role::Inside });
        if self.last_role.replace(role) != Some(role) {
            tracing::info!(
                "{} is an {} port",
                self.name,
                if role == Role::Inside { "inside" } else { "outside" }
            );
        }
        self.outside_addresses = if role == Role::Outside { routable } else { Vec::new() };
        if lanegate_sys::ethtool::describe(&self.name)
            .receive_queues
            .is_some_and(|(now, _)| now > self.queues)
        {
            complaints.insert(format!("the new queues of {} without a restart", self.name));
        }
        let config = PortConfig {
            role,
            mtu: self.largest_mtu.min(info.mtu as usize),
            vlan: None,
            addresses,
            routes,
            neighbours: Vec::new(),
        };
        Ok((self.position, config, info.mac.unwrap_or_default()))
    }
}
