//! All that the packet threads share.

use std::io;
use std::time::Duration;

use lanegate_packet::tunnel::{ControlPlane, DataPlane, Datagram};
use lanegate_packet::{Address, Frame};
use lanegate_router::Handoff;

use crate::bell::Bell;
use crate::conveyor::Conveyor;
use crate::inbox::ControlInbox;
use crate::mailbox::Mailbox;
use crate::orders::WorkerOrder;
use crate::plan::ThreadPlan;
use crate::stages::Job;
use crate::sync::Apart;
use crate::sync::atomic::{AtomicBool, AtomicU64, Ordering};

/// Beyond this many in a lane's mailbox, packets are dropped.
pub const MAX_PARCELS: usize = 2048;
pub const MAX_NEWS: usize = 512;

/// From one lane to another.
pub enum Parcel {
    Handoff(Handoff),
    /// For a device that the sender has no queue of. The host counts as the last.
    Send(usize, Frame),
    /// The first lane has all TCP connections.
    Segment(Frame),
    OverTcp(Datagram),
}

impl Parcel {
    pub fn into_frame(self) -> Option<Frame> {
        match self {
            Self::Handoff(errand) => errand.into_frame(),
            Self::Send(_, frame) | Self::Segment(frame) | Self::OverTcp(Datagram { frame, .. }) => {
                Some(frame)
            }
        }
    }
}

/// How the others reach one lane.
pub struct Desk<P: DataPlane> {
    /// Only those that strangers can cause cheaply need a bound.
    pub orders: Mailbox<WorkerOrder<P>>,
    pub parcels: Mailbox<Parcel>,
    /// What keeps links and tunnels alive, apart so that neither kind crowds the other out.
    pub news: Mailbox<Parcel>,
    pub bell: Bell,
}

/// What a thread needs to do jobs.
pub struct Hand<P: DataPlane> {
    pub cipher: P::Cipher,
    /// The conveyor to try first. They take turns, so that neither starves the other.
    first: usize,
}

impl<P: DataPlane> Default for Hand<P> {
    fn default() -> Self {
        Self { cipher: Default::default(), first: 0 }
    }
}

/// Has the kernel ask for a neighbour of the port at this position. It must not block.
pub type AskKernel = Box<dyn Fn(u16, Address) + Send + Sync>;

pub struct Team<C: ControlPlane> {
    pub plan: ThreadPlan,
    pub inbox: ControlInbox<C>,
    pub desks: Vec<Desk<C::Data>>,
    /// In a pipeline each lane loads one. The first lane unloads them all.
    pub conveyors: Vec<Conveyor<Job<C::Data>>>,
    pub worker_bells: Vec<Bell>,
    pub ask_kernel: Option<AskKernel>,
    pub is_stopped: AtomicBool,
    /// Nanoseconds that each thread has had work for: the lanes, then the workers.
    busy: Vec<Apart<AtomicU64>>,
}

impl<C: ControlPlane> Team<C> {
    pub fn new(plan: ThreadPlan, ask_kernel: Option<AskKernel>) -> io::Result<Self> {
        let desk = |_| {
            Ok(Desk {
                orders: Mailbox::default(),
                parcels: Mailbox::default(),
                news: Mailbox::default(),
                bell: Bell::new()?,
            })
        };
        let conveyors = if plan.is_pipeline() { plan.workers() } else { 0 };
        Ok(Self {
            plan,
            inbox: ControlInbox::<C>::default(),
            desks: (0..plan.workers()).map(desk).collect::<io::Result<_>>()?,
            conveyors: (0..conveyors).map(|_| Conveyor::new(plan.slots())).collect(),
            worker_bells: (0..plan.crypto_workers()).map(|_| Bell::new()).collect::<io::Result<_>>()?,
            ask_kernel,
            is_stopped: AtomicBool::new(false),
            busy: (0..plan.threads()).map(|_| Apart::default()).collect(),
        })
    }

    /// Only the thread itself calls this.
    #[inline]
    pub fn note_work(&self, thread: usize, time: Duration) {
        let busy = &self.busy[thread];
        busy.store(busy.load(Ordering::Relaxed) + time.as_nanos() as u64, Ordering::Relaxed);
    }

    pub fn busy_times(&self) -> Vec<Duration> {
        self.busy.iter().map(|busy| Duration::from_nanos(busy.load(Ordering::Relaxed))).collect()
    }

    pub fn has_unclaimed_job(&self) -> bool {
        self.conveyors.iter().any(Conveyor::has_unclaimed)
    }

    /// Does one job, if there is one.
    pub fn do_job(&self, hand: &mut Hand<C::Data>) -> bool {
        hand.first = if hand.first + 1 < self.conveyors.len() { hand.first + 1 } else { 0 };
        let (later, sooner) = self.conveyors.split_at(hand.first);
        let has_worked = sooner.iter().chain(later).any(|it| it.work(|job| job.run(&mut hand.cipher)));
        if has_worked {
            self.desks[0].bell.ring();
        }
        has_worked
    }

    /// The same few are woken again and again, so the rest stay asleep.
    pub fn wake_a_worker(&self) {
        let _ = self.worker_bells.iter().any(Bell::ring);
    }
}
