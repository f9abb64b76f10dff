//! A DPDK port's *host link*: a TAP device by which the host uses the port as if it were a link of its own.

use std::time::Duration;

use lanegate_packet::ethernet::{self, EthernetHeader, Mac};
use lanegate_packet::ip::{self, IpView};
use lanegate_packet::{DropReason, Frame, TokenBucket};
use zerocopy::{FromBytes, IntoBytes};

use crate::Router;
use crate::batch::Batch;
use crate::fib::Target;
use crate::link::Port;
use crate::nat::inbound_key;

/// Each worker passes on 20,000 frames a second of each class. The kernel handles them on the worker's time.
const FRAME_COST: Duration = Duration::from_micros(50);
const FRAME_BURST: u32 = 1000;
const DHCP_SERVER_AND_CLIENT: (u16, u16) = (67, 68);

/// A flood of one class leaves room for the others.
#[derive(Default)]
pub struct HostLinkLimits {
    /// Packets whose TTL proves that they come from the link itself, as BFD's and NDP's do, and ARP.
    unrouted: TokenBucket,
    /// Packets that name a source on the link, as BGP's and OSPF's do.
    from_neighbours: TokenBucket,
    others: TokenBucket,
}

impl Port {
    /// `frame` has neither an Ethernet header nor a VLAN tag.
    pub(super) fn pass_to_host(&mut self, header: &EthernetHeader, mut frame: Frame, batch: &mut Batch) {
        let Some(device) = self.device.host_link else { return batch.discard(frame, DropReason::NotForUs) };
        let is_ip = [ethernet::IPV4, ethernet::IPV6].contains(&header.ethertype.get());
        let packet = IpView::parse(&mut frame).ok().filter(|_| is_ip).map(|it| (it.ttl(), it.source()));
        let is_on_link = |source: lanegate_packet::Address| {
            source.is_link_local() || self.config.addresses.iter().any(|subnet| subnet.contains(&source.ip()))
        };
        let limit = match packet {
            None if header.ethertype == ethernet::ARP => &mut self.host_link_limits.unrouted,
            Some((u8::MAX, _)) => &mut self.host_link_limits.unrouted,
            Some((_, source)) if is_on_link(source) => &mut self.host_link_limits.from_neighbours,
            _ => &mut self.host_link_limits.others,
        };
        if !limit.take(batch.context.now, FRAME_COST, FRAME_BURST) {
            return batch.discard(frame, DropReason::Overload);
        }
        match frame.push_front(ethernet::HEADER_LEN) {
            Some(room) => room.copy_from_slice(header.as_bytes()),
            None => return batch.discard(frame, DropReason::NoBuffer),
        }
        batch.to_devices[device].push(frame);
    }

    /// A packet for none of the host's addresses goes as a broadcast, which the kernel never forwards.
    pub(super) fn pass_packet_to_host(
        &mut self,
        sender: Mac,
        has_own_address: bool,
        frame: Frame,
        batch: &mut Batch,
    ) {
        let ethertype =
            if frame.first().is_some_and(|it| it >> 4 == 4) { ethernet::IPV4 } else { ethernet::IPV6 };
        let destination = if has_own_address { self.device.mac } else { Mac::BROADCAST };
        let header = EthernetHeader { destination, source: sender, ethertype: ethertype.into() };
        self.pass_to_host(&header, frame, batch);
    }

    /// For a frame that is not unicast IP. Of unicast frames only ARP passes: another might hide IP behind a VLAN tag,
    /// and the kernel would forward that.
    pub(super) fn is_for_host_link(&self, header: &EthernetHeader) -> bool {
        let is_arp = header.destination == self.device.mac && header.ethertype == ethernet::ARP;
        self.device.host_link.is_some() && (header.destination.is_group() || is_arp)
    }

    pub(super) fn send_for_host(&self, mut frame: Frame, batch: &mut Batch) {
        let Ok((header, _)) = EthernetHeader::read_from_prefix(&frame) else {
            return batch.discard(frame, DropReason::Malformed);
        };
        frame.pull_front(ethernet::HEADER_LEN);
        self.send_frame(frame, header.destination, header.ethertype.get(), batch);
    }
}

impl Router {
    /// Whether a unicast packet on a port with a host link is the host's, unless it is a tunnel's datagram.
    pub(super) fn is_addressed_to_host(&self, packet: &mut IpView) -> bool {
        let (destination, tuple) = (packet.destination(), packet.flow_tuple());
        if let Some(nat) = self.nat.as_ref().filter(|nat| nat.owns(destination)) {
            let key = tuple.filter(|it| matches!(it.upper.protocol, ip::TCP | ip::UDP));
            return !key.and_then(|tuple| inbound_key(packet, &tuple)).is_some_and(|key| nat.reserves(&key));
        }
        // A DHCP reply goes to an address that the host does not have yet.
        let is_dhcp = tuple.is_some_and(|it| {
            it.upper.protocol == ip::UDP && (it.source.port, it.destination.port) == DHCP_SERVER_AND_CLIENT
        });
        !destination.is_routable()
            || self.policies.own_addresses.contains(destination)
            || (is_dhcp && !matches!(self.fib.lookup(destination), Target::Tunnel(_) | Target::TunLink))
    }
}
