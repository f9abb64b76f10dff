//! The command `peers`: a configuration with many peers, and a first handshake and ping from each of them.

use std::collections::HashMap;
use std::io::{ErrorKind, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use etherparse::PacketBuilder;

use crate::forward::network::interface_lines;
use crate::initiator::{Initiator, Session, receiver_index};
use crate::keys;

/// The gateway's address in the tunnel. The peers' addresses follow it.
const GATEWAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
pub const MTU: usize = 1420;
/// Handshakes in flight at once: few enough that the gateway does not count as under load and ask for cookies.
pub const WINDOW: usize = 8;
const RETRY_AFTER: Duration = Duration::from_secs(1);
const MAX_TRIES: u32 = 10;

#[derive(clap::Args)]
pub struct Count {
    /// How many peers
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    count: u32,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a gateway's configuration. Anyone can work out its keys, so it is only for benchmarks
    Config {
        #[command(flatten)]
        peers: Count,
        /// Give each peer a preshared key. `connect` uses none
        #[arg(long)]
        preshared_keys: bool,
    },
    /// Have each peer make a handshake with a gateway of that configuration, and ping it once
    Connect {
        #[command(flatten)]
        peers: Count,
        /// The gateway's outside ADDRESS:PORT
        gateway: SocketAddr,
    },
}

pub fn run(command: &Command) -> Result<()> {
    match command {
        Command::Config { peers, preshared_keys } => print_config(peers.count, *preshared_keys),
        Command::Connect { peers, gateway } => {
            connect(peers.count, *gateway).with_context(|| format!("cannot connect the peers to {gateway}"))
        }
    }
}

pub fn address(peer: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(GATEWAY_ADDRESS.to_bits() + 1 + peer)
}

pub fn interface_section() -> String {
    format!("{}Address = {GATEWAY_ADDRESS}/8\n", interface_lines(&keys::gateway_secret()))
}

pub fn peer_section(peer: u32) -> String {
    format!("\n[Peer]\nPublicKey = {}\nAllowedIPs = {}/32\n", keys::public("peer", peer), address(peer))
}

fn print_config(count: u32, preshared_keys: bool) -> Result<()> {
    crate::output::print(|out| {
        write!(out, "{}", interface_section())?;
        for peer in 0..count {
            write!(out, "{}", peer_section(peer))?;
            if preshared_keys {
                writeln!(out, "PresharedKey = {}", *keys::secret("preshared", peer).expose_base64())?;
            }
        }
        Ok(())
    })
}

enum Awaiting {
    Response(Box<Initiator>),
    Echo(Box<Session>),
}

struct Attempt {
    peer: u32,
    tries: u32,
    started: Instant,
    awaiting: Awaiting,
}

struct Connector {
    socket: UdpSocket,
    /// By the index that the gateway's messages are addressed to.
    attempts: HashMap<u32, Attempt>,
    retries: usize,
}

fn connect(count: u32, gateway: SocketAddr) -> Result<()> {
    let any: IpAddr =
        if gateway.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(gateway)?;
    socket.set_read_timeout(Some(RETRY_AFTER / 10))?;
    let mut connector = Connector { socket, attempts: HashMap::new(), retries: 0 };
    let started = Instant::now();
    let mut waiting = 0..count;
    let mut buffer = [0; 256];
    loop {
        for peer in waiting.by_ref().take(WINDOW - connector.attempts.len()) {
            connector.initiate(peer, 1)?;
        }
        if connector.attempts.is_empty() {
            break;
        }
        match connector.socket.recv(&mut buffer) {
            Ok(len) => connector.receive(&buffer[..len])?,
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error.into()),
        }
        connector.retry_overdue()?;
    }
    let (seconds, retries) = (started.elapsed().as_secs_f64(), connector.retries);
    crate::output::print(|out| writeln!(out, "{count} connected in {seconds:.1} s, with {retries} retries"))
}

impl Connector {
    fn initiate(&mut self, peer: u32, tries: u32) -> Result<()> {
        let index = fastrand::u32(..);
        if self.attempts.contains_key(&index) {
            return self.initiate(peer, tries);
        }
        let (initiator, initiation) = Initiator::new(peer, index)?;
        self.socket.send(&initiation)?;
        let awaiting = Awaiting::Response(Box::new(initiator));
        self.attempts.insert(index, Attempt { peer, tries, started: Instant::now(), awaiting });
        Ok(())
    }

    /// Ignores what no attempt waits for, such as a late answer to an earlier try.
    fn receive(&mut self, message: &[u8]) -> Result<()> {
        let response = message.try_into().ok().filter(|_| message[0] == 2);
        let index = receiver_index(message);
        let Some((index, mut attempt)) = index.and_then(|index| self.attempts.remove_entry(&index)) else {
            return Ok(());
        };
        attempt.awaiting = match (attempt.awaiting, response) {
            (Awaiting::Response(initiator), Some(response)) => {
                let mut session =
                    initiator.finish(response).context("does the gateway have preshared keys?")?;
                let mut ping = Vec::new();
                PacketBuilder::ipv4(address(attempt.peer).octets(), GATEWAY_ADDRESS.octets(), 64)
                    .icmpv4_echo_request(0, 0)
                    .write(&mut ping, &[])?;
                self.socket.send(&session.seal(&ping, MTU))?;
                Awaiting::Echo(Box::new(session))
            }
            (Awaiting::Echo(mut session), None) if session.open(message).is_some_and(|it| !it.is_empty()) => {
                // Without this keepalive the gateway would take its echo for lost, and start a handshake.
                self.socket.send(&session.seal(&[], MTU))?;
                return Ok(());
            }
            (unchanged, _) => unchanged,
        };
        self.attempts.insert(index, attempt);
        Ok(())
    }

    fn retry_overdue(&mut self) -> Result<()> {
        let overdue: Vec<_> = self.attempts.extract_if(|_, it| it.started.elapsed() > RETRY_AFTER).collect();
        for (_, Attempt { peer, tries, .. }) in overdue {
            ensure!(tries < MAX_TRIES, "the peer {} had no answer in {tries} tries", address(peer));
            self.retries += 1;
            self.initiate(peer, tries + 1)?;
        }
        Ok(())
    }
}
