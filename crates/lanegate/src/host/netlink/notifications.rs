//! The kernel's notifications of changes to the host, reduced to what self-repair needs to know.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{NLM_F_REPLACE, NetlinkBuffer, NetlinkPayload};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_sys::Socket;
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE};
use rustix::io::Errno;

use super::announcements::is_announcement;
use super::{RouteInfo, describe_route, messages};

/// The multicast groups for links, and for the addresses, routes, rules and sysctls of both IP versions.
const ROUTE_GROUPS: [u32; 9] = [1, 5, 7, 8, 9, 11, 19, 24, 25];
const NEXTHOP_GROUP: u32 = 32;
const NFTABLES_GROUP: u32 = 7;
/// The message types of rtnetlink come in blocks of four for each kind of object: new, delete, get and set.
const LINK: u16 = 16;
const ADDRESS: u16 = 20;
const NEW_ROUTE: u16 = 24;
const RULE: u16 = 32;
const SYSCTL: u16 = 80;
const NEXTHOP: u16 = 104;
/// How many datagrams one call reads, so that a storm of them cannot keep the reader from acting.
const BATCH: usize = 4096;

pub enum Notification<'a> {
    /// The link with this index has changed, or one of its addresses.
    Link(u32),
    /// A default route or a nexthop object has changed.
    Uplinks,
    /// This route has been deleted.
    RouteDeleted(RouteInfo),
    /// This route has taken the place of another with the same prefix and metric.
    RouteReplaced(RouteInfo),
    Rule,
    Sysctl,
    /// The nftables ruleset has changed. The bytes include the name of each table that was touched.
    Firewall(&'a [u8]),
    /// The kernel has dropped notifications, so anything may have changed.
    Lost,
}

pub struct Notifications {
    socket: Socket,
    is_firewall: bool,
    buffer: Vec<u8>,
}

impl Notifications {
    pub fn of_routing() -> io::Result<Self> {
        let notifications = Self::open(NETLINK_ROUTE, &ROUTE_GROUPS)?;
        // Linux has had nexthop objects only since 5.3.
        let _ = notifications.socket.add_membership(NEXTHOP_GROUP);
        Ok(notifications)
    }

    pub fn of_firewall() -> io::Result<Self> {
        Self::open(NETLINK_NETFILTER, &[NFTABLES_GROUP])
    }

    fn open(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        groups.iter().try_for_each(|group| socket.add_membership(*group))?;
        Ok(Self { socket, is_firewall: protocol == NETLINK_NETFILTER, buffer: Vec::with_capacity(64 << 10) })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Calls `each` for the notifications that are waiting.
    pub fn read(&mut self, mut each: impl FnMut(Notification)) {
        for _ in 0..BATCH {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, 0) {
                Ok(_) if self.is_firewall => each(Notification::Firewall(&self.buffer)),
                Ok(_) => _ = describe(&self.buffer, &mut each),
                Err(error) if Errno::from_io_error(&error) == Some(Errno::NOBUFS) => each(Notification::Lost),
                Err(_) => return,
            }
        }
    }
}

/// Decodes as little of the message as it can, as a routing daemon may change a million routes at once.
fn describe(bytes: &[u8], each: &mut impl FnMut(Notification)) -> Option<()> {
    let message = NetlinkBuffer::new_checked(bytes).ok()?;
    let (kind, payload) = (message.message_type(), message.payload());
    let route = || match messages::<Message>(bytes).next()?.payload {
        NetlinkPayload::InnerMessage(Message::NewRoute(it) | Message::DelRoute(it)) => {
            describe_route(Message::NewRoute(it))
        }
        _ => None,
    };
    match kind & !3 {
        // The headers of both kinds have the link's index at this offset.
        LINK | ADDRESS => each(Notification::Link(u32::from_ne_bytes(*payload.get(4..)?.first_chunk()?))),
        NEW_ROUTE if !is_announcement(payload) => {
            // Two routes with the prefix length 1 are a common stand-in for a default route.
            if *payload.get(1)? <= 1 {
                each(Notification::Uplinks);
            }
            if kind != NEW_ROUTE {
                each(Notification::RouteDeleted(route()?));
            } else if message.flags() & NLM_F_REPLACE != 0 {
                each(Notification::RouteReplaced(route()?));
            }
        }
        RULE => each(Notification::Rule),
        SYSCTL => each(Notification::Sysctl),
        NEXTHOP => each(Notification::Uplinks),
        _ => {}
    }
    Some(())
}
