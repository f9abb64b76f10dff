//! The kernel's connection tracking, which holds the flows of a NAT on the kernel path.

use std::io;
use std::net::{IpAddr, SocketAddr};

use lanegate_router::Mapping;
use netlink_packet_core::{NLM_F_DUMP, Nla};
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute as Attribute, ConntrackMessage, IPTuple, ProtoTuple, Status, Tuple,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::Netlink;

/// The attribute that names an entry's conntrack zone.
const ZONE: u16 = 18;
/// The attributes of a tuple that hold the identifier of an ICMP query, and of an ICMPv6 one.
const ICMP_IDS: [u16; 2] = [4, 7];

pub struct Flow {
    protocol: u8,
    /// The source and the destination of the packets from the end that has opened the flow, and of the replies.
    original: [SocketAddr; 2],
    reply: [SocketAddr; 2],
    pub is_translated: bool,
    /// Whether the opener's address is translated (source NAT). A port forwarding translates the other end's instead.
    pub is_source_nat: bool,
    pub has_reply: bool,
}

impl Flow {
    /// The real addresses of the end that has opened the flow, and of the end that answers.
    pub fn addresses(&self) -> [IpAddr; 2] {
        [self.original[0].ip(), self.reply[0].ip()]
    }

    /// The mapping and the remote end, if the opener's address is translated.
    pub fn source_nat(&self) -> Option<(Mapping, SocketAddr)> {
        let [remote, outside] = self.reply;
        self.is_source_nat
            .then_some((Mapping { protocol: self.protocol, inside: self.original[0], outside }, remote))
    }
}

/// How many entries the table has. That is 0 if the kernel's connection tracking is not loaded.
pub fn entries() -> u64 {
    let count = std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").unwrap_or_default();
    count.trim().parse().unwrap_or(0)
}

/// A tuple's protocol, source and destination. An ICMP query's identifier stands for the port at the end that asks.
fn read_tuple(tuple: &[Tuple], asking_end: usize) -> Option<(u8, [SocketAddr; 2])> {
    let (mut protocol, mut addresses, mut ports) = (0, [None; 2], [0; 2]);
    for part in tuple {
        match part {
            Tuple::Ip(all) => all.iter().for_each(|it| match it {
                IPTuple::SourceAddress(address) => addresses[0] = Some(*address),
                IPTuple::DestinationAddress(address) => addresses[1] = Some(*address),
                _ => {}
            }),
            Tuple::Proto(all) => all.iter().for_each(|it| match it {
                ProtoTuple::Protocol(number) => protocol = (*number).into(),
                ProtoTuple::SourcePort(port) => ports[0] = *port,
                ProtoTuple::DestinationPort(port) => ports[1] = *port,
                other if ICMP_IDS.contains(&other.kind()) && other.value_len() == 2 => {
                    let mut id = [0; 2];
                    other.emit_value(&mut id);
                    ports[asking_end] = u16::from_be_bytes(id);
                }
                _ => {}
            }),
            _ => {}
        }
    }
    Some((protocol, [(addresses[0]?, ports[0]).into(), (addresses[1]?, ports[1]).into()]))
}

pub(super) fn describe(attributes: &[Attribute]) -> Option<Flow> {
    let (mut original, mut reply, mut status) = (None, None, None);
    for attribute in attributes {
        match attribute {
            Attribute::CtaTupleOrig(tuple) => original = read_tuple(tuple, 0),
            Attribute::CtaTupleReply(tuple) => reply = read_tuple(tuple, 1),
            Attribute::CtaStatus(bits) => status = Some(*bits),
            _ => {}
        }
    }
    let ((protocol, original), (_, reply)) = (original?, reply?);
    // On older kernels, the message for a flow's end has no status.
    let status = status.unwrap_or(if original[0] == reply[1] { Status::empty() } else { Status::SrcNat });
    Some(Flow {
        protocol,
        original,
        reply,
        is_source_nat: status.contains(Status::SrcNat),
        is_translated: status.intersects(Status::NatMask),
        has_reply: status.contains(Status::SeenReply),
    })
}

/// Calls `keep` for every flow, and deletes those for which it returns false.
pub fn retain(mut keep: impl FnMut(&Flow) -> bool) -> io::Result<()> {
    if entries() == 0 {
        return Ok(());
    }
    let (mut netlink, mut unwanted) = (Netlink::with_protocol(NETLINK_NETFILTER)?, Vec::new());
    let all = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    netlink.ask(NetfilterMessage::new(all, ConntrackMessage::Get(Vec::new())), NLM_F_DUMP, |reply| {
        let NetfilterMessageInner::Conntrack(ConntrackMessage::New(mut attributes)) = reply.inner else {
            return;
        };
        // A request without a tuple would delete the whole table, and `describe` has found one.
        if describe(&attributes).is_some_and(|flow| !keep(&flow)) {
            attributes.retain(|it| matches!(it, Attribute::CtaTupleOrig(_)) || it.kind() == ZONE);
            unwanted.push(NetfilterMessage::new(reply.header, ConntrackMessage::Delete(attributes)));
        }
    })?;
    unwanted.into_iter().try_for_each(|request| match netlink.ask(request, 0, drop) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        deleted => deleted,
    })
}
