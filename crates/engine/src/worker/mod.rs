//! A worker: a thread that runs the [data path](crate::datapath) on each of its inputs in turn, and between batches
//! carries out commands and timers.

mod overload;
mod pace;
mod pause;
mod wait;

use std::collections::VecDeque;
use std::io;

use lanegate_packet::tunnel::{ControlOutput, ControlPlane, DataPlane, Datagram};
use lanegate_packet::{DropReason, Drops, Time};
use lanegate_ports::{MAX_UNDERLAY_DESCRIPTORS, Underlay};
use lanegate_router::RouterChange;

use self::pace::{Pace, Side};
pub use self::pause::{Mode, Progress};
use crate::clock;
use crate::commands::{EngineCommand, WorkerParts};
use crate::counters::Counters;
use crate::datapath::{DataPath, Input};
use crate::handoff::{Mailboxes, Priority};
use crate::io::{TCP, UDP};
use crate::plan::{Roles, ThreadPlan};

/// The descriptors that `poll` has found readable, and that have not been read since.
#[derive(Default)]
struct Readable {
    host: bool,
    sockets: [[bool; MAX_UNDERLAY_DESCRIPTORS]; 2],
}

pub struct Worker<C: ControlPlane> {
    index: usize,
    roles: Roles,
    datapath: DataPath<C>,
    inputs: Vec<Input>,
    /// A round over the inputs ends early when the job ring is full. The next starts here, so that no input starves.
    next_input: usize,
    readable: Readable,
    pace: Pace,
    /// The leaky bucket that limits load shedding: the time at which it will be empty again.
    shedding_paid_until: Time,
    mode: Mode,
    /// Rises whenever a worker that drains has had work.
    work_done: u64,
}

impl<C: ControlPlane> Worker<C> {
    pub(crate) fn new(index: usize, datapath: DataPath<C>) -> Self {
        let roles = datapath.shared.plan.roles(index);
        let other_rings =
            (0..datapath.shared.job_rings.len()).filter(|worker| roles.is_exit && *worker != index);
        let mut inputs: Vec<Input> = other_rings.map(|worker| Input::FinishedJob { worker }).collect();
        inputs.push(Input::Handoffs(Priority::Data));
        for underlay in [UDP, TCP] {
            inputs.extend(
                (0..MAX_UNDERLAY_DESCRIPTORS).map(|descriptor| Input::Socket { underlay, descriptor }),
            );
        }
        inputs.push(Input::Host);
        inputs.extend((0..datapath.io.queues.len()).map(Input::Queue));
        Self {
            index,
            roles,
            datapath,
            inputs,
            next_input: 0,
            readable: Readable::default(),
            pace: Pace::default(),
            shedding_paid_until: Time::default(),
            mode: Mode::Running,
            work_done: 0,
        }
    }

    /// Prepares the calling thread for [`Worker::step`].
    pub fn attach(&mut self) {
        self.datapath.io.attach();
    }

    pub fn drops(&self) -> &Drops {
        &self.datapath.batch.context.sink.drops
    }

    pub(crate) fn plan(&self) -> ThreadPlan {
        self.datapath.shared.plan
    }

    /// In a pipeline, runs one cipher job if that is among this worker's roles. Returns whether it has.
    pub fn run_cipher_job(&mut self) -> bool {
        self.datapath.cipher.run_cipher_job()
    }

    /// Carries out commands, runs timers, and forwards one batch from each input. Returns whether there was work.
    pub fn step(&mut self) -> io::Result<bool> {
        let now = clock::time();
        self.datapath.batch.context.now = now;
        if self.mailboxes().commands.has_items() {
            self.carry_out_commands()?;
        }
        if self.mode != Mode::Running {
            return self.drain();
        }
        // Control handoffs start no cipher job, so they are taken even when the job ring is full.
        self.serve(Input::Handoffs(Priority::Control))?;
        // The exit always collects from its own job ring: each job frees the slot that its relayed packets need.
        let mut is_busy = false;
        while self.roles.is_exit && self.serve(Input::FinishedJob { worker: self.index })? {
            is_busy = true;
        }
        // Timers release the packets that have waited for a rate limit, so they too need room on the job ring.
        if self.next_deadline().is_some_and(|deadline| deadline <= now) && self.has_room() {
            self.run_router_timers();
            self.datapath.forward(Input::Queued)?;
            is_busy = true;
        }
        for _ in 0..self.inputs.len() {
            if !self.has_room() {
                break;
            }
            let input = self.inputs[self.next_input];
            self.next_input = if self.next_input + 1 == self.inputs.len() { 0 } else { self.next_input + 1 };
            is_busy |= self.serve(input)?;
        }
        if self.can_forward_queued() {
            self.datapath.forward(Input::Queued)?;
        }
        Ok(is_busy)
    }

    /// Forwards one batch from `input`, unless it is known to be empty. Returns whether there was work.
    #[inline]
    fn serve(&mut self, input: Input) -> io::Result<bool> {
        let may_have_work = match input {
            Input::Host => std::mem::take(&mut self.readable.host) || self.datapath.host_queue.has_frames(),
            Input::Socket { underlay, descriptor } => {
                std::mem::take(&mut self.readable.sockets[underlay][descriptor])
            }
            Input::Handoffs(priority) => self.has_handoffs(priority),
            Input::FinishedJob { worker } => self.datapath.shared.job_rings[worker].has_finished(),
            Input::Queue(_) | Input::OverloadedQueue(_) | Input::Queued => true,
        };
        if !may_have_work {
            return Ok(false);
        }
        let count = self.datapath.forward(input)?;
        match input {
            Input::Host => self.pace.on_batch(Side::Host, count, self.now()),
            Input::Socket { .. } => self.pace.on_batch(Side::Underlay, count, self.now()),
            _ => return Ok(count > 0),
        }
        Ok(true)
    }

    fn now(&self) -> Time {
        self.datapath.batch.context.now
    }

    fn mailboxes(&self) -> &Mailboxes<C::Data> {
        &self.datapath.shared.mailboxes[self.index]
    }

    #[inline]
    fn has_handoffs(&self, priority: Priority) -> bool {
        self.datapath.handoffs.has_incoming(&self.datapath.shared.mailboxes, priority)
    }

    /// Whether the cipher stage can take another batch, which outside a pipeline it always can.
    #[inline]
    fn has_room(&self) -> bool {
        self.datapath.cipher.has_room()
    }

    fn can_forward_queued(&self) -> bool {
        self.datapath.has_queued_packets() && self.has_room()
    }

    fn next_deadline(&self) -> Option<Time> {
        self.datapath.router.next_deadline().into_iter().chain(self.datapath.tcp.next_deadline()).min()
    }

    fn run_router_timers(&mut self) {
        let DataPath { router, batch, shared, .. } = &mut self.datapath;
        router.on_deadline(batch);
        for (port, address) in batch.neighbour_requests.drain(..) {
            shared.resolve_neighbour.iter().for_each(|resolve| resolve(port, address));
        }
    }

    #[cold]
    fn carry_out_commands(&mut self) -> io::Result<()> {
        let mut commands = VecDeque::new();
        let mut reports = Vec::new();
        let mut visits = Vec::new();
        let mut frames = Vec::new();
        self.mailboxes().commands.take(&mut commands);
        for command in commands {
            let removed_tunnel = command.removed_tunnel();
            self.work_done += u64::from(!matches!(command, EngineCommand::Visit(_)));
            let DataPath { router, protocol, tcp, batch, encrypted, host_queue, .. } = &mut self.datapath;
            match command {
                EngineCommand::Protocol(ControlOutput::Command(command)) => protocol.apply(command),
                EngineCommand::Protocol(ControlOutput::Send { message, path, class, .. }) => {
                    match batch.context.allocator.copy(&message) {
                        Some(frame) => encrypted.push(Datagram { frame, path, class }),
                        None => batch.context.sink.drops.add(DropReason::NoBuffer, 1),
                    }
                }
                EngineCommand::Router(change) => {
                    if let (RouterChange::ListenTcp(port), Some(stack)) = (&change, &mut tcp.stack) {
                        stack.listen_port = *port;
                    }
                    if let RouterChange::Allow(_, tunnel) = change {
                        host_queue.on_tunnel(tunnel);
                    }
                    router.apply(change, batch);
                }
                EngineCommand::Mirror(version) => router.set_mirror(version),
                EngineCommand::Frames(mut more, _) => frames.append(&mut more),
                EngineCommand::UdpUnderlays(sockets) => self.set_sockets(UDP, sockets.into_iter().next()),
                EngineCommand::TcpUnderlay(sockets) => self.set_sockets(TCP, sockets),
                EngineCommand::Tap(tap) => batch.context.sink.tap = tap,
                EngineCommand::Report(answer) => reports.push(answer),
                EngineCommand::Mode(mode) => self.set_mode(mode),
                EngineCommand::Visit(visit) => visits.push(visit),
            }
            if let Some(tunnel) = removed_tunnel {
                self.datapath.batch.context.sink.by_tunnel.forget(tunnel);
            }
        }
        // The frames come after all commands, one of which may give a tunnel's identifier to another peer.
        let DataPath { router, batch, received, .. } = &mut self.datapath;
        if self.mode != Mode::Running {
            batch.context.sink.drops.add(DropReason::Overload, std::mem::take(&mut frames).len());
        }
        for (device, bytes) in frames {
            match batch.context.allocator.copy(&bytes) {
                Some(frame) => received.push(frame),
                None => batch.context.sink.drops.add(DropReason::NoBuffer, 1),
            }
            router.route_from_device(device, received, batch);
        }
        if self.mode != Mode::Paused {
            let DataPath { protocol, batch, .. } = &mut self.datapath;
            protocol.release_early_datagrams(&mut batch.to_decrypt, &mut batch.context);
            self.datapath.forward(Input::Queued)?;
        }
        for visit in visits {
            let progress = self.progress();
            let DataPath { router, batch, io, .. } = &mut self.datapath;
            visit(WorkerParts { router, batch, tcp_underlay: io.sockets[TCP].as_mut(), progress });
        }
        for answer in reports {
            crate::wipe_stack();
            let by_tunnel = std::mem::take(&mut self.datapath.batch.context.sink.by_tunnel);
            let _ = answer.send((self.counters(), by_tunnel));
        }
        Ok(())
    }

    fn set_sockets(&mut self, underlay: usize, sockets: Option<Box<dyn Underlay>>) {
        if let Some(old) = std::mem::replace(&mut self.datapath.io.sockets[underlay], sockets) {
            old.close(&mut self.datapath.batch.context);
        }
        self.readable.sockets[underlay].fill(false);
    }

    fn counters(&self) -> Counters {
        Counters {
            drops: self.drops().clone(),
            devices: self.datapath.io.device_traffic.clone(),
            underlays: self.datapath.io.socket_traffic,
            nat_flows: self.datapath.router.nat_flows(),
            nat_ports: self.datapath.router.nat_port_usage(),
            spare_frames: self.datapath.batch.context.allocator.spare_frames(),
        }
    }
}
