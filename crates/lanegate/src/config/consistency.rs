//! Faults that no single line shows.

use std::collections::HashSet;

use ipnet::IpNet;
use lanegate_engine::Architecture;
use lanegate_packet::Address;
use lanegate_packet::ip::{self, V6_MIN_MTU};
use lanegate_router::{Forward, MAX_NAT_ADDRESSES, PortConfig};

use super::keys::Key;
use super::problem::Problems;
use super::reader::Lines;
use super::{Config, Driver, Hook, Interface, Port, Stage};
use crate::link_name::LinkName;

const FIREWALL_COMMANDS: [&str; 7] =
    ["iptables", "ip6tables", "nft", "ufw", "firewall-cmd", "ebtables", "shorewall"];

pub fn check(config: &Config, interface_lines: &Lines, port_lines: &[Lines], problems: &mut Problems) {
    let interface = &config.interface;
    let has_v6 = |addresses: &[IpNet]| addresses.iter().any(|address| address.addr().is_ipv6());
    let too_small =
        format!("IPv6 needs an MTU of at least {V6_MIN_MTU}; raise it, or remove the IPv6 addresses");
    if interface.mtu.is_some_and(|mtu| usize::from(mtu) < V6_MIN_MTU) && has_v6(&interface.addresses) {
        problems.error(interface_lines.of(Key::MTU), &too_small);
    }
    if !interface.private_key.is_set() && interface.hooks.is_empty() {
        let line = interface_lines.of(Key::PrivateKey).max(1);
        problems.warn(line, "there is no PrivateKey, so no peer can connect until `wg set` gives one");
    }
    if let Some(hook) = interface.hooks.iter().find(|hook| runs_firewall(hook))
        && (!config.ports.is_empty() || interface.relays)
        && !interface.bypasses_firewall
    {
        let key = match hook.stage {
            Stage::PreUp => Key::PreUp,
            Stage::PostUp => Key::PostUp,
            Stage::PreDown => Key::PreDown,
            Stage::PostDown => Key::PostDown,
        };
        problems.error(
            interface_lines.of(key),
            "a hook sets firewall rules, but relayed packets and those on bypass ports never meet the host's firewall; if you \
             do not rely on those rules for them, add `HostFirewall = bypass` to [Interface]",
        );
    }

    if interface.architecture == Some(Architecture::Single) && interface.threads.is_some_and(|it| it > 1) {
        problems.error(
            interface_lines.of(Key::Threads),
            "`single` has one thread; remove this line, or Architecture",
        );
    }

    if !interface.failover_addresses.is_empty() && config.ports.iter().any(|port| port.router().is_some()) {
        problems.error(
            interface_lines.of(Key::FailoverAddress),
            "an address cannot move to a DPDK port; use the kernel path or XDP ports, or remove this line",
        );
    }

    let (mut names, mut devices, mut addresses) = (HashSet::new(), HashSet::new(), HashSet::new());
    let mut links = HashSet::new();
    check_nat(config, interface_lines, problems);
    addresses.extend(interface.addresses.iter().map(IpNet::addr));
    for (port, lines) in config.ports.iter().zip(port_lines) {
        if !names.insert(&port.name) {
            problems.error(lines.of(Key::Name), "another port has this name; give each its own");
        }
        let (device, router) = match &port.driver {
            Driver::Dpdk { device, router, .. } => (device, router),
            Driver::Xdp { link, .. } => {
                if !links.insert(link) {
                    problems
                        .error(lines.of(Key::Device), format!("another port has the link {link}; keep one"));
                }
                continue;
            }
        };
        let is_spelled_otherwise = |other: &Port| matches!(&other.driver, Driver::Dpdk { device: it, .. } if it.name() == device.name() && it != device);
        if !devices.insert((device.name(), router.vlan)) || config.ports.iter().any(is_spelled_otherwise) {
            let cure = "to share it, write it the same in both and give each its own VLAN";
            problems.error(
                lines.of(Key::Device),
                format!("another port has the device {}; {cure}", device.name()),
            );
        }
        for ip in router.addresses.iter().map(IpNet::addr) {
            if !Address::from(ip).is_unicast() {
                problems.error(lines.of(Key::Address), format!("{ip} cannot be a port's address"));
            } else if !addresses.insert(ip) {
                problems.error(
                    lines.of(Key::Address),
                    format!("{ip} is in use twice; give each link its own address"),
                );
            }
        }
        if router.mtu < V6_MIN_MTU && has_v6(&router.addresses) {
            problems.error(lines.of(Key::MTU), &too_small);
        }
        check_gateways(router, lines, problems);
    }
}

fn check_nat(config: &Config, lines: &Lines, problems: &mut Problems) {
    let Interface { nat, listen_port, listen_tcp, .. } = &config.interface;
    let Some(exit) = &nat.exit else {
        let used = [
            (Key::NATAddress, !nat.addresses.is_empty()),
            (Key::NATPorts, nat.ports.is_some()),
            (Key::Forward, !nat.forwards.is_empty()),
        ];
        for (key, _) in used.into_iter().filter(|(_, is_used)| *is_used) {
            problems.error(lines.of(key), format!("{} needs NAT; add a line like `NAT = eth0`", key.name()));
        }
        return;
    };
    let port = config.nat_port().map(|(_, port)| port);
    if config.ports.is_empty() && exit.parse::<LinkName>().is_err() {
        problems.error(
            lines.of(Key::NAT),
            "this is not the name of one link; write the one by which peers leave, like eth0",
        );
    } else if !config.ports.is_empty() && port.is_none() {
        problems.error(
            lines.of(Key::NAT),
            "no [Port] has this name; write the Name of the port by which peers leave",
        );
    }
    let router = port.and_then(Port::router);
    // With a port, one address of its own may be added for the other IP version.
    let count: usize =
        nat.addresses.iter().map(|prefix| 1 << (prefix.max_prefix_len() - prefix.prefix_len())).sum();
    if count
        > MAX_NAT_ADDRESSES - usize::from(port.is_some() && router.is_none_or(|it| it.addresses.len() > 1))
    {
        problems.error(
            lines.of(Key::NATAddress),
            format!("the limit is {MAX_NAT_ADDRESSES} addresses, both IP versions together"),
        );
    }
    let mut routers = router.iter().flat_map(|it| &it.routes).filter_map(|route| route.via);
    if let Some(router) = routers.find(|router| nat.addresses.iter().any(|prefix| prefix.contains(router))) {
        problems.error(
            lines.of(Key::NATAddress),
            format!("this includes {router}, which is the next router's address"),
        );
    }
    let (mut ports, mut targets) = (HashSet::new(), HashSet::new());
    for &Forward { protocol, port: number, target } in &nat.forwards {
        let own = if protocol == ip::TCP { *listen_tcp } else { Some(*listen_port) };
        let mut outside = router.iter().flat_map(|it| &it.addresses).chain(&nat.addresses);
        let fault = if own == Some(number) {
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
        problems.error(lines.of(Key::Forward), fault);
    }
}

fn runs_firewall(hook: &Hook) -> bool {
    let command = String::from_utf8_lossy(&hook.command);
    let is_firewall = |word: &str| {
        FIREWALL_COMMANDS
            .iter()
            .any(|name| word.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('-')))
    };
    command.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-').any(is_firewall)
}

fn check_gateways(router: &PortConfig, lines: &Lines, problems: &mut Problems) {
    let mut prefixes = HashSet::new();
    for route in &router.routes {
        let line = lines.of(if route.prefix.prefix_len() == 0 { Key::Gateway } else { Key::Route });
        if !prefixes.insert(route.prefix) {
            problems.error(line, format!("this port has two routes to {}; keep one", route.prefix));
        }
        let Some(via) = route.via else { continue };
        let mut ours = router.addresses.iter().filter(|address| address.addr().is_ipv4() == via.is_ipv4());
        // A lone address has no subnet, and then any gateway is taken to be on the link.
        let reaches = |subnet: &IpNet| {
            subnet.contains(&via)
                || subnet.prefix_len() == subnet.max_prefix_len()
                || Address::from(via).is_link_local()
        };
        if ours.clone().any(|address| address.addr() == via) {
            problems.error(line, format!("{via} is the port's own address; write the next router's"));
        } else if !ours.any(reaches) {
            problems.error(
                line,
                format!("{via} is in none of this port's subnets; correct it, or the port's Address"),
            );
        }
    }
}
