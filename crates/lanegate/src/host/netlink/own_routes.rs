//! Finds the routes that a gateway has added, and puts them back.

use std::collections::HashSet;
use std::io;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteProtocol, RouteType};

use super::{MAIN_TABLE, Netlink, describe_route, family, route_message};

/// The metrics that the kernel gives an IPv6 route: one to an address's subnet, and one that is added without a metric.
pub const V6_SUBNET_METRIC: u32 = 256;
pub const V6_DEFAULT_METRIC: u32 = 1024;
pub const V6_BEST_METRIC: u32 = 1;

/// The host's routes into one link, and its unreachable routes.
#[derive(Default)]
pub struct OwnRoutes {
    /// The prefix and table of each route into the link.
    pub into_link: HashSet<(IpNet, u32)>,
    /// The prefix, table and metric of each unreachable route.
    pub unreachable: HashSet<(IpNet, u32, u32)>,
}

impl OwnRoutes {
    /// Reads these routes with filtered dumps, as the host may have a million others.
    pub fn read(link: Option<u32>) -> io::Result<Self> {
        let (mut netlink, mut routes) = (Netlink::open()?, Self::default());
        netlink.socket.set_netlink_get_strict_chk(true)?;
        for is_v4 in [true, false] {
            for filter in link.map(Some).into_iter().chain([None]) {
                let mut request = RouteMessage::default();
                request.header.address_family = family(is_v4);
                request.header.kind =
                    if filter.is_some() { RouteType::Unicast } else { RouteType::Unreachable };
                request.attributes.extend(filter.map(RouteAttribute::Oif));
                netlink.ask(Message::GetRoute(request), NLM_F_DUMP, |reply| {
                    let Some(route) = describe_route(reply) else { return };
                    match filter {
                        Some(_) => routes.into_link.insert((route.prefix, route.table)),
                        None => routes.unreachable.insert((route.prefix, route.table, route.metric)),
                    };
                })?;
            }
        }
        Ok(routes)
    }
}

impl Netlink {
    /// For a full tunnel's own table. Another program's route must not stay there, as traffic would leave by it in the
    /// clear whenever the link is down or gone.
    pub fn replace_route(&mut self, prefix: IpNet, table: u32, link: u32) -> io::Result<()> {
        self.ask(
            Message::NewRoute(route_message(prefix, table, Some(link), None)),
            NLM_F_CREATE | NLM_F_REPLACE,
            drop,
        )
    }

    pub fn restore_route(&mut self, prefix: IpNet, table: u32, link: u32) -> io::Result<()> {
        self.add_ahead(prefix, V6_DEFAULT_METRIC, |metric| route_message(prefix, table, Some(link), metric))
    }

    /// Adds the route that the kernel makes for the subnet of one of the link's addresses.
    pub fn restore_subnet_route(&mut self, address: IpNet, link: u32) -> io::Result<()> {
        self.add_ahead(address, V6_SUBNET_METRIC, |metric| {
            let mut message = route_message(address.trunc(), MAIN_TABLE, Some(link), metric);
            message.header.protocol = RouteProtocol::Kernel;
            let source = address.addr().is_ipv4().then(|| RouteAttribute::PrefSource(address.addr().into()));
            message.attributes.extend(source);
            message
        })
    }

    /// Adds the route that `with_metric` describes. If another program's has taken its place, that stays, and ours
    /// wins.
    fn add_ahead(
        &mut self,
        prefix: IpNet,
        v6_metric: u32,
        with_metric: impl Fn(Option<u32>) -> RouteMessage,
    ) -> io::Result<()> {
        let metric = prefix.addr().is_ipv6().then_some(v6_metric);
        match self.ask(Message::NewRoute(with_metric(metric)), NLM_F_CREATE | NLM_F_EXCL, drop) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            added => return added,
        }
        // Of two routes with one metric, IPv4 prefers the newer and IPv6 the older. This fails if ours is there.
        self.ask(Message::NewRoute(with_metric(metric)), NLM_F_CREATE, drop)?;
        if metric.is_some() {
            self.ask(Message::NewRoute(with_metric(Some(V6_BEST_METRIC))), NLM_F_CREATE, drop)?;
            self.ask(Message::DelRoute(with_metric(metric)), 0, drop)?;
        }
        Ok(())
    }
}
