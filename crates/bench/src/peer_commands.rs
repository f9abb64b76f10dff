//! The command `peer-commands`: how the time of `lanegate peer list` and `set` grows with a running gateway's peers.

use std::time::Instant;

use anyhow::Result;
use clap::value_parser;
use serde::{Deserialize, Serialize};

use crate::keys;
use crate::measure::median;
use crate::table::Table;
use crate::upgrade::{Driver, network};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, value_delimiter = ',', default_value = "10000,100000")]
    #[arg(value_parser = value_parser!(u32).range(1..=200_000))]
    peers: Vec<u32>,
    #[arg(long, default_value_t = 7, value_parser = value_parser!(u32).range(1..=100))]
    rounds: u32,
}

/// Part of the results' format.
#[derive(Debug, Serialize, Deserialize)]
pub struct Figures {
    peers: u32,
    list_seconds: Vec<f64>,
    set_seconds: Vec<f64>,
}

pub fn run(arguments: &Arguments) -> Result<Vec<Figures>> {
    let start = |&peers: &u32| {
        let figures = Figures { peers, list_seconds: Vec::new(), set_seconds: Vec::new() };
        network(Driver::Kernel, peers, "").map(|network| (network, figures))
    };
    let mut sizes = arguments.peers.iter().map(start).collect::<Result<Vec<_>>>()?;
    // The sizes take turns, so that the machine's drift affects them all alike.
    for round in 1..=arguments.rounds {
        for (([_, gateway, _], link), figures) in &mut sizes {
            let time = |command: String| {
                let started = Instant::now();
                gateway
                    .sh(&format!("lanegate peer {command} > /dev/null"))
                    .map(|_| started.elapsed().as_secs_f64())
            };
            let key = keys::public("peer", figures.peers / 2);
            figures.list_seconds.push(time(format!("list {link}.conf --json"))?);
            figures.set_seconds.push(time(format!("set {link}.conf {key} --rate-limit {round}mbit"))?);
        }
    }
    Ok(sizes.into_iter().map(|(_, figures)| figures).collect())
}

pub fn table(rows: &[Figures]) -> Table {
    let row = |it: &Figures| {
        let seconds = [&it.list_seconds, &it.set_seconds].map(|times| median(times.iter().copied()));
        let cells =
            seconds.map(|time| [format!("{time:.2}"), format!("{:.1}", time * 1e6 / f64::from(it.peers))]);
        [it.peers.to_string()].into_iter().chain(cells.into_iter().flatten()).collect()
    };
    Table::new(
        "The whole command, on a running gateway",
        &["peers", "list, s", "µs a peer", "set, s", "µs a peer"],
        rows.iter().map(row),
    )
}
