//! NAT on the kernel path: forwarding, and an nftables table of our own.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use anyhow::Result;
use lanegate_router::Forward;
use serde::{Deserialize, Serialize};

use super::firewall::{nft_removal, table_name};
use super::nat_links::{CHAINS, NatLinks};
use super::ruleset;
use super::sysctl::Sysctl;
use super::tool::{self, nft};
use crate::config::nat_and_policy::{protocol_name, show_range};
use crate::link_name::LinkName;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KernelNat {
    /// The link by which packets leave. It has passed the check of a link's name, so it is safe in a rule.
    pub exit: String,
    /// The other uplinks, each of which translates to its own address. `addresses` and `forwards` are for `exit`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub further_exits: Vec<String>,
    pub addresses: Vec<IpAddr>,
    pub ports: Option<RangeInclusive<u16>>,
    pub forwards: Vec<Forward>,
    pub tunnel_addresses: Vec<IpAddr>,
    pub has_v4: bool,
    pub has_v6: bool,
}

fn family(is_v4: bool) -> (&'static str, &'static str) {
    if is_v4 { ("ipv4", "ip") } else { ("ipv6", "ip6") }
}

impl KernelNat {
    fn exits(&self) -> impl Iterator<Item = String> {
        [self.exit.clone()].into_iter().chain(self.further_exits.clone())
    }

    fn forwarding(&self) -> impl Iterator<Item = Sysctl> {
        let versions =
            [(true, self.has_v4), (false, self.has_v6)].into_iter().filter(|(_, is_used)| *is_used);
        versions.map(|(is_v4, _)| Sysctl::Forwarding { is_v4 })
    }

    /// The sysctls that must stay on. `listing` is our table, which says whether IPv6 forwarding is our doing.
    pub fn needed_sysctls(&self, link: &LinkName, listing: &str) -> Vec<Sysctl> {
        let links = [link.to_string()].into_iter().chain(self.exits()).filter(|_| self.has_v4);
        let accepts = Sysctl::marked_in(listing).contains(&Sysctl::Forwarding { is_v4: false });
        self.exits()
            .filter(|_| accepts)
            .map(|link| Sysctl::AcceptAdvertisements { link })
            .chain(self.forwarding())
            .chain(links.map(|link| Sysctl::LinkForwarding { link }))
            .collect()
    }

    /// The sysctls that other gateways have turned on, and those that this one must turn on.
    fn sysctls(&self, rules: &str) -> BTreeSet<Sysctl> {
        let mut ours = Sysctl::marked_in(rules);
        ours.extend(self.forwarding().filter(|it| it.is_set_to(false)));
        if ours.contains(&Sysctl::Forwarding { is_v4: false }) {
            let accept = self.exits().map(|link| Sysctl::AcceptAdvertisements { link });
            ours.extend(accept.filter(|it| it.is_set_to(false)));
        }
        ours
    }

    fn source_rules(&self, link: &LinkName, exit: &str, is_v4: bool) -> String {
        let (version, ip) = family(is_v4);
        let leaving = format!("iifname \"{link}\" oifname \"{exit}\" meta nfproto {version}");
        let addresses: Vec<_> =
            self.addresses.iter().filter(|it| it.is_ipv4() == is_v4 && exit == self.exit).collect();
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
        let [other_uplinks, other_tunnels] = CHAINS;
        let exits = self.exits().map(|exit| format!("\"{exit}\"")).collect::<Vec<_>>().join(", ");
        let exits = if self.further_exits.is_empty() { exits } else { format!("{{ {exits} }}") };
        let mut table = format!("{}table inet {} {{\n", nft_removal("inet", link), table_name(link));
        writeln!(table, "chain {other_uplinks} {{\n}}\nchain {other_tunnels} {{\n}}")?;
        writeln!(table, "chain inbound {{\ntype nat hook prerouting priority dstnat")?;
        table.extend(self.forwards.iter().map(|forward| self.forward_rule(link, forward)));
        writeln!(table, "}}\nchain outbound {{\ntype nat hook postrouting priority srcnat")?;
        table.extend(
            self.exits().flat_map(|exit| [true, false].map(|is_v4| self.source_rules(link, &exit, is_v4))),
        );
        writeln!(table, "iifname \"{link}\" oifname \"{link}\" ct status dnat masquerade")?;
        // This chain runs after every table's NAT, so that no packet leaves for the internet with a peer's address.
        writeln!(table, "}}\nchain untranslated {{\ntype filter hook postrouting priority srcnat + 10")?;
        writeln!(table, "iifname != \"{link}\" accept\nct direction original ct status snat accept")?;
        writeln!(table, "ct direction reply ct status dnat accept")?;
        writeln!(table, "oifname {exits} drop\njump {other_uplinks}")?;
        writeln!(table, "}}\nchain guard {{\ntype filter hook forward priority filter")?;
        writeln!(table, "iifname {exits} ct state established,related accept")?;
        writeln!(table, "iifname {exits} ct status dnat accept")?;
        writeln!(table, "iifname {exits} oifname \"{link}\" drop")?;
        // A host that did not forward before must not become a router for hosts on the NAT's link. But its operator may
        // have meant to turn forwarding on for another tunnel, and we cannot see that once it is on.
        writeln!(table, "jump {other_tunnels}")?;
        for is_v4 in [true, false].into_iter().filter(|&is_v4| ours.contains(&Sysctl::Forwarding { is_v4 })) {
            let (version, _) = family(is_v4);
            writeln!(table, "iifname {exits} meta nfproto {version} drop")?;
        }
        table += "}\n";
        table.extend(ours.iter().filter_map(Sysctl::chain).map(|chain| format!("chain {chain} {{\n}}\n")));
        Ok(table + "}\n")
    }

    /// `earlier` is the listing of the table that this one replaces, which a firewall reload may have removed already.
    pub fn install(&self, link: &LinkName, earlier: &str, links: &NatLinks) -> Result<()> {
        tool::find_nft()?;
        let ours = self.sysctls(&(nft("list chains inet\n")? + earlier));
        nft(&(self.table(link, &ours)? + &links.script(link)))?;
        ours.iter().try_for_each(|sysctl| sysctl.set_to(true))
    }

    /// Loads the table again from its `listing`.
    pub fn restore(&self, link: &LinkName, listing: &str, links: &NatLinks) -> Result<()> {
        nft(&(nft_removal("inet", link) + listing + &links.script(link))).map(drop)
    }

    /// `listing` is the table as it should be, if we know that. `other_tunnels` are the host's other WireGuard links.
    pub fn remove(&self, link: &LinkName, listing: &str, other_tunnels: &BTreeSet<String>) -> Result<()> {
        self.replace_table(link, listing, other_tunnels, "")
    }

    /// As [`Self::remove`], but a table stays that translates no new connection.
    pub fn suspend(&self, link: &LinkName, listing: &str, other_tunnels: &BTreeSet<String>) -> Result<()> {
        // The kernel translates known connections while there is any NAT chain, and any rule that tracks them.
        let chain = "chain suspended {\ntype nat hook postrouting priority srcnat\nct status snat accept\n}";
        self.replace_table(
            link,
            listing,
            other_tunnels,
            &format!("table inet {} {{\n{chain}\n}}\n", table_name(link)),
        )
    }

    /// Undoes the sysctls, and then runs `script` in one transaction with the table's removal.
    fn replace_table(
        &self,
        link: &LinkName,
        listing: &str,
        other_tunnels: &BTreeSet<String>,
        script: &str,
    ) -> Result<()> {
        let own_table = ruleset::list_table("inet", &table_name(link)).unwrap_or_default();
        let ours = Sysctl::marked_in(&(own_table.clone() + listing));
        // Turn forwarding off before deleting the table, whose `guard` chain limits what is forwarded.
        if !ours.is_empty() {
            if ruleset::depends_on_forwarding(&ruleset::list_all().replace(&own_table, "")) {
                tracing::info!("forwarding stays on, as other firewall rules depend on it");
            } else if let Some(other) = other_tunnels.first() {
                tracing::info!("forwarding stays on, as the tunnel {other} may depend on it");
            } else {
                ours.iter().rev().try_for_each(|sysctl| sysctl.set_to(false))?;
            }
        }
        if own_table.is_empty() { Ok(()) } else { nft(&(nft_removal("inet", link) + script)).map(drop) }
    }
}
