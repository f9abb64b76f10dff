//! Runs the data path's cipher work: on the worker's own thread, or in a pipeline as a job for any free thread.

use std::sync::Arc;

use lanegate_packet::tunnel::{ControlPlane, DataPlane};

use crate::plan::Roles;
use crate::shared::{Cipher, Job, JobRunner, Shared};
use crate::sync::JobRing;

/// Fewer packets than this cost less to encrypt than to pass to another thread.
const SMALL_JOB: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum CipherMode {
    /// This thread does the cipher work at once.
    Inline,
    /// The work goes on the job ring.
    Pipelined,
    /// The job ring is full, so data must be dropped.
    Overloaded,
}

pub struct CipherStage<C: ControlPlane> {
    shared: Arc<Shared<C>>,
    worker: usize,
    roles: Roles,
    /// The job that the data path is filling.
    pub job: Job<C::Data>,
    /// The job last collected from a job ring. It is empty unless `has_collected` is set.
    finished: Job<C::Data>,
    has_collected: bool,
    runner: JobRunner<Cipher<C>>,
    /// Set when a job was too small to wake a crypto worker for, so that this worker must run it.
    pub must_run_job: bool,
}

impl<C: ControlPlane> CipherStage<C> {
    pub fn new(shared: Arc<Shared<C>>, worker: usize) -> Self {
        Self {
            roles: shared.plan.roles(worker),
            shared,
            worker,
            job: Job::default(),
            finished: Job::default(),
            has_collected: false,
            runner: JobRunner::default(),
            must_run_job: false,
        }
    }

    /// The ring on which this worker puts its jobs. There is none outside a pipeline.
    #[inline]
    pub fn ring(&self) -> Option<&JobRing<Job<C::Data>>> {
        self.shared.job_rings.get(self.worker)
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.ring().is_none_or(JobRing::has_room)
    }

    /// Takes the oldest job off a worker's ring, if it is finished. Only a pipeline's exit calls this.
    pub fn collect(&mut self, worker: usize) -> bool {
        self.has_collected = self.shared.job_rings[worker].collect(&mut self.finished);
        if self.has_collected && worker != self.worker {
            // That worker may be asleep, waiting for room on its ring.
            self.shared.mailboxes[worker].doorbell.ring();
        }
        self.has_collected
    }

    #[inline]
    pub fn choose_mode(&mut self, packets: usize) -> CipherMode {
        // The exit may do a small batch itself, but only if no earlier job is pending: that would reorder packets.
        let may_skip_ring =
            !std::mem::take(&mut self.has_collected) && self.roles.is_exit && packets < SMALL_JOB;
        match self.ring() {
            None => CipherMode::Inline,
            Some(ring) if may_skip_ring && ring.len() == 0 => CipherMode::Inline,
            Some(ring) if ring.has_room() => CipherMode::Pipelined,
            Some(_) => CipherMode::Overloaded,
        }
    }

    /// Returns decrypted packets: those of `job` if the mode is inline, or else those of the collected job.
    #[inline]
    pub fn decrypt(&mut self, mode: CipherMode) -> &mut <C::Data as DataPlane>::Inbound {
        if mode != CipherMode::Inline {
            return &mut self.finished.inbound;
        }
        C::Data::decrypt(&mut self.runner.cipher, &mut self.job.inbound);
        &mut self.job.inbound
    }

    /// Returns encrypted packets: those of `job` if the mode is inline, or else those of the collected job. If the mode
    /// is pipelined, it also submits `job`, which has about `job_size` packets in both directions together.
    #[inline]
    pub fn encrypt(&mut self, mode: CipherMode, job_size: usize) -> &mut <C::Data as DataPlane>::Outbound {
        if mode == CipherMode::Inline {
            C::Data::encrypt(&mut self.runner.cipher, &mut self.job.outbound);
            return &mut self.job.outbound;
        }
        if mode == CipherMode::Pipelined && job_size > 0 {
            let ring = &self.shared.job_rings[self.worker];
            let runs_it_here = job_size < SMALL_JOB && self.roles.runs_jobs && !ring.has_unclaimed();
            ring.submit(&mut self.job);
            self.must_run_job |= runs_it_here;
            if !runs_it_here {
                self.shared.wake_a_crypto_worker();
            }
        }
        &mut self.finished.outbound
    }

    /// Runs one job from any ring, if that is among this worker's roles. Returns whether it has.
    pub fn run_cipher_job(&mut self) -> bool {
        self.roles.runs_jobs && self.shared.run_job(&mut self.runner)
    }
}
