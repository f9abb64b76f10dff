//! The engine on its own threads, between ports whose frames are all in memory before the timing starts. So
//! the load needs no core, and can offer any rate: frames arrive by the clock, and a full ring misses them.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context as _, Result};
use lanegate_engine::{EngineHandle, clock};
use lanegate_packet::tunnel::Context;
use lanegate_packet::{Allocator, BURST, Drops, Frame, Pool, Time};
use lanegate_ports::{Queue, Receive, Transmit};
use lanegate_wireguard::WireGuardControl;
use rustix::event::{EventfdFlags, eventfd};

use super::{Flood, RING_LEN, Rig, Run, Tally, VISIT_GAP, engine, lock};
use crate::forward::network::{INSIDE, OUTSIDE};
use crate::forward::record::Record;
use crate::forward::setup::Setup;
use crate::forward::traffic::Stock;
use crate::measure;

/// Seldom, because this thread takes a packet thread's core each time.
const LOOK_GAP: Duration = Duration::from_millis(10);

/// One receive queue.
#[derive(Default)]
struct Feed {
    /// The first `arrived` of these are the ring. Without a rate, all count as having arrived.
    coming: VecDeque<Frame>,
    arrived: usize,
    /// Nanoseconds between arrivals.
    gap: Option<f64>,
    visits: VecDeque<Frame>,
    is_loaded: bool,
    start: Option<Time>,
    /// With those missed. A missed frame takes nothing from `coming`, which would soon be used up otherwise.
    arrivals: usize,
    /// Runs of arrivals that found room: the first, and how many.
    admitted: Vec<(usize, usize)>,
    /// Some feed of the round has run out, so a visit would meet no load.
    is_over: Arc<AtomicBool>,
    visits_made: usize,
    visits_missed: usize,
}

impl Feed {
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
            self.admitted.extend((count > 0).then_some((self.arrivals, count)));
            self.arrivals = if count == left { self.arrivals + count } else { due.max(self.arrivals) };
        }
        if self.is_over.load(Ordering::Relaxed) {
            self.visits.clear();
        }
        let visit_time = start + VISIT_GAP * self.visits_made as u32 + VISIT_GAP / 2;
        if let Some(visit) = self.visits.pop_front_if(|_| visit_time <= now) {
            self.visits_made += 1;
            if visit_time <= full_from {
                self.coming.insert(self.arrived, visit);
                self.arrived += 1;
            } else {
                self.visits_missed += 1;
            }
        }
    }

    /// In the order of the frames.
    fn arrival_times(&self) -> impl Iterator<Item = Time> {
        let (start, gap) = (self.start.unwrap_or_default(), self.gap.unwrap_or_default());
        let arrivals = self.admitted.iter().flat_map(|(first, count)| *first..first + count);
        arrivals.map(move |arrival| Time(start.0 + (arrival as f64 * gap) as u64))
    }
}

struct Wire {
    feed: Mutex<Feed>,
    flood: Option<Mutex<Flood>>,
    /// Readable while frames are coming, so that a gateway that is not being measured sleeps.
    alarm: OwnedFd,
    sent: Mutex<Vec<(Frame, Time)>>,
}

impl Wire {
    fn set_feed(&self, feed: Feed) -> Result<()> {
        // Under the lock, so that the gateway cannot drain the feed before the alarm is raised.
        let mut held = lock(&self.feed);
        *held = feed;
        self.raise_alarm()
    }

    fn raise_alarm(&self) -> Result<()> {
        Ok(rustix::io::write(&self.alarm, &1u64.to_ne_bytes()).map(drop)?)
    }

    fn is_drained(&self) -> bool {
        lock(&self.feed).coming.is_empty()
    }
}

struct End {
    wire: Arc<Wire>,
    was_drained: bool,
}

impl Receive for End {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.wire.alarm.as_fd())
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, context: &mut Context) -> io::Result<()> {
        let feed = &mut *lock(&self.wire.feed);
        let before = frames.len();
        let is_flooded = self.wire.flood.as_ref().is_some_and(|flood| lock(flood).arrive(frames, context));
        if feed.coming.is_empty() && feed.visits.is_empty() {
            if !std::mem::replace(&mut self.was_drained, !is_flooded) && !is_flooded {
                let _ = rustix::io::read(&self.wire.alarm, &mut [0; 8]);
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
        let mut feed = lock(&self.wire.feed);
        if feed.start.is_some() {
            feed.catch_up(clock::time());
        }
        feed.arrived > lanegate_ports::nearly_full_level(RING_LEN)
    }
}

impl Transmit for End {
    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        let now = clock::time();
        if let Some(flood) = &self.wire.flood {
            lock(flood).take_answers(frames, now, context);
        }
        lock(&self.wire.sent).extend(frames.drain(..).map(|frame| (frame, now)));
    }
}

/// A round has more frames than one pool. All rigs share these, as only one runs at a time.
static POOLS: Mutex<Vec<Allocator>> = Mutex::new(Vec::new());

fn copy(bytes: &[u8]) -> Result<Frame> {
    let mut pools = lock(&POOLS);
    if let Some(frame) = pools.iter_mut().find_map(|pool| pool.copy(bytes)) {
        return Ok(frame);
    }
    pools.push_mut(Pool::new().allocator()).copy(bytes).context("a frame is too long")
}

pub struct FilledRig {
    /// By side, then by queue.
    wires: [Vec<Arc<Wire>>; 2],
    control: EngineHandle<WireGuardControl>,
}

impl FilledRig {
    pub fn new(setup: &Setup, cpus: &[usize]) -> Result<Self> {
        Self::with_flood(setup, cpus, &[])
    }

    /// `flood` are the frames that [`Self::set_flood`] repeats. They are dealt to the outside's queues.
    pub fn with_flood(setup: &Setup, cpus: &[usize], flood: &[Vec<u8>]) -> Result<Self> {
        let queues = setup.plan.queues();
        let wire = |side: usize, queue: usize| {
            let share = flood.chunks(flood.len().div_ceil(queues).max(1)).nth(queue);
            let flood = share.filter(|_| side == OUTSIDE).map(|frames| Mutex::new(Flood::new(frames)));
            let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            Ok(Arc::new(Wire { feed: Mutex::default(), flood, alarm, sent: Mutex::default() }))
        };
        let side = |side| (0..queues).map(|queue| wire(side, queue)).collect::<Result<Vec<_>>>();
        let (wires, end) = ([side(INSIDE)?, side(OUTSIDE)?], |wire: &Arc<Wire>| End {
            wire: wire.clone(),
            was_drained: false,
        });
        let devices =
            wires.each_ref().map(|side| side.iter().map(|it| Queue::new(end(it), end(it))).collect());
        let (control, threads) = engine::start(setup, devices, Pool::new())?;
        let places: Vec<_> = if setup.is_pinned {
            cpus.iter().rev().map(|cpu| vec![*cpu]).collect()
        } else {
            vec![cpus.into()]
        };
        threads.spawn(&places, |error| panic!("a packet thread has stopped: {error}"))?;
        Ok(Self { wires, control })
    }

    fn floods(&self) -> impl Iterator<Item = &Mutex<Flood>> {
        self.wires[OUTSIDE].iter().filter_map(|wire| wire.flood.as_ref())
    }

    /// Starts the flood at this many frames a second, or stops it. It goes on between rounds too.
    pub fn set_flood(&self, rate: Option<f64>) -> Result<()> {
        let share = rate.map(|rate| rate / self.floods().count() as f64);
        self.floods().for_each(|flood| lock(flood).set_rate(share));
        // Under the lock, for the same reason as a feed's.
        self.wires[OUTSIDE].iter().try_for_each(|wire| {
            let _held = lock(&wire.feed);
            wire.raise_alarm()
        })
    }

    pub fn flood_tally(&self) -> Tally {
        self.floods().fold(Tally::default(), |sum, flood| sum + lock(flood).tally)
    }

    /// The frames for callers that have left since the last call, each with its time.
    pub fn take_callers_mail(&self) -> Vec<(Vec<u8>, Time)> {
        self.floods().flat_map(|flood| std::mem::take(&mut lock(flood).callers_mail)).collect()
    }

    /// Of all the gateway's threads.
    pub fn drops(&self) -> Drops {
        let mut drops = self.control.synchronize().drops;
        drops.merge(&self.control.call(|device, _, _| device.drops().clone()));
        drops
    }

    fn all_wires(&self) -> impl Iterator<Item = (usize, &Arc<Wire>)> {
        self.wires.iter().enumerate().flat_map(|(side, wires)| wires.iter().map(move |wire| (side, wire)))
    }

    fn wait_until_quiet(&self, gap: Duration) {
        let mut earlier = None;
        loop {
            std::thread::sleep(gap);
            let sent: usize = self.all_wires().map(|(_, wire)| lock(&wire.sent).len()).sum();
            let is_drained = self.all_wires().all(|(_, wire)| wire.is_drained());
            if std::mem::replace(&mut earlier, is_drained.then_some(sent)) == Some(sent) {
                return;
            }
        }
    }
}

impl Rig for FilledRig {
    fn exchange(&mut self, frames: &[Vec<u8>]) -> Result<Vec<Vec<u8>>> {
        if !frames.is_empty() {
            let coming = frames.iter().map(|bytes| copy(bytes)).collect::<Result<_>>()?;
            self.wires[OUTSIDE][0].set_feed(Feed { coming, ..Feed::default() })?;
        }
        self.wait_until_quiet(Duration::from_micros(50));
        let sent = self.all_wires().flat_map(|(_, wire)| lock(&wire.sent).drain(..).collect::<Vec<_>>());
        Ok(sent.map(|(frame, _)| frame.to_vec()).collect())
    }

    fn round_len(&self, _: usize) -> usize {
        96 << 10
    }

    fn run(&mut self, stock: &Stock, rate: Option<f64>, record: &mut Record) -> Result<Run> {
        let (count, queues) = (stock.items.len(), self.wires[0].len());
        let queue_of = |number: usize| stock.items[number].spread as usize % queues;
        let mut feeds = [(); 2].map(|()| (0..queues).map(|_| Feed::default()).collect::<Vec<_>>());
        for number in 0..count {
            feeds[stock.side][queue_of(number)].coming.push_back(copy(stock.frame(number))?);
        }
        feeds[OUTSIDE][0].visits = stock.visits.iter().map(|bytes| copy(bytes)).collect::<Result<_>>()?;
        let is_over = Arc::<AtomicBool>::default();
        for (feed, (_, wire)) in feeds.iter_mut().flatten().zip(self.all_wires()) {
            feed.gap = rate.map(|rate| 1e9 / rate * count as f64 / feed.coming.len().max(1) as f64);
            (feed.is_loaded, feed.is_over) = (!feed.coming.is_empty(), is_over.clone());
            feed.admitted.reserve(count);
            lock(&wire.sent).reserve(count + 1024);
        }
        let (memory_before, busy_before) = (measure::resident_bytes()?, self.control.busy_times());
        for (feed, (_, wire)) in feeds.into_iter().flatten().zip(self.all_wires()) {
            if !feed.coming.is_empty() || !feed.visits.is_empty() {
                wire.set_feed(feed)?;
            }
        }
        self.wait_until_quiet(LOOK_GAP);
        let memory_growth = Some(measure::resident_bytes()?.saturating_sub(memory_before));
        let busy_times =
            self.control.busy_times().into_iter().zip(busy_before).map(|(now, then)| now - then).collect();

        let feeds = self
            .wires
            .each_ref()
            .map(|side| side.iter().map(|it| std::mem::take(&mut *lock(&it.feed))).collect::<Vec<_>>());
        let mut times: Vec<_> = feeds[stock.side].iter().map(Feed::arrival_times).collect();
        record.offered_at = (0..count).map_while(|number| times[queue_of(number)].next()).collect();
        let mut sent: Vec<_> = self
            .all_wires()
            .flat_map(|(side, wire)| lock(&wire.sent).drain(..).map(|it| (side, it)).collect::<Vec<_>>())
            .collect();
        sent.sort_by_key(|(_, (_, time))| *time);
        sent.iter().for_each(|(side, (frame, time))| record.note(*side, frame, *time));
        Frame::recycle(&mut sent.into_iter().map(|(_, (frame, _))| frame).collect());

        let loaded = feeds[stock.side].iter().filter(|feed| feed.is_loaded);
        let start = loaded.filter_map(|feed| feed.start).min().unwrap_or_default();
        Ok(Run {
            time: record.end().unwrap_or_default().since(start),
            offered: if rate.is_some() {
                feeds[stock.side].iter().map(|feed| feed.arrivals).sum()
            } else {
                count
            },
            visits: feeds[OUTSIDE][0].visits_made,
            visits_missed: feeds[OUTSIDE][0].visits_missed,
            busy_times,
            memory_growth,
            ..Run::default()
        })
    }
}
