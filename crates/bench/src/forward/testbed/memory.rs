//! The driver `memory`: the engine without I/O, stepped on the load generator's own thread. The generator works outside
//! the timing, and each of a pipeline's stages is timed alone.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use lanegate_dataplane::protocols::Protocols;
use lanegate_engine::{Architecture, EngineHandle, Threads};
use lanegate_packet::tunnel::Context;
use lanegate_packet::{Frame, Pool, Time};
use lanegate_ports::Queue;
use lanegate_ports::memory::cable;

use super::{Run, Testbed, engine};
use crate::forward::network::OUTSIDE;
use crate::forward::record::Record;
use crate::forward::setup::Setup;
use crate::forward::traffic::RoundInput;

/// How many frames are offered at once: as many as wait in a busy NIC's ring.
const SLICE: usize = 256;
const ENTRANCE: usize = 0;
const CIPHER: usize = 1;
const EXIT: usize = 2;

pub struct MemoryTestbed {
    threads: Threads<Protocols>,
    _engine: EngineHandle<Protocols>,
    is_pipeline: bool,
    /// The load generator's ends of the two ports, by side.
    ends: [Queue; 2],
    context: Context,
    frames: Vec<Frame>,
}

impl MemoryTestbed {
    pub fn new(setup: &Setup) -> Result<Self> {
        let pool = Pool::new();
        let [inside, far_inside] = cable(8 * SLICE);
        let [outside, far_outside] = cable(8 * SLICE);
        let (_engine, threads) = engine::start(setup, [vec![inside], vec![outside]], pool)?;
        let is_pipeline = setup.plan.architecture() == Architecture::Pipeline;
        let ends = [far_inside, far_outside];
        let context = Context::new(pool.allocator());
        Ok(Self { threads, _engine, is_pipeline, ends, context, frames: Vec::new() })
    }

    fn offer<'a>(&mut self, side: usize, frames: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        for bytes in frames {
            self.frames.push(self.context.allocator.copy(bytes).context("the load is out of buffers")?);
        }
        self.ends[side].sender.send(&mut self.frames, &mut self.context);
        Ok(())
    }

    /// Runs the stages in turn until none has work, and adds to each one's time.
    fn work(&mut self, times: &mut [Duration; 3]) -> Result<()> {
        let Threads { workers, crypto_workers } = &mut self.threads;
        let mut start = Instant::now();
        let mut charge = |stage: usize| {
            let now = Instant::now();
            times[stage] += now - std::mem::replace(&mut start, now);
        };
        loop {
            let mut is_busy = false;
            for (at, worker) in workers.iter_mut().enumerate().rev() {
                while worker.step()? {
                    is_busy = true;
                }
                charge(if at == 0 { EXIT } else { ENTRANCE });
                while crypto_workers
                    .first_mut()
                    .map_or_else(|| worker.run_cipher_job(), |worker| worker.step())
                {
                    is_busy = true;
                }
                charge(CIPHER);
            }
            if !is_busy || (workers.len() == 1 && !self.is_pipeline) {
                return Ok(());
            }
        }
    }

    fn collect(&mut self, mut each: impl FnMut(usize, &[u8])) -> Result<()> {
        for (side, end) in self.ends.iter_mut().enumerate() {
            let receiver = &mut end.receiver;
            while receiver.receive(&mut self.frames, &mut self.context).map(|()| !self.frames.is_empty())? {
                self.frames.iter().for_each(|frame| each(side, frame));
                Frame::recycle(&mut self.frames);
            }
        }
        self.context.sink.flush();
        Ok(())
    }
}

impl Testbed for MemoryTestbed {
    fn exchange(&mut self, frames: &[Vec<u8>]) -> Result<Vec<Vec<u8>>> {
        self.offer(OUTSIDE, frames.iter().map(Vec::as_slice))?;
        self.work(&mut Default::default())?;
        std::thread::yield_now();
        let mut answers = Vec::new();
        self.collect(|_, frame| answers.push(frame.to_vec())).map(|()| answers)
    }

    fn run(&mut self, input: &RoundInput, _: Option<f64>, record: &mut Record) -> Result<Run> {
        let count = input.items.len();
        let mut times = [Duration::ZERO; 3];
        for first in (0..count).step_by(SLICE) {
            self.offer(input.side, (first..count.min(first + SLICE)).map(|number| input.frame(number)))?;
            self.work(&mut times)?;
            self.collect(|side, frame| record.note(side, frame, Time::default()))?;
        }
        let stage_times = (self.is_pipeline && self.threads.workers.len() > 1).then_some(times);
        Ok(Run { time: times.iter().sum(), offered: count, stage_times, ..Run::default() })
    }
}
