//! A worker's main loop, and how it waits between bursts: by busy-polling, in short naps, or asleep in `poll`.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use lanegate_packet::Time;
use lanegate_packet::tunnel::ControlPlane;
use lanegate_ports::LONGEST_NAP;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use smallvec::SmallVec;

use super::pace::Wait;
use super::{Mode, Readable, Worker};
use crate::clock;
use crate::datapath::Input;
use crate::handoff::Priority;
use crate::io::{TCP, UDP};
use crate::sync::EventFd;

/// Receive queues are busy-polled for this long after their last packet.
const SPIN_TIME: Duration = Duration::from_micros(200);
/// A queue without a descriptor (DPDK) cannot wake us. So the worker then naps for one part in this many of the time
/// that it has been idle, which keeps a packet's delay small beside the gap before it.
const NAP_SHARE: u32 = 8;
/// While it busy-polls queues, a worker spends a system call on its idle sockets and TUN device only this often.
const DESCRIPTOR_GAP: Duration = Duration::from_micros(100);
/// Polling up to this many descriptors needs no allocation. Only a sleep on many XDP queues has more.
const USUAL_DESCRIPTORS: usize = 16;

impl Readable {
    fn any(&self) -> bool {
        self.host || self.sockets.as_flattened().contains(&true)
    }
}

impl<C: ControlPlane> Worker<C> {
    /// Runs until the engine's handle is dropped, or a port is gone.
    pub fn run(mut self) -> io::Result<()> {
        self.attach();
        let mut last_busy = clock::time();
        let mut next_poll = Time::default();
        while !self.datapath.shared.is_stopped() {
            let mut is_busy = self.step()?;
            if self.mode != Mode::Running {
                self.wait_while_not_running(is_busy);
                continue;
            }
            if !self.has_room() {
                is_busy |= self.handle_overload()?;
            } else if std::mem::take(&mut self.datapath.cipher.must_run_job) || !is_busy {
                is_busy |= self.run_cipher_job();
            }
            let now = self.now();
            if is_busy {
                last_busy = clock::time();
                self.datapath.shared.add_busy_time(self.index, last_busy.since(now));
            }
            let is_transmitting = self.datapath.io.resume_transmitting();
            let timeout = self.timeout(now.since(last_busy), is_transmitting);
            if timeout != Some(Duration::ZERO) {
                self.wait(timeout)?;
            } else if self.is_on_kernel_path() || now >= next_poll {
                self.readable = self.poll(Some(Duration::ZERO), true, None)?;
            } else if !is_busy {
                // The thread that we wait for, ours or the kernel's, may be waiting for this CPU.
                std::thread::yield_now();
                continue;
            } else {
                continue;
            }
            next_poll = if self.readable.any() { now } else { now + DESCRIPTOR_GAP };
        }
        Ok(())
    }

    /// Whether this worker receives, and only from sockets and the TUN device.
    fn is_on_kernel_path(&self) -> bool {
        self.roles.receives && self.datapath.io.queues.is_empty()
    }

    pub(super) fn has_work(&self) -> bool {
        let (shared, has_room) = (&self.datapath.shared, self.has_room());
        // The exit collects the entrance's jobs only while its own ring has room for the packets that they relay.
        let mut rings =
            shared.job_rings.iter().enumerate().filter(|(worker, _)| has_room || *worker == self.index);
        self.mailboxes().commands.has_items()
            || self.has_handoffs(Priority::Control)
            || self.can_forward_queued()
            || (has_room && (self.has_handoffs(Priority::Data) || self.readable.any()))
            || (has_room && self.datapath.host_queue.has_frames())
            || (self.roles.is_exit && rings.any(|(_, ring)| ring.has_finished()))
            || (self.roles.runs_jobs && shared.has_unclaimed_job())
            || shared.is_stopped()
    }

    /// How long the worker may sleep: zero while it busy-polls, and `None` until something wakes it.
    fn timeout(&self, idle_time: Duration, is_transmitting: bool) -> Option<Duration> {
        let spins =
            !self.is_on_kernel_path() || self.datapath.cipher.ring().is_some_and(|ring| ring.len() > 0);
        if (spins && idle_time < SPIN_TIME) || self.has_work() {
            return Some(Duration::ZERO);
        }
        let for_work_in_progress = (is_transmitting || !self.has_room()).then_some(LONGEST_NAP);
        let longest_nap = self.datapath.io.longest_nap().into_iter().chain(for_work_in_progress).min();
        let nap = longest_nap.map(|longest| (idle_time.max(SPIN_TIME) / NAP_SHARE).min(longest));
        // A timer that is due cannot run while the job ring is full.
        let timer = self.next_deadline().filter(|_| self.has_room());
        timer.map(|deadline| deadline.since(self.now())).into_iter().chain(nap).min()
    }

    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        let wait = if self.is_on_kernel_path() { self.pace.next_wait(self.now()) } else { Wait::Sleep };
        let (timeout, host) = match wait {
            Wait::Sleep => (timeout, true),
            Wait::PauseHost(pause) => (Some(pause), false),
            Wait::SpinUntil(end) => loop {
                // The kernel may have woken the program that is to reply on this very CPU.
                std::thread::yield_now();
                self.readable = self.poll(Some(Duration::ZERO), true, None)?;
                let (now, has_work) = (clock::time(), self.has_work());
                if has_work || now >= end {
                    self.pace.on_spun(now, has_work);
                    return Ok(());
                }
            },
        };
        // With a full job ring, `poll` ignores the inputs. So do not sleep if the ring has gained room meanwhile.
        let had_room = self.has_room();
        let has_work = || self.has_work() || self.has_room() != had_room;
        let sleep = |waker: &EventFd| self.poll(timeout, host, Some(waker));
        self.readable =
            self.mailboxes().doorbell.sleep_unless(has_work, sleep).transpose()?.unwrap_or_default();
        Ok(())
    }

    fn descriptors(&self, host: bool, queues: bool) -> impl Iterator<Item = (Input, BorrowedFd<'_>)> {
        let io = &self.datapath.io;
        let underlays = [UDP, TCP].into_iter().filter(|underlay| *underlay == TCP || self.roles.receives);
        let sockets = underlays.flat_map(|underlay| {
            let all = io.sockets[underlay].iter().flat_map(|sockets| sockets.descriptors());
            all.enumerate().map(move |(descriptor, it)| (Input::Socket { underlay, descriptor }, it))
        });
        let host = io.host.iter().filter(move |_| host);
        let queues = io.queues.iter().enumerate().filter(move |_| queues);
        sockets
            .chain(host.filter_map(|host| Some((Input::Host, host.descriptor()?))))
            .chain(queues.filter_map(|(at, (_, queue))| Some((Input::Queue(at), queue.descriptor()?))))
    }

    /// Polls the sockets, and with `host` the TUN device. With a `waker` it may sleep, and polls receive queues too.
    fn poll(&self, timeout: Option<Duration>, host: bool, waker: Option<&EventFd>) -> io::Result<Readable> {
        // While the job ring is full no input can be read, so a readable one must not end the sleep.
        let listens = waker.is_none() || self.has_room();
        let inputs = || self.descriptors(host, waker.is_some()).filter(|_| listens);
        let descriptors = inputs().map(|(_, descriptor)| descriptor).chain(waker.map(EventFd::descriptor));
        let mut polled: SmallVec<[_; USUAL_DESCRIPTORS]> =
            descriptors.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
        let mut readable = Readable::default();
        if polled.is_empty() {
            return Ok(readable);
        }
        match poll(&mut polled, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let mut events = polled.iter().map(|it| !it.revents().is_empty());
        for ((input, _), is_readable) in inputs().zip(&mut events) {
            match input {
                Input::Host => readable.host = is_readable,
                Input::Socket { underlay, descriptor } => {
                    readable.sockets[underlay][descriptor] = is_readable
                }
                _ => {}
            }
        }
        waker.filter(|_| events.next() == Some(true)).inspect(|waker| waker.reset());
        Ok(readable)
    }
}
