//! The kernel's connection tracking, which holds the flows of a NAT on the kernel path.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_DUMP, Nla};
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute as Attribute, ConntrackMessage, IPTuple, Status, Tuple,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::Netlink;

/// The attribute that names an entry's conntrack zone.
const ZONE: u16 = 18;

pub struct Flow {
    /// The real addresses of the end that has opened the flow, and of the end that answers.
    pub addresses: [IpAddr; 2],
    pub is_translated: bool,
    /// Whether the opener's address is translated (source NAT). A port forwarding translates the other end's instead.
    pub is_source_nat: bool,
    pub has_reply: bool,
}

/// How many entries the table has. That is 0 if the kernel's connection tracking is not loaded.
pub fn entries() -> u64 {
    let count = std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").unwrap_or_default();
    count.trim().parse().unwrap_or(0)
}

fn source(tuple: &[Tuple]) -> Option<IpAddr> {
    let mut addresses =
        tuple.iter().filter_map(|it| if let Tuple::Ip(all) = it { Some(all) } else { None }).flatten();
    addresses.find_map(|it| if let IPTuple::SourceAddress(address) = it { Some(*address) } else { None })
}

fn describe(attributes: &[Attribute]) -> Option<Flow> {
    let (mut opener, mut answerer, mut status) = (None, None, Status::empty());
    for attribute in attributes {
        match attribute {
            Attribute::CtaTupleOrig(tuple) => opener = source(tuple),
            Attribute::CtaTupleReply(tuple) => answerer = source(tuple),
            Attribute::CtaStatus(bits) => status = *bits,
            _ => {}
        }
    }
    Some(Flow {
        addresses: [opener?, answerer?],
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
