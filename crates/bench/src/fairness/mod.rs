//! The command `fairness`: what dead peers and a flooded or slow peer cost another, and what TCP gets of a `RateLimit`.

mod busy_peer;
mod dead_peers;
mod delay;
mod network;
mod rate_limit;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::table::Table;

#[derive(clap::Subcommand)]
pub enum Command {
    /// How long a packet takes to a peer without a session, while many dead peers have keepalives
    DeadPeers(dead_peers::Arguments),
    /// What one TCP flow gets of a peer's RateLimit
    RateLimit(rate_limit::Arguments),
    /// What a peer loses on the kernel path while another is flooded, or is behind a slow link
    BusyPeer(busy_peer::Arguments),
}

/// Part of the results' format.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Figures {
    DeadPeers(Vec<dead_peers::Row>),
    RateLimit(Vec<rate_limit::Row>),
    BusyPeer(Vec<busy_peer::Row>),
}

impl Figures {
    pub fn table(&self) -> Table {
        match self {
            Self::DeadPeers(rows) => dead_peers::table(rows),
            Self::RateLimit(rows) => rate_limit::table(rows),
            Self::BusyPeer(rows) => busy_peer::table(rows),
        }
    }
}

pub fn run(command: &Command) -> Result<Figures> {
    match command {
        Command::DeadPeers(arguments) => dead_peers::run(arguments).map(Figures::DeadPeers),
        Command::RateLimit(arguments) => rate_limit::run(arguments).map(Figures::RateLimit),
        Command::BusyPeer(arguments) => busy_peer::run(arguments).map(Figures::BusyPeer),
    }
}
