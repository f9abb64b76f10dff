//! What keeps a peer's traffic from flowing, apart from its handshakes. Each finding is a sentence with cause and cure.
//! None makes the gateway unhealthy, as a failover would not mend it.

use std::time::Duration;

use anyhow::Result;
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Address, DropReason, DropReport, Path};
use lanegate_wireguard::{OneWay, PeerStatus};

use super::Supervisor;

/// For how long after the last dropped packet its fault is named. A loop drops a handshake every 5 s.
const WRONG_SOURCE_TIME: Duration = Duration::from_secs(60);
const LOOP_TIME: Duration = Duration::from_secs(12);
const MAX_LOOP_WARNINGS: usize = 10;

const NO_RETURN_ROUTE: &str = "its packets go out, but none return; give the hosts that it talks to a return route for \
    its addresses through this gateway, or use NAT, and check the firewalls on the way";
const NO_REPLY: &str = "our packets go to it, but none return; unless it has just left, check there that \
    AllowedIPs has their source, that it forwards, and that its hosts have a return route";

/// What the findings need to know of the host. It is read once for all peers.
pub struct HostFacts {
    /// The TUN link's index, unless the link is in another namespace, whose routes and sysctls we do not see.
    link: Option<u32>,
    /// For each IP version that the host does not forward from the link: whether it is IPv4, and the sysctl to set.
    not_forwarding: Vec<(bool, &'static str)>,
}

/// Names a routing loop in which the peer's datagrams were just dropped. That loop may be over, so this finding must
/// not hide others.
pub(super) fn recent_loop(status: &PeerStatus, drops: &DropReport) -> Option<String> {
    let endpoint = status.endpoint?.remote.ip();
    let has_looped = drops.counts.iter().any(|it| it.0 == DropReason::RoutingLoop && it.2 < LOOP_TIME);
    has_looped.then(|| {
        format!(
            "a routing loop: this host or the peer's routes the encrypted datagrams back into a tunnel; give its \
             endpoint {endpoint} a route outside the tunnels, and likewise our address on the peer"
        )
    })
}

impl Supervisor {
    pub(super) fn host_facts(&self) -> HostFacts {
        let link = self.link.index().ok().filter(|_| !self.link.is_moved());
        let is_zero = |path: &str| {
            std::fs::read_to_string(format!("/proc/sys/net/{path}/forwarding"))
                .is_ok_and(|it| it.trim() == "0")
        };
        let sysctls = [
            (true, "net.ipv4.conf.all.forwarding", format!("ipv4/conf/{}", self.name)),
            (false, "net.ipv6.conf.all.forwarding", "ipv6/conf/all".to_owned()),
        ];
        let off = sysctls.into_iter().filter(|(.., path)| link.is_some() && is_zero(path));
        HostFacts { link, not_forwarding: off.map(|(is_v4, name, _)| (is_v4, name)).collect() }
    }

    /// The findings for a connected peer. `is_wanted` says that the operator has asked about this very peer.
    pub(super) fn findings(
        &self,
        tunnel: TunnelId,
        status: &PeerStatus,
        drops: &DropReport,
        host: &HostFacts,
        is_wanted: bool,
    ) -> Vec<String> {
        let mut findings = Vec::new();
        if let Some((source, _)) = drops.refused_source.filter(|(_, age)| *age < WRONG_SOURCE_TIME)
            && self.tunnels.tunnel_for(source.ip()) != Some(tunnel)
        {
            findings.push(format!(
                "it sends from {}, which is not in its AllowedIPs; correct the Address on the peer, or add that one \
                 to its AllowedIPs here",
                source.ip()
            ));
        }
        let is_unanswered = status.one_way == Some(OneWay::FromPeer) && findings.is_empty();
        // Many gateways need not forward, and bypass ports do it themselves. So forwarding is not named without cause.
        let is_kernel_path = self.routing.ports.is_empty();
        if is_unanswered || (is_wanted && is_kernel_path) {
            findings.extend(self.forward_policy_finding().filter(|_| is_kernel_path));
            let beyond = if is_kernel_path { "beyond it" } else { "to a link that is no bypass port" };
            for &(is_v4, sysctl) in &host.not_forwarding {
                if self.tunnels.prefixes_of(tunnel).any(|prefix| prefix.addr().is_ipv4() == is_v4) {
                    findings.push(format!(
                        "IPv{} forwarding is off on this host, so the peer's packets do not get {beyond}; if they \
                         should, run `sysctl -w {sysctl}=1`",
                        if is_v4 { 4 } else { 6 }
                    ));
                }
            }
        }
        findings.extend(recent_loop(status, drops));
        findings.extend(is_unanswered.then(|| NO_RETURN_ROUTE.into()));
        findings.extend((status.one_way == Some(OneWay::ToPeer)).then(|| NO_REPLY.into()));
        findings
    }

    /// Names a routing loop that the host's routes show.
    pub(super) fn routing_loop(
        &mut self,
        tunnel: TunnelId,
        status: &PeerStatus,
        host: &HostFacts,
    ) -> Option<String> {
        let path = status.endpoint?;
        let endpoint = path.remote.ip();
        self.is_routed_into_itself(tunnel, &path, host).then(|| {
            let default = if endpoint.is_ipv4() { "0.0.0.0/0" } else { "::/0" };
            format!(
                "a routing loop: its AllowedIPs cover its endpoint {endpoint}, and the host routes that into the \
                 tunnel itself; give {endpoint} a route outside the tunnel, or for a full tunnel write {default}"
            )
        })
    }

    /// Bypass ports route the underlay by a table of their own, so there the kernel's route proves nothing.
    fn is_routed_into_itself(&mut self, tunnel: TunnelId, path: &Path, host: &HostFacts) -> bool {
        let (endpoint, source) =
            (path.remote.ip(), (path.local != Address::UNSPECIFIED).then(|| path.local.ip()));
        self.routing.ports.is_empty()
            && path.remote.is_routable()
            // For most peers this quick test fails, which saves the slower tests.
            && self.tunnels.prefixes_of(tunnel).any(|prefix| prefix.contains(&endpoint))
            && self.tunnels.tunnel_for(endpoint) == Some(tunnel)
            && host.link.is_some()
            && self.setup.netlink.route_to(endpoint, source, self.underlay.mark).and_then(|it| it.link) == host.link
    }

    /// For `up` and `reload`: the peers whose endpoints the host routes into their own tunnels.
    pub(super) fn loop_warnings(&mut self) -> Result<Vec<String>> {
        let (statuses, host) = (self.packet_process.statuses(self.tunnels.ids())?, self.host_facts());
        let warnings = statuses.iter().filter_map(|(tunnel, status)| {
            let fault = self.routing_loop(*tunnel, status, &host)?;
            Some(format!("peer {} cannot connect: {fault}", self.label(*tunnel)?))
        });
        Ok(warnings.take(MAX_LOOP_WARNINGS).collect())
    }
}
