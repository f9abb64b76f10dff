//! The fast path, for the commonest packets: untagged IPv4 without options between a port and a tunnel, with or
//! without an existing NAT flow, and the tunnel's own datagrams. `lanegate-bench forward --frames 64` measures it.
//!
//! It never drops a packet: the slow path decides on all that it declines. A property test compares the two paths.

use lanegate_packet::ethernet::{HEADER_LEN, MIN_FRAME_LEN};
use lanegate_packet::flow_tuple::Side;
use lanegate_packet::ip::{self, V4_HEADER_LEN, ecn};
use lanegate_packet::simple_ipv4::{OUTER_HEADERS_LEN, OuterHeaders, SimpleIpv4, write_link_header};
use lanegate_packet::transport::TcpHeader;
use lanegate_packet::tunnel::{Datagram, Inner, TunnelId};
use lanegate_packet::{Address, Checksum, Frame, Path, Time, Via};
use zerocopy::FromBytes;

use super::underlay::Egress;
use crate::Router;
use crate::batch::Batch;
use crate::config::Role;
use crate::fib::{AddressTable, CachedRoute, NextHop, address_table, slot};
use crate::flows::{Direction, FlowKey};

/// The frame, unchanged, if the fast path leaves it to the slow path.
type Declined = Option<Frame>;

pub struct FastPath {
    pub is_enabled: bool,
    /// The senders (address and UDP port) whose UDP checksum has been verified once. That is enough: the checksum only
    /// keeps a corrupted address from becoming a peer's endpoint, and the authentication tag covers the payload.
    verified_senders: AddressTable,
}

impl Default for FastPath {
    fn default() -> Self {
        Self { is_enabled: true, verified_senders: address_table() }
    }
}

impl FastPath {
    #[inline(always)]
    fn verify_sender(&mut self, packet: &SimpleIpv4, port: u16, udp: &[u8]) -> bool {
        let (source, destination) = (packet.source(), packet.destination());
        let sender = u64::from(source) << 16 | u64::from(port);
        let known = &mut self.verified_senders[slot(source, port)];
        if *known != sender
            && ip::transport_sum(Address::v4(source), Address::v4(destination), ip::UDP, udp).is_valid()
        {
            *known = sender;
        }
        *known == sender
    }
}

#[inline(always)]
fn into_tunnel(tunnel: TunnelId, packet: &SimpleIpv4, mut frame: Frame, batch: &mut Batch) -> Declined {
    frame.truncate(packet.total_len());
    batch.to_encrypt.push(Inner { frame, tunnel, ecn: packet.class() & ecn::MASK });
    None
}

#[inline(always)]
fn tcp_header<'a>(key: &FlowKey, bytes: &'a [u8]) -> Option<&'a TcpHeader> {
    (key.protocol == ip::TCP).then(|| Some(TcpHeader::ref_from_prefix(&bytes[V4_HEADER_LEN..]).ok()?.0))?
}

impl Router {
    /// Must be called before each batch. Returns whether the fast path may be used.
    #[inline]
    pub(super) fn prepare_fast_path(&mut self) -> bool {
        self.route_cache.clear_if_stale();
        self.fast_path.is_enabled
    }

    /// False if the packet may need an ICMP error, fragmenting, a clamped segment size or a policy's decision.
    #[inline(always)]
    fn fits_fast_path(&self, packet: &SimpleIpv4, mtu: usize) -> bool {
        packet.ttl() > 1 && packet.total_len() <= mtu && !packet.may_be_syn() && !self.policies.is_active()
    }

    #[inline(always)]
    pub(super) fn fast_from_port(&mut self, mut frame: Frame, index: u16, batch: &mut Batch) -> Declined {
        let port = &self.ports[usize::from(index)];
        let Some(packet) = SimpleIpv4::read_frame(&frame, port.device.mac) else { return Some(frame) };
        let route = self.route_cache.lookup(packet.destination(), &self.fib);
        if route == CachedRoute::LOCAL {
            let Some((from, has_checksum)) = packet.as_udp_to(self.listen_ports.udp) else {
                let translated = self.nat_reply(&packet, &mut frame[HEADER_LEN..], index, batch.context.now);
                let Some(tunnel) = translated else { return Some(frame) };
                frame.pull_front(HEADER_LEN);
                return into_tunnel(tunnel, &packet, frame, batch);
            };
            let (remote, local) = (Address::v4(packet.source()), Address::v4(packet.destination()));
            let needs_no_check = !has_checksum || frame.checksum() == Checksum::Verified;
            let end = HEADER_LEN + packet.total_len();
            let udp = &frame[HEADER_LEN + V4_HEADER_LEN..end];
            if from == 0
                || !remote.is_unicast()
                || !(needs_no_check || self.fast_path.verify_sender(&packet, from, udp))
            {
                return Some(frame);
            }
            frame.truncate(end);
            frame.pull_front(OUTER_HEADERS_LEN);
            let path = Path { remote, local, link: port.link, port: from, via: Via::Udp };
            batch.to_decrypt.push(Datagram { frame, path, class: packet.class() });
            return None;
        }
        let Some(tunnel) = route.tunnel() else { return Some(frame) };
        if port.config.role != Role::Inside
            || !self.fits_fast_path(&packet, self.tunnel_mtu)
            || !self.route_cache.is_behind_port(packet.source(), index, &self.fib)
        {
            return Some(frame);
        }
        frame.pull_front(HEADER_LEN);
        packet.lower_ttl(&mut frame);
        into_tunnel(tunnel, &packet, frame, batch)
    }

    #[inline(always)]
    pub(super) fn fast_from_tunnel(
        &mut self,
        mut frame: Frame,
        from: TunnelId,
        batch: &mut Batch,
    ) -> Declined {
        let Some(packet) = SimpleIpv4::read(&frame) else { return Some(frame) };
        if self.route_cache.lookup(packet.source(), &self.fib) != CachedRoute::to_tunnel(from) {
            return Some(frame);
        }
        frame.set_checksum(Checksum::Unchecked);
        let route = self.route_cache.lookup(packet.destination(), &self.fib);
        let single = self.route_cache.next_hop(route).copied();
        let Some(NextHop { port: index, via }) = single.or_else(|| self.cached_multipath_hop(route, &packet))
        else {
            let may_relay = self.relays && self.fits_fast_path(&packet, self.tunnel_mtu);
            let Some(to) = route.tunnel().filter(|to| may_relay && *to != from) else { return Some(frame) };
            packet.lower_ttl(&mut frame);
            return into_tunnel(to, &packet, frame, batch);
        };
        let config = &self.port(index).config;
        let needs_nat = self.nat.as_ref().is_some_and(|nat| nat.config.port == index);
        let needs_tag_or_padding = config.vlan.is_some() || packet.total_len() < MIN_FRAME_LEN - HEADER_LEN;
        let may_leave = needs_nat || config.role == Role::Inside;
        if !may_leave || needs_tag_or_padding || !self.fits_fast_path(&packet, config.mtu) {
            return Some(frame);
        }
        let (port, now) = (&mut self.ports[usize::from(index)], batch.context.now);
        let next_hop = via.unwrap_or(Address::v4(packet.destination()));
        let Some(mac) = port.neighbours.resolve(next_hop, now) else { return Some(frame) };
        let Some(header) = frame.push_front(HEADER_LEN) else { return Some(frame) };
        write_link_header(header, mac, port.device.mac);
        let device = port.device.index;
        if !needs_nat {
            packet.lower_ttl(&mut frame[HEADER_LEN..]);
        } else if self.nat_source(&packet, &mut frame[HEADER_LEN..], from, now).is_none() {
            frame.pull_front(HEADER_LEN);
            return Some(frame);
        }
        frame.truncate(HEADER_LEN + packet.total_len());
        batch.to_devices[device].push(frame);
        None
    }

    #[inline(always)]
    pub(super) fn fast_encapsulate(
        &mut self,
        mut frame: Frame,
        path: &Path,
        class: u8,
        egress: &Egress,
        batch: &mut Batch,
    ) -> Declined {
        let (port, len) = (&mut self.ports[usize::from(egress.port)], frame.len());
        let frame_lens = MIN_FRAME_LEN..=HEADER_LEN + egress.mtu.min(u16::MAX.into());
        if !frame_lens.contains(&(OUTER_HEADERS_LEN + len))
            || !path.remote.is_v4()
            || port.config.vlan.is_some()
        {
            return Some(frame);
        }
        let Some(mac) = port.neighbours.resolve(egress.next_hop, batch.context.now) else {
            return Some(frame);
        };
        let Some(room) = frame.push_front(OUTER_HEADERS_LEN) else { return Some(frame) };
        let headers = OuterHeaders {
            source: (egress.source.low_bits(), self.listen_ports.udp),
            destination: (path.remote.low_bits(), path.port),
            class,
            id: self.ip_ids.next_v4(),
            is_offloaded: port.device.finishes_checksums,
        };
        write_link_header(room, mac, port.device.mac);
        headers.write(&mut room[HEADER_LEN..], len as u16);
        frame.set_checksum(if headers.is_offloaded { Checksum::Unfinished } else { Checksum::Unchecked });
        batch.to_devices[port.device.index].push(frame);
        None
    }

    /// Translates the source of a peer's TCP or UDP packet and lowers its TTL, or returns `None` with nothing changed.
    #[inline(always)]
    fn nat_source(&mut self, packet: &SimpleIpv4, bytes: &mut [u8], from: TunnelId, now: Time) -> Option<()> {
        let (protocol, inside, remote) =
            packet.flow_tuple().filter(|_| self.shard.other_owner(from).is_none())?;
        let (nat, key) = (self.nat.as_mut()?, FlowKey { inside, remote, protocol });
        let outside = nat.find_flow(&key, from)?;
        nat.flows.touch(outside.flow?, tcp_header(&key, bytes), Direction::FromPeer, now);
        let id = packet.may_fragment().then(|| self.ip_ids.next_v4());
        packet.translate(bytes, Side::Source, outside.to, id);
        Some(())
    }

    /// As `nat_source`, for the destination of a reply to a NAT flow. Returns the tunnel that the reply goes into.
    #[inline(always)]
    fn nat_reply(&mut self, packet: &SimpleIpv4, bytes: &mut [u8], port: u16, now: Time) -> Option<TunnelId> {
        let (protocol, remote, outside) =
            packet.flow_tuple().filter(|_| self.fits_fast_path(packet, self.tunnel_mtu))?;
        let nat = self.nat.as_mut().filter(|nat| nat.config.port == port)?;
        let key = FlowKey { inside: outside, remote, protocol };
        if (protocol, outside.port) == (ip::UDP, self.listen_ports.udp) || !nat.owns(outside.address) {
            return None;
        }
        // No handoff is needed for a flow that is found here, as a flow is only ever in its own shard's table.
        let inside = nat.find_inside(&key)?;
        let flow =
            inside.flow.filter(|_| self.route_cache.is_behind_port(packet.source(), port, &self.fib))?;
        let tunnel = self.route_cache.lookup(inside.to.address.low_bits(), &self.fib).tunnel();
        let tunnel = tunnel.filter(|tunnel| nat.belongs_to(&inside, *tunnel))?;
        nat.flows.touch(flow, tcp_header(&key, bytes), Direction::ToPeer, now);
        packet.translate(bytes, Side::Destination, inside.to, None);
        Some(tunnel)
    }
}
