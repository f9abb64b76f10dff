//! The router's stages: functions that take packets through the tables and into the queues of a [`Batch`].
//!
//! Packets enter in [`from_device`], [`from_tunnel`] or [`from_host`]. The first two try the [`fast_path`] first. On
//! the slow path a `decide_` function returns a [`Decision`], and [`Router::execute`] acts on it. Only traffic to or
//! from a tunnel or the host is forwarded, never traffic from port to port.

mod fast_path;
mod fragments;
mod from_device;
mod from_host;
mod from_tunnel;
mod hairpin;
mod handoff;
mod host_link;
mod local;
mod mss;
mod next_hop;
mod prefetch;
mod replies;
mod shaping;
mod underlay;

use lanegate_packet::ip::{IpView, ecn};
use lanegate_packet::tunnel::{Inner, TunnelId};
use lanegate_packet::{Address, DropReason, Frame};

pub use self::fast_path::FastPath;
pub use self::host_link::HostLinkLimits;
pub use self::shaping::Resumption;
use crate::batch::{Batch, Metadata, ResumeAt};
use crate::flows::Direction;
use crate::icmp::IcmpError;
use crate::shaper::Departure;
use crate::{Origin, Router};

#[derive(Clone, Copy)]
enum Verdict {
    Tunnel {
        tunnel: TunnelId,
        ecn: u8,
    },
    Port {
        port: u16,
        next_hop: Address,
    },
    Host,
    /// The packet is for an address of a port, and the router itself answers it.
    Local,
    /// The packet is a fragment, and the decision needs the whole packet.
    Reassemble,
    /// The shard with this number owns state that the packet needs.
    HandOff(u8, ResumeAt),
    /// The packet exceeds a rate limit, and waits in that limit's queue.
    Delay(Departure),
    /// The drop counts for the tunnel that the packet came out of, if there is one.
    Drop(DropReason),
    /// The drop counts for this tunnel, which the packet was to go into.
    DropFor(TunnelId, DropReason),
}

/// What to do with a packet, or the ICMP error with which to reject it.
type Decision = Result<Verdict, IcmpError>;

impl Metadata {
    #[inline(always)]
    fn new(origin: Origin, batch: &Batch) -> Self {
        Self { origin, now: batch.context.now, longest_fragment: usize::MAX, waited_for: None }
    }

    #[inline(always)]
    fn check_mtu(self, packet: &IpView, mtu: usize) -> Result<(), IcmpError> {
        let is_too_big = packet.total_len().min(self.longest_fragment) > mtu && !packet.may_fragment();
        if is_too_big { Err(IcmpError::TooBig { mtu }) } else { Ok(()) }
    }

    /// Call this before changing the packet, so that an ICMP error quotes it as its sender knows it.
    #[inline(always)]
    fn check_ttl_and_mtu(self, packet: &IpView, mtu: usize) -> Result<(), IcmpError> {
        if packet.ttl() <= 1 { Err(IcmpError::TtlExpired) } else { self.check_mtu(packet, mtu) }
    }
}

#[inline(always)]
fn is_fragment(packet: &IpView) -> bool {
    packet.upper().is_some_and(|upper| upper.fragment.is_some())
}

impl Router {
    /// Forwards a packet into a tunnel as a router does: checks its TTL and size, and lowers the TTL.
    #[inline(always)]
    fn forward_into(&mut self, packet: &mut IpView, tunnel: TunnelId, meta: Metadata) -> Decision {
        meta.check_ttl_and_mtu(packet, self.tunnel_mtu)?;
        packet.lower_ttl();
        Ok(self.filter_into(packet, tunnel, meta))
    }

    /// The slow path's last step for a packet that goes into a tunnel: that peer's policy, then MSS clamping.
    #[inline(always)]
    fn filter_into(&mut self, packet: &mut IpView, tunnel: TunnelId, meta: Metadata) -> Verdict {
        if self.policies.applies_to(tunnel) {
            if let Some(owner) = self.shard.other_owner(tunnel) {
                return Verdict::HandOff(owner, ResumeAt::TunnelPolicy(tunnel));
            }
            if let Some(verdict) = self.limit_rate(packet, tunnel, Direction::ToPeer, meta) {
                return verdict;
            }
            if let Err(reason) = self.policies.check_to_peer(packet, tunnel, meta.now) {
                return Verdict::DropFor(tunnel, reason);
            }
        }
        mss::clamp(packet, self.smallest_mtu);
        Verdict::Tunnel { tunnel, ecn: packet.class() & ecn::MASK }
    }

    #[inline(always)]
    fn execute(&mut self, decision: Decision, frame: Frame, meta: Metadata, batch: &mut Batch) {
        let origin = meta.origin;
        let (verdict, mtu) = match decision {
            // The kernel has already applied the MTU of its own route into the tunnel, which may differ from ours.
            Ok(verdict @ Verdict::Tunnel { .. }) if matches!(origin, Origin::Host) => (verdict, usize::MAX),
            Ok(verdict @ Verdict::Tunnel { .. }) => (verdict, self.tunnel_mtu),
            Ok(verdict @ Verdict::Port { port, .. }) => (verdict, self.port(port).config.mtu),
            Ok(Verdict::Host) => (Verdict::Host, usize::MAX),
            Ok(Verdict::Local) => return self.deliver_locally(origin, frame, batch),
            Ok(Verdict::Reassemble) => return self.reassemble(origin, frame, batch),
            Ok(Verdict::HandOff(to, step)) => return self.hand_off(to, step, frame, meta, batch),
            Ok(Verdict::Delay(departure)) => return self.delay(departure, frame, meta, batch),
            Ok(Verdict::Drop(reason)) => return batch.discard_from(origin, frame, reason),
            Ok(Verdict::DropFor(to, reason)) => return batch.context.sink.discard_for(to, frame, reason),
            Err(error) => return self.reject(origin, frame, error, batch),
        };
        match mtu.min(meta.longest_fragment) {
            mtu if frame.len() > mtu => self.enqueue_fragments(verdict, Some(origin), frame, mtu, batch),
            _ => self.enqueue(verdict, Some(origin), frame, batch),
        }
    }

    /// `verdict` names a tunnel, a port or the host. `origin` gets an ICMP error if the next hop never answers.
    #[inline(always)]
    fn enqueue(&mut self, verdict: Verdict, origin: Option<Origin>, frame: Frame, batch: &mut Batch) {
        match verdict {
            Verdict::Tunnel { tunnel, ecn } => batch.to_encrypt.push(Inner { frame, tunnel, ecn }),
            Verdict::Port { port, next_hop } => {
                self.ports[usize::from(port)].send_via(frame, next_hop, origin, batch)
            }
            _ => batch.to_host.push(frame),
        }
    }
}
