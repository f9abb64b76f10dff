//! The carrier on the router's own ports.

use std::ops::Range;

use lanegate_packet::checksum::Sum;
use lanegate_packet::flow_tuple::{FlowTuple, Kind, TransportAddress};
use lanegate_packet::ip::{self, IpHeader, IpView};
use lanegate_packet::transport::{IcmpHeader, UDP_HEADER_LEN, UdpHeader, icmp6};
use lanegate_packet::tunnel::{Context, Datagram};
use lanegate_packet::{Address, Checksum, DropReason, Frame, Path, Time, Via};
use zerocopy::{FromBytes, IntoBytes};

use crate::Router;
use crate::config::DIAL_PORTS;
use crate::exit::Verdict;
use crate::nat::quoted;
use crate::routes::Hop;

/// Where a datagram lies in its IP packet.
pub struct Wrapped {
    payload: Range<usize>,
    path: Path,
    class: u8,
}

impl Wrapped {
    #[inline]
    pub fn unwrap(self, mut frame: Frame) -> Datagram {
        frame.truncate(self.payload.end);
        frame.pull_front(self.payload.start);
        Datagram { frame, path: self.path, class: self.class }
    }
}

#[derive(Clone, Copy)]
pub struct Exit {
    pub port: usize,
    pub source: Address,
    pub next_hop: Address,
    pub mtu: usize,
}

impl Router {
    /// `None` unless the packet is UDP for the listening port at one of the ports' addresses.
    #[inline(always)]
    pub(crate) fn as_carrier(
        &self,
        packet: &IpView,
        checksum: Checksum,
        port: u16,
    ) -> Option<Result<Wrapped, DropReason>> {
        let upper = packet.upper().filter(|upper| upper.protocol == ip::UDP && upper.fragment.is_none())?;
        let (udp, _) = UdpHeader::ref_from_prefix(packet.payload(&upper)).ok()?;
        let (remote, local) = (packet.source(), packet.destination());
        if udp.destination != self.own_ports.udp
            || !(self.ports[usize::from(port)].owns(local) || self.routes.inner(local) == Hop::Local)
        {
            return None;
        }
        let Some(datagram) =
            packet.payload(&upper).get(..udp.len.get().into()).filter(|it| it.len() >= UDP_HEADER_LEN)
        else {
            return Some(Err(DropReason::Malformed));
        };
        // The tag does not cover the addresses, and a peer roams to them.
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
        let path = Path {
            remote,
            local,
            link: self.ports[usize::from(port)].link,
            port: udp.source.get(),
            via: Via::Udp,
        };
        let payload = upper.offset + UDP_HEADER_LEN..upper.offset + datagram.len();
        Some(Ok(Wrapped { payload, path, class: packet.class() }))
    }

    /// Where a packet from the host is going, if the kernel's carrier sent it.
    #[inline]
    pub(crate) fn as_own_datagram(&self, packet: &IpView) -> Option<Path> {
        let upper = packet.upper().filter(|upper| upper.protocol == ip::UDP && upper.has_header())?;
        let (udp, _) = UdpHeader::ref_from_prefix(packet.payload(&upper)).ok()?;
        // A packet that the host forwards from the same port has lost some of its TTL.
        let is_ours = udp.source == self.own_ports.udp && packet.ttl() == ip::DEFAULT_TTL;
        is_ours.then(|| Path {
            remote: packet.destination(),
            local: packet.source(),
            link: 0,
            port: udp.destination.get(),
            via: Via::Udp,
        })
    }

    /// Whether a whole packet for one of our addresses belongs to the TCP carrier.
    pub(crate) fn is_for_streams(&self, packet: &IpView) -> bool {
        let is_ours = |port: u16| Some(port) == self.own_ports.tcp || DIAL_PORTS.contains(&port);
        packet.source().is_unicast()
            && packet
                .flow_tuple()
                .is_some_and(|it| it.upper.protocol == ip::TCP && is_ours(it.destination.port))
    }

    /// Takes a router's report that a packet of the carrier was too big.
    pub(crate) fn on_too_big(&mut self, packet: &mut IpView, now: Time) -> Option<()> {
        let tuple = packet.flow_tuple()?;
        let (header, _) = IcmpHeader::read_from_prefix(packet.payload(&tuple.upper)).ok()?;
        let (_, ours) = quoted(packet, &tuple)
            .filter(|(_, ours)| header.kind == icmp6::TOO_BIG && ours.kind == Kind::Ports)?;
        let (TransportAddress { address, port }, mtu) = (ours.destination, header.parameter.get() as usize);
        self.share_path_mtu(address, port, mtu, now);
        self.path_mtus.on_report(address, port, mtu, now)
    }

    /// The port that the peer was heard on, if it has a route back; otherwise the best route. On
    /// shared ports the routes decide, as they would in the kernel.
    fn exit_for(&mut self, path: &Path, now: Time) -> Option<Exit> {
        let path_mtu = self.path_mtus.before_sending(path.remote, path.port, now).unwrap_or(usize::MAX);
        let by_port = |port: usize| {
            let interface = self.ports.get(port)?;
            let next_hop = interface.next_hop(path.remote)?;
            let source = match path.local {
                Address::UNSPECIFIED if next_hop.is_link_local() => interface.address_for(path.remote)?,
                Address::UNSPECIFIED => interface.address_for(next_hop)?,
                sticky => sticky,
            };
            Some(Exit { port, source, next_hop, mtu: interface.config.mtu.min(path_mtu) })
        };
        let is_scoped = path.remote.is_link_local();
        let heard = self.ports.iter().position(|it| it.link == path.link && (is_scoped || !it.is_shared()));
        heard.and_then(by_port).or_else(|| {
            let best = usize::from(self.routes.carrier_port(path.remote)?);
            by_port(best).filter(|_| !(is_scoped && self.ports[best].is_shared()))
        })
    }

    /// Whether the path leaves by a port that the kernel does not know.
    pub fn is_own_path(&mut self, path: &Path, now: Time) -> bool {
        self.exit_for(path, now).is_some_and(|exit| !self.ports[exit.port].is_shared())
    }

    /// Our address towards `path`, and the largest packet that it takes.
    pub fn source_and_mtu(&mut self, path: &Path, now: Time) -> Option<(Address, usize)> {
        self.exit_for(path, now).map(|exit| (exit.source, exit.mtu))
    }

    /// Sends IP packets of the TCP carrier.
    pub fn send_segments(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        for mut frame in frames.drain(..) {
            let tuple = IpView::parse(&mut frame).ok().and_then(|mut packet| {
                // As with the UDP carrier, IPv4 routers are left to fragment.
                packet.allow_fragments(self.fresh_id());
                packet.flow_tuple()
            });
            let path = tuple.map(|FlowTuple { source, destination, .. }| {
                let link = self.ports.iter().find(|port| port.owns(source.address)).map_or(0, |it| it.link);
                Path {
                    remote: destination.address,
                    local: source.address,
                    link,
                    port: destination.port,
                    via: Via::AcceptedTcp,
                }
            });
            match path.and_then(|path| self.exit_for(&path, context.now)) {
                Some(exit) => self.send_own(frame, exit, context),
                None => context.sink.discard(frame, DropReason::NoRoute),
            }
        }
    }

    /// Those for which no port has a route go to `unrouted`.
    pub fn send_datagrams(&mut self, datagrams: &mut Vec<Datagram>, context: &mut Context) {
        let (mut last, may_hurry) = (None::<(Path, Option<Exit>)>, self.express.is_on);
        for Datagram { frame, path, class } in datagrams.drain(..) {
            // Over IPv4 the port has no say in the way out.
            let is_alike = |known: &Path| {
                (known.remote, known.local, known.link) == (path.remote, path.local, path.link)
                    && (path.remote.is_v4() || known.port == path.port)
            };
            let exit = match &last {
                Some((known, exit)) if is_alike(known) => exit,
                _ => &last.insert((path, self.exit_for(&{ path }, context.now))).1,
            };
            let Some(exit) = exit else {
                self.unrouted.push(Datagram { frame, path, class });
                continue;
            };
            let left =
                if may_hurry { self.hurry_out(frame, &path, class, exit, context.now) } else { Some(frame) };
            if let Some(frame) = left {
                self.send_datagram(Datagram { frame, path, class }, *exit, context);
            }
        }
    }

    #[inline(never)]
    fn send_datagram(
        &mut self,
        Datagram { mut frame, path, class }: Datagram,
        exit: Exit,
        context: &mut Context,
    ) {
        match self.wrap(&mut frame, &path, class, exit) {
            Ok(exit) => self.send_own(frame, exit, context),
            Err(reason) => context.sink.discard(frame, reason),
        }
    }

    /// The carrier's packets are ours, so we may fragment them in either IP version.
    #[inline(always)]
    fn send_own(&mut self, frame: Frame, Exit { port, next_hop, mtu, .. }: Exit, context: &mut Context) {
        if frame.len() > mtu {
            return self.leave_in_pieces(
                Verdict::Port { port: port as u16, next_hop },
                None,
                frame,
                mtu,
                context,
            );
        }
        self.ports[port].transmit(frame, next_hop, None, context);
    }

    #[inline(always)]
    fn wrap(&mut self, frame: &mut Frame, path: &Path, class: u8, exit: Exit) -> Result<Exit, DropReason> {
        let len = UDP_HEADER_LEN + frame.len();
        let fits = IpHeader::len_for(path.remote) + len <= exit.mtu;
        let (source, destination) = (self.own_ports.udp.into(), path.port.into());
        let mut udp = UdpHeader { source, destination, len: (len as u16).into(), checksum: 0.into() };
        let pseudo_header = || Sum::pseudo_header(exit.source, path.remote, ip::UDP, len);
        frame.set_checksum(Checksum::Unchecked);
        if fits && self.ports[exit.port].device.finishes_checksums {
            udp.checksum = pseudo_header().fold().into();
            frame.set_checksum(Checksum::Unfinished);
        } else if !path.remote.is_v4() {
            // IPv4 may go without one (RFC 768), and the tunnel's tag protects the payload better.
            udp.checksum = pseudo_header().bytes(udp.as_bytes()).bytes(frame).finish_nonzero().into();
        }
        frame.push_front(UDP_HEADER_LEN).ok_or(DropReason::NoBuffer)?.copy_from_slice(udp.as_bytes());
        let ip = IpHeader { class, id: self.fresh_id(), ..IpHeader::new(exit.source, path.remote, ip::UDP) };
        ip.push(frame).map(|()| exit).ok_or(DropReason::TooBig)
    }
}
