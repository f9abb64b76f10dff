//! The UDP carrier on the router's own ports.

use std::ops::Range;

use lanegate_packet::checksum::Sum;
use lanegate_packet::ip::{self, IpHeader, IpView};
use lanegate_packet::transport::{UDP_HEADER_LEN, UdpHeader};
use lanegate_packet::tunnel::{Context, Datagram};
use lanegate_packet::{Address, Checksum, DropReason, Frame, Path};
use zerocopy::{FromBytes, IntoBytes};

use crate::Router;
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
struct Exit {
    port: usize,
    source: Address,
    next_hop: Address,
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
        if udp.destination != self.listen_port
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
        let path = Path { remote, local, link: u32::from(port) + 1, port: udp.source.get() };
        let payload = upper.offset + UDP_HEADER_LEN..upper.offset + datagram.len();
        Some(Ok(Wrapped { payload, path, class: packet.class() }))
    }

    /// Where a packet from the host is going, if the kernel's carrier sent it.
    #[inline]
    pub(crate) fn as_own_datagram(&self, packet: &IpView) -> Option<Path> {
        let upper = packet.upper().filter(|upper| upper.protocol == ip::UDP && upper.has_header())?;
        let (udp, _) = UdpHeader::ref_from_prefix(packet.payload(&upper)).ok()?;
        // A packet that the host forwards from the same port has lost some of its TTL.
        let is_ours = udp.source == self.listen_port && packet.ttl() == ip::DEFAULT_TTL;
        is_ours.then(|| Path {
            remote: packet.destination(),
            local: packet.source(),
            link: 0,
            port: udp.destination.get(),
        })
    }

    /// The port that the peer was heard on, if it has a route back; otherwise the best route.
    fn exit_for(&self, path: &Path) -> Option<Exit> {
        let by_port = |port: usize| {
            let next_hop = self.ports.get(port)?.next_hop(path.remote)?;
            let source = match path.local {
                Address::UNSPECIFIED if next_hop.is_link_local() => {
                    self.ports[port].address_for(path.remote)?
                }
                Address::UNSPECIFIED => self.ports[port].address_for(next_hop)?,
                sticky => sticky,
            };
            Some(Exit { port, source, next_hop })
        };
        by_port((path.link as usize).wrapping_sub(1))
            .or_else(|| by_port(self.routes.carrier_port(path.remote)?.into()))
    }

    pub fn send_datagrams(&mut self, datagrams: &mut Vec<Datagram>, context: &mut Context) {
        let mut last: Option<(Path, Option<Exit>)> = None;
        for Datagram { mut frame, path, class } in datagrams.drain(..) {
            let exit = match &last {
                Some((known, exit)) if *known == path => *exit,
                _ => last.insert((path, self.exit_for(&path))).1,
            };
            match exit.ok_or(DropReason::NoRoute).and_then(|exit| self.wrap(&mut frame, &path, class, exit)) {
                Ok(exit) => self.ports[exit.port].transmit(frame, exit.next_hop, None, context),
                Err(reason) => context.bin.discard(frame, reason),
            }
        }
    }

    #[inline(always)]
    fn wrap(&mut self, frame: &mut Frame, path: &Path, class: u8, exit: Exit) -> Result<Exit, DropReason> {
        let (port, len) = (&self.ports[exit.port], UDP_HEADER_LEN + frame.len());
        if IpHeader::len_for(path.remote) + len > port.config.mtu {
            return Err(DropReason::TooBig);
        }
        let (source, destination) = (self.listen_port.into(), path.port.into());
        let mut udp = UdpHeader { source, destination, len: (len as u16).into(), checksum: 0.into() };
        let pseudo_header = || Sum::pseudo_header(exit.source, path.remote, ip::UDP, len);
        frame.checksum = Checksum::Unchecked;
        if port.device.finishes_checksums {
            (udp.checksum, frame.checksum) = (pseudo_header().fold().into(), Checksum::Unfinished);
        } else if !path.remote.is_v4() {
            // IPv4 may go without one (RFC 768), and the tunnel's tag protects the payload better.
            udp.checksum = pseudo_header().bytes(udp.as_bytes()).bytes(frame).finish_nonzero().into();
        }
        frame.push_front(UDP_HEADER_LEN).ok_or(DropReason::NoBuffer)?.copy_from_slice(udp.as_bytes());
        let ip = IpHeader { class, id: self.fresh_id(), ..IpHeader::new(exit.source, path.remote, ip::UDP) };
        ip.push(frame).map(|()| exit).ok_or(DropReason::NoBuffer)
    }
}
