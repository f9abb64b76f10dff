//! The kernel's table of neighbours.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use lanegate_packet::ethernet::Mac;
use netlink_packet_core::{NLM_F_CREATE, NetlinkPayload};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState as State,
};
use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};

use super::{Netlink, family, messages};

const NEIGHBOUR_GROUP: u32 = 0x4;

pub struct Neighbour {
    pub link: u32,
    pub ip: IpAddr,
    /// `None` if the neighbour is gone, or has not answered.
    pub mac: Option<Mac>,
    /// The entry is permanent, or another program keeps it fresh.
    pub is_managed_elsewhere: bool,
}

fn describe(message: Message) -> Option<Neighbour> {
    let (NeighbourMessage { header, attributes, .. }, exists) = match message {
        Message::NewNeighbour(message) => (message, true),
        Message::DelNeighbour(message) => (message, false),
        _ => return None,
    };
    let (mut ip, mut mac) = (None, None);
    let mut is_managed_elsewhere = matches!(header.state, State::Permanent | State::Noarp)
        || header.flags.contains(NeighbourFlags::ExtLearned);
    for attribute in attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(address)) => ip = Some(address.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(address)) => ip = Some(address.into()),
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes.try_into().ok().map(Mac),
            NeighbourAttribute::ExtFlags(flags) => is_managed_elsewhere |= !flags.is_empty(),
            _ => {}
        }
    }
    let is_valid = exists && !matches!(header.state, State::Incomplete | State::Failed | State::None);
    let neighbour =
        Neighbour { link: header.ifindex, ip: ip?, mac: mac.filter(|_| is_valid), is_managed_elsewhere };
    (!header.flags.contains(NeighbourFlags::Proxy)).then_some(neighbour)
}

fn about(link: u32, ip: IpAddr) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    (message.header.family, message.header.ifindex) = (family(ip.is_ipv4()), link);
    message.attributes.push(NeighbourAttribute::Destination(match ip {
        IpAddr::V4(ip) => NeighbourAddress::Inet(ip),
        IpAddr::V6(ip) => NeighbourAddress::Inet6(ip),
    }));
    message
}

impl Netlink {
    pub fn neighbour(&mut self, link: u32, ip: IpAddr) -> Option<Neighbour> {
        let mut found = None;
        self.ask(Message::GetNeighbour(about(link, ip)), 0, |reply| found = describe(reply)).ok().and(found)
    }

    /// Has the kernel resolve or confirm the neighbour, as if it had a packet for it.
    pub fn use_neighbour(&mut self, link: u32, ip: IpAddr) -> io::Result<()> {
        let mut request = about(link, ip);
        request.header.flags = NeighbourFlags::Use;
        self.ask(Message::NewNeighbour(request), NLM_F_CREATE, drop)
    }
}

pub struct NeighbourNotifications(Socket);

impl NeighbourNotifications {
    pub fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind(&SocketAddr::new(0, NEIGHBOUR_GROUP))?;
        socket.set_non_blocking(true).map(|()| Self(socket))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    /// Reads up to `most` waiting notifications. The kernel drops some if they come faster than they are read.
    pub fn read(&self, most: usize) -> Vec<Neighbour> {
        let (mut buffer, mut found) = (Vec::with_capacity(4096), Vec::new());
        for _ in 0..most {
            buffer.clear();
            if self.0.recv(&mut buffer, 0).is_err() {
                break;
            }
            found.extend(messages(&buffer).filter_map(|message| match message.payload {
                NetlinkPayload::InnerMessage(message) => describe(message),
                _ => None,
            }));
        }
        found
    }
}
