//! Several routers, one on each thread, acting as one.
//!
//! Routes and neighbours are copied to all. What changes with each packet has one home: a peer's NAT flows,
//! connections and rate limit are with one router, and the others pass the packets that need them there.

use std::sync::Arc;
use std::time::Duration;

use lanegate_packet::ip::{IpView, ecn};
use lanegate_packet::tunnel::{Context, Inner, TunnelId};
use lanegate_packet::{Address, DropReason, Frame, Time};

use crate::exit::Verdict;
use crate::forward::Trip;
use crate::nat::{EchoIds, PortBooks};
use crate::neighbours::Report;
use crate::{Origin, Router};

const REPORT_COST: Duration = Duration::from_micros(100);
const REPORT_BURST: u32 = 50;

/// One router's place in its team.
#[derive(Clone)]
pub struct Shard {
    pub(crate) index: usize,
    pub(crate) size: usize,
    /// This many of the first routers are homes to peers.
    pub(crate) homes: usize,
    pub(crate) port_books: Arc<PortBooks>,
}

impl Shard {
    /// `homes` is at most 255.
    pub fn team(size: usize, homes: usize, echo_ids: Option<&'static EchoIds>) -> Vec<Self> {
        let port_books = Arc::new(PortBooks::new(echo_ids));
        (0..size).map(|index| Self { index, size, homes, port_books: port_books.clone() }).collect()
    }

    pub fn alone() -> Self {
        Self::team(1, 1, None).remove(0)
    }

    /// `None` if the router of this number is this one.
    #[inline(always)]
    pub(crate) fn other(&self, router: usize) -> Option<u8> {
        (router != self.index).then_some(router as u8)
    }

    /// The peer's home, unless that is here.
    #[inline(always)]
    pub(crate) fn away(&self, tunnel: TunnelId) -> Option<u8> {
        if self.size == 1 { None } else { self.other(tunnel.index() % self.homes) }
    }
}

/// Where another router takes up a packet.
#[derive(Clone, Copy)]
pub enum Step {
    /// From the start. The packet has taken on its carrier's congestion mark.
    FromPeer,
    /// It is for one of the NAT's addresses.
    Translate,
    /// Only the peer's policy remains.
    Enter(TunnelId),
    /// It is a datagram of our own. A loop of them shows only where all are seen.
    Nest(TunnelId),
    Reassemble,
}

/// From one router to another.
pub struct Handoff(Task);

enum Task {
    Packet { frame: Frame, origin: Origin, step: Step, longest_fragment: usize, stamp: u32 },
    Neighbour { port: usize, report: Report },
    PathMtu { remote: Address, port: u16, mtu: usize },
}

impl Handoff {
    /// Otherwise it is news, without which packets cannot flow at all.
    pub fn is_packet(&self) -> bool {
        matches!(self.0, Task::Packet { .. })
    }

    pub fn into_frame(self) -> Option<Frame> {
        if let Task::Packet { frame, .. } = self.0 { Some(frame) } else { None }
    }
}

impl Router {
    /// Routers hear of a change at different moments. This differs if a tunnel that the packet is about has
    /// gone to another peer on one side only.
    #[inline]
    fn stamp(&self, origin: Origin, step: Step) -> u32 {
        let closures = |tunnel: TunnelId| self.closures.get(tunnel.index()).map_or(0, |it| u32::from(*it));
        let from = if let Origin::Tunnel(tunnel) = origin { closures(tunnel) } else { 0 };
        from << 16 | if let Step::Enter(tunnel) | Step::Nest(tunnel) = step { closures(tunnel) } else { 0 }
    }

    pub(crate) fn count_closure(&mut self, tunnel: TunnelId) {
        if self.closures.len() <= tunnel.index() {
            self.closures.resize(tunnel.index() + 1, 0);
        }
        self.closures[tunnel.index()] = self.closures[tunnel.index()].wrapping_add(1);
    }

    #[inline(never)]
    pub(crate) fn hand_over(&mut self, to: u8, step: Step, origin: Origin, frame: Frame, trip: Trip) {
        let (longest_fragment, stamp) = (trip.longest_fragment, self.stamp(origin, step));
        self.errands
            .push((to.into(), Handoff(Task::Packet { frame, origin, step, longest_fragment, stamp })));
    }

    fn tell_all(&mut self, news: impl Fn() -> Task) {
        let others = (0..self.seat.size).filter(|other| *other != self.seat.index);
        self.errands.extend(others.map(|other| (other, Handoff(news()))));
    }

    /// An answer arrives on one queue, whichever router has asked.
    #[cold]
    pub(crate) fn share_neighbours(&mut self, port: usize) {
        for report in std::mem::take(&mut self.ports[port].heard) {
            self.tell_all(|| Task::Neighbour { port, report });
        }
    }

    /// Only the router that sent the packet can tell a forged report, and anyone can forge one.
    pub(crate) fn share_path_mtu(&mut self, remote: Address, port: u16, mtu: usize, now: Time) {
        if self.report_allowance.take(now, REPORT_COST, REPORT_BURST) {
            self.tell_all(|| Task::PathMtu { remote, port, mtu });
        }
    }

    pub fn take_errand(&mut self, Handoff(task): Handoff, context: &mut Context) {
        match task {
            Task::Packet { frame, origin, step, stamp, .. } if stamp != self.stamp(origin, step) => {
                context.sink.discard(frame, DropReason::SessionExpired)
            }
            Task::Packet { frame, origin, step, longest_fragment, .. } => {
                self.take_up(frame, origin, step, Trip { now: context.now, longest_fragment }, context)
            }
            Task::Neighbour { port, report } => {
                self.ports[port].take_report(report, context);
            }
            Task::PathMtu { remote, port, mtu } => {
                self.path_mtus.on_report(remote, port, mtu, context.now);
            }
        }
    }

    fn take_up(&mut self, mut frame: Frame, origin: Origin, step: Step, trip: Trip, context: &mut Context) {
        let judged = match (step, origin, IpView::parse(&mut frame)) {
            (Step::FromPeer, Origin::Tunnel(tunnel), _) => {
                return self.take_from_tunnel(Inner { frame, tunnel, ecn: 0 }, trip, context);
            }
            (Step::Reassemble, ..) => Ok(Verdict::Reassemble),
            (Step::Translate, _, Ok(mut packet)) => {
                let is_hairpin = matches!(origin, Origin::Tunnel(_));
                let unknown =
                    if is_hairpin { Verdict::Drop(DropReason::NoNatMapping) } else { Verdict::Local };
                self.judge_translated(&mut packet, trip).unwrap_or(Ok(unknown))
            }
            (Step::Enter(tunnel), _, Ok(mut packet)) => Ok(self.enter(&mut packet, tunnel, trip)),
            (Step::Nest(tunnel), _, Ok(packet)) => {
                Ok(Verdict::Tunnel { tunnel, ecn: packet.class() & ecn::MASK })
            }
            _ => Ok(Verdict::Drop(DropReason::Malformed)),
        };
        match origin {
            Origin::Host => self.carry_out_for_host(judged, frame, trip, context),
            _ => self.carry_out(judged, origin, frame, trip, context),
        }
    }
}
