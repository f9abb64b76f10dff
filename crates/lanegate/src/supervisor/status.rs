//! Gathers the status from the supervisor's own state, the packet process and the kernel.

use anyhow::{Result, ensure};
use lanegate_dataplane::messages::Statistics;
use lanegate_engine::Traffic;
use lanegate_packet::DropReason;
use lanegate_packet::tunnel::TunnelId;
use lanegate_wireguard::PeerStatus;

use super::Supervisor;
use crate::status::{Peer, Port, Status, Stranger, Thread, VERSION};
use crate::wireguard::diagnosis;

fn port(name: &str, driver: &str, up: bool, traffic: Traffic, missed_packets: u64) -> Port {
    Port {
        name: name.into(),
        driver: driver.into(),
        up,
        rx_packets: traffic.received.packets,
        rx_bytes: traffic.received.bytes,
        tx_packets: traffic.sent.packets,
        tx_bytes: traffic.sent.bytes,
        missed_packets,
        ..Port::default()
    }
}

impl Supervisor {
    /// A tunnel's name, or else its peer's public key.
    pub(super) fn label(&self, tunnel: TunnelId) -> Option<String> {
        let name = self.tunnels.settings(tunnel).name.as_deref();
        name.map(Into::into).or_else(|| self.wireguard.identity(tunnel))
    }

    /// The tunnels whose peer has this name or public key. Fails if there is none.
    pub(super) fn find_tunnels(&self, wanted: &str) -> Result<Vec<TunnelId>> {
        let (mut tunnels, identified) = (self.tunnels.ids(), self.wireguard.find(wanted));
        tunnels.retain(|it| {
            identified == Some(*it) || self.tunnels.settings(*it).name.as_deref() == Some(wanted)
        });
        // The error does not repeat the text, which may be a private key given by mistake.
        ensure!(!tunnels.is_empty(), "no peer has this name or public key");
        Ok(tunnels)
    }

    /// With `wanted`, the status lists only the peers of that name or public key, and needs them connected for health.
    pub(super) fn status(&mut self, wanted: Option<&str>) -> Result<Status> {
        let tunnels = wanted.map_or_else(|| Ok(self.tunnels.ids()), |wanted| self.find_tunnels(wanted))?;
        let statuses = self.packet_process.statuses(tunnels)?;
        let (statistics, uptime) = (self.packet_process.statistics()?, self.started.elapsed());
        let unknown_senders = diagnosis::explain_unknown_senders(&self.packet_process.unknown_senders()?);
        let public_key = self.wireguard.own_identity();
        let own_fault = match public_key {
            None => Some("this gateway has no private key"),
            _ if !self.underlay.is_listening() => Some("this gateway's link is down"),
            _ => self.is_standby().then_some("this gateway is the standby"),
        };
        let peers: Vec<_> =
            statuses.iter().map(|(tunnel, it)| self.peer_status(*tunnel, it, own_fault)).collect();

        let mut ports = self.device_statuses(&statistics)?;
        let down = ports.iter().filter(|port| !port.up);
        let mut problems: Vec<_> = down.map(|port| format!("the link of {} is down", port.name)).collect();
        problems.extend(public_key.is_none().then(|| "there is no private key".to_owned()));
        let missing = peers.iter().filter(|peer| wanted.is_some() && !peer.connected);
        problems.extend(missing.map(|peer| format!("{} is not connected", peer.label())));
        if self.underlay.uses_kernel() {
            let ([udp, tcp], up) = (statistics.counters.underlays, self.underlay.is_listening());
            ports.push(port("udp", "socket", up, udp, self.underlay.missed_datagrams()));
            ports.extend(self.routing.settings.uses_tcp.then(|| port("tcp", "socket", up, tcp, 0)));
        }

        let Statistics { counters, busy_times, frames_in_use, .. } = statistics;
        let threads = self.thread_plan.thread_names().zip(busy_times);
        let strangers = unknown_senders.into_iter().flatten();
        Ok(Status {
            version: VERSION,
            name: self.name.to_string(),
            healthy: problems.is_empty(),
            problems,
            standby: self.is_standby(),
            program_version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: uptime.as_secs_f64(),
            public_key,
            listen_port: self.underlay.port,
            ports,
            threads: threads
                .map(|(name, it)| Thread { name, busy_seconds: it.as_secs_f64(), load: 0.0 })
                .collect(),
            drops: DropReason::ALL.iter().map(|&it| (it.name().into(), counters.drops.get(it))).collect(),
            nat_flows: counters.nat_flows as u64,
            frames_in_use: frames_in_use as u64,
            peers,
            strangers: strangers
                .map(|(seen, message)| Stranger { seen_unix_seconds: seen.as_secs(), message })
                .collect(),
        })
    }

    /// `own_fault` is what keeps this gateway from connecting to any peer.
    fn peer_status(&self, tunnel: TunnelId, status: &PeerStatus, own_fault: Option<&str>) -> Peer {
        let settings = self.tunnels.settings(tunnel);
        let explain = || diagnosis::explain(status, settings.endpoint.as_ref(), self.underlay.port);
        Peer {
            public_key: self.wireguard.identity(tunnel).unwrap_or_default(),
            name: settings.name.as_deref().map(Into::into),
            endpoint: status.endpoint.as_ref().map(diagnosis::show_path),
            connected: status.is_connected,
            diagnosis: (!status.is_connected).then(|| own_fault.map_or_else(explain, Into::into)),
            last_handshake_unix_seconds: status.last_handshake.map(|time| time.as_secs()),
            rx_bytes: status.rx_bytes,
            tx_bytes: status.tx_bytes,
            ..Peer::default()
        }
    }

    /// One row for each device of the bypass ports, and then one for the TUN device.
    fn device_statuses(&mut self, statistics: &Statistics) -> Result<Vec<Port>> {
        let (mut rows, traffic) = (Vec::new(), &statistics.counters.devices);
        for (index, (stats, traffic)) in statistics.devices.iter().zip(traffic).enumerate() {
            let mut ports = self.routing.ports.iter().filter(|port| port.device_index == index);
            let names: Vec<_> = ports.clone().map(|port| port.name.as_str()).collect();
            let link = ports.find_map(|port| port.xdp_link()).map(|it| self.setup.netlink.link_at(it));
            let (driver, up, missed_by_nic) = match link.transpose()? {
                Some(Some(link)) => ("xdp", link.is_up && link.has_carrier, link.rx_missed),
                Some(None) => ("xdp", false, 0),
                None => ("dpdk", !stats.is_link_down, 0),
            };
            rows.push(port(&names.join("+"), driver, up, *traffic, stats.missed + missed_by_nic));
        }
        let missed = self.link.info()?.map_or(0, |link| link.tx_dropped);
        let traffic = traffic.last().copied().unwrap_or_default();
        rows.push(port(self.name.as_str(), "tun", self.underlay.is_listening(), traffic, missed));
        Ok(rows)
    }
}
