//! The command `announce`: how soon a peer's coming or going shows in the `AnnounceTable`, beside many others.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::value_parser;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketType};
use serde::{Deserialize, Serialize};

use crate::keys;
use crate::measure::median;
use crate::table::Table;
use crate::upgrade::{Driver, Ends, network};

/// The netlink group of IPv4 routes.
const ROUTE_GROUP: u32 = 0x40;
/// The gateway looks for moves at a fixed interval, so the rounds are spread over this time at random.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Arguments {
    /// The numbers of peers that are announced already
    #[arg(long, value_delimiter = ',', default_value = "1000,100000", value_parser = value_parser!(u32).range(1..=200_000))]
    peers: Vec<u32>,
    /// How many further peers come and go, one at a time
    #[arg(long, default_value_t = 101, value_parser = value_parser!(u32).range(1..=1000))]
    rounds: u32,
}

/// Part of the results' format.
#[derive(Debug, Serialize, Deserialize)]
pub struct Figures {
    peers: u32,
    coming_millis: Vec<f64>,
    going_millis: Vec<f64>,
}

/// The milliseconds from the start of `work` until a route changes.
fn time_to_route(notifications: &OwnedFd, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    std::thread::sleep(LONGEST_PAUSE.mul_f64(fastrand::f64()));
    let started = Instant::now();
    work()?;
    rustix::io::read(notifications, &mut [0; 1024]).context("the table does not change")?;
    Ok(started.elapsed().as_secs_f64() * 1e3)
}

fn measure_size(peers: u32, rounds: u32) -> Result<Figures> {
    let ([clients, mut gateway, server], link) =
        network(Driver::Xdp, peers + rounds, "AnnounceTable = 100\n")?;
    let mut ends = Ends::new(&clients, &server)?;
    ends.connect(peers, 1)?;
    let count = "ip route show table 100 | wc -l";
    gateway.wait_until("every peer is announced", |host| {
        host.sh(count).is_ok_and(|it| it.trim().parse() == Ok(peers))
    })?;
    let notifications =
        gateway.enter(|| Ok(rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?))?;
    rustix::net::bind(&notifications, &SocketAddrNetlink::new(0, ROUTE_GROUP))?;
    set_socket_timeout(&notifications, Timeout::Recv, Some(Duration::from_secs(10)))?;
    let mut figures = Figures { peers, coming_millis: Vec::new(), going_millis: Vec::new() };
    for peer in peers..peers + rounds {
        figures
            .coming_millis
            .push(time_to_route(&notifications, || ends.connect_some(&[peer], 1).map(drop))?);
        let remove = format!("wg set {link} peer {} remove", keys::public("peer", peer));
        figures.going_millis.push(time_to_route(&notifications, || gateway.sh(&remove).map(drop))?);
    }
    Ok(figures)
}

pub fn run(arguments: &Arguments) -> Result<Vec<Figures>> {
    arguments.peers.iter().map(|peers| measure_size(*peers, arguments.rounds)).collect()
}

pub fn table(rows: &[Figures]) -> Table {
    let row = |it: &Figures| {
        let times = [&it.coming_millis, &it.going_millis].map(|times| times.iter().copied());
        let figures = times.into_iter().flat_map(|times| [median(times.clone()), times.fold(0.0, f64::max)]);
        [it.peers.to_string()].into_iter().chain(figures.map(|millis| format!("{millis:.1}"))).collect()
    };
    Table::new(
        "From a peer's handshake until its route is there, and from `wg set ... remove` until that is gone",
        &["peers", "coming, ms", "longest, ms", "going, ms", "longest, ms"],
        rows.iter().map(row),
    )
}
