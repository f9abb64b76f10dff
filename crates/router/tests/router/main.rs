//! Drives the router from outside, on a simulated clock.

mod checksums;
mod damage;
mod evasion;
mod fast_path;
mod harness;
mod host_link;
mod link;
mod listeners;
mod mirror;
mod nat;
mod nat_model;
mod packets;
mod policy;
mod rate_limit;
mod routed_ips;
mod routing;
mod shards;
mod sizes;

use proptest::test_runner::{Config, RngSeed};

fn cases(cases: u32) -> Config {
    Config { cases, failure_persistence: None, rng_seed: RngSeed::Fixed(1), ..Config::default() }
}
