//! Keeps the packet process in step with the host's addresses and routes.

use std::collections::HashMap;
use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_router::HostView;

use super::Supervisor;
use super::kernel_ports::BestRoutes;
use crate::host::netlink::{LOCAL_TABLE, MAIN_TABLE, Netlink};
use crate::host::plan::FENCE_METRIC;

/// Of the host's other routes. Beyond this many, a peer's wider prefix may win over one.
const MAX_NETWORKS: usize = 65_536;
const MAX_COMPLAINTS: usize = 32;

fn is_routable(prefix: &IpNet) -> bool {
    prefix.prefix_len() < 8 || Address::from(prefix.addr()).is_routable()
}

impl Supervisor {
    pub(super) fn follow_routes(&mut self) -> Result<()> {
        let (mut netlink, mut gateway) = (Netlink::open()?, self.gateway.lock());
        // A source address stays while it exists, and its route leads out by the link that the peer came in on.
        let (mark, mut links) = (gateway.fwmark, HashMap::new());
        gateway.forget_sources(|path| {
            let find =
                || netlink.route_to(path.remote.ip(), Some(path.local.ip()), mark).and_then(|it| it.link);
            let is_other = |link: u32| path.link != 0 && link != path.link;
            !path.remote.is_link_local()
                && links.entry((path.remote, path.local)).or_insert_with(find).is_none_or(is_other)
        })?;

        let routes_itself = !self.scopes.ports.is_empty() || gateway.roles.relays;
        if !routes_itself && !gateway.roles.needs_host_view() {
            return gateway.set_host_view(HostView::default(), Vec::new());
        }
        // Reading every route can take seconds, and neighbours must not wait for that.
        let is_steered = gateway.roles.is_steered;
        drop(gateway);
        let own_link = self.link.index()?;
        let mut view =
            HostView { steered: (routes_itself && is_steered).then(Vec::new), ..HostView::default() };
        let (addresses, mut best) = (netlink.addresses()?, BestRoutes::default());
        for &(link, address) in addresses.iter().filter(|(_, address)| is_routable(address)) {
            if link == own_link {
                view.addresses.push(address)
            } else {
                view.networks.push(address.addr().into())
            }
        }
        if routes_itself {
            netlink.routes(|route| {
                let is_tunnel_s = route.link == Some(own_link) || route.metric >= FENCE_METRIC;
                if !is_tunnel_s && !self.kernel_ports.is_empty() {
                    best.consider(route.clone());
                }
                match route.link.filter(|_| is_routable(&route.prefix) && route.table != LOCAL_TABLE) {
                    Some(link) if link == own_link => {
                        view.steered.iter_mut().for_each(|steered| steered.push(route.prefix))
                    }
                    Some(_)
                        if route.table == MAIN_TABLE
                            && route.prefix.prefix_len() > 0
                            && view.networks.len() < MAX_NETWORKS =>
                    {
                        view.networks.push(route.prefix);
                    }
                    _ => {}
                }
            })?;
        }
        view.networks.extend(best.unfollowed().filter(is_routable));
        let (mut complaints, mut ports) = (best.complaints(&self.kernel_ports), Vec::new());
        for port in &mut self.kernel_ports {
            ports.push(port.look(&addresses, &best, &mut netlink, &mut complaints)?);
        }
        if !ports.is_empty() {
            complaints.extend(netlink.foreign_rules(mark)?.into_iter().map(|(is_v4, priority)| {
                format!("rule {priority} of `ip -{} rule`", if is_v4 { 4 } else { 6 })
            }));
        }
        for complaint in complaints.difference(&self.complaints).take(MAX_COMPLAINTS) {
            tracing::warn!("XDP ports cannot follow {complaint}");
        }
        self.complaints = complaints;
        self.gateway.lock().set_host_view(view, ports)
    }

    /// Those of the XDP ports.
    pub(super) fn outside_addresses(&self) -> Vec<IpAddr> {
        self.kernel_ports.iter().flat_map(|port| port.outside_addresses.iter().copied()).collect()
    }
}
