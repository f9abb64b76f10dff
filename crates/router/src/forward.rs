//! Where an inner packet goes. Only traffic to or from a tunnel or the host is forwarded.

use lanegate_packet::ip::{IpView, ecn};
use lanegate_packet::tunnel::{Context, Inner, TunnelId};
use lanegate_packet::{Address, Checksum, DropReason, Frame};

use crate::config::Role;
use crate::icmp::IcmpError;
use crate::routes::Hop;
use crate::{Origin, Router, mss};

pub enum Verdict {
    Tunnel {
        tunnel: TunnelId,
        ecn: u8,
    },
    Port {
        port: u16,
        next_hop: Address,
    },
    Host,
    /// For one of the ports' addresses.
    Local,
    Refuse(IcmpError),
    Drop(DropReason),
}

/// RFC 6040, section 4.2. False if the packet must be dropped, as its sender would not understand a mark.
#[inline]
fn pass_on_congestion(packet: &mut IpView, outer: u8) -> bool {
    match (outer, packet.class() & ecn::MASK) {
        (ecn::CE, ecn::NOT_ECT) => return false,
        (ecn::CE, ecn::ECT0 | ecn::ECT1) | (ecn::ECT1, ecn::ECT0) => packet.set_ecn(outer),
        _ => {}
    }
    true
}

/// What every router does to a packet that it passes on.
#[inline(always)]
fn cross(packet: &mut IpView, mtu: usize) -> Result<(), IcmpError> {
    if packet.ttl() <= 1 {
        return Err(IcmpError::TtlExpired);
    }
    if packet.total_len() > mtu {
        return Err(IcmpError::TooBig { mtu });
    }
    packet.lower_ttl();
    Ok(())
}

impl Router {
    pub fn take_from_host(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        for mut frame in frames.drain(..) {
            let judged = IpView::parse(&mut frame)
                .map(|mut packet| (self.judge_from_host(&mut packet), self.as_own_datagram(&packet)));
            match judged {
                Ok((Verdict::Tunnel { tunnel, ecn }, Some(path))) => {
                    self.nested.push((Inner { frame, tunnel, ecn }, path))
                }
                Ok((verdict, _)) => self.carry_out(verdict, Origin::Host, frame, context),
                Err(reason) => context.bin.discard(frame, reason),
            }
        }
    }

    pub fn take_from_tunnels(&mut self, packets: &mut Vec<Inner>, context: &mut Context) {
        for Inner { mut frame, tunnel, ecn } in packets.drain(..) {
            let (verdict, len) = match IpView::parse(&mut frame) {
                Ok(mut packet) => (self.judge_from_tunnel(&mut packet, tunnel, ecn), packet.total_len()),
                Err(reason) => (Verdict::Drop(reason), usize::MAX),
            };
            frame.truncate(len);
            frame.checksum = Checksum::Unchecked;
            self.carry_out(verdict, Origin::Tunnel(tunnel), frame, context);
        }
    }

    #[inline(always)]
    fn judge_from_host(&self, packet: &mut IpView) -> Verdict {
        let destination = packet.destination();
        let hop = if self.ports.is_empty() || !destination.is_routable() {
            self.routes.tunnel(destination).map_or(Hop::Unreachable, Hop::Tunnel)
        } else {
            self.routes.inner(destination)
        };
        match hop {
            Hop::Tunnel(tunnel) => self.enter(packet, tunnel),
            Hop::Local => Verdict::Local,
            // The kernel sent this to the tunnel's link, so it must not follow a default route in the clear.
            Hop::Port { port, via, is_default: false } if self.role(port) == Role::Inside => {
                match self.ports[usize::from(port)].config.mtu {
                    mtu if packet.total_len() > mtu => Verdict::Refuse(IcmpError::TooBig { mtu }),
                    _ => Verdict::Port { port, next_hop: via.unwrap_or(destination) },
                }
            }
            _ => Verdict::Refuse(IcmpError::NoTunnel),
        }
    }

    #[inline(always)]
    fn judge_from_tunnel(&self, packet: &mut IpView, tunnel: TunnelId, outer_ecn: u8) -> Verdict {
        let (source, destination) = (packet.source(), packet.destination());
        if self.routes.tunnel(source) != Some(tunnel) {
            return Verdict::Drop(DropReason::SourceNotAllowed);
        }
        if !pass_on_congestion(packet, outer_ecn) {
            return Verdict::Drop(DropReason::Congestion);
        }
        mss::clamp(packet, self.tunnel_mtu);
        // What cannot cross a router belongs to the tunnel's own link.
        if self.ports.is_empty() || !source.is_routable() || !destination.is_routable() {
            return Verdict::Host;
        }
        if !packet.header_checksum_is_valid() {
            return Verdict::Drop(DropReason::BadChecksum);
        }
        match self.routes.inner(destination) {
            Hop::Port { port, via, .. } if self.role(port) == Role::Inside => {
                match cross(packet, self.ports[usize::from(port)].config.mtu) {
                    Ok(()) => Verdict::Port { port, next_hop: via.unwrap_or(destination) },
                    Err(error) => Verdict::Refuse(error),
                }
            }
            Hop::Port { .. } => Verdict::Refuse(IcmpError::Prohibited(DropReason::NotForwarded)),
            Hop::Tunnel(_) => Verdict::Refuse(IcmpError::Prohibited(DropReason::RelayOff)),
            Hop::Host | Hop::BehindHost => Verdict::Host,
            Hop::Local => Verdict::Local,
            Hop::Broadcast => Verdict::Drop(DropReason::Martian),
            Hop::Unreachable => Verdict::Refuse(IcmpError::NoRoute),
        }
    }

    /// For a unicast packet that is not for the port's own address.
    #[inline(always)]
    pub(crate) fn judge_from_port(&self, packet: &mut IpView, port: u16) -> Verdict {
        let (source, destination) = (packet.source(), packet.destination());
        if self.role(port) == Role::Outside {
            return Verdict::Drop(DropReason::Stranger);
        }
        if !source.is_routable() || !destination.is_routable() {
            return Verdict::Drop(DropReason::Martian);
        }
        if !matches!(self.routes.inner(source), Hop::Port { port: back, .. } if back == port) {
            return Verdict::Drop(DropReason::WrongSource);
        }
        match self.routes.inner(destination) {
            Hop::Tunnel(tunnel) => match cross(packet, self.tunnel_mtu) {
                Ok(()) => self.enter(packet, tunnel),
                Err(error) => Verdict::Refuse(error),
            },
            Hop::Host => Verdict::Host,
            Hop::Local => Verdict::Local,
            Hop::Port { .. } | Hop::BehindHost => {
                Verdict::Refuse(IcmpError::Prohibited(DropReason::NotForwarded))
            }
            Hop::Broadcast => Verdict::Drop(DropReason::Martian),
            Hop::Unreachable => Verdict::Refuse(IcmpError::NoRoute),
        }
    }

    #[inline(always)]
    fn enter(&self, packet: &mut IpView, tunnel: TunnelId) -> Verdict {
        mss::clamp(packet, self.tunnel_mtu);
        Verdict::Tunnel { tunnel, ecn: packet.class() & ecn::MASK }
    }

    #[inline]
    pub(crate) fn role(&self, port: u16) -> Role {
        self.ports[usize::from(port)].config.role
    }

    #[inline(always)]
    pub(crate) fn carry_out(
        &mut self,
        verdict: Verdict,
        origin: Origin,
        frame: Frame,
        context: &mut Context,
    ) {
        match verdict {
            Verdict::Tunnel { tunnel, ecn } => self.to_tunnels.push(Inner { frame, tunnel, ecn }),
            Verdict::Port { port, next_hop } => {
                self.ports[usize::from(port)].transmit(frame, next_hop, Some(origin), context);
            }
            Verdict::Host => self.to_host.push(frame),
            Verdict::Local => self.deliver_locally(origin, frame, context),
            Verdict::Refuse(error) => self.refuse(origin, frame, error, context),
            Verdict::Drop(reason) => context.bin.discard(frame, reason),
        }
    }
}
