//! The routes of an `AnnounceTable`. They have a protocol number of their own, by which the readers of the kernel's
//! notifications skip them: no packet takes them, and a busy node changes hundreds each second.

use std::io;

use ipnet::IpNet;
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteProtocol};

use super::{Action, Netlink, describe_route, family, route_message};

/// Linux and iproute2 assign this number to no one.
const PROTOCOL: u8 = 76;
const PROTOCOL_OFFSET: usize = 5;

/// `payload` is that of a message about a route, of which the fixed header is enough.
pub fn is_announcement(payload: &[u8]) -> bool {
    payload.get(PROTOCOL_OFFSET) == Some(&PROTOCOL)
}

/// The routes lead into `link`, so that the kernel deletes them when the gateway ends, however it ends.
#[derive(Clone, Copy)]
pub struct AnnounceTable {
    pub table: u32,
    pub link: u32,
}

impl AnnounceTable {
    pub fn change(self, netlink: &mut Netlink, action: Action, prefix: IpNet, metric: u32) -> io::Result<()> {
        let mut message = route_message(prefix, self.table, Some(self.link), Some(metric));
        message.header.protocol = RouteProtocol::from(PROTOCOL);
        netlink.change(action, message, [Message::NewRoute, Message::DelRoute])
    }

    /// The prefix and the metric of each route that we have there.
    pub fn read(self) -> io::Result<Vec<(IpNet, u32)>> {
        let (mut netlink, mut routes) = (Netlink::open()?, Vec::new());
        netlink.socket.set_netlink_get_strict_chk(true)?;
        for is_v4 in [true, false] {
            let mut request = RouteMessage::default();
            (request.header.address_family, request.header.protocol) =
                (family(is_v4), RouteProtocol::from(PROTOCOL));
            request.attributes = vec![RouteAttribute::Table(self.table), RouteAttribute::Oif(self.link)];
            let note = |reply| routes.extend(describe_route(reply).map(|route| (route.prefix, route.metric)));
            match netlink.ask(Message::GetRoute(request), NLM_F_DUMP, note) {
                // A table exists only from its first route on.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                dumped => dumped?,
            }
        }
        Ok(routes)
    }
}
