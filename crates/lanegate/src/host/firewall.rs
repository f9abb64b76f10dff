//! The firewall rules that go with a default route through the tunnel.
//!
//! They keep other links from reaching the tunnel's addresses, and copy the underlay's fwmark to the peers' replies,
//! which a strict reverse-path filter would drop otherwise. With nftables, they also keep the tunnel's connections from
//! leaving by another link while our routes or routing rules are missing.

use std::net::IpAddr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{ruleset, tool};
use crate::link_name::LinkName;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DefaultRouteRules {
    pub is_v4: bool,
    pub addresses: Vec<IpAddr>,
    pub mark: u32,
}

/// The name of the gateway's nftables tables. It escapes the characters that nftables does not allow.
pub fn table_name(link: &LinkName) -> String {
    let letter =
        |byte: u8| if matches!(byte, b'=' | b'+') { format!("/{byte:x}") } else { char::from(byte).into() };
    format!("lanegate-{}", link.as_str().bytes().map(letter).collect::<String>())
}

/// The script that removes our table. It declares the table first, so that it succeeds whether or not that was there.
pub fn nft_removal(family: &str, link: &LinkName) -> String {
    format!("table {family} {0}\ndelete table {family} {0}\n", table_name(link))
}

impl DefaultRouteRules {
    fn nft_family(&self) -> &'static str {
        if self.is_v4 { "ip" } else { "ip6" }
    }

    fn iptables(&self) -> &'static str {
        if self.is_v4 { "iptables" } else { "ip6tables" }
    }

    fn nft_table(&self, link: &LinkName) -> String {
        let (family, mark) = (self.nft_family(), self.mark);
        let shield =
            |ip: &IpAddr| format!("iifname != \"{link}\" {family} daddr {ip} fib saddr type != local drop\n");
        let chain = |name: &str, hook: &str, priority: i32, rules: &str| {
            format!("chain {name} {{\ntype filter hook {hook} priority {priority}\n{rules}}}\n")
        };
        let save_mark = format!("meta l4proto udp meta mark {mark} ct mark set meta mark\n");
        let confine = |ip: &IpAddr| {
            format!("{family} saddr {ip} oifname != {{ \"{link}\", \"lo\" }} meta mark != {mark} drop\n")
        };
        let chains = [
            chain("shield", "prerouting", -300, &self.addresses.iter().map(shield).collect::<String>()),
            chain("restore_mark", "prerouting", -150, "meta l4proto udp meta mark set ct mark\n"),
            chain("save_mark", "postrouting", -150, &save_mark),
            // This chain runs after source NAT, by which a hook may take some connections out of the tunnel.
            chain("confine", "postrouting", 110, &self.addresses.iter().map(confine).collect::<String>()),
        ];
        format!("table {family} {} {{\n{}}}\n", table_name(link), chains.concat())
    }

    /// `verb` is `-I` or `-D`.
    fn run_iptables(&self, link: &LinkName, verb: &str) -> Result<()> {
        let tag = format!("-m comment --comment {}", table_name(link));
        let shield = |ip: &IpAddr| {
            format!("{verb} PREROUTING ! -i {link} -d {ip} -m addrtype ! --src-type LOCAL {tag} -j DROP\n")
        };
        let rules = format!(
            "*raw\n{}COMMIT\n*mangle\n\
             {verb} PREROUTING -p udp {tag} -j CONNMARK --restore-mark\n\
             {verb} POSTROUTING -p udp -m mark --mark {} {tag} -j CONNMARK --save-mark\nCOMMIT\n",
            self.addresses.iter().map(shield).collect::<String>(),
            self.mark,
        );
        tool::run(&format!("{}-restore", self.iptables()), &["-n"], &rules).map(drop)
    }

    pub fn install(&self, link: &LinkName) -> Result<()> {
        if tool::find("nft").is_some() {
            tool::nft(&(nft_removal(self.nft_family(), link) + &self.nft_table(link))).map(drop)
        } else if tool::find(self.iptables()).is_some() {
            self.run_iptables(link, "-I").inspect_err(|_| drop(self.run_iptables(link, "-D")))
        } else {
            tracing::warn!(
                "neither nft nor {} is installed, so other links can reach {link}'s addresses",
                self.iptables()
            );
            Ok(())
        }
    }

    /// Our rules as the host has them now. The text is empty if there are none.
    pub fn list(&self, link: &LinkName) -> String {
        let name = table_name(link);
        if tool::find("nft").is_some() {
            return ruleset::list_table(self.nft_family(), &name).unwrap_or_default();
        }
        let saved = tool::run(&format!("{}-save", self.iptables()), &[], "").unwrap_or_default();
        let mut rules = ruleset::parse(&saved);
        rules.retain(|rule| rule.text.split([' ', '"']).any(|word| word == name));
        rules.iter().map(|rule| format!("*{}\n{}\nCOMMIT\n", rule.table, rule.text)).collect()
    }

    /// Makes the rules those of an earlier [`Self::list`] again.
    pub fn restore(&self, link: &LinkName, listing: &str) -> Result<()> {
        if tool::find("nft").is_some() {
            return tool::nft(&(nft_removal(self.nft_family(), link) + listing)).map(drop);
        }
        let script = self.list(link).replace("\n-A ", "\n-D ") + &listing.replace("\n-A ", "\n-I ");
        tool::run(&format!("{}-restore", self.iptables()), &["-n"], &script).map(drop)
    }

    pub fn remove(&self, link: &LinkName, is_replaced: bool) -> Result<()> {
        match (tool::find("nft"), tool::find(self.iptables())) {
            // The new table has taken this one's place.
            (Some(_), _) if is_replaced => Ok(()),
            (Some(_), _) => tool::nft(&nft_removal(self.nft_family(), link)).map(drop),
            (None, Some(_)) => self.run_iptables(link, "-D"),
            (None, None) => Ok(()),
        }
    }
}
