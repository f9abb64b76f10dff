//! A lane's loop, and what it does between bursts: help, spin, nap or sleep.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use lanegate_packet::Time;
use lanegate_packet::tunnel::ControlPlane;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::{Input, Ready, Worker};
use crate::bell::EventAlarm;
use crate::clock;
use crate::outlets::{TCP, UDP};
use crate::pace::Wait;
use crate::sync::atomic::Ordering;

/// Queues are spun on for this long after their last packet. If one has no descriptor, the thread then naps
/// for an eighth of the time that it has been idle, so a packet's delay stays small beside the gap before it.
const SPIN_TIME: Duration = Duration::from_micros(200);
const NAP_SHARE: u32 = 8;
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// Beside busy queues, quiet descriptors cost one system call this often.
const DESCRIPTOR_GAP: Duration = Duration::from_micros(100);

impl Ready {
    fn any(&self) -> bool {
        self.host || self.underlays.as_flattened().contains(&true)
    }
}

impl<C: ControlPlane> Worker<C> {
    /// Runs until the handle is dropped, or a port is gone.
    pub fn run(mut self) -> io::Result<()> {
        self.attach();
        let (mut last_busy, mut next_look) = (clock::time(), Time::default());
        let lives_on_descriptors = self.inlets.queues.is_empty() && self.team.plan.receives(self.index);
        while !self.team.is_stopped.load(Ordering::Relaxed) {
            let mut is_busy = self.step()?;
            if !self.has_room() {
                is_busy |= self.bear_overload()?;
            } else if std::mem::take(&mut self.owes_help) || !is_busy {
                is_busy |= self.help();
            }
            let now = self.stages.context.now;
            if is_busy {
                last_busy = clock::time();
                self.team.note_work(self.index, last_busy.since(now));
            }
            let is_sending = self.outlets.resume();
            let timeout = self.timeout(now.since(last_busy), is_sending, lives_on_descriptors);
            if timeout != Some(Duration::ZERO) {
                self.rest(timeout, lives_on_descriptors)?;
            } else if lives_on_descriptors || now >= next_look {
                self.ready = self.poll(Some(Duration::ZERO), true, None)?;
            } else if !is_busy {
                // The thread that we wait for, ours or the kernel's, may be waiting for this CPU.
                std::thread::yield_now();
                continue;
            } else {
                continue;
            }
            next_look = if self.ready.any() { now } else { now + DESCRIPTOR_GAP };
        }
        Ok(())
    }

    fn has_work(&self) -> bool {
        let has_room = self.has_room();
        // The exit takes the entrance's jobs only while it has room of its own.
        let mut unloadable = self.team.conveyors.iter().take(if has_room { 2 } else { 1 });
        self.desk().orders.has_items()
            || self.desk().news.has_items()
            || self.has_leftovers()
            || (has_room && (self.desk().parcels.has_items() || !self.parcels.is_empty() || self.ready.any()))
            || (self.index == 0 && unloadable.any(|conveyor| conveyor.has_finished()))
            || (self.team.plan.helps(self.index) && self.team.has_unclaimed_job())
            || self.team.is_stopped.load(Ordering::Relaxed)
    }

    fn timeout(&self, idle_time: Duration, is_sending: bool, lives_on_descriptors: bool) -> Option<Duration> {
        let spins = !lives_on_descriptors || self.conveyor().is_some_and(|conveyor| conveyor.len() > 0);
        if (spins && idle_time < SPIN_TIME) || self.has_work() {
            return Some(Duration::ZERO);
        }
        let must_look = self.inlets.queues.iter().any(|(_, queue)| queue.descriptor().is_none());
        if must_look || is_sending || !self.has_room() {
            return Some((idle_time.max(SPIN_TIME) / NAP_SHARE).min(LONGEST_NAP));
        }
        self.next_deadline().map(|deadline| deadline.since(self.stages.context.now))
    }

    fn rest(&mut self, timeout: Option<Duration>, is_paced: bool) -> io::Result<()> {
        let wait = if is_paced { self.pace.next_wait(self.stages.context.now) } else { Wait::Sleep };
        let (timeout, with_host) = match wait {
            Wait::Sleep => (timeout, true),
            Wait::PauseHost(pause) => (Some(pause), false),
            Wait::SpinUntil(end) => loop {
                self.ready = self.poll(Some(Duration::ZERO), true, None)?;
                let (now, has_work) = (clock::time(), self.has_work());
                if has_work || now >= end {
                    self.pace.on_spun(now, has_work);
                    return Ok(());
                }
            },
        };
        // Without room we do not listen to the inputs, so room that came meanwhile must count as work.
        let had_room = self.has_room();
        let has_work = || self.has_work() || self.has_room() != had_room;
        let sleep = |alarm: &EventAlarm| self.poll(timeout, with_host, Some(alarm));
        self.ready = self.desk().bell.sleep_unless(has_work, sleep).transpose()?.unwrap_or_default();
        Ok(())
    }

    fn descriptors(
        &self,
        with_host: bool,
        with_queues: bool,
    ) -> impl Iterator<Item = (Input, BorrowedFd<'_>)> {
        let underlays =
            [UDP, TCP].into_iter().filter(|which| *which == TCP || self.team.plan.receives(self.index));
        let underlays = underlays.flat_map(|which| {
            let descriptors = self.outlets.underlays[which].iter().flat_map(|carrier| carrier.descriptors());
            descriptors.enumerate().map(move |(at, descriptor)| (Input::Underlay(which, at), descriptor))
        });
        let host = self.inlets.host.iter().filter(move |_| with_host);
        let queues = self.inlets.queues.iter().enumerate().filter(move |_| with_queues);
        underlays
            .chain(host.filter_map(|host| Some((Input::Host, host.descriptor()?))))
            .chain(queues.filter_map(|(at, (_, queue))| Some((Input::Queue(at), queue.descriptor()?))))
    }

    /// With an alarm it may sleep, and then the queues' descriptors count too.
    fn poll(
        &self,
        timeout: Option<Duration>,
        with_host: bool,
        alarm: Option<&EventAlarm>,
    ) -> io::Result<Ready> {
        // An input that we cannot read must not end a sleep, but it keeps its place in the round.
        let listens = alarm.is_none() || self.has_room();
        let inputs = || self.descriptors(with_host, alarm.is_some()).filter(|_| listens);
        let descriptors = inputs().map(|(_, descriptor)| descriptor).chain(alarm.map(EventAlarm::descriptor));
        let mut polled: Vec<_> = descriptors.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
        let mut ready = Ready::default();
        if polled.is_empty() {
            return Ok(ready);
        }
        match poll(&mut polled, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let mut events = polled.iter().map(|it| !it.revents().is_empty());
        for ((input, _), is_ready) in inputs().zip(&mut events) {
            match input {
                Input::Host => ready.host = is_ready,
                Input::Underlay(which, at) => ready.underlays[which][at] = is_ready,
                _ => {}
            }
        }
        alarm.filter(|_| events.next() == Some(true)).inspect(|alarm| alarm.silence());
        Ok(ready)
    }
}
