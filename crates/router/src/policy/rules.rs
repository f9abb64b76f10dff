//! `Permit` and `Deny` rules in the form in which each packet is checked against them.

use std::cmp::Reverse;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_packet::flow_tuple::TransportAddress;
use lanegate_packet::ip;

use crate::config::{Protocol, Rule};
use crate::own_addresses::OwnAddresses;

struct Entry {
    network: Address,
    mask: Address,
    prefix_len: u8,
    protocol: Option<u8>,
    /// The prefix is one address, or has only addresses that no router forwards. Such a rule cannot match a broadcast,
    /// multicast or link-local address by accident.
    is_specific: bool,
    ports: Box<[RangeInclusive<u16>]>,
}

impl Entry {
    fn new(Rule { prefix, protocol, ports }: &Rule) -> Self {
        let (network, prefix_len) = (Address::from(prefix.network()), prefix.prefix_len());
        let mask = Address::v6(u128::MAX.unbounded_shl((prefix.max_prefix_len() - prefix_len).into()));
        let protocol = protocol.map(|protocol| match protocol {
            Protocol::Tcp => ip::TCP,
            Protocol::Udp => ip::UDP,
            Protocol::Icmp => crate::icmp::protocol_for(network),
        });
        Self {
            network,
            mask,
            prefix_len,
            protocol,
            is_specific: is_specific(prefix),
            ports: ports[..].into(),
        }
    }

    /// The target must have the rule's IP version.
    #[inline(always)]
    fn matches(&self, protocol: u8, TransportAddress { address, port }: TransportAddress) -> bool {
        let is_in_prefix = if address.is_v4() {
            address.low_bits() & self.mask.low_bits() == self.network.low_bits()
        } else {
            address.bits() & self.mask.bits() == self.network.bits()
        };
        is_in_prefix
            && self.protocol.is_none_or(|it| it == protocol)
            && (self.ports.is_empty() || self.ports.iter().any(|ports| ports.contains(&port)))
    }
}

fn is_specific(prefix: &IpNet) -> bool {
    let has_no_routable_end =
        [prefix.network(), prefix.broadcast()].iter().all(|it| !Address::from(*it).is_routable());
    prefix.prefix_len() == prefix.max_prefix_len() || (prefix.prefix_len() > 1 && has_no_routable_end)
}

/// The `Permit` or the `Deny` rules, for IPv6 and for IPv4, with the longest prefix first. Clones share them.
#[derive(Clone, Default)]
struct List([Arc<[Entry]>; 2]);

impl List {
    fn new(rules: &[Rule]) -> Self {
        Self([false, true].map(|is_v4| {
            let mut entries: Vec<_> =
                rules.iter().filter(|it| it.prefix.addr().is_ipv4() == is_v4).map(Entry::new).collect();
            entries.sort_by_key(|entry| Reverse(entry.prefix_len));
            entries.into()
        }))
    }

    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.0.iter().all(|entries| entries.is_empty())
    }

    #[inline(always)]
    fn longest_match(&self, protocol: u8, target: TransportAddress) -> Option<&Entry> {
        self.0[usize::from(target.address.is_v4())].iter().find(|entry| entry.matches(protocol, target))
    }
}

#[derive(PartialEq)]
enum Decision {
    Denied,
    Permitted { by_specific_rule: bool },
}

#[derive(Clone, Default)]
pub struct Rules {
    permit: List,
    deny: List,
}

impl Rules {
    /// An empty list is taken from `default`. Returns `None` if there is no rule even then.
    pub fn new(permit: &[Rule], deny: &[Rule], default: Option<&Self>) -> Option<Self> {
        let mut rules = default.cloned().unwrap_or_default();
        for (list, own) in [(&mut rules.permit, permit), (&mut rules.deny, deny)] {
            if !own.is_empty() {
                *list = List::new(own);
            }
        }
        Some(rules).filter(|rules| !(rules.permit.is_empty() && rules.deny.is_empty()))
    }

    /// The longest matching prefix decides, and a denial wins a tie.
    #[inline(always)]
    fn decide(&self, protocol: u8, target: TransportAddress) -> Decision {
        match (self.permit.longest_match(protocol, target), self.deny.longest_match(protocol, target)) {
            (None, None) if self.permit.is_empty() => Decision::Permitted { by_specific_rule: false },
            (Some(permit), deny) if deny.is_none_or(|it| it.prefix_len < permit.prefix_len) => {
                Decision::Permitted { by_specific_rule: permit.is_specific }
            }
            _ => Decision::Denied,
        }
    }

    /// Whether the peer may open a connection to `target`. A broadcast or the like also reaches the gateway, so unless
    /// a rule names it, the gateway must be permitted too.
    #[inline(always)]
    pub fn allow(&self, protocol: u8, target: TransportAddress, own: &OwnAddresses) -> bool {
        let Decision::Permitted { by_specific_rule } = self.decide(protocol, target) else { return false };
        by_specific_rule
            || !own.may_be_reached_by(target.address)
            || self.allow_gateway(protocol, target.address, target.port, own)
    }

    #[cold]
    fn allow_gateway(&self, protocol: u8, alias: Address, port: u16, own: &OwnAddresses) -> bool {
        own.reached_by(alias)
            .all(|address| self.decide(protocol, TransportAddress { address, port }) != Decision::Denied)
    }
}
