//! A pipeline's thread that only encrypts and decrypts.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use lanegate_packet::tunnel::ControlPlane;
use rustix::event::{PollFd, PollFlags, poll};

use crate::clock;
use crate::shared::{Cipher, JobRunner, Shared};

/// How long to busy-poll for the next job before sleeping: about what a sleep and a wake-up cost.
const SPIN_TIME: Duration = Duration::from_micros(50);

pub struct CryptoWorker<C: ControlPlane> {
    index: usize,
    shared: Arc<Shared<C>>,
    runner: JobRunner<Cipher<C>>,
}

impl<C: ControlPlane> CryptoWorker<C> {
    pub(crate) fn new(index: usize, shared: Arc<Shared<C>>) -> Self {
        Self { index, shared, runner: JobRunner::default() }
    }

    /// Runs one job. Returns whether there was one.
    pub fn step(&mut self) -> bool {
        self.shared.run_job(&mut self.runner)
    }

    /// Runs until the engine's handle is dropped.
    pub fn run(mut self) -> io::Result<()> {
        let thread = self.shared.plan.workers() + self.index;
        while !self.shared.is_stopped() {
            let start = clock::time();
            match self.step() {
                true => self.shared.add_busy_time(thread, clock::time().since(start)),
                false => self.wait(),
            }
        }
        Ok(())
    }

    fn wait(&self) {
        let has_work = || self.shared.has_unclaimed_job() || self.shared.is_stopped();
        let end = clock::time() + SPIN_TIME;
        while clock::time() < end {
            if has_work() {
                return;
            }
            // The thread that would submit a job may be waiting for this CPU.
            std::thread::yield_now();
        }
        crate::wipe_stack();
        self.shared.crypto_doorbells[self.index].sleep_unless(has_work, |waker| {
            // An error or a signal only makes us look for a job once more.
            let _ = poll(&mut [PollFd::from_borrowed_fd(waker.descriptor(), PollFlags::IN)], None);
            waker.reset();
        });
    }
}
