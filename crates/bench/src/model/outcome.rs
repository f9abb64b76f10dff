//! The fitted model with its checks and predictions, and how far those can be trusted.

use lanegate_engine::MAX_THREADS;
use serde::{Deserialize, Serialize};

use super::formula::{Design, Direction, Limit, LinearCost, Model, Target};
use crate::forward::{Case, Driver};
use crate::measure::name;
use crate::mix::Mix;
use crate::table::Table;

/// A prediction is withheld if the model has missed a check by more than this share of the measured rate.
const MAX_ERROR: f64 = 0.2;
/// All are withheld if even the fastest rounds of the median row have differed by more than this share of their time.
const MAX_NOISE: f64 = 0.25;

/// Part of the results' format, as are [`Check`] and [`Prediction`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub driver: Driver,
    pub model: Model,
    pub checks: Vec<Check>,
    /// The median spread of the rows' fastest rounds. Zero in stored results that lack it.
    #[serde(default)]
    pub noise: f64,
    pub target: Target,
    pub gigabits: f64,
    /// Those that are not withheld.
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

impl Check {
    fn error(&self) -> f64 {
        self.predicted_mpps / self.measured_mpps - 1.0
    }
}

/// The fewest cores that carry the rate or, if none do, those that carry the most.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Prediction {
    pub case: Case,
    pub design: Design,
    pub cores: usize,
    pub gigabits: f64,
    pub limit: Limit,
    /// By which share of itself `gigabits` may be wrong, either way. Zero in stored results that lack it.
    #[serde(default)]
    pub uncertainty: f64,
}

impl Outcome {
    /// By which share the design's rates may be wrong, or why they are withheld.
    pub fn uncertainty(&self, design: Design) -> Result<f64, String> {
        let relevant = self.checks.iter().filter(|it| it.cores == 1 || design == Design::Pipeline);
        let worst = relevant.map(|it| it.error().abs()).fold(0.0, f64::max);
        if self.noise > MAX_NOISE {
            Err(format!(
                "the machine was too noisy, as even its fastest rounds differed by {:.0}%",
                100.0 * self.noise
            ))
        } else if worst > MAX_ERROR {
            Err(format!("the model has missed one of its own checks by {:.0}%", 100.0 * worst))
        } else {
            Ok(worst.max(self.noise / 2.0))
        }
    }

    /// The prediction if the cores carry `factor` times what the model says.
    fn predict(&self, case: Case, design: Design, factor: f64) -> Prediction {
        let target = &self.target;
        let with = |cores: usize| {
            let (mpps, limit) = self.model.predict_scaled(target, case, design, cores, factor);
            Prediction {
                case,
                design,
                cores,
                gigabits: target.frames.gigabits(mpps),
                limit,
                uncertainty: 0.0,
            }
        };
        let more = |best: Prediction, next: Prediction| {
            if best.gigabits < self.gigabits.min(next.gigabits) { next } else { best }
        };
        let best = (2..=MAX_THREADS).map(with).fold(with(1), more);
        Prediction { limit: with(best.cores + 1).limit, ..best }
    }

    fn questions() -> impl Iterator<Item = (Case, Design)> {
        [Case::Encrypt, Case::Decrypt]
            .into_iter()
            .flat_map(|case| Design::ALL.map(|(design, _)| (case, design)))
    }

    pub fn with_predictions(self) -> Self {
        let predict = |(case, design)| {
            Some(Prediction {
                uncertainty: self.uncertainty(design).ok()?,
                ..self.predict(case, design, 1.0)
            })
        };
        Self { predictions: Self::questions().filter_map(predict).collect(), ..self }
    }

    /// How many cores the rate takes, as a range in words, or why that is withheld.
    pub fn answer(&self, case: Case, design: Design) -> Result<String, String> {
        let uncertainty = self.uncertainty(design)?;
        let [best, worst] = [1.0 + uncertainty, 1.0 - uncertainty].map(|it| self.predict(case, design, it));
        let limit = ["the thread limit", "the serial stage", "the lock", "the link"][worst.limit as usize];
        Ok(match [&best, &worst].map(|it| it.gigabits >= self.gigabits) {
            [_, true] if worst.cores == 1 => "1 core".into(),
            [_, true] if best.cores == worst.cores => format!("{} cores", best.cores),
            [_, true] => format!("{} to {} cores", best.cores, worst.cores),
            [true, false] => {
                format!(
                    "{} cores at best, but {limit} may cap it at {:.0} Gbit/s",
                    best.cores, worst.gigabits
                )
            }
            [false, false] => {
                format!(
                    "out of reach, as {limit} caps it at {:.0} to {:.0} Gbit/s",
                    worst.gigabits, best.gigabits
                )
            }
        })
    }

    pub fn tables(&self) -> [Table; 3] {
        let Model { encrypt, decrypt, message, message_per_byte, ring, lock, transfer, gigahertz } =
            &self.model;
        let line = |line: LinearCost| format!("{:.0} {:+.3} a byte", line.fixed, line.per_byte);
        let costs = |case: Case, it: &Direction| {
            let [block, mixing] = [it.per_block, it.mixing].map(|nanos| format!("{nanos:.1}"));
            vec![
                name(case),
                line(it.driver),
                line(it.cipher),
                block,
                mixing,
                format!("{:.0}%", 100.0 * it.serial_share),
            ]
        };
        let check = |it: &Check| {
            let rates = [it.measured_mpps, it.predicted_mpps].map(|mpps| format!("{mpps:.2}"));
            let fitted = if it.fitted { "yes" } else { "no" }.into();
            let labels = [name(it.case), it.frames.to_string(), it.cores.to_string(), fitted];
            [&labels[..], &rates, &[format!("{:+.1}%", 100.0 * it.error())]].concat()
        };
        let answer = |(case, design): (Case, Design)| {
            let answer = self.answer(case, design).unwrap_or_else(|reason| format!("withheld: {reason}"));
            vec![name(case), Design::ALL[design as usize].1.into(), answer]
        };
        let fit_title = format!(
            "Fitted on one core with the driver {}, in ns at {gigahertz:.2} GHz; handoff {message:.1} \
             {message_per_byte:+.3} a byte, ring {ring:.1}, uncontended lock {lock:.1}, \
             cache-line transfer {transfer:.0}",
            name(self.driver)
        );
        let fit_headings = ["case", "driver", "cipher", "a block", "mixed lengths", "busier stage"];
        let check_headings =
            ["case", "frames", "cores", "fitted", "measured Mpps", "predicted Mpps", "error"];
        let Target { protocol, frames, gigahertz: clock, .. } = &self.target;
        let question = format!(
            "Prediction: cores for {} Gbit/s of {frames} at {clock:.2} GHz, with {}",
            self.gigabits,
            name(*protocol)
        );
        [
            Table::new(
                &fit_title,
                &fit_headings,
                [costs(Case::Encrypt, encrypt), costs(Case::Decrypt, decrypt)],
            ),
            Table::new("The model against measurements", &check_headings, self.checks.iter().map(check)),
            Table::new(&question, &["case", "design", "predicted"], Self::questions().map(answer)),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One core carries 1 Mpps, which is 11.5 Gbit/s. Each error is that of a check, on one core and on two.
    fn outcome(errors: [f64; 2], noise: f64) -> Outcome {
        let frames: Mix = "1438".parse().unwrap();
        let check = |cores: usize| Check {
            case: Case::Encrypt,
            frames: frames.clone(),
            cores,
            fitted: false,
            measured_mpps: 1.0,
            predicted_mpps: 1.0 + errors[cores - 1],
        };
        let (checks, model) = (vec![check(1), check(2)], Model::example());
        let target =
            Target { protocol: Default::default(), frames, gigahertz: model.gigahertz, link_gigabits: None };
        Outcome {
            driver: Driver::Filled,
            model,
            checks,
            noise,
            target,
            gigabits: 100.0,
            predictions: Vec::new(),
        }
        .with_predictions()
    }

    #[test]
    fn the_range_grows_with_the_error_and_with_the_noise() {
        let answer =
            |error, noise| outcome([error, 0.0], noise).answer(Case::Encrypt, Design::Workers).unwrap();
        assert_eq!(
            [answer(0.0, 0.0), answer(-0.1, 0.0), answer(0.0, 0.2)],
            ["9 cores", "8 to 10 cores", "8 to 10 cores"]
        );
    }

    #[test]
    fn a_failed_check_or_a_noisy_machine_withholds_what_depends_on_it() {
        let designs = |it: Outcome| it.predictions.iter().take(2).map(|it| it.design).collect::<Vec<_>>();
        assert_eq!(designs(outcome([0.0, 1.4], 0.0)), [Design::Workers, Design::Locked]);
        for (outcome, reason) in
            [(outcome([1.4, 0.0], 0.0), "by 140%"), (outcome([0.0; 2], 0.4), "too noisy")]
        {
            let [.., answers] = outcome.tables();
            assert!(
                answers.rows[1..].iter().all(|row| row[2].starts_with("withheld") && row[2].contains(reason))
            );
            assert_eq!(designs(outcome), []);
        }
    }
}
