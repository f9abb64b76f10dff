//! The kernel's connection tracking, which holds the flows of a NAT on the kernel path.

use std::io;
use std::net::{IpAddr, SocketAddr};

use lanegate_router::Mapping;
use netlink_packet_core::{DefaultNla, NLM_F_DUMP, NetlinkDeserializable, NetlinkHeader};
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, ConntrackMessageType, Status,
};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use netlink_sys::protocols::NETLINK_NETFILTER;
use zerocopy::network_endian::{U16, U32};

use super::{Attributes, Netlink};

/// The kinds of attribute in `linux/netfilter/nfnetlink_conntrack.h`.
mod attribute {
    pub const ORIGINAL_TUPLE: u16 = 1;
    pub const REPLY_TUPLE: u16 = 2;
    pub const STATUS: u16 = 3;
    pub const ZONE: u16 = 18;
    // The two parts of a tuple.
    pub const ADDRESSES: u16 = 1;
    pub const TRANSPORT: u16 = 2;
    // Within `ADDRESSES`: the source's, and the destination's.
    pub const IPV4_ADDRESSES: [u16; 2] = [1, 2];
    pub const IPV6_ADDRESSES: [u16; 2] = [3, 4];
    // Within `TRANSPORT`.
    pub const PROTOCOL: u16 = 1;
    pub const PORTS: [u16; 2] = [2, 3];
    pub const ICMP_ID: u16 = 4;
    pub const ICMPV6_ID: u16 = 7;
}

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

/// A tuple's protocol, source and destination. An ICMP query's identifier stands for the port at the end that asks:
/// the source (0) in the original tuple, and the destination (1) in the reply's.
fn read_tuple(tuple: Attributes, asking_end: usize) -> Option<(u8, [SocketAddr; 2])> {
    let (addresses, transport) = (tuple.nested(attribute::ADDRESSES)?, tuple.nested(attribute::TRANSPORT)?);
    let icmp_id = || transport.get(attribute::ICMP_ID).or_else(|| transport.get(attribute::ICMPV6_ID));
    let read_end = |end: usize| {
        let v6 = || addresses.get::<[u8; 16]>(attribute::IPV6_ADDRESSES[end]).map(IpAddr::from);
        let address =
            addresses.get::<[u8; 4]>(attribute::IPV4_ADDRESSES[end]).map(IpAddr::from).or_else(v6)?;
        let port = transport.get(attribute::PORTS[end]).or_else(|| icmp_id().filter(|_| end == asking_end));
        Some(SocketAddr::new(address, port.map_or(0, U16::get)))
    };
    Some((transport.get(attribute::PROTOCOL)?, [read_end(0)?, read_end(1)?]))
}

/// One entry of the table, from a dump or an event. `netlink-packet-netfilter` would allocate for each of its nested
/// attributes, which takes as long as the kernel needs to make the message.
pub(super) struct Entry {
    pub flow: Flow,
    pub is_deleted: bool,
    // The family, the original tuple and the zone identify the entry in a request.
    family: u8,
    original_tuple: Vec<u8>,
    zone: Option<[u8; 2]>,
}

impl Entry {
    fn read(message_type: u16, payload: &[u8]) -> Option<Self> {
        let ([family, ..], attributes) = payload.split_first_chunk::<4>()?;
        let attributes = Attributes(attributes);
        let original_tuple = attributes.nested(attribute::ORIGINAL_TUPLE)?;
        let (protocol, original) = read_tuple(original_tuple, 0)?;
        let (_, reply) = read_tuple(attributes.nested(attribute::REPLY_TUPLE)?, 1)?;
        let status = attributes.get(attribute::STATUS).map(U32::get).map(Status::from_bits_retain);
        // On older kernels, the message for a flow's end has no status.
        let status = status.unwrap_or(if original[0] == reply[1] { Status::empty() } else { Status::SrcNat });
        let flow = Flow {
            protocol,
            original,
            reply,
            is_source_nat: status.contains(Status::SrcNat),
            is_translated: status.intersects(Status::NatMask),
            has_reply: status.contains(Status::SeenReply),
        };
        Some(Self {
            flow,
            is_deleted: ConntrackMessageType::from(message_type as u8) == ConntrackMessageType::Delete,
            family: *family,
            original_tuple: original_tuple.0.to_vec(),
            zone: attributes.get(attribute::ZONE),
        })
    }

    /// The request always has a tuple. Without one, it would delete the whole table.
    fn into_delete_request(self) -> NetfilterMessage {
        let tuple = DefaultNla::new(attribute::ORIGINAL_TUPLE, self.original_tuple);
        let zone = self.zone.map(|zone| DefaultNla::new(attribute::ZONE, zone.into()));
        let attributes = [tuple].into_iter().chain(zone).map(ConntrackAttribute::Other).collect();
        NetfilterMessage::new(
            NetfilterHeader::new(self.family.into(), 0, 0),
            ConntrackMessage::Delete(attributes),
        )
    }
}

impl NetlinkDeserializable for Entry {
    type Error = io::Error;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> io::Result<Self> {
        Self::read(header.message_type, payload).ok_or(io::ErrorKind::InvalidData.into())
    }
}

/// Calls `keep` for every flow, and deletes those for which it returns false.
pub fn retain(mut keep: impl FnMut(&Flow) -> bool) -> io::Result<()> {
    if entries() == 0 {
        return Ok(());
    }
    let (mut netlink, mut unwanted) = (Netlink::with_protocol(NETLINK_NETFILTER)?, Vec::new());
    let all = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let dump = NetfilterMessage::new(all, ConntrackMessage::Get(Vec::new()));
    netlink
        .ask_as(dump, NLM_F_DUMP, |entry: Entry| unwanted.extend(Some(entry).filter(|it| !keep(&it.flow))))?;
    unwanted.into_iter().try_for_each(|entry| match netlink.ask(entry.into_delete_request(), 0, drop) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        deleted => deleted,
    })
}
