//! Hands a partly routed packet to the worker that owns its state, and resumes routing there.

use lanegate_packet::ip::{IpView, ecn};
use lanegate_packet::tunnel::{Inner, TunnelId};
use lanegate_packet::{DropReason, Frame};

use super::{Metadata, Verdict};
use crate::batch::{Batch, PacketHandoff, ResumeAt};
use crate::{Origin, Router};

impl Router {
    /// How often the identifiers of the packet's two tunnels have been freed. Workers learn of a peer's removal at
    /// different moments, and if two disagree on these counts the packet might reach the wrong peer, so it is dropped.
    #[inline]
    pub(super) fn generations(&self, origin: Origin, resume_at: ResumeAt) -> [u16; 2] {
        let from = if let Origin::Tunnel(tunnel) = origin { self.shard.generation(tunnel) } else { 0 };
        match resume_at {
            ResumeAt::TunnelPolicy(to) | ResumeAt::LoopCheck(to) | ResumeAt::Encryption(to, _) => {
                [from, self.shard.generation(to)]
            }
            _ => [from, 0],
        }
    }

    #[inline(never)]
    pub(super) fn hand_off(&self, to: u8, at: ResumeAt, frame: Frame, meta: Metadata, batch: &mut Batch) {
        let generations = self.generations(meta.origin, at);
        batch.to_other_worker.push((to.into(), PacketHandoff { frame, meta, resume_at: at, generations }));
    }

    /// Hands off each packet of `batch.to_encrypt` for whose tunnel `sender` names another worker.
    pub fn hand_off_to_senders(&self, batch: &mut Batch, sender: impl Fn(TunnelId) -> Option<usize>) {
        let (meta, mut packets) = (Metadata::new(Origin::Host, batch), std::mem::take(&mut batch.to_encrypt));
        let other_sender = |tunnel| sender(tunnel).and_then(|worker| self.shard.if_other(worker));
        for Inner { frame, tunnel, ecn } in packets.extract_if(.., |it| other_sender(it.tunnel).is_some()) {
            let to = other_sender(tunnel).unwrap_or_default();
            self.hand_off(to, ResumeAt::Encryption(tunnel, ecn), frame, meta, batch);
        }
        batch.to_encrypt = packets;
    }

    /// Goes on routing a packet at the step where another worker's router has stopped.
    pub fn route_handoff(&mut self, handoff: PacketHandoff, batch: &mut Batch) {
        let PacketHandoff { mut frame, mut meta, resume_at, generations } = handoff;
        let origin = meta.origin;
        if generations != self.generations(origin, resume_at) {
            return batch.discard(frame, DropReason::SessionExpired);
        }
        if let ResumeAt::Encryption(tunnel, ecn) = resume_at {
            return batch.to_encrypt.push(Inner { frame, tunnel, ecn });
        }
        meta.now = batch.context.now;
        let decision = match (resume_at, origin, IpView::parse(&mut frame)) {
            (ResumeAt::FromTunnel, Origin::Tunnel(tunnel), _) => {
                // The fast path knows nothing of reassembly, nor of a rate limit that has been charged already.
                let is_fresh = meta.waited_for.is_none() && meta.longest_fragment == usize::MAX;
                let is_fast = is_fresh && self.prepare_fast_path();
                let declined = self.try_fast_path(Inner { frame, tunnel, ecn: 0 }, is_fast, batch);
                return declined.into_iter().for_each(|packet| self.route_decrypted(packet, meta, batch));
            }
            (ResumeAt::Reassembly, ..) => Ok(Verdict::Reassemble),
            (ResumeAt::InboundNat, _, Ok(mut packet)) => {
                let is_hairpin = matches!(origin, Origin::Tunnel(_));
                let unknown =
                    if is_hairpin { Verdict::Drop(DropReason::NoNatMapping) } else { Verdict::Local };
                self.decide_inbound_nat(&mut packet, meta).unwrap_or(Ok(unknown))
            }
            (ResumeAt::TunnelPolicy(tunnel), _, Ok(mut packet)) => {
                Ok(self.filter_into(&mut packet, tunnel, meta))
            }
            (ResumeAt::LoopCheck(tunnel), _, Ok(packet)) => {
                Ok(Verdict::Tunnel { tunnel, ecn: packet.class() & ecn::MASK })
            }
            _ => Ok(Verdict::Drop(DropReason::Malformed)),
        };
        match origin {
            Origin::Host => self.execute_for_host(decision, frame, meta, batch),
            _ => self.execute(decision, frame, meta, batch),
        }
    }
}
