//! Routes the IP packets that the kernel has sent to the TUN device.

use lanegate_packet::ip::{self, IpView};
use lanegate_packet::tunnel::{Context, Inner, TunnelId};
use lanegate_packet::{DropReason, Frame, Path, Via};

use super::{Decision, Metadata, Verdict};
use crate::batch::{Batch, ResumeAt};
use crate::config::Role;
use crate::fib::Target;
use crate::icmp::IcmpError;
use crate::shard::LOOP_CHECKER;
use crate::{Origin, Router};

impl Router {
    pub fn route_from_host(&mut self, frames: &mut Vec<Frame>, batch: &mut Batch) {
        let meta = Metadata::new(Origin::Host, batch);
        for mut frame in frames.drain(..) {
            let decision = match IpView::parse(&mut frame) {
                Ok(mut packet) => self.decide_from_host(&mut packet, meta),
                Err(reason) => Ok(Verdict::Drop(reason)),
            };
            self.execute_for_host(decision, frame, meta, batch);
        }
    }

    /// The tunnel for the destination of this IP packet.
    pub fn tunnel_for(&self, bytes: &mut [u8]) -> Option<TunnelId> {
        self.fib.tunnel_towards(IpView::parse(bytes).ok()?.destination())
    }

    /// Drops a packet from the host before it is routed, as one of the tunnel that it was for.
    pub fn discard_from_host(&self, mut frame: Frame, reason: DropReason, context: &mut Context) {
        match self.tunnel_for(&mut frame) {
            Some(tunnel) => context.sink.discard_inner(Inner { frame, tunnel, ecn: 0 }, reason),
            None => context.sink.discard(frame, reason),
        }
    }

    #[inline(always)]
    fn decide_from_host(&mut self, packet: &mut IpView, meta: Metadata) -> Decision {
        let destination = packet.destination();
        // While the mirror is incomplete, it is enough that the kernel has routed the packet to the TUN link.
        let target = if self.ports.is_empty() || !destination.is_routable() || self.fib.mirror.is_incomplete {
            self.fib.tunnel_towards(destination).map_or(Target::Unreachable, Target::Tunnel)
        } else {
            self.fib.lookup(destination)
        };
        match target {
            Target::Tunnel(tunnel) => Ok(self.filter_into(packet, tunnel, meta)),
            Target::Local => Ok(Verdict::Local),
            // The kernel sent this packet to the TUN link, so it must not follow a default route unencrypted.
            Target::Port { port, via, is_default: false } if self.port(port).config.role == Role::Inside => {
                meta.check_mtu(packet, self.port(port).config.mtu)?;
                Ok(Verdict::Port { port, next_hop: via.unwrap_or(destination) })
            }
            _ => Err(IcmpError::NoTunnel),
        }
    }

    /// As [`Router::execute`], but our own tunnel datagrams pass the loop check before they enter a tunnel.
    #[inline(always)]
    pub(super) fn execute_for_host(
        &mut self,
        decision: Decision,
        mut frame: Frame,
        meta: Metadata,
        batch: &mut Batch,
    ) {
        if let Ok(Verdict::Tunnel { tunnel, ecn }) = decision
            && let Some(path) = self.path_of_own_datagram(&mut frame)
        {
            return match self.shard.if_other(LOOP_CHECKER) {
                Some(other) => self.hand_off(other, ResumeAt::LoopCheck(tunnel), frame, meta, batch),
                None => batch.to_loop_check.push((Inner { frame, tunnel, ecn }, path)),
            };
        }
        self.execute(decision, frame, meta, batch);
    }

    /// Where a packet from the host is going, if our own UDP socket sent it.
    #[inline]
    fn path_of_own_datagram(&self, bytes: &mut [u8]) -> Option<Path> {
        let packet = IpView::parse(bytes).ok()?;
        let tuple = packet.flow_tuple().filter(|tuple| tuple.upper.protocol == ip::UDP)?;
        let (from, to) = (tuple.source, tuple.destination);
        // Another machine's packet from the same UDP port has a lower TTL, because the host has forwarded it.
        let is_ours = from.port == self.listen_ports.udp && packet.ttl() == ip::DEFAULT_TTL;
        is_ours.then_some(Path {
            remote: to.address,
            local: from.address,
            link: 0,
            port: to.port,
            via: Via::Udp,
        })
    }
}
