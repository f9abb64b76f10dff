//! The product's own engine between two ports, under load from an independent WireGuard peer.

mod load;
#[cfg(feature = "dpdk")]
pub mod memif;
mod memory;
pub mod peer;
mod rig;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use lanegate_aead::Kernel;
use serde::{Deserialize, Serialize};

use crate::measure::{self, Rounds, median};

/// Ethernet's header and check sequence.
const FRAME_OVERHEAD: usize = 18;
/// If the gateway found its ports empty for more than this share of the time, the load was too slow.
const MAX_IDLE_SHARE: f64 = 0.05;
const ROUNDS_PER_TURN: usize = 3;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Driver {
    /// Queues in memory, filled outside the timing
    Memory,
    /// DPDK memif links, with the load on another core
    Memif,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Case {
    /// From an inside port into the tunnel, with 1,024 flows
    Encrypt,
    /// From the tunnel to an inside port
    Decrypt,
    /// From one peer to another
    Relay,
    /// From the tunnel out through NAT, with 1,000 flows
    Nat,
    /// The same with a million mappings over 32 addresses, hit at random
    NatMillion,
}

impl Case {
    fn is_nat(self) -> bool {
        matches!(self, Self::Nat | Self::NatMillion)
    }

    fn flows(self) -> usize {
        match self {
            Self::Nat => 1000,
            Self::NatMillion => 1_000_000,
            _ => 1024,
        }
    }
}

#[derive(clap::Args)]
pub struct Arguments {
    /// [default: every one that this build has]
    #[arg(long, value_delimiter = ',')]
    drivers: Vec<Driver>,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    cases: Vec<Case>,
    /// Sizes of the plain Ethernet frame, with its check sequence
    #[arg(long, value_delimiter = ',', default_values_t = [64, 1438], value_parser = clap::value_parser!(u16).range(64..=1438))]
    frames: Vec<u16>,
    #[command(flatten)]
    rounds: Rounds,
}

/// What one row of the table measures.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Workload {
    case: Case,
    packet_len: usize,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Round {
    /// For each packet that came out.
    nanos: f64,
    lost: usize,
    idle_share: f64,
}

trait Bench {
    fn gateway(&self) -> &rig::Gateway;
    /// Makes a new session, for the rounds that follow.
    fn start(&mut self, workload: Workload) -> Result<()>;
    fn round(&mut self) -> Result<Round>;
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let built_in = if cfg!(feature = "dpdk") { Driver::value_variants() } else { &[Driver::Memory] };
    let drivers = if arguments.drivers.is_empty() { built_in } else { &arguments.drivers };
    let cases = if arguments.cases.is_empty() { Case::value_variants() } else { &arguments.cases };
    let cpus = measure::allowed_cpus()?;
    measure::print_heading(Kernel::choose().kernel, &arguments.rounds);
    println!(
        "One core.\n\ndriver  case        frame    Mpps  Gbit/s  ns a packet    R ns   in R  in decrypts"
    );
    for &driver in Driver::value_variants().iter().filter(|driver| drivers.contains(driver)) {
        let mut bench: Box<dyn Bench> = match driver {
            Driver::Memory => Box::new(memory::MemoryBench::new()?),
            #[cfg(feature = "dpdk")]
            Driver::Memif => Box::new(memif::MemifBench::new(&cpus)?),
            #[cfg(not(feature = "dpdk"))]
            Driver::Memif => {
                anyhow::bail!("memif needs DPDK; build with `make build`, or with `--features dpdk`")
            }
        };
        measure::pin_to(cpus[cpus.len() - 1])?;
        for frame_len in arguments.frames.iter().map(|len| usize::from(*len)) {
            let cases: Vec<_> =
                Case::value_variants().iter().copied().filter(|case| cases.contains(case)).collect();
            let workloads =
                cases.iter().map(|&case| Workload { case, packet_len: frame_len - FRAME_OVERHEAD });
            let mut rows: Vec<_> = workloads
                .map(|workload| Row { workload, rounds: Vec::new(), bytes_a_mapping: None })
                .collect();
            // The cases take turns, so that a slow spell of the machine meets them all.
            let rounds = usize::from(arguments.rounds.rounds);
            for done in (0..rounds).step_by(ROUNDS_PER_TURN) {
                rows.iter_mut()
                    .try_for_each(|row| row.take_turn(&mut *bench, ROUNDS_PER_TURN.min(rounds - done)))?;
            }
            let decrypt = rows.iter().find(|row| row.workload.case == Case::Decrypt);
            rows.iter().for_each(|row| println!("{:7} {}", name(driver), row.describe(decrypt)));
        }
    }
    Ok(())
}

struct Row {
    workload: Workload,
    /// Each with the R measured right after it.
    rounds: Vec<(Round, f64)>,
    bytes_a_mapping: Option<f64>,
}

impl Row {
    fn take_turn(&mut self, bench: &mut dyn Bench, rounds: usize) -> Result<()> {
        let Workload { case, packet_len } = self.workload;
        bench.start(self.workload)?;
        let memory_before = measure::resident_bytes()?;
        // The first rounds fill the pools, the caches and the NAT.
        let mappings = |bench: &dyn Bench| bench.gateway().engine.router().nat_flows();
        bench.round()?;
        while case.is_nat() && mappings(bench) < case.flows() {
            let before = mappings(bench);
            bench.round()?;
            ensure!(mappings(bench) > before, "the NAT takes no more than {before} flows");
        }
        if case == Case::NatMillion {
            let each =
                measure::resident_bytes()?.saturating_sub(memory_before) as f64 / mappings(bench) as f64;
            self.bytes_a_mapping = Some(each.max(self.bytes_a_mapping.unwrap_or(0.0)));
        }
        for _ in 0..rounds {
            self.rounds.push((bench.round()?, measure::yardstick(packet_len.next_multiple_of(16))));
        }
        Ok(())
    }

    fn describe(&self, decrypt: Option<&Row>) -> String {
        let of = |figure: fn(&(Round, f64)) -> f64| median(self.rounds.iter().map(figure));
        let (nanos, yardstick, ratio) = (of(|it| it.0.nanos), of(|it| it.1), of(|it| it.0.nanos / it.1));
        let (case, frame_len) = (name(self.workload.case), self.workload.packet_len + FRAME_OVERHEAD);
        let (rate, gigabits) = (1e3 / nanos, 8.0 * frame_len as f64 / nanos);
        let mut text = format!(
            "{case:11} {frame_len:5} {rate:7.2} {gigabits:7.2} {nanos:12.1} {yardstick:7.1} {ratio:6.2}"
        );
        if let Some(decrypt) = decrypt {
            let costs =
                self.rounds.iter().zip(&decrypt.rounds).map(|(own, other)| own.0.nanos / other.0.nanos);
            text += &format!(" {:12.2}", median(costs));
        }
        text.extend(self.bytes_a_mapping.map(|bytes| format!("  {bytes:.0} bytes a mapping")));
        if let lost @ 1.. = self.rounds.iter().map(|it| it.0.lost).sum::<usize>() {
            text += &format!("  {lost} lost");
        }
        if of(|it| it.0.idle_share) > MAX_IDLE_SHARE {
            text += &format!("  limited by the load: idle {:.0}%", 100.0 * of(|it| it.0.idle_share));
        }
        text
    }
}
