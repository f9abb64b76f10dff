//! A worker's part in a pause: it finishes the packets that it has read, and then only carries out commands.

use std::io;

use lanegate_packet::tunnel::ControlPlane;
use rustix::event::{PollFd, PollFlags, poll};

use super::{Readable, Worker};
use crate::datapath::Input;
use crate::handoff::Priority;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Running,
    /// The worker reads no port or socket and runs no timer, but forwards what is inside the engine.
    Draining,
    /// The worker never runs the data path, so it takes no nonce and touches no port.
    Paused,
}

#[derive(Clone, Copy)]
pub struct Progress {
    pub work_done: u64,
    pub holds_packets: bool,
}

impl<C: ControlPlane> Worker<C> {
    pub(super) fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
        self.readable = Readable::default();
        self.datapath.io.release_spare_frames();
    }

    pub(super) fn progress(&self) -> Progress {
        let path = &self.datapath;
        let holds_packets = self.has_handoffs(Priority::Data)
            || self.has_handoffs(Priority::Control)
            || path.has_queued_packets()
            || path.host_queue.has_frames()
            || path.router.has_delayed_packets()
            || path.cipher.ring().is_some_and(|ring| ring.len() > 0);
        Progress { work_done: self.work_done, holds_packets }
    }

    /// In place of [`Worker::step`]'s round over all inputs. Returns whether there was work.
    #[cold]
    pub(super) fn drain(&mut self) -> io::Result<bool> {
        if self.mode == Mode::Paused {
            return Ok(false);
        }
        let mut is_busy = self.serve(Input::Handoffs(Priority::Control))? | self.run_cipher_job();
        while self.roles.is_exit && self.serve(Input::FinishedJob { worker: self.index })? {
            is_busy = true;
        }
        // With no descriptor marked as readable, the host's input has only the packets that were read earlier.
        for at in 0..self.inputs.len() {
            if self.has_room() && !matches!(self.inputs[at], Input::Queue(_)) {
                is_busy |= self.serve(self.inputs[at])?;
            }
        }
        if self.has_room() && (self.datapath.router.has_delayed_packets() || self.can_forward_queued()) {
            self.datapath.router.release_delayed_early(&mut self.datapath.batch);
            self.datapath.forward(Input::Queued)?;
            is_busy = true;
        }
        self.datapath.io.resume_transmitting();
        self.work_done += u64::from(is_busy);
        Ok(is_busy)
    }

    #[cold]
    pub(super) fn wait_while_not_running(&self, was_busy: bool) {
        if self.mode == Mode::Draining && (was_busy || self.progress().holds_packets) {
            return std::thread::yield_now();
        }
        // Whoever posts a handoff or finishes a job rings the doorbell too.
        let has_work = || match self.mode {
            Mode::Paused => self.mailboxes().commands.has_items() || self.datapath.shared.is_stopped(),
            _ => self.has_work(),
        };
        self.mailboxes().doorbell.sleep_unless(has_work, |waker| {
            let _ = poll(&mut [PollFd::from_borrowed_fd(waker.descriptor(), PollFlags::IN)], None);
            waker.reset();
        });
    }
}
