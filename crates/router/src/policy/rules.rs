//! A peer's `Permit` and `Deny` rules as one list for each IP version, in which the first match decides.

use std::cmp::Reverse;

use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_packet::flow_tuple::TransportAddress;
use lanegate_packet::ip;

use crate::config::{Protocol, Rule};
use crate::own_addresses::OwnAddresses;

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Deny,
    Permit,
    /// Permits by a prefix that is one address, or has only addresses that no router forwards. Such a rule cannot match
    /// a broadcast, multicast or link-local address by accident.
    PermitByName,
}

/// One rule, for one of its ranges of ports.
struct Entry {
    network: Address,
    mask: Address,
    protocol: Option<u8>,
    first_port: u16,
    further_ports: u16,
    action: Action,
}

impl Entry {
    fn all_of(rule: &Rule, is_permit: bool) -> impl Iterator<Item = Self> {
        let Rule { prefix, protocol, ports } = rule;
        let network = Address::from(prefix.network());
        let host_bits = u32::from(prefix.max_prefix_len() - prefix.prefix_len());
        let mask = Address::v6(u128::MAX.unbounded_shl(host_bits));
        let protocol = protocol.map(|protocol| match protocol {
            Protocol::Tcp => ip::TCP,
            Protocol::Udp => ip::UDP,
            Protocol::Icmp => crate::icmp::protocol_for(network),
        });
        let action = match is_permit {
            false => Action::Deny,
            true if is_specific(prefix) => Action::PermitByName,
            true => Action::Permit,
        };
        let ranges = ports.iter().cloned().chain(ports.is_empty().then_some(0..=u16::MAX));
        ranges.filter(|range| !range.is_empty()).map(move |range| {
            let (first_port, further_ports) = (*range.start(), range.end() - range.start());
            Self { network, mask, protocol, first_port, further_ports, action }
        })
    }

    #[inline(always)]
    fn matches(&self, protocol: u8, TransportAddress { address, port }: TransportAddress) -> bool {
        let is_in_prefix = if address.is_v4() {
            address.low_bits() & self.mask.low_bits() == self.network.low_bits()
        } else {
            address.bits() & self.mask.bits() == self.network.bits()
        };
        is_in_prefix
            && self.protocol.is_none_or(|it| it == protocol)
            && port.wrapping_sub(self.first_port) <= self.further_ports
    }
}

fn is_specific(prefix: &IpNet) -> bool {
    let has_no_routable_end =
        [prefix.network(), prefix.broadcast()].iter().all(|it| !Address::from(*it).is_routable());
    prefix.prefix_len() == prefix.max_prefix_len() || (prefix.prefix_len() > 1 && has_no_routable_end)
}

pub struct Rules {
    /// For IPv6, and for IPv4. The longest prefix is first, and of equal ones the denial.
    entries: [Box<[Entry]>; 2],
    otherwise: Action,
}

impl Rules {
    /// `None` if there is no rule.
    pub fn new(permit: &[Rule], deny: &[Rule]) -> Option<Self> {
        let mut all: Vec<_> =
            deny.iter().map(|it| (it, false)).chain(permit.iter().map(|it| (it, true))).collect();
        all.sort_by_key(|(rule, is_permit)| (Reverse(rule.prefix.prefix_len()), *is_permit));
        let of_version = |is_v4: bool| {
            let rules = all.iter().filter(|(rule, _)| rule.prefix.addr().is_ipv4() == is_v4);
            rules.flat_map(|(rule, is_permit)| Entry::all_of(rule, *is_permit)).collect()
        };
        let otherwise = if permit.is_empty() { Action::Permit } else { Action::Deny };
        (!all.is_empty()).then(|| Self { entries: [false, true].map(of_version), otherwise })
    }

    #[inline(always)]
    fn decide(&self, protocol: u8, target: TransportAddress) -> Action {
        let mut entries = self.entries[usize::from(target.address.is_v4())].iter();
        entries.find(|entry| entry.matches(protocol, target)).map_or(self.otherwise, |entry| entry.action)
    }

    /// Whether the peer may open a connection to `target`. A broadcast or the like also reaches the gateway, so unless
    /// a rule names it, the gateway must be permitted too.
    #[inline(always)]
    pub fn allow(&self, protocol: u8, target: TransportAddress, own: &OwnAddresses) -> bool {
        match self.decide(protocol, target) {
            Action::Deny => false,
            Action::Permit if own.may_be_reached_by(target.address) => {
                self.allow_gateway(protocol, target.address, target.port, own)
            }
            Action::Permit | Action::PermitByName => true,
        }
    }

    #[cold]
    fn allow_gateway(&self, protocol: u8, alias: Address, port: u16, own: &OwnAddresses) -> bool {
        own.reached_by(alias)
            .all(|address| self.decide(protocol, TransportAddress { address, port }) != Action::Deny)
    }
}
