//! The grammar of each kind of value. An error says what is wrong and how to write it.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use ipnet::IpNet;
use lanegate_engine::Architecture;
use lanegate_packet::ethernet::Mac;
use lanegate_packet::{Address, Path, Via};
use lanegate_ports::dpdk_device::DpdkDevice;
use lanegate_router::Route;
use lanegate_wireguard::KeyError;
use serde::{Deserialize, Serialize};

use super::problem::complaint;
use super::syntax::{Entry, bare, squeeze};
use super::text::{is_blank, to_ascii};
use super::{Hook, Stage};
use crate::link_name::LinkName;

pub type Parsed<T> = Result<T, String>;

const MAX_ADDRESSES: usize = 4096;
const MAX_CPU: u16 = 1023;
const MAX_NAME_LEN: usize = 64;

pub fn key<K: FromStr<Err = KeyError>>(text: &str) -> Parsed<K> {
    let text = squeeze(text);
    let advice = "copy the whole key again, on one line";
    bare(text.trim_end_matches('.')).parse().map_err(|error| format!("this is no key: {error}; {advice}"))
}

fn digits<N: TryFrom<u64>>(text: &str) -> Option<N> {
    text.bytes().all(|digit| digit.is_ascii_digit()).then(|| text.parse::<u64>().ok()?.try_into().ok())?
}

pub fn number<N: TryFrom<u64> + PartialOrd + Display>(text: &str, range: RangeInclusive<N>) -> Parsed<N> {
    digits(squeeze(text).trim_start_matches('+')).filter(|number| range.contains(number)).ok_or_else(|| {
        let (min, max) = range.into_inner();
        complaint(text, &format!("is not a whole number from {min} to {max}; write only its digits"))
    })
}

/// `FIRST-LAST`, or one number.
pub fn range(text: &str, allowed: RangeInclusive<u16>) -> Parsed<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let first = number(first, allowed.clone())?;
    Ok(first..=number(last, first..=*allowed.end())?)
}

pub fn choice<T: Clone>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let written = squeeze(text);
    let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(written.trim_end_matches('.')));
    found.map(|(_, value)| value.clone()).ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        complaint(text, &format!("is not possible here; write {}", words.join(" or ")))
    })
}

/// `None` for `auto`.
pub fn architecture(text: &str) -> Parsed<Option<Architecture>> {
    let named = Architecture::NAMES.map(|(name, architecture)| (name, Some(architecture)));
    choice(text, &[&[("auto", None)], &named[..]].concat())
}

fn is_off(text: &str) -> bool {
    squeeze(text).eq_ignore_ascii_case("off")
}

pub fn keepalive(text: &str) -> Parsed<u16> {
    if is_off(text) { Ok(0) } else { number(text, 0..=u16::MAX) }
}

fn decimal_or_hex(text: &str) -> Option<u32> {
    let Some(hex) = text.strip_prefix("0x").or(text.strip_prefix("0X")) else { return digits(text) };
    u32::from_str_radix(hex, 16).ok().filter(|_| !hex.starts_with('+'))
}

pub fn fwmark(text: &str) -> Parsed<u32> {
    let mark = if is_off(text) { Some(0) } else { decimal_or_hex(&squeeze(text)) };
    mark.ok_or_else(|| complaint(text, "is no mark; write off, or a 32-bit number such as 51820 or 0xca6c"))
}

/// Looks through the rows of a file like `/etc/services`.
fn find_row<T>(path: impl AsRef<std::path::Path>, find: impl Fn(&[&str]) -> Option<T>) -> Option<T> {
    let text = std::fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| find(&line.split('#').next()?.split_whitespace().collect::<Vec<_>>()))
}

/// A number, or the name of a UDP service, as wg(8) allows.
pub fn udp_port(text: &str) -> Parsed<u16> {
    let name = squeeze(text);
    let service = |row: &[&str]| {
        let [first, port, aliases @ ..] = row else { return None };
        digits(port.strip_suffix("/udp")?).filter(|_| *first == *name || aliases.contains(&name.as_str()))
    };
    number(text, 0..=u16::MAX).or_else(|error| find_row("/etc/services", service).ok_or(error))
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Table {
    #[default]
    Auto,
    Off,
    Id(u32),
    /// A name that iproute2's files lack. A PreUp hook may still add it.
    Unknown(String),
}

pub const NO_TABLE: &str =
    "is no routing table; write auto, off, a number, or a name from /etc/iproute2/rt_tables";

/// Looks a routing table's name up in the files that iproute2 reads.
fn table_id(name: &str) -> Option<u32> {
    let folders = ["/etc/iproute2", "/usr/share/iproute2", "/usr/lib/iproute2"];
    let main_files = folders.iter().map(|folder| format!("{folder}/rt_tables").into());
    let drop_ins = folders.iter().flat_map(|folder| std::fs::read_dir(format!("{folder}/rt_tables.d")));
    let mut files = main_files.chain(drop_ins.flatten().flatten().map(|entry| entry.path()));
    let id = |row: &[&str]| decimal_or_hex(row.first().filter(|_| row.get(1) == Some(&name))?);
    files.find_map(|file| find_row(file, id))
}

pub fn table(text: &str) -> Parsed<Table> {
    use Table::{Auto, Id, Off};
    let words = [("auto", Auto), ("off", Off), ("main", Id(254)), ("0", Id(254)), ("default", Id(253))];
    let word = if text.is_empty() { Some(Auto) } else { choice(text, &words).ok() };
    let is_name = text.starts_with(char::is_alphabetic)
        && text.chars().all(|it| it.is_ascii_alphanumeric() || "_.-".contains(it));
    let known = word.or_else(|| decimal_or_hex(text).or_else(|| table_id(text)).map(Id));
    known.or_else(|| is_name.then(|| Table::Unknown(text.into()))).ok_or(complaint(text, NO_TABLE))
}

pub fn address(text: &str) -> Parsed<IpAddr> {
    let unbracketed = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    unbracketed.parse().map_err(|_| {
        let is_padded = |part: &str| part.len() > 1 && part.starts_with('0') && digits::<u32>(part).is_some();
        if text.contains('.') && text.split('.').any(is_padded) {
            return complaint(text, "has a leading zero, which some programs read as octal; remove it");
        }
        complaint(text, "is no IP address; write it like 10.9.0.1 or fd09::1")
    })
}

/// Host bits are kept. An address without a length is a prefix of that one address.
pub fn prefix(text: &str) -> Parsed<IpNet> {
    let Some((ip, len)) = text.split_once('/') else { return address(text).map(IpNet::from) };
    let ip = address(ip)?;
    let from_mask = || ipnet::ipv4_mask_to_prefix(len.parse().ok().filter(|_| ip.is_ipv4())?).ok();
    digits(len).or_else(from_mask).and_then(|len| IpNet::new(ip, len).ok()).ok_or_else(|| {
        let max = IpNet::from(ip).prefix_len();
        complaint(text, &format!("is no prefix; after the / write a length from 0 to {max}"))
    })
}

/// Adds the addresses that are not in the list yet.
pub fn add_addresses(addresses: &mut Vec<IpNet>, text: &str) -> Parsed<()> {
    for address in spaced_list(text, prefix)? {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
        if addresses.len() > MAX_ADDRESSES {
            return Err(format!("the limit is {MAX_ADDRESSES} addresses"));
        }
    }
    Ok(())
}

pub fn port_addresses(text: &str) -> Parsed<Vec<IpNet>> {
    let addresses = Some(list(text, prefix)?).filter(|addresses| !addresses.is_empty());
    addresses.ok_or_else(|| "there is no address; write one like 198.51.100.2/24".into())
}

/// As [`list`], but a space always ends an item, as it does in the lists that wg-quick reads itself.
pub fn spaced_list<T>(text: &str, item: impl Fn(&str) -> Parsed<T>) -> Parsed<Vec<T>> {
    let around_slash = text.split('/').map(|part| part.trim_matches(is_blank)).collect::<Vec<_>>();
    list(&around_slash.join("/").replace(char::is_whitespace, ","), item)
}

/// Splits at commas and spaces. If that gives invalid items, spaces are ignored instead, as wg(8) ignores them.
pub fn list<T>(text: &str, item: impl Fn(&str) -> Parsed<T>) -> Parsed<Vec<T>> {
    let mut items = Vec::new();
    for part in text.split([',', ';']) {
        let part = part.trim_matches(|it| matches!(it, '"' | '\'') || is_blank(it));
        let words = part.split(is_blank).map(bare).filter(|word| !word.is_empty());
        match words.map(&item).collect::<Parsed<Vec<T>>>() {
            Ok(words) => items.extend(words),
            Err(error) => items.push(item(&squeeze(part)).map_err(|_| error)?),
        }
    }
    Ok(items)
}

/// The `+` or `-` that wg(8) allows before a prefix of `AllowedIPs`.
#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    None,
    Add,
    Remove,
}

pub fn signed_prefix(text: &str) -> Parsed<(Sign, IpNet)> {
    match text.split_at_checked(1) {
        Some(("+", rest)) => Ok((Sign::Add, prefix(rest)?)),
        Some(("-", rest)) => Ok((Sign::Remove, prefix(rest)?)),
        _ => Ok((Sign::None, prefix(text)?)),
    }
}

/// Text of only digits and dots is meant as an IPv4 address, so a mistyped one must not pass for a host name.
fn is_dotted_number(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|letter| letter.is_ascii_digit() || letter == '.')
}

fn is_host_name(text: &str) -> bool {
    (1..=254).contains(&text.len())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || matches!(it, '.' | '-' | '_'))
}

/// A name server's address. The journal stores it as text.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NameServer {
    pub address: IpAddr,
    /// The link that an IPv6 address is on, as in `fe80::1%eth0`.
    pub zone: Option<String>,
}

impl From<IpAddr> for NameServer {
    fn from(address: IpAddr) -> Self {
        Self { address, zone: None }
    }
}

impl TryFrom<String> for NameServer {
    type Error = String;

    fn try_from(text: String) -> Parsed<Self> {
        let unbracketed = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(&text);
        let Some((ip, zone)) = unbracketed.split_once('%') else { return address(&text).map(Self::from) };
        match (ip.parse(), zone.parse::<LinkName>()) {
            (Ok(ip), Ok(_)) => Ok(Self { address: IpAddr::V6(ip), zone: Some(zone.into()) }),
            _ => Err(complaint(&text, "is no IPv6 address with a link; write it like fe80::1%eth0")),
        }
    }
}

impl Display for NameServer {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.address)?;
        self.zone.iter().try_for_each(|zone| write!(out, "%{zone}"))
    }
}

impl From<NameServer> for String {
    fn from(server: NameServer) -> Self {
        server.to_string()
    }
}

/// A name server, or `None` for a search domain.
pub fn dns(text: &str) -> Parsed<Option<NameServer>> {
    if text.is_empty() || text.contains(':') || is_dotted_number(text) {
        NameServer::try_from(text.to_owned()).map(Some)
    } else if is_host_name(text.trim_start_matches('~')) {
        Ok(None)
    } else {
        Err(complaint(text, "is neither a server's address nor a search domain"))
    }
}

/// A name server or a search domain, as text.
pub fn dns_item(text: &str) -> Parsed<String> {
    Ok(dns(text)?.map_or_else(|| text.to_owned(), Into::into))
}

pub fn add_dns(servers: &mut Vec<NameServer>, domains: &mut Vec<String>, text: &str) -> Parsed<()> {
    for (server, item) in spaced_list(text, |item| Ok((dns(item)?, item.to_owned())))? {
        domains.extend(server.is_none().then_some(item));
        servers.extend(server);
    }
    Ok(())
}

/// `None` for an empty command. Only the shell can tell what a command means, so nothing in it is repaired.
pub(super) fn hook(stage: Stage, entry: &Entry) -> Parsed<Option<Hook>> {
    if entry.raw_value.is_empty() && !entry.value.is_empty() {
        return Err("write a plain `=` before the command".into());
    }
    let trimmed = str::from_utf8(entry.raw_value).map(|text| text.trim_matches(is_blank).as_bytes());
    let command = trimmed.unwrap_or(entry.raw_value).to_vec();
    Ok((!command.is_empty()).then_some(Hook { stage, command }))
}

pub fn link_name(text: &str) -> Parsed<String> {
    let link = squeeze(text).parse::<LinkName>().map(|link| link.to_string());
    link.map_err(|_| complaint(text, "is not the name of a link; write one like eth0"))
}

pub fn dpdk_device(text: &str) -> Parsed<DpdkDevice> {
    let advice = "write a PCI address like 0000:03:00.0, or a virtual device like net_af_packet0,iface=eth1";
    text.parse().map_err(|()| complaint(text, &format!("is no DPDK device; {advice}")))
}

pub fn ring_size(text: &str) -> Parsed<u16> {
    let size = number(text, 64..=32_768)?;
    let advice = || format!("write a power of two, such as {}", u16::next_power_of_two(size));
    if size.is_power_of_two() { Ok(size) } else { Err(advice()) }
}

pub fn name(text: &str) -> Parsed<String> {
    let has_forbidden = text.contains(|letter: char| letter.is_control() || letter == '#');
    if has_forbidden || !(1..=MAX_NAME_LEN).contains(&text.chars().count()) {
        return Err(format!("a name has 1 to {MAX_NAME_LEN} characters, and no # or control characters"));
    }
    Ok(text.chars().map(to_ascii).collect())
}

/// Names with commas between them. They stay one text, as a port's name may have a comma itself.
pub fn names(text: &str) -> Parsed<String> {
    name(text)
        .or_else(|_| Ok(text.split(',').map(|it| name(it.trim())).collect::<Parsed<Vec<_>>>()?.join(", ")))
}

/// `None` for `off`.
pub fn listen_address(text: &str) -> Parsed<Option<SocketAddr>> {
    let endpoint = text.parse::<Endpoint>().ok().filter(|it| !it.over_tcp && it.port != 0);
    match endpoint.as_ref().and_then(|it| Some((it.literal()?, it.port))) {
        Some(((ip, None), port)) => Ok(Some((ip, port).into())),
        _ if is_off(text) => Ok(None),
        _ => Err(complaint(text, "is no address with a port; write it like 127.0.0.1:9586 or [::1]:9586")),
    }
}

/// `None` for `off`.
pub fn log_file(text: &str) -> Parsed<Option<PathBuf>> {
    if is_off(text) {
        Ok(None)
    } else if text.starts_with('/') && !text.ends_with(['/', ',', ';']) && !text.contains(char::is_control) {
        Ok(Some(text.into()))
    } else {
        Err(complaint(text, "is no absolute path of a file; write it like /var/log/lanegate/wg0.jsonl"))
    }
}

/// An address that peers can send to. A prefix length is allowed, as keepalived's files have one, and ignored.
pub fn own_address(text: &str) -> Parsed<IpAddr> {
    let ip = prefix(text)?.addr().to_canonical();
    if Address::from(ip).is_routable() { Ok(ip) } else { Err(format!("peers cannot send to {ip}")) }
}

pub fn cpus(text: &str) -> Parsed<BTreeSet<usize>> {
    Ok(list(text, |item| range(item, 0..=MAX_CPU))?.into_iter().flatten().map(usize::from).collect())
}

pub fn words(text: &str) -> Vec<&str> {
    text.split(is_blank).filter(|word| !word.is_empty()).collect()
}

pub fn default_route(gateway: &str) -> Parsed<Route> {
    address(gateway).map(|via| Route { prefix: IpNet::new_assert(via, 0).trunc(), via: Some(via) })
}

pub fn route(text: &str) -> Parsed<Route> {
    let (prefix, via) = match words(text)[..] {
        [network] => (prefix(network)?, None),
        [network, via, hop] if via.eq_ignore_ascii_case("via") => (prefix(network)?, Some(address(hop)?)),
        _ => return Err(complaint(text, "is no route; write it like 10.20.0.0/16 via 198.51.100.9")),
    };
    if via.is_some_and(|via| via.is_ipv4() != prefix.addr().is_ipv4()) {
        return Err("the network and its gateway are of different IP versions".into());
    }
    Ok(Route { prefix: prefix.trunc(), via })
}

pub fn neighbour(text: &str) -> Parsed<(IpAddr, Mac)> {
    let wrong = || complaint(text, "is no neighbour; write it like 198.51.100.9 02:00:00:00:00:09");
    let [ip, mac] = words(text)[..] else { return Err(wrong()) };
    let mac = mac.parse().ok().filter(|mac: &Mac| mac.is_station()).ok_or_else(wrong)?;
    Ok((address(ip)?, mac))
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    /// A host name, or an address without brackets. A link-local address ends in `%` and the name of its link.
    pub host: Box<str>,
    pub port: u16,
    pub over_tcp: bool,
}

impl Endpoint {
    pub fn path(&self, ip: IpAddr) -> Path {
        let via = if self.over_tcp { Via::DialedTcp } else { Via::Udp };
        Path { via, ..Path::to((ip.to_canonical(), self.port).into()) }
    }

    /// The address, and the name of its link if it has one. `None` if the host is a name that must be resolved.
    pub fn literal(&self) -> Option<(IpAddr, Option<&str>)> {
        match self.host.split_once('%') {
            Some((ip, link)) => Some((IpAddr::V6(ip.parse().ok()?), Some(link))),
            None => Some((self.host.parse().ok()?, None)),
        }
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        let text = squeeze(text);
        let wrong = |why: &str| {
            complaint(&text, &format!("{why}; write it like vpn.example:51820 or [2001:db8::1]:51820"))
        };
        let (over_tcp, text) = match text.split_once("://") {
            None => (false, text.as_str()),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("tcp") => (true, rest),
            Some(_) => return Err(wrong("is a URL, and only tcp:// is known")),
        };
        let parts = text.rsplit_once(':').filter(|(_, port)| !port.ends_with(']'));
        let (host, port) = parts.ok_or_else(|| wrong("has no port"))?;
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let host = match (Self { host: host.into(), port: 0, over_tcp }).literal() {
            Some((ip, None)) => ip.to_canonical().to_string(),
            Some((ip, Some(link))) if !link.is_empty() && !link.contains(['[', ']']) => {
                format!("{ip}%{link}")
            }
            Some(_) => return Err(wrong("has no link's name after its %")),
            None if text.parse::<Ipv6Addr>().is_ok() => return Err(wrong("has no port")),
            None if is_dotted_number(host) => address(host)?.to_string(),
            None if is_host_name(host) => host.to_ascii_lowercase(),
            None => return Err(wrong("has neither an address nor a host name in ASCII")),
        };
        Ok(Self { host: host.into(), port: udp_port(port)?, over_tcp })
    }
}

impl Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let scheme = if self.over_tcp { "tcp://" } else { "" };
        let (open, close) = if self.host.contains(':') { ("[", "]") } else { ("", "") };
        write!(out, "{scheme}{open}{}{close}:{}", self.host, self.port)
    }
}
