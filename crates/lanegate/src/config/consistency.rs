//! Checks that span several keys or sections, and so run once the whole file is read.

use std::collections::HashSet;

use ipnet::IpNet;
use lanegate_engine::Architecture;
use lanegate_packet::Address;
use lanegate_packet::ip::{self, V6_MIN_MTU};
use lanegate_router::{Forward, MAX_NAT_ADDRESSES, PortConfig};

use super::problem::{Problems, complaint};
use super::reader::Lines;
use super::values::NO_TABLE;
use super::{Config, Driver, Hook, Interface, Port, Relay, Stage, Table};
use crate::link_name::LinkName;

/// Records an error at the line of one of the section's keys. The arguments are the key's name and the message.
type Report<'a> = &'a mut dyn FnMut(&str, &str);

const FIREWALL_COMMANDS: [&str; 7] =
    ["iptables", "ip6tables", "nft", "ufw", "firewall-cmd", "ebtables", "shorewall"];
const BYPASSED_FIREWALL: &str = "a hook sets firewall rules, but relayed packets and those on bypass ports never meet \
    the host's firewall; if you do not rely on those rules for them, add `HostFirewall = bypass` to [Interface]";

pub fn check(config: &Config, lines: &Lines, port_lines: &[Lines], problems: &mut Problems) {
    if !config.interface.private_key.is_set() && config.interface.hooks.is_empty() && !config.has_only_ipsec()
    {
        let line = lines.of(Interface::PrivateKey).max(1);
        problems.warn(line, "there is no PrivateKey, so no peer can connect until `wg set` gives one");
    }
    if config.interface.relay == Relay::Never && config.prefixes().any(|prefix| prefix.prefix_len() == 0) {
        let message = "a peer has a default route, so `never` refuses what the other peers send that way";
        problems.warn(lines.of(Interface::Relay), message);
    }
    let error: Report = &mut |key, message| problems.error(lines.of(key), message);
    check_interface(config, error);
    check_nat(config, error);
    check_pool(config, error);
    check_ports(config, port_lines, problems);
}

fn check_interface(Config { interface, ports, .. }: &Config, error: Report) {
    check_mtu(interface.mtu.map_or(V6_MIN_MTU, usize::from), &interface.addresses, error);
    let needs_confirmation =
        (interface.relay == Relay::On || !ports.is_empty()) && !interface.bypasses_firewall;
    if let Some(hook) = interface.hooks.iter().find(|hook| needs_confirmation && runs_firewall(hook)) {
        error(&format!("{:?}", hook.stage), BYPASSED_FIREWALL);
    }
    if let Table::Unknown(name) = &interface.table
        && interface.commands(Stage::PreUp).next().is_none()
    {
        error(Interface::Table, &complaint(name, NO_TABLE));
    }
    if interface.audits_flows && interface.audit_log.is_none() {
        error(
            Interface::AuditFlows,
            "this needs a log; add a line like `AuditLog = /var/log/lanegate/wg0.jsonl`",
        );
    }
    if interface.architecture == Some(Architecture::Single) && interface.threads.is_some_and(|it| it > 1) {
        error(Interface::Threads, "`single` has one thread; remove this line, or Architecture");
    }
    if !interface.failover_addresses.is_empty() && ports.iter().any(|port| port.static_router().is_some()) {
        let advice = "give each a HostLink, or remove this line";
        error(Interface::FailoverAddress, &format!("an address cannot move to a DPDK port; {advice}"));
    }
}

fn check_pool(config @ Config { interface, .. }: &Config, error: Report) {
    if !interface.service_addresses.is_empty() {
        if !interface.failover_addresses.is_empty() {
            error(
                Interface::ServiceAddress,
                "a node of a pool is no standby; remove this line, or FailoverAddress",
            );
        }
        if interface.listen_port == 0 && !config.has_only_ipsec() {
            error(Interface::ServiceAddress, "all nodes must listen on one UDP port; add a ListenPort");
        }
    }
    let mut inside = interface.addresses.iter().map(|address| address.addr());
    if let Some(address) = inside.find(|address| interface.service_addresses.contains(address)) {
        error(
            Interface::ServiceAddress,
            &format!("{address} is an Address inside the tunnel; choose another"),
        );
    }
    // The kernel routes by its own three tables, and by the one of a full tunnel, which has the mark's number.
    let is_in_use = |table| {
        matches!(table, 253..=255) || table == interface.fwmark || interface.table == Table::Id(table)
    };
    if interface.announce_table.is_some_and(is_in_use) {
        error(
            Interface::AnnounceTable,
            "packets are routed by this table; choose an unused one, such as 100",
        );
    }
}

fn runs_firewall(hook: &Hook) -> bool {
    let command = String::from_utf8_lossy(&hook.command);
    let words = command.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-');
    let mut suffixes = words.flat_map(|word| FIREWALL_COMMANDS.map(|name| word.strip_prefix(name))).flatten();
    suffixes.any(|suffix| suffix.is_empty() || suffix.starts_with('-'))
}

fn check_mtu(mtu: usize, addresses: &[IpNet], error: Report) {
    if mtu < V6_MIN_MTU && addresses.iter().any(|address| address.addr().is_ipv6()) {
        let advice = "raise it, or remove the IPv6 addresses";
        error(Interface::MTU, &format!("IPv6 needs an MTU of at least {V6_MIN_MTU}; {advice}"));
    }
}

fn check_nat(config: &Config, error: Report) {
    let Interface { nat, listen_port, listen_tcp, .. } = &config.interface;
    if nat.egress.is_none() {
        let used = [
            (Interface::NATAddress, !nat.addresses.is_empty()),
            (Interface::NATPorts, nat.ports.is_some()),
            (Interface::Forward, !nat.forwards.is_empty()),
        ];
        for (key, _) in used.into_iter().filter(|(_, is_used)| *is_used) {
            error(key, &format!("{key} needs NAT; add a line like `NAT = eth0`"));
        }
        return;
    }
    let (names, ports) = (config.nat_names(), config.nat_ports());
    if config.ports.is_empty() && names.iter().any(|name| name.parse::<LinkName>().is_err()) {
        error(
            Interface::NAT,
            "this is not the name of one link; write those by which peers leave, like eth0, eth1",
        );
    } else if !config.ports.is_empty() && ports.len() < names.len() {
        error(Interface::NAT, "no [Port] has this name; write the Name of the port by which peers leave");
    } else if names.iter().collect::<HashSet<_>>().len() < names.len() {
        error(Interface::NAT, "a name stands twice; keep one");
    } else if ports.len() > 1 && ports.iter().any(|(_, port)| port.mirrored_link().is_none()) {
        error(Interface::NAT, "the kernel's routes choose among uplinks; give each DPDK uplink a HostLink");
    }
    let router = ports.first().and_then(|(_, port)| port.static_router());
    // For an IP version that `NATAddress` lacks, NAT adds an address of its port, so leave room for those.
    let reserved = usize::from(!ports.is_empty() && router.is_none_or(|it| it.addresses.len() > 1))
        + 2 * ports.len().saturating_sub(1);
    let sizes = nat.addresses.iter().map(|prefix| 1 << (prefix.max_prefix_len() - prefix.prefix_len()));
    if sizes.sum::<usize>() + reserved > MAX_NAT_ADDRESSES {
        let message = format!("the limit is {MAX_NAT_ADDRESSES} addresses, both IP versions together");
        error(Interface::NATAddress, &message);
    }
    let mut next_hops = router.iter().flat_map(|it| &it.routes).filter_map(|route| route.via);
    if let Some(via) = next_hops.find(|via| nat.addresses.iter().any(|prefix| prefix.contains(via))) {
        error(Interface::NATAddress, &format!("this includes {via}, which is the next router's address"));
    }
    let (mut ports, mut targets) = (HashSet::new(), HashSet::new());
    for &Forward { protocol, port: number, target } in &nat.forwards {
        let own = if protocol == ip::TCP { *listen_tcp } else { Some(*listen_port) };
        let mut outside = router.iter().flat_map(|it| &it.addresses).chain(&nat.addresses);
        let message = if own == Some(number) {
            format!("the gateway itself listens on port {number}; forward another")
        } else if !ports.insert((protocol, number, target.is_ipv4())) {
            format!("port {number} is forwarded twice; keep one")
        } else if !targets.insert((protocol, target)) {
            format!("two ports lead to {target}, so its replies could be from either; keep one")
        } else if router.is_some() && !outside.any(|address| address.addr().is_ipv4() == target.is_ipv4()) {
            format!("the NAT has no address of the IP version of {target}")
        } else {
            continue;
        };
        error(Interface::Forward, &message);
    }
}

fn check_ports(config: &Config, port_lines: &[Lines], problems: &mut Problems) {
    let mut addresses: HashSet<_> = config.interface.addresses.iter().map(IpNet::addr).collect();
    for (at, (port, lines)) in config.ports.iter().zip(port_lines).enumerate() {
        let error: Report = &mut |key, message| problems.error(lines.of(key), message);
        let earlier = &config.ports[..at];
        if earlier.iter().any(|other| other.name == port.name) {
            error(Port::Name, "another port has this name; give each its own");
        }
        let mut earlier_links = earlier.iter().filter_map(Port::mirrored_link);
        if let Some(link) = earlier_links.find(|link| port.mirrored_link() == Some(link)) {
            let key = if port.host_link().is_some() { Port::HostLink } else { Port::Device };
            error(key, &format!("another port has the link {link}; keep one"));
        }
        let Driver::Dpdk { device, router, .. } = &port.driver else { continue };
        let conflicts = |(other_at, other): (usize, &Port)| {
            let Driver::Dpdk { device: theirs, router: other, .. } = &other.driver else { return false };
            theirs.name() == device.name() && (theirs != device || other_at < at && other.vlan == router.vlan)
        };
        if config.ports.iter().enumerate().any(conflicts) {
            let advice = "to share it, write it the same in both and give each its own VLAN";
            error(Port::Device, &format!("another port has the device {}; {advice}", device.name()));
        }
        for ip in router.addresses.iter().map(IpNet::addr) {
            if !Address::from(ip).is_unicast() {
                error(Port::Address, &format!("{ip} cannot be a port's address"));
            } else if !addresses.insert(ip) {
                error(Port::Address, &format!("{ip} is in use twice; give each link its own address"));
            }
        }
        check_mtu(router.mtu, &router.addresses, error);
        check_routes(router, error);
    }
}

fn check_routes(router: &PortConfig, error: Report) {
    let mut prefixes = HashSet::new();
    for route in &router.routes {
        let key = if route.prefix.prefix_len() == 0 { Port::Gateway } else { Port::Route };
        if !prefixes.insert(route.prefix) {
            error(key, &format!("this port has two routes to {}; keep one", route.prefix));
        }
        let Some(via) = route.via else { continue };
        let mut ours = router.addresses.iter().filter(|address| address.addr().is_ipv4() == via.is_ipv4());
        // A /32 or /128 address has no subnet, so with one, any next hop is taken to be directly attached.
        let reaches =
            |subnet: &IpNet| subnet.contains(&via) || subnet.prefix_len() == subnet.max_prefix_len();
        if ours.clone().any(|address| address.addr() == via) {
            error(key, &format!("{via} is the port's own address; write the next router's"));
        } else if !ours.any(|subnet| reaches(subnet) || Address::from(via).is_link_local()) {
            error(
                key,
                &format!("{via} is in none of this port's subnets; correct it, or the port's Address"),
            );
        }
    }
}
