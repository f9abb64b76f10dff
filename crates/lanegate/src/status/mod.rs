//! A gateway's state as `lanegate status --json` prints it. Fields may be added, but none may go or change its
//! meaning. Fields that an older gateway lacks read as empty.

mod access;
mod flow;
pub mod text;

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

pub use self::access::Access;
pub use self::flow::{Flow, protocol_name};

pub const VERSION: u32 = 1;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub version: u32,
    pub name: String,
    pub healthy: bool,
    /// Why the gateway is unhealthy. Each is a sentence with the cause and, after a semicolon, the cure.
    pub problems: Vec<String>,
    /// What may keep traffic from flowing, but does not make the gateway unhealthy.
    pub warnings: Vec<String>,
    pub standby: bool,
    #[serde(default)]
    pub drained: bool,
    pub program_version: String,
    pub uptime_seconds: f64,
    pub public_key: Option<String>,
    pub listen_port: u16,
    pub ports: Vec<Port>,
    pub threads: Vec<Thread>,
    pub drops: BTreeMap<String, u64>,
    pub nat_flows: u64,
    /// Of the NAT's outside ports, in the set that has the fewest left: how many are in use, and how many there are.
    pub nat_ports_used: u64,
    pub nat_ports_limit: u64,
    pub frames_in_use: u64,
    pub dropped_log_lines: u64,
    pub lost_audit_records: u64,
    pub peers: Vec<Peer>,
    /// The last handshakes that came from no peer.
    pub strangers: Vec<Stranger>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Port {
    pub name: String,
    pub driver: String,
    pub up: bool,
    pub rx_packets: u64,
    pub rx_bytes: u64,
    pub tx_packets: u64,
    pub tx_bytes: u64,
    /// Packets that the NIC or the kernel dropped because we did not take them in time.
    pub missed_packets: u64,
    pub rx_packets_per_second: f64,
    pub rx_bits_per_second: f64,
    pub tx_packets_per_second: f64,
    pub tx_bits_per_second: f64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Thread {
    pub name: String,
    pub busy_seconds: f64,
    /// The share of its time in which the thread had work, from 0 to 1.
    pub load: f64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Peer {
    /// For an IPsec tunnel, `ipsec:` and its interface id.
    pub public_key: String,
    pub protocol: String,
    pub name: Option<String>,
    #[serde(flatten)]
    pub access: Access,
    pub endpoint: Option<String>,
    pub connected: bool,
    /// Why the peer is not connected.
    pub diagnosis: Option<String>,
    /// What keeps a connected peer's traffic from flowing. It does not affect the gateway's health.
    pub findings: Vec<String>,
    /// Only the reasons whose count is not zero.
    pub drops: BTreeMap<String, u64>,
    /// Those that an IPsec tunnel uses.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sas: Vec<SecurityAssociation>,
    /// The command fills these in, under `--probe`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub probes: Vec<Probe>,
    pub last_handshake_unix_seconds: Option<u64>,
    pub rx_bytes: u64,
    pub tx_bytes: u64,
    pub rx_bits_per_second: f64,
    pub tx_bits_per_second: f64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SecurityAssociation {
    pub direction: String,
    /// Eight hex digits, as the IKE daemon shows it.
    pub spi: String,
    pub suite: String,
    pub in_udp: bool,
    pub esn: bool,
    pub selectors: Vec<String>,
    pub packets: u64,
    pub bytes: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Probe {
    pub ip_version: u8,
    /// The address that has answered. It and `largest_packet` are `None` if the probe cannot tell.
    pub address: Option<IpAddr>,
    pub mtu: usize,
    pub largest_packet: Option<usize>,
    pub message: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Stranger {
    pub seen_unix_seconds: u64,
    pub message: String,
}

impl Peer {
    pub fn label(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.public_key)
    }

    /// Whether a probe has found an MTU black hole, or none could tell.
    pub fn fails_probe(&self) -> bool {
        let is_short = |probe: &Probe| probe.largest_packet.is_some_and(|largest| largest < probe.mtu);
        self.probes.iter().any(is_short)
            || (!self.probes.is_empty() && self.probes.iter().all(|probe| probe.largest_packet.is_none()))
    }
}

impl Status {
    /// The status to show for a gateway that gave none.
    pub fn failed(name: &str, problem: String) -> Self {
        Self { version: VERSION, name: name.into(), problems: vec![problem], ..Self::default() }
    }

    /// The gateway gives only counters. This computes the rates since `earlier`.
    pub fn add_rates(&mut self, earlier: &Self) {
        let seconds = self.uptime_seconds - earlier.uptime_seconds;
        if seconds <= 0.0 {
            return;
        }
        let rate = |now: u64, then: u64| (now.saturating_sub(then) as f64 / seconds).round();
        for (port, then) in
            self.ports.iter_mut().zip(&earlier.ports).filter(|(port, then)| port.name == then.name)
        {
            port.rx_packets_per_second = rate(port.rx_packets, then.rx_packets);
            port.tx_packets_per_second = rate(port.tx_packets, then.tx_packets);
            port.rx_bits_per_second = 8.0 * rate(port.rx_bytes, then.rx_bytes);
            port.tx_bits_per_second = 8.0 * rate(port.tx_bytes, then.tx_bytes);
        }
        for (thread, then) in self.threads.iter_mut().zip(&earlier.threads) {
            thread.load = ((thread.busy_seconds - then.busy_seconds) / seconds).clamp(0.0, 1.0);
        }
        let earlier: HashMap<_, _> = earlier.peers.iter().map(|peer| (&peer.public_key, peer)).collect();
        for peer in &mut self.peers {
            let Some(then) = earlier.get(&peer.public_key) else { continue };
            peer.rx_bits_per_second = 8.0 * rate(peer.rx_bytes, then.rx_bytes);
            peer.tx_bits_per_second = 8.0 * rate(peer.tx_bytes, then.tx_bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_releases_status_reads_and_gives_rates() {
        let read = |seconds: u32, bytes: u32| {
            let text = format!(
                r#"{{"uptime_seconds": {seconds}, "later_field": [1], "ports": [{{"name": "wan", "rx_bytes": {bytes}}}],
                    "threads": [{{"busy_seconds": {}}}], "peers": [{{"public_key": "k", "tx_bytes": {bytes}}}]}}"#,
                f64::from(seconds) / 4.0
            );
            serde_json::from_str::<Status>(&text).unwrap()
        };
        let mut status = read(12, 3000);
        status.add_rates(&read(10, 1000));
        assert_eq!(
            (status.ports[0].rx_bits_per_second, status.peers[0].tx_bits_per_second),
            (8000.0, 8000.0)
        );
        assert_eq!(status.threads[0].load, 0.25);
    }
}
