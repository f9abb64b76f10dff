//! Fits the cost model on this machine, checks it against what it was not fitted on, and predicts with it.

mod cores;
pub mod formula;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use lanegate_engine::MAX_THREADS;
use serde::{Deserialize, Serialize};

use self::formula::{Design, Direction, Limit, LinearCost, Model, Target};
use crate::forward::{self, Case, Driver, Figures};
use crate::machine::Machine;
use crate::measure::{self, Rounds, name};
use crate::mix::Mix;
use crate::parse_line;
use crate::table::Table;

const FITTED: &str = "64,594,1438";
const CHECKED: &str = "160,1024,imix,64+1438";
const CHECKED_ON_TWO: &str = "imix,1438";
pub const CAVEAT: &str = "These are predictions, not measurements. They take memory and the NIC to keep up, and each \
    core to be as fast as this machine's. One tunnel is one flow, so a bond or a cloud network may cap it far lower.";

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|it: &f64| it.is_finite() && *it > 0.0).ok_or("write a number above zero")
}

#[derive(Parser)]
pub struct Arguments {
    /// How many cores does this many Gbit/s of plain frames take?
    #[arg(long, default_value_t = 100.0, value_parser = positive)]
    gigabits: f64,
    /// As for `forward`
    #[arg(long, default_value = "imix")]
    frames: Mix,
    /// The clock of the machine to predict for, in GHz [default: this one's]
    #[arg(long, value_parser = positive)]
    clock: Option<f64>,
    /// The speed of its link, in Gbit/s [default: no limit]
    #[arg(long, value_parser = positive)]
    link: Option<f64>,
    /// The driver to fit. Only `filled` can check a pipeline on two cores
    #[arg(long, default_value = "filled")]
    driver: Driver,
    #[command(flatten)]
    rounds: Rounds,
}

/// Part of the results' format, as are [`Check`] and [`Prediction`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub driver: Driver,
    pub model: Model,
    pub checks: Vec<Check>,
    pub target: Target,
    pub gigabits: f64,
    pub predictions: Vec<Prediction>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    pub case: Case,
    pub frames: Mix,
    /// More than one core means a pipeline.
    pub cores: usize,
    pub fitted: bool,
    pub measured_mpps: f64,
    pub predicted_mpps: f64,
}

/// The fewest cores that carry the rate or, if none do, those that carry the most.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Prediction {
    pub case: Case,
    pub design: Design,
    pub cores: usize,
    pub gigabits: f64,
    pub limit: Limit,
}

fn is_fitted(row: &Figures) -> bool {
    row.threads == 1 && FITTED.split(',').any(|frames| row.frames.to_string() == frames)
}

/// The machine's speed drifts, so each time is taken as its ratio to R in its own rounds, times the usual R.
fn steady_nanos(row: &Figures, rows: &[Figures]) -> f64 {
    row.in_r * measure::median(rows.iter().filter(|it| it.frames == row.frames).map(|it| it.r_nanos))
}

/// `moves` has each round's result of [`cores::transfer_and_message`].
fn fit(
    arguments: &Arguments,
    rows: &[Figures],
    moves: &[(f64, LinearCost)],
    machine: &Machine,
) -> Result<Model> {
    let rounds = arguments.rounds.rounds;
    let cipher = crate::aead::run(&parse_line(&format!("aead --frames {FITTED} --rounds {rounds}"))?)?;
    let line = format!("forward --frames 64 --architectures single,pipeline --threads 4 --rounds {rounds}");
    let stepped = forward::run(&[parse_line(&line)?])?;
    let split = || stepped.iter().filter_map(|row| Some((row, row.stages_in_r?)));
    let direction = |case: Case| {
        let own = || rows.iter().filter(|row| row.case == case && is_fitted(row));
        let whole: Vec<_> =
            own().map(|row| (row.frames.mean_padded_len(), steady_nanos(row, rows))).collect();
        let sealing = cipher.iter().filter(|it| it.cipher == "lanegate").zip(own()).map(|(alone, row)| {
            let in_r = alone.in_r[usize::from(case == Case::Decrypt)];
            (row.frames.mean_padded_len(), steady_nanos(row, rows) * in_r / row.in_r)
        });
        let (cipher, driver) = LinearCost::fit(&whole).split(LinearCost::fit(&sealing.collect::<Vec<_>>()));
        let (_, [entrance, _, exit]) =
            split().find(|(row, _)| row.case == case).context("the stages were timed")?;
        anyhow::Ok(Direction { driver, cipher, serial_share: entrance.max(exit) / (entrance + exit) })
    };
    let ring =
        measure::median(split().map(|(row, _)| (row.nanos * (1.0 - row.relative_rate) / 2.0).max(0.0)));
    let usual = |part: fn(&(f64, LinearCost)) -> f64| measure::median(moves.iter().map(part));
    Ok(Model {
        gigahertz: machine.gigahertz,
        encrypt: direction(Case::Encrypt)?,
        decrypt: direction(Case::Decrypt)?,
        message: usual(|(_, message)| message.fixed),
        message_per_byte: usual(|(_, message)| message.per_byte),
        ring,
        lock: cores::free_lock_nanos(),
        transfer: usual(|(transfer, _)| *transfer),
    })
}

/// Also returns the rows that it has measured.
pub fn run(arguments: &Arguments, machine: &Machine) -> Result<(Outcome, Vec<Figures>)> {
    ensure!(machine.cpus >= 2, "the model needs two CPUs, to measure what moving between them costs");
    ensure!(arguments.driver != Driver::External, "the model is of Lanegate; choose another driver");
    let can_scale = machine.gigahertz > 0.0;
    ensure!(can_scale || arguments.clock.is_none(), "--clock needs this machine's, which is unknown");
    let common = format!("forward --drivers {} --rounds {}", name(arguments.driver), arguments.rounds.rounds);
    let mut all = vec![parse_line(&format!("{common} --frames {FITTED},{CHECKED}"))?];
    if arguments.driver == Driver::Filled {
        all.push(parse_line(&format!("{common} --frames {CHECKED_ON_TWO} --architectures pipeline"))?);
    }
    // Measured in every round: a virtual machine's cores may be near each other in one minute, and far in the next.
    let mut moves = Vec::new();
    let rows = forward::run_interleaved(&all, |cpus| {
        cores::transfer_and_message([cpus[0], cpus[cpus.len() - 1]]).map(|it| moves.push(it))
    })?;
    let model = fit(arguments, &rows, &moves, machine)?;

    let check = |row: &Figures| {
        let here = Target { frames: row.frames.clone(), gigahertz: model.gigahertz, link_gigabits: None };
        Check {
            case: row.case,
            frames: row.frames.clone(),
            cores: row.threads,
            fitted: is_fitted(row),
            measured_mpps: 1e3 / steady_nanos(row, &rows),
            predicted_mpps: model.predict(&here, row.case, Design::Pipeline, row.threads).0,
        }
    };
    let gigahertz = arguments.clock.unwrap_or(model.gigahertz);
    let target = Target { frames: arguments.frames.clone(), gigahertz, link_gigabits: arguments.link };
    let predict = |case: Case, design: Design| {
        let with = |cores: usize| {
            let (mpps, limit) = model.predict(&target, case, design, cores);
            Prediction { case, design, cores, gigabits: target.frames.gigabits(mpps), limit }
        };
        let more = |best: Prediction, next: Prediction| {
            if best.gigabits < arguments.gigabits.min(next.gigabits) { next } else { best }
        };
        let best = (2..=MAX_THREADS).map(with).fold(with(1), more);
        Prediction { limit: with(best.cores + 1).limit, ..best }
    };
    let cases = [Case::Encrypt, Case::Decrypt].into_iter();
    let predictions = cases.flat_map(|case| Design::ALL.map(|(design, _)| predict(case, design))).collect();
    let checks = rows.iter().map(check).collect();
    let &Arguments { driver, gigabits, .. } = arguments;
    Ok((Outcome { driver, model, checks, target, gigabits, predictions }, rows))
}

impl Outcome {
    pub fn tables(&self) -> [Table; 3] {
        let Model { encrypt, decrypt, message, message_per_byte, ring, lock, transfer, gigahertz } =
            &self.model;
        let line = |line: LinearCost| format!("{:.0} {:+.3} a byte", line.fixed, line.per_byte);
        let costs = |case: Case, it: &Direction| {
            vec![name(case), line(it.driver), line(it.cipher), format!("{:.0}%", 100.0 * it.serial_share)]
        };
        let check = |it: &Check| {
            let error = format!("{:+.1}%", 100.0 * (it.predicted_mpps / it.measured_mpps - 1.0));
            let rates = [it.measured_mpps, it.predicted_mpps].map(|mpps| format!("{mpps:.2}"));
            let fitted = if it.fitted { "yes" } else { "no" }.into();
            [&[name(it.case), it.frames.to_string(), it.cores.to_string(), fitted][..], &rates, &[error]]
                .concat()
        };
        let answer = |it: &Prediction| {
            let limit = ["the most threads", "the serial stage", "the lock", "the link"][it.limit as usize];
            let answer = match it.gigabits >= self.gigabits {
                true => format!("{} cores", it.cores),
                false => format!("none: {limit} caps it at {:.0} Gbit/s, on {} cores", it.gigabits, it.cores),
            };
            vec![name(it.case), Design::ALL[it.design as usize].1.into(), answer]
        };
        let fit_title = format!(
            "Fitted on one core with the driver {}, in ns at {gigahertz:.2} GHz; message {message:.1} \
             {message_per_byte:+.3} a byte, ring {ring:.1}, free lock {lock:.1}, a line between cores {transfer:.0}",
            name(self.driver)
        );
        let fit_rows = [costs(Case::Encrypt, encrypt), costs(Case::Decrypt, decrypt)];
        let check_headings =
            ["case", "frames", "cores", "fitted", "measured Mpps", "predicted Mpps", "error"];
        let Target { frames, gigahertz: clock, .. } = &self.target;
        let question =
            format!("Prediction: cores for {} Gbit/s of {frames} at {clock:.2} GHz", self.gigabits);
        [
            Table::new(&fit_title, &["case", "driver", "cipher", "busier stage"], fit_rows),
            Table::new("The model against measurements", &check_headings, self.checks.iter().map(check)),
            Table::new(&question, &["case", "design", "predicted"], self.predictions.iter().map(answer)),
        ]
    }
}
