//! Does with a packet what was decided, cutting it or collecting its fragments where that is needed.

use lanegate_packet::ip::IpView;
use lanegate_packet::tunnel::{Context, Inner, TunnelId};
use lanegate_packet::{Address, DropReason, Frame, fragment};

use crate::forward::{Judged, Trip};
use crate::team::Step;
use crate::{Origin, Router};

#[derive(Clone, Copy)]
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
    /// It is a fragment, and only the whole packet can be judged.
    Reassemble,
    /// The router of this number has the state that it needs.
    HandOver(u8, Step),
    Drop(DropReason),
}

impl Router {
    #[inline(always)]
    pub(crate) fn carry_out(
        &mut self,
        judged: Judged,
        origin: Origin,
        frame: Frame,
        trip: Trip,
        context: &mut Context,
    ) {
        let (verdict, mtu) = match judged {
            // The kernel has its own idea of the MTU on each route into the tunnel.
            Ok(verdict @ Verdict::Tunnel { .. }) if matches!(origin, Origin::Host) => (verdict, usize::MAX),
            Ok(verdict @ Verdict::Tunnel { .. }) => (verdict, self.tunnel_mtu),
            Ok(verdict @ Verdict::Port { port, .. }) => (verdict, self.mtu(port)),
            Ok(Verdict::Host) => (Verdict::Host, usize::MAX),
            Ok(Verdict::Local) => return self.deliver_locally(origin, frame, context),
            Ok(Verdict::Reassemble) => return self.reassemble(origin, frame, context),
            Ok(Verdict::HandOver(to, step)) => return self.hand_over(to, step, origin, frame, trip),
            Ok(Verdict::Drop(reason)) => return context.sink.discard(frame, reason),
            Err(error) => return self.refuse(origin, frame, error, context),
        };
        match mtu.min(trip.longest_fragment) {
            limit if frame.len() > limit => {
                self.leave_in_pieces(verdict, Some(origin), frame, limit, context)
            }
            _ => self.leave(verdict, Some(origin), frame, context),
        }
    }

    #[inline(always)]
    fn leave(&mut self, verdict: Verdict, origin: Option<Origin>, frame: Frame, context: &mut Context) {
        match verdict {
            Verdict::Tunnel { tunnel, ecn } => self.to_tunnels.push(Inner { frame, tunnel, ecn }),
            Verdict::Port { port, next_hop } => {
                self.ports[usize::from(port)].transmit(frame, next_hop, origin, context)
            }
            _ => self.to_host.push(frame),
        }
    }

    #[cold]
    pub(crate) fn leave_in_pieces(
        &mut self,
        verdict: Verdict,
        origin: Option<Origin>,
        frame: Frame,
        mtu: usize,
        context: &mut Context,
    ) {
        for piece in self.cut(frame, mtu, context) {
            self.leave(verdict, origin, piece, context);
        }
    }

    pub(crate) fn cut(&mut self, mut frame: Frame, mtu: usize, context: &mut Context) -> Vec<Frame> {
        if frame.len() <= mtu {
            return vec![frame];
        }
        // A stranger who could guess the identifier could spoil the packet (RFC 7739).
        self.packets_cut += 1;
        let (id, mut pieces) = (self.id_hasher.hash_one(self.packets_cut) as u32, Vec::new());
        match fragment::cut(&mut frame, mtu, id, &mut pieces, &mut context.allocator) {
            Ok(()) => context.sink.recycle(frame),
            Err(reason) => {
                context.sink.discard(frame, reason);
                pieces.clear();
            }
        }
        pieces
    }

    /// One packet's fragments may arrive on different queues. With one home, one router receives them all.
    fn reassembler(&self, origin: Origin, frame: &mut Frame) -> Option<u8> {
        match origin {
            Origin::Tunnel(tunnel) => self.seat.away(tunnel),
            _ if self.seat.homes == 1 => None,
            _ => self.seat.other(IpView::parse(frame).ok()?.source().low_bits() as usize % self.seat.homes),
        }
    }

    #[cold]
    pub(crate) fn reassemble(&mut self, origin: Origin, mut frame: Frame, context: &mut Context) {
        if let Some(other) = self.reassembler(origin, &mut frame) {
            return self.hand_over(other, Step::Reassemble, origin, frame, Trip::whole(context.now));
        }
        let reassembly = if matches!(origin, Origin::Port { .. }) {
            &mut self.port_fragments
        } else {
            &mut self.inner_fragments
        };
        let whole = match reassembly.add(origin, &mut frame, context) {
            Ok(whole) => whole,
            Err(reason) => return context.sink.discard(frame, reason),
        };
        context.sink.recycle(frame);
        let Some(whole) = whole else { return };
        let (frame, trip) =
            (whole.frame, Trip { now: context.now, longest_fragment: whole.longest_fragment });
        match origin {
            Origin::Tunnel(tunnel) => self.take_from_tunnel(Inner { frame, tunnel, ecn: 0 }, trip, context),
            Origin::Port { port, sender } => self.take_ip(port, sender, frame, trip, context),
            Origin::Host => self.deliver_locally(origin, frame, context),
        }
    }
}
