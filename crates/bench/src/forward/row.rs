//! One line of `forward`'s table: its rounds, and the figures that follow from them.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::features::Feature;
use super::record::{Audit, Record};
use super::setup::{Case, Driver, Lock, Protocol, Setup, Workload};
use super::testbed::{Run, Testbed};
use super::traffic::{RoundInput, Traffic};
use crate::measure::{self, QuickRounds, median, nanos_each};
use crate::mix::Mix;

pub const PERCENTILES: [f64; 7] = [1.0, 10.0, 50.0, 90.0, 99.0, 99.9, 100.0];
const LATENCY_SAMPLE: usize = 4096;
/// Halvings in the search for the rate without loss, which ends within 1% of the peak.
const SEARCH_STEPS: usize = 7;

/// A gateway under test, with the peers that load it.
pub struct Fixture {
    pub setup: Setup,
    pub testbed: Box<dyn Testbed>,
    pub traffic: Traffic,
    /// Whether handshakes are sent during a round. In all rounds or none, so that peak and loads differ in nothing
    /// else.
    pub sends_probes: bool,
}

struct Round {
    run: Run,
    audit: Audit,
    probes_answered: usize,
    /// R, measured right after the round.
    reference_time: f64,
    resident_bytes: usize,
}

impl Round {
    fn nanos(&self) -> f64 {
        nanos_each(self.run.time, self.audit.delivered)
    }
}

impl Fixture {
    fn round(&mut self, input: &mut RoundInput, workload: &Workload, rate: Option<f64>) -> Result<Round> {
        let count = self.testbed.round_len(workload.frames.mean_frame() as usize);
        self.traffic.refresh_sessions(&mut *self.testbed)?;
        self.traffic.generate(input, workload, count, self.sends_probes)?;
        let mut record = Record::new(workload.case, count);
        let run = self.testbed.run(input, rate, &mut record)?;
        let reference_time = workload.frames.reference_time();
        let probes_answered = record.probes_answered;
        let mut audit = record.audit(&mut self.traffic, input)?;
        // Keep only a random sample, so that the load generator's own memory stays flat.
        audit.latencies = fastrand::choose_multiple(audit.latencies, LATENCY_SAMPLE);
        ensure!(audit.delivered > 0, "nothing came out of the gateway");
        Ok(Round { run, audit, probes_answered, reference_time, resident_bytes: measure::resident_bytes()? })
    }
}

pub struct Row {
    pub fixture: usize,
    pub workload: Workload,
    peak: Vec<Round>,
    /// For each of `--loads`: the multiple of the peak, and its rounds.
    loaded: Vec<(f64, Vec<Round>)>,
    zero_loss: Option<f64>,
    bytes_a_mapping: Option<f64>,
}

/// Part of the results' format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Figures {
    pub driver: Driver,
    pub program: String,
    #[serde(default)]
    pub protocol: Protocol,
    pub case: Case,
    #[serde(default)]
    pub feature: Feature,
    pub frames: Mix,
    pub flows: usize,
    pub peers: usize,
    pub architecture: String,
    pub threads: usize,
    pub lock: Lock,
    pub pinned: bool,
    /// The offered rate, as a multiple of the peak. `None` for the peak itself.
    pub load: Option<f64>,
    pub offered_mpps: f64,
    pub mpps: f64,
    pub nanos: f64,
    pub r_nanos: f64,
    pub in_r: f64,
    /// Zero in stored results that lack it.
    #[serde(default)]
    pub quick_rounds: QuickRounds,
    /// This rate over another row's in the same rounds: the peak's for a load, or else that of the first row
    /// with these frames and this case.
    pub relative_rate: f64,
    /// This cost over that of decrypting, on a gateway that is otherwise the same. For `remote-access`, that gateway
    /// has one peer.
    pub in_decrypts: Option<f64>,
    pub lost_share: f64,
    pub reordered: usize,
    pub zero_loss_mpps: Option<f64>,
    /// At each of [`PERCENTILES`].
    pub latency_micros: Option<Vec<f64>>,
    /// How many handshakes were offered, and how many answered.
    pub handshakes: Option<(usize, usize)>,
    pub handshakes_missed_by_port: usize,
    /// The times of a pipeline's entrance, cipher and exit, in R.
    pub stages_in_r: Option<[f64; 3]>,
    /// The share of the time that each packet thread was busy or, for a gateway in another process, each CPU.
    pub busy_shares: Vec<f64>,
    /// How much the gateway's memory grew while it forwarded, in all rounds but the first.
    pub memory_growth_megabytes: Option<f64>,
    pub bytes_a_mapping: Option<f64>,
    pub limited_by_load: bool,
}

fn median_ratio(these: &[Round], those: &[Round]) -> f64 {
    median(these.iter().zip(those).map(|(this, that)| this.nanos() / that.nanos()))
}

impl Row {
    pub fn new(fixture: usize, workload: Workload, loads: &[f64]) -> Self {
        let loaded = loads.iter().map(|load| (*load, Vec::new())).collect();
        Self { fixture, workload, peak: Vec::new(), loaded, zero_loss: None, bytes_a_mapping: None }
    }

    fn peak_rate(&self) -> f64 {
        1e9 / median(self.peak.iter().map(Round::nanos))
    }

    /// Fills the pools, the caches and the NAT.
    pub fn warm_up(&mut self, fixture: &mut Fixture, input: &mut RoundInput) -> Result<()> {
        let first = fixture.round(input, &self.workload, None)?;
        let unseen = self.workload.flows.saturating_sub(first.run.offered);
        let mut last = None;
        while !fixture.traffic.has_seen_all(&self.workload) {
            last = Some(fixture.round(input, &self.workload, None)?.resident_bytes);
        }
        let growth = last.map(|last| last.saturating_sub(first.resident_bytes) as f64 / unseen as f64);
        self.bytes_a_mapping = growth.filter(|_| {
            fixture.setup.driver.is_in_process() && matches!(self.workload.case, Case::Nat | Case::NatMillion)
        });
        Ok(())
    }

    pub fn run_round(&mut self, fixture: &mut Fixture, input: &mut RoundInput) -> Result<()> {
        self.peak.push(fixture.round(input, &self.workload, None)?);
        let peak = self.peak_rate();
        for (load, rounds) in &mut self.loaded {
            rounds.push(fixture.round(input, &self.workload, Some(*load * peak))?);
        }
        Ok(())
    }

    /// The search of RFC 2544, section 26.1, with trials as long as a round.
    pub fn find_zero_loss(&mut self, fixture: &mut Fixture, input: &mut RoundInput) -> Result<()> {
        let (mut good, mut bad) = (0.0, 1.1 * self.peak_rate());
        for _ in 0..SEARCH_STEPS {
            let rate = f64::midpoint(good, bad);
            let Round { run, audit, .. } = fixture.round(input, &self.workload, Some(rate))?;
            let is_lossless = audit.delivered == run.offered && !run.is_limited_by_load;
            (good, bad) = if is_lossless { (rate, bad) } else { (good, rate) };
        }
        self.zero_loss = Some(good / 1e6);
        Ok(())
    }

    /// The figures at the peak, and then at each load. `first` and `decrypt` are the rows to compare the peak with.
    pub fn figures(&self, setup: &Setup, first: &Row, decrypt: Option<&Row>) -> Vec<Figures> {
        let peak = Figures {
            relative_rate: median_ratio(&first.peak, &self.peak),
            in_decrypts: decrypt.map(|decrypt| median_ratio(&self.peak, &decrypt.peak)),
            zero_loss_mpps: self.zero_loss,
            bytes_a_mapping: self.bytes_a_mapping,
            ..self.summarise(setup, &self.peak, None)
        };
        let loaded = self.loaded.iter().map(|(load, rounds)| self.summarise(setup, rounds, Some(*load)));
        [peak].into_iter().chain(loaded).collect()
    }

    fn summarise(&self, setup: &Setup, rounds: &[Round], load: Option<f64>) -> Figures {
        let of = |figure: &dyn Fn(&Round) -> f64| median(rounds.iter().map(figure));
        let sum = |count: fn(&Round) -> usize| rounds.iter().map(count).sum::<usize>();
        let mut latencies: Vec<_> = rounds.iter().flat_map(|it| it.audit.latencies.iter().copied()).collect();
        latencies.sort_unstable();
        let percentile =
            |share: f64| f64::from(latencies[((latencies.len() - 1) as f64 * share / 100.0) as usize]) / 1e3;
        let stage_nanos = |it: &Round, at: usize| {
            nanos_each(it.run.stage_times.unwrap_or_default()[at], it.audit.delivered)
        };
        let stage = |at: usize| of(&|it| stage_nanos(it, at) / it.reference_time);
        let total = |time: &dyn Fn(&Round) -> Duration| rounds.iter().map(time).sum::<Duration>();
        let busy_share =
            |at: usize| total(&|it| it.run.busy_times[at]).div_duration_f64(total(&|it| it.run.time));
        let growth: usize = rounds[1..].iter().filter_map(|it| it.run.memory_growth).sum();
        Figures {
            driver: setup.driver,
            program: setup.program.clone(),
            protocol: setup.protocol,
            case: self.workload.case,
            feature: setup.feature,
            frames: self.workload.frames.clone(),
            flows: self.workload.flows,
            peers: setup.peers,
            architecture: setup.plan.architecture().name().into(),
            threads: setup.plan.threads(),
            lock: setup.lock,
            pinned: setup.is_pinned,
            load,
            offered_mpps: load.unwrap_or(1.0) * self.peak_rate() / 1e6,
            mpps: 1e3 / of(&Round::nanos),
            nanos: of(&Round::nanos),
            r_nanos: of(&|it| it.reference_time),
            in_r: of(&|it| it.nanos() / it.reference_time),
            quick_rounds: QuickRounds::of(rounds.iter().map(Round::nanos)),
            relative_rate: median_ratio(&self.peak, rounds),
            in_decrypts: None,
            lost_share: 1.0 - sum(|it| it.audit.delivered) as f64 / sum(|it| it.run.offered) as f64,
            reordered: sum(|it| it.audit.reordered),
            zero_loss_mpps: None,
            latency_micros: (!latencies.is_empty()).then(|| PERCENTILES.map(percentile).into()),
            handshakes: load.map(|_| (sum(|it| it.run.probes), sum(|it| it.probes_answered))),
            handshakes_missed_by_port: sum(|it| it.run.probes_missed),
            stages_in_r: rounds[0].run.stage_times.map(|_| [0, 1, 2].map(stage)),
            busy_shares: (0..rounds[0].run.busy_times.len()).map(busy_share).collect(),
            memory_growth_megabytes: load.and(rounds[0].run.memory_growth).map(|_| growth as f64 / 1e6),
            bytes_a_mapping: None,
            limited_by_load: 2 * sum(|it| it.run.is_limited_by_load.into()) > rounds.len(),
        }
    }
}
