//! A pipeline's thread that only seals and opens.

use std::sync::Arc;
use std::time::Duration;

use lanegate_packet::tunnel::ControlPlane;
use rustix::event::{PollFd, PollFlags, poll};

use crate::clock;
use crate::sync::atomic::Ordering;
use crate::team::{Hand, Team};

/// About what a sleep and a wake-up cost.
const SPIN_TIME: Duration = Duration::from_micros(50);

pub struct CryptoWorker<C: ControlPlane> {
    index: usize,
    team: Arc<Team<C>>,
    hand: Hand<C::Data>,
}

impl<C: ControlPlane> CryptoWorker<C> {
    pub(crate) fn new(index: usize, team: Arc<Team<C>>) -> Self {
        Self { index, team, hand: Hand::default() }
    }

    /// Does one job. Returns whether there was one.
    pub fn step(&mut self) -> bool {
        self.team.do_job(&mut self.hand)
    }

    /// Runs until the handle is dropped.
    pub fn run(mut self) {
        while !self.team.is_stopped.load(Ordering::Relaxed) {
            let start = clock::time();
            match self.step() {
                true => {
                    self.team.note_work(self.team.plan.workers() + self.index, clock::time().since(start))
                }
                false => self.wait(),
            }
        }
    }

    fn wait(&self) {
        let has_work = || self.team.has_unclaimed_job() || self.team.is_stopped.load(Ordering::Relaxed);
        let end = clock::time() + SPIN_TIME;
        while clock::time() < end {
            if has_work() {
                return;
            }
            // The thread that would make work may be waiting for this CPU.
            std::thread::yield_now();
        }
        crate::wipe_stack();
        self.team.worker_bells[self.index].sleep_unless(has_work, |alarm| {
            // After an error or a signal we only look once more.
            let _ = poll(&mut [PollFd::from_borrowed_fd(alarm.descriptor(), PollFlags::IN)], None);
            alarm.silence();
        });
    }
}
