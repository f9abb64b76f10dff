//! The sysctls that NAT on the kernel path needs.
//!
//! For each one that a gateway has turned on, its nftables table has an empty chain named after it. A later gateway
//! copies those chains, so the last one to go turns the sysctl off, unless something else depends on it.

use std::collections::BTreeSet;
use std::{fmt, fs};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::link_name::LinkName;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Sysctl {
    /// `accept_ra = 2`. Without it, a host that forwards ignores router advertisements and loses its default route.
    AcceptAdvertisements {
        link: String,
    },
    Forwarding {
        is_v4: bool,
    },
    /// IPv4 forwarding of the packets from one link. It has no chain, as the host's sysctl sets it for every link.
    LinkForwarding {
        link: String,
    },
}

impl Sysctl {
    /// The sysctl's path below `/proc/sys`, and its values before we change it and after.
    fn describe(&self) -> (String, [&'static str; 2]) {
        match self {
            Self::AcceptAdvertisements { link } => (format!("net/ipv6/conf/{link}/accept_ra"), ["1", "2"]),
            Self::Forwarding { is_v4: true } => ("net/ipv4/ip_forward".into(), ["0", "1"]),
            Self::Forwarding { is_v4: false } => ("net/ipv6/conf/all/forwarding".into(), ["0", "1"]),
            Self::LinkForwarding { link } => (format!("net/ipv4/conf/{link}/forwarding"), ["0", "1"]),
        }
    }

    pub fn is_set_to(&self, on: bool) -> bool {
        let (path, values) = self.describe();
        fs::read_to_string(format!("/proc/sys/{path}"))
            .is_ok_and(|text| text.trim() == values[usize::from(on)])
    }

    pub fn set_to(&self, on: bool) -> Result<()> {
        let (path, values) = self.describe();
        let (path, value) = (format!("/proc/sys/{path}"), values[usize::from(on)]);
        let written = if self.is_set_to(!on) { fs::write(&path, value) } else { Ok(()) };
        written.with_context(|| {
            format!("cannot write {path}; in a container, start it with `--sysctl {self}={value}`")
        })
    }

    /// The name of the chain that says that a gateway has turned this sysctl on.
    pub fn chain(&self) -> Option<String> {
        match self {
            Self::AcceptAdvertisements { link } => Some(format!("turned_on_accept_ra_{}", hex::encode(link))),
            Self::Forwarding { is_v4 } => Some(format!("turned_on_ipv{}", if *is_v4 { 4 } else { 6 })),
            Self::LinkForwarding { .. } => None,
        }
    }

    /// The sysctls that have a chain in this listing of nftables.
    pub fn marked_in(rules: &str) -> BTreeSet<Self> {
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

impl fmt::Display for Sysctl {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.describe().0.replace('/', "."))
    }
}
