//! The sockets by which the kernel tells of its routes: notifications of each change, and dumps of the whole state.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::RecvFlags;

use super::routing_messages::uapi::{RTM_GETLINK, RTM_GETNEXTHOP, RTM_GETROUTE, RTM_GETRULE};
use super::routing_messages::{KernelRule, Notice, notice, rule};
use super::{Netlink, about_link};

/// The `RTNLGRP_` numbers for links, nexthop objects, and the addresses, routes, rules and sysctls of both IP versions.
const GROUPS: [u32; 10] = [1, 32, 5, 9, 7, 11, 8, 19, 24, 25];
/// The kernel doubles this, which makes room for about 300,000 notifications. Only those that wait take memory.
const NOTIFICATION_BUFFER_BYTES: i32 = 128 << 20;
const DATAGRAM_BYTES: usize = 64 << 10;
const HEADER_LEN: usize = 16;
const LOOPBACK_LINK: u32 = 1;

struct Receiver {
    socket: Socket,
    buffer: Vec<u8>,
}

impl Receiver {
    fn open() -> io::Result<Self> {
        Ok(Self { socket: Socket::new(NETLINK_ROUTE)?, buffer: vec![0; DATAGRAM_BYTES] })
    }

    /// Receives one datagram, and returns the type, the flags and the payload of each message in it.
    fn receive(&mut self, flags: RecvFlags) -> rustix::io::Result<impl Iterator<Item = (u16, u16, &[u8])>> {
        let receive = || rustix::net::recv(&self.socket, &mut self.buffer[..], flags | RecvFlags::TRUNC);
        let (_, len) = retry_on_intr(receive)?;
        let mut rest = self.buffer.get(..len).ok_or(Errno::MSGSIZE)?;
        Ok(std::iter::from_fn(move || {
            let message = NetlinkBuffer::new_checked(rest).ok()?;
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
            Some((message.message_type(), message.flags(), message.payload()))
        }))
    }

    /// The request's own header is all zeros, which asks for everything of every family.
    fn request_dump(&self, message_type: u16) -> io::Result<()> {
        let header_len = match message_type {
            RTM_GETLINK => 16,
            RTM_GETNEXTHOP => 8,
            _ => 12,
        };
        let mut bytes = vec![0; HEADER_LEN + header_len];
        let mut request = NetlinkBuffer::new(&mut bytes);
        request.set_length((HEADER_LEN + header_len) as u32);
        request.set_message_type(message_type);
        request.set_flags(NLM_F_REQUEST | NLM_F_DUMP);
        self.socket.send(&bytes, 0).map(drop)
    }

    /// Reads the next part of a dump, and returns whether it was the last.
    fn read_dump(&mut self, mut each: impl FnMut(u16, u16, &[u8])) -> io::Result<bool> {
        for (message_type, flags, payload) in self.receive(RecvFlags::empty())? {
            if !matches!(message_type, NLMSG_DONE | NLMSG_ERROR) {
                each(message_type, flags, payload);
                continue;
            }
            let code = payload.first_chunk().map_or(0, |code| -i32::from_ne_bytes(*code));
            // A kernel that lacks nexthop objects or rules has none to dump.
            let is_done = code <= 0 || code == Errno::OPNOTSUPP.raw_os_error();
            return if is_done { Ok(true) } else { Err(io::Error::from_raw_os_error(code)) };
        }
        Ok(false)
    }
}

pub struct RoutingNotifications(Receiver);

impl RoutingNotifications {
    pub fn open() -> io::Result<Self> {
        let mut receiver = Receiver::open()?;
        lanegate_sys::socket::set_buffers(&receiver.socket, NOTIFICATION_BUFFER_BYTES)?;
        receiver.socket.bind(&SocketAddr::new(0, GROUPS.iter().map(|group| 1 << (group - 1)).sum()))?;
        Ok(Self(receiver))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.socket.as_fd()
    }

    /// Reads up to `most` waiting notifications, and returns whether that was all. `ENOBUFS` means that some are lost.
    pub fn read(&mut self, most: usize, notices: &mut Vec<Notice>) -> io::Result<bool> {
        for _ in 0..most {
            match self.0.receive(RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => return Ok(true),
                messages => notices.extend(messages?.filter_map(|(kind, flags, it)| notice(kind, flags, it))),
            }
        }
        Ok(false)
    }
}

/// A dump of all links, nexthop objects and routes, which is read a part at a time.
pub struct RoutingDump {
    receiver: Receiver,
    later_requests: std::array::IntoIter<u16, 2>,
}

impl RoutingDump {
    pub fn start() -> io::Result<Self> {
        // The kernel announces that a link or an address has gone before it removes their routes, all under the RTNL
        // lock. A dump does not wait for that lock, but this request, which changes nothing, does.
        Netlink::open()?.ask(Message::SetLink(about_link(LOOPBACK_LINK)), 0, drop)?;
        let receiver = Receiver::open()?;
        receiver.request_dump(RTM_GETLINK)?;
        Ok(Self { receiver, later_requests: [RTM_GETNEXTHOP, RTM_GETROUTE].into_iter() })
    }

    /// Reads the next part, and returns whether it was the last.
    pub fn read(&mut self, mut each: impl FnMut(Notice)) -> io::Result<bool> {
        let each = |kind, flags, payload: &[u8]| notice(kind, flags, payload).into_iter().for_each(&mut each);
        if !self.receiver.read_dump(each)? {
            return Ok(false);
        }
        self.later_requests.next().map_or(Ok(true), |next| self.receiver.request_dump(next).map(|()| false))
    }
}

/// The routing rules of both IP versions, each in the order in which the kernel tries them.
pub fn routing_rules() -> io::Result<Vec<KernelRule>> {
    let (mut receiver, mut rules) = (Receiver::open()?, Vec::new());
    receiver.request_dump(RTM_GETRULE)?;
    while !receiver.read_dump(|_, _, payload| rules.extend(rule(payload)))? {}
    Ok(rules)
}
