//! The command `routes`: what a large routing table costs a gateway with XDP ports, at its start and while a route
//! flaps.
//!
//! ```text
//! client ─────────── wan  gateway  lan ──────────── server
//! 198.51.100.2   198.51.100.1   192.168.0.1    192.168.0.2 and .3, and 172.16.0.1 behind them
//! ```

use std::fmt::Write as _;
use std::fs::File;
use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::value_parser;
use serde::{Deserialize, Serialize};

use crate::forward::network::{LISTEN_PORT, interface_lines};
use crate::host::{Host, require};
use crate::measure::{self, median};
use crate::table::Table;
use crate::{keys, peers, wireguard};

/// The prefixes are this many apart, so that the table is about as sparse as the Internet's.
const STRIDE: u32 = 5;
/// With more, the IPv4 prefixes would reach 127.0.0.0/8.
const MAX_ROUTES: i64 = 1_800_000;
const FLAPS_PER_SECOND: u32 = 10;
const SERVER: &str = "172.16.0.1";
/// The pings take this route while it is there, and otherwise a wider one by the server's other address.
const FLAPPING_ROUTE: &str = "172.16.0.0/24 via 192.168.0.3";

#[derive(clap::Args)]
pub struct Arguments {
    /// The sizes of the table. A gateway without further routes is measured first, as the baseline
    #[arg(long, value_delimiter = ',', default_value = "120000,1200000", value_parser = value_parser!(u32).range(1..=MAX_ROUTES))]
    routes: Vec<u32>,
    /// How many quiet rounds, and how many with a flapping route
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// The length of a round
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u32).range(1..=60))]
    seconds: u32,
    /// Allow the peer every address, so that each route is also an entry in the XDP program's table
    #[arg(long)]
    full_tunnel: bool,
    /// The gateway's workers
    #[arg(long, default_value = "1", value_parser = crate::forward::count(lanegate_engine::MAX_THREADS))]
    threads: usize,
}

/// Part of the results' format.
#[derive(Debug, Serialize, Deserialize)]
pub struct Figures {
    routes: u32,
    start_seconds: f64,
    /// The anonymous memory of both processes, after the rounds.
    memory_bytes: usize,
    /// The longest round trip of each round.
    quiet_worst_millis: Vec<f64>,
    flapping_worst_millis: Vec<f64>,
    lost_pings: u32,
}

/// A script for `ip -batch`. As on the Internet, a sixth of the routes are IPv6 ones.
fn table_script(routes: u32) -> Result<String> {
    let mut script = String::new();
    for number in 0..routes - routes / 6 {
        let network = Ipv4Addr::from_bits((11 << 24) + ((number * STRIDE) << 8));
        writeln!(script, "route add {network}/24 via 198.51.100.2")?;
    }
    for number in 0..routes / 6 {
        let network = Ipv6Addr::from_bits(0x2400 << 112 | u128::from(number * STRIDE) << 80);
        writeln!(script, "route add {network}/48 via 2001:db8::2")?;
    }
    Ok(script)
}

/// The client, the gateway and the server.
fn network(routes: u32) -> Result<[Host; 3]> {
    let [client, gateway, server] = [Host::new()?, Host::new()?, Host::new()?];
    gateway.connect("wan", &client, "eth0", 1500)?;
    gateway.connect("lan", &server, "eth0", 1500)?;
    client.sh("ip address add 198.51.100.2/24 dev eth0")?;
    server.sh(&format!(
        "ip address add 192.168.0.2/24 dev eth0; ip address add 192.168.0.3/24 dev eth0
         ip address add {SERVER} dev lo; ip route add default via 192.168.0.1"
    ))?;
    gateway.write("table", &table_script(routes)?)?;
    gateway.sh("ip address add 198.51.100.1/24 dev wan; ip address add 2001:db8::1/64 dev wan nodad
         ip address add 192.168.0.1/24 dev lan; ip route add 172.16.0.0/16 via 192.168.0.2
         ip -batch table; rm table; mkfifo flaps")?;
    Ok([client, gateway, server])
}

/// The longest round trip in milliseconds, and how many pings were lost.
fn ping(client: &Host, seconds: u32) -> Result<(f64, u32)> {
    let count = 500 * seconds;
    let said = client.sh(&format!("LC_ALL=C ping -n -q -i 0.002 -c {count} {SERVER}"))?;
    let received = said.split(", ").find_map(|part| part.strip_suffix(" received")?.parse::<u32>().ok());
    let worst = said.rsplit_once(" = ").and_then(|(_, times)| times.split('/').nth(2)?.parse().ok());
    worst.zip(received.map(|it| count - it)).with_context(|| format!("cannot read what ping says: {said}"))
}

/// Runs `work` while the route is added and removed through `ip`, which reads its commands from `commands`.
fn while_flapping<T: Send>(mut commands: &File, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let working = scope.spawn(work);
        while !working.is_finished() {
            for verb in ["add", "del"] {
                commands.write_all(format!("route {verb} {FLAPPING_ROUTE}\n").as_bytes())?;
                std::thread::sleep(Duration::from_secs(1) / (2 * FLAPS_PER_SECOND));
            }
        }
        working.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn measure_table(routes: u32, arguments: &Arguments) -> Result<Figures> {
    let [mut client, mut gateway, _server] = network(routes)?;
    let everything = if arguments.full_tunnel { "AllowedIPs = 0.0.0.0/0, ::/0\n" } else { "" };
    let config = format!(
        "{}Architecture = workers\nThreads = {}\n[Port]\nDriver = xdp\nDevice = lan\n\
         [Port]\nDriver = xdp\nDevice = wan\nRole = outside\n{}{everything}",
        peers::interface_section(),
        arguments.threads,
        peers::peer_section(0)
    );
    let started = Instant::now();
    wireguard::start_lanegate(&mut gateway, &config)?;
    let start_seconds = started.elapsed().as_secs_f64();
    let processes = gateway.processes();

    let config = format!(
        "{}Address = {}\n[Peer]\nPublicKey = {}\nEndpoint = 198.51.100.1:{LISTEN_PORT}\nAllowedIPs = {SERVER}\n",
        interface_lines(&keys::secret("peer", 0)),
        peers::address(0),
        *keys::GATEWAY
    );
    wireguard::start_lanegate(&mut client, &config)?;
    gateway.spawn("ip -batch flaps")?;
    let commands = File::options().write(true).open(gateway.folder().join("flaps"))?;
    // The first pings wait for the handshake and for the neighbours.
    while_flapping(&commands, || ping(&client, 1))?;

    let (mut quiet_worst_millis, mut flapping_worst_millis, mut lost_pings) = (Vec::new(), Vec::new(), 0);
    for _ in 0..arguments.rounds {
        let quiet = ping(&client, arguments.seconds)?;
        let flapping = while_flapping(&commands, || ping(&client, arguments.seconds))?;
        quiet_worst_millis.push(quiet.0);
        flapping_worst_millis.push(flapping.0);
        lost_pings += quiet.1 + flapping.1;
    }
    let memory = processes.iter().map(|process| measure::memory_bytes(process.as_raw_pid(), "RssAnon:"));
    let memory_bytes = memory.sum::<Result<_>>()?;
    Ok(Figures { routes, start_seconds, memory_bytes, quiet_worst_millis, flapping_worst_millis, lost_pings })
}

pub fn run(arguments: &Arguments) -> Result<Vec<Figures>> {
    require("ping")?;
    let progress = measure::progress_bar("routes", 1 + arguments.routes.len());
    let sizes = [0].iter().chain(&arguments.routes);
    progress.wrap_iter(sizes).map(|routes| measure_table(*routes, arguments)).collect()
}

/// The first of `rows` is the baseline.
pub fn table(rows: &[Figures]) -> Table {
    let worst = |millis: &[f64]| {
        let longest = millis.iter().copied().fold(0.0, f64::max);
        format!("{:.2} ({longest:.2})", median(millis.iter().copied()))
    };
    let row = |it: &Figures| {
        let per_route = |figure: fn(&Figures) -> f64| match it.routes {
            0 => "-".into(),
            routes => format!("{:.1}", (figure(it) - figure(&rows[0])) / f64::from(routes)),
        };
        vec![
            it.routes.to_string(),
            format!("{:.2}", it.start_seconds),
            per_route(|it| it.start_seconds * 1e6),
            format!("{:.1}", it.memory_bytes as f64 / f64::from(1 << 20)),
            per_route(|it| it.memory_bytes as f64),
            worst(&it.quiet_worst_millis),
            worst(&it.flapping_worst_millis),
            it.lost_pings.to_string(),
        ]
    };
    let headings =
        ["routes", "start s", "µs a route", "MiB", "bytes a route", "quiet ms", "flapping ms", "lost pings"];
    Table::new(
        "A round's worst ping is given as the median of the rounds, and the worst of all",
        &headings,
        rows.iter().map(row),
    )
}
