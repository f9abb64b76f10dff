//! Fragments a packet that exceeds an MTU, and reassembles one that NAT, policy or the router itself must see whole.

use lanegate_packet::ip::IpView;
use lanegate_packet::tunnel::Inner;
use lanegate_packet::{Frame, fragment};

use super::{Metadata, Verdict};
use crate::batch::{Batch, ResumeAt};
use crate::{Origin, Router};

impl Router {
    #[cold]
    pub(super) fn enqueue_fragments(
        &mut self,
        verdict: Verdict,
        origin: Option<Origin>,
        frame: Frame,
        mtu: usize,
        batch: &mut Batch,
    ) {
        for fragment in self.fragment(frame, mtu, batch) {
            self.enqueue(verdict, origin, fragment, batch);
        }
    }

    pub(super) fn fragment(&mut self, mut frame: Frame, mtu: usize, batch: &mut Batch) -> Vec<Frame> {
        if frame.len() <= mtu {
            return vec![frame];
        }
        let mut fragments = Vec::new();
        match fragment::split(
            &mut frame,
            mtu,
            self.ip_ids.next_v6(),
            &mut fragments,
            &mut batch.context.allocator,
        ) {
            Ok(()) => batch.context.sink.recycle(frame),
            Err(reason) => {
                batch.discard(frame, reason);
                fragments.clear();
            }
        }
        fragments
    }

    /// The shard that reassembles this fragment, unless it is this one. RSS may spread the fragments of one packet over
    /// several receive queues, so they meet at a shard chosen by tunnel or by source address.
    fn other_reassembler(&self, origin: Origin, frame: &mut Frame) -> Option<u8> {
        match (origin, self.shard.tunnel_owners) {
            (Origin::Tunnel(tunnel), _) => self.shard.other_owner(tunnel),
            // One worker reads every queue, so it has all the fragments already.
            (_, 1) => None,
            (_, owners) => {
                self.shard.if_other(IpView::parse(frame).ok()?.source().low_bits() as usize % owners)
            }
        }
    }

    #[cold]
    pub(super) fn reassemble(&mut self, origin: Origin, mut frame: Frame, batch: &mut Batch) {
        let meta = Metadata::new(origin, batch);
        if let Some(other) = self.other_reassembler(origin, &mut frame) {
            return self.hand_off(other, ResumeAt::Reassembly, frame, meta, batch);
        }
        let is_from_port = matches!(origin, Origin::Port { .. });
        let table = if is_from_port { &mut self.port_fragments } else { &mut self.inner_fragments };
        let whole = match table.add(origin, &mut frame, &mut batch.context) {
            Ok(whole) => whole,
            Err(reason) => return batch.discard_from(origin, frame, reason),
        };
        batch.context.sink.recycle(frame);
        let Some(whole) = whole else { return };
        let (frame, meta) = (whole.frame, Metadata { longest_fragment: whole.longest_fragment, ..meta });
        match origin {
            Origin::Tunnel(tunnel) => self.route_decrypted(Inner { frame, tunnel, ecn: 0 }, meta, batch),
            Origin::Port { port, .. } => self.route_ip(port, frame, meta, batch),
            Origin::Host => self.deliver_locally(origin, frame, batch),
        }
    }
}
