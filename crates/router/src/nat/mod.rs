//! Source NAT for the peers' traffic that leaves by an uplink, and port forwards (RFC 4787, 5382, 5508 and 7857).
//! It sees only unfragmented packets, as fragments are reassembled first.

mod addresses;
mod mapping_log;
mod mappings;
mod port_allocator;
mod table;

use arrayvec::ArrayVec;
use lanegate_packet::flow_tuple::{FlowTuple, Kind, Side};
use lanegate_packet::ip::IpView;
use lanegate_packet::transport::{ICMP_HEADER_LEN, tcp};
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Address, DropReason, MAX_BATCH, Time};

pub use self::mapping_log::{Mapping, MappingEvent, MappingEvents, MappingLog};
pub use self::mappings::PortUsage;
pub use self::port_allocator::{EchoIds, PortAllocators};
pub use self::table::{ListenPorts, MAX_FLOWS, Nat, NatFlow, Translation};
use crate::fib::Fib;
use crate::flows::{Direction, FlowKey, tcp_header};

/// Up to this many flows the table stays in the CPU's cache, and prefetching would only cost time.
const CACHED_FLOWS: usize = 8192;

/// The packet that an ICMP error quotes, if both checksums are right and the error goes to that packet's sender.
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

/// The key of the flow that a packet from outside belongs to or quotes. `inside` holds the outside address and port.
#[inline(always)]
pub fn inbound_key(packet: &mut IpView, tuple: &FlowTuple) -> Option<FlowKey> {
    match tuple.kind {
        Kind::TcpOrUdp | Kind::IcmpReply => Some(FlowKey::of(tuple, Direction::ToPeer)),
        Kind::IcmpError => quoted(packet, tuple)
            .filter(|(_, it)| matches!(it.kind, Kind::TcpOrUdp | Kind::IcmpQuery))
            .map(|(_, quoted)| FlowKey::of(&quoted, Direction::FromPeer)),
        Kind::IcmpQuery | Kind::Other => None,
    }
}

impl Nat {
    /// Loads the table entries of a batch's packets into the CPU's cache. Towards the peers, it also gives `on_inside`
    /// the likely inside address of each packet.
    #[inline]
    pub fn prefetch<'a>(
        &self,
        packets: impl Iterator<Item = &'a mut [u8]>,
        direction: Direction,
        on_inside: impl Fn(Address),
    ) {
        if !self.exceeds_cpu_cache() {
            return;
        }
        let mut buckets = ArrayVec::<u32, MAX_BATCH>::new();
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
            self.flows.prefetch(&mut buckets)
        } else {
            self.prefetch_inbound(&mut buckets, on_inside)
        }
    }

    #[inline]
    pub fn exceeds_cpu_cache(&self) -> bool {
        self.flows.len() >= CACHED_FLOWS
    }

    #[inline(always)]
    pub fn translate_outbound(
        &mut self,
        packet: &mut IpView,
        tunnel: TunnelId,
        uplink: u16,
        fib: &Fib,
        listen_ports: ListenPorts,
        now: Time,
    ) -> Result<(), DropReason> {
        let tuple = packet.flow_tuple().ok_or(DropReason::Malformed)?;
        match tuple.kind {
            Kind::TcpOrUdp | Kind::IcmpQuery => {}
            Kind::IcmpError => {
                return self.translate_outbound_error(packet, tunnel, fib).ok_or(DropReason::NoNatMapping);
            }
            Kind::IcmpReply | Kind::Other => return Err(DropReason::NotTranslatable),
        }
        let (key, segment) = (FlowKey::of(&tuple, Direction::FromPeer), tcp_header(packet, &tuple));
        let outside = match self.find_flow(&key, tunnel).filter(|it| self.may_leave_by(it, uplink)) {
            Some(outside) => outside,
            None => self.first_translation(packet, tunnel, uplink, listen_ports, now)?,
        };
        if let Some(flow) = outside.flow {
            self.flows.touch(flow, segment, Direction::FromPeer, now);
        }
        packet.rewrite(&tuple, Side::Source, outside.to);
        Ok(())
    }

    /// Translates a packet that has no flow yet. It parses the tuple again so that the caller's can stay in registers.
    #[inline(never)]
    fn first_translation(
        &mut self,
        packet: &IpView,
        tunnel: TunnelId,
        uplink: u16,
        listen_ports: ListenPorts,
        now: Time,
    ) -> Result<Translation, DropReason> {
        let tuple = packet.flow_tuple().ok_or(DropReason::Malformed)?;
        let key = FlowKey::of(&tuple, Direction::FromPeer);
        match self.find_outside(&key, tunnel).filter(|it| self.may_leave_by(it, uplink)) {
            Some(forwarded) => Ok(forwarded),
            None if tcp_header(packet, &tuple).is_some_and(|segment| segment.flags & tcp::RST != 0) => {
                Err(DropReason::NoNatMapping)
            }
            None => self.open_flow(&key, tunnel, uplink, listen_ports, now),
        }
    }

    /// An ICMP error neither refreshes nor ends a flow (RFC 5508 REQ-6).
    #[cold]
    fn translate_outbound_error(&self, packet: &mut IpView, tunnel: TunnelId, fib: &Fib) -> Option<()> {
        let tuple = &packet.flow_tuple()?;
        let (mut quote, quoted) =
            quoted(packet, tuple).filter(|(_, it)| matches!(it.kind, Kind::TcpOrUdp | Kind::IcmpReply))?;
        // A port forward has no flow that names its peer, so check that the quoted packet went to this peer.
        fib.may_use(tunnel, quoted.destination.address).then_some(())?;
        let outside = self.find_outside(&FlowKey::of(&quoted, Direction::ToPeer), tunnel)?.to;
        quote.rewrite(&quoted, Side::Destination, outside);
        packet.rewrite(tuple, Side::Source, outside);
        packet.recompute_icmp_checksum(&tuple.upper);
        Some(())
    }

    /// The tunnel for an inbound packet: the one that has opened the flow, while its peer may use the inside address.
    #[inline(always)]
    pub fn receiver(&self, inside: &Translation, fib: &Fib) -> Option<TunnelId> {
        let Some(flow) = inside.flow else { return fib.tunnel_towards(inside.to.address) };
        let tunnel = self.flows[flow].owner.tunnel();
        (self.belongs_to(inside, tunnel) && fib.may_use(tunnel, inside.to.address)).then_some(tunnel)
    }

    /// Whether the flow is this tunnel's. It is not if an earlier peer with the same inside address opened it.
    #[inline(always)]
    pub fn belongs_to(&self, inside: &Translation, tunnel: TunnelId) -> bool {
        inside.flow.is_none_or(|flow| self.flows[flow].owner == self.flows.owner(tunnel))
    }

    #[inline(always)]
    pub fn translate_inbound(
        &mut self,
        packet: &mut IpView,
        tuple: &FlowTuple,
        inside: Translation,
        now: Time,
    ) {
        if tuple.kind == Kind::IcmpError {
            if let Some((mut quote, quoted)) = quoted(packet, tuple) {
                quote.rewrite(&quoted, Side::Source, inside.to);
            }
            packet.rewrite(tuple, Side::Destination, inside.to);
            return packet.recompute_icmp_checksum(&tuple.upper);
        }
        if let Some(flow) = inside.flow {
            self.flows.touch(flow, tcp_header(packet, tuple), Direction::ToPeer, now);
        }
        packet.rewrite(tuple, Side::Destination, inside.to);
    }

    /// Undoes the translation of an outbound packet that could not leave, so that its sender can be told.
    pub fn restore_source(&self, bytes: &mut [u8]) -> Option<()> {
        let mut packet = IpView::parse(bytes).ok()?;
        let tuple = packet.flow_tuple().filter(|tuple| self.owns(tuple.source.address))?;
        packet.rewrite(&tuple, Side::Source, self.find_inside(&FlowKey::of(&tuple, Direction::FromPeer))?.to);
        Some(())
    }
}
