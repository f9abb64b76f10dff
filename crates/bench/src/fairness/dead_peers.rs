//! How long a packet waits for its peer's handshake, while the gateway sends handshakes to many dead peers for their
//! keepalives.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::network::{NOWHERE, Network};
use crate::forward::network::LISTEN_PORT;
use crate::table::Table;
use crate::{keys, measure};

#[derive(clap::Args)]
pub struct Arguments {
    /// How many dead peers the gateway has
    #[arg(long, value_delimiter = ',', default_value = "0,100000")]
    #[arg(value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    peers: Vec<u32>,
    /// When the second live peer is sent a packet, in seconds after the gateway's start. The first is sent one at once
    #[arg(long, default_value_t = 12)]
    later: u16,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Row {
    dead_peers: u32,
    seconds_after_start: u16,
    /// How long the packet took to reach the live peer, in each round.
    seconds_to_reach: Vec<f64>,
}

fn dead_peer(number: u32) -> String {
    let address = Ipv4Addr::from_bits(Ipv4Addr::new(10, 16, 0, 0).to_bits() + number);
    let endpoint = Ipv4Addr::from_bits(NOWHERE.to_bits() + number % (1 << 17));
    let key = keys::public("dead", number);
    format!(
        "[Peer]\nPublicKey = {key}\nAllowedIPs = {address}/32\nEndpoint = {endpoint}:1\nPersistentKeepalive = 25\n"
    )
}

pub fn run(arguments: &Arguments) -> Result<Vec<Row>> {
    let bar = measure::progress_bar("fairness", arguments.peers.len() * usize::from(arguments.rounds));
    let mut rows = Vec::new();
    for &dead_peers in &arguments.peers {
        let sections: String = (0..dead_peers).map(dead_peer).collect();
        let row = |seconds_after_start| Row { dead_peers, seconds_after_start, seconds_to_reach: Vec::new() };
        let mut pair = [row(0), row(arguments.later)];
        for _ in 0..arguments.rounds {
            let mut network = Network::new()?;
            network.start_gateway(&sections, LISTEN_PORT)?;
            for (client, row) in pair.iter_mut().enumerate() {
                std::thread::sleep(Duration::from_secs(row.seconds_after_start.into()));
                row.seconds_to_reach.push(network.reach(client)?.as_secs_f64());
            }
            bar.inc(1);
        }
        rows.extend(pair);
    }
    Ok(rows)
}

pub fn table(rows: &[Row]) -> Table {
    let cells = |row: &Row| {
        let mut millis: Vec<_> = row.seconds_to_reach.iter().map(|seconds| seconds * 1e3).collect();
        millis.sort_by(f64::total_cmp);
        let show = |at: usize| millis.get(at).map_or("-".into(), |it| format!("{it:.1}"));
        let (median, longest) = (show(millis.len() / 2), show(millis.len().wrapping_sub(1)));
        vec![row.dead_peers.to_string(), format!("{} s", row.seconds_after_start), median, longest]
    };
    let headings = ["dead peers", "after the start", "median ms", "longest ms"];
    Table::new("A packet for a live peer that has no session", &headings, rows.iter().map(cells))
}
