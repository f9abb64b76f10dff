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
            let mut decrypt = None;
            for &case in Case::value_variants().iter().filter(|case| cases.contains(case)) {
                let workload = Workload { case, packet_len: frame_len - FRAME_OVERHEAD };
                let Row { nanos, yardstick, ratio, remarks } =
                    measure_row(&mut *bench, workload, &arguments.rounds)?;
                decrypt = if case == Case::Decrypt { Some(ratio) } else { decrypt };
                let cost = decrypt.map(|decrypt| format!("{:.2}", ratio / decrypt)).unwrap_or_default();
                let (driver, case, rate) = (name(driver), name(case), 1e3 / nanos);
                let gigabits = 8.0 * frame_len as f64 / nanos;
                println!(
                    "{driver:7} {case:11} {frame_len:5} {rate:7.2} {gigabits:7.2} {nanos:12.1} {yardstick:7.1} {ratio:6.2} {cost:>11}{remarks}"
                );
            }
        }
    }
    Ok(())
}

struct Row {
    nanos: f64,
    yardstick: f64,
    ratio: f64,
    remarks: String,
}

fn measure_row(bench: &mut dyn Bench, workload: Workload, rounds: &Rounds) -> Result<Row> {
    bench.start(workload)?;
    let (memory_before, mut remarks) = (measure::resident_bytes()?, String::new());
    // The first rounds fill the pools, the caches and the NAT.
    let mappings = |bench: &dyn Bench| bench.gateway().engine.router().nat_flows();
    bench.round()?;
    while workload.case.is_nat() && mappings(bench) < workload.case.flows() {
        let before = mappings(bench);
        bench.round()?;
        ensure!(mappings(bench) > before, "the NAT takes no more than {before} flows");
    }
    if workload.case == Case::NatMillion {
        let each = measure::resident_bytes()?.saturating_sub(memory_before) as f64 / mappings(bench) as f64;
        remarks += &format!("  {each:.0} bytes a mapping");
    }
    let round = |_| Ok((bench.round()?, measure::yardstick(workload.packet_len.next_multiple_of(16))));
    let rounds = (0..rounds.rounds).map(round).collect::<Result<Vec<_>>>()?;
    let of = |figure: fn(&(Round, f64)) -> f64| median(rounds.iter().map(figure));
    if let lost @ 1.. = rounds.iter().map(|it| it.0.lost).sum::<usize>() {
        remarks += &format!("  {lost} lost");
    }
    if of(|it| it.0.idle_share) > MAX_IDLE_SHARE {
        remarks += &format!("  limited by the load: idle {:.0}%", 100.0 * of(|it| it.0.idle_share));
    }
    Ok(Row {
        nanos: of(|it| it.0.nanos),
        yardstick: of(|it| it.1),
        ratio: of(|it| it.0.nanos / it.1),
        remarks,
    })
}
