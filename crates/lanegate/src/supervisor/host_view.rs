//! Keeps the packet process in step with the host's addresses and routes.

use std::collections::HashMap;

use anyhow::Result;
use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_router::HostView;

use super::Supervisor;
use crate::host::netlink::{MAIN_TABLE, Netlink};

/// Of the host's other routes. Beyond this many, a peer's wider prefix may win over one.
const MAX_NETWORKS: usize = 65_536;
const LOCAL_TABLE: u32 = 255;

fn is_routable(prefix: &IpNet) -> bool {
    prefix.prefix_len() < 8 || Address::from(prefix.addr()).is_routable()
}

impl Supervisor {
    pub(super) fn follow_routes(&self) -> Result<()> {
        let (mut netlink, mut gateway) = (Netlink::open()?, self.gateway.lock());
        // A source address stays while it exists, and its route leads out by the link that the peer came in on.
        let (mark, mut links) = (gateway.fwmark, HashMap::new());
        gateway.forget_sources(|path| {
            let find =
                || netlink.route_to(path.remote.ip(), Some(path.local.ip()), mark).and_then(|it| it.link);
            !path.remote.is_link_local()
                && *links.entry((path.remote, path.local)).or_insert_with(find) != Some(path.link)
        })?;

        let routes_itself = !self.scopes.ports.is_empty() || gateway.roles.relays;
        if !routes_itself && !gateway.roles.needs_host_view() {
            return gateway.set_host_view(HostView::default());
        }
        let own_link = self.link.index()?;
        let mut view = HostView {
            steered: (routes_itself && gateway.roles.is_steered).then(Vec::new),
            ..HostView::default()
        };
        for (link, address) in netlink.addresses()?.into_iter().filter(|(_, address)| is_routable(address)) {
            if link == own_link {
                view.addresses.push(address)
            } else {
                view.networks.push(address.addr().into())
            }
        }
        if routes_itself {
            netlink.routes(|route| {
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
        gateway.set_host_view(view)
    }
}
