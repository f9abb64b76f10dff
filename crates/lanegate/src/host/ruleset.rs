//! The host's firewall rules, as `nft` and `iptables-save` list them.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::tool;
use crate::link_name::LinkName;

/// One line of a chain: a rule, or the chain's own declaration.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FirewallRule {
    pub table: String,
    pub chain: String,
    pub text: String,
}

/// The rules of nftables, and those of iptables with either back end. Counters and the elements of sets are left out.
pub fn list_all() -> String {
    let saved =
        ["iptables-save", "ip6tables-save"].map(|program| tool::run(program, &[], "").unwrap_or_default());
    tool::run("nft", &["--stateless", "--terse", "list", "ruleset"], "").unwrap_or_default() + &saved.concat()
}

/// One nftables table, in a form that `nft` can load again. Fails if there is no such table.
pub fn list_table(family: &str, name: &str) -> Result<String> {
    tool::run("nft", &["--stateless", "list", "table", family, name], "")
}

/// Whether the legacy back end of iptables is in use, which sends no notification of a change.
pub fn uses_legacy_iptables() -> bool {
    let has_tables = |file| std::fs::read(file).is_ok_and(|names| !names.is_empty());
    has_tables("/proc/net/ip_tables_names") || has_tables("/proc/net/ip6_tables_names")
}

pub fn parse(listing: &str) -> BTreeSet<FirewallRule> {
    let (mut table, mut chain, mut rules) = ("", None, BTreeSet::new());
    for line in listing.lines().map(str::trim) {
        let named = |word: &str| line.strip_prefix(word).and_then(|rest| rest.strip_suffix(" {"));
        table = named("table ").or(line.strip_prefix('*')).unwrap_or(table);
        chain = named("chain ").or(chain).filter(|_| line != "}");
        let iptables_chain = line.strip_prefix("-A ").and_then(|rest| rest.split(' ').next());
        if let Some(chain) = chain.or(iptables_chain).filter(|_| !line.is_empty()) {
            rules.insert(FirewallRule { table: table.into(), chain: chain.into(), text: line.into() });
        }
    }
    rules
}

/// Whether these rules need forwarding. An empty forward chain, as many hosts have by default, does not.
pub fn depends_on_forwarding(listing: &str) -> bool {
    let lines: Vec<_> = listing.lines().map(str::trim).collect();
    lines.windows(2).any(|pair| pair[0].contains("hook forward") && pair[1] != "}")
        || ["masquerade", "snat ", "dnat ", "-A FORWARD", "-j MASQUERADE"]
            .iter()
            .any(|it| listing.contains(it))
}

/// How to let the tunnel's packets through, if another table drops what is forwarded.
pub fn forward_policy_warning(link: &LinkName, rules: &str) -> Option<String> {
    let is_accepted = |FirewallRule { table, text, .. }: &FirewallRule| {
        let accepts = text.ends_with(" accept") || text.ends_with("-j ACCEPT");
        accepts && text.contains(link.as_str()) && !table.starts_with("inet lanegate-")
    };
    if parse(rules).iter().any(is_accepted) {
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
