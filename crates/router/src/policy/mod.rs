//! Each peer's policy, and the `Permit` and `Deny` rules in it: which connections the peer may open.

mod rules;
mod table;

use std::num::NonZeroU64;

use lanegate_handover::routing as record;
use lanegate_packet::flow_tuple::{FlowTuple, Kind, TransportAddress};
use lanegate_packet::ip::{self, IpHeader, IpView};
use lanegate_packet::transport::TcpHeader;
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{DropReason, Time};

use self::table::PolicyTable;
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
    pub table: PolicyTable,
    flows: Option<Flows>,
    pub own_addresses: OwnAddresses,
}

impl Policies {
    pub fn end_flows(&mut self, tunnel: TunnelId) {
        self.flows.iter_mut().for_each(|flows| flows.forget_tunnel(tunnel));
    }

    /// Whether the peer's rules let it open a connection to `target`.
    pub fn may_open(&self, tunnel: TunnelId, protocol: u8, target: TransportAddress) -> bool {
        let rules = self.table.get(tunnel).and_then(|policy| policy.rules.as_ref());
        rules.is_none_or(|rules| rules.allow(protocol, target, &self.own_addresses))
    }

    fn allows(&self, tunnel: TunnelId, key: &FlowKey) -> bool {
        self.may_open(tunnel, key.protocol, key.remote)
    }

    /// Whether any rule or rate limit applies to the peer, so that its packets must go to the shard that owns it.
    #[inline]
    pub fn applies_to(&self, tunnel: TunnelId) -> bool {
        self.table.get(tunnel).is_some()
    }

    /// Whether the peer has `Permit` or `Deny` rules. Those match TCP and UDP ports, so they need reassembled packets.
    #[inline]
    pub fn has_rules(&self, tunnel: TunnelId) -> bool {
        self.table.get(tunnel).is_some_and(|policy| policy.rules.is_some())
    }

    /// The peer's `RateLimit` in bits a second, which the shaper applies.
    #[inline]
    pub fn rate_limit(&self, tunnel: TunnelId) -> Option<NonZeroU64> {
        self.table.get(tunnel)?.bits_per_second
    }

    #[inline(always)]
    pub fn remote_opened_flow(&self, key: &FlowKey, tunnel: TunnelId) -> Option<u32> {
        let flows = self.flows.as_ref()?;
        flows.find(key).filter(|id| flows[*id].owner == flows.owner(tunnel))
    }

    #[inline]
    pub fn touch(&mut self, flow: u32, segment: Option<&TcpHeader>, direction: Direction, now: Time) {
        self.flows.iter_mut().for_each(|flows| flows.touch(flow, segment, direction, now));
    }

    /// If the peer has rules, `packet` must not be a fragment.
    #[inline]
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
            return about.filter(|it| fib.may_use(tunnel, it.inside.address)).is_some_and(|about| {
                self.allows(tunnel, &key)
                    || self.allows(tunnel, &about)
                    || self.remote_opened_flow(&about, tunnel).is_some()
            });
        }
        if self.allows(tunnel, &key) {
            return true;
        }
        let flow = self.remote_opened_flow(&key, tunnel).filter(|_| !is_opening(packet, tuple));
        flow.inspect(|flow| self.touch(*flow, tcp_header(packet, tuple), Direction::FromPeer, now)).is_some()
    }

    pub fn check_to_peer(&mut self, packet: &IpView, tunnel: TunnelId, now: Time) -> Checked {
        let Some(tuple) =
            packet.flow_tuple().filter(|tuple| self.has_rules(tunnel) && tuple.kind != Kind::IcmpError)
        else {
            return Ok(());
        };
        let key = FlowKey::of(&tuple, Direction::ToPeer);
        if self.allows(tunnel, &key) {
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

    pub fn export(&self) -> Vec<record::Flow> {
        self.flows.iter().flat_map(Flows::export).map(|(_, record)| record).collect()
    }

    pub fn import(&mut self, key: &FlowKey, record: &record::Flow, now: Time) {
        let flows = self.flows.get_or_insert_with(|| Flows::new(MAX_FLOWS));
        if flows.has_room_for_import(key) {
            flows.import(key, record, now);
        }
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
