//! Gives the tunnel's name servers to `resolvconf`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::tool;
use crate::config::values::NameServer;
use crate::link_name::LinkName;

/// Debian's resolvconf ranks records by their names, so ours gets the first prefix in its `interface-order`.
fn record(link: &LinkName) -> String {
    let is_debians = tool::find("resolvconf").is_some_and(|program| !program.is_symlink());
    let order = std::fs::read_to_string("/etc/resolvconf/interface-order").unwrap_or_default();
    let is_kind =
        |kind: &&str| !kind.is_empty() && kind.chars().all(|it| it.is_ascii_alphanumeric() || it == '-');
    let kind = order.lines().find_map(|line| line.strip_suffix('*').filter(is_kind)).filter(|_| is_debians);
    kind.map_or_else(|| link.to_string(), |kind| format!("{kind}.{link}"))
}

pub fn find_resolvconf() -> Result<PathBuf> {
    tool::find("resolvconf")
        .context("`resolvconf` is not installed; install openresolv, or remove the DNS line")
}

pub fn set(link: &LinkName, servers: &[NameServer], domains: &[String]) -> Result<()> {
    find_resolvconf()?;
    let mut text: String = servers.iter().map(|server| format!("nameserver {server}\n")).collect();
    if !domains.is_empty() {
        text += &format!("search {}\n", domains.join(" "));
    }
    tool::run("resolvconf", &["-a", &record(link), "-m", "0", "-x"], &text).map(drop)
}

pub fn unset(link: &LinkName) -> Result<()> {
    tool::run("resolvconf", &["-d", &record(link), "-f"], "").map(drop)
}
