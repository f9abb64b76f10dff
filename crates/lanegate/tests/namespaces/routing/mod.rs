//! Pools, several uplinks, host links and `RoutedIPs`: the gateway beside routing daemons.

mod announce;
mod host_link;
mod pool;
mod routed_ips;
mod uplinks;

use std::net::{SocketAddr, UdpSocket};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::support::bird::Bird;
use crate::support::lab::{Host, Lab};
use crate::support::traffic::{SILENCE, uninterrupted};
use crate::support::{frr, how_to};

#[derive(Clone, Copy, Debug)]
enum Daemon {
    Bird,
    Frr,
}

impl Daemon {
    /// Runs the configuration that this how-to page prints, after `edit`.
    fn start(self, lab: &Lab, host: &Host, page: &str, edit: impl Fn(&str) -> String) {
        match self {
            Self::Bird => drop(Bird::start(lab, host, &edit(&how_to::blocks(page, "bird")[0]))),
            Self::Frr => frr::start(lab, host, &edit(&how_to::blocks(page, "frr")[0])),
        }
    }
}

fn echo(socket: &UdpSocket, is_over: &AtomicBool) {
    let mut datagram = [0; 4];
    socket.set_read_timeout(Some(SILENCE / 7)).unwrap();
    while !is_over.load(SeqCst) {
        if let Ok((len, sender)) = uninterrupted(|| socket.recv_from(&mut datagram)) {
            let _ = socket.send_to(&datagram[..len], sender);
        }
    }
}

/// Sends numbered datagrams to an echo server.
struct Prober {
    socket: UdpSocket,
    server: SocketAddr,
    /// When each was sent, and whether it has come back.
    probes: Mutex<Vec<(Instant, bool)>>,
}

impl Prober {
    const INTERVAL: Duration = Duration::from_millis(50);

    fn new(host: &Host, server: &str) -> Self {
        let socket = host.udp("0.0.0.0:0");
        socket.set_nonblocking(true).unwrap();
        Self { socket, server: server.parse().unwrap(), probes: Mutex::default() }
    }

    fn run(all: &[&Self], is_over: &AtomicBool) {
        while !is_over.load(SeqCst) {
            for Self { socket, server, probes } in all {
                let (mut probes, mut reply) = (probes.lock().unwrap(), [0; 4]);
                while socket.recv(&mut reply).is_ok() {
                    probes[u32::from_be_bytes(reply) as usize].1 = true;
                }
                let _ = socket.send_to(&(probes.len() as u32).to_be_bytes(), server);
                probes.push((Instant::now(), false));
            }
            std::thread::sleep(Self::INTERVAL);
        }
    }

    /// Whether the last second's probes have come back, but for the newest.
    fn is_steady(&self) -> bool {
        let probes = self.probes.lock().unwrap();
        probes.len() > 25 && probes.iter().rev().skip(5).take(20).all(|(_, is_answered)| *is_answered)
    }

    /// How long after `event` the last probe was sent that got lost. Call it while [`Self::is_steady`].
    fn outage(&self, event: Instant) -> Duration {
        let probes = self.probes.lock().unwrap();
        let last_lost = probes.iter().rev().skip(5).find(|(_, is_answered)| !is_answered);
        last_lost.map_or(Duration::ZERO, |(sent, _)| sent.saturating_duration_since(event))
    }
}
