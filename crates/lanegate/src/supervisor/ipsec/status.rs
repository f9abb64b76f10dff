//! The IPsec tunnels in the status and in the log.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use lanegate_esp::{Action, IN_UDP, Sa, SaId, SaReport, Selector};
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{DropReason, DropReport, Path};
use lanegate_wireguard::PeerStatus;

use crate::status::SecurityAssociation;
use crate::supervisor::Supervisor;
use crate::supervisor::routing::Routing;

/// For how long after the last dropped packet the selectors are named as a fault.
const SELECTOR_FAULT_TIME: Duration = Duration::from_secs(60);
const OUTSIDE_SELECTORS: &str = "packets are dropped that its traffic selectors do not cover; make local_ts and \
    remote_ts on both sides cover all that is routed into the tunnel";
/// The log gets at most this many tunnels' faults in a second. The others follow later.
const MAX_LOGGED: usize = 5;

impl Supervisor {
    pub(in crate::supervisor) fn ipsec_problems(&self) -> impl Iterator<Item = String> {
        let conflicts = self.ipsec.model.follower.views().filter_map(|view| view.conflict());
        self.ipsec.failure.clone().into_iter().chain(conflicts)
    }

    /// Why the tunnel is down. `None` if it is a WireGuard peer's.
    pub(in crate::supervisor) fn explain_ipsec(&self, tunnel: TunnelId) -> Option<String> {
        Some(self.ipsec.model.follower.view(self.ipsec.model.interface_id(tunnel)?)?.explain())
    }

    /// What keeps the traffic of a connected IPsec tunnel from flowing.
    pub(in crate::supervisor) fn ipsec_findings(
        &mut self,
        tunnel: TunnelId,
        status: &PeerStatus,
        drops: &DropReport,
        looks_up_route: bool,
    ) -> Vec<String> {
        let view = self.ipsec.model.interface_id(tunnel).and_then(|id| self.ipsec.model.follower.view(id));
        let Some((view, path)) = view.zip(status.endpoint.filter(|_| status.is_connected)) else {
            return Vec::new();
        };
        let is_recent = |it: &(DropReason, u64, Duration)| {
            it.0 == DropReason::OutsideSelectors && it.2 < SELECTOR_FAULT_TIME
        };
        let selectors = drops.counts.iter().any(is_recent).then(|| OUTSIDE_SELECTORS.to_owned());
        let (refusal, address) = (view.refusal(), self.address_off_ports(path.local.ip()));
        let route = looks_up_route.then(|| self.route_off_ports(&path)).flatten();
        [refusal, address, route, selectors].into_iter().flatten().collect()
    }

    /// ESP for any other address of the host goes to the kernel, which drops it.
    fn address_off_ports(&self, local: IpAddr) -> Option<String> {
        let Routing { ports, host, .. } = &self.routing;
        let is_taken = ports.iter().flat_map(|port| &port.config.addresses).any(|it| it.addr() == local)
            || host.service_addresses.contains(&local)
            || self
                .routing
                .nat()
                .is_some_and(|nat| nat.uplinks.iter().any(|it| it.addresses.contains(&local)));
        (!is_taken).then(|| {
            format!(
                "its local address {local} is no bypass port's, so the far end's ESP does not reach Lanegate; change \
                 local_addrs, or make it a ServiceAddress"
            )
        })
    }

    fn route_off_ports(&mut self, path: &Path) -> Option<String> {
        let remote = path.remote.ip();
        let route = self.setup.netlink.route_to(remote, Some(path.local.ip()), self.underlay.mark);
        let is_port = |link| self.routing.ports.iter().any(|port| port.mirrored_link() == Some(link));
        (!route.and_then(|it| it.link).is_some_and(is_port)).then(|| {
            format!(
                "the route to {remote} leads out of no bypass port, and only those carry ESP; add a [Port] for that \
                 link"
            )
        })
    }

    pub(in crate::supervisor) fn sa_reports(&mut self) -> Result<HashMap<SaId, SaReport>> {
        if self.ipsec.model.is_empty() { Ok(HashMap::new()) } else { self.packet_process.sa_reports() }
    }

    /// The SAs that the tunnel uses.
    pub(in crate::supervisor) fn sas(
        &self,
        tunnel: TunnelId,
        reports: &HashMap<SaId, SaReport>,
    ) -> Vec<SecurityAssociation> {
        let view = self.ipsec.model.interface_id(tunnel).and_then(|id| self.ipsec.model.follower.view(id));
        let Some(config) = view.map(|view| view.config()) else { return Vec::new() };
        let mut all: Vec<SecurityAssociation> = Vec::new();
        let mut add = |direction: &str, sa: &Sa, selector: &Selector| {
            let (spi, usage) =
                (format!("{:08x}", sa.spi), reports.get(&sa.keys.id()).copied().unwrap_or_default().usage);
            match all.iter_mut().find(|it| it.direction == direction && it.spi == spi) {
                Some(known) => known.selectors.push(selector.to_string()),
                None => all.push(SecurityAssociation {
                    direction: direction.into(),
                    spi,
                    suite: sa.keys.name(),
                    in_udp: sa.path.via == IN_UDP,
                    esn: sa.has_esn,
                    selectors: vec![selector.to_string()],
                    packets: usage.packets,
                    bytes: usage.bytes,
                }),
            }
        };
        for inbound in &config.inbound {
            let permitted = inbound.selectors.iter().filter(|(_, may_pass)| *may_pass);
            permitted.for_each(|(selector, _)| add("in", &inbound.sa, selector));
        }
        for (selector, action) in &config.outbound {
            if let Action::Protect(sa) = action {
                add("out", sa, selector);
            }
        }
        all
    }

    /// Logs why a tunnel is down, whenever that changes. The event log tells when one is connected.
    pub(super) fn log_ipsec_faults(&mut self) {
        let model = &self.ipsec.model;
        let tunnels = model.follower.views().filter_map(|view| model.tunnel(view.interface_id)).collect();
        let Ok(statuses) = self.packet_process.statuses(tunnels) else { return };
        let (mut earlier, mut lines) = (std::mem::take(&mut self.ipsec.logged), 0);
        for (tunnel, _) in statuses.iter().filter(|(_, status)| status.here_since.is_none()) {
            let Some((id, fault)) = self.ipsec.model.interface_id(*tunnel).zip(self.explain_ipsec(*tunnel))
            else {
                continue;
            };
            if earlier.remove(&id).as_ref() != Some(&fault) {
                if lines == MAX_LOGGED || !self.wants_tunnels_up() {
                    continue;
                }
                lines += 1;
                tracing::info!("peer {} is not connected: {fault}", self.label(*tunnel).unwrap_or_default());
            }
            self.ipsec.logged.insert(id, fault);
        }
    }
}
