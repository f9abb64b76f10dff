//! A thread with a router and a data plane. It takes a burst from each of its inputs in turn through the
//! stages. In a pipeline it leaves the cipher to whichever thread is free.

mod shed;
mod wait;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use lanegate_packet::tunnel::{ControlPlane, DataPlane};
use lanegate_packet::{BURST, DropReason, Drops, Frame, Time};
use lanegate_ports::{MAX_UNDERLAY_DESCRIPTORS, Receive, Underlay};
use lanegate_router::{Router, RouterChange};

use crate::clock;
use crate::conveyor::Conveyor;
use crate::counters::{Counters, PacketCount};
use crate::orders::WorkerOrder;
use crate::outlets::{Outlets, TCP, UDP};
use crate::pace::{Pace, Side};
use crate::plan::ThreadPlan;
use crate::stages::{Job, Stages};
use crate::team::{Desk, Hand, Parcel, Team};

/// Sealing fewer packets than this costs less than handing them to another thread.
const WORTH_A_WORKER: usize = 16;

#[derive(Clone, Copy)]
enum Input {
    /// For a pipeline's exit: the jobs of the entrance.
    Entrance,
    Parcels,
    Host,
    /// Which carrier, and which of its descriptors.
    Underlay(usize, usize),
    /// Which of the lane's queues.
    Queue(usize),
}

/// The descriptors that were found readable, and have not been read since.
#[derive(Default)]
struct Ready {
    host: bool,
    underlays: [[bool; MAX_UNDERLAY_DESCRIPTORS]; 2],
}

#[derive(Default)]
pub struct Inlets {
    /// Each with its device.
    pub queues: Vec<(usize, Box<dyn Receive>)>,
    pub host: Option<Box<dyn Receive>>,
}

pub struct Worker<C: ControlPlane> {
    index: usize,
    team: Arc<Team<C>>,
    stages: Stages<C::Data>,
    hand: Hand<C::Data>,
    inlets: Inlets,
    outlets: Outlets,
    inputs: Vec<Input>,
    /// A full conveyor ends a round. The next begins where it ended, so that no input starves another.
    next_input: usize,
    ready: Ready,
    frames: Vec<Frame>,
    parcels: VecDeque<Parcel>,
    pace: Pace,
    shedding_paid_until: Time,
    /// It has loaded a job without waking a worker.
    owes_help: bool,
}

impl<C: ControlPlane> Worker<C> {
    pub(crate) fn new(
        index: usize,
        team: Arc<Team<C>>,
        stages: Stages<C::Data>,
        inlets: Inlets,
        outlets: Outlets,
    ) -> Self {
        let underlays =
            [UDP, TCP].map(|which| (0..MAX_UNDERLAY_DESCRIPTORS).map(move |at| Input::Underlay(which, at)));
        let inputs = (index == 0 && team.conveyors.len() > 1)
            .then_some(Input::Entrance)
            .into_iter()
            .chain([Input::Parcels])
            .chain(underlays.into_iter().flatten())
            .chain([Input::Host])
            .chain((0..inlets.queues.len()).map(Input::Queue))
            .collect();
        let (hand, next_input, ready, frames, parcels, pace, shedding_paid_until) = Default::default();
        Self {
            index,
            team,
            stages,
            hand,
            inlets,
            outlets,
            inputs,
            next_input,
            ready,
            frames,
            parcels,
            pace,
            shedding_paid_until,
            owes_help: false,
        }
    }

    /// Prepares the calling thread for [`Worker::step`].
    pub fn attach(&mut self) {
        self.inlets.queues.iter_mut().for_each(|(_, queue)| queue.attach());
        self.outlets.attach();
    }

    pub fn drops(&self) -> &Drops {
        &self.stages.context.sink.drops
    }

    pub fn router(&self) -> &Router {
        &self.stages.router
    }

    pub(crate) fn plan(&self) -> ThreadPlan {
        self.team.plan
    }

    fn desk(&self) -> &Desk<C::Data> {
        &self.team.desks[self.index]
    }

    #[inline]
    fn conveyor(&self) -> Option<&Conveyor<Job<C::Data>>> {
        self.team.conveyors.get(self.index)
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.conveyor().is_none_or(Conveyor::has_room)
    }

    /// Follows orders and timers, and takes one burst from each input. Returns whether any had one.
    pub fn step(&mut self) -> io::Result<bool> {
        let now = clock::time();
        self.stages.context.now = now;
        if self.desk().orders.has_items() {
            self.follow_orders();
        }
        if self.desk().news.has_items() {
            self.take_news();
        }
        // Unloading makes the room that a relayed batch needs for its second visit.
        let mut is_busy = false;
        while self.index == 0 && self.conveyor().is_some() && self.unload(0) {
            is_busy = true;
        }
        for _ in 0..self.inputs.len() {
            if !self.has_room() {
                break;
            }
            let input = self.inputs[self.next_input];
            self.next_input = if self.next_input + 1 == self.inputs.len() { 0 } else { self.next_input + 1 };
            is_busy |= self.take(input)?;
        }
        let is_due = self.next_deadline().is_some_and(|deadline| deadline <= now);
        if is_due {
            self.serve_timers();
        }
        if is_due || self.has_leftovers() {
            self.advance();
        }
        Ok(is_busy)
    }

    /// Work that no input will announce.
    fn has_leftovers(&self) -> bool {
        (self.stages.protocol.has_backlog() || self.stages.waiting() > 0) && self.has_room()
    }

    fn next_deadline(&self) -> Option<Time> {
        self.stages.router.next_deadline().into_iter().chain(self.outlets.next_deadline()).min()
    }

    fn serve_timers(&mut self) {
        let Stages { router, context, .. } = &mut self.stages;
        router.on_deadline(context);
        if let Some(ask_kernel) = &self.team.ask_kernel {
            router.wanted_neighbours().for_each(|(port, address)| ask_kernel(port, address));
        }
    }

    #[inline]
    fn take(&mut self, input: Input) -> io::Result<bool> {
        match input {
            Input::Entrance => return Ok(self.unload(1)),
            Input::Parcels => return Ok(self.take_parcels()),
            Input::Host => {
                let Stages { router, context, .. } = &mut self.stages;
                let Some(host) = self.inlets.host.as_mut().filter(|_| self.ready.host) else {
                    return Ok(false);
                };
                self.ready.host = false;
                host.receive(&mut self.frames, context)?;
                self.pace.on_batch(Side::Host, self.frames.len(), context.now);
                if let Some(traffic) = self.outlets.device_traffic.last_mut() {
                    traffic.received.add(PacketCount::of(self.frames.iter().map(|frame| frame.len())));
                }
                router.take_from_host(&mut self.frames, context);
            }
            Input::Underlay(which, at) => {
                if !std::mem::take(&mut self.ready.underlays[which][at]) || !self.read_carrier(which, at) {
                    return Ok(false);
                }
                self.pace.on_batch(
                    Side::Underlay,
                    self.stages.router.received.len(),
                    self.stages.context.now,
                );
            }
            Input::Queue(at) => {
                let device = self.read_queue(at)?;
                if self.frames.is_empty() {
                    return Ok(false);
                }
                self.stages.router.take_from_device(device, &mut self.frames, &mut self.stages.context);
            }
        }
        self.advance();
        Ok(true)
    }

    /// Fills `frames`, and returns the queue's device.
    #[inline]
    fn read_queue(&mut self, at: usize) -> io::Result<usize> {
        let (device, queue) = &mut self.inlets.queues[at];
        queue.receive(&mut self.frames, &mut self.stages.context)?;
        self.outlets.device_traffic[*device]
            .received
            .add(PacketCount::of(self.frames.iter().map(|it| it.len())));
        Ok(*device)
    }

    /// Returns whether there is such a carrier.
    fn read_carrier(&mut self, which: usize, at: usize) -> bool {
        let Some(carrier) = &mut self.outlets.underlays[which] else { return false };
        let (received, context) = (&mut self.stages.router.received, &mut self.stages.context);
        let before = received.len();
        carrier.receive(at, received, context);
        let tally = PacketCount::of(received[before..].iter().map(|datagram| datagram.frame.len()));
        self.outlets.carrier_traffic[which].received.add(tally);
        true
    }

    fn unload(&mut self, conveyor: usize) -> bool {
        let has_job = self.team.conveyors[conveyor].unload(&mut self.stages.job);
        if has_job {
            if conveyor != self.index {
                self.team.desks[conveyor].bell.ring();
            }
            self.stages.finish();
            self.advance();
        }
        has_job
    }

    fn take_parcels(&mut self) -> bool {
        self.team.desks[self.index].parcels.take(&mut self.parcels);
        if self.parcels.is_empty() {
            return false;
        }
        let mut parcels = std::mem::take(&mut self.parcels);
        self.unpack(parcels.drain(..parcels.len().min(BURST)));
        self.parcels = parcels;
        true
    }

    /// It makes no job, so it need not wait for room.
    #[cold]
    fn take_news(&mut self) {
        let mut news = VecDeque::new();
        self.desk().news.take(&mut news);
        self.unpack(news.into_iter());
    }

    fn unpack(&mut self, parcels: impl Iterator<Item = Parcel>) {
        let Stages { router, context, .. } = &mut self.stages;
        for parcel in parcels {
            match parcel {
                Parcel::Handoff(errand) => router.take_errand(errand, context),
                Parcel::Send(device, frame) => self.outlets.borrowed[device].push(frame),
                Parcel::Segment(frame) => router.to_streams.push(frame),
                Parcel::OverTcp(datagram) => self.outlets.over_tcp.push(datagram),
            }
        }
        self.outlets.send_borrowed(context);
        self.advance();
    }

    #[cold]
    fn follow_orders(&mut self) {
        let (mut orders, mut reports) = (VecDeque::new(), Vec::new());
        self.desk().orders.take(&mut orders);
        for order in orders {
            match order {
                WorkerOrder::Protocol(output) => self.stages.follow(output),
                WorkerOrder::Router(change) => {
                    if let (RouterChange::ListenTcp(port), Some(streams)) =
                        (&change, &mut self.outlets.streams)
                    {
                        streams.listen_port = *port;
                    }
                    self.stages.router.apply(change, &mut self.stages.context);
                }
                WorkerOrder::UdpUnderlay(carrier) => self.set_carrier(UDP, carrier),
                WorkerOrder::TcpUnderlay(carrier) => self.set_carrier(TCP, carrier),
                WorkerOrder::Tap(tap) => self.stages.context.sink.tap = tap,
                WorkerOrder::Report(answer) => reports.push(answer),
            }
        }
        self.advance();
        for answer in reports {
            crate::wipe_stack();
            let _ = answer.send(self.counters());
        }
    }

    fn counters(&self) -> Counters {
        Counters {
            drops: self.drops().clone(),
            devices: self.outlets.device_traffic.clone(),
            underlays: self.outlets.carrier_traffic,
            nat_flows: self.router().nat_flows(),
            spare_frames: self.stages.context.allocator.spare_frames(),
        }
    }

    fn set_carrier(&mut self, which: usize, carrier: Option<Box<dyn Underlay>>) {
        (self.outlets.underlays[which], self.ready.underlays[which]) = (carrier, Default::default());
    }

    /// Takes what the router holds as far as this lane can, and sends the results.
    fn advance(&mut self) {
        self.outlets.take_segments(&mut self.stages.router, &mut self.stages.context);
        if self.stages.waiting() > 0 || self.stages.protocol.has_backlog() {
            while self.start_job() && self.stages.waiting() > 0 {}
        }
        let Stages { router, protocol, context, sealed, .. } = &mut self.stages;
        self.outlets.send(sealed, router, context);
        self.outlets.post_parcels(&self.team.desks, router, context);
        let punted = protocol.punted();
        if !punted.messages.is_empty() || !punted.events.is_empty() {
            context.sink.drops.add(DropReason::HandshakeQueueFull, self.team.inbox.deliver(punted));
        }
        context.sink.flush();
    }

    /// Returns whether it has finished the job too.
    #[inline]
    fn start_job(&mut self) -> bool {
        let (team, is_small) = (&*self.team, self.stages.waiting() < WORTH_A_WORKER);
        // At the exit, a job may skip an empty conveyor without overtaking anything.
        let conveyor =
            team.conveyors.get(self.index).filter(|it| !(is_small && self.index == 0 && it.len() == 0));
        match conveyor {
            None => {
                self.stages.begin();
                self.stages.job.run(&mut self.hand.cipher);
                self.stages.finish();
            }
            Some(conveyor) if conveyor.has_room() => {
                let needs_worker = !is_small || !team.plan.helps(self.index) || conveyor.has_unclaimed();
                self.stages.begin();
                conveyor.load(&mut self.stages.job);
                if needs_worker {
                    team.wake_a_worker();
                }
                self.owes_help |= !needs_worker;
            }
            Some(_) => self.stages.refuse(),
        }
        conveyor.is_none()
    }

    /// In a pipeline, does one job of the workers' if this lane may. Returns whether it has.
    pub fn help(&mut self) -> bool {
        self.team.plan.helps(self.index) && self.team.do_job(&mut self.hand)
    }
}
