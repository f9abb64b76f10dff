//! Findings about one peer that come from asking the kernel for its routes.

use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_packet::tunnel::TunnelId;
use lanegate_wireguard::PeerStatus;

use super::Supervisor;
use crate::config::Table;
use crate::host::nat_links::INTERNET;
use crate::host::netlink::LOOPBACK_LINK;

/// A status of more peers than this does not look up their routes, as that would take too long.
pub const MAX_PEERS_LOOKED_UP: usize = 256;
/// How many of one peer's prefixes are looked up.
const MAX_PREFIXES: usize = 4;

impl Supervisor {
    /// DPDK ports without a host link have their own routes, so with one the kernel's answer proves nothing.
    pub(super) fn missing_route_to_endpoint(&mut self, status: &PeerStatus) -> Option<String> {
        let has_dpdk = self.routing.ports.iter().any(|port| port.mirrored_link().is_none());
        let endpoint = status.endpoint.filter(|path| path.remote.is_routable() && !has_dpdk)?.remote.ip();
        self.setup.netlink.route_to(endpoint, None, self.underlay.mark).is_none().then(|| {
            format!(
                "the host has no route to its endpoint {endpoint}; check the uplink, `ip route` and `ip rule`"
            )
        })
    }

    /// An unnumbered uplink may be intended, so this is only for a peer that the operator asks about.
    pub(super) fn unnumbered_uplink(&mut self, status: &PeerStatus) -> Option<String> {
        let endpoint = status
            .endpoint
            .filter(|path| path.remote.is_routable() && self.underlay.uses_kernel())?
            .remote
            .ip();
        let netlink = &mut self.setup.netlink;
        let link = netlink.route_to(endpoint, None, self.underlay.mark)?.link?;
        let is_on_link = |(on, it): &(u32, IpNet)| *on == link && it.addr().is_ipv4() == endpoint.is_ipv4();
        let name = netlink.link_at(link).ok()??.name;
        (!netlink.addresses().ok()?.iter().any(is_on_link)).then(|| {
            format!("the route to its endpoint {endpoint} leads out of {name}, which has no address of that IP version; unless that is intended, give it one")
        })
    }

    /// Names a prefix of the peer that the host routes out of another link, because of a route or rule that is not
    /// ours.
    pub(super) fn diverted_prefix(&mut self, tunnel: TunnelId) -> Option<String> {
        if self.is_bare() || self.config.interface.table != Table::Auto || self.link_state.index.is_none() {
            return None;
        }
        let is_routable = |it: &IpNet| it.prefix_len() == 0 || Address::from(it.addr()).is_routable();
        let prefixes: Vec<_> =
            self.tunnels.prefixes_of(tunnel).filter(is_routable).take(MAX_PREFIXES).collect();
        prefixes.into_iter().find_map(|prefix| {
            let address = match prefix {
                IpNet::V4(it) if it.prefix_len() == 0 => INTERNET.0.into(),
                IpNet::V6(it) if it.prefix_len() == 0 => INTERNET.1.into(),
                _ => prefix.hosts().next_back()?,
            };
            let route = self.setup.netlink.route_to(address, None, 0)?;
            let link = route.link.filter(|link| *link != self.setup.link)?;
            let name = self.setup.netlink.link_at(link).ok()??.name;
            (link != LOOPBACK_LINK).then(|| {
                format!(
                    "the host routes {prefix} out of {name}, and not into the tunnel; unless that is intended, find the \
                     route or rule with `ip route get {address}`"
                )
            })
        })
    }
}
