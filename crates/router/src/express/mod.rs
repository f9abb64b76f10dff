//! A short cut for the commonest packets: plain IPv4 between a port and a tunnel, and the carrier's.
//!
//! It never refuses a packet. Whatever it is not sure of takes the general way, untouched, and the tests hold
//! the two ways against each other. `lanegate-bench forward --frames 64` shows what it saves.

mod nat;

use lanegate_packet::ethernet::{HEADER_LEN, MIN_FRAME_LEN};
use lanegate_packet::ip::{self, V4_HEADER_LEN, ecn};
use lanegate_packet::simple_ipv4::{OUTER_HEADERS_LEN, OuterHeaders, SimpleIpv4, write_link_header};
use lanegate_packet::tunnel::{Datagram, Inner, TunnelId};
use lanegate_packet::{Address, Checksum, Frame, Path, Time, Via};

use crate::Router;
use crate::carrier::Exit;
use crate::config::Role;
use crate::routes::{Hop, Routes};

/// Neighbouring addresses get neighbouring slots, so a subnet in use stays in the CPU's cache.
#[inline(always)]
fn slot(address: u32, salt: u16) -> usize {
    usize::from(
        (address as u16).wrapping_add(((address >> 16) as u16).wrapping_mul(0x9e37)).wrapping_add(salt),
    )
}

/// What the routes say of an address: a tunnel's number below [`PORT`], a way's number above it.
type Lead = u32;
const PORT: Lead = 1 << 30;
const LOCAL: Lead = u32::MAX - 1;
const OTHER: Lead = u32::MAX;
const MAX_WAYS: usize = 64;

/// Out of a port.
#[derive(Clone, Copy, PartialEq)]
struct Way {
    port: u16,
    via: Option<Address>,
}

pub struct Express {
    pub is_on: bool,
    /// A direct table in front of the routes: in each slot an address and its lead, or zero.
    leads: Box<[u64; 1 << 16]>,
    are_leads_stale: bool,
    ways: Vec<Way>,
    /// Senders of datagrams that had a right checksum. That check only keeps a peer from roaming to a damaged
    /// address, as the tunnel's tag covers the rest. So once is enough.
    intact_senders: Box<[u64; 1 << 16]>,
}

/// Untouched pages cost nothing.
fn table() -> Box<[u64; 1 << 16]> {
    vec![0; 1 << 16].try_into().expect("it has that length")
}

impl Default for Express {
    fn default() -> Self {
        Self {
            is_on: true,
            leads: table(),
            are_leads_stale: false,
            ways: Vec::new(),
            intact_senders: table(),
        }
    }
}

impl Express {
    pub fn forget_routes(&mut self) {
        self.are_leads_stale = true;
    }

    /// Call it before each batch.
    #[inline]
    pub fn is_ready(&mut self) -> bool {
        if std::mem::take(&mut self.are_leads_stale) {
            (self.leads, self.ways) = (table(), Vec::new());
        }
        self.is_on
    }

    #[inline(always)]
    fn lead(&mut self, address: u32, routes: &Routes) -> Lead {
        let known = self.leads[slot(address, 0)];
        if (known >> 32) as u32 == address && address != 0 {
            known as u32
        } else {
            self.learn(address, routes)
        }
    }

    #[cold]
    fn learn(&mut self, bits: u32, routes: &Routes) -> Lead {
        let address = Address::v4(bits);
        let lead = match routes.inner(address) {
            _ if !address.is_routable() => OTHER,
            Hop::Tunnel(tunnel) if tunnel.0 < PORT => tunnel.0,
            Hop::Local => LOCAL,
            Hop::Port { port, via, .. } => match self.ways.iter().position(|way| *way == Way { port, via }) {
                Some(known) => PORT + known as u32,
                None if self.ways.len() == MAX_WAYS => OTHER,
                None => {
                    self.ways.push(Way { port, via });
                    PORT + self.ways.len() as u32 - 1
                }
            },
            _ => OTHER,
        };
        self.leads[slot(bits, 0)] = u64::from(bits) << 32 | u64::from(lead);
        lead
    }

    #[inline(always)]
    fn way(&self, lead: Lead) -> Option<&Way> {
        self.ways.get(lead.wrapping_sub(PORT) as usize)
    }

    #[inline(always)]
    fn is_intact(&mut self, packet: &SimpleIpv4, port: u16, udp: &[u8]) -> bool {
        let (source, destination) = (packet.source(), packet.destination());
        let (sender, known) =
            (u64::from(source) << 16 | u64::from(port), &mut self.intact_senders[slot(source, port)]);
        if *known != sender
            && ip::transport_sum(Address::v4(source), Address::v4(destination), ip::UDP, udp).is_valid()
        {
            *known = sender;
        }
        *known == sender
    }
}

/// Each returns the frame that it has not taken.
impl Router {
    #[inline(always)]
    pub(crate) fn hurry_from_port(&mut self, mut frame: Frame, port: usize, now: Time) -> Option<Frame> {
        let interface = &self.ports[port];
        let Some(packet) = SimpleIpv4::read_frame(&frame, interface.device.mac) else { return Some(frame) };
        let (lead, len) = (self.express.lead(packet.destination(), &self.routes), packet.total_len());
        if lead == LOCAL {
            let Some((from, has_checksum)) = packet.as_udp_to(self.own_ports.udp) else {
                let Some(tunnel) = self.hurry_destination(&packet, &mut frame[HEADER_LEN..], port, now)
                else {
                    return Some(frame);
                };
                frame.pull_front(HEADER_LEN);
                return self.hurry_into(tunnel, &packet, frame);
            };
            let (remote, local) = (Address::v4(packet.source()), Address::v4(packet.destination()));
            let is_vouched_for = !has_checksum || frame.checksum() == Checksum::Verified;
            let udp = &frame[HEADER_LEN + V4_HEADER_LEN..HEADER_LEN + len];
            if from == 0
                || !remote.is_unicast()
                || !(is_vouched_for || self.express.is_intact(&packet, from, udp))
            {
                return Some(frame);
            }
            frame.truncate(HEADER_LEN + len);
            frame.pull_front(OUTER_HEADERS_LEN);
            let path = Path { remote, local, link: interface.link, port: from, via: Via::Udp };
            self.received.push(Datagram { frame, path, class: packet.class() });
            return None;
        }
        if lead >= PORT || interface.config.role != Role::Inside || !self.may_hurry(&packet, self.tunnel_mtu)
        {
            return Some(frame);
        }
        let back = self.express.lead(packet.source(), &self.routes);
        if self.express.way(back).is_none_or(|way| usize::from(way.port) != port) {
            return Some(frame);
        }
        frame.pull_front(HEADER_LEN);
        packet.lower_ttl(&mut frame);
        self.hurry_into(TunnelId(lead), &packet, frame)
    }

    #[inline(always)]
    fn may_hurry(&self, packet: &SimpleIpv4, mtu: usize) -> bool {
        packet.ttl() > 1 && packet.total_len() <= mtu && !packet.may_be_syn() && !self.policies.is_active()
    }

    #[inline(always)]
    fn hurry_into(&mut self, tunnel: TunnelId, packet: &SimpleIpv4, mut frame: Frame) -> Option<Frame> {
        frame.truncate(packet.total_len());
        self.to_tunnels.push(Inner { frame, tunnel, ecn: packet.class() & ecn::MASK });
        None
    }

    #[inline(always)]
    pub(crate) fn hurry_from_tunnel(
        &mut self,
        mut frame: Frame,
        tunnel: TunnelId,
        now: Time,
    ) -> Option<Frame> {
        let Some(packet) = SimpleIpv4::read(&frame) else { return Some(frame) };
        if self.express.lead(packet.source(), &self.routes) != tunnel.0 {
            return Some(frame);
        }
        frame.set_checksum(Checksum::Unchecked);
        let lead = self.express.lead(packet.destination(), &self.routes);
        let Some(&Way { port, via }) = self.express.way(lead) else {
            if !(self.relays && lead < PORT && lead != tunnel.0 && self.may_hurry(&packet, self.tunnel_mtu)) {
                return Some(frame);
            }
            packet.lower_ttl(&mut frame);
            return self.hurry_into(TunnelId(lead), &packet, frame);
        };
        let config = &self.ports[usize::from(port)].config;
        let is_translated = self.nat.as_ref().is_some_and(|nat| nat.config.port == port);
        let is_plain = (is_translated || config.role == Role::Inside)
            && config.vlan.is_none()
            && packet.total_len() >= MIN_FRAME_LEN - HEADER_LEN;
        if !is_plain || !self.may_hurry(&packet, config.mtu) {
            return Some(frame);
        }
        let interface = &mut self.ports[usize::from(port)];
        let next_hop = via.unwrap_or(Address::v4(packet.destination()));
        let Some(mac) = interface.neighbours.resolve(next_hop, now) else { return Some(frame) };
        let Some(header) = frame.push_front(HEADER_LEN) else { return Some(frame) };
        write_link_header(header, mac, interface.device.mac);
        if !is_translated {
            packet.lower_ttl(&mut frame[HEADER_LEN..]);
        } else if self.hurry_source(&packet, &mut frame[HEADER_LEN..], tunnel, now).is_none() {
            frame.pull_front(HEADER_LEN);
            return Some(frame);
        }
        frame.truncate(HEADER_LEN + packet.total_len());
        self.ports[usize::from(port)].outgoing.push(frame);
        None
    }

    #[inline(always)]
    pub(crate) fn hurry_out(
        &mut self,
        mut frame: Frame,
        path: &Path,
        class: u8,
        exit: &Exit,
        now: Time,
    ) -> Option<Frame> {
        let (interface, len) = (&mut self.ports[exit.port], frame.len());
        let fits =
            (MIN_FRAME_LEN..=HEADER_LEN + exit.mtu.min(u16::MAX.into())).contains(&(OUTER_HEADERS_LEN + len));
        if !fits || !path.remote.is_v4() || interface.config.vlan.is_some() {
            return Some(frame);
        }
        let Some(mac) = interface.neighbours.resolve(exit.next_hop, now) else { return Some(frame) };
        let Some(headers) = frame.push_front(OUTER_HEADERS_LEN) else { return Some(frame) };
        self.next_id = self.next_id.wrapping_add(self.id_step);
        let envelope = OuterHeaders {
            source: (exit.source.low_bits(), self.own_ports.udp),
            destination: (path.remote.low_bits(), path.port),
            class,
            id: self.next_id,
            is_offloaded: interface.device.finishes_checksums,
        };
        write_link_header(headers, mac, interface.device.mac);
        envelope.write(&mut headers[HEADER_LEN..], len as u16);
        frame.set_checksum(if envelope.is_offloaded { Checksum::Unfinished } else { Checksum::Unchecked });
        interface.outgoing.push(frame);
        None
    }
}
