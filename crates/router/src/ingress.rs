//! What arrives on a port: the link's own traffic, packets for the port's addresses, and packets to forward.

use lanegate_packet::ethernet::{self, EthernetHeader};
use lanegate_packet::ip::{self, IpView};
use lanegate_packet::tunnel::Context;
use lanegate_packet::{DropReason, Frame};
use zerocopy::FromBytes;

use crate::config::Role;
use crate::forward::Verdict;
use crate::icmp::{self, IcmpError};
use crate::{Origin, Router};

impl Router {
    pub fn take_from_port(&mut self, port: usize, frames: &mut Vec<Frame>, context: &mut Context) {
        let our_mac = self.ports[port].device.mac;
        for mut frame in frames.drain(..) {
            let Ok((header, _)) = EthernetHeader::read_from_prefix(&frame) else {
                context.bin.discard(frame, DropReason::Malformed);
                continue;
            };
            frame.pull_front(ethernet::HEADER_LEN);
            let is_ip = matches!(header.ethertype.get(), ethernet::IPV4 | ethernet::IPV6);
            if is_ip && header.destination == our_mac && !header.source.is_group() {
                self.take_ip(port as u16, &header, frame, context);
            } else {
                match self.take_link_traffic(port, &header, &mut frame, context) {
                    Ok(()) => context.bin.recycle(frame),
                    Err(reason) => context.bin.discard(frame, reason),
                }
            }
        }
    }

    #[inline(always)]
    fn take_ip(&mut self, port: u16, header: &EthernetHeader, mut frame: Frame, context: &mut Context) {
        let checksum = frame.checksum;
        let mut packet = match IpView::parse(&mut frame) {
            Ok(packet) if packet.is_v4() != (header.ethertype == ethernet::IPV4) => {
                Err(DropReason::Malformed)
            }
            Ok(packet) if !packet.header_checksum_is_valid() => Err(DropReason::BadChecksum),
            parsed => parsed,
        };
        let (verdict, len) = match &mut packet {
            Err(reason) => (Verdict::Drop(*reason), usize::MAX),
            Ok(packet) => match self.as_carrier(packet, checksum, port) {
                Some(Ok(datagram)) => return self.received.push(datagram.unwrap(frame)),
                Some(Err(reason)) => (Verdict::Drop(reason), usize::MAX),
                None if self.ports[usize::from(port)].owns(packet.destination()) => {
                    (Verdict::Local, packet.total_len())
                }
                None => (self.judge_from_port(packet, port), packet.total_len()),
            },
        };
        frame.truncate(len);
        self.carry_out(verdict, Origin::Port { port, sender: header.source }, frame, context);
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

    /// For a packet to one of the ports' addresses that is not the carrier's.
    #[cold]
    pub(crate) fn deliver_locally(&mut self, origin: Origin, mut frame: Frame, context: &mut Context) {
        let is_stranger = matches!(origin, Origin::Port { port, .. } if self.role(port) == Role::Outside);
        match self.serve(origin, &mut frame, context) {
            Ok(()) => context.bin.recycle(frame),
            Err(DropReason::ClosedPort) if is_stranger => context.bin.discard(frame, DropReason::Stranger),
            Err(DropReason::ClosedPort) => self.refuse(origin, frame, IcmpError::ClosedPort, context),
            Err(reason) => context.bin.discard(frame, reason),
        }
    }

    fn serve(&mut self, origin: Origin, bytes: &mut [u8], context: &mut Context) -> Result<(), DropReason> {
        let packet = IpView::parse(bytes)?;
        let upper = packet.upper().ok_or(DropReason::Malformed)?;
        if !packet.source().is_unicast() {
            return Err(DropReason::Martian);
        }
        if upper.fragment.is_some() {
            return Err(DropReason::Fragment);
        }
        if upper.protocol != icmp::protocol_for(packet.source()) {
            return Err(DropReason::ClosedPort);
        }
        if let (Origin::Port { port, sender }, ip::ICMPV6) = (origin, upper.protocol) {
            match self.ports[usize::from(port)].on_link_message(&packet, &upper, sender, context) {
                Err(DropReason::NotForUs) => {}
                handled => return handled,
            }
        }
        self.on_icmp(origin, &packet, &upper, context)
    }
}
