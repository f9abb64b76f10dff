//! Sends ICMP errors and echo replies.

use lanegate_packet::ip::{self, IpHeader, IpView, Upper};
use lanegate_packet::transport::{ICMP_HEADER_LEN, IcmpHeader, icmp4, icmp6};
use lanegate_packet::tunnel::Inner;
use lanegate_packet::{Address, DropReason, Frame};
use zerocopy::FromBytes;

use crate::batch::Batch;
use crate::config::Role;
use crate::fib::Target;
use crate::icmp::{self, IcmpError};
use crate::{Origin, Router};

const MAX_V4_ERROR_LEN: usize = 576;

impl Router {
    /// Drops an IP packet, and sends its sender an ICMP error where the RFCs and the rate limit allow one.
    #[cold]
    pub(crate) fn reject(&mut self, origin: Origin, mut frame: Frame, error: IcmpError, batch: &mut Batch) {
        self.send_error(origin, &mut frame, error, batch);
        let target = IpView::parse(&mut frame).map(|packet| self.fib.lookup(packet.destination()));
        match (origin, error, target) {
            (
                Origin::Port { .. },
                IcmpError::TooBig { .. } | IcmpError::TtlExpired,
                Ok(Target::Tunnel(to)),
            ) => batch.context.sink.discard_for(to, frame, error.reason()),
            _ => batch.discard_from(origin, frame, error.reason()),
        }
    }

    pub(crate) fn send_error(
        &mut self,
        origin: Origin,
        bytes: &mut [u8],
        error: IcmpError,
        batch: &mut Batch,
    ) -> Option<()> {
        let packet = IpView::parse_quote(bytes).ok().filter(icmp::deserves_an_error)?;
        let (sender, destination) = (packet.source(), packet.destination());
        let is_broadcast = |address| self.fib.lookup(address) == Target::Broadcast;
        if is_broadcast(sender)
            || is_broadcast(destination)
            || !self.icmp_limits.allow(error, batch.context.now)
        {
            return None;
        }
        let source = match (origin, error) {
            // The kernel would refuse a packet that arrives from one of its own addresses.
            (Origin::Host, _) | (_, IcmpError::ClosedPort) => destination,
            // A remote host must learn no other address of ours than the one that it has used.
            (Origin::Port { port, .. }, _) if self.port(port).owns(destination) => destination,
            (Origin::Port { port, .. }, _) => self.port(port).address_for(sender)?,
            (Origin::Tunnel(_), _) => self.source_towards_peer(sender)?,
        };
        let class = packet.class() & !ip::ecn::MASK;
        let ip = IpHeader { class, ..IpHeader::new(source, sender, icmp::protocol_for(sender)) };
        let longest = if sender.is_v4() { MAX_V4_ERROR_LEN } else { ip::V6_MIN_MTU };
        let quote_len = packet.total_len().min(longest - IpHeader::len_for(sender) - ICMP_HEADER_LEN);
        self.reply(origin, ip, error.header(sender.is_v4()), &bytes[..quote_len], batch)
    }

    fn source_towards_peer(&self, peer: Address) -> Option<Address> {
        let on_port = |role: Role| {
            self.ports.iter().filter(|port| port.config.role == role).find_map(|port| port.address_for(peer))
        };
        self.fib.host_address_like(peer).or_else(|| on_port(Role::Inside)).or_else(|| on_port(Role::Outside))
    }

    /// Answers an unfragmented ICMP message for one of the ports' addresses, if it is an echo request.
    pub(super) fn answer_echo(
        &mut self,
        origin: Origin,
        packet: &IpView,
        upper: &Upper,
        batch: &mut Batch,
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
        self.reply(origin, ip, header, body, batch).ok_or(DropReason::NoBuffer)
    }

    /// A reply goes back to the origin, whatever the routes say. So a forged source address can neither direct one
    /// into a tunnel nor create an entry in the neighbour table.
    fn reply(
        &mut self,
        to: Origin,
        ip: IpHeader,
        header: IcmpHeader,
        body: &[u8],
        batch: &mut Batch,
    ) -> Option<()> {
        let mut frame = icmp::message(&ip, header, body, &mut batch.context)?;
        IpHeader { id: self.ip_ids.next_v4(), ..ip }.push(&mut frame)?;
        let mtu =
            if let Origin::Port { port, .. } = to { self.port(port).config.mtu } else { self.tunnel_mtu };
        for frame in self.fragment(frame, mtu, batch) {
            match to {
                Origin::Host => batch.to_host.push(frame),
                Origin::Tunnel(tunnel) => {
                    batch.to_encrypt.push(Inner { frame, tunnel, ecn: ip::ecn::NOT_ECT })
                }
                Origin::Port { port, sender } => self.port(port).send_ip(frame, sender, batch),
            }
        }
        Some(())
    }
}
