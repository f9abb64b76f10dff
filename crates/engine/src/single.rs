//! The `single` architecture: one thread takes each burst through every stage.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;
use lanegate_packet::tunnel::{ControlPlane, DataPlane};
use lanegate_packet::{DropReason, Drops, Frame, Time};
use lanegate_ports::{MAX_CARRIER_DESCRIPTORS, Port};
use lanegate_router::{Change, Router};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::carriers::Carriers;
use crate::clock;
use crate::inbox::Inbox;
use crate::orders::{Order, Orders};
use crate::pace::{Pace, Side, Wait};
use crate::stages::Stages;

/// Polled ports are spun on for this long after their last packet. Then the thread naps for an eighth of
/// the time that it has been idle, so the delay that a packet meets stays small beside the gap before it.
const SPIN_TIME: Duration = Duration::from_micros(200);
const NAP_SHARE: u32 = 8;
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// Beside busy polled ports, quiet descriptors cost one system call this often.
const DESCRIPTOR_GAP: Duration = Duration::from_micros(100);

#[derive(Clone, Copy)]
enum Source {
    Orders,
    Host,
    /// Which carrier, and which of its descriptors.
    Carrier(usize, usize),
}

const MAX_SOURCES: usize = 2 + 2 * MAX_CARRIER_DESCRIPTORS;

pub struct Single<C: ControlPlane> {
    stages: Stages<C::Data>,
    host: Option<Box<dyn Port>>,
    ports: Vec<Box<dyn Port>>,
    carriers: Carriers,
    inbox: Arc<Inbox<C>>,
    orders: Arc<Orders<C::Data>>,
    frames: Vec<Frame>,
    pace: Pace,
    is_stopped: bool,
}

impl<C: ControlPlane> Single<C> {
    pub(crate) fn new(
        stages: Stages<C::Data>,
        host: Option<Box<dyn Port>>,
        ports: Vec<Box<dyn Port>>,
        inbox: Arc<Inbox<C>>,
        orders: Arc<Orders<C::Data>>,
    ) -> Self {
        let carriers = Carriers::new(!ports.is_empty());
        Self {
            stages,
            host,
            ports,
            carriers,
            inbox,
            orders,
            frames: Vec::new(),
            pace: Pace::default(),
            is_stopped: false,
        }
    }

    /// Runs until the handle is dropped, or a port is gone.
    pub fn run(mut self) -> io::Result<()> {
        self.attach();
        let (mut last_busy, mut next_look) = (clock::time(), Time::default());
        while !self.is_stopped {
            let mut is_busy = self.step()?;
            let now = self.stages.context.now;
            let idle_time = now.since(last_busy);
            let timeout = if self.stages.protocol.has_backlog() {
                Some(Duration::ZERO)
            } else if self.ports.is_empty() {
                self.stages.router.next_deadline().map(|deadline| deadline.since(now))
            } else if is_busy || idle_time < SPIN_TIME {
                Some(Duration::ZERO)
            } else {
                Some((idle_time / NAP_SHARE).min(LONGEST_NAP))
            };
            if !self.is_stopped
                && (self.ports.is_empty() || timeout != Some(Duration::ZERO) || now >= next_look)
            {
                let were_ready = self.serve_descriptors(timeout)?;
                next_look = if were_ready { now } else { now + DESCRIPTOR_GAP };
                is_busy |= were_ready;
            }
            if is_busy {
                last_busy = self.stages.context.now;
            }
        }
        Ok(())
    }

    /// Prepares the calling thread for [`Single::step`].
    pub fn attach(&mut self) {
        self.ports.iter_mut().for_each(|port| port.attach());
    }

    /// Follows orders and timers, and takes one burst from each polled port. Returns whether any had one.
    pub fn step(&mut self) -> io::Result<bool> {
        let now = clock::time();
        self.stages.context.now = now;
        self.follow_orders();
        let mut is_busy = false;
        for port in 0..self.ports.len() {
            self.ports[port].receive(&mut self.frames, &mut self.stages.context)?;
            if !self.frames.is_empty() {
                is_busy = true;
                self.stages.router.take_from_device(port, &mut self.frames, &mut self.stages.context);
                self.finish_batch();
            }
        }
        let is_due = self.stages.router.next_deadline().is_some_and(|deadline| deadline <= now);
        if is_due {
            self.stages.router.on_deadline(&mut self.stages.context);
        }
        let is_stream_due =
            self.carriers.streams.as_ref().and_then(|it| it.next_deadline()).is_some_and(|it| it <= now);
        if is_due || is_stream_due || self.stages.protocol.has_backlog() {
            self.finish_batch();
        }
        Ok(is_busy)
    }

    pub fn drops(&self) -> &Drops {
        &self.stages.context.bin.drops
    }

    pub fn router(&self) -> &Router {
        &self.stages.router
    }

    fn follow_orders(&mut self) {
        let Some(orders) = self.orders.take() else { return };
        let mut reports = Vec::new();
        for order in orders {
            match order {
                Order::Protocol(output) => self.stages.follow(output),
                Order::Router(change) => {
                    if let (Change::ListenTcp(port), Some(streams)) = (&change, &mut self.carriers.streams) {
                        streams.listen_port = *port;
                    }
                    self.stages.router.apply(change, &mut self.stages.context);
                }
                Order::UdpCarrier(carrier) => self.carriers.kernel[0] = carrier,
                Order::TcpCarrier(carrier) => self.carriers.kernel[1] = carrier,
                Order::Report(answer) => reports.push(answer),
                Order::Stop => self.is_stopped = true,
            }
        }
        self.finish_batch();
        reports.into_iter().for_each(|answer| drop(answer.send(self.drops().clone())));
    }

    fn poll(&self, timeout: Option<Duration>, with_host: bool) -> io::Result<ArrayVec<Source, MAX_SOURCES>> {
        let mut sources = ArrayVec::<_, MAX_SOURCES>::new();
        for (which, carrier) in self.carriers.kernel.iter().enumerate() {
            let descriptors = carrier.iter().flat_map(|carrier| carrier.descriptors()).enumerate();
            sources.extend(descriptors.map(|(at, descriptor)| (Source::Carrier(which, at), descriptor)));
        }
        sources.extend(
            self.host
                .iter()
                .filter(|_| with_host)
                .filter_map(|host| Some((Source::Host, host.descriptor()?))),
        );
        sources.push((Source::Orders, self.orders.bell()));
        let mut polled: ArrayVec<_, MAX_SOURCES> = sources
            .iter()
            .map(|(_, descriptor)| PollFd::from_borrowed_fd(*descriptor, PollFlags::IN))
            .collect();
        match poll(&mut polled, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        Ok(sources
            .iter()
            .zip(&polled)
            .filter(|(_, it)| !it.revents().is_empty())
            .map(|((source, _), _)| *source)
            .collect())
    }

    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<ArrayVec<Source, MAX_SOURCES>> {
        if !self.ports.is_empty() || timeout == Some(Duration::ZERO) {
            return self.poll(timeout, true);
        }
        match self.pace.next_wait(self.stages.context.now) {
            Wait::Sleep => self.poll(timeout, true),
            Wait::PauseHost(pause) => self.poll(Some(pause), false),
            Wait::SpinUntil(end) => loop {
                let (ready, now) = (self.poll(Some(Duration::ZERO), true)?, clock::time());
                if !ready.is_empty() || now >= end {
                    self.pace.on_spun(now, !ready.is_empty());
                    return Ok(ready);
                }
            },
        }
    }

    /// Returns whether any was ready.
    fn serve_descriptors(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        let ready = self.wait(timeout)?;
        self.stages.context.now = clock::time();
        for &source in &ready {
            let Stages { router, context, .. } = &mut self.stages;
            match (source, &mut self.host) {
                (Source::Host, Some(host)) => {
                    host.receive(&mut self.frames, context)?;
                    self.pace.on_batch(Side::Host, self.frames.len(), context.now);
                    router.take_from_host(&mut self.frames, context);
                }
                (Source::Carrier(which, at), _) => {
                    self.carriers.kernel[which]
                        .iter_mut()
                        .for_each(|it| it.receive(at, &mut router.received, context));
                    self.pace.on_batch(Side::Carrier, router.received.len(), context.now);
                }
                _ => self.orders.silence_bell(),
            }
            self.finish_batch();
        }
        Ok(!ready.is_empty())
    }

    /// Runs the remaining stages on what the router holds, and sends the results.
    fn finish_batch(&mut self) {
        self.carriers.take_segments(&mut self.stages.router, &mut self.stages.context);
        self.stages.run();
        let Stages { router, protocol, context, sealed, .. } = &mut self.stages;
        if !sealed.is_empty() {
            self.carriers.send(sealed, router, context);
        }
        for (device, frames) in router.to_devices().filter(|(_, frames)| !frames.is_empty()) {
            self.ports[device].send(frames, context);
        }
        match &mut self.host {
            Some(host) if !router.to_host.is_empty() => host.send(&mut router.to_host, context),
            _ => router.to_host.drain(..).for_each(|frame| context.bin.discard(frame, DropReason::NoRoute)),
        }
        let mail = protocol.mail();
        if !mail.messages.is_empty() || !mail.signals.is_empty() {
            context.bin.drops.add(DropReason::HandshakeQueueFull, self.inbox.deliver(mail));
        }
        context.bin.empty();
    }
}
