//! Packets for the router's own addresses that are neither tunnel datagrams nor translated by the NAT.

use lanegate_packet::flow_tuple::{FlowTuple, Kind};
use lanegate_packet::ip::{self, IpView};
use lanegate_packet::transport::{IcmpHeader, icmp6};
use lanegate_packet::{DropReason, Frame};
use zerocopy::FromBytes;

use super::is_fragment;
use crate::batch::{Batch, Notice};
use crate::config::DIAL_PORTS;
use crate::icmp::{self, IcmpError};
use crate::link::Port;
use crate::nat::quoted;
use crate::{Origin, Router};

impl Router {
    #[cold]
    pub(super) fn deliver_locally(&mut self, origin: Origin, mut frame: Frame, batch: &mut Batch) {
        if let Origin::Port { port, sender } = origin
            && self.port(port).device.host_link.is_some()
            && let Ok(mut packet) = IpView::parse(&mut frame)
            && self.is_addressed_to_host(&mut packet)
        {
            // Both the router and the kernel send the tunnels' datagrams, so both must learn of a smaller path MTU.
            if packet.upper().is_some_and(|upper| upper.protocol == ip::ICMPV6 && upper.fragment.is_none()) {
                self.on_too_big(&mut packet, batch);
            }
            let destination = packet.destination();
            let is_own =
                self.port(port).owns(destination) || self.policies.own_addresses.contains(destination);
            return self.ports[usize::from(port)].pass_packet_to_host(sender, is_own, frame, batch);
        }
        match IpView::parse(&mut frame) {
            Ok(packet) if self.is_for_kernel(origin, &packet) => return batch.to_host.push(frame),
            Ok(packet) if is_fragment(&packet) => return self.reassemble(origin, frame, batch),
            Ok(packet) if self.is_for_tcp_stack(origin, &packet) => return batch.to_tcp_stack.push(frame),
            // This may be the early SYN of a simultaneous open, which must get no answer (RFC 5382 REQ-4).
            Ok(packet) if self.is_tcp_for_nat(origin, &packet) => {
                return batch.discard(frame, DropReason::Stranger);
            }
            _ => {}
        }
        match self.handle_icmp(origin, &mut frame, batch) {
            Ok(()) => batch.context.sink.recycle(frame),
            Err(DropReason::ClosedPort) if self.is_outside(origin) => {
                batch.discard(frame, DropReason::Stranger)
            }
            Err(DropReason::ClosedPort) => self.reject(origin, frame, IcmpError::ClosedPort, batch),
            Err(reason) => batch.discard_from(origin, frame, reason),
        }
    }

    /// Whether a peer sent the packet to an address of a mirrored port, which belongs to the kernel.
    fn is_for_kernel(&self, origin: Origin, packet: &IpView) -> bool {
        let destination = packet.destination();
        let has_it = |port: &Port| port.owns(destination) || self.fib.is_service_address(destination);
        matches!(origin, Origin::Tunnel(_))
            && self.ports.iter().any(|port| port.is_mirrored() && has_it(port))
    }

    /// Whether the packet belongs to a tunnel's TCP connection on a DPDK port, where our own TCP stack runs.
    fn is_for_tcp_stack(&self, origin: Origin, packet: &IpView) -> bool {
        let is_ours = |port: u16| Some(port) == self.listen_ports.tcp || DIAL_PORTS.contains(&port);
        matches!(origin, Origin::Port { port, .. } if !self.port(port).is_mirrored())
            && packet.source().is_unicast()
            && packet
                .flow_tuple()
                .is_some_and(|it| it.upper.protocol == ip::TCP && is_ours(it.destination.port))
    }

    fn is_tcp_for_nat(&self, origin: Origin, packet: &IpView) -> bool {
        let (Origin::Port { port, .. }, Some(nat)) = (origin, &self.nat) else { return false };
        nat.translates_on(port)
            && nat.owns(packet.destination())
            && packet.upper().is_some_and(|it| it.protocol == ip::TCP)
    }

    /// Handles NDP, "packet too big" and echo requests. Any other protocol than ICMP gives `ClosedPort`.
    fn handle_icmp(&mut self, origin: Origin, bytes: &mut [u8], batch: &mut Batch) -> Result<(), DropReason> {
        let mut packet = IpView::parse(bytes)?;
        let upper = packet.upper().ok_or(DropReason::Malformed)?;
        if !packet.source().is_unicast() {
            return Err(DropReason::Martian);
        }
        if upper.protocol != icmp::protocol_for(packet.source()) {
            return Err(DropReason::ClosedPort);
        }
        if let (Origin::Port { port, sender }, ip::ICMPV6) = (origin, upper.protocol) {
            match self.ports[usize::from(port)].on_icmpv6(&packet, &upper, sender, batch) {
                Err(DropReason::NotForUs) if self.on_too_big(&mut packet, batch).is_some() => return Ok(()),
                Err(DropReason::NotForUs) => {}
                handled => return handled,
            }
        }
        self.answer_echo(origin, &packet, &upper, batch)
    }

    /// Learns a path MTU from an ICMPv6 "packet too big" about the underlay. `None` if it is not one, or is ignored.
    fn on_too_big(&mut self, packet: &mut IpView, batch: &mut Batch) -> Option<()> {
        let tuple = packet.flow_tuple()?;
        let (header, _) = IcmpHeader::read_from_prefix(packet.payload(&tuple.upper)).ok()?;
        let is_underlay = |ours: &FlowTuple| {
            ours.kind == Kind::TcpOrUdp || self.listeners.uses_ip_protocol(ours.upper.protocol)
        };
        let (_, ours) =
            quoted(packet, &tuple).filter(|(_, ours)| header.kind == icmp6::TOO_BIG && is_underlay(ours))?;
        let mtu = header.parameter.get() as usize;
        // Only the worker that sent the quoted packet can tell a genuine report from a forged one, so all are told.
        if self.path_mtus.may_share_report(batch.context.now) {
            batch.to_all_workers.push(Notice::PathMtu(ours.destination, mtu));
        }
        self.path_mtus.on_report(ours.destination, mtu, batch.context.now)
    }
}
