//! The state that the engine's threads share.

use std::io;
use std::time::Duration;

use lanegate_packet::tunnel::{Context, ControlPlane, DataPlane, Punted};
use lanegate_packet::{Address, DropReason, Now};

use crate::commands::EngineCommand;
use crate::handoff::Mailboxes;
use crate::nested_loops::LoopingFlows;
use crate::plan::{EXIT, ThreadPlan};
use crate::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use crate::sync::{CachePadded, Doorbell, Inbox, JobRing};

type Message<C> = <<C as ControlPlane>::Data as DataPlane>::Message;
type Event<C> = <<C as ControlPlane>::Data as DataPlane>::Event;
pub type Cipher<C> = <<C as ControlPlane>::Data as DataPlane>::Cipher;
type Call<C> = Box<dyn FnOnce(&mut C, Now, &mut Vec<EngineCommand<<C as ControlPlane>::Data>>) + Send>;

/// Asks the kernel to resolve a neighbour of the mirrored (XDP) port with this index. It must not block.
pub type ResolveNeighbour = Box<dyn Fn(u16, Address) + Send + Sync>;

/// The cipher work of one batch. It refers to no worker's state, so any thread can run it.
pub struct Job<P: DataPlane> {
    pub inbound: P::Inbound,
    pub outbound: P::Outbound,
}

impl<P: DataPlane> Default for Job<P> {
    fn default() -> Self {
        Self { inbound: P::Inbound::default(), outbound: P::Outbound::default() }
    }
}

/// What a thread needs to run jobs.
#[derive(Default)]
pub struct JobRunner<Cipher> {
    pub cipher: Cipher,
    /// The job ring to try first. The rings take turns, so that neither starves the other.
    first_ring: usize,
}

pub struct Shared<C: ControlPlane> {
    pub plan: ThreadPlan,
    pub looping_flows: LoopingFlows,
    pub control_inbox: Inbox<Message<C>, Event<C>, Call<C>>,
    /// For each worker.
    pub mailboxes: Vec<Mailboxes<C::Data>>,
    /// In a pipeline, one for each worker to submit to. The exit collects from all of them.
    pub job_rings: Vec<JobRing<Job<C::Data>>>,
    pub crypto_doorbells: Vec<Doorbell>,
    pub resolve_neighbour: Option<ResolveNeighbour>,
    /// How many of the control plane's messages that may be dropped, such as cookie replies, have found their worker's
    /// mailbox full.
    pub unsent_replies: CachePadded<AtomicU64>,
    /// While this is set, the control thread runs no timer. Only that thread changes it.
    pub are_timers_paused: AtomicBool,
    is_stopped: AtomicBool,
    /// How many nanoseconds each thread has been busy: the workers, then the crypto workers.
    busy: Vec<CachePadded<AtomicU64>>,
}

impl<C: ControlPlane> Shared<C> {
    pub fn new(plan: ThreadPlan, resolve_neighbour: Option<ResolveNeighbour>) -> io::Result<Self> {
        let rings = if plan.is_pipeline() { plan.workers() } else { 0 };
        Ok(Self {
            plan,
            looping_flows: LoopingFlows::default(),
            control_inbox: Inbox::default(),
            mailboxes: (0..plan.workers()).map(|_| Mailboxes::new()).collect::<io::Result<_>>()?,
            job_rings: (0..rings).map(|_| JobRing::new(plan.job_ring_slots())).collect(),
            crypto_doorbells: (0..plan.crypto_workers())
                .map(|_| Doorbell::new())
                .collect::<io::Result<_>>()?,
            resolve_neighbour,
            unsent_replies: CachePadded::default(),
            are_timers_paused: AtomicBool::new(false),
            is_stopped: AtomicBool::new(false),
            busy: (0..plan.threads()).map(|_| CachePadded::default()).collect(),
        })
    }

    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
        for doorbell in self.mailboxes.iter().map(|it| &it.doorbell).chain(&self.crypto_doorbells) {
            doorbell.ring();
        }
    }

    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::Relaxed)
    }

    /// Passes handshakes and events from a worker to the control thread.
    #[inline]
    pub fn punt(&self, punted: &mut Punted<Message<C>, Event<C>>, context: &mut Context) {
        if !punted.messages.is_empty() || !punted.events.is_empty() {
            context.sink.drops.add(DropReason::HandshakeQueueFull, self.control_inbox.deliver(punted));
        }
    }

    /// Each thread adds only to its own busy time, so no atomic addition is needed.
    #[inline]
    pub fn add_busy_time(&self, thread: usize, time: Duration) {
        let busy = &self.busy[thread];
        busy.store(busy.load(Ordering::Relaxed) + time.as_nanos() as u64, Ordering::Relaxed);
    }

    pub fn busy_times(&self) -> Vec<Duration> {
        self.busy.iter().map(|busy| Duration::from_nanos(busy.load(Ordering::Relaxed))).collect()
    }

    pub fn has_unclaimed_job(&self) -> bool {
        self.job_rings.iter().any(JobRing::has_unclaimed)
    }

    /// Runs one job that no other thread has claimed. Returns whether there was one.
    pub fn run_job(&self, runner: &mut JobRunner<Cipher<C>>) -> bool {
        runner.first_ring =
            if runner.first_ring + 1 < self.job_rings.len() { runner.first_ring + 1 } else { 0 };
        let (later, sooner) = self.job_rings.split_at(runner.first_ring);
        let mut run = |job: &mut Job<C::Data>| {
            C::Data::decrypt(&mut runner.cipher, &mut job.inbound);
            C::Data::encrypt(&mut runner.cipher, &mut job.outbound);
        };
        let has_run = sooner.iter().chain(later).any(|ring| ring.run_next(&mut run));
        if has_run {
            self.mailboxes[EXIT].doorbell.ring();
        }
        has_run
    }

    /// Wakes the first sleeping crypto worker, so that under a light load the same few work and the rest stay asleep.
    pub fn wake_a_crypto_worker(&self) {
        let _ = self.crypto_doorbells.iter().any(Doorbell::ring);
    }
}
