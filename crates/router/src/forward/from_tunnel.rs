//! Filters and routes the IP packets that have come out of a tunnel: source check, policy, route, then NAT.

use lanegate_packet::flow_tuple::Kind;
use lanegate_packet::ip::{IpView, ecn};
use lanegate_packet::tunnel::{Inner, TunnelId};
use lanegate_packet::{Address, Checksum, DropReason};

use super::{Decision, Metadata, Verdict, is_fragment, mss};
use crate::batch::{Batch, ResumeAt};
use crate::config::Role;
use crate::fib::Target;
use crate::flows::Direction;
use crate::icmp::IcmpError;
use crate::nat::inbound_key;
use crate::{Origin, Router};

/// Copies the outer header's ECN mark into the packet (RFC 6040, section 4.2). Returns false if the packet must be
/// dropped instead, because it met congestion and its sender does not use ECN.
#[inline]
fn propagate_ecn(packet: &mut IpView, outer: u8) -> bool {
    match (outer, packet.class() & ecn::MASK) {
        (ecn::CE, ecn::NOT_ECT) => return false,
        (ecn::CE, ecn::ECT0 | ecn::ECT1) | (ecn::ECT1, ecn::ECT0) => packet.set_ecn(outer),
        _ => {}
    }
    true
}

impl Router {
    pub fn route_from_tunnels(&mut self, packets: &mut Vec<Inner>, batch: &mut Batch) {
        self.prefetch_for_tunnels(packets);
        let has_fast_path = self.prepare_fast_path();
        for packet in packets.drain(..) {
            if let Some(packet) = self.try_fast_path(packet, has_fast_path, batch) {
                let meta = Metadata::new(Origin::Tunnel(packet.tunnel), batch);
                self.route_decrypted(packet, meta, batch);
            }
        }
    }

    /// Returns the packet if it needs the slow path.
    #[inline(always)]
    pub(super) fn try_fast_path(
        &mut self,
        packet: Inner,
        has_fast_path: bool,
        batch: &mut Batch,
    ) -> Option<Inner> {
        let Inner { frame, tunnel, ecn } = packet;
        // These two ECN values in the outer header never change the inner packet.
        let is_fast = has_fast_path && matches!(ecn, ecn::NOT_ECT | ecn::ECT0);
        let declined = if is_fast { self.fast_from_tunnel(frame, tunnel, batch) } else { Some(frame) };
        declined.map(|frame| Inner { frame, tunnel, ecn })
    }

    #[inline(never)]
    pub(super) fn route_decrypted(&mut self, packet: Inner, meta: Metadata, batch: &mut Batch) {
        let Inner { mut frame, tunnel, ecn } = packet;
        let (decision, len) = match IpView::parse(&mut frame) {
            Ok(mut packet) => (self.decide_decrypted(&mut packet, tunnel, ecn, meta), packet.total_len()),
            Err(reason) => (Ok(Verdict::Drop(reason)), usize::MAX),
        };
        frame.truncate(len);
        frame.set_checksum(Checksum::Unchecked);
        self.execute(decision, frame, meta, batch);
    }

    /// The route for a peer's packet. Without ports, the kernel gets all that is not relayed.
    #[inline(always)]
    fn target_from_tunnel(&self, packet: &mut IpView, tunnel: TunnelId) -> Target {
        let destination = packet.destination();
        // Link-local and multicast packets belong to the TUN link itself.
        let may_cross_routers = packet.source().is_routable() && destination.is_routable();
        if !may_cross_routers {
            // Linux forwards IPv4's link-local packets all the same.
            let may_reach_peer = self.isolates && destination.is_v4() && destination.is_unicast();
            return if may_reach_peer { self.target_in_isolation(destination, tunnel) } else { Target::Host };
        }
        if self.ports.is_empty() && !self.relays {
            return if self.isolates { self.target_in_isolation(destination, tunnel) } else { Target::Host };
        }
        match self.route_for_peer(packet, tunnel) {
            Target::Tunnel(other) if other != tunnel => Target::Tunnel(other),
            _ if self.ports.is_empty() => Target::Host,
            Target::Tunnel(_) => Target::Unreachable,
            target => target,
        }
    }

    /// Goes by the peers' prefixes and not by the kernel's routes, which may be unknown for a moment.
    #[inline(never)]
    fn target_in_isolation(&self, destination: Address, from: TunnelId) -> Target {
        let other = self.fib.tunnel_towards(destination).filter(|to| *to != from);
        other
            .filter(|_| !self.policies.own_addresses.contains(destination))
            .map_or(Target::Host, Target::Tunnel)
    }

    #[inline(always)]
    fn decide_decrypted(&mut self, packet: &mut IpView, from: TunnelId, ecn: u8, meta: Metadata) -> Decision {
        if !self.fib.may_use(from, packet.source()) {
            return Ok(Verdict::Drop(DropReason::SourceNotAllowed));
        }
        if !packet.header_checksum_is_valid() {
            return Ok(Verdict::Drop(DropReason::BadChecksum));
        }
        if !propagate_ecn(packet, ecn) {
            return Ok(Verdict::Drop(DropReason::Congestion));
        }
        let (target, destination) = (self.target_from_tunnel(packet, from), packet.destination());
        let goes_to_kernel = matches!(target, Target::Host | Target::BehindHost);
        if self.policies.own_addresses.is_forged(packet.source(), goes_to_kernel) {
            return Ok(Verdict::Drop(DropReason::SourceNotAllowed));
        }
        let needs_nat = self.nat.as_ref().is_some_and(|nat| match target {
            Target::Port { port, .. } => nat.translates_on(port),
            Target::Local => nat.owns(destination),
            _ => false,
        });
        if (needs_nat || self.policies.applies_to(from))
            && let Some(owner) = self.shard.other_owner(from)
        {
            return Ok(Verdict::HandOff(owner, ResumeAt::FromTunnel));
        }
        if (needs_nat || self.policies.has_rules(from)) && is_fragment(packet) {
            return Ok(Verdict::Reassemble);
        }
        match self.policies.check_from_peer(packet, from, &self.fib, meta.now) {
            Ok(()) => mss::clamp(packet, self.smallest_mtu),
            Err(DropReason::Denied) => return Err(IcmpError::Prohibited(DropReason::Denied)),
            Err(reason) => return Ok(Verdict::Drop(reason)),
        }
        if let Some(verdict) = self.limit_rate(packet, from, Direction::FromPeer, meta) {
            return Ok(verdict);
        }
        match target {
            Target::Port { port, via, .. } if needs_nat || self.port(port).config.role == Role::Inside => {
                meta.check_ttl_and_mtu(packet, self.port(port).config.mtu)?;
                if needs_nat {
                    self.source_nat(packet, from, port, meta)?;
                }
                packet.lower_ttl();
                Ok(Verdict::Port { port, next_hop: via.unwrap_or(destination) })
            }
            Target::Port { .. } => Err(IcmpError::Prohibited(DropReason::NotForwarded)),
            Target::Tunnel(other) if self.relays => self.forward_into(packet, other, meta),
            Target::Tunnel(_) => Err(IcmpError::Prohibited(DropReason::RelayOff)),
            Target::Host | Target::BehindHost => Ok(Verdict::Host),
            Target::Local if needs_nat => self.hairpin(packet, from, meta),
            Target::Local => Ok(Verdict::Local),
            Target::Broadcast => Ok(Verdict::Drop(DropReason::Martian)),
            Target::Unreachable | Target::TunLink => Err(IcmpError::NoRoute),
            Target::Rejected(rejection) => rejection.decision(),
        }
    }

    #[inline(always)]
    fn source_nat(
        &mut self,
        packet: &mut IpView,
        tunnel: TunnelId,
        uplink: u16,
        meta: Metadata,
    ) -> Result<(), IcmpError> {
        let nat = self.nat.as_mut().ok_or(IcmpError::NoRoute)?;
        nat.translate_outbound(packet, tunnel, uplink, &self.fib, self.listen_ports, meta.now)
            .map_err(IcmpError::Prohibited)?;
        // Two inside hosts may use the same IP identifier, which would mix up their fragments (RFC 7857, section 10).
        if packet.may_fragment() || meta.longest_fragment != usize::MAX {
            packet.set_id(self.ip_ids.next_v4());
        }
        Ok(())
    }

    /// Decides on a peer's packet to one of the NAT's own addresses. The receiver sees the sender's outside address.
    #[cold]
    fn hairpin(&mut self, packet: &mut IpView, tunnel: TunnelId, meta: Metadata) -> Decision {
        let tuple =
            packet.flow_tuple().filter(|tuple| matches!(tuple.kind, Kind::TcpOrUdp | Kind::IcmpError));
        let Some((tuple, nat)) = tuple.zip(self.nat.as_ref()) else { return Ok(Verdict::Local) };
        let uplink = nat.uplink_of(packet.destination()).ok_or(IcmpError::NoRoute)?;
        // On a mirrored port, the TCP and UDP ports that the NAT has not reserved are the host's.
        if self.port(uplink).is_mirrored()
            && !inbound_key(packet, &tuple).is_some_and(|key| nat.reserves(&key))
        {
            return Ok(Verdict::Local);
        }
        meta.check_ttl_and_mtu(packet, self.tunnel_mtu)?;
        self.source_nat(packet, tunnel, uplink, meta)?;
        self.decide_inbound_nat(packet, meta).unwrap_or(Ok(Verdict::Drop(DropReason::NoNatMapping)))
    }
}
