//! A gateway, and the way in which frames reach it and come back.

mod engine;
mod filled;
mod flood;
mod live;
mod locks;
mod memory;
pub mod programs;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;

pub use self::filled::FilledRig;
pub use self::flood::{Flood, Tally};
pub use self::live::{LiveRig, open_devices};
pub use self::memory::MemoryRig;
use super::record::Record;
use super::traffic::Stock;

/// In rows with offered rates, a visitor shakes hands this often.
const VISIT_GAP: Duration = Duration::from_millis(10);

/// Frames that can wait in a receive queue in memory.
const RING_LEN: usize = 2048;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What only the rig knows of a round.
#[derive(Default)]
pub struct Run {
    pub time: Duration,
    /// With those that a full queue has missed.
    pub offered: usize,
    pub visits: usize,
    /// Those that found the port's ring full, if the rig can tell.
    pub visits_missed: usize,
    /// The entrance's, the cipher's and the exit's, if each was timed alone.
    pub stage_times: Option<[Duration; 3]>,
    /// For each packet thread or, for another process, each CPU.
    pub busy_times: Vec<Duration>,
    /// In bytes, while the gateway worked.
    pub memory_growth: Option<usize>,
    pub is_limited_by_load: bool,
}

pub trait Rig {
    /// Sends frames to the outside port, lets the gateway work a little, and returns what has come from there.
    fn exchange(&mut self, frames: &[Vec<u8>]) -> Result<Vec<Vec<u8>>>;

    /// Offers the stock at `rate` frames a second, or else as fast as the gateway takes it.
    fn run(&mut self, stock: &Stock, rate: Option<f64>, record: &mut Record) -> Result<Run>;

    /// How many frames of this mean size make a round.
    fn round_len(&self, frame_len: usize) -> usize {
        ((64 << 20) / (frame_len + 300)).next_multiple_of(1024)
    }

    /// Only the rig whose turn it is may use the CPUs.
    fn set_paused(&mut self, _: bool) {}
}
