//! Each peer's policy, and the `Permit` and `Deny` rules in it: which connections the peer may open.

use std::num::NonZeroU64;

use ipnet::IpNet;
use lanegate_packet::flow_tuple::{FlowTuple, Kind, TransportAddress};
use lanegate_packet::ip::{self, IpHeader, IpView};
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Address, DropReason, Time};

use crate::config::{Policy, Protocol, Rule};
use crate::fib::Fib;
use crate::flows::{Direction, FlowKey, Flows, is_opening, tcp_header};
use crate::nat::quoted;
use crate::own_addresses::OwnAddresses;

/// The most tracked connections that remote hosts have opened to peers. A peer may answer those despite its rules.
const MAX_FLOWS: usize = 1 << 18;

/// `Ok` if the packet may pass, or else why it is dropped.
type Checked = Result<(), DropReason>;

#[derive(Default)]
pub struct Policies {
    default: Policy,
    peers: Vec<Policy>,
    peers_with_policy: usize,
    flows: Option<Flows>,
    pub own_addresses: OwnAddresses,
}

struct Rules<'a> {
    permit: &'a [Rule],
    deny: &'a [Rule],
    own_addresses: &'a OwnAddresses,
}

impl Rule {
    fn matches(&self, protocol: u8, target: TransportAddress) -> bool {
        let is_of_protocol = match self.protocol {
            None => true,
            Some(Protocol::Tcp) => protocol == ip::TCP,
            Some(Protocol::Udp) => protocol == ip::UDP,
            Some(Protocol::Icmp) => protocol == crate::icmp::protocol_for(target.address),
        };
        is_of_protocol
            && self.prefix.contains(&target.address.ip())
            && (self.ports.is_empty() || self.ports.iter().any(|ports| ports.contains(&target.port)))
    }
}

/// Whether the prefix is one address, or has only addresses that no router forwards. A rule with such a prefix cannot
/// match a broadcast, multicast or link-local address by accident.
fn is_specific(prefix: &IpNet) -> bool {
    let has_no_routable_end =
        [prefix.network(), prefix.broadcast()].iter().all(|it| !Address::from(*it).is_routable());
    prefix.prefix_len() == prefix.max_prefix_len() || (prefix.prefix_len() > 1 && has_no_routable_end)
}

impl Rules<'_> {
    fn are_empty(&self) -> bool {
        self.permit.is_empty() && self.deny.is_empty()
    }

    /// The longest matching prefix decides, and a denial wins a tie. If the target is permitted, returns the prefix of
    /// the rule that permits it, if there is one.
    fn decide(&self, protocol: u8, target: TransportAddress) -> Result<Option<IpNet>, ()> {
        let longest =
            |rules: &[Rule]| rules.iter().find(|rule| rule.matches(protocol, target)).map(|it| it.prefix);
        match (longest(self.permit), longest(self.deny)) {
            (None, None) if self.permit.is_empty() => Ok(None),
            (Some(permit), deny) if deny.is_none_or(|it| it.prefix_len() < permit.prefix_len()) => {
                Ok(Some(permit))
            }
            _ => Err(()),
        }
    }

    /// A broadcast or the like also reaches the gateway. So unless a rule names it, the gateway must be permitted too.
    fn allow_target(&self, protocol: u8, target: TransportAddress) -> bool {
        self.decide(protocol, target).is_ok_and(|permit| {
            let mut reached = self.own_addresses.reached_by(target.address);
            reached.all(|address| self.decide(protocol, TransportAddress { address, ..target }).is_ok())
                || permit.as_ref().is_some_and(is_specific)
        })
    }

    fn allow(&self, key: &FlowKey) -> bool {
        self.allow_target(key.protocol, key.remote)
    }
}

fn longest_first(mut policy: Policy) -> Policy {
    for rules in [&mut policy.permit, &mut policy.deny] {
        rules.sort_by_key(|rule| std::cmp::Reverse(rule.prefix.prefix_len()));
    }
    policy
}

impl Policies {
    /// With `None` for the tunnel, sets the default policy.
    pub fn set(&mut self, tunnel: Option<TunnelId>, policy: Policy) {
        let Some(tunnel) = tunnel else { return self.default = longest_first(policy) };
        self.peers_with_policy += usize::from(!policy.is_empty());
        if self.peers.len() <= tunnel.index() {
            self.peers.resize_with(tunnel.index() + 1, Policy::default);
        }
        let earlier = std::mem::replace(&mut self.peers[tunnel.index()], longest_first(policy));
        self.peers_with_policy -= usize::from(!earlier.is_empty());
    }

    pub fn forget_tunnel(&mut self, tunnel: TunnelId) {
        if tunnel.index() < self.peers.len() {
            self.set(Some(tunnel), Policy::default());
        }
        self.flows.iter_mut().for_each(|flows| flows.forget_tunnel(tunnel));
    }

    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.peers_with_policy > 0 || !self.default.is_empty()
    }

    fn rules(&self, tunnel: TunnelId) -> Rules<'_> {
        let own = self.peers.get(tunnel.index()).unwrap_or(&self.default);
        let permit = if own.permit.is_empty() { &self.default.permit } else { &own.permit };
        let deny = if own.deny.is_empty() { &self.default.deny } else { &own.deny };
        Rules { permit, deny, own_addresses: &self.own_addresses }
    }

    /// Whether the peer's rules let it open a connection to `target`.
    pub fn may_open(&self, tunnel: TunnelId, protocol: u8, target: TransportAddress) -> bool {
        self.rules(tunnel).allow_target(protocol, target)
    }

    /// Whether any rule or rate limit applies to the peer, so that its packets must go to the shard that owns it.
    #[inline]
    pub fn applies_to(&self, tunnel: TunnelId) -> bool {
        !self.default.is_empty() || self.peers.get(tunnel.index()).is_some_and(|it| !it.is_empty())
    }

    /// Whether the peer has `Permit` or `Deny` rules. Those match TCP and UDP ports, so they need reassembled packets.
    pub fn has_rules(&self, tunnel: TunnelId) -> bool {
        !self.rules(tunnel).are_empty()
    }

    /// The peer's `RateLimit` in bits a second, which the shaper applies.
    #[inline]
    pub fn rate_limit(&self, tunnel: TunnelId) -> Option<NonZeroU64> {
        let own = self.peers.get(tunnel.index()).and_then(|policy| policy.bits_per_second);
        own.or(self.default.bits_per_second)
    }

    fn remote_opened_flow(&self, key: &FlowKey, tunnel: TunnelId) -> Option<u32> {
        let flows = self.flows.as_ref()?;
        flows.find(key).filter(|id| flows[*id].owner == flows.owner(tunnel))
    }

    /// If the peer has rules, `packet` must not be a fragment.
    pub fn check_from_peer(
        &mut self,
        packet: &mut IpView,
        tunnel: TunnelId,
        fib: &Fib,
        now: Time,
    ) -> Checked {
        if self.has_rules(tunnel)
            && !packet.flow_tuple().is_some_and(|tuple| self.rules_allow(packet, &tuple, tunnel, fib, now))
        {
            return Err(DropReason::Denied);
        }
        Ok(())
    }

    fn rules_allow(
        &mut self,
        packet: &mut IpView,
        tuple: &FlowTuple,
        tunnel: TunnelId,
        fib: &Fib,
        now: Time,
    ) -> bool {
        // Options and extension headers can hide a further destination or the ports from the rules.
        if tuple.upper.offset != IpHeader::len_for(tuple.source.address)
            || ip::hides_transport(tuple.upper.protocol)
        {
            return false;
        }
        let key = FlowKey::of(tuple, Direction::FromPeer);
        // An ICMP error must be about a packet to this peer, or it could disturb another peer's connection. It is then
        // allowed also if that packet's flow is.
        if tuple.kind == Kind::IcmpError {
            let about = quoted(packet, tuple).map(|(_, quoted)| FlowKey::of(&quoted, Direction::ToPeer));
            return about.filter(|it| fib.tunnel(it.inside.address) == Some(tunnel)).is_some_and(|about| {
                let rules = self.rules(tunnel);
                rules.allow(&key) || rules.allow(&about) || self.remote_opened_flow(&about, tunnel).is_some()
            });
        }
        if self.rules(tunnel).allow(&key) {
            return true;
        }
        let flow = self.remote_opened_flow(&key, tunnel).filter(|_| !is_opening(packet, tuple));
        let Some((flow, flows)) = flow.zip(self.flows.as_mut()) else { return false };
        flows.touch(flow, tcp_header(packet, tuple), Direction::FromPeer, now);
        true
    }

    pub fn check_to_peer(&mut self, packet: &IpView, tunnel: TunnelId, now: Time) -> Checked {
        let Some(tuple) =
            packet.flow_tuple().filter(|tuple| self.has_rules(tunnel) && tuple.kind != Kind::IcmpError)
        else {
            return Ok(());
        };
        let key = FlowKey::of(&tuple, Direction::ToPeer);
        if self.rules(tunnel).allow(&key) {
            return Ok(());
        }
        let can_open = is_opening(packet, &tuple) || !matches!(key.protocol, ip::TCP | ip::ICMP | ip::ICMPV6);
        let known = self.remote_opened_flow(&key, tunnel);
        let flows = self.flows.get_or_insert_with(|| Flows::new(MAX_FLOWS));
        let flow = match known {
            Some(flow) => flow,
            None if !can_open => return Ok(()),
            None => {
                // In a full table, evict this peer's oldest flow of the same kind, never an established TCP connection.
                let is_full = !flows.has_room_for(tunnel);
                let obstacle =
                    flows.find(&key).or_else(|| flows.oldest_of(tunnel, key.protocol).filter(|_| is_full));
                if obstacle.map(|id| flows.remove(id)).is_none() && is_full {
                    return Err(DropReason::PolicyTableFull);
                }
                flows.insert(&key, tunnel, now)
            }
        };
        flows.touch(flow, tcp_header(packet, &tuple), Direction::ToPeer, now);
        Ok(())
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.flows.as_ref()?.next_deadline()
    }

    pub fn expire(&mut self, now: Time) {
        let Some(flows) = &mut self.flows else { return };
        for id in flows.expired(now) {
            flows.remove(id);
        }
    }
}
