//! Fits the cost model on this machine, checks it against what it was not fitted on, and predicts with it.

mod cores;
pub mod formula;
mod outcome;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use self::formula::{Design, Direction, LinearCost, Model, Target};
use self::outcome::Check;
pub use self::outcome::Outcome;
use crate::forward::{self, Case, Driver, Figures, Protocol};
use crate::machine::Machine;
use crate::measure::{self, Rounds, name};
use crate::mix::Mix;
use crate::parse_line;

const FITTED: &str = "64,274,594,1438";
const FITTED_MIX: &str = "64x3+330+900";
/// Frames whose plaintexts are one whole block, the shortest with two blocks, and two whole blocks.
const AROUND_A_STEP: &str = "82,98,146";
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
    /// The tunnels' protocol
    #[arg(long, default_value = "wireguard")]
    protocol: Protocol,
    #[command(flatten)]
    rounds: Rounds,
}

fn is_fitted(row: &Figures) -> bool {
    row.threads == 1 && FITTED.split(',').chain([FITTED_MIX]).any(|frames| row.frames.to_string() == frames)
}

/// `moves` has each round's result of [`cores::transfer_and_message`].
fn fit(
    arguments: &Arguments,
    rows: &[Figures],
    moves: &[(f64, LinearCost)],
    machine: &Machine,
) -> Result<Model> {
    let common = format!("--protocols {} --rounds {}", name(arguments.protocol), arguments.rounds.rounds);
    let mut cipher =
        crate::aead::run(&parse_line(&format!("aead --frames {AROUND_A_STEP},{FITTED} {common}"))?)?;
    let in_use = cipher.first().map(|it| it.cipher.clone());
    cipher.retain(|it| Some(&it.cipher) == in_use.as_ref());
    let (around_a_step, cipher) = cipher.split_first_chunk::<3>().context("the cipher was timed")?;
    let line = format!("forward --frames 64 --architectures single,pipeline --threads 4 {common}");
    let stepped = forward::run(&[parse_line(&line)?])?;
    let split = || stepped.iter().filter_map(|row| Some((row, row.stages_in_r?)));
    let direction = |case: Case| {
        let own = || rows.iter().filter(|row| row.case == case && is_fitted(row));
        let cipher_nanos =
            |it: &crate::aead::Figures| it.quick_rounds[usize::from(case == Case::Decrypt)].nanos;
        // The second frame has 16 bytes and a block more than the first, and the third only 48 bytes more than that.
        let [first, second, third] = around_a_step.each_ref().map(cipher_nanos);
        let per_block = (second - first - (third - second) / 3.0).max(0.0);
        let point =
            |frames: &Mix, nanos: f64| (frames.mean_padded_len(), nanos, per_block * frames.mean_blocks());
        let sizes = own().filter(|row| !row.frames.is_mixed());
        let whole =
            LinearCost::fit(&sizes.map(|row| point(&row.frames, row.quick_rounds.nanos)).collect::<Vec<_>>());
        let alone: Vec<_> = cipher.iter().map(|it| point(&it.frames, cipher_nanos(it))).collect();
        let (cipher, driver) = whole.split(LinearCost::fit(&alone));
        let mix = own().find(|row| row.frames.is_mixed()).context("a mix was timed")?;
        let mixing = mix.quick_rounds.nanos - whole.at(&mix.frames) - per_block * mix.frames.mean_blocks();
        let (_, [entrance, _, exit]) =
            split().find(|(row, _)| row.case == case).context("the stages were timed")?;
        anyhow::Ok(Direction {
            driver,
            cipher,
            per_block,
            mixing,
            serial_share: entrance.max(exit) / (entrance + exit),
        })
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
    let &Arguments { driver, protocol, gigabits, .. } = arguments;
    let common = format!(
        "forward --drivers {} --protocols {} --rounds {}",
        name(driver),
        name(protocol),
        arguments.rounds.rounds
    );
    let mut all = vec![parse_line(&format!("{common} --frames {FITTED},{FITTED_MIX},{CHECKED}"))?];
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
        let here =
            Target { protocol, frames: row.frames.clone(), gigahertz: model.gigahertz, link_gigabits: None };
        Check {
            case: row.case,
            frames: row.frames.clone(),
            cores: row.threads,
            fitted: is_fitted(row),
            measured_mpps: 1e3 / row.quick_rounds.nanos,
            predicted_mpps: model.predict(&here, row.case, Design::Pipeline, row.threads).0,
        }
    };
    let gigahertz = arguments.clock.unwrap_or(model.gigahertz);
    let target =
        Target { protocol, frames: arguments.frames.clone(), gigahertz, link_gigabits: arguments.link };
    let (checks, noise) =
        (rows.iter().map(check).collect(), measure::median(rows.iter().map(|row| row.quick_rounds.spread)));
    Ok((
        Outcome { driver, model, checks, noise, target, gigabits, predictions: Vec::new() }
            .with_predictions(),
        rows,
    ))
}
