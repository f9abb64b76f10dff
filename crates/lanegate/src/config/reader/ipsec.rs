//! The checks on the `[IPsec]` sections.

use std::collections::HashSet;

use ipnet::IpNet;
use lanegate_packet::ip;

use super::peer::network_of;
use super::{KeyLine, Lines};
use crate::config::problem::Problems;
use crate::config::values::{self, Parsed};
use crate::config::{Config, IPsec, Interface, MAX_PEERS, MAX_PREFIXES};
use crate::ipsec::USUAL_UDP_PORT;

pub const MAX_SECTIONS: usize = 4096;
/// A section may have this many `AllowedIPs`, and as many `RoutedIPs`.
const MAX_NETWORKS: usize = 4096;
const NO_PORTS: &str = "Lanegate carries IPsec only on bypass ports; add a [Port], or leave the tunnel to the kernel's \
    own IPsec, with an xfrm interface that has this id";
const NO_WAY_FOR_IKE: &str = "the IKE daemon cannot use a DPDK port; give the port a HostLink";

pub fn add_networks(networks: &mut Vec<IpNet>, value: &str, line: &mut KeyLine) -> Parsed<()> {
    // The commas are counted first, so that a huge list is refused before it takes memory.
    let has_room = |networks: &[IpNet], more: usize| match networks.len() + more <= MAX_NETWORKS {
        true => Ok(()),
        false => Err(format!("the limit is {MAX_NETWORKS} prefixes for one tunnel")),
    };
    has_room(networks, value.matches(',').count())?;
    for prefix in values::list(value, values::prefix)? {
        let network = network_of(prefix, line);
        networks.extend((!networks.contains(&network)).then_some(network));
    }
    has_room(networks, 0)
}

pub fn check(config: &Config, interface_lines: &Lines, section_lines: &[Lines], problems: &mut Problems) {
    let Some(first) = section_lines.first() else { return };
    if !config.ports.iter().any(|port| port.mirrored_link().is_some()) {
        problems.error(first.header, if config.ports.is_empty() { NO_PORTS } else { NO_WAY_FOR_IKE });
    }
    let prefixes =
        config.prefixes().count() + config.ipsec.iter().map(|it| it.routed_ips.len()).sum::<usize>();
    if config.peers.len() + config.ipsec.len() > MAX_PEERS || prefixes > MAX_PREFIXES {
        let message = format!("the limits are {MAX_PEERS} peers and tunnels, and {MAX_PREFIXES} prefixes");
        problems.error(first.header, message);
    }
    if config.interface.nat.forwards.iter().any(|it| (it.protocol, it.port) == (ip::UDP, USUAL_UDP_PORT)) {
        let message = format!("the [IPsec] tunnels need UDP port {USUAL_UDP_PORT}; forward another");
        problems.error(interface_lines.of(Interface::Forward), message);
    }
    let mut ids = HashSet::new();
    let mut taken: HashSet<_> = config.peers.iter().flat_map(|peer| &peer.allowed_ips).collect();
    for (section, lines) in config.ipsec.iter().zip(section_lines) {
        if !lines.keys.contains_key(IPsec::InterfaceId) {
            let advice = "add a line like `InterfaceId = 42`, with the IKE daemon's if_id_in and if_id_out";
            problems.error(lines.header, format!("this tunnel has no InterfaceId; {advice}"));
        } else if !ids.insert(section.interface_id) && section.interface_id != 0 {
            problems.error(
                lines.of(IPsec::InterfaceId),
                "another [IPsec] section has this id; give each its own",
            );
        }
        for prefix in section.allowed_ips.iter().filter(|prefix| !taken.insert(prefix)) {
            let advice = "keep it in one, or put it in the RoutedIPs of both";
            problems
                .error(lines.of(IPsec::AllowedIPs), format!("another tunnel or peer has {prefix}; {advice}"));
        }
    }
}
