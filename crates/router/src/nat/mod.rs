//! Lets peers out through one port under the gateway's addresses (RFC 4787, 5382, 5508 and 7857).
//! It sees whole packets only: fragments are put together first.

mod book;
mod mappings;
mod table;

use arrayvec::ArrayVec;
use lanegate_packet::ends::{End, Ends, Kind, Side};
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
    ends: Ends,
    inside: Translation,
}

impl Inbound {
    pub fn destination(&self) -> End {
        self.inside.end
    }
}

/// The packet inside an ICMP error, if both are intact and the error goes to that packet's sender.
pub fn quoted<'a>(packet: &'a mut IpView, ends: &Ends) -> Option<(IpView<'a>, Ends)> {
    if !packet.transport_sum(&ends.upper).is_valid() {
        return None;
    }
    let quote = IpView::parse_quote(packet.payload_mut(&ends.upper).get_mut(ICMP_HEADER_LEN..)?).ok()?;
    let quoted = quote
        .ends()
        .filter(|it| it.kind != Kind::IcmpError && it.source.address == ends.destination.address)?;
    quote.header_checksum_is_valid().then_some((quote, quoted))
}

/// The flow that a packet from outside is about. `inside` holds the outside end.
#[inline(always)]
pub fn inbound_key(packet: &mut IpView, ends: &Ends) -> Option<FlowKey> {
    match ends.kind {
        Kind::Ports | Kind::IcmpReply => Some(FlowKey::of(ends, Direction::ToPeer)),
        Kind::IcmpError => quoted(packet, ends)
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
            let Some(ends) = IpView::parse(bytes).ok().and_then(|packet| packet.ends()) else { continue };
            let key = FlowKey::of(&ends, direction);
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
        let ends = packet.ends().ok_or(DropReason::Malformed)?;
        match ends.kind {
            Kind::Ports | Kind::IcmpQuery => {}
            Kind::IcmpError => {
                return self.translate_outbound_error(packet, tunnel, routes).ok_or(DropReason::NoNatMapping);
            }
            Kind::IcmpReply | Kind::Other => return Err(DropReason::NotTranslatable),
        }
        let (key, segment) = (FlowKey::of(&ends, Direction::FromPeer), tcp_header(packet, &ends));
        let outside = match self.find_flow(&key, tunnel) {
            Some(outside) => outside,
            None => self.first_translation(packet, tunnel, own, now)?,
        };
        if let Some(flow) = outside.flow {
            self.flows.touch(flow, segment, Direction::FromPeer, now);
        }
        packet.rewrite(&ends, Side::Source, outside.end);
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
        let ends = packet.ends().ok_or(DropReason::Malformed)?;
        let key = FlowKey::of(&ends, Direction::FromPeer);
        match self.find_outside(&key, tunnel) {
            Some(forwarded) => Ok(forwarded),
            None if tcp_header(packet, &ends).is_some_and(|segment| segment.flags & tcp::RST != 0) => {
                Err(DropReason::NoNatMapping)
            }
            None => self.open(&key, tunnel, own, now),
        }
    }

    /// An error neither refreshes nor ends a flow (RFC 5508 REQ-6).
    #[cold]
    fn translate_outbound_error(&self, packet: &mut IpView, tunnel: TunnelId, routes: &Routes) -> Option<()> {
        let ends = &packet.ends()?;
        let (mut quote, quoted) =
            quoted(packet, ends).filter(|(_, it)| matches!(it.kind, Kind::Ports | Kind::IcmpReply))?;
        // A forwarded port has no flow to say whose it is.
        routes.tunnel(quoted.destination.address).filter(|owner| *owner == tunnel)?;
        let outside = self.find_outside(&FlowKey::of(&quoted, Direction::ToPeer), tunnel)?.end;
        quote.rewrite(&quoted, Side::Destination, outside);
        packet.rewrite(ends, Side::Source, outside);
        packet.recompute_icmp_checksum(&ends.upper);
        Some(())
    }

    #[inline(always)]
    pub fn recognise(&self, ends: Ends, key: &FlowKey) -> Option<Inbound> {
        Some(Inbound { ends, inside: self.find_inside(key)? })
    }

    /// False if the flow was opened by another peer than the one that now has its address.
    #[inline(always)]
    pub fn is_for(&self, inbound: &Inbound, tunnel: TunnelId) -> bool {
        inbound.inside.flow.is_none_or(|flow| self.flows[flow].owner == self.flows.owner(tunnel))
    }

    #[inline(always)]
    pub fn translate_inbound(&mut self, packet: &mut IpView, Inbound { ends, inside }: Inbound, now: Time) {
        if ends.kind == Kind::IcmpError {
            if let Some((mut quote, quoted)) = quoted(packet, &ends) {
                quote.rewrite(&quoted, Side::Source, inside.end);
            }
            packet.rewrite(&ends, Side::Destination, inside.end);
            return packet.recompute_icmp_checksum(&ends.upper);
        }
        if let Some(flow) = inside.flow {
            self.flows.touch(flow, tcp_header(packet, &ends), Direction::ToPeer, now);
        }
        packet.rewrite(&ends, Side::Destination, inside.end);
    }

    /// Undoes the translation of an outbound packet that could not leave, so that its sender can be told.
    pub fn restore_source(&self, bytes: &mut [u8]) -> Option<()> {
        let mut packet = IpView::parse(bytes).ok()?;
        let ends = packet.ends().filter(|ends| self.owns(ends.source.address))?;
        packet.rewrite(&ends, Side::Source, self.find_inside(&FlowKey::of(&ends, Direction::FromPeer))?.end);
        Some(())
    }
}
