//! Passes packets from one worker to another, when the other has the state or the transmit queue that they need.

use std::collections::VecDeque;
use std::io;

use lanegate_packet::tunnel::{DataPlane, Datagram};
use lanegate_packet::{DropReason, Frame, MAX_BATCH};
use lanegate_router::{Batch, Notice, PacketHandoff, Router};

use crate::commands::EngineCommand;
use crate::sync::{Doorbell, Mailbox};

/// The most handoffs in a worker's data mailbox, and in its control mailbox. Further ones are dropped.
pub const MAX_DATA_HANDOFFS: usize = 2048;
pub const MAX_CONTROL_HANDOFFS: usize = 512;

pub enum Handoff {
    /// A packet for the router that owns its NAT or policy state.
    Route(PacketHandoff),
    Notice(Notice),
    /// A frame for a device (`None`: the TUN device) on which the sending worker has no transmit queue.
    Transmit(Option<usize>, Frame),
    /// A received IP packet, and a datagram to send, for the worker that has the TCP connections.
    TcpSegment(Frame),
    TcpDatagram(Datagram),
}

/// A worker's two handoff mailboxes. `Control` takes notices, and the ARP, NDP and handshakes that find `Data` full.
#[derive(Clone, Copy)]
pub enum Priority {
    Data,
    Control,
}

/// How the other threads reach one worker.
pub struct Mailboxes<P: DataPlane> {
    pub commands: Mailbox<EngineCommand<P>>,
    /// By [`Priority`].
    handoffs: [Mailbox<Handoff>; 2],
    pub doorbell: Doorbell,
}

impl<P: DataPlane> Mailboxes<P> {
    pub fn new() -> io::Result<Self> {
        Ok(Self { commands: Mailbox::default(), handoffs: Default::default(), doorbell: Doorbell::new()? })
    }
}

/// The handoffs that one worker has yet to post, and those that it has yet to process.
pub struct Handoffs {
    worker: usize,
    /// The current batch's handoffs, by receiving worker.
    outgoing: Vec<Vec<Handoff>>,
    has_outgoing: bool,
    /// By [`Priority`], what has been taken from the mailbox and not yet been processed.
    incoming: [VecDeque<Handoff>; 2],
}

impl Handoffs {
    pub fn new(worker: usize, workers: usize) -> Self {
        let outgoing = (0..workers).map(|_| Vec::new()).collect();
        Self { worker, outgoing, has_outgoing: false, incoming: Default::default() }
    }

    #[inline]
    pub fn has_incoming<P: DataPlane>(&self, all: &[Mailboxes<P>], priority: Priority) -> bool {
        !self.incoming[priority as usize].is_empty()
            || all[self.worker].handoffs[priority as usize].has_items()
    }

    /// Takes one batch from the data mailbox, or everything from the control mailbox.
    pub fn take<P: DataPlane>(
        &mut self,
        all: &[Mailboxes<P>],
        priority: Priority,
    ) -> impl ExactSizeIterator<Item = Handoff> {
        let incoming = &mut self.incoming[priority as usize];
        all[self.worker].handoffs[priority as usize].take(incoming);
        let most = if let Priority::Data = priority { MAX_BATCH } else { MAX_CONTROL_HANDOFFS };
        incoming.drain(..incoming.len().min(most))
    }

    pub fn add(&mut self, worker: usize, handoffs: impl IntoIterator<Item = Handoff>) {
        self.outgoing[worker].extend(handoffs);
        self.has_outgoing = true;
    }

    /// Posts the router's handoffs and those that were added, with one lock for each receiving worker.
    #[inline]
    pub fn post<P: DataPlane>(&mut self, all: &[Mailboxes<P>], router: &Router, batch: &mut Batch) {
        for (worker, packet) in batch.to_other_worker.drain(..) {
            self.add(worker, [Handoff::Route(packet)]);
        }
        let own = self.worker;
        for notice in batch.to_all_workers.drain(..) {
            (0..all.len()).filter(|it| *it != own).for_each(|it| self.add(it, [Handoff::Notice(notice)]));
        }
        if !std::mem::take(&mut self.has_outgoing) {
            return;
        }
        for (outgoing, mailboxes) in self.outgoing.iter_mut().zip(all).filter(|(it, _)| !it.is_empty()) {
            let [data, control] = &mailboxes.handoffs;
            data.post(outgoing, |it| if let Handoff::Notice(_) = it { 0 } else { MAX_DATA_HANDOFFS });
            // Control packets are looked for only among those that found no room, so normally this costs nothing.
            if !outgoing.is_empty() {
                let is_control = |handoff: &mut Handoff| match handoff {
                    Handoff::Notice(_) => true,
                    Handoff::Transmit(_, frame) => router.may_be_control(frame, P::is_control),
                    Handoff::TcpDatagram(datagram) => P::is_control(&datagram.frame),
                    Handoff::Route(_) | Handoff::TcpSegment(_) => false,
                };
                let mut urgent = outgoing.extract_if(.., is_control).collect();
                control.post(&mut urgent, |_| MAX_CONTROL_HANDOFFS);
                outgoing.append(&mut urgent);
            }
            mailboxes.doorbell.ring();
            for refused in outgoing.drain(..) {
                let frame = match refused {
                    Handoff::Notice(_) => continue,
                    Handoff::Route(packet) => {
                        packet.discard(DropReason::Overload, batch);
                        continue;
                    }
                    Handoff::Transmit(_, frame) | Handoff::TcpSegment(frame) => frame,
                    Handoff::TcpDatagram(datagram) => datagram.frame,
                };
                batch.context.sink.discard(frame, DropReason::Overload);
            }
        }
    }
}
