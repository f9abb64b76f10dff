//! NAT on the kernel path: forwarding, and an nftables table of our own.
//!
//! For each sysctl that a gateway has turned on, its table has an empty chain named after it. A later gateway
//! copies those chains, so the last one to go turns the sysctl off, unless other rules depend on it.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use lanegate_router::Forward;
use serde::{Deserialize, Serialize};

use super::firewall::table_name;
use super::tool::{self, nft};
use crate::config::nat_and_policy::{protocol_name, show_range};
use crate::link_name::LinkName;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KernelNat {
    /// The link by which packets leave. It has passed the check of a link's name, so it is safe in a rule.
    pub exit: String,
    pub addresses: Vec<IpAddr>,
    pub ports: Option<RangeInclusive<u16>>,
    pub forwards: Vec<Forward>,
    pub tunnel_addresses: Vec<IpAddr>,
    pub has_v4: bool,
    pub has_v6: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Sysctl {
    /// `accept_ra = 2`. Without it, a host that forwards ignores router advertisements and loses its default route.
    AcceptAdvertisements {
        link: String,
    },
    Forwarding {
        is_v4: bool,
    },
}

impl Sysctl {
    /// The sysctl's file, and its values before we change it and after.
    fn describe(&self) -> (String, [&'static str; 2]) {
        match self {
            Self::AcceptAdvertisements { link } => {
                (format!("/proc/sys/net/ipv6/conf/{link}/accept_ra"), ["1", "2"])
            }
            Self::Forwarding { is_v4: true } => ("/proc/sys/net/ipv4/ip_forward".into(), ["0", "1"]),
            Self::Forwarding { is_v4: false } => {
                ("/proc/sys/net/ipv6/conf/all/forwarding".into(), ["0", "1"])
            }
        }
    }

    fn is_set_to(&self, on: bool) -> bool {
        let (path, values) = self.describe();
        fs::read_to_string(path).is_ok_and(|text| text.trim() == values[usize::from(on)])
    }

    fn set_to(&self, on: bool) -> Result<()> {
        let (path, values) = self.describe();
        let (name, value) =
            (path.trim_start_matches("/proc/sys/").replace('/', "."), values[usize::from(on)]);
        let written = if self.is_set_to(!on) { fs::write(&path, value) } else { Ok(()) };
        written.with_context(|| {
            format!("cannot write {path}; in a container, start it with `--sysctl {name}={value}`")
        })
    }

    fn chain(&self) -> String {
        match self {
            Self::AcceptAdvertisements { link } => format!("turned_on_accept_ra_{}", hex::encode(link)),
            Self::Forwarding { is_v4 } => format!("turned_on_{}", family(*is_v4).0),
        }
    }

    fn marked_in(rules: &str) -> BTreeSet<Self> {
        let sysctl = |line: &str| match line.trim().strip_prefix("chain turned_on_")?.strip_suffix(" {")? {
            version @ ("ipv4" | "ipv6") => Some(Self::Forwarding { is_v4: version == "ipv4" }),
            other => {
                let link = String::from_utf8(hex::decode(other.strip_prefix("accept_ra_")?).ok()?).ok()?;
                link.parse::<LinkName>().is_ok().then_some(Self::AcceptAdvertisements { link })
            }
        };
        rules.lines().filter_map(sysctl).collect()
    }
}

/// Whether these firewall rules need forwarding. An empty forward chain, as many hosts have by default, does not.
fn depend_on_forwarding(rules: &str) -> bool {
    let lines: Vec<_> = rules.lines().map(str::trim).collect();
    lines.windows(2).any(|pair| pair[0].contains("hook forward") && pair[1] != "}")
        || ["masquerade", "snat ", "dnat ", "-A FORWARD", "-j MASQUERADE"].iter().any(|it| rules.contains(it))
}

fn family(is_v4: bool) -> (&'static str, &'static str) {
    if is_v4 { ("ipv4", "ip") } else { ("ipv6", "ip6") }
}

/// The host's firewall rules as text: those of nftables, and those of iptables with either back end.
fn all_rules() -> String {
    let saved =
        ["iptables-save", "ip6tables-save"].map(|program| tool::run(program, &[], "").unwrap_or_default());
    nft("list ruleset\n").unwrap_or_default() + &saved.concat()
}

impl KernelNat {
    /// The sysctls that other gateways have turned on, and those that this one must turn on.
    fn sysctls(&self, rules: &str) -> BTreeSet<Sysctl> {
        let mut ours = Sysctl::marked_in(rules);
        let versions =
            [(true, self.has_v4), (false, self.has_v6)].into_iter().filter(|(_, is_used)| *is_used);
        ours.extend(versions.map(|(is_v4, _)| Sysctl::Forwarding { is_v4 }).filter(|it| it.is_set_to(false)));
        if ours.contains(&Sysctl::Forwarding { is_v4: false }) {
            let accept = Sysctl::AcceptAdvertisements { link: self.exit.clone() };
            ours.extend(accept.is_set_to(false).then_some(accept));
        }
        ours
    }

    fn source_rules(&self, link: &LinkName, is_v4: bool) -> String {
        let (version, ip) = family(is_v4);
        let leaving = format!("iifname \"{link}\" oifname \"{}\" meta nfproto {version}", self.exit);
        let addresses: Vec<_> = self.addresses.iter().filter(|address| address.is_ipv4() == is_v4).collect();
        let ports = self.ports.as_ref().map(show_range);
        let mut rules = String::new();
        let mut add = |condition: &str, action: String, with_ports: &dyn Fn(&str) -> String| {
            let with_ports =
                ports.iter().map(|ports| format!("meta l4proto {{ tcp, udp }} {}", with_ports(ports)));
            rules
                .extend(with_ports.chain([action]).map(|action| format!("{leaving} {condition} {action}\n")));
        };
        if addresses.is_empty() {
            add("", "masquerade".into(), &|ports| format!("masquerade to :{ports}"));
        }
        for (at, address) in addresses.iter().enumerate() {
            // Hash the source address, so that all connections of one inner host get the same NAT address.
            let share = if addresses.len() > 1 {
                format!("jhash {ip} saddr mod {} seed 1 == {at}", addresses.len())
            } else {
                String::new()
            };
            let bracketed = if is_v4 { address.to_string() } else { format!("[{address}]") };
            add(&share, format!("snat {ip} to {address}"), &|ports| {
                format!("snat {ip} to {bracketed}:{ports}")
            });
        }
        rules
    }

    fn forward_rule(&self, link: &LinkName, Forward { protocol, port, target }: &Forward) -> String {
        let (version, ip) = family(target.is_ipv4());
        let of_version = |address: &&IpAddr| address.is_ipv4() == target.is_ipv4();
        let destination = match self.addresses.iter().find(of_version) {
            Some(address) => format!("{ip} daddr {address}"),
            None => {
                let inside = self.tunnel_addresses.iter().filter(of_version);
                let inside = inside.map(|address| format!("{ip} daddr != {address} "));
                format!("meta nfproto {version} {}fib daddr type local", inside.collect::<String>())
            }
        };
        let (exit, protocol) = (&self.exit, protocol_name(*protocol));
        format!(
            "iifname {{ \"{exit}\", \"{link}\" }} {destination} {protocol} dport {port} dnat {ip} to {target}\n"
        )
    }

    fn table(&self, link: &LinkName, ours: &BTreeSet<Sysctl>) -> Result<String> {
        let (exit, name) = (&self.exit, table_name(link));
        let mut table = format!("table inet {name}\ndelete table inet {name}\ntable inet {name} {{\n");
        writeln!(table, "chain inbound {{\ntype nat hook prerouting priority dstnat")?;
        table.extend(self.forwards.iter().map(|forward| self.forward_rule(link, forward)));
        writeln!(table, "}}\nchain outbound {{\ntype nat hook postrouting priority srcnat")?;
        table.extend([true, false].map(|is_v4| self.source_rules(link, is_v4)));
        writeln!(table, "iifname \"{link}\" oifname \"{link}\" ct status dnat masquerade")?;
        writeln!(table, "}}\nchain guard {{\ntype filter hook forward priority filter")?;
        // A packet that conntrack cannot match to a flow would leave untranslated.
        writeln!(table, "iifname \"{link}\" oifname \"{exit}\" ct state invalid drop")?;
        writeln!(table, "iifname \"{exit}\" ct state established,related accept")?;
        writeln!(table, "iifname \"{exit}\" ct status dnat accept")?;
        writeln!(table, "iifname \"{exit}\" oifname \"{link}\" drop")?;
        // A host that did not forward before must not become a router for those outside.
        for is_v4 in [true, false].into_iter().filter(|&is_v4| ours.contains(&Sysctl::Forwarding { is_v4 })) {
            let (version, _) = family(is_v4);
            writeln!(table, "iifname \"{exit}\" meta nfproto {version} drop")?;
        }
        table += "}\n";
        table.extend(ours.iter().map(|sysctl| format!("chain {} {{\n}}\n", sysctl.chain())));
        Ok(table + "}\n")
    }

    pub fn install(&self, link: &LinkName) -> Result<()> {
        ensure!(tool::find("nft").is_some(), "`nft` is not installed; install nftables");
        let ours = self.sysctls(&nft("list ruleset\n")?);
        nft(&self.table(link, &ours)?)?;
        ours.iter().try_for_each(|sysctl| sysctl.set_to(true)).inspect_err(|_| drop(self.remove(link)))
    }

    pub fn remove(&self, link: &LinkName) -> Result<()> {
        let name = table_name(link);
        let Ok(own_table) = nft(&format!("list table inet {name}\n")) else { return Ok(()) };
        let ours = Sysctl::marked_in(&own_table);
        // Turn forwarding off before deleting the table, whose `guard` chain limits what is forwarded.
        if !depend_on_forwarding(&all_rules().replace(&own_table, "")) {
            ours.iter().rev().try_for_each(|sysctl| sysctl.set_to(false))?;
        } else if !ours.is_empty() {
            tracing::info!("forwarding stays on, as other firewall rules depend on it");
        }
        nft(&format!("delete table inet {name}\n")).map(drop)
    }
}

/// How to let the tunnel's packets through, if another table drops what is forwarded.
pub fn firewall_warning(link: &LinkName) -> Option<String> {
    let rules = all_rules();
    let is_accepted = |line: &str| {
        line.contains(link.as_str()) && (line.ends_with(" accept") || line.ends_with("-j ACCEPT"))
    };
    if rules.lines().any(is_accepted) {
        return None;
    }
    let (mut table, mut chain) = ("", "");
    let dropping = rules.lines().map(str::trim).find_map(|line| {
        let named = |word: &str| line.strip_prefix(word).and_then(|rest| rest.strip_suffix(" {"));
        (table, chain) = (named("table ").unwrap_or(table), named("chain ").unwrap_or(chain));
        (line.contains("hook forward") && line.contains("policy drop")).then_some((table, chain))
    });
    let fix = match dropping {
        Some((table, chain)) if chain != "FORWARD" => {
            format!(
                "nft 'insert rule {table} {chain} iifname \"{link}\" accept; insert rule {table} {chain} oifname \"{link}\" accept'"
            )
        }
        _ if dropping.is_some() || rules.contains(":FORWARD DROP") => {
            let chain = if rules.contains("DOCKER-USER") { "DOCKER-USER" } else { "FORWARD" };
            format!("iptables -I {chain} -i {link} -j ACCEPT; iptables -I {chain} -o {link} -j ACCEPT")
        }
        _ => return None,
    };
    Some(format!(
        "another firewall table drops forwarded packets, so peers cannot get out; run this, or make it a PostUp line: {fix}"
    ))
}
