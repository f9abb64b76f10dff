//! Gathers the status from the supervisor's own state, the packet process and the kernel.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use lanegate_dataplane::messages::Statistics;
use lanegate_engine::Traffic;
use lanegate_packet::DropReason;
use lanegate_packet::tunnel::TunnelId;
use lanegate_router::Role;
use lanegate_wireguard::PeerStatus;

use super::findings::recent_loop;
use super::route_findings::MAX_PEERS_LOOKED_UP;
use super::routing::DEFAULT_NAT_PORTS;
use super::{Supervisor, ports};
use crate::config::PeerState;
use crate::host::netlink::conntrack_events;
use crate::ipsec;
use crate::status::{Access, Peer, Port, Status, Stranger, Thread, VERSION};
use crate::wireguard::diagnosis;

const NO_CARRIER: &str =
    "it has no carrier; check the cable and the switch's port, or the far end of a virtual link";
const NO_PRIVATE_KEY: &str =
    "there is no private key; add a PrivateKey to the file and reload, or use `wg set`";

#[derive(Default)]
pub struct Health {
    ports: Vec<Port>,
    /// What makes the gateway unfit to serve.
    pub problems: Vec<String>,
    warnings: Vec<String>,
}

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
    /// The text by which users know a tunnel's far end: a peer's public key, or an IPsec tunnel's interface id.
    pub(super) fn identity(&self, tunnel: TunnelId) -> Option<String> {
        self.wireguard
            .identity(tunnel)
            .or_else(|| self.ipsec.model.interface_id(tunnel).map(ipsec::model::identity))
    }

    /// The inverse of [`Self::identity`].
    pub(super) fn find_identity(&self, identity: &str) -> Option<TunnelId> {
        self.wireguard.find(identity).or_else(|| self.ipsec.model.find(identity))
    }

    /// A tunnel's name, or else its identity.
    pub(super) fn label(&self, tunnel: TunnelId) -> Option<String> {
        let name = self.tunnels.settings(tunnel).name.as_deref();
        name.map(Into::into).or_else(|| self.identity(tunnel))
    }

    /// The tunnels that have this name or identity. Fails if there is none.
    pub(super) fn find_tunnels(&self, wanted: &str) -> Result<Vec<TunnelId>> {
        let (mut tunnels, identified) = (self.tunnels.ids(), self.find_identity(wanted));
        tunnels.retain(|it| {
            identified == Some(*it) || self.tunnels.settings(*it).name.as_deref() == Some(wanted)
        });
        // The error does not repeat the text, which may be a private key given by mistake.
        ensure!(
            !tunnels.is_empty(),
            "no peer has this name or public key; `lanegate status` lists the peers"
        );
        Ok(tunnels)
    }

    pub(super) fn default_access(&self) -> Access {
        Access::defaults(&self.routing.settings.default_policy)
    }

    pub(super) fn access(&self, tunnel: TunnelId, defaults: &Access) -> Access {
        let prefixes = self.tunnels.prefixes_of(tunnel).collect();
        Access::of_peer(defaults, self.tunnels.settings(tunnel), prefixes, self.wireguard.judged_at)
    }

    fn audit_warnings(&self) -> Vec<String> {
        let follows_kernel = self.config.interface.audits_flows && self.config.ports.is_empty();
        let of_log = self.audit.as_ref().and_then(|audit| audit.log.warning());
        of_log.into_iter().chain(follows_kernel.then(conntrack_events::warning).flatten()).collect()
    }

    /// With `wanted`, the status lists only the peers of that name or public key, and needs them connected for health.
    pub(super) fn status(&mut self, wanted: Option<&str>) -> Result<Status> {
        let tunnels = wanted.map_or_else(|| Ok(self.tunnels.ids()), |wanted| self.find_tunnels(wanted))?;
        // The statistics come first, as asking for them also brings the peers' drops up to date.
        let (statistics, uptime) = (self.packet_process.statistics()?, self.started.elapsed());
        let unknown_senders = diagnosis::explain_unknown_senders(&self.packet_process.unknown_senders()?);
        let public_key = self.wireguard.own_identity();
        let peers = self.peer_statuses(tunnels, public_key.is_some(), wanted.is_some())?;

        let Health { mut ports, mut problems, warnings } = self.health(&statistics)?;
        problems.extend(self.announcer.as_ref().and_then(|announcer| announcer.problem()));
        let missing =
            peers.iter().filter(|_| wanted.is_some()).filter_map(|it| Some((it, it.diagnosis.as_ref()?)));
        problems.extend(missing.map(|(peer, why)| format!("{} is not connected: {why}", peer.label())));
        if self.underlay.uses_kernel() {
            let ([udp, tcp], up) = (statistics.counters.underlays, self.underlay.is_listening());
            ports.push(port("udp", "socket", up, udp, self.underlay.missed_datagrams()));
            ports.extend(self.routing.settings.uses_tcp.then(|| port("tcp", "socket", up, tcp, 0)));
        }

        let Statistics { counters, busy_times, frames_in_use, .. } = statistics;
        let kernel_nat = self.kernel_nat_usage();
        let kernel_ports = self.config.interface.nat.ports.clone().unwrap_or(DEFAULT_NAT_PORTS).len() as u64;
        let threads = self.packet_process.request.plan.thread_names().zip(busy_times);
        let strangers = unknown_senders.into_iter().flatten();
        Ok(Status {
            version: VERSION,
            name: self.name.to_string(),
            healthy: problems.is_empty(),
            problems,
            warnings: [
                warnings,
                self.firewall_warnings(),
                self.setup.nat_warnings().into(),
                self.audit_warnings(),
            ]
            .concat(),
            standby: self.is_standby(),
            drained: self.is_drained(),
            program_version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: uptime.as_secs_f64(),
            public_key,
            listen_port: self.underlay.port,
            ports,
            threads: threads
                .map(|(name, it)| Thread { name, busy_seconds: it.as_secs_f64(), load: 0.0 })
                .collect(),
            drops: DropReason::ALL.iter().map(|&it| (it.name().into(), counters.drops.get(it))).collect(),
            nat_flows: counters.nat_flows as u64 + kernel_nat.flows,
            nat_ports_used: u64::from(counters.nat_ports.used) + kernel_nat.ports,
            nat_ports_limit: if self.setup.has_kernel_nat() {
                kernel_ports
            } else {
                counters.nat_ports.limit.into()
            },
            frames_in_use: frames_in_use as u64,
            dropped_log_lines: crate::logging::dropped_lines(),
            lost_audit_records: self.audit.as_ref().map_or(0, |audit| audit.log.lost_records()),
            peers,
            strangers: strangers
                .map(|(seen, message)| Stranger { seen_unix_seconds: seen.as_secs(), message })
                .collect(),
        })
    }

    pub(super) fn health(&mut self, statistics: &Statistics) -> Result<Health> {
        let mut health = self.device_health(statistics)?;
        health.problems.extend(self.routing_problems());
        let needs_key = self.ipsec.model.is_empty() || self.wireguard.public_keys().next().is_some();
        let lacks_key = needs_key && self.wireguard.own_identity().is_none();
        health
            .problems
            .extend(lacks_key.then(|| NO_PRIVATE_KEY.to_owned()).into_iter().chain(self.ipsec_problems()));
        health.problems.extend(self.host_problems());
        Ok(health)
    }

    /// What keeps this gateway from connecting to any peer.
    fn own_fault(&self, has_key: bool) -> Option<&'static str> {
        match has_key {
            false => Some("this gateway has no private key; give it one"),
            true if !self.underlay.is_listening() => Some("this gateway's link is down; bring it up"),
            true => self.is_standby().then_some("this gateway is the standby; ask the active one"),
        }
    }

    fn peer_statuses(&mut self, tunnels: Vec<TunnelId>, has_key: bool, is_wanted: bool) -> Result<Vec<Peer>> {
        let mut all_drops: HashMap<_, _> =
            self.packet_process.tunnel_drops(tunnels.clone())?.into_iter().collect();
        let (statuses, host) = (self.packet_process.statuses(tunnels)?, self.host_facts());
        let (reports, defaults) = (self.sa_reports()?, self.default_access());
        let looks_up_routes = statuses.len() <= MAX_PEERS_LOOKED_UP;
        let describe = |(tunnel, status): (TunnelId, PeerStatus)| {
            let drops = all_drops.remove(&tunnel).unwrap_or_default();
            let routing_fault = (self.routing_loop(tunnel, &status, &host))
                .or_else(|| looks_up_routes.then(|| self.missing_route_to_endpoint(&status))?);
            let diverted = looks_up_routes.then(|| self.diverted_prefix(tunnel)).flatten();
            let unnumbered = is_wanted.then(|| self.unnumbered_uplink(&status)).flatten();
            let is_ipsec = self.ipsec.model.interface_id(tunnel).is_some();
            let (own_fault, of_ipsec) = (
                self.own_fault(has_key || is_ipsec),
                self.ipsec_findings(tunnel, &status, &drops, looks_up_routes),
            );
            let settings = self.tunnels.settings(tunnel);
            let of_wireguard = || diagnosis::explain(&status, settings.endpoint.as_ref(), self.underlay.port);
            let explain = || self.explain_ipsec(tunnel).unwrap_or_else(of_wireguard);
            let access = self.access(tunnel, &defaults);
            let (diagnosis, mut findings) = match routing_fault {
                _ if access.state != PeerState::Enabled => (diagnosis::explain_state(&access), Vec::new()),
                _ if !status.is_connected => {
                    let fault =
                        own_fault.map(Into::into).or(routing_fault).or_else(|| recent_loop(&status, &drops));
                    (Some(fault.unwrap_or_else(explain)), Vec::new())
                }
                Some(fault) => (None, vec![fault]),
                None => (None, self.findings(tunnel, &status, &drops, &host, is_wanted)),
            };
            findings.extend(of_ipsec.into_iter().chain(diverted).chain(unnumbered));
            Peer {
                public_key: self.identity(tunnel).unwrap_or_default(),
                protocol: if is_ipsec { "ipsec" } else { "wireguard" }.into(),
                sas: self.sas(tunnel, &reports),
                name: settings.name.as_deref().map(Into::into),
                access,
                endpoint: status.endpoint.as_ref().map(diagnosis::show_path),
                connected: status.is_connected,
                diagnosis,
                findings,
                drops: drops
                    .counts
                    .iter()
                    .map(|(reason, packets, _)| (reason.name().into(), *packets))
                    .collect(),
                last_handshake_unix_seconds: status.last_handshake.map(|time| time.as_secs()),
                rx_bytes: status.rx_bytes,
                tx_bytes: status.tx_bytes,
                ..Peer::default()
            }
        };
        Ok(statuses.into_iter().map(describe).collect())
    }

    /// One row for each device of the bypass ports and host links, and then one for the TUN device. Each whose link is
    /// down is a problem, unless it is an uplink that another stands in for.
    fn device_health(&mut self, statistics: &Statistics) -> Result<Health> {
        let (mut rows, traffic) = (Vec::new(), &statistics.counters.devices);
        let mut add = |name: &str, driver, fault: Option<String>, traffic, missed, uplink: Option<usize>| {
            let row = port(name, driver, fault.is_none(), traffic, missed);
            rows.push((row, uplink, fault.map(|fault| format!("the link of {name} is down: {fault}"))));
        };
        for (index, (stats, traffic)) in statistics.devices.iter().zip(traffic).enumerate() {
            let has_this_tap = |port: &&ports::Port| {
                port.host_link.as_ref().and_then(|it| it.opened).is_some_and(|it| it.1 == index)
            };
            if let Some(port) = self.routing.ports.iter().find(has_this_tap)
                && let Some(link) = &port.host_link
            {
                let uplink = (port.config.role == Role::Outside).then_some(port.device_index);
                let info = self.setup.netlink.link_at(link.index)?.unwrap_or_default();
                let fault =
                    (!info.is_up).then(|| format!("it is set down; run `ip link set {} up`", link.name));
                add(&format!("{}-host", link.name), "tap", fault, *traffic, info.tx_dropped, uplink);
                continue;
            }
            let mut ports = self.routing.ports.iter().filter(|port| port.device_index == index);
            let uplink = ports.clone().all(|port| port.config.role == Role::Outside).then_some(index);
            let names: Vec<_> = ports.clone().map(|port| port.name.as_str()).collect();
            let xdp_link = ports.find_map(|port| port.xdp_link());
            // DPDK's AF_PACKET driver says "up" whatever has become of its link, so the kernel is asked.
            let link = xdp_link.or(stats.kernel_link).map(|it| self.setup.netlink.link_at(it)).transpose()?;
            let fault = match &link {
                _ if stats.is_being_reset => {
                    Some("its device is being reset; wait, and see the log for why".into())
                }
                Some(None) => Some(format!(
                    "it has been deleted, or moved to another namespace; put it back, and run `lanegate restart {}`",
                    self.name
                )),
                Some(Some(link)) if !link.is_up => {
                    Some("it is set down; bring it up with `ip link set`".into())
                }
                Some(Some(link)) => (!link.has_carrier).then(|| NO_CARRIER.into()),
                None => stats.is_link_down.then(|| NO_CARRIER.into()),
            };
            let missed =
                stats.missed + self.missed_by_xdp(index) + link.flatten().map_or(0, |link| link.rx_missed);
            add(
                &names.join("+"),
                if xdp_link.is_some() { "xdp" } else { "dpdk" },
                fault,
                *traffic,
                missed,
                uplink,
            );
        }
        let fault = (!self.underlay.is_listening()).then(|| match self.link_state.is_up {
            true => format!(
                "it cannot listen on UDP port {}; stop what uses that port and reload, or choose another ListenPort",
                self.underlay.port
            ),
            false => format!("it is set down; run `ip link set {} up`", self.name),
        });
        let missed = self.link.info()?.map_or(0, |link| link.tx_dropped);
        add(self.name.as_str(), "tun", fault, traffic.last().copied().unwrap_or_default(), missed, None);

        // If one of two routers fails, every node of a pool loses an uplink, and they must not all withdraw.
        let shares_load =
            !self.config.interface.service_addresses.is_empty() || self.config.nat_names().len() > 1;
        let works = |device: usize| rows.iter().all(|(row, uplink, _)| row.up || *uplink != Some(device));
        let has_spare = shares_load && rows.iter().filter_map(|(_, uplink, _)| *uplink).any(works);
        let mut health = Health::default();
        for (row, uplink, fault) in rows {
            health.ports.push(row);
            if uplink.is_some() && has_spare {
                health.warnings.extend(fault)
            } else {
                health.problems.extend(fault)
            }
        }
        Ok(health)
    }
}
