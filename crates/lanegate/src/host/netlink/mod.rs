//! The few rtnetlink requests that we make, each waiting for its answer.

pub mod announcements;
mod attributes;
pub mod conntrack;
pub mod conntrack_events;
mod links;
mod neighbours;
mod notifications;
mod own_routes;
pub mod routing_feed;
pub mod routing_messages;
mod rules;

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use lanegate_packet::ethernet::Mac;
use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REQUEST, NetlinkDeserializable, NetlinkMessage,
    NetlinkPayload, NetlinkSerializable,
};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

pub use self::attributes::Attributes;
pub use self::links::LinkInfo;
pub use self::neighbours::{Neighbour, NeighbourNotifications};
pub use self::notifications::{Notification, Notifications};
pub use self::own_routes::{OwnRoutes, V6_BEST_METRIC, V6_DEFAULT_METRIC, V6_SUBNET_METRIC};
pub use self::rules::{Rule, RuleInfo};

pub const MAIN_TABLE: u32 = 254;
pub const LOCAL_TABLE: u32 = 255;
pub const LOOPBACK_LINK: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Add,
    Remove,
}

#[derive(Default)]
pub struct RouteInfo {
    pub prefix: IpNet,
    pub table: u32,
    pub link: Option<u32>,
    pub mtu: Option<u32>,
    pub source: Option<IpAddr>,
    pub metric: u32,
}

fn family(is_v4: bool) -> AddressFamily {
    if is_v4 { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

/// Another program's route may have attributes that `netlink-packet-route` cannot parse. Such a message is left out.
fn messages<M: NetlinkDeserializable>(mut rest: &[u8]) -> impl Iterator<Item = NetlinkMessage<M>> {
    let next = move || {
        let len = u32::from_ne_bytes(*rest.first_chunk()?) as usize;
        rest.split_off(..len.next_multiple_of(4).clamp(4, rest.len()))
    };
    std::iter::from_fn(next).filter_map(|bytes| NetlinkMessage::deserialize(bytes).ok())
}

pub struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
    sequence: u32,
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Self::with_protocol(NETLINK_ROUTE)
    }

    fn with_protocol(protocol: isize) -> io::Result<Self> {
        Ok(Self { socket: Socket::new(protocol)?, buffer: Vec::with_capacity(64 << 10), sequence: 0 })
    }

    fn ask<M: NetlinkSerializable + NetlinkDeserializable>(
        &mut self,
        request: M,
        flags: u16,
        each: impl FnMut(M),
    ) -> io::Result<()> {
        self.ask_as(request, flags, each)
    }

    /// As [`Self::ask`], where the replies are read as another type than the request's.
    fn ask_as<Reply: NetlinkDeserializable>(
        &mut self,
        request: impl NetlinkSerializable,
        flags: u16,
        mut each: impl FnMut(Reply),
    ) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut request = NetlinkMessage::new(Default::default(), NetlinkPayload::InnerMessage(request));
        (request.header.flags, request.header.sequence_number) =
            (NLM_F_REQUEST | NLM_F_ACK | flags, self.sequence);
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.socket.send(&bytes, 0)?;
        loop {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, 0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                received => received?,
            };
            for reply in messages(&self.buffer).filter(|it| it.header.sequence_number == self.sequence) {
                match reply.payload {
                    NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(()),
                    NetlinkPayload::InnerMessage(message) => each(message),
                    _ => {}
                }
            }
        }
    }

    fn change<T>(
        &mut self,
        action: Action,
        message: T,
        [add, remove]: [fn(T) -> Message; 2],
    ) -> io::Result<()> {
        match action {
            Action::Add => self.ask(add(message), NLM_F_CREATE | NLM_F_EXCL, drop),
            Action::Remove => self.ask(remove(message), 0, drop),
        }
    }

    pub fn set_mtu(&mut self, link: u32, mtu: u32) -> io::Result<()> {
        self.set_link_attribute(link, LinkAttribute::Mtu(mtu))
    }

    pub fn set_mac(&mut self, link: u32, Mac(mac): Mac) -> io::Result<()> {
        self.set_link_attribute(link, LinkAttribute::Address(mac.into()))
    }

    pub fn set_queue_len(&mut self, link: u32, packets: u32) -> io::Result<()> {
        self.set_link_attribute(link, LinkAttribute::TxQueueLen(packets))
    }

    fn set_link_attribute(&mut self, link: u32, attribute: LinkAttribute) -> io::Result<()> {
        let mut request = about_link(link);
        request.attributes.push(attribute);
        self.ask(Message::SetLink(request), 0, drop)
    }

    pub fn set_up(&mut self, link: u32) -> io::Result<()> {
        let mut request = about_link(link);
        (request.header.flags, request.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        self.ask(Message::SetLink(request), 0, drop)
    }

    pub fn remove_link(&mut self, link: u32) -> io::Result<()> {
        self.ask(Message::DelLink(about_link(link)), 0, drop)
    }

    pub fn address(&mut self, action: Action, link: u32, address: IpNet) -> io::Result<()> {
        let mut message = AddressMessage::default();
        let header = &mut message.header;
        (header.family, header.prefix_len, header.index) =
            (family(address.addr().is_ipv4()), address.prefix_len(), link);
        message.attributes =
            vec![AddressAttribute::Local(address.addr()), AddressAttribute::Address(address.addr())];
        self.change(action, message, [Message::NewAddress, Message::DelAddress])
    }

    /// Every address of the host, with its link. Those that are better as a source come first.
    pub fn addresses(&mut self) -> io::Result<Vec<(u32, IpNet)>> {
        self.find_addresses(true)
    }

    /// The host's addresses, without those that have not passed duplicate address detection.
    pub fn usable_addresses(&mut self) -> io::Result<Vec<IpAddr>> {
        Ok(self.find_addresses(false)?.iter().map(|(_, address)| address.addr()).collect())
    }

    fn find_addresses(&mut self, with_unusable: bool) -> io::Result<Vec<(u32, IpNet)>> {
        let mut found = Vec::new();
        self.ask(Message::GetAddress(AddressMessage::default()), NLM_F_DUMP, |reply| {
            let Message::NewAddress(AddressMessage { header, attributes, .. }) = reply else { return };
            // If there is a `Local` attribute too, `Address` is the far end of a point-to-point link.
            let ours = attributes.iter().fold(None, |ours, attribute| match attribute {
                AddressAttribute::Local(ip) => Some(*ip),
                AddressAttribute::Address(ip) => ours.or(Some(*ip)),
                _ => ours,
            });
            let has = |flags| header.flags.intersects(flags);
            let is_unusable = has(AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed);
            let is_lesser = has(AddressHeaderFlags::Secondary | AddressHeaderFlags::Deprecated);
            found.extend(ours.and_then(|ip| IpNet::new(ip, header.prefix_len).ok()).map(|address| {
                let is_lone = address.prefix_len() == address.max_prefix_len();
                ((is_unusable, is_lesser, is_lone), (header.index, address))
            }));
        })?;
        found.retain(|((is_unusable, ..), _)| with_unusable || !is_unusable);
        found.sort_by_key(|(rank, _)| *rank);
        Ok(found.into_iter().map(|(_, address)| address).collect())
    }

    /// Without a `link`, the route is an unreachable one.
    pub fn route(
        &mut self,
        action: Action,
        prefix: IpNet,
        table: u32,
        link: Option<u32>,
        metric: Option<u32>,
    ) -> io::Result<()> {
        let mut message = route_message(prefix, table, link, metric);
        // Release 0.1.0 gave its unreachable routes another protocol, and they must be found too.
        if action == Action::Remove && link.is_none() {
            message.header.protocol = RouteProtocol::Unspec;
        }
        self.change(action, message, [Message::NewRoute, Message::DelRoute])
    }

    /// Calls `each` for every route of every table. There may be a million.
    pub fn routes(&mut self, mut each: impl FnMut(RouteInfo)) -> io::Result<()> {
        self.ask(Message::GetRoute(RouteMessage::default()), NLM_F_DUMP, |reply| {
            describe_route(reply).into_iter().for_each(&mut each)
        })
    }

    /// The route that a packet would take.
    pub fn route_to(&mut self, destination: IpAddr, source: Option<IpAddr>, mark: u32) -> Option<RouteInfo> {
        self.find_route(destination, source, RouteAttribute::Mark(mark))
    }

    /// The route by which the host would forward a packet that arrives on `link`.
    pub fn route_from(&mut self, link: u32, source: IpAddr, destination: IpAddr) -> Option<RouteInfo> {
        self.find_route(destination, Some(source), RouteAttribute::Iif(link))
    }

    fn find_route(
        &mut self,
        destination: IpAddr,
        source: Option<IpAddr>,
        selector: RouteAttribute,
    ) -> Option<RouteInfo> {
        let mut request = RouteMessage::default();
        let len = IpNet::from(destination).prefix_len();
        (request.header.address_family, request.header.destination_prefix_length) =
            (family(destination.is_ipv4()), len);
        request.header.source_prefix_length = source.map_or(0, |_| len);
        request.attributes = vec![RouteAttribute::Destination(destination.into()), selector];
        request.attributes.extend(source.map(|source| RouteAttribute::Source(source.into())));
        let mut found = None;
        self.ask(Message::GetRoute(request), 0, |reply| found = describe_route(reply)).ok().and(found)
    }
}

fn route_message(prefix: IpNet, table: u32, link: Option<u32>, metric: Option<u32>) -> RouteMessage {
    let (mut message, is_v4) = (RouteMessage::default(), prefix.addr().is_ipv4());
    let header = &mut message.header;
    (header.address_family, header.destination_prefix_length) = (family(is_v4), prefix.prefix_len());
    // systemd-networkd deletes the unreachable routes that it does not know, except those of the protocol `kernel`.
    header.protocol = if link.is_some() { RouteProtocol::Boot } else { RouteProtocol::Kernel };
    header.kind = if link.is_some() { RouteType::Unicast } else { RouteType::Unreachable };
    header.scope = if is_v4 && link.is_some() { RouteScope::Link } else { RouteScope::Universe };
    message.attributes =
        vec![RouteAttribute::Destination(prefix.addr().into()), RouteAttribute::Table(table)];
    message.attributes.extend(link.map(RouteAttribute::Oif));
    message.attributes.extend(metric.map(RouteAttribute::Priority));
    message
}

fn about_link(index: u32) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message
}

fn describe_route(message: Message) -> Option<RouteInfo> {
    let Message::NewRoute(RouteMessage { header, attributes, .. }) = message else { return None };
    let ip = |address: RouteAddress| match address {
        RouteAddress::Inet(ip) => Some(IpAddr::from(ip)),
        RouteAddress::Inet6(ip) => Some(IpAddr::from(ip)),
        _ => None,
    };
    let mut network = match header.address_family {
        AddressFamily::Inet => IpAddr::from([0; 4]),
        AddressFamily::Inet6 => IpAddr::from([0u8; 16]),
        _ => return None,
    };
    let mut route = RouteInfo { table: header.table.into(), ..RouteInfo::default() };
    for attribute in attributes {
        match attribute {
            RouteAttribute::Priority(priority) => route.metric = priority,
            RouteAttribute::Destination(address) => network = ip(address)?,
            RouteAttribute::PrefSource(address) => route.source = ip(address),
            RouteAttribute::Table(id) => route.table = id,
            RouteAttribute::Oif(index) if matches!(header.kind, RouteType::Unicast | RouteType::Local) => {
                route.link = Some(index)
            }
            RouteAttribute::Metrics(all) => {
                route.mtu =
                    all.iter().find_map(|it| if let RouteMetric::Mtu(mtu) = it { Some(*mtu) } else { None })
            }
            _ => {}
        }
    }
    Some(RouteInfo { prefix: IpNet::new(network, header.destination_prefix_length).ok()?, ..route })
}
