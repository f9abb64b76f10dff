//! The ICMP messages that we originate: errors (RFC 1812, section 4.3.2; RFC 4443) and echo replies.

use std::time::Duration;

use lanegate_packet::ip::{self, IpHeader, IpView, Upper};
use lanegate_packet::transport::{ICMP_HEADER_LEN, IcmpHeader, icmp4, icmp6};
use lanegate_packet::tunnel::{Context, Inner};
use lanegate_packet::{Address, DropReason, Frame};
use zerocopy::{FromBytes, IntoBytes};

use crate::config::Role;
use crate::routes::Hop;
use crate::{Origin, Router};

/// A thousand errors a second, in bursts of up to fifty.
const ERROR_COST: Duration = Duration::from_millis(1);
const ERROR_BURST: u32 = 50;
const MAX_V4_ERROR_LEN: usize = 576;

#[derive(Clone, Copy)]
pub enum IcmpError {
    NoRoute,
    /// No peer owns the destination.
    NoTunnel,
    NoNeighbour,
    ClosedPort,
    Prohibited(DropReason),
    TooBig {
        mtu: usize,
    },
    TtlExpired,
    ReassemblyExpired,
}

impl IcmpError {
    fn reason(self) -> DropReason {
        match self {
            Self::NoRoute | Self::NoTunnel => DropReason::NoRoute,
            Self::NoNeighbour => DropReason::NoNeighbour,
            Self::ClosedPort => DropReason::ClosedPort,
            Self::Prohibited(reason) => reason,
            Self::TooBig { .. } => DropReason::TooBig,
            Self::TtlExpired => DropReason::TtlExpired,
            Self::ReassemblyExpired => DropReason::FragmentsIncomplete,
        }
    }

    fn header(self, is_v4: bool) -> IcmpHeader {
        let (v4, v6) = match self {
            Self::NoRoute => ((icmp4::UNREACHABLE, 0), (icmp6::UNREACHABLE, 0)),
            Self::NoTunnel | Self::NoNeighbour => ((icmp4::UNREACHABLE, 1), (icmp6::UNREACHABLE, 3)),
            Self::ClosedPort => ((icmp4::UNREACHABLE, 3), (icmp6::UNREACHABLE, 4)),
            Self::Prohibited(_) => ((icmp4::UNREACHABLE, 13), (icmp6::UNREACHABLE, 1)),
            Self::TooBig { .. } => ((icmp4::UNREACHABLE, 4), (icmp6::TOO_BIG, 0)),
            Self::ReassemblyExpired => ((icmp4::TIME_EXCEEDED, 1), (icmp6::TIME_EXCEEDED, 1)),
            Self::TtlExpired => ((icmp4::TIME_EXCEEDED, 0), (icmp6::TIME_EXCEEDED, 0)),
        };
        let (kind, code) = if is_v4 { v4 } else { v6 };
        IcmpHeader::new(kind, code, if let Self::TooBig { mtu } = self { mtu as u32 } else { 0 })
    }
}

pub fn protocol_for(address: Address) -> u8 {
    if address.is_v4() { ip::ICMP } else { ip::ICMPV6 }
}

/// An ICMP message with its checksum, ready for `ip` to be put in front.
pub fn message(ip: &IpHeader, mut header: IcmpHeader, body: &[u8], context: &mut Context) -> Option<Frame> {
    let mut frame = context.allocator.frame(ICMP_HEADER_LEN + body.len())?;
    frame[..ICMP_HEADER_LEN].copy_from_slice(header.as_bytes());
    frame[ICMP_HEADER_LEN..].copy_from_slice(body);
    header.checksum = ip::transport_sum(ip.source, ip.destination, ip.protocol, &frame).finish().into();
    frame[..ICMP_HEADER_LEN].copy_from_slice(header.as_bytes());
    Some(frame)
}

/// Errors about these could answer each other for ever, or answer many senders at once.
fn deserves_an_error(packet: &IpView) -> bool {
    use icmp4::*;
    let Some(upper) = packet.upper().filter(Upper::has_header) else { return false };
    let is_error = match (packet.is_v4(), upper.protocol, packet.payload(&upper).first()) {
        (true, ip::ICMP, Some(&kind)) => {
            matches!(kind, UNREACHABLE | SOURCE_QUENCH | REDIRECT | TIME_EXCEEDED | PARAMETER_PROBLEM)
        }
        (false, ip::ICMPV6, Some(&kind)) => kind < icmp6::ECHO_REQUEST || kind == icmp6::REDIRECT,
        _ => false,
    };
    !is_error && packet.source().is_unicast() && packet.destination().is_unicast()
}

impl Router {
    /// Drops an IP packet, and tells its sender why where the rules allow.
    #[cold]
    pub(crate) fn refuse(
        &mut self,
        origin: Origin,
        mut frame: Frame,
        error: IcmpError,
        context: &mut Context,
    ) {
        self.send_error(origin, &mut frame, error, context);
        context.sink.discard(frame, error.reason());
    }

    pub(crate) fn send_error(
        &mut self,
        origin: Origin,
        bytes: &mut [u8],
        error: IcmpError,
        context: &mut Context,
    ) -> Option<()> {
        let packet = IpView::parse_quote(bytes).ok().filter(deserves_an_error)?;
        let (sender, target, class, len) =
            (packet.source(), packet.destination(), packet.class(), packet.total_len());
        let allowance = match error {
            IcmpError::TooBig { .. } => &mut self.too_big_allowance,
            _ => &mut self.icmp_allowance,
        };
        let is_broadcast = |address| self.routes.inner(address) == Hop::Broadcast;
        if is_broadcast(sender)
            || is_broadcast(target)
            || !allowance.take(context.now, ERROR_COST, ERROR_BURST)
        {
            return None;
        }
        let source = match (origin, error) {
            // The kernel would refuse a packet that arrives from one of its own addresses.
            (Origin::Host, _) | (_, IcmpError::ClosedPort) => target,
            // A remote host must not learn another address of ours than the one that it knows.
            (Origin::Port { port, .. }, _) if self.ports[usize::from(port)].owns(target) => target,
            (Origin::Port { port, .. }, _) => self.ports[usize::from(port)].address_for(sender)?,
            (Origin::Tunnel(_), _) => self.address_in_tunnel(sender)?,
        };
        let longest = if sender.is_v4() { MAX_V4_ERROR_LEN } else { ip::V6_MIN_MTU };
        let quote = &bytes[..len.min(longest - IpHeader::len_for(sender) - ICMP_HEADER_LEN)];
        let ip =
            IpHeader { class: class & !ip::ecn::MASK, ..IpHeader::new(source, sender, protocol_for(sender)) };
        self.answer(origin, ip, error.header(sender.is_v4()), quote, context)
    }

    fn address_in_tunnel(&self, other: Address) -> Option<Address> {
        let on_port = |role: Role| {
            self.ports.iter().filter(|port| port.config.role == role).find_map(|port| port.address_for(other))
        };
        self.routes
            .host_address_like(other)
            .or_else(|| on_port(Role::Inside))
            .or_else(|| on_port(Role::Outside))
    }

    /// Answers a whole ICMP message for one of the ports' addresses, if it is an echo request.
    pub(crate) fn on_icmp(
        &mut self,
        origin: Origin,
        packet: &IpView,
        upper: &Upper,
        context: &mut Context,
    ) -> Result<(), DropReason> {
        let (header, body) =
            IcmpHeader::read_from_prefix(packet.payload(upper)).map_err(|_| DropReason::Malformed)?;
        let reply = match (packet.is_v4(), header.kind) {
            (true, icmp4::ECHO_REQUEST) => icmp4::ECHO_REPLY,
            (false, icmp6::ECHO_REQUEST) => icmp6::ECHO_REPLY,
            _ => return Err(DropReason::NotForUs),
        };
        if !packet.transport_sum(upper).is_valid() {
            return Err(DropReason::BadChecksum);
        }
        let class = packet.class() & !ip::ecn::MASK;
        let ip = IpHeader { class, ..IpHeader::new(packet.destination(), packet.source(), upper.protocol) };
        let header = IcmpHeader::new(reply, 0, header.parameter.get());
        self.answer(origin, ip, header, body, context).ok_or(DropReason::NoBuffer)
    }

    /// An answer goes back the way its cause came, whatever the routes say. So a stranger cannot steer
    /// one into a tunnel by forging a source, and makes no entry in the table of neighbours.
    fn answer(
        &mut self,
        origin: Origin,
        ip: IpHeader,
        header: IcmpHeader,
        body: &[u8],
        context: &mut Context,
    ) -> Option<()> {
        let mut frame = message(&ip, header, body, context)?;
        IpHeader { id: self.fresh_id(), ..ip }.push(&mut frame)?;
        let mtu = if let Origin::Port { port, .. } = origin { self.mtu(port) } else { self.tunnel_mtu };
        for frame in self.cut(frame, mtu, context) {
            match origin {
                Origin::Host => self.to_host.push(frame),
                Origin::Tunnel(tunnel) => {
                    self.to_tunnels.push(Inner { frame, tunnel, ecn: ip::ecn::NOT_ECT })
                }
                Origin::Port { port, sender } => {
                    self.ports[usize::from(port)].emit_ip(frame, sender, context)
                }
            }
        }
        Some(())
    }
}
