//! A gateway at its peak between ports in memory, while strangers flood it with initiations.

mod caller;
mod figures;

use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lanegate_engine::{Architecture, MAX_THREADS, ThreadPlan, clock, pin_to_cpus};

use self::caller::Caller;
pub use self::figures::Figures;
use crate::forward::network::{Macs, STRANGERS, VISITORS, gateway_key};
use crate::forward::record::Record;
use crate::forward::rig::{FilledRig, Rig};
use crate::forward::setup::{Setup, Workload};
use crate::forward::traffic::{Stock, Traffic, udp_payload};
use crate::forward::{Case, Driver, Lock, architecture, count};
use crate::initiator::{INITIATION_LEN, write_mac1};
use crate::measure::{self, Rounds, median};
use crate::mix::Mix;
use crate::peers::public;

/// A caller gives up when it has made this many in vain.
const MAX_TRIES: usize = 4;
/// A flood runs at least this long before a timing, so that the gateway's queue is no longer a place to hide work.
const LEAD_TIME: Duration = Duration::from_millis(100);
const FLOWS: usize = 1024;

#[derive(clap::Args)]
pub struct Arguments {
    /// Initiations a second
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    rate: u32,
    /// Flood as someone would who does not know the gateway's public key
    #[arg(long)]
    wrong_mac1: bool,
    /// The established traffic's direction and role
    #[arg(long, default_value = "decrypt")]
    case: Case,
    /// Its sizes, as for `forward`
    #[arg(long, default_value = "64")]
    frames: Mix,
    #[arg(long, default_value = "single", value_parser = architecture())]
    architecture: Architecture,
    /// For `workers` and `pipeline`
    #[arg(long, default_value = "2", value_parser = count(MAX_THREADS))]
    threads: usize,
    /// How many honest peers connect during the flood
    #[arg(long, default_value_t = VISITORS, value_parser = count(VISITORS))]
    callers: usize,
    #[command(flatten)]
    rounds: Rounds,
}

/// One from each stranger. Only a key agreement can tell that their content is noise.
fn initiations(has_valid_mac1: bool) -> Result<Vec<Vec<u8>>> {
    let gateway = public(&gateway_key())?;
    let frame = |address| {
        let (mut message, mut frame) = ([0; INITIATION_LEN], Vec::new());
        message[0] = 1;
        fastrand::fill(&mut message[4..]);
        if has_valid_mac1 {
            write_mac1(&mut message, &gateway.0)?;
        }
        Macs::default().carry(SocketAddrV4::new(address, fastrand::u16(1024..)), &message, &mut frame)?;
        Ok(frame)
    };
    let mut frames = STRANGERS.hosts().map(frame).collect::<Result<Vec<_>>>()?;
    fastrand::shuffle(&mut frames);
    Ok(frames)
}

struct Stand {
    rig: FilledRig,
    traffic: Traffic,
    workload: Workload,
    stock: Stock,
    lost_packets: usize,
    /// Of all floods that have ended.
    flooded_time: Duration,
}

impl Stand {
    /// Makes the next round's frames.
    fn prepare(&mut self) -> Result<()> {
        self.traffic.greet(&mut self.rig)?;
        let count = self.rig.round_len(self.workload.frames.mean_frame() as usize);
        self.traffic.restock(&mut self.stock, &self.workload, count, false)
    }

    /// Returns the rate in Mpps, and how many of the stock's visits were made.
    fn carry(&mut self) -> Result<(f64, usize)> {
        let mut record = Record::new(self.workload.case, self.stock.items.len());
        let run = self.rig.run(&self.stock, None, &mut record)?;
        let delivered = record.audit(&self.traffic, &self.stock)?.delivered;
        ensure!(delivered > 0, "nothing came out of the gateway");
        self.lost_packets += run.offered - delivered;
        Ok((1e3 / measure::nanos_each(run.time, delivered), run.visits))
    }

    fn flooded<T>(&mut self, rate: u32, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let start = Instant::now();
        self.rig.set_flood(Some(rate.into()))?;
        std::thread::sleep(LEAD_TIME);
        let outcome = work(self);
        self.rig.set_flood(None)?;
        if rate > 0 {
            self.flooded_time += start.elapsed();
        }
        outcome
    }

    /// Each try arrives within a round, so it meets the established traffic as well as the flood.
    fn connect(&mut self, callers: &mut [Caller]) -> Result<()> {
        let has_ended = |it: &Caller| {
            it.connected_after.is_some() || (it.tries() == MAX_TRIES && it.is_due(clock::time()))
        };
        while !callers.iter().all(has_ended) {
            self.prepare()?;
            for (frame, time) in self.rig.take_callers_mail() {
                let message = udp_payload(&frame).unwrap_or_default();
                callers.iter_mut().try_for_each(|caller| caller.hear(message, time))?;
            }
            // One more begins in each round, so that they do not share their luck.
            let (now, begun) = (clock::time(), callers.iter().filter(|it| it.tries() > 0).count());
            let is_due = |it: &&mut Caller| it.is_due(now) && it.tries() < MAX_TRIES;
            let mut due: Vec<_> = callers.iter_mut().take(begun + 1).filter(is_due).collect();
            self.stock.visits = due.iter_mut().map(|caller| caller.initiate()).collect::<Result<_>>()?;
            let (_, made) = self.carry()?;
            due.into_iter().take(made).for_each(|caller| caller.on_sent(now));
        }
        Ok(())
    }
}

pub fn run(arguments: &Arguments) -> Result<Figures> {
    let &Arguments { rate, case, wrong_mac1, .. } = arguments;
    ensure!(case != Case::NatMillion, "`flood` has no million flows; use `--case nat`");
    let (plan, cpus) = (ThreadPlan::new(arguments.architecture, arguments.threads), measure::allowed_cpus()?);
    let setup = Setup {
        driver: Driver::Filled,
        program: "lanegate".into(),
        plan,
        lock: Lock::None,
        is_pinned: true,
        role: case.role(),
        peers: plan.queues(),
        tunnel_mtu: 1500,
    };
    let mut stand = Stand {
        rig: FilledRig::with_flood(&setup, &cpus, &initiations(!wrong_mac1)?)?,
        traffic: Traffic::new(&setup, Macs::default())?,
        workload: Workload { case, frames: arguments.frames.clone(), flows: FLOWS },
        stock: Stock::default(),
        lost_packets: 0,
        flooded_time: Duration::ZERO,
    };
    let progress = measure::progress_bar("flood", 1 + usize::from(arguments.rounds.rounds));
    pin_to_cpus(&cpus[..1])?;
    // It fills the pools and the caches.
    stand.prepare().and_then(|()| stand.carry())?;

    // First, while the established peers' sessions are young: those peers know no cookies.
    let mut callers: Vec<_> = (0..arguments.callers).map(Caller::new).collect();
    stand.flooded(rate, |stand| stand.connect(&mut callers))?;
    let mut pairs = Vec::new();
    for _ in 0..arguments.rounds.rounds {
        progress.inc(1);
        stand.prepare()?;
        // A flood of nothing keeps the gateway awake too. A CPU that has slept starts slowly, which would
        // flatter the flooded round.
        let (quiet, _) = stand.flooded(0, Stand::carry)?;
        stand.prepare()?;
        pairs.push((quiet, stand.flooded(rate, Stand::carry)?.0));
    }
    pin_to_cpus(&cpus)?;

    let (tally, seconds) = (stand.rig.flood_tally(), stand.flooded_time.as_secs_f64());
    Ok(Figures {
        case,
        frames: arguments.frames.clone(),
        architecture: plan.architecture().name().into(),
        threads: plan.threads(),
        valid_mac1: !wrong_mac1,
        offered_rate: rate.into(),
        delivered_rate: tally.delivered as f64 / seconds,
        cookie_reply_rate: tally.answered as f64 / seconds,
        quiet_mpps: median(pairs.iter().map(|(quiet, _)| *quiet)),
        flooded_mpps: median(pairs.iter().map(|(_, flooded)| *flooded)),
        kept_shares: pairs.iter().map(|(quiet, flooded)| flooded / quiet).collect(),
        lost_packets: stand.lost_packets,
        callers: callers.len(),
        connect_seconds: callers.iter().filter_map(|it| Some(it.connected_after?.as_secs_f64())).collect(),
        most_tries: callers.iter().map(Caller::tries).max().unwrap_or(0),
        drops: stand.rig.drops().iter().map(|(reason, count)| (reason.name().into(), count)).collect(),
    })
}
