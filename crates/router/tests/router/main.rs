//! Drives the router from outside, on a pretend clock.

mod checksums;
mod damage;
mod express;
mod link;
mod nat;
mod nat_model;
mod packets;
mod policy;
mod rig;
mod routing;
mod sizes;
mod team;

use proptest::test_runner::{Config, RngSeed};

fn cases(cases: u32) -> Config {
    Config { cases, failure_persistence: None, rng_seed: RngSeed::Fixed(1), ..Config::default() }
}
