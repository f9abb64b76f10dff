//! The three architectures, which spread the data path over threads, and each thread's roles.
//!
//! A worker is a thread with its own router and its own view of the peers. A crypto worker only runs the cipher.

use lanegate_packet::MAX_BATCH;
use lanegate_packet::tunnel::TunnelId;
use serde::{Deserialize, Serialize};

use crate::handoff::{MAX_CONTROL_HANDOFFS, MAX_DATA_HANDOFFS};

pub const MAX_THREADS: usize = 64;
/// From this many threads on, a pipeline's entrance and exit are two workers. With fewer, one worker is both.
const SEPARATE_EXIT_FROM: usize = 4;
/// From this many threads on, the entrance runs no cipher jobs, and so always has time to shed load.
const DEDICATED_ENTRANCE_FROM: usize = 8;

/// In a pipeline, the worker that collects finished jobs in order, and transmits.
pub(crate) const EXIT: usize = 0;
/// The worker that sends the control plane's messages. It is the first, which exists in every plan.
pub(crate) const CONTROL_SENDER: usize = 0;
/// The worker that has all TCP connections. `EngineCommand::split_for` relies on its being `CONTROL_SENDER`.
pub(crate) const TCP_OWNER: usize = CONTROL_SENDER;

/// Which parts of the data path a worker runs.
#[derive(Clone, Copy)]
pub(crate) struct Roles {
    /// The worker reads receive queues, the TUN device and UDP sockets. In a pipeline only the entrance does.
    pub receives: bool,
    pub is_exit: bool,
    /// In a pipeline, the worker runs cipher jobs when it has nothing else to do.
    pub runs_jobs: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Architecture {
    /// One worker does everything.
    #[default]
    Single,
    /// Run to completion: each worker takes the packets of its own queues through every stage.
    Workers,
    /// Batches pass an entrance worker, then any thread for the cipher, then an exit worker that keeps their order.
    Pipeline,
}

impl Architecture {
    pub const NAMES: [(&str, Self); 3] =
        [("single", Self::Single), ("workers", Self::Workers), ("pipeline", Self::Pipeline)];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ThreadPlan {
    architecture: Architecture,
    threads: usize,
}

impl Default for ThreadPlan {
    fn default() -> Self {
        Self::new(Architecture::Single, 1)
    }
}

impl ThreadPlan {
    pub fn new(architecture: Architecture, threads: usize) -> Self {
        let most = if architecture == Architecture::Single { 1 } else { MAX_THREADS };
        Self { architecture, threads: threads.clamp(1, most) }
    }

    pub fn architecture(self) -> Architecture {
        self.architecture
    }

    pub fn threads(self) -> usize {
        self.threads
    }

    pub(crate) fn is_pipeline(self) -> bool {
        self.architecture == Architecture::Pipeline
    }

    pub fn workers(self) -> usize {
        if self.is_pipeline() { 1 + usize::from(self.threads >= SEPARATE_EXIT_FROM) } else { self.threads }
    }

    pub fn crypto_workers(self) -> usize {
        self.threads - self.workers()
    }

    /// The names of the workers, then those of the crypto workers. Status and metrics show them.
    pub fn thread_names(self) -> impl Iterator<Item = String> {
        let is_split = self.is_pipeline() && self.workers() > 1;
        let worker =
            move |at: usize| if is_split { ["exit", "entrance"][at].into() } else { format!("packets {at}") };
        (0..self.workers()).map(worker).chain((0..self.crypto_workers()).map(|at| format!("cipher {at}")))
    }

    /// How many queues of one device can be put to use.
    pub fn queues(self) -> usize {
        if self.is_pipeline() { 1 } else { self.threads }
    }

    /// In a pipeline, the worker that receives and submits jobs.
    pub(crate) fn entrance(self) -> Option<usize> {
        self.is_pipeline().then(|| self.workers() - 1)
    }

    /// The worker that encrypts for a tunnel which needs one sender. Under `workers` it also has the tunnel's policy.
    #[inline]
    pub(crate) fn sender_of(self, tunnel: TunnelId) -> usize {
        self.entrance().unwrap_or(tunnel.index() % self.threads)
    }

    pub(crate) fn roles(self, worker: usize) -> Roles {
        let is_exit = self.is_pipeline() && worker == EXIT;
        Roles {
            receives: self.entrance().is_none_or(|entrance| entrance == worker),
            is_exit,
            runs_jobs: is_exit || (self.is_pipeline() && self.threads < DEDICATED_ENTRANCE_FROM),
        }
    }

    /// The most batches on one job ring.
    pub(crate) fn job_ring_slots(self) -> usize {
        (4 * self.threads).next_power_of_two().clamp(16, 64)
    }

    /// The most frames that can wait between threads, for which the pools need room.
    pub fn held_frames(self) -> usize {
        let on_ring = if self.is_pipeline() { self.job_ring_slots() * MAX_BATCH } else { 0 };
        let in_mailbox = if self.workers() > 1 { 2 * (MAX_DATA_HANDOFFS + MAX_CONTROL_HANDOFFS) } else { 0 };
        self.workers() * (on_ring + in_mailbox)
    }
}
