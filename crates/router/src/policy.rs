//! What each peer may open, and how fast it may send and receive.

use std::time::Duration;

use lanegate_packet::flow_tuple::{FlowTuple, Kind, TransportAddress};
use lanegate_packet::ip::{self, IpHeader, IpView};
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{DropReason, Time};

use crate::config::{Policy, Protocol, Rule};
use crate::flows::{Direction, FlowKey, Flows, is_opening, tcp_header};
use crate::nat::quoted;

/// Connections opened towards peers that could not have opened them.
const MAX_FLOWS: usize = 1 << 18;
/// A limited peer may run ahead by this long, and always by two of the host's largest bursts.
const BURST_TIME: Duration = Duration::from_millis(100);
const MIN_BURST_BYTES: u64 = 128 << 10;

#[derive(Default)]
struct PeerState {
    policy: Policy,
    /// When the peer will have earned all that it has used, for each direction.
    paid_until: [Time; 2],
}

#[derive(Default)]
pub struct Policies {
    default: Policy,
    peers: Vec<PeerState>,
    peers_with_policy: usize,
    replies: Option<Flows>,
}

struct Rules<'a> {
    permit: &'a [Rule],
    deny: &'a [Rule],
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

impl Rules<'_> {
    fn are_empty(&self) -> bool {
        self.permit.is_empty() && self.deny.is_empty()
    }

    /// The longest matching prefix decides, and a denial wins a tie.
    fn allow(&self, key: &FlowKey) -> bool {
        let longest = |rules: &[Rule]| {
            rules.iter().find(|rule| rule.matches(key.protocol, key.remote)).map(|it| it.prefix.prefix_len())
        };
        match (longest(self.permit), longest(self.deny)) {
            (None, None) => self.permit.is_empty(),
            (permit, deny) => permit > deny,
        }
    }
}

fn longest_first(mut policy: Policy) -> Policy {
    for rules in [&mut policy.permit, &mut policy.deny] {
        rules.sort_by_key(|rule| std::cmp::Reverse(rule.prefix.prefix_len()));
    }
    policy
}

impl Policies {
    /// `None` sets what applies to each peer that lacks a key of its own.
    pub fn set(&mut self, tunnel: Option<TunnelId>, policy: Policy) {
        let Some(tunnel) = tunnel else { return self.default = longest_first(policy) };
        self.peers_with_policy += usize::from(!policy.is_empty());
        let earlier = std::mem::replace(&mut self.state(tunnel).policy, longest_first(policy));
        self.peers_with_policy -= usize::from(!earlier.is_empty());
    }

    pub fn close(&mut self, tunnel: TunnelId) {
        if tunnel.index() < self.peers.len() {
            self.set(Some(tunnel), Policy::default());
            self.state(tunnel).paid_until = Default::default();
        }
        self.replies.iter_mut().for_each(|replies| replies.disown(tunnel));
    }

    fn state(&mut self, tunnel: TunnelId) -> &mut PeerState {
        if self.peers.len() <= tunnel.index() {
            self.peers.resize_with(tunnel.index() + 1, PeerState::default);
        }
        &mut self.peers[tunnel.index()]
    }

    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.peers_with_policy > 0 || !self.default.is_empty()
    }

    fn rules(&self, tunnel: TunnelId) -> Rules<'_> {
        let own = self.peers.get(tunnel.index()).map_or(&self.default, |peer| &peer.policy);
        let permit = if own.permit.is_empty() { &self.default.permit } else { &own.permit };
        Rules { permit, deny: if own.deny.is_empty() { &self.default.deny } else { &own.deny } }
    }

    /// Whether the peer's packets need its state.
    #[inline]
    pub fn applies_to(&self, tunnel: TunnelId) -> bool {
        !self.default.is_empty() || self.peers.get(tunnel.index()).is_some_and(|it| !it.policy.is_empty())
    }

    /// Rules need ports, so the peer's fragments must be put together first.
    pub fn has_rules(&self, tunnel: TunnelId) -> bool {
        !self.rules(tunnel).are_empty()
    }

    fn pay(
        &mut self,
        tunnel: TunnelId,
        direction: Direction,
        bytes: usize,
        now: Time,
    ) -> Result<(), DropReason> {
        let own = self.peers.get(tunnel.index()).and_then(|peer| peer.policy.bits_per_second);
        let Some(rate) = own.or(self.default.bits_per_second) else { return Ok(()) };
        let cost = |bytes: u64| Duration::from_nanos(bytes * 8_000_000_000 / rate.get());
        let paid_until = &mut self.state(tunnel).paid_until[direction as usize];
        if *paid_until > now + BURST_TIME.max(cost(MIN_BURST_BYTES)) {
            return Err(DropReason::RateLimited);
        }
        *paid_until = now.max(*paid_until) + cost(bytes as u64);
        Ok(())
    }

    fn opened_from_afar(&self, key: &FlowKey, tunnel: TunnelId) -> Option<u32> {
        let replies = self.replies.as_ref()?;
        replies.find(key).filter(|id| replies[*id].owner == replies.owner(tunnel))
    }

    /// For a whole packet, if the peer has rules.
    pub fn check_from_peer(
        &mut self,
        packet: &mut IpView,
        tunnel: TunnelId,
        now: Time,
    ) -> Result<(), DropReason> {
        if self.has_rules(tunnel)
            && !packet.flow_tuple().is_some_and(|tuple| self.lets_out(packet, &tuple, tunnel, now))
        {
            return Err(DropReason::Denied);
        }
        self.pay(tunnel, Direction::FromPeer, packet.total_len(), now)
    }

    fn lets_out(&mut self, packet: &mut IpView, tuple: &FlowTuple, tunnel: TunnelId, now: Time) -> bool {
        // Options and extension headers can name a further destination, which the rules would not see.
        if tuple.upper.offset != IpHeader::len_for(tuple.source.address) {
            return false;
        }
        let key = FlowKey::of(tuple, Direction::FromPeer);
        if self.rules(tunnel).allow(&key) {
            return true;
        }
        // An error belongs to the conversation that it is about.
        if tuple.kind == Kind::IcmpError {
            let about = quoted(packet, tuple).map(|(_, quoted)| FlowKey::of(&quoted, Direction::ToPeer));
            return about.is_some_and(|key| {
                self.rules(tunnel).allow(&key) || self.opened_from_afar(&key, tunnel).is_some()
            });
        }
        let flow = self.opened_from_afar(&key, tunnel).filter(|_| !is_opening(packet, tuple));
        let Some((flow, replies)) = flow.zip(self.replies.as_mut()) else { return false };
        replies.touch(flow, tcp_header(packet, tuple), Direction::FromPeer, now);
        true
    }

    pub fn check_to_peer(&mut self, packet: &IpView, tunnel: TunnelId, now: Time) -> Result<(), DropReason> {
        self.pay(tunnel, Direction::ToPeer, packet.total_len(), now)?;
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
        let known = self.opened_from_afar(&key, tunnel);
        let replies = self.replies.get_or_insert_with(|| Flows::new(MAX_FLOWS));
        let flow = match known {
            Some(flow) => flow,
            None if !can_open => return Ok(()),
            None => {
                // A flood of new connections pushes out its own oldest, not the established ones.
                let is_full = !replies.has_room_for(tunnel);
                let obstacle = replies
                    .find(&key)
                    .or_else(|| replies.oldest_of(tunnel, key.protocol).filter(|_| is_full));
                if obstacle.map(|id| replies.remove(id)).is_none() && is_full {
                    return Err(DropReason::PolicyTableFull);
                }
                replies.insert(&key, tunnel, now)
            }
        };
        replies.touch(flow, tcp_header(packet, &tuple), Direction::ToPeer, now);
        Ok(())
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.replies.as_ref()?.next_deadline()
    }

    pub fn expire(&mut self, now: Time) {
        let Some(replies) = &mut self.replies else { return };
        for id in replies.expired(now) {
            replies.remove(id);
        }
    }
}
