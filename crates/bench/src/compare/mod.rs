//! Lanegate beside other gateways, end to end in network namespaces.

mod contenders;
pub mod figures;
mod network;
mod probes;

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use self::contenders::{Contender, PLAIN, Pinning};
pub use self::figures::Entry;
use self::figures::Metric;
use self::network::Network;
pub use self::network::Scenario;
use self::probes::{Echo, Transfer};
use crate::{host, measure};

pub const TCP_GOODPUT: &str = "TCP Gbit/s";
/// It fits the smallest MTU, which is strongSwan's.
const LARGEST_DATAGRAM: i64 = 1372;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Pin {
    /// For each contender, whichever carries more TCP in a first trial
    Best,
    /// The hub has the last half of the CPUs, and the edges the rest
    On,
    Off,
}

#[derive(clap::Parser)]
pub struct Arguments {
    /// Names, or their starts with a `*`, like lanegate-xdp,openvpn-* [default: all]
    #[arg(long, value_delimiter = ',')]
    contenders: Vec<String>,
    #[arg(long, value_delimiter = ',', default_value = "site,relay,nat")]
    scenarios: Vec<Scenario>,
    /// Bytes of data in a UDP datagram
    #[arg(long, value_delimiter = ',', default_value = "64,512,1372", value_parser = clap::value_parser!(u16).range(16..=LARGEST_DATAGRAM))]
    udp_sizes: Vec<u16>,
    /// Each contender is started anew in each round
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..=100))]
    rounds: u16,
    /// For each transfer
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=600))]
    seconds: u16,
    /// Flows side by side in a transfer
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=64))]
    streams: u16,
    #[arg(long, default_value = "best")]
    pinning: Pin,
}

struct Started {
    network: Network,
    handshake_millis: f64,
    start_millis: f64,
}

fn start(contender: &mut dyn Contender, pinning: &Pinning) -> Result<Started> {
    let mut network = Network::new()?;
    contender.prepare(&mut network, pinning)?;
    let (echo, launched) = (Echo::new(&network, Scenario::Site)?, Instant::now());
    let trigger = contender.start_edge(&mut network, pinning)?;
    let triggered = Instant::now();
    trigger(&network).and_then(|()| echo.await_answer())?;
    let [handshake_millis, start_millis] =
        [triggered, launched].map(|since| since.elapsed().as_secs_f64() * 1e3);
    Ok(Started { network, handshake_millis, start_millis })
}

impl Arguments {
    fn chosen(&self, several: usize) -> Result<Vec<(String, Box<dyn Contender>)>> {
        let matches = |pattern: &String, name: &str| {
            pattern.strip_suffix('*').map_or(name == pattern, |it| name.starts_with(it))
        };
        let mut all = contenders::all(several);
        for pattern in &self.contenders {
            let names: Vec<_> = all.iter().map(|(name, _)| name.as_str()).collect();
            ensure!(
                names.iter().any(|name| matches(pattern, name)),
                "{pattern} is none of {}",
                names.join(", ")
            );
        }
        all.retain(|(name, _)| {
            self.contenders.is_empty() || self.contenders.iter().any(|it| matches(it, name))
        });
        Ok(all)
    }

    fn transfer(&self) -> Transfer {
        Transfer { seconds: self.seconds, streams: self.streams }
    }

    fn gains_from_pinning(&self, contender: &mut dyn Contender, pinning: &Pinning) -> Result<bool> {
        let mut goodput = |pinning: &Pinning| {
            let transfer = self.transfer().run(&mut start(contender, pinning)?.network, Scenario::Site, None);
            anyhow::Ok(transfer?.gigabits_a_second)
        };
        Ok(goodput(&None)? < goodput(pinning)?)
    }

    fn round(&self, contender: &mut dyn Contender, pinning: &Pinning, entry: &mut Entry) -> Result<()> {
        let Started { mut network, handshake_millis, start_millis } = start(contender, pinning)?;
        let mut add = |scenario, name: &str, more_is_better, sample| {
            entry.add(Metric { scenario, name: name.into(), more_is_better }, sample)
        };
        add(None, "handshake ms", false, handshake_millis);
        add(None, "from start ms", false, start_millis);
        for &scenario in &self.scenarios {
            let (echo, place) = (Echo::new(&network, scenario)?, Some(scenario));
            let [median, slow, jitter] = echo.await_answer().and_then(|()| echo.round_trips())?;
            let tcp = self.transfer().run(&mut network, scenario, None)?;
            add(place, TCP_GOODPUT, true, tcp.gigabits_a_second);
            add(place, "CPU s/Gbit", false, tcp.cpu_seconds_a_gigabit);
            add(place, "retransmits/Gbit", false, tcp.retransmissions);
            for &len in &self.udp_sizes {
                let goodput =
                    self.transfer().run(&mut network, scenario, Some(len.into()))?.gigabits_a_second;
                add(place, &format!("UDP {len} kpps"), true, goodput * 1e6 / 8.0 / f64::from(len));
                add(place, &format!("UDP {len} Mbit/s"), true, goodput * 1e3);
            }
            add(place, "ping p50 us", false, median);
            add(place, "ping p99 us", false, slow);
            add(place, "jitter us", false, jitter);
        }
        add(None, "hub's memory MB", false, probes::peak_megabytes(&network.hub.host));
        Ok(())
    }
}

/// Why no comparison can run here.
pub fn obstacle() -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "the comparison makes network namespaces, so it needs root"
    );
    ["ip", "ss", "nft", "iperf3", "nsenter", "setpriv"].into_iter().try_for_each(host::require)
}

pub fn run(arguments: &Arguments) -> Result<Vec<Entry>> {
    let cpus: Vec<_> = measure::allowed_cpus()?.iter().map(usize::to_string).collect();
    let mut chosen = arguments.chosen(cpus.len().clamp(2, 16))?;
    obstacle()?;
    let (edges, hub) = cpus.split_at(cpus.len() / 2);
    let pinning = (!edges.is_empty()).then(|| [hub.join(","), edges.join(",")]);
    let trials = usize::from(arguments.pinning == Pin::Best);
    let progress = measure::progress_bar("compare", chosen.len() * (usize::from(arguments.rounds) + trials));
    let mut entries = Vec::new();
    for (name, contender) in &mut chosen {
        progress.set_message(name.clone());
        let pinned = match arguments.pinning {
            _ if name == PLAIN || pinning.is_none() => false,
            // A failure shows again in the first round.
            Pin::Best => arguments.gains_from_pinning(&mut **contender, &pinning).unwrap_or(false),
            pin => pin == Pin::On,
        };
        entries.push(Entry { contender: name.clone(), pinned, failure: None, figures: Vec::new() });
        progress.inc(trials as u64);
    }
    // The contenders take turns, so that a slow spell of the machine meets them all.
    for _ in 0..arguments.rounds {
        for ((name, contender), entry) in chosen.iter_mut().zip(&mut entries) {
            progress.set_message(name.clone());
            if (entry.failure.is_none() || !entry.figures.is_empty())
                && let Err(error) =
                    arguments.round(&mut **contender, &pinning.clone().filter(|_| entry.pinned), entry)
            {
                entry.failure = Some(format!("{error:#}"));
            }
            progress.inc(1);
        }
    }
    Ok(entries)
}
