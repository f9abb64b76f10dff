//! Reads the kernel's messages about routes, nexthop objects, rules, links and addresses.
//!
//! `netlink-packet-route` knows no nexthop objects, and refuses a whole message for one attribute that it cannot read.
//! A route that is left out would make a wider one apply, so these functions take the attributes one by one.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use lanegate_router::{Rejection, RoutingRule, RuleAction, Selectors};
use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, NlasIterator};

use super::announcements::is_announcement;

use self::uapi::*;

/// Numbers from the kernel's `rtnetlink.h`, `nexthop.h`, `fib_rules.h`, `netconf.h`, `if_addr.h` and `if.h`.
pub(super) mod uapi {
    pub const AF_UNSPEC: u8 = 0;
    pub const AF_INET: u8 = 2;
    pub const AF_INET6: u8 = 10;

    pub const RTM_NEWLINK: u16 = 16;
    pub const RTM_DELLINK: u16 = 17;
    pub const RTM_GETLINK: u16 = 18;
    pub const RTM_NEWADDR: u16 = 20;
    pub const RTM_DELADDR: u16 = 21;
    pub const RTM_NEWROUTE: u16 = 24;
    pub const RTM_DELROUTE: u16 = 25;
    pub const RTM_GETROUTE: u16 = 26;
    pub const RTM_NEWRULE: u16 = 32;
    pub const RTM_DELRULE: u16 = 33;
    pub const RTM_GETRULE: u16 = 34;
    pub const RTM_NEWNETCONF: u16 = 80;
    pub const RTM_NEWNEXTHOP: u16 = 104;
    pub const RTM_DELNEXTHOP: u16 = 105;
    pub const RTM_GETNEXTHOP: u16 = 106;

    pub const RTA_DST: u16 = 1;
    pub const RTA_SRC: u16 = 2;
    pub const RTA_OIF: u16 = 4;
    pub const RTA_GATEWAY: u16 = 5;
    pub const RTA_PRIORITY: u16 = 6;
    pub const RTA_PREFSRC: u16 = 7;
    pub const RTA_METRICS: u16 = 8;
    pub const RTA_MULTIPATH: u16 = 9;
    pub const RTA_FLOW: u16 = 11;
    pub const RTA_TABLE: u16 = 15;
    pub const RTA_VIA: u16 = 18;
    pub const RTA_PREF: u16 = 20;
    pub const RTA_ENCAP: u16 = 22;
    pub const RTA_NH_ID: u16 = 30;
    pub const RTAX_MTU: u16 = 2;
    pub const RTM_F_CLONED: u32 = 0x200;
    pub const RTNH_F_DEAD: u8 = 1;
    pub const RTPROT_KERNEL: u8 = 2;
    pub const RTPROT_RA: u8 = 9;
    pub const RTN_UNICAST: u8 = 1;
    pub const RTN_BLACKHOLE: u8 = 6;
    pub const RTN_UNREACHABLE: u8 = 7;
    pub const RTN_PROHIBIT: u8 = 8;
    pub const RTN_THROW: u8 = 9;

    pub const NHA_ID: u16 = 1;
    pub const NHA_GROUP: u16 = 2;
    pub const NHA_BLACKHOLE: u16 = 4;
    pub const NHA_OIF: u16 = 5;
    pub const NHA_GATEWAY: u16 = 6;
    pub const NHA_ENCAP: u16 = 8;

    pub const FRA_DST: u16 = 1;
    pub const FRA_SRC: u16 = 2;
    pub const FRA_IIFNAME: u16 = 3;
    pub const FRA_PRIORITY: u16 = 6;
    pub const FRA_FWMARK: u16 = 10;
    pub const FRA_FLOW: u16 = 11;
    pub const FRA_TUN_ID: u16 = 12;
    pub const FRA_SUPPRESS_PREFIXLEN: u16 = 14;
    pub const FRA_TABLE: u16 = 15;
    pub const FRA_FWMASK: u16 = 16;
    pub const FRA_OIFNAME: u16 = 17;
    pub const FRA_PAD: u16 = 18;
    pub const FRA_L3MDEV: u16 = 19;
    pub const FRA_UID_RANGE: u16 = 20;
    pub const FRA_PROTOCOL: u16 = 21;
    pub const FRA_IP_PROTO: u16 = 22;
    pub const FRA_SPORT_RANGE: u16 = 23;
    pub const FRA_DPORT_RANGE: u16 = 24;
    pub const FRA_SPORT_MASK: u16 = 28;
    pub const FRA_DPORT_MASK: u16 = 29;
    pub const FR_ACT_TO_TBL: u8 = 1;
    pub const FR_ACT_NOP: u8 = 3;
    pub const FR_ACT_BLACKHOLE: u8 = 6;
    pub const FR_ACT_UNREACHABLE: u8 = 7;
    pub const FR_ACT_PROHIBIT: u8 = 8;
    pub const FIB_RULE_INVERT: u32 = 2;

    pub const NETCONFA_IFINDEX: u16 = 1;
    pub const NETCONFA_IGNORE_ROUTES_WITH_LINKDOWN: u16 = 6;
    pub const IFA_LOCAL: u16 = 2;
    pub const IFF_UP: u32 = 1;
    pub const IFF_RUNNING: u32 = 0x40;
    pub const IFF_LOWER_UP: u32 = 0x1_0000;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Hop {
    pub link: u32,
    pub gateway: Option<IpAddr>,
    pub weight: u16,
    /// A hash of the encapsulation, if there is one.
    pub encapsulation: Option<u64>,
    pub is_dead: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Hops(Vec<Hop>),
    /// The nexthop object with this identifier.
    Object(u32),
    /// The host itself.
    Local,
    Reject(Rejection),
    Throw,
}

/// Of the routes for one prefix, those with equal keys compete by their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RouteKey {
    pub table: u32,
    pub metric: u32,
    pub tos: u8,
    pub source: Option<IpNet>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub key: RouteKey,
    pub target: Target,
    /// An IPv6 router preference: -1, 0 or 1.
    pub preference: i8,
    /// IPv6 keeps each next hop as a route of its own, and joins those that have this flag and equal keys.
    pub can_have_siblings: bool,
    pub preferred_source: Option<IpAddr>,
    pub has_mtu: bool,
    /// A hash of all else by which the kernel tells two IPv4 routes apart.
    pub details: u64,
}

/// Where a route goes among those with its key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edit {
    /// No other route has this key.
    Create,
    Prepend,
    Append,
    Replace,
    Remove,
}

#[derive(Clone, Debug, PartialEq)]
pub enum NextHopObject {
    Single(Hop),
    /// Other objects' identifiers, with their weights.
    Group(Vec<(u32, u16)>),
    Blackhole,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LinkFlags {
    pub is_up: bool,
    pub has_carrier: bool,
    /// The link's operational state, which may lag a second behind its carrier.
    pub is_running: bool,
}

/// A notification, or an entry of a dump.
#[derive(Clone, Debug)]
pub enum Notice {
    Route(IpNet, Edit, Route),
    /// `None` if the object was removed.
    NextHop(u32, Option<NextHopObject>),
    /// A link that was removed counts as down.
    Link(u32, LinkFlags),
    /// `v4` is the address, if it is an IPv4 one.
    Address {
        link: u32,
        v4: Option<IpAddr>,
        is_removed: bool,
    },
    /// The sysctl `ignore_routes_with_linkdown` was set for this link, or for all.
    LinkDownPolicy(Option<u32>),
    Rule,
}

#[derive(Clone, Debug)]
pub struct KernelRule {
    pub priority: u32,
    /// The rule's action, and its selectors on packet headers. The fields below are its other selectors.
    pub by_headers: RoutingRule,
    pub mark: u32,
    pub mark_mask: u32,
    pub input_link: Option<Vec<u8>>,
    pub users: RangeInclusive<u32>,
    /// The rule is only for sockets that are bound to a link, for a VRF, or for packets with a tunnel key.
    pub is_for_others: bool,
}

fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    NlasIterator::new(bytes).flatten().map(|attribute| {
        let (kind, len) = (attribute.kind(), attribute.length().into());
        (kind, &attribute.into_inner()[4..len])
    })
}

fn number(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().copied().map(u32::from_ne_bytes)
}

fn ip(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

fn any_address(family: u8) -> Option<IpAddr> {
    match family {
        AF_INET => Some([0; 4].into()),
        AF_INET6 => Some([0u8; 16].into()),
        _ => None,
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Hop {
    fn new(link: u32, weight: u16, flags: u8) -> Self {
        Self { link, weight, is_dead: flags & RTNH_F_DEAD != 0, ..Self::default() }
    }

    fn read_attribute(&mut self, (kind, value): (u16, &[u8])) {
        match kind {
            RTA_OIF => self.link = number(value).unwrap_or(0),
            RTA_GATEWAY => self.gateway = ip(value),
            // The address follows its family.
            RTA_VIA => self.gateway = value.get(2..).and_then(ip),
            RTA_ENCAP => self.encapsulation = Some(hash(value)),
            _ => {}
        }
    }
}

/// Reads a list of `struct rtnexthop`.
fn multipath(mut rest: &[u8]) -> Vec<Hop> {
    let next = move || {
        let &[low, high, flags, extra_weight] = rest.first_chunk()?;
        let entry = rest.split_off(..usize::from(u16::from_ne_bytes([low, high])))?;
        let mut hop = Hop::new(number(entry.get(4..)?)?, u16::from(extra_weight) + 1, flags);
        attributes(&entry[8..]).for_each(|attribute| hop.read_attribute(attribute));
        Some(hop)
    };
    std::iter::from_fn(next).collect()
}

/// `None` for what is no route of IPv4 or IPv6, for the local table's entries for single addresses of the host, and
/// for announcements.
fn route(payload: &[u8]) -> Option<(IpNet, Route)> {
    let &[family, prefix_len, source_len, tos, table, protocol, scope, kind] = payload.first_chunk()?;
    let (mut network, flags) = (any_address(family)?, number(&payload[8..])?);
    let mut key = RouteKey { table: table.into(), tos, ..RouteKey::default() };
    let mut single = Hop::new(0, 1, flags as u8);
    let (mut hops, mut object, mut preferred_source, mut preference) = (None, None, None, 0);
    let (mut metrics, mut realm): (&[u8], &[u8]) = (&[], &[]);
    for (attribute, value) in attributes(&payload[12..]) {
        match attribute {
            RTA_DST => network = ip(value)?,
            RTA_SRC => key.source = IpNet::new(ip(value)?, source_len).ok(),
            RTA_TABLE => key.table = number(value)?,
            RTA_PRIORITY => key.metric = number(value)?,
            RTA_MULTIPATH => hops = Some(multipath(value)),
            RTA_NH_ID => object = number(value),
            RTA_PREFSRC => preferred_source = ip(value),
            // The preference is a signed number of two bits (RFC 4191, section 2.1).
            RTA_PREF => preference = (*value.first()? << 6).cast_signed() >> 6,
            RTA_METRICS => metrics = value,
            RTA_FLOW => realm = value,
            _ => single.read_attribute((attribute, value)),
        }
    }
    // An address on the loopback link makes its whole subnet local, and that route is kept.
    let is_address = (key.table, protocol) == (super::LOCAL_TABLE, RTPROT_KERNEL)
        && prefix_len == IpNet::from(network).prefix_len();
    if flags & RTM_F_CLONED != 0 || is_address || is_announcement(payload) {
        return None;
    }
    let target = match (kind, object) {
        // The kernel reports a route as a blackhole while its nexthop object is one.
        (RTN_UNICAST | RTN_BLACKHOLE, Some(id)) => Target::Object(id),
        (RTN_UNICAST, None) => Target::Hops(hops.unwrap_or_else(|| vec![single])),
        (RTN_BLACKHOLE, None) => Target::Reject(Rejection::Blackhole),
        (RTN_UNREACHABLE, _) => Target::Reject(Rejection::Unreachable),
        (RTN_PROHIBIT, _) => Target::Reject(Rejection::Prohibit),
        (RTN_THROW, _) => Target::Throw,
        _ => Target::Local,
    };
    let has_gateways = matches!(&target, Target::Hops(hops) if hops.iter().all(|hop| hop.gateway.is_some()));
    let route = Route {
        key,
        target,
        preference,
        can_have_siblings: family == AF_INET6 && has_gateways && protocol != RTPROT_RA,
        preferred_source: preferred_source.filter(IpAddr::is_ipv4),
        has_mtu: attributes(metrics).any(|(metric, _)| metric == RTAX_MTU),
        details: if family == AF_INET { hash((protocol, scope, metrics, realm)) } else { 0 },
    };
    Some((IpNet::new(network, prefix_len).ok()?, route))
}

fn next_hop_object(payload: &[u8]) -> Option<(u32, NextHopObject)> {
    let (mut id, mut hop, mut other) = (None, Hop::new(0, 1, 0), None);
    // A `struct nexthop_grp` is an identifier, and then the low and the high byte of the weight less one.
    let member = |&[a, b, c, d, low, high, ..]: &[u8; 8]| {
        (u32::from_ne_bytes([a, b, c, d]), u16::from_le_bytes([low, high]).saturating_add(1))
    };
    for (attribute, value) in attributes(payload.get(8..)?) {
        match attribute {
            NHA_ID => id = number(value),
            NHA_GROUP => other = Some(NextHopObject::Group(value.as_chunks().0.iter().map(member).collect())),
            NHA_BLACKHOLE => other = Some(NextHopObject::Blackhole),
            NHA_OIF => hop.link = number(value)?,
            NHA_GATEWAY => hop.gateway = ip(value),
            NHA_ENCAP => hop.encapsulation = Some(hash(value)),
            _ => {}
        }
    }
    Some((id?, other.unwrap_or(NextHopObject::Single(hop))))
}

fn edit(message_type: u16, flags: u16) -> Edit {
    let has = |flag: u16| flags & flag != 0;
    match message_type {
        RTM_DELROUTE => Edit::Remove,
        _ if has(NLM_F_REPLACE) => Edit::Replace,
        _ if has(NLM_F_EXCL) => Edit::Create,
        _ if has(NLM_F_CREATE) && !has(NLM_F_APPEND) => Edit::Prepend,
        _ => Edit::Append,
    }
}

/// `None` for a message that says nothing about routing.
pub(super) fn notice(message_type: u16, flags: u16, payload: &[u8]) -> Option<Notice> {
    let attribute = |header_len: usize, wanted: u16| {
        attributes(payload.get(header_len..)?).find_map(|(kind, value)| (kind == wanted).then_some(value))
    };
    Some(match message_type {
        RTM_NEWROUTE | RTM_DELROUTE => {
            let (prefix, route) = route(payload)?;
            Notice::Route(prefix, edit(message_type, flags), route)
        }
        RTM_NEWNEXTHOP | RTM_DELNEXTHOP => {
            let (id, object) = next_hop_object(payload)?;
            Notice::NextHop(id, (message_type == RTM_NEWNEXTHOP).then_some(object))
        }
        // With another family, the message is about the link's place in a bridge.
        RTM_NEWLINK | RTM_DELLINK if payload.first() == Some(&AF_UNSPEC) => {
            let flags = if message_type == RTM_NEWLINK { number(payload.get(8..)?)? } else { 0 };
            let (is_up, has_carrier) = (flags & IFF_UP != 0, flags & (IFF_RUNNING | IFF_LOWER_UP) != 0);
            Notice::Link(
                number(payload.get(4..)?)?,
                LinkFlags { is_up, has_carrier, is_running: flags & IFF_RUNNING != 0 },
            )
        }
        RTM_NEWADDR | RTM_DELADDR => Notice::Address {
            link: number(payload.get(4..)?)?,
            v4: attribute(8, IFA_LOCAL).and_then(ip).filter(IpAddr::is_ipv4),
            is_removed: message_type == RTM_DELADDR,
        },
        RTM_NEWNETCONF => {
            attribute(4, NETCONFA_IGNORE_ROUTES_WITH_LINKDOWN)?;
            let link = number(attribute(4, NETCONFA_IFINDEX)?)?;
            Notice::LinkDownPolicy(Some(link).filter(|link| link.cast_signed() > 0))
        }
        RTM_NEWRULE | RTM_DELRULE => Notice::Rule,
        _ => return None,
    })
}

/// `None` for a rule that does nothing, or that is not for IPv4 or IPv6.
pub(super) fn rule(payload: &[u8]) -> Option<KernelRule> {
    let &[family, to_len, from_len, tos, table, _, _, action] = payload.first_chunk()?;
    let mut selectors = Selectors { has_others: tos != 0, ..Selectors::all(any_address(family)?.is_ipv4()) };
    let (mut table, mut min_len, mut priority) = (table.into(), 0, 0);
    let (mut mark, mut mark_mask, mut input_link, mut users, mut is_for_others) =
        (0, 0, None, 0..=u32::MAX, false);
    let ports = |&[a, b, c, d]: &[u8; 4]| u16::from_ne_bytes([a, b])..=u16::from_ne_bytes([c, d]);
    for (attribute, value) in attributes(&payload[12..]) {
        match attribute {
            FRA_PRIORITY => priority = number(value)?,
            FRA_SRC => selectors.from = IpNet::new(ip(value)?, from_len).ok()?,
            FRA_DST => selectors.to = IpNet::new(ip(value)?, to_len).ok()?,
            FRA_IP_PROTO => selectors.protocol = value.first().copied(),
            FRA_SPORT_RANGE => selectors.ports[0] = value.first_chunk().map(ports),
            FRA_DPORT_RANGE => selectors.ports[1] = value.first_chunk().map(ports),
            FRA_SPORT_MASK | FRA_DPORT_MASK if value == [0xff; 2] => {}
            FRA_FWMARK => mark = number(value)?,
            FRA_FWMASK => mark_mask = number(value)?,
            FRA_IIFNAME => input_link = value.split(|byte| *byte == 0).next().map(Vec::from),
            FRA_UID_RANGE => users = number(value)?..=number(&value[4..])?,
            FRA_OIFNAME | FRA_L3MDEV | FRA_TUN_ID => is_for_others = true,
            FRA_TABLE => table = number(value)?,
            // The kernel says -1 if it suppresses nothing.
            FRA_SUPPRESS_PREFIXLEN => min_len = number(value)?.wrapping_add(1).try_into().unwrap_or(u8::MAX),
            FRA_FLOW | FRA_PAD | FRA_PROTOCOL => {}
            _ => selectors.has_others = true,
        }
    }
    let action = match action {
        FR_ACT_NOP => return None,
        FR_ACT_TO_TBL => RuleAction::Lookup { table, min_len },
        FR_ACT_BLACKHOLE => RuleAction::Reject(Rejection::Blackhole),
        FR_ACT_UNREACHABLE => RuleAction::Reject(Rejection::Unreachable),
        FR_ACT_PROHIBIT => RuleAction::Reject(Rejection::Prohibit),
        _ => RuleAction::Reject(Rejection::Unknown),
    };
    let by_headers =
        RoutingRule { selectors, is_inverted: number(&payload[8..])? & FIB_RULE_INVERT != 0, action };
    Some(KernelRule { priority, by_headers, mark, mark_mask, input_link, users, is_for_others })
}
