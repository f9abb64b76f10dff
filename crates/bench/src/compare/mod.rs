//! The command `compare`: Lanegate beside other VPNs, end to end in network namespaces.

pub mod figures;
mod measurements;
mod network;
mod vpns;

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

pub use self::figures::Entry;
use self::figures::Metric;
use self::measurements::{Echo, Transfer};
use self::network::Network;
pub use self::network::Scenario;
use self::vpns::{NO_TUNNEL, Pinning, Vpn};
use crate::{host, measure};

pub const TCP_GOODPUT: &str = "TCP Gbit/s";
/// The largest UDP payload that fits the smallest tunnel MTU, which is strongSwan's.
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

fn start(vpn: &mut dyn Vpn, pinning: &Pinning) -> Result<Started> {
    let mut network = Network::new()?;
    vpn.prepare(&mut network, pinning)?;
    let echo = Echo::new(&network, Scenario::Site)?;
    let launched = Instant::now();
    let trigger = vpn.start_edge(&mut network, pinning)?;
    let triggered = Instant::now();
    trigger(&network).and_then(|()| echo.await_reply())?;
    let [handshake_millis, start_millis] =
        [triggered, launched].map(|since| since.elapsed().as_secs_f64() * 1e3);
    Ok(Started { network, handshake_millis, start_millis })
}

impl Arguments {
    fn chosen(&self, several: usize) -> Result<Vec<(String, Box<dyn Vpn>)>> {
        let matches = |pattern: &String, name: &str| {
            pattern.strip_suffix('*').map_or(name == pattern, |it| name.starts_with(it))
        };
        let mut all = vpns::all(several);
        let names: Vec<_> = all.iter().map(|(name, _)| name.as_str()).collect();
        for pattern in &self.contenders {
            let is_known = names.iter().any(|name| matches(pattern, name));
            ensure!(is_known, "{pattern} is none of {}", names.join(", "));
        }
        let is_named = |name: &str| self.contenders.iter().any(|pattern| matches(pattern, name));
        all.retain(|(name, _)| self.contenders.is_empty() || is_named(name));
        Ok(all)
    }

    fn transfer(&self) -> Transfer {
        Transfer { seconds: self.seconds, streams: self.streams }
    }

    fn gains_from_pinning(&self, vpn: &mut dyn Vpn, pinning: &Pinning) -> Result<bool> {
        let mut goodput = |pinning: &Pinning| {
            let transfer = self.transfer().run(&mut start(vpn, pinning)?.network, Scenario::Site, None);
            anyhow::Ok(transfer?.gigabits_a_second)
        };
        Ok(goodput(&None)? < goodput(pinning)?)
    }

    fn round(&self, vpn: &mut dyn Vpn, pinning: &Pinning, entry: &mut Entry) -> Result<()> {
        let Started { mut network, handshake_millis, start_millis } = start(vpn, pinning)?;
        let mut add = |scenario, name: &str, more_is_better, sample| {
            entry.add(Metric { scenario, name: name.into(), more_is_better }, sample)
        };
        add(None, "handshake ms", false, handshake_millis);
        add(None, "from start ms", false, start_millis);
        for &scenario in &self.scenarios {
            let echo = Echo::new(&network, scenario)?;
            let place = Some(scenario);
            let [median, slow, jitter] = echo.await_reply().and_then(|()| echo.round_trips())?;
            let (tcp, loaded) = echo.beside(|| self.transfer().run(&mut network, scenario, None))?;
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
            add(place, "ping beside TCP us", false, loaded);
            add(place, "jitter us", false, jitter);
        }
        add(None, "hub's memory MB", false, measurements::peak_megabytes(&network.hub.host));
        Ok(())
    }
}

/// Fails, with the reason, if no comparison can run on this machine.
pub fn check_requirements() -> Result<()> {
    let is_root = rustix::process::geteuid().is_root();
    ensure!(is_root, "the comparison makes network namespaces, so it needs root");
    ["ip", "ss", "nft", "iperf3", "nsenter", "setpriv"].into_iter().try_for_each(host::require)
}

pub fn run(arguments: &Arguments) -> Result<Vec<Entry>> {
    let cpus: Vec<_> = measure::allowed_cpus()?.iter().map(usize::to_string).collect();
    let mut chosen = arguments.chosen(cpus.len().clamp(2, 16))?;
    check_requirements()?;
    let (edges, hub) = cpus.split_at(cpus.len() / 2);
    let pinning = (!edges.is_empty()).then(|| [hub.join(","), edges.join(",")]);
    let trials = usize::from(arguments.pinning == Pin::Best);
    let progress = measure::progress_bar("compare", chosen.len() * (usize::from(arguments.rounds) + trials));
    let mut entries = Vec::new();
    for (name, vpn) in &mut chosen {
        progress.set_message(name.clone());
        let pinned = match arguments.pinning {
            _ if name == NO_TUNNEL || pinning.is_none() => false,
            // A failure is ignored here, as it shows again in the first round.
            Pin::Best => arguments.gains_from_pinning(&mut **vpn, &pinning).unwrap_or(false),
            pin => pin == Pin::On,
        };
        entries.push(Entry { contender: name.clone(), pinned, failure: None, figures: Vec::new() });
        progress.inc(trials as u64);
    }
    // The VPNs take turns, so that the machine's drift affects them all alike.
    for _ in 0..arguments.rounds {
        for ((name, vpn), entry) in chosen.iter_mut().zip(&mut entries) {
            progress.set_message(name.clone());
            if (entry.failure.is_none() || !entry.figures.is_empty())
                && let Err(error) =
                    arguments.round(&mut **vpn, &pinning.clone().filter(|_| entry.pinned), entry)
            {
                entry.failure = Some(format!("{error:#}"));
            }
            progress.inc(1);
        }
    }
    Ok(entries)
}
