//! NAT on the kernel path: forwarding, and an nftables table of our own.
//!
//! For each setting that a gateway turned on, its table has an empty chain of that name. A later gateway
//! takes the chain over, so the last one to go turns the setting off, unless other rules depend on it.

use std::fmt::Write;
use std::fs;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use lanegate_router::Forward;
use serde::{Deserialize, Serialize};

use super::firewall::table_name;
use super::tool;
use crate::config::role_values::{protocol_name, show_range};
use crate::link_name::LinkName;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KernelNat {
    /// Spelled like a link's name, so it is safe in a rule.
    pub exit: String,
    pub addresses: Vec<IpAddr>,
    pub ports: Option<RangeInclusive<u16>>,
    pub forwards: Vec<Forward>,
    pub tunnel_addresses: Vec<IpAddr>,
    pub has_v4: bool,
    pub has_v6: bool,
}

struct Setting {
    chain: &'static str,
    path: String,
    /// What it is before we change it, and after.
    values: [&'static str; 2],
}

impl Setting {
    fn is(&self, value: &str) -> bool {
        fs::read_to_string(&self.path).is_ok_and(|text| text.trim() == value)
    }

    fn is_marked_in(&self, rules: &str) -> bool {
        rules.contains(&format!("chain {} {{", self.chain))
    }
}

fn family(is_v4: bool) -> (&'static str, &'static str) {
    if is_v4 { ("ipv4", "ip") } else { ("ipv6", "ip6") }
}

fn nft(script: &str) -> Result<String> {
    tool::run("nft", &["-f", "-"], script)
}

/// Those of nftables, and those of iptables in either of its forms.
fn all_rules() -> String {
    let saved =
        ["iptables-save", "ip6tables-save"].map(|program| tool::run(program, &[], "").unwrap_or_default());
    nft("list ruleset\n").unwrap_or_default() + &saved.concat()
}

impl KernelNat {
    fn settings(&self) -> Vec<Setting> {
        let setting =
            |chain, path: &str, values| Setting { chain, path: format!("/proc/sys/net/{path}"), values };
        let v4 = [setting("turned_on_ipv4_forwarding", "ipv4/ip_forward", ["0", "1"])];
        let v6 = [
            // A host that forwards ignores its router's advertisements otherwise, and loses its default route.
            setting("raised_accept_ra", &format!("ipv6/conf/{}/accept_ra", self.exit), ["1", "2"]),
            setting("turned_on_ipv6_forwarding", "ipv6/conf/all/forwarding", ["0", "1"]),
        ];
        let is_v6_forwarded = v6[1].is("1") && !v6[0].is("2");
        let v6 = v6.into_iter().skip(usize::from(is_v6_forwarded));
        v4.into_iter().filter(|_| self.has_v4).chain(v6.filter(|_| self.has_v6)).collect()
    }

    fn source_rules(&self, link: &LinkName, is_v4: bool) -> String {
        let (version, ip) = family(is_v4);
        let leaving = format!("iifname \"{link}\" oifname \"{}\" meta nfproto {version}", self.exit);
        let addresses: Vec<_> = self.addresses.iter().filter(|address| address.is_ipv4() == is_v4).collect();
        let ports = self.ports.as_ref().map(show_range);
        let mut rules = String::new();
        let mut add = |condition: &str, plain: String, with_ports: &dyn Fn(&str) -> String| {
            let with_ports =
                ports.iter().map(|ports| format!("meta l4proto {{ tcp, udp }} {}", with_ports(ports)));
            rules.extend(with_ports.chain([plain]).map(|action| format!("{leaving} {condition} {action}\n")));
        };
        if addresses.is_empty() {
            add("", "masquerade".into(), &|ports| format!("masquerade to :{ports}"));
        }
        for (at, address) in addresses.iter().enumerate() {
            // All of a host's connections use one address.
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
                let inside = self
                    .tunnel_addresses
                    .iter()
                    .filter(of_version)
                    .map(|address| format!("{ip} daddr != {address} "));
                format!("meta nfproto {version} {}fib daddr type local", inside.collect::<String>())
            }
        };
        let (exit, protocol) = (&self.exit, protocol_name(*protocol));
        format!(
            "iifname {{ \"{exit}\", \"{link}\" }} {destination} {protocol} dport {port} dnat {ip} to {target}\n"
        )
    }

    fn table(&self, link: &LinkName, ours: &[&Setting]) -> Result<String> {
        let (exit, name) = (&self.exit, table_name(link));
        let mut table = format!("table inet {name}\ndelete table inet {name}\ntable inet {name} {{\n");
        writeln!(table, "chain inbound {{\ntype nat hook prerouting priority dstnat")?;
        table.extend(self.forwards.iter().map(|forward| self.forward_rule(link, forward)));
        writeln!(table, "}}\nchain outbound {{\ntype nat hook postrouting priority srcnat")?;
        table.extend([true, false].map(|is_v4| self.source_rules(link, is_v4)));
        writeln!(table, "iifname \"{link}\" oifname \"{link}\" ct status dnat masquerade")?;
        writeln!(table, "}}\nchain guard {{\ntype filter hook forward priority filter")?;
        // What conntrack cannot place would leave untranslated.
        writeln!(table, "iifname \"{link}\" oifname \"{exit}\" ct state invalid drop")?;
        writeln!(
            table,
            "iifname \"{exit}\" ct state established,related accept\niifname \"{exit}\" ct status dnat accept"
        )?;
        writeln!(table, "iifname \"{exit}\" oifname \"{link}\" drop")?;
        // A host that did not forward before must not become a router for those outside.
        for version in
            ["ipv4", "ipv6"].into_iter().filter(|version| ours.iter().any(|it| it.chain.contains(version)))
        {
            writeln!(table, "iifname \"{exit}\" meta nfproto {version} drop")?;
        }
        table += "}\n";
        table.extend(ours.iter().map(|setting| format!("chain {} {{\n}}\n", setting.chain)));
        Ok(table + "}\n")
    }

    pub fn install(&self, link: &LinkName) -> Result<()> {
        ensure!(tool::find("nft").is_some(), "`nft` is not installed; install nftables");
        let (existing, settings) = (nft("list ruleset\n")?, self.settings());
        let ours: Vec<_> =
            settings.iter().filter(|it| it.is(it.values[0]) || it.is_marked_in(&existing)).collect();
        nft(&self.table(link, &ours)?)?;
        let turned_on = ours.iter().filter(|it| !it.is(it.values[1])).try_for_each(
            |Setting { path, values: [_, value], .. }| {
                let name = path.trim_start_matches("/proc/sys/").replace('/', ".");
                fs::write(path, value).with_context(|| {
                    format!("cannot write {path}; in a container, start it with `--sysctl {name}={value}`")
                })
            },
        );
        turned_on.inspect_err(|_| drop(self.remove(link)))
    }

    pub fn remove(&self, link: &LinkName) -> Result<()> {
        let name = table_name(link);
        let Ok(own_table) = nft(&format!("list table inet {name}\n")) else { return Ok(()) };
        let others = all_rules().replace(&own_table, "");
        let is_needed = ["hook forward", "masquerade", "snat ", "dnat ", "-A FORWARD", "-j MASQUERADE"]
            .iter()
            .any(|it| others.contains(it));
        // Forwarding goes first, as the guard goes with the table.
        let everything = Self { has_v4: true, has_v6: true, ..self.clone() };
        for setting in
            everything.settings().iter().rev().filter(|it| it.is_marked_in(&own_table) && !is_needed)
        {
            if setting.is(setting.values[1]) {
                fs::write(&setting.path, setting.values[0])?;
            }
        }
        nft(&format!("delete table inet {name}\n")).map(drop)
    }
}

/// How to let the tunnel's packets through, if another table drops what is forwarded.
pub fn obstacle(link: &LinkName) -> Option<String> {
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
    let cure = match dropping {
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
        "another firewall table drops forwarded packets, so peers cannot get out; run this, or make it a PostUp line: {cure}"
    ))
}
