//! The grammar of each kind of value. An error says what is wrong and how to write it.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;
use lanegate_packet::ethernet::Mac;
use lanegate_packet::{Address, Path, Via};
use lanegate_router::Route;
use lanegate_wireguard::KeyError;

use super::Table;
use super::problem::quoted;
use super::syntax::{bare, squeeze};
use super::text::{is_blank, plain};

pub type Parsed<T> = Result<T, String>;

const MAX_CPU: usize = 1023;
const MAX_NAME_LEN: usize = 64;

pub fn key<K: FromStr<Err = KeyError>>(text: &str) -> Parsed<K> {
    let text = squeeze(text);
    let cure = "copy the whole key again, on one line";
    bare(text.trim_end_matches('.')).parse().map_err(|error| format!("this is no key: {error}; {cure}"))
}

fn digits<N: TryFrom<u64>>(text: &str) -> Option<N> {
    text.bytes().all(|digit| digit.is_ascii_digit()).then(|| text.parse::<u64>().ok()?.try_into().ok())?
}

pub fn number<N: TryFrom<u64> + PartialOrd + Display>(text: &str, range: RangeInclusive<N>) -> Parsed<N> {
    digits(squeeze(text).trim_start_matches('+')).filter(|number| range.contains(number)).ok_or_else(|| {
        format!(
            "{} is not a whole number from {} to {}; write only its digits",
            quoted(text),
            range.start(),
            range.end()
        )
    })
}

pub fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let found =
        choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(squeeze(text).trim_end_matches('.')));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        format!("{} is not possible here; write {}", quoted(text), words.join(" or "))
    })
}

fn is_off(text: &str) -> bool {
    squeeze(text).eq_ignore_ascii_case("off")
}

pub fn keepalive(text: &str) -> Parsed<u16> {
    if is_off(text) { Ok(0) } else { number(text, 0..=u16::MAX) }
}

fn decimal_or_hex(text: &str) -> Option<u32> {
    match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(hex) => u32::from_str_radix(hex, 16).ok().filter(|_| !hex.starts_with('+')),
        None => digits(text),
    }
}

pub fn fwmark(text: &str) -> Parsed<u32> {
    let mark = if is_off(text) { Some(0) } else { decimal_or_hex(&squeeze(text)) };
    mark.ok_or_else(|| {
        format!("{} is no mark; write off, or a 32-bit number such as 51820 or 0xca6c", quoted(text))
    })
}

/// Looks through the rows of a file like `/etc/services`.
fn find_row<T>(path: impl AsRef<std::path::Path>, find: impl Fn(&[&str]) -> Option<T>) -> Option<T> {
    let text = std::fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| find(&line.split('#').next()?.split_whitespace().collect::<Vec<_>>()))
}

pub fn udp_port(text: &str) -> Parsed<u16> {
    let name = squeeze(text);
    let service = |row: &[&str]| match row {
        [first, port, aliases @ ..] if *first == *name || aliases.contains(&name.as_str()) => {
            digits(port.strip_suffix("/udp")?)
        }
        _ => None,
    };
    number(text, 0..=u16::MAX).or_else(|error| find_row("/etc/services", service).ok_or(error))
}

pub fn table(text: &str) -> Parsed<Table> {
    const MAIN: Table = Table::Id(254);
    let named = || {
        let folders = ["/etc/iproute2", "/usr/share/iproute2", "/usr/lib/iproute2"];
        let extra = folders
            .iter()
            .flat_map(|folder| std::fs::read_dir(format!("{folder}/rt_tables.d")))
            .flatten()
            .flatten();
        let mut files = folders
            .iter()
            .map(|folder| format!("{folder}/rt_tables").into())
            .chain(extra.map(|it| it.path()));
        files.find_map(|file| {
            find_row(file, |row| decimal_or_hex(row.first().filter(|_| row.get(1) == Some(&text))?))
        })
    };
    let word = choice(
        text,
        &[
            ("auto", Table::Auto),
            ("off", Table::Off),
            ("main", MAIN),
            ("0", MAIN),
            ("default", Table::Id(253)),
        ],
    );
    word.ok().or_else(|| decimal_or_hex(text).or_else(named).map(Table::Id)).ok_or_else(|| {
        format!(
            "{} is no routing table; write auto, off, a number, or a name from /etc/iproute2/rt_tables",
            quoted(text)
        )
    })
}

pub fn address(text: &str) -> Parsed<IpAddr> {
    let unbracketed = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    unbracketed.parse().map_err(|_| {
        let is_padded = |part: &str| part.len() > 1 && part.starts_with('0') && digits::<u32>(part).is_some();
        match text.contains('.') && text.split('.').any(is_padded) {
            true => {
                format!("{} has a leading zero, which some programs read as octal; remove it", quoted(text))
            }
            false => format!("{} is no IP address; write it like 10.9.0.1 or fd09::1", quoted(text)),
        }
    })
}

/// Host bits are kept. Without a length, it is one address.
pub fn prefix(text: &str) -> Parsed<IpNet> {
    let Some((ip, len)) = text.split_once('/') else { return address(text).map(IpNet::from) };
    let ip = address(ip)?;
    let from_mask =
        || len.parse().ok().filter(|_| ip.is_ipv4()).and_then(|mask| ipnet::ipv4_mask_to_prefix(mask).ok());
    digits(len).or_else(from_mask).and_then(|len| IpNet::new(ip, len).ok()).ok_or_else(|| {
        format!(
            "{} is no prefix; after the / write a length from 0 to {}",
            quoted(text),
            IpNet::from(ip).prefix_len()
        )
    })
}

/// As [`list`], for wg-quick's keys, where a space always ends an item.
pub fn spaced_list<T>(text: &str, item: impl Fn(&str) -> Parsed<T>) -> Parsed<Vec<T>> {
    let around_slash = text.split('/').map(|part| part.trim_matches(is_blank)).collect::<Vec<_>>();
    list(&around_slash.join("/").replace(char::is_whitespace, ","), item)
}

/// Items between commas. wg(8) ignores spaces inside an item; failing that, spaces separate items too.
pub fn list<T>(text: &str, item: impl Fn(&str) -> Parsed<T>) -> Parsed<Vec<T>> {
    let mut items = Vec::new();
    for part in
        text.split([',', ';']).map(|part| part.trim_matches(|it| matches!(it, '"' | '\'') || is_blank(it)))
    {
        let words: Parsed<Vec<T>> =
            part.split(is_blank).map(bare).filter(|word| !word.is_empty()).map(&item).collect();
        match words {
            Ok(words) => items.extend(words),
            Err(error) => items.push(item(&squeeze(part)).map_err(|_| error)?),
        }
    }
    Ok(items)
}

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

pub enum Dns {
    Server(IpAddr),
    Domain(String),
}

fn is_host_name(text: &str) -> bool {
    (1..=254).contains(&text.len())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || matches!(it, '.' | '-' | '_'))
}

pub fn dns(text: &str) -> Parsed<Dns> {
    if text.contains(':') || text.chars().all(|letter| letter.is_ascii_digit() || letter == '.') {
        address(text).map(Dns::Server)
    } else if is_host_name(text.trim_start_matches('~')) {
        Ok(Dns::Domain(text.to_owned()))
    } else {
        Err(format!("{} is neither a server's address nor a search domain", quoted(text)))
    }
}

pub fn name(text: &str) -> Parsed<String> {
    if (1..=MAX_NAME_LEN).contains(&text.chars().count())
        && !text.contains(|it: char| it.is_control() || it == '#')
    {
        return Ok(text.chars().map(plain).collect());
    }
    Err(format!("a name has 1 to {MAX_NAME_LEN} characters, and no # or control characters"))
}

/// `None` for `off`.
pub fn listen_address(text: &str) -> Parsed<Option<SocketAddr>> {
    if squeeze(text).eq_ignore_ascii_case("off") {
        return Ok(None);
    }
    let endpoint = text.parse::<Endpoint>().ok().filter(|it| !it.over_tcp && it.port != 0);
    match endpoint.as_ref().and_then(|it| Some((it.literal()?, it.port))) {
        Some(((ip, None), port)) => Ok(Some((ip, port).into())),
        _ => Err(format!(
            "{} is no address with a port; write it like 127.0.0.1:9586 or [::1]:9586",
            quoted(text)
        )),
    }
}

/// One that peers can send to. A mask is allowed, as keepalived's files have one, and means nothing.
pub fn own_address(text: &str) -> Parsed<IpAddr> {
    let ip = prefix(text)?.addr().to_canonical();
    if Address::from(ip).is_routable() { Ok(ip) } else { Err(format!("peers cannot send to {ip}")) }
}

pub fn cpus(text: &str) -> Parsed<BTreeSet<usize>> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let first = number(first, 0..=MAX_CPU)?;
        Ok(first..=number(last, first..=MAX_CPU)?)
    };
    Ok(list(text, range)?.into_iter().flatten().collect())
}

pub fn words(text: &str) -> Vec<&str> {
    text.split(is_blank).filter(|word| !word.is_empty()).collect()
}

pub fn route(text: &str) -> Parsed<Route> {
    let (prefix, via) = match words(text)[..] {
        [network] => (prefix(network)?, None),
        [network, via, gateway] if via.eq_ignore_ascii_case("via") => {
            (prefix(network)?, Some(address(gateway)?))
        }
        _ => {
            return Err(format!("{} is no route; write it like 10.20.0.0/16 via 198.51.100.9", quoted(text)));
        }
    };
    if via.is_some_and(|via| via.is_ipv4() != prefix.addr().is_ipv4()) {
        return Err("the network and its gateway are of different IP versions".into());
    }
    Ok(Route { prefix: prefix.trunc(), via })
}

pub fn neighbour(text: &str) -> Parsed<(IpAddr, Mac)> {
    if let [ip, mac] = words(text)[..]
        && let Some(mac) = mac.parse().ok().filter(|mac: &Mac| mac.is_station())
    {
        return Ok((address(ip)?, mac));
    }
    Err(format!("{} is no neighbour; write it like 198.51.100.9 02:00:00:00:00:09", quoted(text)))
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    /// A name, or an address without brackets. A link-local one ends in `%` and its link.
    pub host: Box<str>,
    pub port: u16,
    pub over_tcp: bool,
}

impl Endpoint {
    pub fn path(&self, ip: IpAddr) -> Path {
        let via = if self.over_tcp { Via::DialedTcp } else { Via::Udp };
        Path { via, ..Path::to((ip.to_canonical(), self.port).into()) }
    }

    /// The address and the name of its link, unless the host is a name.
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
            format!("{} {why}; write it like vpn.example:51820 or [2001:db8::1]:51820", quoted(&text))
        };
        let (over_tcp, text) = match text.split_once("://") {
            None => (false, text.as_str()),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("tcp") => (true, rest),
            Some(_) => return Err(wrong("is a URL, and only tcp:// is known")),
        };
        let (host, port) = text
            .rsplit_once(':')
            .filter(|(_, port)| !port.ends_with(']'))
            .ok_or_else(|| wrong("has no port"))?;
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let mut endpoint = Self { host: host.to_ascii_lowercase().into(), port: 0, over_tcp };
        match (Self { host: host.into(), port: 0, over_tcp }).literal() {
            Some((ip, None)) => endpoint.host = ip.to_canonical().to_string().into(),
            Some((_, Some(link))) if link.is_empty() || link.contains(['[', ']']) => {
                return Err(wrong("has no link's name after its %"));
            }
            Some((ip, Some(link))) => endpoint.host = format!("{ip}%{link}").into(),
            None if text.parse::<Ipv6Addr>().is_ok() => return Err(wrong("has no port")),
            None if !host.is_empty() && host.chars().all(|it| it.is_ascii_digit() || it == '.') => {
                return Err(address(host).err().unwrap_or_default());
            }
            None if is_host_name(host) => {}
            None => return Err(wrong("has neither an address nor a host name in ASCII")),
        }
        Ok(Self { port: udp_port(port)?, ..endpoint })
    }
}

impl Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(if self.over_tcp { "tcp://" } else { "" })?;
        match self.host.contains(':') {
            true => write!(out, "[{}]:{}", self.host, self.port),
            false => write!(out, "{}:{}", self.host, self.port),
        }
    }
}
