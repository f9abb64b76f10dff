//! The command `flood`: a gateway forwards at its peak while unauthenticated senders flood it with initiations.

mod figures;
mod new_peer;

use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lanegate_engine::{Architecture, MAX_THREADS, ThreadPlan, clock, pin_to_cpus};

pub use self::figures::Figures;
use self::new_peer::NewPeer;
use crate::forward::network::{FLOOD_SOURCES, Macs, PROBE_PEERS};
use crate::forward::record::Record;
use crate::forward::setup::{Setup, Workload};
use crate::forward::testbed::{FilledTestbed, Testbed};
use crate::forward::traffic::{RoundInput, Traffic, udp_payload};
use crate::forward::{Case, Driver, architecture, count};
use crate::initiator::{INITIATION_LEN, write_mac1};
use crate::measure::{self, Rounds, median};
use crate::mix::Mix;

/// A new peer gives up after this many unanswered initiations.
const MAX_TRIES: usize = 4;
/// A flood runs this long before a timing, so that the handshake queue has filled and can no longer hide work.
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
    #[arg(long, default_value_t = PROBE_PEERS, value_parser = count(PROBE_PEERS))]
    callers: usize,
    #[command(flatten)]
    rounds: Rounds,
}

/// An initiation from each of the flood's addresses. Only a key agreement can tell that their content is random.
fn initiations(has_valid_mac1: bool) -> Result<Vec<Vec<u8>>> {
    let frame = |address| {
        let mut message = [0; INITIATION_LEN];
        message[0] = 1;
        fastrand::fill(&mut message[4..]);
        if has_valid_mac1 {
            write_mac1(&mut message)?;
        }
        let mut frame = Vec::new();
        Macs::default().encapsulate(
            SocketAddrV4::new(address, fastrand::u16(1024..)),
            &message,
            &mut frame,
        )?;
        Ok(frame)
    };
    let mut frames = FLOOD_SOURCES.hosts().map(frame).collect::<Result<Vec<_>>>()?;
    fastrand::shuffle(&mut frames);
    Ok(frames)
}

struct Fixture {
    testbed: FilledTestbed,
    traffic: Traffic,
    workload: Workload,
    input: RoundInput,
    lost_packets: usize,
    /// The total time of the floods that have ended.
    flooded_time: Duration,
}

impl Fixture {
    /// Makes the next round's frames.
    fn prepare(&mut self) -> Result<()> {
        self.traffic.refresh_sessions(&mut self.testbed)?;
        let count = self.testbed.round_len(self.workload.frames.mean_frame() as usize);
        self.traffic.generate(&mut self.input, &self.workload, count, false)
    }

    /// Runs the prepared round. Returns the rate in Mpps, and how many of its initiations were sent.
    fn run_round(&mut self) -> Result<(f64, usize)> {
        let mut record = Record::new(self.workload.case, self.input.items.len());
        let run = self.testbed.run(&self.input, None, &mut record)?;
        let delivered = record.audit(&mut self.traffic, &self.input)?.delivered;
        ensure!(delivered > 0, "nothing came out of the gateway");
        self.lost_packets += run.offered - delivered;
        Ok((1e3 / measure::nanos_each(run.time, delivered), run.probes))
    }

    fn flooded<T>(&mut self, rate: u32, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let start = Instant::now();
        self.testbed.set_flood(Some(rate.into()))?;
        std::thread::sleep(LEAD_TIME);
        let outcome = work(self);
        self.testbed.set_flood(None)?;
        if rate > 0 {
            self.flooded_time += start.elapsed();
        }
        outcome
    }

    /// Each try arrives within a round, so it meets the established traffic as well as the flood.
    fn connect(&mut self, new_peers: &mut [NewPeer]) -> Result<()> {
        let has_ended = |it: &NewPeer| {
            it.connected_after.is_some() || (it.tries() == MAX_TRIES && it.is_due(clock::time()))
        };
        while !new_peers.iter().all(has_ended) {
            self.prepare()?;
            for (frame, time) in self.testbed.take_new_peer_replies() {
                let message = udp_payload(&frame).unwrap_or_default();
                new_peers.iter_mut().try_for_each(|new_peer| new_peer.on_message(message, time))?;
            }
            // One more peer begins in each round, so that their tries do not all meet the same state of the queue.
            let now = clock::time();
            let begun = new_peers.iter().filter(|it| it.tries() > 0).count();
            let is_due = |it: &&mut NewPeer| it.is_due(now) && it.tries() < MAX_TRIES;
            let mut due: Vec<_> = new_peers.iter_mut().take(begun + 1).filter(is_due).collect();
            self.input.probes = due.iter_mut().map(|new_peer| new_peer.initiate()).collect::<Result<_>>()?;
            let (_, made) = self.run_round()?;
            due.into_iter().take(made).for_each(|new_peer| new_peer.on_sent(now));
        }
        Ok(())
    }
}

pub fn run(arguments: &Arguments) -> Result<Figures> {
    let &Arguments { rate, case, wrong_mac1, .. } = arguments;
    ensure!(
        !matches!(case, Case::NatMillion | Case::RemoteAccess),
        "`flood` has few flows and peers; use `--case nat`"
    );
    let plan = ThreadPlan::new(arguments.architecture, arguments.threads);
    let cpus = measure::allowed_cpus()?;
    let setup = Setup {
        driver: Driver::Filled,
        plan,
        role: case.role(),
        peers: plan.queues(),
        tunnel_mtu: 1500,
        ..Setup::default()
    };
    let mut fixture = Fixture {
        testbed: FilledTestbed::new(&setup, &cpus, &initiations(!wrong_mac1)?)?,
        traffic: Traffic::new(&setup, Macs::default()),
        workload: Workload { case, frames: arguments.frames.clone(), flows: FLOWS },
        input: RoundInput::default(),
        lost_packets: 0,
        flooded_time: Duration::ZERO,
    };
    let progress = measure::progress_bar("flood", 1 + usize::from(arguments.rounds.rounds));
    pin_to_cpus(&cpus[..1])?;
    // A first round fills the pools and the caches.
    fixture.prepare().and_then(|()| fixture.run_round())?;

    // The new peers go first, while the established peers need no rekey: those cannot answer a cookie reply.
    let mut new_peers: Vec<_> = (0..arguments.callers as u32).map(NewPeer::new).collect();
    fixture.flooded(rate, |fixture| fixture.connect(&mut new_peers))?;
    let mut pairs = Vec::new();
    for _ in 0..arguments.rounds.rounds {
        progress.inc(1);
        fixture.prepare()?;
        // A flood at rate 0 keeps the gateway awake in the quiet round too. A CPU that has slept starts slowly, which
        // would make the flooded round look better than it is.
        let (quiet, _) = fixture.flooded(0, Fixture::run_round)?;
        fixture.prepare()?;
        pairs.push((quiet, fixture.flooded(rate, Fixture::run_round)?.0));
    }
    pin_to_cpus(&cpus)?;

    let seconds = fixture.flooded_time.as_secs_f64();
    Ok(Figures {
        case,
        frames: arguments.frames.clone(),
        architecture: plan.architecture().name().into(),
        threads: plan.threads(),
        valid_mac1: !wrong_mac1,
        offered_rate: rate.into(),
        delivered_rate: fixture.testbed.flood_total(|it| it.delivered) as f64 / seconds,
        cookie_reply_rate: fixture.testbed.flood_total(|it| it.answered) as f64 / seconds,
        quiet_mpps: median(pairs.iter().map(|(quiet, _)| *quiet)),
        flooded_mpps: median(pairs.iter().map(|(_, flooded)| *flooded)),
        kept_shares: pairs.iter().map(|(quiet, flooded)| flooded / quiet).collect(),
        lost_packets: fixture.lost_packets,
        callers: new_peers.len(),
        connect_seconds: new_peers.iter().filter_map(|it| Some(it.connected_after?.as_secs_f64())).collect(),
        most_tries: new_peers.iter().map(NewPeer::tries).max().unwrap_or(0),
        drops: fixture.testbed.drops().iter().map(|(reason, count)| (reason.name().into(), count)).collect(),
    })
}
