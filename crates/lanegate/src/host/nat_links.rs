//! The host's other links, as far as they matter to NAT on the kernel path. They may come and go at any time.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::firewall::table_name;
use super::netlink::{Netlink, RouteInfo};
use super::ruleset::FirewallRule;
use super::tool;
use crate::link_name::{LinkName, RUN_FOLDER};

/// The chains of the NAT's table that [`NatLinks::script`] fills.
pub const CHAINS: [&str; 2] = ["other_uplinks", "other_tunnels"];
/// The routes to these networks of a DNS root server stand for the routes to the internet. No packet is sent there.
pub const INTERNET: (Ipv4Addr, Ipv6Addr) =
    (Ipv4Addr::new(198, 41, 0, 0), Ipv6Addr::new(0x2001, 0x503, 0xba3e, 0, 0, 0, 0, 0));
/// The kernel chooses among a route's next hops by a hash of the addresses, so this many addresses are looked up.
const LOOKUPS: u8 = 96;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NatLinks {
    /// The links other than the NAT's by which the host reaches the internet. Peers' addresses must not appear there.
    /// Each name comes with the IP version for which the link is an uplink: true for IPv4.
    pub other_uplinks: BTreeSet<(String, bool)>,
    /// The host's other WireGuard links, to which the NAT's link may need to forward.
    pub other_tunnels: BTreeSet<String>,
}

/// The links by which packets of one IP version leave for the internet. `route_to` looks a destination up.
pub fn uplinks(is_v4: bool, mut route_to: impl FnMut(IpAddr) -> Option<RouteInfo>) -> BTreeSet<u32> {
    let address = |host: u8| match is_v4 {
        true => IpAddr::from(Ipv4Addr::from(INTERNET.0.to_bits() + u32::from(host))),
        false => IpAddr::from(Ipv6Addr::from(INTERNET.1.to_bits() + u128::from(host))),
    };
    (1..=LOOKUPS).filter_map(|host| route_to(address(host))?.link).collect()
}

/// The WireGuard links in our network namespace but `own`: the kernel's, and those that have a control socket.
pub fn other_tunnels(netlink: &mut Netlink, own: &LinkName) -> io::Result<BTreeSet<String>> {
    let mut names: BTreeSet<_> =
        netlink.links()?.into_iter().filter(|it| it.is_wireguard).map(|it| it.name).collect();
    for entry in std::fs::read_dir(RUN_FOLDER).into_iter().flatten().flatten() {
        let name =
            entry.file_name().to_str().and_then(|it| it.strip_suffix(".sock")?.parse::<LinkName>().ok());
        if let Some(name) = name.filter(|name| name != own)
            && netlink.link(name.as_str())?.is_some()
        {
            names.insert(name.to_string());
        }
    }
    Ok(names)
}

/// The condition that a packet leaves by this link. `None` if the name has a character that nftables cannot quote.
fn leaves_by(name: &str) -> Option<String> {
    (!name.contains(['"', '\\', '*'])).then(|| format!("oifname \"{name}\""))
}

impl NatLinks {
    /// Each rule of [`CHAINS`]: its chain, its first condition, and the rest.
    fn rules(&self) -> Vec<(&'static str, String, String)> {
        let mut rules = Vec::new();
        for (name, is_v4) in &self.other_uplinks {
            // Only new flows are counted, as a peer can make invalid packets whatever the host's NAT rules are.
            for action in ["ct state new counter", "drop"] {
                let rest = format!("meta nfproto ipv{} {action}", if *is_v4 { 4 } else { 6 });
                rules.extend(leaves_by(name).map(|link| (CHAINS[0], link, rest)));
            }
        }
        let tunnels = self.other_tunnels.iter().filter_map(|name| leaves_by(name));
        rules.into_iter().chain(tunnels.map(|link| (CHAINS[1], link, "accept".into()))).collect()
    }

    /// The script that fills [`CHAINS`] in the table of the gateway `link`.
    pub fn script(&self, link: &LinkName) -> String {
        let table = table_name(link);
        let mut script = CHAINS.map(|chain| format!("flush chain inet {table} {chain}\n")).concat();
        let add = |(chain, link, rest)| format!("add rule inet {table} {chain} {link} {rest}\n");
        script.extend(self.rules().into_iter().map(add));
        script
    }

    /// Whether these rules of the NAT's table name each of the links.
    pub fn are_in(&self, listed: &BTreeSet<FirewallRule>) -> bool {
        let is_listed =
            |chain: &str, link: &str| listed.iter().any(|it| it.chain == chain && it.text.contains(link));
        self.rules().iter().all(|(chain, link, _)| is_listed(chain, link))
    }

    /// The other uplinks on which the table has had to drop a flow, as no one has translated it.
    pub fn uplinks_with_drops(&self, link: &LinkName) -> Result<BTreeSet<String>> {
        if self.other_uplinks.is_empty() {
            return Ok(BTreeSet::new());
        }
        let rules = tool::nft(&format!("list chain inet {} {}\n", table_name(link), CHAINS[0]))?;
        let with_drops =
            rules.lines().filter(|rule| rule.contains(" counter ") && !rule.contains(" packets 0 "));
        Ok(with_drops.filter_map(|rule| Some(rule.split('"').nth(1)?.into())).collect())
    }
}
