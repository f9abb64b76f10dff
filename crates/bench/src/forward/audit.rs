//! The command `audit`: what `AuditFlows` costs the NAT while flows begin and end.
//!
//! A round of `forward` is shorter than the interval at which the log is written, so it would miss that work. Here a
//! round lasts for seconds, and all of the gateway's processes share one core.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;
use lanegate_engine::pin_to_cpus;
use serde::{Deserialize, Serialize};

use super::network::{FIRST_LOADED, Macs};
use super::record::intact_source;
use super::setup::{Case, Driver, Setup};
use super::testbed::{LiveTestbed, Testbed, open_devices, programs};
use super::traffic::{Traffic, udp_payload};
use crate::keys;
use crate::measure::{self, median};
use crate::table::Table;

const ROUND: Duration = Duration::from_millis(1500);
const TIMEOUT: Duration = Duration::from_secs(30);
const STEADY_FLOWS: usize = 1024;
/// The IP packet in a 64-byte frame.
const PACKET_LEN: u16 = 46;

#[derive(clap::Args)]
pub struct Arguments {
    /// `memif`, `xdp` or `kernel`
    #[arg(long, default_value = "memif")]
    driver: Driver,
    /// How many flows begin each second. As many end
    #[arg(long, default_value_t = 20_000, value_parser = value_parser!(u32).range(1..=21_000))]
    new_flows: u32,
    #[arg(long, default_value_t = 11, value_parser = value_parser!(u32).range(1..=20))]
    rounds: u32,
}

/// Part of the results' format.
#[derive(Debug, Serialize, Deserialize)]
pub struct Figures {
    driver: Driver,
    new_flows_a_second: u32,
    /// For each round, without `AuditFlows` and with it.
    mpps: Vec<[f64; 2]>,
    opened_flows: usize,
    logged_flows: usize,
}

/// The first loaded peer has the steady flows. Each round, another peer opens the new ones.
struct Gateway {
    testbed: LiveTestbed,
    traffic: Traffic,
    /// The server's replies to the steady flows. Unlike sealed packets, they can be sent again and again.
    replies: Vec<Vec<u8>>,
}

impl Gateway {
    fn start(setup: &Setup, mut testbed: LiveTestbed) -> Result<Self> {
        let (mut traffic, mut replies) = (Traffic::new(setup, Macs::default()), Vec::new());
        traffic.refresh_sessions(&mut testbed)?;
        for flow in (0..STEADY_FLOWS).map(|own_flow| own_flow * setup.peers) {
            let mut outgoing = vec![traffic.nat_frame(flow, PACKET_LEN, None)?];
            let translate = |_| {
                testbed.exchange(&std::mem::take(&mut outgoing)).ok()?.iter().find_map(|it| test_source(it))
            };
            let deadline = Instant::now() + TIMEOUT;
            let translated = (0..).take_while(|_| Instant::now() < deadline).find_map(translate);
            let translated = translated.context("the NAT does not translate")?;
            replies.push(traffic.nat_frame(flow, PACKET_LEN, Some(translated))?);
        }
        testbed.set_paused(true);
        Ok(Self { testbed, traffic, replies })
    }

    /// Returns the millions of packets a second. The last round's peer is removed, which ends its flows.
    fn round(&mut self, round: usize, new_flows: usize) -> Result<f64> {
        self.testbed.set_paused(false);
        self.traffic.refresh_sessions(&mut self.testbed)?;
        let flows = (0..new_flows)
            .map(|own_flow| own_flow * self.traffic.setup.peers + round + 1)
            .collect::<Vec<_>>();
        let openers = flows.into_iter().map(|flow| self.traffic.nat_frame(flow, PACKET_LEN, None));
        let openers = openers.collect::<Result<Vec<_>>>()?;
        if round > 0 {
            let key = keys::public("peer", (FIRST_LOADED + round) as u32);
            self.testbed.gateway()?.spawn(&format!("wg set $(basename *.conf .conf) peer {key} remove"))?;
        }
        let rate = self.testbed.sustain(&self.replies, &openers, ROUND)?;
        self.testbed.set_paused(true);
        Ok(rate / 1e6)
    }
}

/// The source of a frame that has the test data, and not a WireGuard message.
fn test_source(frame: &[u8]) -> Option<SocketAddr> {
    udp_payload(frame).filter(|payload| payload.first() == Some(&0))?;
    intact_source(&etherparse::SlicedPacket::from_ethernet(frame).ok()?)
}

pub fn run(&Arguments { driver, new_flows, rounds }: &Arguments) -> Result<Figures> {
    let (cpus, folder, rounds) = (measure::allowed_cpus()?, tempfile::tempdir()?, rounds as usize);
    let socket = folder.path().join("memif");
    let setup = Setup { driver, role: Case::Nat, peers: rounds + 2, ..Setup::default() };
    let names: Vec<_> =
        (0..4).filter(|_| driver == Driver::Memif).map(|id| programs::memif(&socket, id, false)).collect();
    let mut devices = open_devices(&names, setup.link_mtu())?.into_iter();
    // The supervisor inherits this, so that the cost of the log falls on the core that is measured.
    pin_to_cpus(&cpus[cpus.len() - 1..])?;
    let [plain, audited] = [false, true].map(|audits_flows| {
        let setup = Setup { audits_flows, ..setup.clone() };
        let testbed = match (driver, devices.next().zip(devices.next())) {
            (Driver::Memif, Some(pair)) => {
                programs::on_memif(&setup, pair.into(), &socket, 2 * usize::from(audits_flows), &cpus)?
            }
            (Driver::Xdp | Driver::Kernel, _) => programs::on_veth(&setup, &cpus)?,
            _ => bail!("the driver must be `memif`, `xdp` or `kernel`"),
        };
        Ok((setup, testbed))
    });
    pin_to_cpus(&cpus[..1])?;
    let start = |(setup, testbed)| Gateway::start(&setup, testbed);
    let mut gateways = [plain.and_then(start)?, audited.and_then(start)?];
    let per_round = (f64::from(new_flows) * ROUND.as_secs_f64()) as usize;
    let mut mpps = Vec::new();
    // The first round only warms up, and has no flows to end.
    for round in 0..=rounds {
        let [plain, audited] = gateways.each_mut().map(|gateway| gateway.round(round, per_round));
        mpps.extend(Some([plain?, audited?]).filter(|_| round > 0));
    }
    pin_to_cpus(&cpus)?;
    let [_, Gateway { mut testbed, .. }] = gateways;
    testbed.set_paused(false);
    let count = "lanegate down ./*.conf; grep -c nat_start audit.jsonl";
    let (opened_flows, logged_flows) =
        (STEADY_FLOWS + (rounds + 1) * per_round, testbed.gateway()?.sh(count)?.parse()?);
    ensure!(logged_flows <= opened_flows, "the log has {logged_flows} mappings of {opened_flows} flows");
    Ok(Figures { driver, new_flows_a_second: new_flows, mpps, opened_flows, logged_flows })
}

impl Figures {
    pub fn table(&self) -> Table {
        let rate = |at: usize| format!("{:.2}", median(self.mpps.iter().map(|round| round[at])));
        let row = vec![
            measure::name(self.driver),
            self.new_flows_a_second.to_string(),
            rate(0),
            rate(1),
            format!("{:.0}%", 100.0 * median(self.mpps.iter().map(|[plain, audited]| audited / plain))),
            format!("{} of {}", self.logged_flows, self.opened_flows),
        ];
        Table::new(
            "64-byte frames through NAT into a tunnel, with the whole gateway on one core",
            &["driver", "new flows/s", "Mpps", "with AuditFlows", "kept", "flows logged"],
            [row],
        )
    }
}
