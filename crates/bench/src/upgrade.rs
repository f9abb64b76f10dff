//! The command `upgrade`: for how long `lanegate upgrade` holds packets up, with many sessions and NAT flows.
//!
//! ```text
//! peers ──────────── wan  gateway  lan ──────────── server
//! 198.51.100.2   198.51.100.1   192.168.0.1    192.168.0.2
//! ```

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use etherparse::PacketBuilder;
use serde::{Deserialize, Serialize};

use crate::forward::network::LISTEN_PORT;
use crate::host::Host;
use crate::initiator::{Initiator, Session, receiver_index};
use crate::measure::{self, median};
use crate::peers::{MTU, WINDOW, address, interface_section, peer_section};
use crate::table::Table;
use crate::wireguard;

const SERVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 168, 0, 2), 7000);
/// Two million outside ports, below the host's ephemeral ones.
const NAT_LINES: &str = "NAT = lan\nNATAddress = 192.168.0.128/26\nNATPorts = 1024-32767\n";
const FIRST_SOURCE_PORT: u16 = 2000;
const PROBE_INTERVAL: Duration = Duration::from_millis(1);
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Driver {
    Kernel,
    Xdp,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The numbers of peers, each with a session. All must connect within a session's three minutes
    #[arg(long, value_delimiter = ',', default_value = "1000,10000,100000", value_parser = value_parser!(u32).range(1..=200_000))]
    peers: Vec<u32>,
    /// Each peer's NAT flows. On the kernel path they are the kernel's, and no part of the state
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u16).range(1..=10))]
    flows: u16,
    /// How many upgrades
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..=100))]
    rounds: u32,
    #[arg(long, default_value = "xdp")]
    driver: Driver,
}

/// Part of the results' format.
#[derive(Debug, Serialize, Deserialize)]
pub struct Figures {
    driver: String,
    peers: u32,
    flows: u32,
    /// For each upgrade, the longest time between two probes' arrivals, and how long the command took.
    gap_millis: Vec<f64>,
    command_seconds: Vec<f64>,
    lost_probes: u32,
}

/// The peers, which share a socket, and the server.
pub struct Ends {
    outside: UdpSocket,
    server: UdpSocket,
    /// By peer, whose number is also its index.
    sessions: Vec<Session>,
}

/// Returns the peers' host, the gateway and the server, and the gateway's link. `lines` go into `[Interface]`.
pub fn network(driver: Driver, peers: u32, lines: &str) -> Result<([Host; 3], String)> {
    let [clients, mut gateway, server] = [Host::new()?, Host::new()?, Host::new()?];
    gateway.connect("wan", &clients, "eth0", 1500)?;
    gateway.connect("lan", &server, "eth0", 1500)?;
    clients.sh("ip address add 198.51.100.2/24 dev eth0")?;
    server.sh("ip address add 192.168.0.2/24 dev eth0")?;
    gateway.sh("ip address add 198.51.100.1/24 dev wan; ip address add 192.168.0.1/24 dev lan")?;
    let mut config = format!("{}Threads = 1\n{NAT_LINES}{lines}", interface_section());
    if driver == Driver::Xdp {
        config += "[Port]\nDriver = xdp\nDevice = lan\n[Port]\nDriver = xdp\nDevice = wan\nRole = outside\n";
    }
    config.extend((0..peers).map(peer_section));
    let link = wireguard::start_lanegate(&mut gateway, &config)?;
    Ok(([clients, gateway, server], link))
}

impl Ends {
    pub fn new(clients: &Host, server: &Host) -> Result<Self> {
        let outside = clients.enter(|| Ok(UdpSocket::bind("0.0.0.0:0")?))?;
        outside.connect(("198.51.100.1", LISTEN_PORT))?;
        let server = server.enter(|| Ok(UdpSocket::bind(SERVER)?))?;
        for socket in [&outside, &server] {
            socket.set_read_timeout(Some(TIMEOUT))?;
            lanegate_sys::socket::set_buffers(socket, 64 << 20)?;
        }
        Ok(Self { outside, server, sessions: Vec::new() })
    }

    fn send(&mut self, peer: u32, flow: u16, payload: &[u8]) -> Result<()> {
        let mut packet = Vec::new();
        PacketBuilder::ipv4(address(peer).octets(), SERVER.ip().octets(), 64)
            .udp(FIRST_SOURCE_PORT + flow, SERVER.port())
            .write(&mut packet, payload)?;
        Ok(self.outside.send(&self.sessions[peer as usize].seal(&packet, MTU)).map(drop)?)
    }

    /// The next message for `peer` that `read` accepts. Keepalives come in between.
    fn receive<T>(&self, peer: u32, mut read: impl FnMut(&[u8]) -> Option<T>) -> Result<T> {
        let mut buffer = [0; 256];
        loop {
            let len =
                self.outside.recv(&mut buffer).with_context(|| format!("peer {peer} gets no answer"))?;
            if let Some(value) =
                (receiver_index(&buffer[..len]) == Some(peer)).then(|| read(&buffer[..len])).flatten()
            {
                return Ok(value);
            }
        }
    }

    /// Gives each peer a session and its flows. Returns the outside address of each peer's last flow.
    pub fn connect(&mut self, peers: u32, flows: u16) -> Result<Vec<SocketAddr>> {
        let (progress, mut translated) = (measure::progress_bar("connecting", peers as usize), Vec::new());
        for some in (0..peers).collect::<Vec<_>>().chunks(WINDOW) {
            translated.extend(self.connect_some(some, flows)?);
            progress.inc(some.len() as u64);
        }
        Ok(translated)
    }

    /// As [`Self::connect`], for the peers with the next numbers.
    pub fn connect_some(&mut self, peers: &[u32], flows: u16) -> Result<Vec<SocketAddr>> {
        let initiate = |peer: &u32| {
            let (initiator, message) = Initiator::new(*peer, *peer)?;
            anyhow::Ok(self.outside.send(&message).map(|_| (*peer, initiator))?)
        };
        for (peer, initiator) in peers.iter().map(initiate).collect::<Result<Vec<_>>>()? {
            let response = self.receive(peer, |message| message.try_into().ok())?;
            self.sessions.push(initiator.finish(&response)?);
        }
        let open_flows = |peer: &u32| {
            (0..flows).try_for_each(|flow| self.send(*peer, flow, b"open"))?;
            (0..flows).try_fold(SERVER.into(), |_, _| {
                Ok(self.server.recv_from(&mut [0; 4]).context("a flow does not open")?.1)
            })
        };
        peers.iter().map(open_flows).collect()
    }

    /// Sends a probe each millisecond while `work` runs. Returns the longest gap, and how many were lost.
    fn probe_during(&mut self, work: impl FnOnce() -> Result<()> + Send) -> Result<(Duration, u32)> {
        let server = self.server.try_clone()?;
        std::thread::scope(|scope| {
            let listen = move || {
                let arrivals =
                    std::iter::from_fn(|| server.recv(&mut [0; 4]).ok().map(|len| (len, Instant::now())));
                // An empty datagram ends the round.
                arrivals.take_while(|(len, _)| *len > 0).map(|(_, at)| at).collect::<Vec<_>>()
            };
            let (listener, worker, mut sent) = (scope.spawn(listen), scope.spawn(work), 0);
            while !worker.is_finished() {
                self.send(0, 0, b"?")?;
                sent += 1;
                std::thread::sleep(PROBE_INTERVAL);
            }
            // This follows the probes through the gateway, so that none is left for the next round.
            self.send(0, 0, &[])?;
            let arrivals = listener.join().unwrap_or_default();
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            let longest = arrivals.windows(2).map(|pair| pair[1] - pair[0]).max();
            Ok((longest.context("no probe has arrived")?, sent - arrivals.len() as u32))
        })
    }

    /// Has the server answer each peer's last flow, which needs both the flow and the session.
    fn check(&self, translated: &[SocketAddr]) -> Result<()> {
        for some in (0..).zip(translated).collect::<Vec<_>>().chunks(WINDOW) {
            some.iter().try_for_each(|(_, outside)| self.server.send_to(b"answer", outside).map(drop))?;
            for &(peer, _) in some {
                self.receive(peer, |message| {
                    self.sessions[peer as usize].open(message).filter(|it| !it.is_empty())
                })?;
            }
        }
        Ok(())
    }
}

fn measure_size(peers: u32, &Arguments { flows, rounds, driver, .. }: &Arguments) -> Result<Figures> {
    let ([clients, gateway, server], link) = network(driver, peers, "")?;
    let mut ends = Ends::new(&clients, &server)?;
    let (translated, flows) = (ends.connect(peers, flows)?, peers * u32::from(flows));
    let (driver, gap_millis, command_seconds) = (measure::name(driver), Vec::new(), Vec::new());
    let mut figures = Figures { driver, peers, flows, gap_millis, command_seconds, lost_probes: 0 };
    for _ in 0..rounds {
        let (gap, lost) = ends.probe_during(|| {
            let started = Instant::now();
            gateway.sh(&format!("lanegate upgrade {link}"))?;
            figures.command_seconds.push(started.elapsed().as_secs_f64());
            Ok(())
        })?;
        figures.gap_millis.push(gap.as_secs_f64() * 1e3);
        figures.lost_probes += lost;
    }
    let status: serde_json::Value =
        serde_json::from_str(&gateway.sh(&format!("lanegate status --json {link}"))?)?;
    // On the kernel path the status has the flows only as of its last count.
    let is_whole = figures.driver == "kernel" || status["nat_flows"] == flows;
    ensure!(is_whole, "of {flows} flows, the gateway has {} after the upgrades", status["nat_flows"]);
    ends.check(&translated).context("a session or a flow has not survived").map(|()| figures)
}

pub fn run(arguments: &Arguments) -> Result<Vec<Figures>> {
    arguments.peers.iter().map(|peers| measure_size(*peers, arguments)).collect()
}

pub fn table(rows: &[Figures]) -> Table {
    let row = |it: &Figures| {
        let (gaps, commands) = (it.gap_millis.iter().copied(), it.command_seconds.iter().copied());
        vec![
            it.driver.clone(),
            it.peers.to_string(),
            it.flows.to_string(),
            format!("{:.1}", median(gaps.clone())),
            format!("{:.1}", gaps.fold(0.0, f64::max)),
            it.lost_probes.to_string(),
            format!("{:.2}", median(commands)),
        ]
    };
    let heads =
        ["driver", "peers", "flows", "median gap, ms", "longest gap, ms", "lost probes", "command, s"];
    Table::new(
        "A gap is the longest time between the arrivals of probes that are sent each millisecond",
        &heads,
        rows.iter().map(row),
    )
}
