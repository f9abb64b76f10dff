//! The grammar of the values that NAT and policy take.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU64;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use lanegate_packet::{Address, ip};
use lanegate_router::{Forward, MAX_NAT_ADDRESSES, Policy, Protocol, Rule};

use super::keys::Key;
use super::problem::quoted;
use super::syntax::squeeze;
use super::values::{self, Parsed, choice, list, number, words};

/// For each of `Permit` and `Deny`, of one peer or of the interface. A packet may be held against all.
const MAX_RULES: usize = 4096;
const PROTOCOLS: [(&str, Protocol); 3] =
    [("tcp", Protocol::Tcp), ("udp", Protocol::Udp), ("icmp", Protocol::Icmp)];
const UNITS: [(&str, u64); 4] = [("gbit", 1_000_000_000), ("mbit", 1_000_000), ("kbit", 1000), ("bit", 1)];

pub fn port_range(text: &str) -> Parsed<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let first = number(first, 1..=u16::MAX)?;
    Ok(first..=number(last, first..=u16::MAX)?)
}

pub fn show_range(ports: &RangeInclusive<u16>) -> String {
    if ports.len() == 1 { ports.start().to_string() } else { format!("{}-{}", ports.start(), ports.end()) }
}

/// With host bits it could mean one address or a whole network, and the difference matters here.
fn network(text: &str) -> Parsed<IpNet> {
    let prefix = values::prefix(text)?;
    if prefix != prefix.trunc() {
        return Err(format!(
            "write {} for the whole network, or {} for the one address",
            prefix.trunc(),
            prefix.addr()
        ));
    }
    Ok(prefix)
}

pub fn nat_addresses(text: &str) -> Parsed<Vec<IpNet>> {
    list(text, |item| match network(item)? {
        prefix if prefix.max_prefix_len() - prefix.prefix_len() > MAX_NAT_ADDRESSES.ilog2() as u8 => {
            Err(format!("the limit is {MAX_NAT_ADDRESSES} addresses"))
        }
        prefix if !Address::from(prefix.addr()).is_routable() => {
            Err(format!("{prefix} cannot be a packet's source"))
        }
        prefix => Ok(prefix),
    })
}

pub fn every_address(prefixes: &[IpNet]) -> Vec<IpAddr> {
    let bits = |ip: IpAddr| Address::from(ip).bits();
    prefixes
        .iter()
        .flat_map(|it| bits(it.network())..=bits(it.broadcast()))
        .map(|bits| Address::v6(bits).ip())
        .collect()
}

pub fn forward(text: &str) -> Parsed<Forward> {
    let wrong = || format!("{} is no forwarded port; write it like tcp 8080 10.9.0.2:80", quoted(text));
    let [protocol, port, target] = words(text)[..] else { return Err(wrong()) };
    let is_usable = |target: &SocketAddr| target.port() != 0 && Address::from(target.ip()).is_routable();
    Ok(Forward {
        protocol: choice(protocol, &[("tcp", ip::TCP), ("udp", ip::UDP)])?,
        port: number(port, 1..=u16::MAX)?,
        target: target.parse().ok().filter(is_usable).ok_or_else(wrong)?,
    })
}

pub fn protocol_name(protocol: u8) -> &'static str {
    if protocol == ip::TCP { "tcp" } else { "udp" }
}

/// `PREFIX[, PREFIX...] [tcp|udp|icmp [PORTS]]`
fn rules(text: &str) -> Parsed<Vec<Rule>> {
    let words = words(text);
    let split = words.iter().position(|word| choice(word, &PROTOCOLS).is_ok()).unwrap_or(words.len());
    let protocol = words.get(split).map(|word| choice(word, &PROTOCOLS)).transpose()?;
    let form = "write it like 10.1.0.0/24 tcp 22,8000-8099, with one protocol on each line";
    let explain = |error: String| format!("{error}; {form}");
    let prefixes = values::spaced_list(&words[..split].join(" "), network).map_err(explain)?;
    let ports = list(&words.get(split + 1..).unwrap_or_default().join(" "), port_range).map_err(explain)?;
    let has_lost_its_ports = ports.is_empty() && words.len() > split + 1;
    if prefixes.is_empty() || has_lost_its_ports || (protocol == Some(Protocol::Icmp) && !ports.is_empty()) {
        return Err(format!("{} is no rule; {form}", quoted(text)));
    }
    if prefixes.len().max(ports.len()) > MAX_RULES {
        return Err(format!("the limit is {MAX_RULES} prefixes and as many port ranges"));
    }
    Ok(prefixes.into_iter().map(|prefix| Rule { prefix, protocol, ports: ports.clone() }).collect())
}

pub fn show_rule(rule: &Rule) -> String {
    let protocol =
        PROTOCOLS.iter().find(|(_, protocol)| Some(*protocol) == rule.protocol).map_or("", |(name, _)| name);
    let ports: Vec<_> = rule.ports.iter().map(show_range).collect();
    format!("{} {protocol} {}", rule.prefix, ports.join(",")).trim_end().to_owned()
}

/// `mbps` is left out on purpose: to some it means bits, to `tc` bytes.
fn rate(text: &str) -> Parsed<NonZeroU64> {
    let squeezed = squeeze(text).to_lowercase();
    let in_unit = |(unit, bits): &(&str, u64)| {
        let digits = squeezed.trim_end_matches("/s").strip_suffix(unit)?;
        let amount: f64 =
            digits.parse().ok().filter(|_| digits.bytes().all(|it| it.is_ascii_digit() || it == b'.'))?;
        Some((amount * *bits as f64).round()).filter(|bits| (1e3..=1e13).contains(bits))
    };
    UNITS.iter().find_map(in_unit).and_then(|bits| NonZeroU64::new(bits as u64)).ok_or_else(|| {
        format!(
            "{} is no rate; write bits a second, from 1kbit up, like 500kbit, 100mbit or 2.5gbit",
            quoted(text)
        )
    })
}

pub fn show_rate(rate: NonZeroU64) -> String {
    let (unit, bits) =
        UNITS.into_iter().find(|(_, bits)| rate.get().is_multiple_of(*bits)).unwrap_or(UNITS[3]);
    format!("{}{unit}", rate.get() / bits)
}

/// For `Permit`, `Deny` and `RateLimit`.
pub fn set_policy(policy: &mut Policy, key: Key, value: &str) -> Parsed<()> {
    match key {
        Key::Permit => policy.permit.extend(rules(value)?),
        Key::Deny => policy.deny.extend(rules(value)?),
        _ => policy.bits_per_second = Some(rate(value)?),
    }
    if policy.permit.len().max(policy.deny.len()) > MAX_RULES {
        return Err(format!("the limit is {MAX_RULES} prefixes"));
    }
    Ok(())
}
