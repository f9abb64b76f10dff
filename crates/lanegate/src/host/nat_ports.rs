//! The TCP and UDP ports that a NAT on XDP takes from the host, whose address it shares.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};

use crate::config::Nat;
use crate::config::nat_and_policy::show_range;

const RESERVED: &str = "/proc/sys/net/ipv4/ip_local_reserved_ports";
/// The NAT's default ports, which lie above the kernel's usual ephemeral range.
const USUAL: RangeInclusive<u16> = 61_000..=u16::MAX;

/// The range from which the kernel picks the source ports of the host's connections.
fn ephemeral() -> Option<RangeInclusive<u16>> {
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let mut ends = text.split_whitespace().map(|end| end.parse().ok());
    Some(ends.next()??..=ends.next()??)
}

pub fn range(nat: &Nat) -> RangeInclusive<u16> {
    let above = || ephemeral().filter(|it| it.end() < USUAL.start()).map(|it| it.end() + 1..=u16::MAX);
    nat.ports.clone().or_else(above).unwrap_or(USUAL)
}

fn parse(list: &str) -> BTreeSet<u16> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

fn ranges(ports: &BTreeSet<u16>) -> Vec<RangeInclusive<u16>> {
    let ports: Vec<_> = ports.iter().copied().collect();
    ports.chunk_by(|port, next| port + 1 == *next).map(|run| run[0]..=run[run.len() - 1]).collect()
}

fn reserved() -> Result<BTreeSet<u16>> {
    // This file must be read in one call, as the kernel returns nothing at a later offset.
    let mut list = vec![0; 512 << 10];
    let len = fs::File::open(RESERVED).and_then(|mut file| file.read(&mut list));
    Ok(parse(&String::from_utf8_lossy(&list[..len.with_context(|| format!("cannot read {RESERVED}"))?])))
}

pub fn is_reserved(range: &RangeInclusive<u16>) -> bool {
    reserved().is_ok_and(|ports| ports.range(range.clone()).count() == range.len())
}

fn all_ports(nat: &Nat) -> BTreeSet<u16> {
    range(nat).chain(nat.forwards.iter().map(|forward| forward.port)).collect()
}

/// The NAT's ports that no one else has reserved. `is_ours` says which ports we have reserved ourselves.
pub fn to_reserve(nat: &Nat, is_ours: impl Fn(u16) -> bool) -> Result<Vec<RangeInclusive<u16>>> {
    let (mut ports, reserved) = (all_ports(nat), reserved()?);
    if let Some(ephemeral) = ephemeral() {
        ensure!(
            ephemeral.clone().any(|port| !ports.contains(&port)),
            "NATPorts leaves the host none of {} for its own connections; on XDP, choose a range like {}",
            show_range(&ephemeral),
            show_range(&USUAL)
        );
    }
    ports.retain(|port| !reserved.contains(port) || is_ours(*port));
    Ok(ranges(&ports))
}

/// Makes the ports reserved or free. Those that `is_kept` picks stay reserved.
pub fn reserve(range: &RangeInclusive<u16>, is_wanted: bool, is_kept: impl Fn(u16) -> bool) -> Result<()> {
    let mut ports = reserved()?;
    ports.retain(|port| !range.contains(port) || is_kept(*port));
    ports.extend(range.clone().filter(|_| is_wanted));
    let list = ranges(&ports).iter().map(show_range).collect::<Vec<_>>().join(",");
    fs::write(RESERVED, format!("{list}\n")).with_context(|| {
        format!("in a container, start it with `--sysctl net.ipv4.ip_local_reserved_ports={list}`")
    })
}

/// A warning if the NAT would cut off one of the host's sockets. `own` are the gateway's own ports.
pub fn clash(nat: &Nat, own: &[u16]) -> Option<String> {
    let port_of = |line: &str| {
        let (address, port) = line.split_whitespace().nth(1)?.split_once(':')?;
        let is_loopback =
            (address.len() == 8 && address.ends_with("7F")) || address == format!("{:0>32}", "1000000");
        u16::from_str_radix(port, 16).ok().filter(|port| !is_loopback && !own.contains(port))
    };
    let tables = ["tcp", "tcp6", "udp", "udp6"].map(|it| fs::read_to_string(format!("/proc/net/{it}")));
    let used: BTreeSet<_> = tables.iter().flatten().flat_map(|it| it.lines().filter_map(port_of)).collect();
    let port = used.into_iter().find(|port| range(nat).contains(port))?;
    Some(format!("the host uses port {port}, whose packets now go to the NAT; choose other NATPorts"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_list_is_read_and_joined() {
        assert_eq!(ranges(&parse("1-3,4,9,65534-65535\n")), [1..=4, 9..=9, 65_534..=65_535]);
        assert!(parse("\n").is_empty());
    }
}
