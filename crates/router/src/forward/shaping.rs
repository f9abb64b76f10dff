//! Puts a packet that exceeds a peer's `RateLimit` into the shaper's queue, and goes on routing it when it is due.
//!
//! A delayed packet resumes like a handoff from another worker, so it is dropped if either of its peers was removed
//! meanwhile.

use lanegate_packet::ip::IpView;
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{BURST, DropReason, Frame, Time};

use super::{Metadata, Verdict};
use crate::Router;
use crate::batch::{Batch, PacketHandoff, ResumeAt};
use crate::flows::Direction;
use crate::shaper::Departure;

/// The most packets that one call releases. It is more than a worker's inputs usually give it in one round.
const MAX_RELEASED: usize = 4 * BURST;

/// A [`PacketHandoff`] without its frame.
pub struct Resumption {
    meta: Metadata,
    resume_at: ResumeAt,
    generations: [u16; 2],
}

impl Router {
    /// Returns `None` if the peer's rate limit lets the packet pass now. Only the peer's own shard may call this.
    #[inline]
    pub(super) fn limit_rate(
        &mut self,
        packet: &IpView,
        tunnel: TunnelId,
        direction: Direction,
        meta: Metadata,
    ) -> Option<Verdict> {
        let rate = self.policies.rate_limit(tunnel).filter(|_| meta.waited_for != Some(direction))?;
        match self.shaper.admit(tunnel, direction, rate, packet.total_len(), meta.now) {
            Ok(departure) => departure.map(Verdict::Delay),
            Err(reason) => Some(Verdict::DropFor(tunnel, reason)),
        }
    }

    #[inline(never)]
    pub(super) fn delay(&mut self, departure: Departure, frame: Frame, meta: Metadata, batch: &mut Batch) {
        let resume_at = match departure.direction {
            Direction::FromPeer => ResumeAt::FromTunnel,
            Direction::ToPeer => ResumeAt::TunnelPolicy(departure.tunnel),
        };
        let generations = self.generations(meta.origin, resume_at);
        let meta = Metadata { waited_for: Some(departure.direction), ..meta };
        self.shaper.hold(departure, &frame, Resumption { meta, resume_at, generations });
        batch.context.sink.recycle(frame);
    }

    /// Goes on with packets that are due to leave by `until`.
    pub(crate) fn release_delayed(&mut self, until: Time, batch: &mut Batch) {
        for _ in 0..MAX_RELEASED {
            match self.shaper.pop_due(until, &mut batch.context.allocator) {
                Some((Some(frame), Resumption { meta, resume_at, generations })) => {
                    self.route_handoff(PacketHandoff { frame, meta, resume_at, generations }, batch)
                }
                Some((None, _)) => batch.context.sink.drops.add(DropReason::NoBuffer, 1),
                None => return,
            }
        }
    }
}
