//! The driver `filled`: the engine on its own threads, between ports whose frames are all in memory before the timing.
//! So the load needs no core, and can offer any rate: frames arrive by the clock, and a full ring misses them.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context as _, Result};
use lanegate_dataplane::protocols::Protocols;
use lanegate_engine::{EngineHandle, clock};
use lanegate_packet::tunnel::Context;
use lanegate_packet::{Allocator, BURST, Drops, Frame, Pool, Time};
use lanegate_ports::{Queue, Receive, Transmit};
use rustix::event::{EventfdFlags, eventfd};

use super::{Flood, PROBE_GAP, RING_LEN, Run, Testbed, engine, lock};
use crate::forward::network::{INSIDE, OUTSIDE};
use crate::forward::record::Record;
use crate::forward::setup::Setup;
use crate::forward::traffic::RoundInput;
use crate::measure;

/// How often to check whether a round is over. Seldom, because each check takes a packet thread's core.
const POLL_GAP: Duration = Duration::from_millis(10);

/// The frames that one receive queue gets in a round, and when they arrive.
#[derive(Default)]
struct Feed {
    /// The first `arrived` of these are in the simulated ring. Without a rate, all count as having arrived.
    coming: VecDeque<Frame>,
    arrived: usize,
    /// Nanoseconds between arrivals.
    gap: Option<f64>,
    probes: VecDeque<Frame>,
    is_loaded: bool,
    start: Option<Time>,
    /// Arrivals so far, missed ones included. Those take nothing from `coming`, which would soon be used up otherwise.
    arrivals: usize,
    /// Runs of arrivals that found room: the first, and how many.
    accepted: Vec<(usize, usize)>,
    /// Set when any feed of the round has run out. A handshake probe after that would meet no load.
    is_over: Arc<AtomicBool>,
    probes_sent: usize,
    probes_missed: usize,
}

impl Feed {
    /// Lets the frames and the probe that are due by `now` arrive.
    fn catch_up(&mut self, now: Time) {
        let start = *self.start.get_or_insert(now);
        let mut full_from = now;
        let left = self.coming.len() - self.arrived;
        if let Some(gap) = self.gap.filter(|_| left > 0) {
            let time_of = |arrival: usize| Time(start.0 + (arrival as f64 * gap) as u64);
            let due = (now.since(start).as_nanos() as f64 / gap) as usize + 1;
            let room = RING_LEN.saturating_sub(self.arrived);
            let count = due.saturating_sub(self.arrivals).min(room).min(left);
            full_from = time_of(self.arrivals + room);
            self.arrived += count;
            self.accepted.extend((count > 0).then_some((self.arrivals, count)));
            self.arrivals = if count == left { self.arrivals + count } else { due.max(self.arrivals) };
        }
        if self.is_over.load(Ordering::Relaxed) {
            self.probes.clear();
        }
        let probe_time = start + PROBE_GAP * self.probes_sent as u32 + PROBE_GAP / 2;
        if let Some(probe) = self.probes.pop_front_if(|_| probe_time <= now) {
            self.probes_sent += 1;
            if probe_time <= full_from {
                self.coming.insert(self.arrived, probe);
                self.arrived += 1;
            } else {
                self.probes_missed += 1;
            }
        }
    }

    /// When each frame that found room in the ring arrived, in the order of the frames.
    fn arrival_times(&self) -> impl Iterator<Item = Time> {
        let start = self.start.unwrap_or_default();
        let gap = self.gap.unwrap_or_default();
        let arrivals = self.accepted.iter().flat_map(|(first, count)| *first..first + count);
        arrivals.map(move |arrival| Time(start.0 + (arrival as f64 * gap) as u64))
    }
}

/// One receive queue and one send queue of a port, shared by the gateway and the benchmark's thread.
struct SharedQueue {
    feed: Mutex<Feed>,
    flood: Option<Mutex<Flood>>,
    /// Readable while frames are coming, so that a gateway that is not being measured sleeps.
    doorbell: OwnedFd,
    sent: Mutex<Vec<(Frame, Time)>>,
}

impl SharedQueue {
    fn set_feed(&self, feed: Feed) -> Result<()> {
        // The doorbell is rung under the lock, so that the gateway cannot drain the feed before it.
        let mut held = lock(&self.feed);
        *held = feed;
        self.ring_doorbell()
    }

    fn ring_doorbell(&self) -> Result<()> {
        Ok(rustix::io::write(&self.doorbell, &1u64.to_ne_bytes()).map(drop)?)
    }

    fn is_drained(&self) -> bool {
        lock(&self.feed).coming.is_empty()
    }
}

/// The gateway's handle to a [`SharedQueue`].
struct QueueHandle {
    shared: Arc<SharedQueue>,
    was_drained: bool,
}

impl Receive for QueueHandle {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.shared.doorbell.as_fd())
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, context: &mut Context) -> io::Result<()> {
        let feed = &mut *lock(&self.shared.feed);
        let before = frames.len();
        let is_flooded = self.shared.flood.as_ref().is_some_and(|flood| lock(flood).arrive(frames, context));
        if feed.coming.is_empty() && feed.probes.is_empty() {
            if !std::mem::replace(&mut self.was_drained, !is_flooded) && !is_flooded {
                let _ = rustix::io::read(&self.shared.doorbell, &mut [0; 8]);
            }
            return Ok(());
        }
        self.was_drained = false;
        feed.catch_up(if feed.gap.is_some() { clock::time() } else { context.now });
        let room = BURST - (frames.len() - before);
        let count = room.min(if feed.gap.is_some() { feed.arrived } else { feed.coming.len() });
        frames.extend(feed.coming.drain(..count));
        feed.arrived = feed.arrived.saturating_sub(count);
        if feed.is_loaded && feed.coming.len() == feed.arrived {
            feed.is_over.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    fn is_nearly_full(&self) -> bool {
        let mut feed = lock(&self.shared.feed);
        if feed.start.is_some() {
            feed.catch_up(clock::time());
        }
        feed.arrived > lanegate_ports::nearly_full_level(RING_LEN)
    }
}

impl Transmit for QueueHandle {
    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        let now = clock::time();
        if let Some(flood) = &self.shared.flood {
            lock(flood).take_answers(frames, now, context);
        }
        lock(&self.shared.sent).extend(frames.drain(..).map(|frame| (frame, now)));
    }
}

/// A round has more frames than one pool holds. All testbeds share these pools, as only one runs at a time.
static POOLS: Mutex<Vec<Allocator>> = Mutex::new(Vec::new());

fn copy(bytes: &[u8]) -> Result<Frame> {
    let mut pools = lock(&POOLS);
    if let Some(frame) = pools.iter_mut().find_map(|pool| pool.copy(bytes)) {
        return Ok(frame);
    }
    pools.push_mut(Pool::new().allocator()).copy(bytes).context("a frame is too long")
}

pub struct FilledTestbed {
    /// By side, then by queue.
    ports: [Vec<Arc<SharedQueue>>; 2],
    engine: EngineHandle<Protocols>,
}

impl FilledTestbed {
    /// `flood` has the frames that [`Self::set_flood`] repeats, if any. They are spread over the outside port's queues.
    pub fn new(setup: &Setup, cpus: &[usize], flood: &[Vec<u8>]) -> Result<Self> {
        let queues = setup.plan.queues();
        let new_queue = |side: usize, queue: usize| {
            let share = flood.chunks(flood.len().div_ceil(queues).max(1)).nth(queue);
            let flood = share.filter(|_| side == OUTSIDE).map(|frames| Mutex::new(Flood::new(frames)));
            let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            Ok(Arc::new(SharedQueue { feed: Mutex::default(), flood, doorbell, sent: Mutex::default() }))
        };
        let side = |side| (0..queues).map(|queue| new_queue(side, queue)).collect::<Result<Vec<_>>>();
        let ports = [side(INSIDE)?, side(OUTSIDE)?];
        let handle = |shared: &Arc<SharedQueue>| QueueHandle { shared: shared.clone(), was_drained: false };
        let devices =
            ports.each_ref().map(|side| side.iter().map(|it| Queue::new(handle(it), handle(it))).collect());
        let (engine, threads) = engine::start(setup, devices, Pool::new())?;
        let places: Vec<_> = if setup.is_pinned {
            cpus.iter().rev().map(|cpu| vec![*cpu]).collect()
        } else {
            vec![cpus.into()]
        };
        threads.spawn(&places, |error| panic!("a packet thread has stopped: {error}"))?;
        Ok(Self { ports, engine })
    }

    fn floods(&self) -> impl Iterator<Item = &Mutex<Flood>> {
        self.ports[OUTSIDE].iter().filter_map(|shared| shared.flood.as_ref())
    }

    /// Starts the flood at this many frames a second, or stops it. It goes on between rounds too.
    pub fn set_flood(&self, rate: Option<f64>) -> Result<()> {
        let share = rate.map(|rate| rate / self.floods().count() as f64);
        self.floods().for_each(|flood| lock(flood).set_rate(share));
        // The doorbell is rung under the feed's lock, as in `set_feed`.
        self.ports[OUTSIDE].iter().try_for_each(|shared| {
            let _held = lock(&shared.feed);
            shared.ring_doorbell()
        })
    }

    /// The sum of one of the flood's counts over all queues.
    pub fn flood_total(&self, count: fn(&Flood) -> usize) -> usize {
        self.floods().map(|flood| count(&lock(flood))).sum()
    }

    /// The replies to new peers that the gateway has sent since the last call, each with its time.
    pub fn take_new_peer_replies(&self) -> Vec<(Vec<u8>, Time)> {
        self.floods().flat_map(|flood| std::mem::take(&mut lock(flood).new_peer_replies)).collect()
    }

    /// The drops of all the gateway's threads.
    pub fn drops(&self) -> Drops {
        let mut drops = self.engine.synchronize().drops;
        drops.merge(&self.engine.call(|control, _, _| control.wireguard.drops().clone()));
        drops
    }

    fn all_queues(&self) -> impl Iterator<Item = (usize, &Arc<SharedQueue>)> {
        self.ports.iter().enumerate().flat_map(|(side, queues)| queues.iter().map(move |it| (side, it)))
    }

    /// What the gateway has sent since the last call, each frame with its side and its time.
    fn take_sent(&self) -> Vec<(usize, (Frame, Time))> {
        let mut sent = Vec::new();
        for (side, shared) in self.all_queues() {
            sent.extend(lock(&shared.sent).drain(..).map(|it| (side, it)));
        }
        sent
    }

    fn wait_until_quiet(&self, gap: Duration) {
        let mut earlier = None;
        loop {
            std::thread::sleep(gap);
            // A worker answers only between batches, so one that has lost its CPU with a batch in hand is waited for.
            let is_drained = self.all_queues().all(|(_, shared)| shared.is_drained())
                && !self.engine.on_workers(|worker| worker.progress.holds_packets).contains(&true);
            let sent: usize = self.all_queues().map(|(_, shared)| lock(&shared.sent).len()).sum();
            if std::mem::replace(&mut earlier, is_drained.then_some(sent)) == Some(sent) {
                return;
            }
        }
    }
}

impl Testbed for FilledTestbed {
    fn exchange(&mut self, frames: &[Vec<u8>]) -> Result<Vec<Vec<u8>>> {
        if !frames.is_empty() {
            let coming = frames.iter().map(|bytes| copy(bytes)).collect::<Result<_>>()?;
            self.ports[OUTSIDE][0].set_feed(Feed { coming, ..Feed::default() })?;
        }
        self.wait_until_quiet(Duration::from_micros(50));
        Ok(self.take_sent().into_iter().map(|(_, (frame, _))| frame.to_vec()).collect())
    }

    fn round_len(&self, _: usize) -> usize {
        96 << 10
    }

    fn run(&mut self, input: &RoundInput, rate: Option<f64>, record: &mut Record) -> Result<Run> {
        let count = input.items.len();
        let queues = self.ports[0].len();
        let queue_of = |number: usize| input.items[number].rss_hash as usize % queues;
        let mut feeds = [(); 2].map(|()| (0..queues).map(|_| Feed::default()).collect::<Vec<_>>());
        for number in 0..count {
            feeds[input.side][queue_of(number)].coming.push_back(copy(input.frame(number))?);
        }
        feeds[OUTSIDE][0].probes = input.probes.iter().map(|bytes| copy(bytes)).collect::<Result<_>>()?;
        let is_over = Arc::<AtomicBool>::default();
        for (feed, (_, shared)) in feeds.iter_mut().flatten().zip(self.all_queues()) {
            feed.gap = rate.map(|rate| 1e9 / rate * count as f64 / feed.coming.len().max(1) as f64);
            feed.is_loaded = !feed.coming.is_empty();
            feed.is_over = is_over.clone();
            feed.accepted.reserve(count);
            lock(&shared.sent).reserve(count + 1024);
        }
        let memory_before = measure::resident_bytes()?;
        let busy_before = self.engine.busy_times();
        for (feed, (_, shared)) in feeds.into_iter().flatten().zip(self.all_queues()) {
            if !feed.coming.is_empty() || !feed.probes.is_empty() {
                shared.set_feed(feed)?;
            }
        }
        self.wait_until_quiet(POLL_GAP);
        let memory_growth = Some(measure::resident_bytes()?.saturating_sub(memory_before));
        let busy_times =
            self.engine.busy_times().into_iter().zip(busy_before).map(|(now, then)| now - then).collect();

        let take_feed = |shared: &Arc<SharedQueue>| std::mem::take(&mut *lock(&shared.feed));
        let feeds = self.ports.each_ref().map(|side| side.iter().map(take_feed).collect::<Vec<_>>());
        let mut times: Vec<_> = feeds[input.side].iter().map(Feed::arrival_times).collect();
        record.offered_at = (0..count).map_while(|number| times[queue_of(number)].next()).collect();
        let mut sent = self.take_sent();
        sent.sort_by_key(|(_, (_, time))| *time);
        sent.iter().for_each(|(side, (frame, time))| record.note(*side, frame, *time));
        Frame::recycle(&mut sent.into_iter().map(|(_, (frame, _))| frame).collect());

        let loaded = feeds[input.side].iter().filter(|feed| feed.is_loaded);
        let start = loaded.filter_map(|feed| feed.start).min().unwrap_or_default();
        let arrivals = feeds[input.side].iter().map(|feed| feed.arrivals).sum();
        Ok(Run {
            time: record.end().unwrap_or_default().since(start),
            offered: if rate.is_some() { arrivals } else { count },
            probes: feeds[OUTSIDE][0].probes_sent,
            probes_missed: feeds[OUTSIDE][0].probes_missed,
            busy_times,
            memory_growth,
            ..Run::default()
        })
    }
}
