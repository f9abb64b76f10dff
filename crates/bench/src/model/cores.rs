//! What it costs for data to move between two cores. No gateway runs here.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use lanegate_engine::pin_to_cpus;
use lanegate_packet::BURST;

use super::formula::LinearCost;
use crate::measure::{median, nanos_each};

const TURNS: u64 = 2000;
/// The cache lines that every packet has, whatever its length: its headers, and its entry in a batch.
const FIXED_LINES: usize = 3;
const LINE_LEN: usize = 64;
const LONG_LEN: usize = 1408;

/// Two threads take turns at `work`, on these CPUs. Returns the median time of a turn.
fn turn_nanos(cpus: [usize; 2], work: impl Fn() + Sync) -> Result<f64> {
    let turn = AtomicU64::new(0);
    let play = |side: u64| {
        pin_to_cpus(&[cpus[side as usize]])?;
        let mut times = Vec::<Duration>::new();
        let mut last = Instant::now();
        for own in (side..TURNS).step_by(2) {
            while turn.load(Ordering::Acquire) != own {
                std::hint::spin_loop();
            }
            work();
            turn.store(own + 1, Ordering::Release);
            times.push(std::mem::replace(&mut last, Instant::now()).elapsed());
        }
        anyhow::Ok(median(times.into_iter().map(|both| nanos_each(both, 2))))
    };
    std::thread::scope(|scope| {
        let sides = [0, 1].map(|side| scope.spawn(move || play(side)));
        let [first, second] =
            sides.map(|side| side.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        second.and(first)
    })
}

/// In nanoseconds: what moving one cache line to another core costs, and what moving a batch costs for each packet.
pub fn transfer_and_message(cpus: [usize; 2]) -> Result<(f64, LinearCost)> {
    // The frames are as far apart as in a pool, so that they defeat the hardware prefetcher in the same way.
    let batch = Mutex::new(vec![[0u8; 27 * LINE_LEN]; BURST]);
    let transfer = turn_nanos(cpus, || {})?;
    let each = |len: usize| {
        let touch = || {
            for frame in lanegate_packet::lock(&batch).iter_mut() {
                let lines = frame.iter_mut().step_by(LINE_LEN).take(FIXED_LINES + len / LINE_LEN);
                lines.for_each(|byte| *byte = byte.wrapping_add(1));
            }
        };
        anyhow::Ok((turn_nanos(cpus, touch)? - transfer).max(0.0) / BURST as f64)
    };
    let (fixed, long) = (each(0)?, each(LONG_LEN)?);
    Ok((transfer, LinearCost { fixed, per_byte: (long - fixed).max(0.0) / LONG_LEN as f64 }))
}

pub fn free_lock_nanos() -> f64 {
    const TIMES: usize = 100_000;
    let lock = Mutex::new(0u64);
    let start = Instant::now();
    (0..TIMES).for_each(|_| *lanegate_packet::lock(std::hint::black_box(&lock)) += 1);
    nanos_each(start.elapsed(), TIMES)
}
