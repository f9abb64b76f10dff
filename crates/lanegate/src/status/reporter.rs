//! Gathers the status from the packet process and from the kernel.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use lanegate_engine::{ThreadPlan, Traffic};
use lanegate_packet::DropReason;
use lanegate_wireguard::{PeerStatus, PublicKey};

use super::{Peer, Port, Status, Stranger, Thread, VERSION, diagnosis};
use crate::gateway::{Gateway, SharedGateway};
use crate::host::link::Link;
use crate::host::netlink::Netlink;
use crate::link_name::LinkName;
use crate::packet_process::protocol::Report;

/// One of the bypass ports' devices.
pub struct Device {
    /// Of the ports that share it.
    pub names: Vec<String>,
    /// With XDP.
    pub kernel_link: Option<u32>,
}

#[derive(Clone)]
pub struct Reporter {
    pub name: LinkName,
    pub gateway: SharedGateway,
    pub link: Arc<Link>,
    pub devices: Arc<[Device]>,
    pub plan: ThreadPlan,
    pub started: Instant,
}

fn port(
    name: &str,
    driver: &str,
    up: bool,
    Traffic { received, sent }: Traffic,
    missed_packets: u64,
) -> Port {
    Port {
        name: name.into(),
        driver: driver.into(),
        up,
        rx_packets: received.packets,
        rx_bytes: received.bytes,
        tx_packets: sent.packets,
        tx_bytes: sent.bytes,
        missed_packets,
        ..Port::default()
    }
}

fn peer(gateway: &Gateway, key: &PublicKey, status: &PeerStatus) -> Peer {
    Peer {
        public_key: key.to_string(),
        name: gateway.roles.names.get(key).map(ToString::to_string),
        endpoint: status.endpoint.as_ref().map(diagnosis::show_path),
        connected: status.is_connected,
        diagnosis: diagnosis::explain(gateway, key, status),
        last_handshake_unix_seconds: status.last_handshake.map(|time| time.as_secs()),
        rx_bytes: status.rx_bytes,
        tx_bytes: status.tx_bytes,
        ..Peer::default()
    }
}

impl Reporter {
    /// With `wanted`, it lists only the peers of that name or key, and is healthy only if they are connected.
    pub fn status(&self, wanted: Option<&str>) -> Result<Status> {
        let mut gateway = self.gateway.lock();
        let keys = match wanted {
            Some(wanted) => gateway.find_peers(wanted)?,
            None => gateway.model.peers().iter().map(|peer| peer.public_key).collect(),
        };
        let statuses = gateway.statuses(&keys)?;
        let (report, uptime) = (gateway.packets.report()?, self.started.elapsed());
        let peers: Vec<_> =
            keys.iter().zip(statuses.iter().flatten()).map(|(key, it)| peer(&gateway, key, it)).collect();
        let (mut ports, mut problems) = (self.ports(&gateway, &report)?, Vec::new());
        problems.extend(
            ports.iter().filter(|port| !port.up).map(|port| format!("the link of {} is down", port.name)),
        );
        problems.extend(gateway.model.public_key.is_none().then(|| "there is no private key".to_owned()));
        let missing = peers.iter().filter(|peer| wanted.is_some() && !peer.connected);
        problems.extend(missing.map(|peer| format!("{} is not connected", peer.label())));
        ports.extend(underlays(&gateway, &report));

        let threads = self.plan.thread_names().zip(&report.busy_times);
        let strangers = diagnosis::explain_strangers(&report.strangers).into_iter().flatten();
        Ok(Status {
            version: VERSION,
            name: self.name.to_string(),
            healthy: problems.is_empty(),
            problems,
            standby: gateway.is_standby,
            program_version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: uptime.as_secs_f64(),
            public_key: gateway.model.public_key.map(|key| key.to_string()),
            listen_port: gateway.listen_port,
            ports,
            threads: threads
                .map(|(name, busy)| Thread { name, busy_seconds: busy.as_secs_f64(), load: 0.0 })
                .collect(),
            drops: DropReason::ALL
                .iter()
                .map(|&it| (it.name().into(), report.counters.drops.get(it)))
                .collect(),
            nat_flows: report.counters.nat_flows as u64,
            frames_in_use: report.frames_in_use as u64,
            peers,
            strangers: strangers
                .map(|(it, message)| Stranger { seen_unix_seconds: it.seen.as_secs(), message })
                .collect(),
        })
    }

    /// The bypass ports, and then the TUN device.
    fn ports(&self, gateway: &Gateway, report: &Report) -> Result<Vec<Port>> {
        let (mut ports, mut netlink, traffic) = (Vec::new(), Netlink::open()?, &report.counters.devices);
        for ((device, reading), traffic) in self.devices.iter().zip(&report.readings).zip(traffic) {
            let (driver, up, missed_by_nic) =
                match device.kernel_link.map(|it| netlink.link_at(it)).transpose()? {
                    Some(Some(link)) => ("xdp", link.is_up && link.has_carrier, link.rx_missed),
                    Some(None) => ("xdp", false, 0),
                    None => ("dpdk", !reading.is_link_down, 0),
                };
            ports.push(port(&device.names.join("+"), driver, up, *traffic, reading.missed + missed_by_nic));
        }
        let missed = self.link.look()?.map_or(0, |link| link.tx_dropped);
        let traffic = traffic.last().copied().unwrap_or_default();
        ports.push(port(self.name.as_str(), "tun", gateway.is_link_up(), traffic, missed));
        Ok(ports)
    }
}

/// The kernel's sockets, if it has a part in the carrier.
fn underlays(gateway: &Gateway, report: &Report) -> Vec<Port> {
    let Some(missed) = gateway.missed_datagrams() else { return Vec::new() };
    let ([udp, tcp], up) = (report.counters.underlays, gateway.is_link_up());
    let tcp = gateway.roles.uses_tcp.then(|| port("tcp", "socket", up, tcp, 0));
    [port("udp", "socket", up, udp, missed)].into_iter().chain(tcp).collect()
}
