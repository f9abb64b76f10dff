//! Lets peers out through one port under the gateway's addresses (RFC 4787, 5382, 5508 and 7857).
//! It sees whole packets only: fragments are put together first.

mod book;
mod mappings;
mod table;

use arrayvec::ArrayVec;
use lanegate_packet::flow_tuple::{FlowTuple, Kind, Side, TransportAddress};
use lanegate_packet::ip::IpView;
use lanegate_packet::transport::{ICMP_HEADER_LEN, tcp};
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{BURST, DropReason, Time};

pub use self::book::{EchoIds, PortBooks};
use self::table::Translation;
pub use self::table::{OwnPorts, Table as Nat};
use crate::flows::{Direction, FlowKey, tcp_header};
use crate::routes::Routes;

/// From this many flows on, the table no longer stays in the cache.
const COLD_FLOWS: usize = 8192;

/// A packet from outside that belongs to a peer, before it is changed.
pub struct Inbound {
    tuple: FlowTuple,
    inside: Translation,
}

impl Inbound {
    pub fn destination(&self) -> TransportAddress {
        self.inside.end
    }
}

/// The packet inside an ICMP error, if both are intact and the error goes to that packet's sender.
pub fn quoted<'a>(packet: &'a mut IpView, tuple: &FlowTuple) -> Option<(IpView<'a>, FlowTuple)> {
    if !packet.transport_sum(&tuple.upper).is_valid() {
        return None;
    }
    let quote = IpView::parse_quote(packet.payload_mut(&tuple.upper).get_mut(ICMP_HEADER_LEN..)?).ok()?;
    let quoted = quote
        .flow_tuple()
        .filter(|it| it.kind != Kind::IcmpError && it.source.address == tuple.destination.address)?;
    quote.header_checksum_is_valid().then_some((quote, quoted))
}

/// The flow that a packet from outside is about. `inside` holds the outside end.
#[inline(always)]
pub fn inbound_key(packet: &mut IpView, tuple: &FlowTuple) -> Option<FlowKey> {
    match tuple.kind {
        Kind::Ports | Kind::IcmpReply => Some(FlowKey::of(tuple, Direction::ToPeer)),
        Kind::IcmpError => quoted(packet, tuple)
            .filter(|(_, it)| matches!(it.kind, Kind::Ports | Kind::IcmpQuery))
            .map(|(_, quoted)| FlowKey::of(&quoted, Direction::FromPeer)),
        Kind::IcmpQuery | Kind::Other => None,
    }
}

impl Nat {
    /// Brings the entries for a batch into the cache.
    #[inline]
    pub fn warm<'a>(&self, packets: impl Iterator<Item = &'a mut [u8]>, direction: Direction) {
        if !self.is_large() {
            return;
        }
        let mut buckets = ArrayVec::<u32, { 2 * BURST }>::new();
        for bytes in packets.take(buckets.capacity()) {
            let Some(tuple) = IpView::parse(bytes).ok().and_then(|packet| packet.flow_tuple()) else {
                continue;
            };
            let key = FlowKey::of(&tuple, direction);
            buckets.push(if direction == Direction::FromPeer {
                self.flows.bucket(&key)
            } else {
                self.inbound_bucket(&key)
            } as u32);
        }
        if direction == Direction::FromPeer {
            self.flows.warm(&mut buckets)
        } else {
            self.warm_inbound(&mut buckets)
        }
    }

    #[inline]
    pub fn is_large(&self) -> bool {
        self.flows.len() >= COLD_FLOWS
    }

    #[inline(always)]
    pub fn translate_outbound(
        &mut self,
        packet: &mut IpView,
        tunnel: TunnelId,
        routes: &Routes,
        own: OwnPorts,
        now: Time,
    ) -> Result<(), DropReason> {
        let tuple = packet.flow_tuple().ok_or(DropReason::Malformed)?;
        match tuple.kind {
            Kind::Ports | Kind::IcmpQuery => {}
            Kind::IcmpError => {
                return self.translate_outbound_error(packet, tunnel, routes).ok_or(DropReason::NoNatMapping);
            }
            Kind::IcmpReply | Kind::Other => return Err(DropReason::NotTranslatable),
        }
        let (key, segment) = (FlowKey::of(&tuple, Direction::FromPeer), tcp_header(packet, &tuple));
        let outside = match self.find_flow(&key, tunnel) {
            Some(outside) => outside,
            None => self.first_translation(packet, tunnel, own, now)?,
        };
        if let Some(flow) = outside.flow {
            self.flows.touch(flow, segment, Direction::FromPeer, now);
        }
        packet.rewrite(&tuple, Side::Source, outside.end);
        Ok(())
    }

    /// This reads the packet's ends again, so that the usual path can keep its own in registers.
    #[inline(never)]
    fn first_translation(
        &mut self,
        packet: &IpView,
        tunnel: TunnelId,
        own: OwnPorts,
        now: Time,
    ) -> Result<Translation, DropReason> {
        let tuple = packet.flow_tuple().ok_or(DropReason::Malformed)?;
        let key = FlowKey::of(&tuple, Direction::FromPeer);
        match self.find_outside(&key, tunnel) {
            Some(forwarded) => Ok(forwarded),
            None if tcp_header(packet, &tuple).is_some_and(|segment| segment.flags & tcp::RST != 0) => {
                Err(DropReason::NoNatMapping)
            }
            None => self.open(&key, tunnel, own, now),
        }
    }

    /// An error neither refreshes nor ends a flow (RFC 5508 REQ-6).
    #[cold]
    fn translate_outbound_error(&self, packet: &mut IpView, tunnel: TunnelId, routes: &Routes) -> Option<()> {
        let tuple = &packet.flow_tuple()?;
        let (mut quote, quoted) =
            quoted(packet, tuple).filter(|(_, it)| matches!(it.kind, Kind::Ports | Kind::IcmpReply))?;
        // A forwarded port has no flow to say whose it is.
        routes.tunnel(quoted.destination.address).filter(|owner| *owner == tunnel)?;
        let outside = self.find_outside(&FlowKey::of(&quoted, Direction::ToPeer), tunnel)?.end;
        quote.rewrite(&quoted, Side::Destination, outside);
        packet.rewrite(tuple, Side::Source, outside);
        packet.recompute_icmp_checksum(&tuple.upper);
        Some(())
    }

    #[inline(always)]
    pub fn recognise(&self, tuple: FlowTuple, key: &FlowKey) -> Option<Inbound> {
        Some(Inbound { tuple, inside: self.find_inside(key)? })
    }

    /// False if the flow was opened by another peer than the one that now has its address.
    #[inline(always)]
    pub fn is_for(&self, inbound: &Inbound, tunnel: TunnelId) -> bool {
        inbound.inside.flow.is_none_or(|flow| self.flows[flow].owner == self.flows.owner(tunnel))
    }

    #[inline(always)]
    pub fn translate_inbound(&mut self, packet: &mut IpView, Inbound { tuple, inside }: Inbound, now: Time) {
        if tuple.kind == Kind::IcmpError {
            if let Some((mut quote, quoted)) = quoted(packet, &tuple) {
                quote.rewrite(&quoted, Side::Source, inside.end);
            }
            packet.rewrite(&tuple, Side::Destination, inside.end);
            return packet.recompute_icmp_checksum(&tuple.upper);
        }
        if let Some(flow) = inside.flow {
            self.flows.touch(flow, tcp_header(packet, &tuple), Direction::ToPeer, now);
        }
        packet.rewrite(&tuple, Side::Destination, inside.end);
    }

    /// Undoes the translation of an outbound packet that could not leave, so that its sender can be told.
    pub fn restore_source(&self, bytes: &mut [u8]) -> Option<()> {
        let mut packet = IpView::parse(bytes).ok()?;
        let tuple = packet.flow_tuple().filter(|tuple| self.owns(tuple.source.address))?;
        packet.rewrite(
            &tuple,
            Side::Source,
            self.find_inside(&FlowKey::of(&tuple, Direction::FromPeer))?.end,
        );
        Some(())
    }
}
