//! The underlay on bypass ports: removes and adds the outer IP and UDP headers, and routes the outer packets.

use std::ops::Range;

use lanegate_packet::checksum::Sum;
use lanegate_packet::flow_tuple::{FlowTuple, TransportAddress};
use lanegate_packet::ip::{self, IpHeader, IpView};
use lanegate_packet::simple_ip::{SimpleIpv4, SimpleIpv6};
use lanegate_packet::transport::{UDP_HEADER_LEN, UdpHeader};
use lanegate_packet::tunnel::Datagram;
use lanegate_packet::{Address, Checksum, DropReason, Frame, Path, Time, Via};
use zerocopy::{FromBytes, IntoBytes};

use super::Verdict;
use crate::Router;
use crate::batch::Batch;
use crate::config::Listener;
use crate::fib::{NextHop, Target};
use crate::link::Port;

/// A tunnel datagram that is still inside its IP packet.
pub(super) struct FoundDatagram {
    payload: Range<usize>,
    path: Path,
    class: u8,
}

impl FoundDatagram {
    #[inline]
    pub fn decapsulate(self, mut frame: Frame) -> Datagram {
        frame.truncate(self.payload.end);
        frame.pull_front(self.payload.start);
        Datagram { frame, path: self.path, class: self.class }
    }
}

/// The result of routing an outer packet.
#[derive(Clone, Copy)]
pub(super) struct Egress {
    pub port: u16,
    pub source: Address,
    pub next_hop: Address,
    pub mtu: usize,
}

/// The kernel's UDP socket has the listening port, so a listener's datagram cannot go by it.
#[inline(never)]
fn leave_to_kernel(datagram: Datagram, batch: &mut Batch) {
    match datagram.path.via {
        Via::Listener(_) => batch.context.sink.discard_datagram(datagram, DropReason::NoRoute),
        _ => batch.to_udp_socket.push(datagram),
    }
}

impl Router {
    /// The IP protocol or the UDP port of ours that carries a path. `None` for TCP, and for a listener that is gone.
    #[inline(always)]
    pub(super) fn carrier(&self, via: Via) -> Option<Listener> {
        match via {
            Via::Udp => Some(Listener::Udp(self.listen_ports.udp)),
            Via::Listener(position) => self.listeners.get(position),
            Via::AcceptedTcp | Via::DialedTcp => None,
        }
    }

    /// By which way an unfragmented packet carries a tunnel's datagram, if it does and is for us.
    #[inline(always)]
    pub(super) fn find_via(&self, protocol: u8, payload: &[u8]) -> Option<Via> {
        if protocol != ip::UDP {
            return self.listeners.find(Listener::Ip(protocol), payload).map(Via::Listener);
        }
        let (udp, datagram) = UdpHeader::ref_from_prefix(payload).ok()?;
        if udp.destination == self.listen_ports.udp {
            return Some(Via::Udp);
        }
        self.listeners.find(Listener::Udp(udp.destination.get()), datagram).map(Via::Listener)
    }

    /// `None` unless the packet is for the listening port or a listener, at one of the ports' addresses.
    #[inline(always)]
    pub(super) fn find_datagram(
        &self,
        packet: &IpView,
        checksum: Checksum,
        port: u16,
    ) -> Option<Result<FoundDatagram, DropReason>> {
        let upper = packet.upper().filter(|upper| upper.fragment.is_none())?;
        let via = self.find_via(upper.protocol, packet.payload(&upper))?;
        let (remote, local) = (packet.source(), packet.destination());
        if !(self.port(port).owns(local) || self.fib.lookup(local) == Target::Local) {
            return None;
        }
        let path = Path { remote, local, link: self.port(port).link, port: 0, via };
        if upper.protocol != ip::UDP {
            let found =
                FoundDatagram { payload: upper.offset..packet.total_len(), path, class: packet.class() };
            return Some(if remote.is_unicast() { Ok(found) } else { Err(DropReason::Martian) });
        }
        let (udp, _) = UdpHeader::ref_from_prefix(packet.payload(&upper)).ok()?;
        let Some(datagram) =
            packet.payload(&upper).get(..udp.len.get().into()).filter(|it| it.len() >= UDP_HEADER_LEN)
        else {
            return Some(Err(DropReason::Malformed));
        };
        // The authentication tag does not cover the outer addresses, and the peer's endpoint is learned from them.
        let is_intact = match (udp.checksum.get(), checksum) {
            (0, _) => packet.is_v4(),
            (_, Checksum::Verified) => true,
            _ => ip::transport_sum(remote, local, ip::UDP, datagram).is_valid(),
        };
        if !is_intact {
            return Some(Err(DropReason::BadChecksum));
        }
        if !remote.is_unicast() || udp.source == 0 {
            return Some(Err(DropReason::Martian));
        }
        let path = Path { port: udp.source.get(), ..path };
        let payload = upper.offset + UDP_HEADER_LEN..upper.offset + datagram.len();
        Some(Ok(FoundDatagram { payload, path, class: packet.class() }))
    }

    /// Routes an outer packet: by the port on which the peer was last heard if that has a route back, else by the best
    /// route. A mirrored port gets that preference only for a link-local peer, since the kernel goes by routes alone.
    #[inline(always)]
    fn egress_for(&mut self, path: &Path, now: Time) -> Option<Egress> {
        let remote = TransportAddress { address: path.remote, port: path.port };
        let path_mtu = self.path_mtus.before_sending(remote, now).unwrap_or(usize::MAX);
        let by_hop = |port: &Port, next_hop: Address| {
            let is_on_subnet = !next_hop.is_link_local() && next_hop.is_v4() == path.remote.is_v4();
            let source = match path.local {
                Address::UNSPECIFIED => {
                    port.address_for(if is_on_subnet { next_hop } else { path.remote })?
                }
                sticky => sticky,
            };
            Some(Egress { port: port.index, source, next_hop, mtu: port.config.mtu.min(path_mtu) })
        };
        let is_scoped = path.remote.is_link_local();
        let heard_on = self.ports.iter().find(|it| it.link == path.link && (is_scoped || !it.is_mirrored()));
        heard_on.and_then(|port| by_hop(port, port.next_hop(path.remote)?)).or_else(|| {
            let NextHop { port, via } = self.underlay_hop(path)?;
            let port = self.ports.get(usize::from(port)).filter(|port| !(is_scoped && port.is_mirrored()))?;
            by_hop(port, via.filter(|_| !is_scoped).unwrap_or(path.remote))
        })
    }

    /// Whether the path leaves by a DPDK port, which the kernel's TCP sockets cannot use.
    pub fn bypasses_kernel(&mut self, path: &Path, now: Time) -> bool {
        self.egress_for(path, now).is_some_and(|egress| !self.port(egress.port).is_mirrored())
    }

    /// Our source address on `path`, and that path's MTU.
    pub fn source_and_mtu(&mut self, path: &Path, now: Time) -> Option<(Address, usize)> {
        self.egress_for(path, now).map(|egress| (egress.source, egress.mtu))
    }

    /// Routes the IP packets that our own TCP stack sends.
    pub fn route_tcp_segments(&mut self, frames: &mut Vec<Frame>, batch: &mut Batch) {
        for mut frame in frames.drain(..) {
            let tuple = IpView::parse(&mut frame).ok().and_then(|mut packet| {
                // As for UDP, IPv4 routers may fragment the packet, so we need no path MTU discovery there.
                packet.allow_fragments(self.ip_ids.next_v4());
                packet.flow_tuple()
            });
            let path = tuple.map(|FlowTuple { source: from, destination: to, .. }| {
                let link = self.ports.iter().find(|port| port.owns(from.address)).map_or(0, |it| it.link);
                Path { remote: to.address, local: from.address, link, port: to.port, via: Via::AcceptedTcp }
            });
            match path.and_then(|path| self.egress_for(&path, batch.context.now)) {
                Some(egress) => self.enqueue_outer(frame, egress, batch),
                None => batch.discard(frame, DropReason::NoRoute),
            }
        }
    }

    /// Puts UDP, IP and Ethernet headers in front of each datagram. One that no port has a route for stays as it is,
    /// and is queued for the kernel's socket, unless it is a listener's.
    pub fn encapsulate_udp(&mut self, datagrams: &mut Vec<Datagram>, batch: &mut Batch) {
        if self.ports.is_empty() && self.listeners.table.is_empty() {
            return batch.to_udp_socket.append(datagrams);
        }
        let has_fast_path = self.fast_path.is_enabled;
        let has_rules = self.fib.mirror.rules.underlay.is_some();
        let mut last_lookup: Option<(Path, Option<Egress>)> = None;
        for Datagram { frame, path, class } in datagrams.drain(..) {
            // The transport matters only to IPv6's path MTU discovery, and to routing rules.
            let has_same_route = |known: &Path| {
                (known.remote, known.local, known.link) == (path.remote, path.local, path.link)
                    && ((path.remote.is_v4() && !has_rules)
                        || (known.port, known.via) == (path.port, path.via))
            };
            let egress = match &last_lookup {
                Some((known, egress)) if has_same_route(known) => egress,
                _ => &last_lookup.insert((path, self.egress_for(&{ path }, batch.context.now))).1,
            };
            let Some(egress) = egress else {
                leave_to_kernel(Datagram { frame, path, class }, batch);
                continue;
            };
            // Each arm gets its own copy of the fast path, so the listening port's pays nothing for the listeners.
            let declined = match path.via {
                _ if !has_fast_path => Some(frame),
                Via::Udp => self.try_encapsulate(
                    frame,
                    &path,
                    Listener::Udp(self.listen_ports.udp),
                    class,
                    egress,
                    batch,
                ),
                via => match self.carrier(via) {
                    Some(carrier) => self.try_encapsulate(frame, &path, carrier, class, egress, batch),
                    None => Some(frame),
                },
            };
            if let Some(frame) = declined {
                self.slow_encapsulate(Datagram { frame, path, class }, *egress, batch);
            }
        }
    }

    /// Returns the frame if the fast path declines it.
    #[inline(always)]
    fn try_encapsulate(
        &mut self,
        frame: Frame,
        path: &Path,
        carrier: Listener,
        class: u8,
        egress: &Egress,
        batch: &mut Batch,
    ) -> Option<Frame> {
        match path.remote.is_v4() {
            true => self.fast_encapsulate::<SimpleIpv4>(frame, path, carrier, class, egress, batch),
            false => self.fast_encapsulate::<SimpleIpv6>(frame, path, carrier, class, egress, batch),
        }
    }

    #[inline(never)]
    fn slow_encapsulate(&mut self, mut datagram: Datagram, egress: Egress, batch: &mut Batch) {
        let Some(carrier) = self.carrier(datagram.path.via) else { return leave_to_kernel(datagram, batch) };
        match self.push_outer_headers(&mut datagram, carrier, egress) {
            Ok(()) => self.enqueue_outer(datagram.frame, egress, batch),
            Err(reason) => batch.discard(datagram.frame, reason),
        }
    }

    /// We are the source of outer packets, so we may fragment them in IPv6 too.
    #[inline(always)]
    fn enqueue_outer(&mut self, frame: Frame, Egress { port, next_hop, mtu, .. }: Egress, batch: &mut Batch) {
        if frame.len() > mtu {
            return self.enqueue_fragments(Verdict::Port { port, next_hop }, None, frame, mtu, batch);
        }
        self.ports[usize::from(port)].send_via(frame, next_hop, None, batch);
    }

    #[inline(always)]
    fn push_outer_headers(
        &mut self,
        datagram: &mut Datagram,
        carrier: Listener,
        egress: Egress,
    ) -> Result<(), DropReason> {
        datagram.frame.set_checksum(Checksum::Unchecked);
        carrier.udp_port().map_or(Ok(()), |port| self.push_udp_header(datagram, port, egress))?;
        let ip = IpHeader::new(egress.source, datagram.path.remote, carrier.ip_protocol());
        let ip = IpHeader { class: datagram.class, id: self.ip_ids.next_v4(), ..ip };
        ip.push(&mut datagram.frame).ok_or(DropReason::TooBig)
    }

    #[inline(always)]
    fn push_udp_header(&self, datagram: &mut Datagram, from: u16, egress: Egress) -> Result<(), DropReason> {
        let Datagram { frame, path, .. } = datagram;
        let len = UDP_HEADER_LEN + frame.len();
        let fits = IpHeader::len_for(path.remote) + len <= egress.mtu;
        let (source, destination) = (from.into(), path.port.into());
        let mut udp = UdpHeader { source, destination, len: (len as u16).into(), checksum: 0.into() };
        let pseudo_header = || Sum::pseudo_header(egress.source, path.remote, ip::UDP, len);
        if fits && self.port(egress.port).device.finishes_checksums {
            udp.checksum = pseudo_header().fold().into();
            frame.set_checksum(Checksum::Unfinished);
        } else if !path.remote.is_v4() {
            // Only IPv6 requires a UDP checksum (RFC 8200), and the authentication tag protects the payload better.
            udp.checksum = pseudo_header().bytes(udp.as_bytes()).bytes(frame).finish_nonzero().into();
        }
        frame.push_front(UDP_HEADER_LEN).ok_or(DropReason::NoBuffer)?.copy_from_slice(udp.as_bytes());
        Ok(())
    }
}
