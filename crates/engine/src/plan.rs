//! The three ways to lay the stages on threads.
//!
//! A lane is a thread with a router and a data plane of its own. A worker only seals and opens.

use lanegate_packet::BURST;
use serde::{Deserialize, Serialize};

use crate::team::{MAX_NEWS, MAX_PARCELS};

pub const MAX_THREADS: usize = 64;
/// From this many threads on, a pipeline's entrance and exit have one each.
const SPLIT_FROM: usize = 4;
/// From this many on, the entrance leaves the cipher to the others, and so always has time to shed load.
const DEVOTED_FROM: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Architecture {
    /// One lane does everything.
    #[default]
    Single,
    /// Each lane takes its own queues through every stage.
    Workers,
    /// Batches pass an entrance, any worker, and an exit that keeps their order.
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

    /// In a pipeline the first is the exit, and the last the entrance.
    pub fn workers(self) -> usize {
        if self.is_pipeline() { 1 + usize::from(self.threads >= SPLIT_FROM) } else { self.threads }
    }

    pub fn crypto_workers(self) -> usize {
        self.threads - self.workers()
    }

    /// The lanes', then the workers'.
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

    pub(crate) fn receives(self, worker: usize) -> bool {
        !self.is_pipeline() || worker == self.workers() - 1
    }

    /// Whether the lane seals and opens when it has nothing else to do.
    pub(crate) fn helps(self, worker: usize) -> bool {
        self.is_pipeline() && (worker == 0 || self.threads < DEVOTED_FROM)
    }

    /// The most batches on one lane's conveyor.
    pub(crate) fn slots(self) -> usize {
        (4 * self.threads).next_power_of_two().clamp(16, 64)
    }

    /// The most frames that can be between threads.
    pub fn held_frames(self) -> usize {
        let on_conveyor = if self.is_pipeline() { self.slots() * BURST } else { 0 };
        let in_mailbox = if self.workers() > 1 { 2 * (MAX_PARCELS + MAX_NEWS) } else { 0 };
        self.workers() * (on_conveyor + in_mailbox)
    }
}
