//! The grammar of the values that NAT and policy take.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU64;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use lanegate_packet::{Address, ip};
use lanegate_router::{Forward, MAX_NAT_ADDRESSES, Protocol, Rule};

use super::problem::complaint;
use super::syntax::squeeze;
use super::values::{self, Parsed, choice, list, number, words};

const MAX_FORWARDS: usize = 4096;
/// The limit for one `Permit` or `Deny` list. A packet may have to be compared with every rule in it.
const MAX_RULES: usize = 4096;
const PROTOCOLS: [(&str, Protocol); 3] =
    [("tcp", Protocol::Tcp), ("udp", Protocol::Udp), ("icmp", Protocol::Icmp)];
const UNITS: [(&str, u64); 4] = [("gbit", 1_000_000_000), ("mbit", 1_000_000), ("kbit", 1000), ("bit", 1)];

pub fn show_range(ports: &RangeInclusive<u16>) -> String {
    if ports.len() == 1 { ports.start().to_string() } else { format!("{}-{}", ports.start(), ports.end()) }
}

/// Refuses a prefix with host bits. It could mean one address or a whole network, and a wrong guess opens too much.
fn network(text: &str) -> Parsed<IpNet> {
    let prefix = values::prefix(text)?;
    let (network, host) = (prefix.trunc(), prefix.addr());
    if prefix != network {
        return Err(format!("write {network} for the whole network, or {host} for the one address"));
    }
    Ok(prefix)
}

pub fn nat_addresses(text: &str) -> Parsed<Vec<IpNet>> {
    list(text, |item| {
        let prefix = network(item)?;
        if prefix.max_prefix_len() - prefix.prefix_len() > MAX_NAT_ADDRESSES.ilog2() as u8 {
            return Err(format!("the limit is {MAX_NAT_ADDRESSES} addresses"));
        }
        let is_routable = Address::from(prefix.addr()).is_routable();
        if is_routable { Ok(prefix) } else { Err(format!("{prefix} cannot be a packet's source")) }
    })
}

pub fn every_address(prefixes: &[IpNet]) -> Vec<IpAddr> {
    let bits = |ip: IpAddr| Address::from(ip).bits();
    let numbers = prefixes.iter().flat_map(|it| bits(it.network())..=bits(it.broadcast()));
    numbers.map(|bits| Address::v6(bits).ip()).collect()
}

pub fn add_forward(forwards: &mut Vec<Forward>, text: &str) -> Parsed<()> {
    if forwards.len() == MAX_FORWARDS {
        return Err(format!("the limit is {MAX_FORWARDS} ports"));
    }
    let wrong = || complaint(text, "is no forwarded port; write it like tcp 8080 10.9.0.2:80");
    let [protocol, port, target] = words(text)[..] else { return Err(wrong()) };
    let is_usable = |target: &SocketAddr| target.port() != 0 && Address::from(target.ip()).is_routable();
    forwards.push(Forward {
        protocol: choice(protocol, &[("tcp", ip::TCP), ("udp", ip::UDP)])?,
        port: number(port, 1..=u16::MAX)?,
        target: target.parse().ok().filter(is_usable).ok_or_else(wrong)?,
    });
    Ok(())
}

pub fn show_forward(forward: &Forward) -> String {
    format!("{} {} {}", protocol_name(forward.protocol), forward.port, forward.target)
}

pub fn protocol_name(protocol: u8) -> &'static str {
    if protocol == ip::TCP { "tcp" } else { "udp" }
}

/// Adds one rule for each prefix of `PREFIX[, PREFIX...] [tcp|udp|icmp [PORTS]]`.
pub fn add_rules(rules: &mut Vec<Rule>, text: &str) -> Parsed<()> {
    let words = words(text);
    let split = words.iter().position(|word| choice(word, &PROTOCOLS).is_ok()).unwrap_or(words.len());
    let protocol = words.get(split).map(|word| choice(word, &PROTOCOLS)).transpose()?;
    let form = "write it like 10.1.0.0/24 tcp 22,8000-8099, with one protocol on each line";
    let explain = |error: String| format!("{error}; {form}");
    let prefixes = values::spaced_list(&words[..split].join(" "), network).map_err(explain)?;
    let port_range = |item: &str| values::range(item, 1..=u16::MAX);
    let ports = list(&words.get(split + 1..).unwrap_or_default().join(" "), port_range).map_err(explain)?;
    let has_empty_port_list = ports.is_empty() && words.len() > split + 1;
    if prefixes.is_empty() || has_empty_port_list || (protocol == Some(Protocol::Icmp) && !ports.is_empty()) {
        return Err(complaint(text, &format!("is no rule; {form}")));
    }
    if prefixes.len().max(ports.len()) > MAX_RULES {
        return Err(format!("the limit is {MAX_RULES} prefixes and as many port ranges"));
    }
    rules.extend(prefixes.into_iter().map(|prefix| Rule { prefix, protocol, ports: ports.clone() }));
    if rules.len() > MAX_RULES { Err(format!("the limit is {MAX_RULES} prefixes")) } else { Ok(()) }
}

pub fn show_rule(rule: &Rule) -> String {
    let protocol = PROTOCOLS.iter().find(|it| Some(it.1) == rule.protocol).map_or("", |(name, _)| name);
    let ports: Vec<_> = rule.ports.iter().map(show_range).collect();
    format!("{} {protocol} {}", rule.prefix, ports.join(",")).trim_end().to_owned()
}

/// The unit `mbps` is refused on purpose: many people mean bits by it, but tc(8) means bytes.
pub fn rate(text: &str) -> Parsed<NonZeroU64> {
    let squeezed = squeeze(text).to_lowercase();
    let in_unit = |(unit, bits): &(&str, u64)| {
        let digits = squeezed.trim_end_matches("/s").strip_suffix(unit)?;
        let amount: f64 =
            digits.parse().ok().filter(|_| digits.bytes().all(|it| it.is_ascii_digit() || it == b'.'))?;
        Some((amount * *bits as f64).round()).filter(|bits| (1e3..=1e13).contains(bits))
    };
    UNITS.iter().find_map(in_unit).and_then(|bits| NonZeroU64::new(bits as u64)).ok_or_else(|| {
        complaint(text, "is no rate; write bits a second, from 1kbit up, like 500kbit, 100mbit or 2.5gbit")
    })
}

pub fn show_rate(rate: NonZeroU64) -> String {
    let (unit, bits) = UNITS.into_iter().find(|it| rate.get().is_multiple_of(it.1)).unwrap_or(UNITS[3]);
    format!("{}{unit}", rate.get() / bits)
}
