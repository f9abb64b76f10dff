//! Where an inner packet goes. Only traffic to or from a tunnel or the host is forwarded.

use lanegate_packet::flow_tuple::Kind;
use lanegate_packet::ip::{IpView, ecn};
use lanegate_packet::tunnel::{Context, Inner, TunnelId};
use lanegate_packet::{Checksum, DropReason, Frame, Time};

use crate::config::Role;
use crate::exit::Verdict;
use crate::flows::Direction;
use crate::icmp::IcmpError;
use crate::nat::inbound_key;
use crate::routes::Hop;
use crate::team::Step;
use crate::{Origin, Router, mss};

/// What is known of a packet besides its bytes.
#[derive(Clone, Copy)]
pub struct Trip {
    pub now: Time,
    /// The longest of the fragments that it came in, if it was put together here.
    pub longest_fragment: usize,
}

impl Trip {
    #[inline(always)]
    pub fn whole(now: Time) -> Self {
        Self { now, longest_fragment: usize::MAX }
    }

    #[inline(always)]
    fn fits(self, packet: &IpView, mtu: usize) -> Result<(), IcmpError> {
        let is_too_big = packet.total_len().min(self.longest_fragment) > mtu && !packet.may_fragment();
        if is_too_big { Err(IcmpError::TooBig { mtu }) } else { Ok(()) }
    }

    /// Whether a router may pass the packet on. It is still unchanged, so an error can quote it.
    #[inline(always)]
    fn may_cross(self, packet: &IpView, mtu: usize) -> Result<(), IcmpError> {
        if packet.ttl() <= 1 { Err(IcmpError::TtlExpired) } else { self.fits(packet, mtu) }
    }
}

/// A judgement, or the error with which to refuse the packet.
pub type Judged = Result<Verdict, IcmpError>;

#[inline(always)]
pub fn is_fragment(packet: &IpView) -> bool {
    packet.upper().is_some_and(|upper| upper.fragment.is_some())
}

/// RFC 6040, section 4.2. False if the packet must be dropped, as its sender would not understand a mark.
#[inline]
fn pass_on_congestion(packet: &mut IpView, outer: u8) -> bool {
    match (outer, packet.class() & ecn::MASK) {
        (ecn::CE, ecn::NOT_ECT) => return false,
        (ecn::CE, ecn::ECT0 | ecn::ECT1) | (ecn::ECT1, ecn::ECT0) => packet.set_ecn(outer),
        _ => {}
    }
    true
}

impl Router {
    pub fn take_from_host(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        let trip = Trip::whole(context.now);
        for mut frame in frames.drain(..) {
            let judged = match IpView::parse(&mut frame) {
                Ok(mut packet) => self.judge_from_host(&mut packet, trip),
                Err(reason) => Ok(Verdict::Drop(reason)),
            };
            self.carry_out_for_host(judged, frame, trip, context);
        }
    }

    #[inline(always)]
    pub(crate) fn carry_out_for_host(
        &mut self,
        judged: Judged,
        mut frame: Frame,
        trip: Trip,
        context: &mut Context,
    ) {
        if let Ok(Verdict::Tunnel { tunnel, ecn }) = judged
            && let Some(path) = IpView::parse(&mut frame).ok().and_then(|it| self.as_own_datagram(&it))
        {
            return match self.seat.other(0) {
                Some(first) => self.hand_over(first, Step::Nest(tunnel), Origin::Host, frame, trip),
                None => self.nested.push((Inner { frame, tunnel, ecn }, path)),
            };
        }
        self.carry_out(judged, Origin::Host, frame, trip, context);
    }

    pub fn take_from_tunnels(&mut self, packets: &mut Vec<Inner>, context: &mut Context) {
        if let Some(nat) = &self.nat {
            nat.warm(packets.iter_mut().map(|packet| &mut *packet.frame), Direction::FromPeer);
        }
        let trip = Trip::whole(context.now);
        let may_hurry = (self.relays || !self.ports.is_empty()) && self.express.is_ready();
        for Inner { frame, tunnel, ecn } in packets.drain(..) {
            // These two marks of the carrier leave every packet as it is.
            let is_unmarked = matches!(ecn, ecn::NOT_ECT | ecn::ECT0);
            let left = if may_hurry && is_unmarked {
                self.hurry_from_tunnel(frame, tunnel, trip.now)
            } else {
                Some(frame)
            };
            if let Some(frame) = left {
                self.take_from_tunnel(Inner { frame, tunnel, ecn }, trip, context);
            }
        }
    }

    #[inline(never)]
    pub(crate) fn take_from_tunnel(
        &mut self,
        Inner { mut frame, tunnel, ecn }: Inner,
        trip: Trip,
        context: &mut Context,
    ) {
        let (judged, len) = match IpView::parse(&mut frame) {
            Ok(mut packet) => (self.judge_from_tunnel(&mut packet, tunnel, ecn, trip), packet.total_len()),
            Err(reason) => (Ok(Verdict::Drop(reason)), usize::MAX),
        };
        frame.truncate(len);
        frame.set_checksum(Checksum::Unchecked);
        self.carry_out(judged, Origin::Tunnel(tunnel), frame, trip, context);
    }

    #[inline(always)]
    fn judge_from_host(&mut self, packet: &mut IpView, trip: Trip) -> Judged {
        let destination = packet.destination();
        let hop = if self.ports.is_empty() || !destination.is_routable() {
            self.routes.tunnel(destination).map_or(Hop::Unreachable, Hop::Tunnel)
        } else {
            self.routes.inner(destination)
        };
        match hop {
            Hop::Tunnel(tunnel) => Ok(self.enter(packet, tunnel, trip)),
            Hop::Local => Ok(Verdict::Local),
            // The kernel sent this to the tunnel's link, so it must not follow a default route in the clear.
            Hop::Port { port, via, is_default: false } if self.role(port) == Role::Inside => {
                trip.fits(packet, self.mtu(port))?;
                Ok(Verdict::Port { port, next_hop: via.unwrap_or(destination) })
            }
            _ => Err(IcmpError::NoTunnel),
        }
    }

    /// Where a peer's packet is going. Without ports, all but relaying is the kernel's.
    #[inline(always)]
    fn hop_from_tunnel(&self, packet: &IpView, tunnel: TunnelId) -> Hop {
        let destination = packet.destination();
        // What cannot cross a router belongs to the tunnel's own link.
        if (self.ports.is_empty() && !self.relays)
            || !packet.source().is_routable()
            || !destination.is_routable()
        {
            return Hop::Host;
        }
        match self.routes.inner(destination) {
            Hop::Tunnel(other) if other != tunnel => Hop::Tunnel(other),
            _ if self.ports.is_empty() => Hop::Host,
            Hop::Tunnel(_) => Hop::Unreachable,
            hop => hop,
        }
    }

    #[inline(always)]
    fn judge_from_tunnel(
        &mut self,
        packet: &mut IpView,
        tunnel: TunnelId,
        outer_ecn: u8,
        trip: Trip,
    ) -> Judged {
        if self.routes.tunnel(packet.source()) != Some(tunnel) {
            return Ok(Verdict::Drop(DropReason::SourceNotAllowed));
        }
        if !packet.header_checksum_is_valid() {
            return Ok(Verdict::Drop(DropReason::BadChecksum));
        }
        if !pass_on_congestion(packet, outer_ecn) {
            return Ok(Verdict::Drop(DropReason::Congestion));
        }
        let (hop, destination) = (self.hop_from_tunnel(packet, tunnel), packet.destination());
        let is_translated = self.nat.as_ref().is_some_and(|nat| match hop {
            Hop::Port { port, .. } => port == nat.config.port,
            Hop::Local => nat.owns(destination),
            _ => false,
        });
        let is_policed = self.policies.is_active();
        if (is_translated || (is_policed && self.policies.applies_to(tunnel)))
            && let Some(home) = self.seat.away(tunnel)
        {
            return Ok(Verdict::HandOver(home, Step::FromPeer));
        }
        if (is_translated || (is_policed && self.policies.has_rules(tunnel))) && is_fragment(packet) {
            return Ok(Verdict::Reassemble);
        }
        match if is_policed { self.policies.check_from_peer(packet, tunnel, trip.now) } else { Ok(()) } {
            Ok(()) => mss::clamp(packet, self.narrowest_mtu),
            Err(DropReason::Denied) => return Err(IcmpError::Prohibited(DropReason::Denied)),
            Err(reason) => return Ok(Verdict::Drop(reason)),
        }
        match hop {
            Hop::Port { port, via, .. } if is_translated || self.role(port) == Role::Inside => {
                trip.may_cross(packet, self.mtu(port))?;
                if is_translated {
                    self.translate_source(packet, tunnel, trip)?;
                }
                packet.lower_ttl();
                Ok(Verdict::Port { port, next_hop: via.unwrap_or(destination) })
            }
            Hop::Port { .. } => Err(IcmpError::Prohibited(DropReason::NotForwarded)),
            Hop::Tunnel(other) if self.relays => self.forward_into(packet, other, trip),
            Hop::Tunnel(_) => Err(IcmpError::Prohibited(DropReason::RelayOff)),
            Hop::Host | Hop::BehindHost => Ok(Verdict::Host),
            Hop::Local if is_translated => self.hairpin(packet, tunnel, trip),
            Hop::Local => Ok(Verdict::Local),
            Hop::Broadcast => Ok(Verdict::Drop(DropReason::Martian)),
            Hop::Unreachable | Hop::TunnelLink => Err(IcmpError::NoRoute),
        }
    }

    #[inline(always)]
    fn translate_source(
        &mut self,
        packet: &mut IpView,
        tunnel: TunnelId,
        trip: Trip,
    ) -> Result<(), IcmpError> {
        let nat = self.nat.as_mut().ok_or(IcmpError::NoRoute)?;
        nat.translate_outbound(packet, tunnel, &self.routes, self.own_ports, trip.now)
            .map_err(IcmpError::Prohibited)?;
        // Two inside hosts may use one identifier (RFC 7857, section 10).
        if packet.may_fragment() || trip.longest_fragment != usize::MAX {
            packet.set_id(self.fresh_id());
        }
        Ok(())
    }

    /// To the NAT's own address from behind it. The receiver sees the sender's outside address.
    #[cold]
    fn hairpin(&mut self, packet: &mut IpView, tunnel: TunnelId, trip: Trip) -> Judged {
        let tuple = packet.flow_tuple().filter(|tuple| matches!(tuple.kind, Kind::Ports | Kind::IcmpError));
        let Some((tuple, nat)) = tuple.zip(self.nat.as_ref()) else { return Ok(Verdict::Local) };
        // The address's other ports are the host's.
        if self.ports[usize::from(nat.config.port)].is_shared()
            && !inbound_key(packet, &tuple).is_some_and(|key| nat.claims(&key))
        {
            return Ok(Verdict::Local);
        }
        trip.may_cross(packet, self.tunnel_mtu)?;
        self.translate_source(packet, tunnel, trip)?;
        self.judge_translated(packet, trip).unwrap_or(Ok(Verdict::Drop(DropReason::NoNatMapping)))
    }

    /// `None` unless the packet, which is for one of the NAT's addresses, belongs to a flow or a forwarded port.
    #[inline(always)]
    pub(crate) fn judge_translated(&mut self, packet: &mut IpView, trip: Trip) -> Option<Judged> {
        let nat = self.nat.as_mut()?;
        let tuple = packet.flow_tuple()?;
        let key = inbound_key(packet, &tuple)?;
        if self.seat.size > 1
            && let Some(holder) = nat.holder(&key).and_then(|holder| self.seat.other(holder))
        {
            return Some(Ok(Verdict::HandOver(holder, Step::Translate)));
        }
        let inbound = nat.recognise(tuple, &key)?;
        let tunnel = self
            .routes
            .tunnel(inbound.destination().address)
            .filter(|tunnel| nat.is_for(&inbound, *tunnel))?;
        if let Err(error) = trip.may_cross(packet, self.tunnel_mtu) {
            return Some(Err(error));
        }
        nat.translate_inbound(packet, inbound, trip.now);
        packet.lower_ttl();
        Some(Ok(self.enter(packet, tunnel, trip)))
    }

    /// For a unicast packet that is not for the port's own address.
    #[inline(always)]
    pub(crate) fn judge_from_port(&mut self, packet: &mut IpView, port: u16, trip: Trip) -> Judged {
        let (source, destination) = (packet.source(), packet.destination());
        if self.role(port) == Role::Outside {
            return Ok(Verdict::Drop(DropReason::Stranger));
        }
        if !source.is_routable() || !destination.is_routable() {
            return Ok(Verdict::Drop(DropReason::Martian));
        }
        if !self.routes.leads_out_of(source, port) {
            return Ok(Verdict::Drop(DropReason::WrongSource));
        }
        match self.routes.inner(destination) {
            Hop::Tunnel(tunnel) => self.forward_into(packet, tunnel, trip),
            Hop::Host => Ok(Verdict::Host),
            Hop::Local => Ok(Verdict::Local),
            Hop::Port { .. } | Hop::BehindHost => Err(IcmpError::Prohibited(DropReason::NotForwarded)),
            Hop::Broadcast => Ok(Verdict::Drop(DropReason::Martian)),
            Hop::Unreachable | Hop::TunnelLink => Err(IcmpError::NoRoute),
        }
    }

    #[inline(always)]
    fn forward_into(&mut self, packet: &mut IpView, tunnel: TunnelId, trip: Trip) -> Judged {
        trip.may_cross(packet, self.tunnel_mtu)?;
        packet.lower_ttl();
        Ok(self.enter(packet, tunnel, trip))
    }

    #[inline(always)]
    pub(crate) fn enter(&mut self, packet: &mut IpView, tunnel: TunnelId, trip: Trip) -> Verdict {
        if self.policies.is_active() && self.policies.applies_to(tunnel) {
            if let Some(home) = self.seat.away(tunnel) {
                return Verdict::HandOver(home, Step::Enter(tunnel));
            }
            if let Err(reason) = self.policies.check_to_peer(packet, tunnel, trip.now) {
                return Verdict::Drop(reason);
            }
        }
        mss::clamp(packet, self.narrowest_mtu);
        Verdict::Tunnel { tunnel, ecn: packet.class() & ecn::MASK }
    }

    #[inline(always)]
    pub(crate) fn role(&self, port: u16) -> Role {
        self.ports[usize::from(port)].config.role
    }

    #[inline(always)]
    pub(crate) fn mtu(&self, port: u16) -> usize {
        self.ports[usize::from(port)].config.mtu
    }
}
