//! Sorts the Ethernet frames from a device into tunnel datagrams, packets to forward, and packets for the router.

use lanegate_packet::ethernet::{self, Arp, EthernetHeader, VlanTag};
use lanegate_packet::ip::{self, IpView, Upper};
use lanegate_packet::transport::UdpHeader;
use lanegate_packet::{DropReason, Frame};
use zerocopy::FromBytes;

use super::hairpin::Hairpin;
use super::{Decision, Metadata, Verdict, is_fragment};
use crate::batch::{Batch, ResumeAt};
use crate::config::Role;
use crate::fib::{Rejection, Target};
use crate::icmp::IcmpError;
use crate::nat::inbound_key;
use crate::{Origin, Router};

/// Removes the Ethernet header and any VLAN tag. A tag with the VLAN zero only gives a priority, so it counts as none.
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
    /// Decapsulates the tunnel datagrams among `frames` and routes the rest, in one pass so that each is parsed once.
    pub fn route_from_device(&mut self, device: usize, frames: &mut Vec<Frame>, batch: &mut Batch) {
        if let Some(port) = self.ports.iter().find(|port| port.device.host_link == Some(device)) {
            return frames.drain(..).for_each(|frame| port.send_for_host(frame, batch));
        }
        self.prefetch_for_device(device, frames);
        let (has_fast_path, mut last_port) = (self.prepare_fast_path(), (None, self.port_of(device, None)));
        for frame in Frame::drain_prefetching(frames) {
            let declined = if has_fast_path {
                self.fast_from_device(frame, device, &mut last_port, batch)
            } else {
                Some(frame)
            };
            if let Some(frame) = declined {
                self.route_frame(device, frame, batch);
            }
        }
    }

    #[inline]
    pub(super) fn port_of(&self, device: usize, vlan: Option<u16>) -> Option<u16> {
        self.ports
            .iter()
            .find(|port| port.device.index == device && port.config.vlan == vlan)
            .map(|it| it.index)
    }

    #[inline(never)]
    fn route_frame(&mut self, device: usize, mut frame: Frame, batch: &mut Batch) {
        let Some((header, vlan)) = strip_link_header(&mut frame) else {
            return batch.discard(frame, DropReason::Malformed);
        };
        let Some(port) = self.port_of(device, vlan) else {
            return batch.discard(frame, DropReason::NotForUs);
        };
        let version = frame.first().map(|first| first >> 4);
        let is_ip = matches!(
            (header.ethertype.get(), version),
            (ethernet::IPV4, Some(4)) | (ethernet::IPV6, Some(6))
        );
        if is_ip && header.destination == self.port(port).device.mac && !header.source.is_group() {
            let meta = Metadata::new(Origin::Port { port, sender: header.source }, batch);
            return self.route_ip(port, frame, meta, batch);
        }
        if self.port(port).is_for_host_link(&header) {
            return self.ports[usize::from(port)].pass_to_host(&header, frame, batch);
        }
        match self.ports[usize::from(port)].on_link_traffic(&header, &mut frame, batch) {
            Ok(()) => batch.context.sink.recycle(frame),
            Err(reason) => batch.discard(frame, reason),
        }
    }

    /// Whether an Ethernet frame may be ARP, NDP, a tunnel datagram that `is_control` accepts, or for a host link. This
    /// costs far less than routing, so that an overloaded worker can afford it for every frame.
    #[inline]
    pub fn may_be_control(&self, frame: &mut [u8], is_control: impl Fn(&[u8]) -> bool) -> bool {
        let header_len = ethernet::header_len(frame);
        let Some(rest) = frame.get_mut(header_len..) else { return false };
        if rest.starts_with(&Arp::FORMAT) {
            return true;
        }
        let Ok(mut packet) = IpView::parse(rest) else { return false };
        let Some(upper) = packet.upper() else { return false };
        if upper.protocol == ip::UDP
            && let Ok((udp, datagram)) = UdpHeader::ref_from_prefix(packet.payload(&upper))
            && [udp.source, udp.destination].contains(&self.listen_ports.udp.into())
        {
            return is_control(datagram);
        }
        if upper.fragment.is_none() && self.find_via(upper.protocol, packet.payload(&upper)).is_some() {
            return false;
        }
        (upper.protocol == ip::ICMPV6 && packet.ttl() == u8::MAX)
            || (self.ports.iter().any(|port| port.device.host_link.is_some())
                && self.is_addressed_to_host(&mut packet))
    }

    /// Routes an IP packet that was addressed to the port's MAC address.
    #[inline(always)]
    pub(super) fn route_ip(&mut self, port: u16, mut frame: Frame, meta: Metadata, batch: &mut Batch) {
        let checksum = frame.checksum();
        let mut packet = match IpView::parse(&mut frame) {
            Ok(packet) if packet.header_checksum_is_valid() => packet,
            Ok(_) => return batch.discard(frame, DropReason::BadChecksum),
            Err(reason) => return batch.discard(frame, reason),
        };
        let decision = match self.find_datagram(&packet, checksum, port) {
            Some(Ok(datagram)) => return batch.to_decrypt.push(datagram.decapsulate(frame)),
            Some(Err(reason)) => Ok(Verdict::Drop(reason)),
            None => self.decide_from_port(&mut packet, port, meta),
        };
        let len = packet.total_len();
        frame.truncate(len);
        self.execute(decision, frame, meta, batch);
    }

    #[inline(always)]
    fn decide_from_port(&mut self, packet: &mut IpView, port: u16, meta: Metadata) -> Decision {
        let (source, destination) = (packet.source(), packet.destination());
        let is_for_nat =
            self.nat.as_ref().is_some_and(|nat| nat.translates_on(port) && nat.owns(destination));
        // The host would get a listener's fragments, and could not give them back.
        let may_be_listeners =
            |it: Upper| it.fragment.is_some() && self.listeners.uses_ip_protocol(it.protocol);
        if packet.upper().is_some_and(may_be_listeners) && self.policies.own_addresses.contains(destination) {
            return Ok(Verdict::Reassemble);
        }
        if self.port(port).device.host_link.is_some()
            && (!is_for_nat || self.fib.mirror.is_incomplete)
            && self.is_addressed_to_host(packet)
        {
            return Ok(Verdict::Local);
        }
        // The rest is for tunnels and for the NAT, and its sources cannot be checked now.
        if self.fib.mirror.is_incomplete && self.port(port).is_mirrored() {
            return Rejection::Unknown.decision();
        }
        if is_for_nat {
            if is_fragment(packet) {
                return Ok(Verdict::Reassemble);
            }
            // A port forward accepts any source, so a host outside must not be able to spoof an inside address.
            let is_genuine = source.is_routable() && self.fib.is_behind_port(source, port);
            let translated = if is_genuine { self.decide_inbound_nat(packet, meta) } else { None };
            return translated.unwrap_or(Ok(Verdict::Local));
        }
        if self.port(port).owns(destination) || self.fib.is_service_address(destination) {
            return Ok(Verdict::Local);
        }
        if self.port(port).config.role == Role::Outside {
            return Ok(Verdict::Drop(DropReason::Stranger));
        }
        if !source.is_routable() || !destination.is_routable() {
            return Ok(Verdict::Drop(DropReason::Martian));
        }
        if !self.fib.is_behind_port(source, port) {
            return Ok(Verdict::Drop(DropReason::WrongSource));
        }
        match self.fib.lookup(destination) {
            Target::Tunnel(tunnel) => self.forward_into(packet, tunnel, meta),
            Target::Host => Ok(Verdict::Host),
            Target::Local => Ok(Verdict::Local),
            Target::Port { .. } | Target::BehindHost => Err(IcmpError::Prohibited(DropReason::NotForwarded)),
            Target::Broadcast => Ok(Verdict::Drop(DropReason::Martian)),
            Target::Unreachable | Target::TunLink => Err(IcmpError::NoRoute),
            Target::Rejected(rejection) => rejection.decision(),
        }
    }

    /// Decides on a packet for one of the NAT's addresses. `None` if it belongs to no flow and no port forward.
    #[inline(always)]
    pub(super) fn decide_inbound_nat(&mut self, packet: &mut IpView, meta: Metadata) -> Option<Decision> {
        let nat = self.nat.as_mut()?;
        let tuple = packet.flow_tuple()?;
        let key = inbound_key(packet, &tuple)?;
        if self.shard.count > 1
            && let Some(owner) = nat.shard_of(&key).and_then(|owner| self.shard.if_other(owner))
        {
            return Some(Ok(Verdict::HandOff(owner, ResumeAt::InboundNat)));
        }
        let inside = nat.find_inside(&key)?;
        let tunnel = nat.receiver(&inside, &self.fib)?;
        if let Origin::Tunnel(sender) = meta.origin
            && let hairpin = (Hairpin { sender, receiver: tunnel, key: &key, target: &inside })
            && let Err(reason) = hairpin.check(self.relays, &self.policies, nat)
        {
            return Some(Ok(Verdict::Drop(reason)));
        }
        if let Err(error) = meta.check_ttl_and_mtu(packet, self.tunnel_mtu) {
            return Some(Err(error));
        }
        nat.translate_inbound(packet, &tuple, inside, meta.now);
        packet.lower_ttl();
        Some(Ok(self.filter_into(packet, tunnel, meta)))
    }
}
