//! What a soak has found, and whether that passes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::tracker::Counts;
use crate::measure::median;
use crate::table::{Table, list_counts};

const PROCESSES: [&str; 2] = ["supervisor", "packet process"];
/// In bytes. Pools and heaps keep the size of their busiest moment, which may come late.
const ALLOWED_GROWTH: f64 = 512.0 * 1024.0;
const SHOWN_SAMPLES: usize = 15;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub seconds: f64,
    /// The supervisor's, and the packet process's.
    pub resident_bytes: [usize; 2],
    /// Only this part is judged. The kernel may evict pages of the program's files at any time, which could hide a
    /// leak.
    pub anonymous_bytes: [usize; 2],
}

/// Part of the results' format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub driver: String,
    pub threads: usize,
    pub peers: u32,
    pub seconds: u32,
    pub warm_up_seconds: u32,
    pub to_server: Counts,
    pub to_peers: Counts,
    pub on_old_session: u64,
    pub initiations: u64,
    pub handshakes: u64,
    pub reloads: u32,
    /// The gateway's count before the run, and after it.
    pub frames_in_use: [u64; 2],
    pub drops: BTreeMap<String, u64>,
    pub memory: Vec<Sample>,
}

impl Outcome {
    fn directions(&self) -> [(&'static str, Counts); 2] {
        [("peers to server", self.to_server), ("server to peers", self.to_peers)]
    }

    /// How much each process grew from the first quarter of the time after the warm-up to the last quarter. `None` if
    /// the run was too short to tell.
    fn growth(&self) -> Option<[f64; 2]> {
        let settled =
            &self.memory[self.memory.partition_point(|it| it.seconds < self.warm_up_seconds.into())..];
        let quarter = Some(settled.len() / 4).filter(|len| *len > 0)?;
        let level = |part: &[Sample], process: usize| {
            median(part.iter().map(|it| it.anonymous_bytes[process] as f64))
        };
        let (first, last) = (&settled[..quarter], &settled[settled.len() - quarter..]);
        Some([0, 1].map(|process| level(last, process) - level(first, process)))
    }

    pub fn faults(&self) -> Vec<String> {
        let mut faults = Vec::new();
        for (direction, Counts { sent, received, wrong, first_loss }) in self.directions() {
            let lost = sent - received;
            if let Some(time) = first_loss {
                faults.push(format!("{lost} lost from {direction}, the first at {time:.1} s"));
            }
            faults.extend((wrong > 0).then(|| format!("{wrong} wrong or repeated from {direction}")));
        }
        let unanswered = self.initiations - self.handshakes;
        faults.extend((unanswered > 0).then(|| format!("{unanswered} initiations had no response")));
        for (process, growth) in PROCESSES.into_iter().zip(self.growth().unwrap_or_default()) {
            if growth > ALLOWED_GROWTH {
                faults.push(format!("the {process} grew by {:.0} kB", growth / 1e3));
            }
        }
        let [before, after] = self.frames_in_use;
        if before != after {
            faults.push(format!("{before} frames were in use before, and {after} after"));
        }
        faults
    }

    pub fn tables(&self) -> [Table; 2] {
        let Self { driver, threads, peers, seconds, frames_in_use: [before, after], .. } = self;
        let growth = match self.growth() {
            Some([supervisor, packets]) => {
                format!("supervisor {:+.0} kB, packet process {:+.0} kB", supervisor / 1e3, packets / 1e3)
            }
            None => format!("not judged, as the warm-up takes {} s", self.warm_up_seconds),
        };
        let packets =
            self.directions().map(|(name, it)| (name, format!("{} sent, {} received", it.sent, it.received)));
        let figures = packets.into_iter().chain([
            ("on a replaced session", self.on_old_session.to_string()),
            ("handshakes", format!("{} of {} initiations", self.handshakes, self.initiations)),
            ("reloads", self.reloads.to_string()),
            ("frames in use", format!("{before} before, {after} after")),
            ("growth after warm-up", growth),
            ("gateway's drops", list_counts(&self.drops)),
        ]);
        let row = |Sample { seconds, resident_bytes, anonymous_bytes }: &Sample| {
            let megabytes = [0, 1].map(|process| {
                let [all, anonymous] = [resident_bytes, anonymous_bytes].map(|it| it[process] as f64 / 1e6);
                format!("{all:.2} ({anonymous:.2})")
            });
            [format!("{seconds:.0}")].into_iter().chain(megabytes).collect()
        };
        let headings = ["second", PROCESSES[0], PROCESSES[1]];
        let shown = self.memory.iter().rev().step_by(self.memory.len().div_ceil(SHOWN_SAMPLES).max(1)).rev();
        [
            Table::of_figures(&format!("{peers} peers for {seconds} s, on {driver} x{threads}"), figures),
            Table::new("Resident memory in MB, and its anonymous part", &headings, shown.map(row)),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_memory(bytes_at: impl Fn(usize) -> usize) -> Outcome {
        let sample = |second| Sample {
            seconds: second as f64,
            resident_bytes: [1 << 30; 2],
            anonymous_bytes: [1 << 20, bytes_at(second)],
        };
        Outcome { warm_up_seconds: 240, memory: (0..900).map(sample).collect(), ..Outcome::default() }
    }

    #[test]
    fn a_slow_leak_fails_and_neither_the_warm_up_nor_a_spike_does() {
        assert_eq!(with_memory(|second| second * 2000).faults(), ["the packet process grew by 990 kB"]);
        assert!(with_memory(|second| second.min(240) << 20).faults().is_empty());
        assert!(with_memory(|second| usize::from(second == 899) << 30).faults().is_empty());
    }

    #[test]
    fn one_lost_packet_response_or_frame_fails() {
        let lossy = Counts { sent: 9, received: 8, wrong: 0, first_loss: Some(1.0) };
        for outcome in [
            Outcome { to_server: lossy, ..Outcome::default() },
            Outcome { to_peers: lossy, ..Outcome::default() },
            Outcome { to_peers: Counts { wrong: 1, ..Counts::default() }, ..Outcome::default() },
            Outcome { initiations: 2, handshakes: 1, ..Outcome::default() },
            Outcome { frames_in_use: [64, 65], ..Outcome::default() },
        ] {
            assert_eq!(outcome.faults().len(), 1, "{outcome:?}");
        }
    }
}
