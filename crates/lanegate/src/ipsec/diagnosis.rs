//! Why an IPsec tunnel is down. Each text is a sentence with the cause and, after a semicolon, the cure.

use super::tunnel::{MAX_POLICIES, MAX_SAS, TunnelView};
use super::xfrm::messages::Direction;

pub fn link_has_id(name: &str, interface_id: u32) -> String {
    format!(
        "the xfrm interface {name} has the InterfaceId {interface_id}, so the kernel would send under the same keys; \
         run `ip link delete {name}`, or choose another id"
    )
}

impl TunnelView<'_> {
    pub fn conflict(self) -> Option<String> {
        self.tunnel.kernel_link.as_ref().map(|name| link_has_id(name, self.interface_id))
    }

    /// What the IKE daemon has installed, and Lanegate does not carry. Other SAs of the tunnel may work.
    pub fn refusal(self) -> Option<String> {
        let of_policies = self.tunnel.policies.values().filter_map(|policy| policy.template.as_ref().err());
        let of_sas = self.outbound_sas().chain(self.inbound_sas()).filter_map(|it| it.sa.keys.as_ref().err());
        let our_port = self.follower.udp_port();
        let other_port = self.local_ports().find(|port| *port != our_port).map(|port| {
            format!(
                "its SA has the local UDP port {port}, and others have {our_port}; give all tunnels one port"
            )
        });
        let overfull = self.tunnel.is_overfull.then(|| {
            format!("it has more than {MAX_SAS} SAs or {MAX_POLICIES} policies; divide them among several [IPsec] \
                 sections, and restart")
        });
        of_policies.chain(of_sas).next().cloned().or(other_port).or(overfull)
    }

    /// For a tunnel that cannot carry packets both ways.
    pub fn explain(self) -> String {
        let id = self.interface_id;
        let has_policy =
            [Direction::In, Direction::Out].map(|direction| self.policies(direction).next().is_some());
        self.conflict().or_else(|| self.refusal()).unwrap_or_else(|| match has_policy {
            [false, false] => format!(
                "the IKE daemon has installed nothing with the interface id {id}; check that it runs, that the \
                 connection has if_id_in and if_id_out = {id}, and `swanctl --list-sas`"
            ),
            [false, true] | [true, false] => {
                format!("only one direction has the interface id {id}; set both if_id_in and if_id_out to it")
            }
            _ if self.stale_sas().next().is_some() => "its SAs are from before this gateway carried it, so the IKE \
                daemon is asked for new ones; if none come, check that the daemon runs, and see its log"
                .into(),
            _ => "it has no SA, and each packet for it asks the IKE daemon for one; if none comes, see the daemon's log".into(),
        })
    }
}
