//! What arrives on a device: the link's own traffic, packets for our addresses, and packets to forward.

use lanegate_packet::ethernet::{self, Arp, EthernetHeader, Mac, VlanTag};
use lanegate_packet::ip::{self, IpView};
use lanegate_packet::transport::UdpHeader;
use lanegate_packet::tunnel::Context;
use lanegate_packet::{Address, DropReason, Frame};
use zerocopy::FromBytes;

use crate::config::Role;
use crate::exit::Verdict;
use crate::flows::Direction;
use crate::forward::{Judged, Trip, is_fragment};
use crate::icmp::{self, IcmpError};
use crate::{Origin, Router};

/// Removes the Ethernet header and any VLAN tag. A tag of zero only gives a priority.
#[inline(always)]
fn strip_link_header(frame: &mut Frame) -> Option<(EthernetHeader, Option<u16>)> {
    let (mut header, rest) = EthernetHeader::read_from_prefix(frame).ok()?;
    let is_priority = || VlanTag::read_from_prefix(rest).is_ok_and(|(tag, _)| tag.id() == 0);
    if header.ethertype != ethernet::VLAN && !(header.ethertype == ethernet::SERVICE_VLAN && is_priority()) {
        frame.pull_front(ethernet::HEADER_LEN);
        return Some((header, None));
    }
    let (tag, _) = VlanTag::read_from_prefix(rest).ok()?;
    header.ethertype = tag.ethertype;
    frame.pull_front(ethernet::HEADER_LEN + size_of::<VlanTag>());
    Some((header, Some(tag.id()).filter(|id| *id != 0)))
}

impl Router {
    pub fn take_from_device(&mut self, device: usize, frames: &mut Vec<Frame>, context: &mut Context) {
        if let Some(nat) = self.nat.as_ref().filter(|nat| nat.is_large())
            && let port = &self.ports[usize::from(nat.config.port)]
            && port.device.index == device
        {
            let header_len = ethernet::HEADER_LEN + port.config.vlan.map_or(0, |_| size_of::<VlanTag>());
            frames.iter().for_each(Frame::prefetch);
            nat.warm(frames.iter_mut().filter_map(|frame| frame.get_mut(header_len..)), Direction::ToPeer);
        }
        let untagged = self.port_of(device, None).filter(|_| self.express.is_ready());
        for frame in Frame::drain_prefetching(frames) {
            let left = match untagged {
                Some(port) => self.hurry_from_port(frame, port, context.now),
                None => Some(frame),
            };
            if let Some(frame) = left {
                self.take_frame(device, frame, context);
            }
        }
    }

    #[inline]
    fn port_of(&self, device: usize, vlan: Option<u16>) -> Option<usize> {
        self.ports.iter().position(|port| port.device.index == device && port.config.vlan == vlan)
    }

    #[inline(never)]
    fn take_frame(&mut self, device: usize, mut frame: Frame, context: &mut Context) {
        let Some((header, vlan)) = strip_link_header(&mut frame) else {
            return context.sink.discard(frame, DropReason::Malformed);
        };
        let Some(port) = self.port_of(device, vlan) else {
            return context.sink.discard(frame, DropReason::NotForUs);
        };
        let version = frame.first().map(|first| first >> 4);
        let is_ip = matches!(
            (header.ethertype.get(), version),
            (ethernet::IPV4, Some(4)) | (ethernet::IPV6, Some(6))
        );
        if is_ip && header.destination == self.ports[port].device.mac && !header.source.is_group() {
            return self.take_ip(port as u16, header.source, frame, Trip::whole(context.now), context);
        }
        match self.take_link_traffic(port, &header, &mut frame, context) {
            Ok(()) => context.sink.recycle(frame),
            Err(reason) => context.sink.discard(frame, reason),
        }
        self.share_neighbours(port);
    }

    /// Whether a frame may be one that keeps the link or a tunnel alive. It costs far less than routing does.
    /// `is_control` judges a datagram of the carrier.
    #[inline]
    pub fn may_be_control(&self, frame: &mut [u8], is_control: impl Fn(&[u8]) -> bool) -> bool {
        let Ok((header, _)) = EthernetHeader::read_from_prefix(frame) else { return false };
        let tag_len = if header.ethertype == ethernet::VLAN { size_of::<VlanTag>() } else { 0 };
        let Some(rest) = frame.get_mut(ethernet::HEADER_LEN + tag_len..) else { return false };
        if rest.starts_with(&Arp::FORMAT) {
            return true;
        }
        let Ok(packet) = IpView::parse(rest) else { return false };
        packet.upper().is_some_and(|upper| match upper.protocol {
            ip::ICMPV6 => packet.ttl() == u8::MAX,
            ip::UDP => UdpHeader::ref_from_prefix(packet.payload(&upper)).is_ok_and(|(udp, datagram)| {
                [udp.source, udp.destination].contains(&self.own_ports.udp.into()) && is_control(datagram)
            }),
            _ => false,
        })
    }

    #[inline(always)]
    pub(crate) fn take_ip(
        &mut self,
        port: u16,
        sender: Mac,
        mut frame: Frame,
        trip: Trip,
        context: &mut Context,
    ) {
        let checksum = frame.checksum();
        let mut packet = match IpView::parse(&mut frame) {
            Ok(packet) if packet.header_checksum_is_valid() => packet,
            Ok(_) => return context.sink.discard(frame, DropReason::BadChecksum),
            Err(reason) => return context.sink.discard(frame, reason),
        };
        let judged = match self.as_carrier(&packet, checksum, port) {
            Some(Ok(datagram)) => return self.received.push(datagram.unwrap(frame)),
            Some(Err(reason)) => Ok(Verdict::Drop(reason)),
            None => self.judge_arrival(&mut packet, port, trip),
        };
        let len = packet.total_len();
        frame.truncate(len);
        self.carry_out(judged, Origin::Port { port, sender }, frame, trip, context);
    }

    #[inline(always)]
    fn judge_arrival(&mut self, packet: &mut IpView, port: u16, trip: Trip) -> Judged {
        let (source, destination) = (packet.source(), packet.destination());
        if !self.nat.as_ref().is_some_and(|nat| nat.config.port == port && nat.owns(destination)) {
            let is_ours = self.ports[usize::from(port)].owns(destination);
            return if is_ours { Ok(Verdict::Local) } else { self.judge_from_port(packet, port, trip) };
        }
        if is_fragment(packet) {
            return Ok(Verdict::Reassemble);
        }
        // A forwarded port takes any source, so no one outside may pass for the inside.
        let comes_from_here = source.is_routable() && self.routes.leads_out_of(source, port);
        comes_from_here.then(|| self.judge_translated(packet, trip)).flatten().unwrap_or(Ok(Verdict::Local))
    }

    #[cold]
    fn take_link_traffic(
        &mut self,
        port: usize,
        header: &EthernetHeader,
        bytes: &mut [u8],
        context: &mut Context,
    ) -> Result<(), DropReason> {
        let port = &mut self.ports[port];
        if !header.source.is_station()
            || !(header.destination.is_group() || header.destination == port.device.mac)
        {
            return Err(DropReason::NotForUs);
        }
        match header.ethertype.get() {
            ethernet::ARP => port.on_arp(bytes, context),
            ethernet::IPV6 => {
                let packet = IpView::parse(bytes)?;
                let upper = packet
                    .upper()
                    .filter(|it| !packet.is_v4() && it.protocol == ip::ICMPV6 && it.fragment.is_none());
                port.on_link_message(&packet, &upper.ok_or(DropReason::NotForUs)?, header.source, context)
            }
            _ => Err(DropReason::NotForUs),
        }
    }

    /// For a packet to one of our addresses that is neither a datagram of the carrier nor the NAT's.
    #[cold]
    pub(crate) fn deliver_locally(&mut self, origin: Origin, mut frame: Frame, context: &mut Context) {
        let is_stranger = matches!(origin, Origin::Port { port, .. } if self.role(port) == Role::Outside);
        let is_on_own_port =
            matches!(origin, Origin::Port { port, .. } if !self.ports[usize::from(port)].is_shared());
        match IpView::parse(&mut frame) {
            Ok(packet) if matches!(origin, Origin::Tunnel(_)) && self.kernel_owns(packet.destination()) => {
                return self.to_host.push(frame);
            }
            Ok(packet) if is_fragment(&packet) => return self.reassemble(origin, frame, context),
            Ok(packet) if is_on_own_port && self.is_for_streams(&packet) => {
                return self.to_streams.push(frame);
            }
            // It may be the early SYN of a simultaneous open, which must get no answer (RFC 5382 REQ-4).
            Ok(packet) if self.is_tcp_for_nat(origin, &packet) => {
                return context.sink.discard(frame, DropReason::Stranger);
            }
            _ => {}
        }
        match self.serve(origin, &mut frame, context) {
            Ok(()) => context.sink.recycle(frame),
            Err(DropReason::ClosedPort) if is_stranger => context.sink.discard(frame, DropReason::Stranger),
            Err(DropReason::ClosedPort) => self.refuse(origin, frame, IcmpError::ClosedPort, context),
            Err(reason) => context.sink.discard(frame, reason),
        }
    }

    fn kernel_owns(&self, address: Address) -> bool {
        self.ports.iter().any(|port| port.is_shared() && port.owns(address))
    }

    fn is_tcp_for_nat(&self, origin: Origin, packet: &IpView) -> bool {
        let (Origin::Port { port, .. }, Some(nat)) = (origin, &self.nat) else { return false };
        port == nat.config.port
            && nat.owns(packet.destination())
            && packet.upper().is_some_and(|it| it.protocol == ip::TCP)
    }

    fn serve(&mut self, origin: Origin, bytes: &mut [u8], context: &mut Context) -> Result<(), DropReason> {
        let mut packet = IpView::parse(bytes)?;
        let upper = packet.upper().ok_or(DropReason::Malformed)?;
        if !packet.source().is_unicast() {
            return Err(DropReason::Martian);
        }
        if upper.protocol != icmp::protocol_for(packet.source()) {
            return Err(DropReason::ClosedPort);
        }
        if let (Origin::Port { port, sender }, ip::ICMPV6) = (origin, upper.protocol) {
            let outcome = self.ports[usize::from(port)].on_link_message(&packet, &upper, sender, context);
            self.share_neighbours(port.into());
            match outcome {
                Err(DropReason::NotForUs) if self.on_too_big(&mut packet, context.now).is_some() => {
                    return Ok(());
                }
                Err(DropReason::NotForUs) => {}
                handled => return handled,
            }
        }
        self.on_icmp(origin, &packet, &upper, context)
    }
}
