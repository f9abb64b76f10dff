//! The firewall rules that go with a default route through the tunnel.
//!
//! They keep other links from reaching the tunnel's addresses, and copy the underlay's fwmark to the peers' replies,
//! which a strict reverse-path filter would drop otherwise.

use std::net::IpAddr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::tool;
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

impl DefaultRouteRules {
    fn nft_family(&self) -> &'static str {
        if self.is_v4 { "ip" } else { "ip6" }
    }

    fn iptables(&self) -> &'static str {
        if self.is_v4 { "iptables" } else { "ip6tables" }
    }

    /// The script declares the table first, so that deleting it succeeds whether or not it was there.
    fn nft_removal(&self, link: &LinkName) -> String {
        format!("table {0} {1}\ndelete table {0} {1}\n", self.nft_family(), table_name(link))
    }

    fn nft_table(&self, link: &LinkName) -> String {
        let (family, mark) = (self.nft_family(), self.mark);
        let shield =
            |ip: &IpAddr| format!("iifname != \"{link}\" {family} daddr {ip} fib saddr type != local drop\n");
        let chain = |name: &str, hook: &str, priority: i32, rules: &str| {
            format!("chain {name} {{\ntype filter hook {hook} priority {priority}\n{rules}}}\n")
        };
        let save_mark = format!("meta l4proto udp meta mark {mark} ct mark set meta mark\n");
        let chains = [
            chain("shield", "prerouting", -300, &self.addresses.iter().map(shield).collect::<String>()),
            chain("restore_mark", "prerouting", -150, "meta l4proto udp meta mark set ct mark\n"),
            chain("save_mark", "postrouting", -150, &save_mark),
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
            tool::nft(&(self.nft_removal(link) + &self.nft_table(link))).map(drop)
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

    pub fn remove(&self, link: &LinkName, is_replaced: bool) -> Result<()> {
        match (tool::find("nft"), tool::find(self.iptables())) {
            // The new table has taken this one's place.
            (Some(_), _) if is_replaced => Ok(()),
            (Some(_), _) => tool::nft(&self.nft_removal(link)).map(drop),
            (None, Some(_)) => self.run_iptables(link, "-D"),
            (None, None) => Ok(()),
        }
    }
}
