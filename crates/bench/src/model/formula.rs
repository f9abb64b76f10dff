//! The cost model: cost = driver + cipher + synchronisation, and rate = useful cores ÷ cost, up to the ceilings.

use serde::{Deserialize, Serialize};

use crate::forward::{Case, Protocol};
use crate::mix::Mix;

/// Ethernet's header, check sequence, preamble and gap; the underlay's IP and UDP headers; WireGuard's header and tag.
const WIRE_OVERHEAD: f64 = 38.0 + 28.0 + 32.0;
/// ESP has no UDP header, but a trailer of at least two bytes.
const ESP_WIRE_OVERHEAD: f64 = WIRE_OVERHEAD - 8.0 + 2.0;
/// As in the engine: from this many threads on, a pipeline's entrance and exit are separate threads.
const SPLIT_FROM: usize = 4;
/// From this many threads on, the entrance does no cipher work.
const DEDICATED_FROM: usize = 8;

/// A packet's cost in nanoseconds, as a linear function of its plaintext's length.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinearCost {
    pub fixed: f64,
    pub per_byte: f64,
}

impl LinearCost {
    /// Least squares of the relative errors, so that a small packet counts as much as a large one. Each point is a
    /// length, a cost, and the part of that cost which another term explains.
    pub fn fit(points: &[(f64, f64, f64)]) -> Self {
        let sum = |term: fn(f64, f64) -> f64| {
            points.iter().map(|&(x, y, explained)| term(x, y - explained) / (y * y)).sum::<f64>()
        };
        let (weight, x, y) = (sum(|_, _| 1.0), sum(|x, _| x), sum(|_, y| y));
        let per_byte = (weight * sum(|x, y| x * y) - x * y) / (weight * sum(|x, _| x * x) - x * x);
        Self { fixed: (y - per_byte * x) / weight, per_byte }
    }

    /// Splits this cost into `part` and the rest. Noise can make a part exceed the whole, so it is capped.
    pub fn split(self, part: Self) -> (Self, Self) {
        let part = Self { fixed: part.fixed.min(self.fixed), per_byte: part.per_byte.min(self.per_byte) };
        (part, Self { fixed: self.fixed - part.fixed, per_byte: self.per_byte - part.per_byte })
    }

    pub fn at(self, frames: &Mix) -> f64 {
        self.fixed + self.per_byte * frames.mean_padded_len()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Direction {
    /// All but the cipher: the port, and the engine's own stages.
    pub driver: LinearCost,
    pub cipher: LinearCost,
    /// The cipher's cost for each block of 64 bytes that a packet begins, which makes it rise in steps. This and the
    /// next are zero in stored results that lack them.
    #[serde(default)]
    pub per_block: f64,
    /// What each packet costs more if a batch has several lengths, which are sorted and do not fill all vector lanes.
    #[serde(default)]
    pub mixing: f64,
    /// The part of `driver` that the busier of a pipeline's two serial stages has.
    pub serial_share: f64,
}

impl Direction {
    pub fn cipher_nanos(&self, frames: &Mix) -> f64 {
        let mixing = if frames.is_mixed() { self.mixing } else { 0.0 };
        self.cipher.at(frames) + self.per_block * frames.mean_blocks() + mixing
    }
}

/// Part of the results' format. Times are in nanoseconds at `gigahertz`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Model {
    pub gigahertz: f64,
    pub encrypt: Direction,
    pub decrypt: Direction,
    /// The cost of handing a packet to another core.
    pub message: f64,
    /// Zero in stored results that lack it.
    #[serde(default)]
    pub message_per_byte: f64,
    /// The cost of the job ring, for each packet and each extra stage.
    pub ring: f64,
    /// The cost of taking and freeing an uncontended lock.
    pub lock: f64,
    /// The cost of moving a cache line to another core.
    pub transfer: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Design {
    /// Workers with enough peers to share the load evenly.
    Workers,
    Pipeline,
    /// Workers that share one peer, and take its lock for each packet.
    Locked,
}

impl Design {
    pub const ALL: [(Self, &str); 3] = [
        (Self::Workers, "workers, many peers"),
        (Self::Pipeline, "pipeline, one peer"),
        (Self::Locked, "a lock a packet, one peer"),
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Limit {
    Cores,
    SerialStage,
    Lock,
    Link,
}

/// The machine that a prediction is for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    #[serde(default)]
    pub protocol: Protocol,
    pub frames: Mix,
    pub gigahertz: f64,
    pub link_gigabits: Option<f64>,
}

impl Model {
    /// Million packets a second, and what keeps it from being more.
    pub fn predict(&self, target: &Target, case: Case, design: Design, cores: usize) -> (f64, Limit) {
        self.predict_scaled(target, case, design, cores, 1.0)
    }

    /// As [`Self::predict`], if the cores are `factor` times as fast as the model says.
    pub fn predict_scaled(
        &self,
        target: &Target,
        case: Case,
        design: Design,
        cores: usize,
        factor: f64,
    ) -> (f64, Limit) {
        let direction = if case == Case::Encrypt { &self.encrypt } else { &self.decrypt };
        let driver = direction.driver.at(&target.frames);
        let cipher = direction.cipher_nanos(&target.frames);
        let (count, others) = (cores as f64, cores as f64 - 1.0);
        let (rate, ceiling) = match design {
            _ if cores == 1 => (1.0 / (driver + cipher), None),
            Design::Workers => (count / (driver + cipher), None),
            // Each waiter pulls the lock's line away once for every turn of the holder.
            Design::Locked => (
                count / (driver + cipher + self.lock + self.transfer * others / count),
                Some((self.lock + self.transfer * others, Limit::Lock)),
            ),
            Design::Pipeline => {
                let (stages, share) =
                    if cores < SPLIT_FROM { (1.0, 1.0) } else { (2.0, direction.serial_share) };
                let message =
                    LinearCost { fixed: self.message, per_byte: self.message_per_byte }.at(&target.frames);
                let cost = driver + cipher + message + stages * self.ring;
                let serial = share * (driver + self.ring);
                let rate = match cores < DEDICATED_FROM {
                    true => count / cost,
                    false => (count / cost).min(others / (cost - (1.0 - share) * driver)),
                };
                (rate, Some((serial, Limit::SerialStage)))
            }
        };
        let speed = 1e3 * factor * if self.gigahertz > 0.0 { target.gigahertz / self.gigahertz } else { 1.0 };
        let overhead = if target.protocol == Protocol::Wireguard { WIRE_OVERHEAD } else { ESP_WIRE_OVERHEAD };
        let link =
            target.link_gigabits.map(|it| it * 1e3 / 8.0 / (target.frames.mean_padded_len() + overhead));
        let limits =
            [ceiling.map(|(nanos, limit)| (speed / nanos, limit)), link.map(|rate| (rate, Limit::Link))];
        let by_cores = (speed * rate, Limit::Cores);
        limits.into_iter().flatten().fold(by_cores, |low, it| if it.0 < low.0 { it } else { low })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Model {
        /// Every packet takes a microsecond.
        pub fn example() -> Self {
            let line = |fixed| LinearCost { fixed, per_byte: 0.0 };
            let encrypt = Direction {
                driver: line(100.0),
                cipher: line(900.0),
                per_block: 0.0,
                mixing: 0.0,
                serial_share: 0.5,
            };
            Self {
                gigahertz: 2.0,
                decrypt: encrypt.clone(),
                encrypt,
                message: 0.0,
                message_per_byte: 0.0,
                ring: 0.0,
                lock: 20.0,
                transfer: 40.0,
            }
        }
    }

    #[test]
    fn the_cipher_costs_more_with_each_begun_block_and_in_a_mix() {
        let direction = Direction { per_block: 10.0, mixing: 3.0, ..Model::example().encrypt };
        let costs =
            ["64", "82", "83", "82+83"].map(|frames| direction.cipher_nanos(&frames.parse().unwrap()));
        assert_eq!(costs, [910.0, 910.0, 920.0, 918.0]);
    }

    #[test]
    fn the_fit_recovers_a_linear_cost() {
        let LinearCost { fixed, per_byte } =
            LinearCost::fit(&[48.0, 500.0, 1424.0].map(|x| (x, 70.0 + 0.5 * x + x % 64.0, x % 64.0)));
        assert!((fixed - 70.0).abs() < 1e-6 && (per_byte - 0.5).abs() < 1e-9);
    }

    #[test]
    fn a_noisy_cipher_leaves_the_driver_no_negative_cost() {
        let (cipher, driver) =
            LinearCost { fixed: 200.0, per_byte: 0.4 }.split(LinearCost { fixed: 80.0, per_byte: 0.5 });
        assert_eq!([cipher.fixed, cipher.per_byte, driver.fixed, driver.per_byte], [80.0, 0.4, 120.0, 0.0]);
    }

    #[test]
    fn each_design_meets_its_own_ceiling() {
        let model = Model::example();
        let mut target = Target {
            protocol: Protocol::Wireguard,
            frames: "1438".parse().unwrap(),
            gigahertz: 4.0,
            link_gigabits: None,
        };
        let predict = |target: &Target, design, cores| model.predict(target, Case::Encrypt, design, cores);
        assert_eq!(predict(&target, Design::Workers, 32), (64.0, Limit::Cores));
        assert_eq!(predict(&target, Design::Pipeline, 2), (4.0, Limit::Cores));
        assert_eq!(predict(&target, Design::Pipeline, 32), (40.0, Limit::SerialStage));
        let [few, some, many] = [2, 5, 32].map(|cores| predict(&target, Design::Locked, cores));
        assert!(few.0 < some.0 && many.0 < few.0 && many.1 == Limit::Lock);
        target.link_gigabits = Some(100.0);
        assert_eq!(predict(&target, Design::Workers, 32), (12_500.0 / 1522.0, Limit::Link));
    }
}
