//! What a peer loses on the kernel path while the server floods another peer.

use std::io::IoSlice;
use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;
use lanegate_sys::mmsg::{self, Metadata};
use serde::{Deserialize, Serialize};

use super::network::Network;
use crate::forward::network::LISTEN_PORT;
use crate::measure;
use crate::table::Table;

/// The other peer gets a packet this often.
const GAP: Duration = Duration::from_micros(500);
/// Its packets start this long after the flood, which has filled the queues by then.
const HEAD_START: Duration = Duration::from_millis(500);
/// When all are sent and none has come for this long, the rest are lost.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Case {
    /// Datagrams of 64 bytes
    Small,
    /// Datagrams of 1,300 bytes
    Large,
    /// Datagrams of 1,300 bytes, 48 at a time with segmentation offload
    Offloaded,
    /// Datagrams of 1,300 bytes, and the flooded peer's link carries 10 Mbit/s with a queue of 32 MB
    SlowLink,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The floods
    #[arg(long, value_delimiter = ',', default_value = "small,large,offloaded,slow-link")]
    cases: Vec<Case>,
    /// How long each flood lasts
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..=600))]
    seconds: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Row {
    case: Case,
    /// The flood's packets a second: those that the server has sent, and those that the gateway has encrypted.
    offered_rate: f64,
    forwarded_rate: f64,
    /// How many packets were sent to the peer that is not flooded.
    sent: usize,
    lost: usize,
}

/// Sends as fast as one thread can, and returns how many datagrams that was.
fn flood(socket: &UdpSocket, case: Case, time: Duration) -> Result<usize> {
    let (len, segments) = match case {
        Case::Small => (64, 1),
        Case::Large | Case::SlowLink => (1300, 1),
        Case::Offloaded => (1300, 48),
    };
    let (payload, segment_len) = (vec![0; len * segments], if segments > 1 { len as u16 } else { 0 });
    let metadata = Metadata { remote: socket.peer_addr()?, local: None, link: 0, class: 0, segment_len };
    let (parts, start, mut sent) = ([IoSlice::new(&payload)], Instant::now(), 0);
    while start.elapsed() < time {
        sent += segments * mmsg::send(socket.as_fd(), std::iter::repeat((metadata, &parts[..]))).unwrap_or(0);
    }
    Ok(sent)
}

fn measure_case(case: Case, time: Duration) -> Result<Row> {
    let mut network = Network::new()?;
    let link = network.start_gateway("", LISTEN_PORT)?;
    network.reach(0).and(network.reach(1))?;
    if case == Case::SlowLink {
        network.gateway.sh("tc qdisc add dev wan0 root tbf rate 10mbit burst 128kb limit 32mb")?;
    }
    let ([flooder, _sink], [sender, receiver]) = (network.udp_to(0)?, network.udp_to(1)?);
    lanegate_sys::socket::set_receive_buffer(&receiver, 16 << 20)?;
    receiver.set_read_timeout(Some(TIMEOUT))?;
    let sent = time.div_duration_f64(GAP) as usize;
    let is_sending = AtomicBool::new(true);
    let (offered, received) = std::thread::scope(|scope| {
        let flooding = scope.spawn(|| flood(&flooder, case, time + HEAD_START));
        scope.spawn(|| {
            let start = Instant::now() + HEAD_START;
            for number in 0..sent as u32 {
                std::thread::sleep((start + number * GAP).saturating_duration_since(Instant::now()));
                let _ = sender.send(b"?");
            }
            is_sending.store(false, Relaxed);
        });
        let mut received = 0;
        while received < sent {
            let was_sending = is_sending.load(Relaxed);
            match receiver.recv(&mut [0]) {
                Ok(_) => received += 1,
                Err(_) if was_sending => {}
                Err(_) => break,
            }
        }
        (flooding.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), received)
    });
    let status: serde_json::Value =
        serde_json::from_str(&network.gateway.sh(&format!("lanegate status --json {link}"))?)?;
    let udp = status["ports"].as_array().into_iter().flatten().find(|port| port["name"] == "udp");
    let forwarded = udp.and_then(|port| port["tx_packets"].as_f64()).unwrap_or(0.0) - received as f64;
    let seconds = (time + HEAD_START).as_secs_f64();
    let (offered_rate, forwarded_rate) = (offered? as f64 / seconds, forwarded / seconds);
    Ok(Row { case, offered_rate, forwarded_rate, sent, lost: sent - received })
}

pub fn run(arguments: &Arguments) -> Result<Vec<Row>> {
    let bar = measure::progress_bar("fairness", arguments.cases.len());
    let time = Duration::from_secs(arguments.seconds.into());
    bar.wrap_iter(arguments.cases.iter()).map(|case| measure_case(*case, time)).collect()
}

pub fn table(rows: &[Row]) -> Table {
    let cells = |row: &Row| {
        vec![
            measure::name(row.case),
            format!("{:.3}", row.offered_rate / 1e6),
            format!("{:.3}", row.forwarded_rate / 1e6),
            format!("{:.2}% of {}", 100.0 * row.lost as f64 / row.sent as f64, row.sent),
        ]
    };
    let headings = ["flood", "offered Mpps", "forwarded Mpps", "the other peer loses"];
    Table::new("A UDP flood towards one peer, on the kernel path", &headings, rows.iter().map(cells))
}
