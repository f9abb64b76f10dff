//! What one TCP flow gets of a peer's `RateLimit`.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lanegate_ports::udp::Sockets;
use rustix::net::sockopt::{set_socket_linger, set_tcp_congestion};
use serde::{Deserialize, Serialize};

use super::delay;
use super::network::{Network, SERVER, endpoints};
use crate::forward::network::LISTEN_PORT;
use crate::measure;
use crate::table::Table;

const RELAY_PORT: u16 = 7000;
const TIMEOUT: Duration = Duration::from_secs(30);
/// The timing starts when the limit's burst allowance is used up: after this long and this many bytes, by when
/// the losses at its end have been repaired too.
const WARM_UP: Duration = Duration::from_secs(1);
const WARM_UP_BYTES: usize = 512 << 10;
/// At least this much is timed, so that at a low rate the data that waits for one retransmission matters little.
const MIN_TIMED_BYTES: usize = 512 << 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// The limits, in Mbit/s
    #[arg(long, value_delimiter = ',', default_value = "1,10,50,1000")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    rates: Vec<u32>,
    /// The round-trip times to add, in milliseconds
    #[arg(long, value_delimiter = ',', default_value = "0,20")]
    round_trips: Vec<u16>,
    /// The sender's TCP congestion controls
    #[arg(long, value_delimiter = ',', default_value = "cubic,bbr")]
    congestion_controls: Vec<String>,
    /// How long each flow is timed for, at least
    #[arg(long, default_value_t = 2)]
    seconds: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Row {
    limit_megabits: u32,
    round_trip_millis: u16,
    congestion_control: String,
    /// TCP's payload, in Mbit/s.
    to_peer_megabits: f64,
    from_peer_megabits: f64,
}

/// Reads until both `time` has passed and `bytes` have come. Returns the rate in Mbit/s.
fn receive(mut stream: &TcpStream, time: Duration, bytes: usize) -> Result<f64> {
    let (start, mut buffer, mut received) = (Instant::now(), vec![0; 1 << 18], 0);
    while start.elapsed() < time || received < bytes {
        let len = stream.read(&mut buffer).context("the TCP flow has stalled")?;
        ensure!(len > 0, "the TCP flow has ended early");
        received += len;
    }
    Ok(received as f64 * 8e-6 / start.elapsed().as_secs_f64())
}

fn flow(network: &Network, is_to_peer: bool, congestion_control: &str, time: Duration) -> Result<f64> {
    let listener = network.server.enter(|| Ok(TcpListener::bind((SERVER, 0))?))?;
    let address = listener.local_addr()?;
    let client = network.clients[0].enter(|| Ok(TcpStream::connect_timeout(&address, TIMEOUT)?))?;
    let (server, _) = listener.accept()?;
    let (mut sender, receiver) = if is_to_peer { (&server, &client) } else { (&client, &server) };
    set_tcp_congestion(sender, congestion_control)
        .with_context(|| format!("this kernel has no congestion control `{congestion_control}`"))?;
    // What is still unsent at the end must not take the next flow's rate.
    set_socket_linger(sender, Some(Duration::ZERO))?;
    receiver.set_read_timeout(Some(TIMEOUT))?;
    std::thread::scope(|scope| {
        scope.spawn(move || while sender.write_all(&[0; 1 << 16]).is_ok() {});
        let rate =
            receive(receiver, WARM_UP, WARM_UP_BYTES).and_then(|_| receive(receiver, time, MIN_TIMED_BYTES));
        sender.shutdown(Shutdown::Both)?;
        rate
    })
}

fn measure_limit(arguments: &Arguments, limit_megabits: u32, round_trip_millis: u16) -> Result<Vec<Row>> {
    let mut network = Network::new()?;
    let port = if round_trip_millis > 0 { RELAY_PORT } else { LISTEN_PORT };
    network.start_gateway(&format!("RateLimit = {limit_megabits}mbit\n"), port)?;
    let sockets = network.clients[0].enter(|| Ok(Sockets::bind(RELAY_PORT, 0, 1)?.remove(0)))?;
    let (one_way, must_stop) = (Duration::from_millis(round_trip_millis.into()) / 2, AtomicBool::new(false));
    let row = |name: &String| {
        let rate =
            |is_to_peer| flow(&network, is_to_peer, name, Duration::from_secs(arguments.seconds.into()));
        Ok(Row {
            limit_megabits,
            round_trip_millis,
            congestion_control: name.clone(),
            to_peer_megabits: rate(true)?,
            from_peer_megabits: rate(false)?,
        })
    };
    std::thread::scope(|scope| {
        scope.spawn(|| delay::relay(sockets, endpoints(0), one_way, &must_stop));
        let rows = network.reach(0).and_then(|_| arguments.congestion_controls.iter().map(row).collect());
        must_stop.store(true, Ordering::Relaxed);
        rows
    })
}

pub fn run(arguments: &Arguments) -> Result<Vec<Row>> {
    let bar = measure::progress_bar("fairness", arguments.rates.len() * arguments.round_trips.len());
    let mut rows = Vec::new();
    for &rate in &arguments.rates {
        for &round_trip in &arguments.round_trips {
            rows.extend(measure_limit(arguments, rate, round_trip)?);
            bar.inc(1);
        }
    }
    Ok(rows)
}

pub fn table(rows: &[Row]) -> Table {
    let cells = |row: &Row| {
        let share = |megabits: f64| format!("{:.1}%", 100.0 * megabits / f64::from(row.limit_megabits));
        vec![
            format!("{}mbit", row.limit_megabits),
            format!("{} ms", row.round_trip_millis),
            row.congestion_control.clone(),
            share(row.to_peer_megabits),
            share(row.from_peer_megabits),
        ]
    };
    let headings = ["RateLimit", "round trip", "congestion control", "to the peer", "from the peer"];
    Table::new("One TCP flow's payload. Its headers take another 3.7%", &headings, rows.iter().map(cells))
}
