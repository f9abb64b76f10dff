//! A testbed is a gateway under test, with the means to send it frames and collect what it sends. One for each driver.

mod engine;
mod filled;
mod flood;
mod live;
mod locks;
mod memory;
pub mod programs;

use std::time::Duration;

use anyhow::Result;
use lanegate_packet::lock;

pub use self::filled::FilledTestbed;
pub use self::flood::Flood;
pub use self::live::{LiveTestbed, open_devices};
pub use self::memory::MemoryTestbed;
use super::record::Record;
use super::traffic::RoundInput;

/// In rows with offered rates, a handshake probe is sent this often.
const PROBE_GAP: Duration = Duration::from_millis(10);

/// Frames that can wait in a receive queue in memory.
const RING_LEN: usize = 2048;
/// A debug build's times mean nothing, so its rounds are only long enough for the tests.
const ROUND_BYTES: usize = if cfg!(debug_assertions) { 8 << 20 } else { 64 << 20 };

/// What the testbed itself has measured in a round.
#[derive(Default)]
pub struct Run {
    pub time: Duration,
    /// Frames offered, including those that a full queue has missed.
    pub offered: usize,
    pub probes: usize,
    /// The probes that found the port's ring full, if the testbed can tell.
    pub probes_missed: usize,
    /// The times of a pipeline's entrance, cipher and exit, if each was timed alone.
    pub stage_times: Option<[Duration; 3]>,
    /// How long each packet thread was busy or, for a gateway in another process, each CPU.
    pub busy_times: Vec<Duration>,
    /// How many bytes the resident memory grew by while the gateway forwarded.
    pub memory_growth: Option<usize>,
    pub is_limited_by_load: bool,
}

pub trait Testbed {
    /// Sends frames to the outside port, lets the gateway work a little, and returns what has come from there.
    fn exchange(&mut self, frames: &[Vec<u8>]) -> Result<Vec<Vec<u8>>>;

    /// Offers the round's frames at `rate` frames a second, or else as fast as the gateway takes them.
    fn run(&mut self, input: &RoundInput, rate: Option<f64>, record: &mut Record) -> Result<Run>;

    /// How many frames of this mean size make a round.
    fn round_len(&self, frame_len: usize) -> usize {
        (ROUND_BYTES / (frame_len + 300)).next_multiple_of(1024)
    }

    /// Pauses a gateway in another process, so that only the one being measured uses the CPUs.
    fn set_paused(&mut self, _: bool) {}
}
