//! The settings that `--features` adds to the plain gateway, and those of the case `remote-access`.

use std::num::NonZeroU64;

use clap::ValueEnum;
use lanegate_router::{Policy, Protocol, Rule};
use serde::{Deserialize, Serialize};

use super::network::FIRST_LOADED;
use super::setup::{Case, Setup};

/// More than one core carries, so every packet is charged and none waits.
const RATE_LIMIT: NonZeroU64 = NonZeroU64::new(100_000_000_000).expect("it is not zero");
/// The VLAN of each side's port.
const VLANS: [u16; 2] = [10, 20];

/// A remote worker's rules: the internet and two TCP services of the office, but no other private network. Each is a
/// prefix, and a TCP port if it has one. The load matches only the last two of the permissions.
const PERMIT: [(&str, Option<u16>); 4] =
    [("10.1.0.0/24", Some(22)), ("10.1.0.0/24", Some(443)), ("0.0.0.0/0", None), ("::/0", None)];
const DENY: [(&str, Option<u16>); 3] =
    [("172.16.0.0/12", None), ("192.168.0.0/16", None), ("fc00::/7", None)];

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Feature {
    /// Untagged IPv4, and no policy
    #[default]
    Plain,
    /// An idle peer has `Permit` and `Deny` rules
    OtherRules,
    /// Each loaded peer has those rules
    Rules,
    /// Each loaded peer has a `RateLimit` that it does not reach
    RateLimit,
    /// IPv6 inside the tunnel and outside. Frames are at least 74 bytes
    Ipv6,
    /// IPv6 inside the tunnel only
    Ipv6Inside,
    /// IPv6 outside the tunnel only
    Ipv6Outside,
    /// Both ports have a VLAN tag
    Vlan,
    /// The inside network is behind a route with two next hops. Not with `memif`
    Ecmp,
    /// The first loaded peer has its network in `RoutedIPs`. Not with `memif`
    RoutedIps,
}

impl Setup {
    pub fn is_ipv6_inside(&self, flow: usize) -> bool {
        matches!(self.feature, Feature::Ipv6 | Feature::Ipv6Inside)
            || (self.role == Case::RemoteAccess && flow % 2 == 1)
    }

    pub fn is_ipv6_outside(&self, peer: usize) -> bool {
        matches!(self.feature, Feature::Ipv6 | Feature::Ipv6Outside)
            || (self.role == Case::RemoteAccess && peer / 2 % 2 == 1)
    }

    /// For each IP version that the gateway has addresses of, whether it is IPv6.
    pub fn versions(&self) -> &'static [bool] {
        if self.is_ipv6_inside(1) || self.is_ipv6_outside(2) { &[false, true] } else { &[false] }
    }

    pub fn vlan(&self, side: usize) -> Option<u16> {
        (self.feature == Feature::Vlan).then_some(VLANS[side])
    }

    pub fn policy(&self, peer: usize) -> Policy {
        let is_loaded = peer >= FIRST_LOADED;
        let has_rules = match self.feature {
            Feature::OtherRules if peer == 0 => true,
            feature => is_loaded && (feature == Feature::Rules || self.role == Case::RemoteAccess),
        };
        let rule = |&(prefix, port): &(&str, Option<u16>)| Rule {
            prefix: prefix.parse().expect("the prefixes above are valid"),
            protocol: port.map(|_| Protocol::Tcp),
            ports: port.map(|port| port..=port).into_iter().collect(),
        };
        let rules = |list: &[_]| list.iter().filter(|_| has_rules).map(rule).collect();
        let bits_per_second = (is_loaded && self.feature == Feature::RateLimit).then_some(RATE_LIMIT);
        Policy { permit: rules(&PERMIT), deny: rules(&DENY), bits_per_second }
    }

    /// The peer's policy as lines of its `[Peer]` section.
    pub fn policy_lines(&self, peer: usize) -> String {
        let Policy { permit, deny, bits_per_second } = self.policy(peer);
        let mut lines: String =
            bits_per_second.iter().map(|rate| format!("RateLimit = {rate}bit\n")).collect();
        for (key, rules) in [("Permit", permit), ("Deny", deny)] {
            for Rule { prefix, ports, .. } in rules {
                let service: String = ports.iter().map(|ports| format!(" tcp {}", ports.start())).collect();
                lines += &format!("{key} = {prefix}{service}\n");
            }
        }
        lines
    }
}
