//! The fast path, for the commonest packets of either IP version: those between a port and a tunnel or between two
//! tunnels, and the tunnels' own datagrams. `lanegate-bench forward --frames 64 --features ...` measures it.
//!
//! VLANs, NAT, rules and rate limits do not take a packet off it, unless the packet opens a flow, must wait, needs
//! another worker's shard, or is neither TCP nor UDP under NAT or rules.
//!
//! It changes nothing until it has made all checks, and the slow path decides on all that it declines. A property test
//! compares the two paths.

mod policy;

use lanegate_packet::cache::prefetch;
use lanegate_packet::ethernet::{self, HEADER_LEN, VlanTag};
use lanegate_packet::flow_tuple::{Side, TransportAddress};
use lanegate_packet::ip::{self, ecn};
use lanegate_packet::simple_ip::{OuterHeaders, SimpleIp, SimpleIpv4, SimpleIpv6};
use lanegate_packet::transport::{TcpHeader, UDP_HEADER_LEN};
use lanegate_packet::tunnel::{Datagram, Inner, TunnelId};
use lanegate_packet::{Checksum, Frame, Path, Time, Via};
use zerocopy::FromBytes;

use super::underlay::Egress;
use crate::Router;
use crate::batch::Batch;
use crate::config::{Listener, Role};
use crate::fib::{AddressTable, CachedRoute, NextHop, address_table, mix, slot};
use crate::flows::{Direction, FlowKey};
use crate::nat::Translation;

/// The frame, unchanged, if the fast path leaves it to the slow path.
type Declined = Option<Frame>;

pub struct FastPath {
    pub is_enabled: bool,
    /// Hashes of the senders (address and UDP port) whose UDP checksum has been verified once. That is enough: the
    /// checksum only keeps a corrupted address from becoming a peer's endpoint, and the authentication tag covers the
    /// payload.
    verified_senders: AddressTable,
}

impl Default for FastPath {
    fn default() -> Self {
        Self { is_enabled: true, verified_senders: address_table() }
    }
}

impl FastPath {
    #[inline(always)]
    pub(super) fn prefetch_sender(&self, sender: TransportAddress) {
        prefetch(&self.verified_senders[slot(sender.address, sender.port)]);
    }

    #[inline(always)]
    fn verify_sender(&mut self, packet: &impl SimpleIp, port: u16, udp: &[u8]) -> bool {
        let (source, destination) = (packet.source(), packet.destination());
        let sender = mix(mix(0, (source.bits() >> 64) as u64) ^ u64::from(port) << 48, source.bits() as u64);
        let known = &mut self.verified_senders[slot(source, port)];
        if *known != sender && ip::transport_sum(source, destination, ip::UDP, udp).is_valid() {
            *known = sender;
        }
        *known == sender
    }
}

/// The port on which a frame has arrived, and the length of the frame's Ethernet header with any VLAN tag.
#[derive(Clone, Copy)]
struct Ingress {
    port: u16,
    header_len: usize,
}

#[inline(always)]
fn into_tunnel(tunnel: TunnelId, packet: &impl SimpleIp, mut frame: Frame, batch: &mut Batch) -> Declined {
    frame.truncate(packet.total_len());
    batch.to_encrypt.push(Inner { frame, tunnel, ecn: packet.class() & ecn::MASK });
    None
}

#[inline(always)]
fn flow_key(packet: &impl SimpleIp, direction: Direction) -> Option<FlowKey> {
    let (protocol, source, destination) = packet.flow_tuple()?;
    Some(match direction {
        Direction::FromPeer => FlowKey { inside: source, remote: destination, protocol },
        Direction::ToPeer => FlowKey { inside: destination, remote: source, protocol },
    })
}

#[inline(always)]
fn tcp_header<'a, P: SimpleIp>(packet: &P, bytes: &'a [u8]) -> Option<&'a TcpHeader> {
    (packet.protocol() == ip::TCP)
        .then(|| Some(TcpHeader::ref_from_prefix(&bytes[P::HEADER_LEN..]).ok()?.0))?
}

/// False if the packet may need an ICMP error, fragmenting or a clamped segment size.
#[inline(always)]
fn is_plain(packet: &impl SimpleIp, mtu: usize) -> bool {
    packet.ttl() > 1 && packet.total_len() <= mtu && !packet.may_be_syn()
}

impl Router {
    /// Must be called before each batch. Returns whether the fast path may be used.
    #[inline]
    pub(super) fn prepare_fast_path(&mut self) -> bool {
        // Without ports and relaying, the kernel routes every packet.
        let is_usable = self.fast_path.is_enabled && (self.relays || !self.ports.is_empty());
        if is_usable {
            self.route_cache.clear_if_stale();
        }
        is_usable
    }

    /// `last` holds the VLAN and the port of the device's last frame, as the next one is likely to have the same.
    #[inline(always)]
    pub(super) fn fast_from_device(
        &mut self,
        frame: Frame,
        device: usize,
        last: &mut (Option<u16>, Option<u16>),
        batch: &mut Batch,
    ) -> Declined {
        const TAGGED_LEN: usize = HEADER_LEN + size_of::<VlanTag>();
        let Some(header) = frame.first_chunk::<TAGGED_LEN>() else { return Some(frame) };
        let word = |at: usize| u16::from_be_bytes([header[at], header[at + 1]]);
        let (vlan, ethertype, header_len) = match word(HEADER_LEN - 2) {
            ethernet::VLAN => (Some(word(HEADER_LEN) & VlanTag::ID_MASK), word(TAGGED_LEN - 2), TAGGED_LEN),
            ethertype => (None, ethertype, HEADER_LEN),
        };
        if last.0 != vlan {
            *last = (vlan, self.port_of(device, vlan));
        }
        let is_for_us = |port: &u16| header[..6] == self.port(*port).device.mac.0 && header[6] & 1 == 0;
        let Some(port) = last.1.filter(is_for_us) else { return Some(frame) };
        match ethertype {
            ethernet::IPV4 => self.fast_from_port::<SimpleIpv4>(frame, Ingress { port, header_len }, batch),
            ethernet::IPV6 => self.fast_ipv6_from_port(frame, Ingress { port, header_len }, batch),
            _ => Some(frame),
        }
    }

    /// A function of its own for the same reason as [`Self::fast_ipv6_from_peer`].
    #[inline(never)]
    fn fast_ipv6_from_port(&mut self, frame: Frame, ingress: Ingress, batch: &mut Batch) -> Declined {
        self.fast_from_port::<SimpleIpv6>(frame, ingress, batch)
    }

    #[inline(always)]
    fn fast_from_port<P: SimpleIp>(
        &mut self,
        mut frame: Frame,
        ingress: Ingress,
        batch: &mut Batch,
    ) -> Declined {
        let Some(packet) = P::read(&frame[ingress.header_len..]) else { return Some(frame) };
        let route = self.route_cache.lookup(packet.destination(), &self.fib);
        let (bytes, now) = (&mut frame[ingress.header_len..], batch.context.now);
        let tunnel = if route != CachedRoute::LOCAL {
            route.tunnel().and_then(|tunnel| self.forward_from_lan(&packet, bytes, ingress.port, tunnel, now))
        } else if let Some(udp) = packet.as_udp_to(self.listen_ports.udp) {
            return self.fast_decapsulate(frame, &packet, udp, Via::Udp, ingress, batch);
        } else if self.is_for_listener(&packet) {
            return self.fast_from_listener(frame, &packet, ingress, batch);
        } else {
            self.forward_nat_reply(&packet, bytes, ingress.port, now)
        };
        let Some(tunnel) = tunnel else { return Some(frame) };
        frame.pull_front(ingress.header_len);
        into_tunnel(tunnel, &packet, frame, batch)
    }

    #[inline(always)]
    fn fast_decapsulate<P: SimpleIp>(
        &mut self,
        mut frame: Frame,
        packet: &P,
        (from, has_checksum): (u16, bool),
        via: Via,
        Ingress { port, header_len }: Ingress,
        batch: &mut Batch,
    ) -> Declined {
        let (udp_start, end) = (header_len + P::HEADER_LEN, header_len + packet.total_len());
        let is_intact = match (has_checksum, frame.checksum()) {
            (false, _) => !P::NEEDS_UDP_CHECKSUM,
            (true, Checksum::Verified) => true,
            (true, _) => self.fast_path.verify_sender(packet, from, &frame[udp_start..end]),
        };
        let (remote, local) = (packet.source(), packet.destination());
        if from == 0 || !remote.is_unicast() || !is_intact {
            return Some(frame);
        }
        frame.truncate(end);
        frame.pull_front(udp_start + UDP_HEADER_LEN);
        let path = Path { remote, local, link: self.port(port).link, port: from, via };
        batch.to_decrypt.push(Datagram { frame, path, class: packet.class() });
        None
    }

    /// Whether the packet has a listener's IP protocol or UDP port. It may still be the host's.
    #[inline(always)]
    fn is_for_listener(&self, packet: &impl SimpleIp) -> bool {
        self.listeners.table.iter().any(|listener| match *listener {
            Listener::Ip(protocol) => packet.protocol() == protocol,
            Listener::Udp(port) => {
                packet.flow_tuple().is_some_and(|(it, _, to)| (it, to.port) == (ip::UDP, port))
            }
        })
    }

    #[inline(always)]
    fn fast_from_listener<P: SimpleIp>(
        &mut self,
        mut frame: Frame,
        packet: &P,
        ingress: Ingress,
        batch: &mut Batch,
    ) -> Declined {
        let (start, end) = (ingress.header_len + P::HEADER_LEN, ingress.header_len + packet.total_len());
        let Some(via) = self.find_via(packet.protocol(), &frame[start..end]) else { return Some(frame) };
        if let Some(Listener::Udp(port)) = self.carrier(via) {
            let Some(udp) = packet.as_udp_to(port) else { return Some(frame) };
            return self.fast_decapsulate(frame, packet, udp, via, ingress, batch);
        }
        let (remote, local) = (packet.source(), packet.destination());
        if !remote.is_unicast() {
            return Some(frame);
        }
        frame.truncate(end);
        frame.pull_front(start);
        let path = Path { remote, local, link: self.port(ingress.port).link, port: 0, via };
        batch.to_decrypt.push(Datagram { frame, path, class: packet.class() });
        None
    }

    /// Lowers the TTL of a packet that may go from `port` into `tunnel`, and returns that tunnel.
    #[inline(always)]
    fn forward_from_lan(
        &mut self,
        packet: &impl SimpleIp,
        bytes: &mut [u8],
        port: u16,
        tunnel: TunnelId,
        now: Time,
    ) -> Option<TunnelId> {
        if self.port(port).config.role != Role::Inside
            || !is_plain(packet, self.tunnel_mtu)
            || !self.route_cache.is_behind_port(packet.source(), port, &self.fib)
        {
            return None;
        }
        let key = || flow_key(packet, Direction::ToPeer);
        self.record(self.check_policy(packet, key, tunnel, Direction::ToPeer, now)?, packet, bytes, now);
        packet.lower_ttl(bytes);
        Some(tunnel)
    }

    /// Translates a packet of a NAT flow or a port forward, lowers its TTL, and returns the tunnel that it goes into.
    #[inline(always)]
    fn forward_nat_reply(
        &mut self,
        packet: &impl SimpleIp,
        bytes: &mut [u8],
        port: u16,
        now: Time,
    ) -> Option<TunnelId> {
        let key = flow_key(packet, Direction::ToPeer).filter(|_| is_plain(packet, self.tunnel_mtu))?;
        let nat = self.nat.as_ref().filter(|nat| nat.translates_on(port))?;
        if (key.protocol, key.inside.port) == (ip::UDP, self.listen_ports.udp) {
            return None;
        }
        // No handoff is needed for a flow that is found here, as a flow is only ever in its own shard's table.
        let inside = nat.find_inside(&key)?;
        let tunnel = self.route_cache.lookup(inside.to.address, &self.fib).tunnel()?;
        if !nat.belongs_to(&inside, tunnel)
            || !self.route_cache.is_behind_port(packet.source(), port, &self.fib)
        {
            return None;
        }
        let translated = || Some(FlowKey { inside: inside.to, ..key });
        self.record(
            self.check_policy(packet, translated, tunnel, Direction::ToPeer, now)?,
            packet,
            bytes,
            now,
        );
        self.touch_nat_flow(&inside, packet, bytes, Direction::ToPeer, now);
        packet.translate(bytes, Side::Destination, inside.to, None);
        Some(tunnel)
    }

    #[inline(always)]
    pub(super) fn fast_from_tunnel(&mut self, frame: Frame, from: TunnelId, batch: &mut Batch) -> Declined {
        match frame.first().map(|first| first >> 4) {
            Some(4) => self.fast_from_peer::<SimpleIpv4>(frame, from, batch),
            _ => self.fast_ipv6_from_peer(frame, from, batch),
        }
    }

    /// A function of its own, as IPv6's long addresses would otherwise crowd IPv4's values out of the registers.
    #[inline(never)]
    fn fast_ipv6_from_peer(&mut self, frame: Frame, from: TunnelId, batch: &mut Batch) -> Declined {
        self.fast_from_peer::<SimpleIpv6>(frame, from, batch)
    }

    #[inline(always)]
    fn fast_from_peer<P: SimpleIp>(
        &mut self,
        mut frame: Frame,
        from: TunnelId,
        batch: &mut Batch,
    ) -> Declined {
        let Some(packet) = P::read(&frame) else { return Some(frame) };
        if self.route_cache.lookup(packet.source(), &self.fib) != CachedRoute::to_tunnel(from) {
            return Some(frame);
        }
        frame.set_checksum(Checksum::Unchecked);
        let (route, now) = (self.route_cache.lookup(packet.destination(), &self.fib), batch.context.now);
        let single = self.route_cache.next_hop(route).copied();
        let Some(hop) = single.or_else(|| self.cached_multipath_hop(route, &packet)) else {
            let to = route.tunnel().and_then(|to| self.relay(&packet, &mut frame, from, to, now));
            let Some(to) = to else { return Some(frame) };
            return into_tunnel(to, &packet, frame, batch);
        };
        let Some(mac) = self.forward_to_port(&packet, &mut frame, from, hop, now) else { return Some(frame) };
        frame.truncate(packet.total_len());
        self.port(hop.port).send_frame(frame, mac, P::ETHERTYPE, batch);
        None
    }

    /// Lowers the TTL of a packet that may go from one tunnel into another, and returns the second.
    #[inline(always)]
    fn relay(
        &mut self,
        packet: &impl SimpleIp,
        bytes: &mut [u8],
        from: TunnelId,
        to: TunnelId,
        now: Time,
    ) -> Option<TunnelId> {
        if !self.relays || to == from || !is_plain(packet, self.tunnel_mtu) {
            return None;
        }
        let check = |tunnel, direction| {
            self.check_policy(packet, || flow_key(packet, direction), tunnel, direction, now)
        };
        let (of_sender, of_receiver) = (check(from, Direction::FromPeer)?, check(to, Direction::ToPeer)?);
        self.record(of_sender, packet, bytes, now);
        self.record(of_receiver, packet, bytes, now);
        packet.lower_ttl(bytes);
        Some(to)
    }

    /// Lowers the TTL of a peer's packet that may leave by `hop`, translates it if that port has the NAT, and returns
    /// the next hop's MAC address.
    #[inline(always)]
    fn forward_to_port(
        &mut self,
        packet: &impl SimpleIp,
        bytes: &mut [u8],
        from: TunnelId,
        NextHop { port, via }: NextHop,
        now: Time,
    ) -> Option<ethernet::Mac> {
        let (config, key) = (&self.port(port).config, || flow_key(packet, Direction::FromPeer));
        let outside = match &self.nat {
            _ if !is_plain(packet, config.mtu) => return None,
            Some(nat) if nat.translates_on(port) => {
                let outside =
                    nat.find_outside(&key().filter(|_| self.shard.other_owner(from).is_none())?, from);
                Some(outside.filter(|outside| nat.may_leave_by(outside, port))?)
            }
            _ if config.role == Role::Inside => None,
            _ => return None,
        };
        let permission = self.check_policy(packet, key, from, Direction::FromPeer, now)?;
        // This check is the last, because it marks the neighbour as in use.
        let mac =
            self.ports[usize::from(port)].neighbours.resolve(via.unwrap_or(packet.destination()), now)?;
        self.record(permission, packet, bytes, now);
        match outside {
            None => packet.lower_ttl(bytes),
            Some(outside) => {
                self.touch_nat_flow(&outside, packet, bytes, Direction::FromPeer, now);
                let id = packet.may_fragment().then(|| self.ip_ids.next_v4());
                packet.translate(bytes, Side::Source, outside.to, id);
            }
        }
        Some(mac)
    }

    #[inline(always)]
    pub(super) fn fast_encapsulate<P: SimpleIp>(
        &mut self,
        mut frame: Frame,
        path: &Path,
        carrier: Listener,
        class: u8,
        egress: &Egress,
        batch: &mut Batch,
    ) -> Declined {
        let (port, from) = (&mut self.ports[usize::from(egress.port)], carrier.udp_port());
        let headers_len = P::HEADER_LEN + from.map_or(0, |_| UDP_HEADER_LEN);
        if headers_len + frame.len() > egress.mtu.min(u16::MAX.into()) {
            return Some(frame);
        }
        let mac = port.neighbours.resolve(egress.next_hop, batch.context.now);
        let Some(mac) = mac.filter(|_| frame.push_front(headers_len).is_some()) else { return Some(frame) };
        let headers = OuterHeaders {
            source: TransportAddress { address: egress.source, port: from.unwrap_or(0) },
            destination: TransportAddress { address: path.remote, port: path.port },
            class,
            id: self.ip_ids.next_v4(),
            is_offloaded: port.device.finishes_checksums && from.is_some(),
        };
        match carrier {
            Listener::Udp(_) => P::write_outer_headers(&headers, &mut frame),
            Listener::Ip(protocol) => P::write_outer_ip_header(&headers, protocol, &mut frame),
        }
        frame.set_checksum(if headers.is_offloaded { Checksum::Unfinished } else { Checksum::Unchecked });
        port.send_frame(frame, mac, P::ETHERTYPE, batch);
        None
    }

    #[inline(always)]
    fn touch_nat_flow(
        &mut self,
        translation: &Translation,
        packet: &impl SimpleIp,
        bytes: &[u8],
        direction: Direction,
        now: Time,
    ) {
        if let Some((nat, flow)) = self.nat.as_mut().zip(translation.flow) {
            nat.flows.touch(flow, tcp_header(packet, bytes), direction, now);
        }
    }
}
