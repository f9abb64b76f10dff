//! The kernel's policy routing rules, as far as they apply to the router's packets.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use lanegate_packet::Address;
use serde::{Deserialize, Serialize};

use super::Rejection;

/// What rules can select a packet by.
pub(crate) struct Flow {
    /// `None` matches only a rule that is for every source address.
    pub source: Option<Address>,
    pub destination: Address,
    /// The IP protocol, and the source and destination ports or zeros. `None` if they are not known.
    pub transport: Option<(u8, [u16; 2])>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selectors {
    /// This and `to` have the rule's IP version.
    pub from: IpNet,
    pub to: IpNet,
    pub protocol: Option<u8>,
    /// The ranges of source and destination TCP or UDP ports.
    pub ports: [Option<RangeInclusive<u16>>; 2],
    /// The rule also selects by something that the router does not look at, such as the TOS.
    pub has_others: bool,
}

impl Selectors {
    /// Selects every packet of one IP version.
    pub fn all(is_v4: bool) -> Self {
        let any = if is_v4 { IpNet::V4(Default::default()) } else { IpNet::V6(Default::default()) };
        Self { from: any, to: any, protocol: None, ports: [None, None], has_others: false }
    }

    pub fn is_v4(&self) -> bool {
        self.to.addr().is_ipv4()
    }

    fn select(&self, flow: &Flow) -> Option<bool> {
        let is_from =
            self.from.prefix_len() == 0 || flow.source.is_some_and(|it| self.from.contains(&it.ip()));
        if !is_from || !self.to.contains(&flow.destination.ip()) {
            return Some(false);
        }
        if self.protocol.is_some() || self.ports != [None, None] {
            let (protocol, ports) = flow.transport?;
            let has_port = |end: usize| self.ports[end].as_ref().is_none_or(|it| it.contains(&ports[end]));
            if self.protocol.is_some_and(|it| it != protocol) || !has_port(0) || !has_port(1) {
                return Some(false);
            }
        }
        (!self.has_others).then_some(true)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RuleAction {
    /// Takes the table's route, unless it has none with a prefix at least this long.
    Lookup {
        table: u32,
        min_len: u8,
    },
    Reject(Rejection),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoutingRule {
    pub selectors: Selectors,
    pub is_inverted: bool,
    pub action: RuleAction,
}

impl RoutingRule {
    /// Whether the flow is selected, or `None` if that depends on something that the router does not know.
    pub(crate) fn matches(&self, flow: &Flow) -> Option<bool> {
        if self.selectors.is_v4() != flow.destination.is_v4() {
            return Some(false);
        }
        Some(self.selectors.select(flow)? != self.is_inverted)
    }
}

/// The rules in the kernel's order, for each kind of packet. `None` stands for a lookup in the main table alone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoutingRules {
    pub from_peers: Option<Vec<RoutingRule>>,
    pub underlay: Option<Vec<RoutingRule>>,
}
