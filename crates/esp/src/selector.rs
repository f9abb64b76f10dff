//! Traffic selectors: which inner packets an SA may carry (RFC 4301, section 4.4.1.1).

use std::fmt;

use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_packet::ip::{self, IpView, V4_HEADER_LEN, V6_HEADER_LEN};
use serde::{Deserialize, Serialize};

/// The other protocols that start with two ports: DCCP, SCTP and UDP-Lite.
const WITH_PORTS: [u8; 3] = [33, 132, 136];

/// Matches a port whose bits under `mask` are those of `port`. The default matches any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PortMask {
    pub port: u16,
    pub mask: u16,
}

/// For ICMP, the source port is the type, and the destination port the code.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Selector {
    pub source: IpNet,
    pub destination: IpNet,
    /// Zero matches any.
    pub protocol: u8,
    pub source_port: PortMask,
    pub destination_port: PortMask,
}

impl Selector {
    pub fn between(source: IpNet, destination: IpNet) -> Self {
        Self {
            source,
            destination,
            protocol: 0,
            source_port: PortMask::default(),
            destination_port: PortMask::default(),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let port = |PortMask { port, mask }| match mask {
            0 => String::new(),
            _ if mask == u16::MAX => format!(" port {port}"),
            _ => format!(" ports {}-{}", port & mask, port | !mask),
        };
        write!(
            out,
            "{}{} to {}{}",
            self.source,
            port(self.source_port),
            self.destination,
            port(self.destination_port)
        )?;
        if self.protocol == 0 { Ok(()) } else { write!(out, ", protocol {}", self.protocol) }
    }
}

/// The source and the destination as they stand in the header, and the bits of them that count.
enum Addresses {
    V4 { bits: u64, mask: u64 },
    V6 { bits: [u128; 2], mask: [u128; 2] },
}

/// A selector in the form that is quick to match.
pub struct Matcher {
    addresses: Addresses,
    /// `None` if any protocol and port match.
    transport: Option<(u8, [PortMask; 2])>,
}

impl From<&Selector> for Matcher {
    fn from(selector: &Selector) -> Self {
        let prefixes = [selector.source, selector.destination];
        let [bits, mask] = [prefixes.map(|it| it.network()), prefixes.map(|it| it.netmask())];
        let addresses = if selector.source.addr().is_ipv4() {
            let [bits, mask] = [bits, mask].map(|pair| {
                pair.into_iter().fold(0, |both, ip| both << 32 | u64::from(Address::from(ip).low_bits()))
            });
            Addresses::V4 { bits, mask }
        } else {
            let [bits, mask] = [bits, mask].map(|pair| pair.map(|ip| Address::from(ip).bits()));
            Addresses::V6 { bits, mask }
        };
        let ports = [selector.source_port, selector.destination_port];
        let is_narrow = selector.protocol != 0 || ports.iter().any(|it| it.mask != 0);
        Self { addresses, transport: is_narrow.then_some((selector.protocol, ports)) }
    }
}

impl Matcher {
    #[inline(always)]
    pub fn matches(&self, packet: &mut [u8]) -> bool {
        let has_addresses = match &self.addresses {
            Addresses::V4 { bits, mask } => packet.first_chunk::<V4_HEADER_LEN>().is_some_and(|header| {
                let both = header.last_chunk().map_or(0, |both| u64::from_be_bytes(*both));
                header[0] >> 4 == 4 && both & mask == *bits
            }),
            Addresses::V6 { bits, mask } => packet.first_chunk::<V6_HEADER_LEN>().is_some_and(|header| {
                let (_, both) = header.as_rchunks();
                header[0] >> 4 == 6 && (0..2).all(|at| u128::from_be_bytes(both[at]) & mask[at] == bits[at])
            }),
        };
        has_addresses
            && self.transport.is_none_or(|(protocol, ports)| matches_transport(packet, protocol, ports))
    }
}

/// A later fragment has no ports, so it matches only a selector that names none.
#[inline(never)]
fn matches_transport(bytes: &mut [u8], protocol: u8, masks: [PortMask; 2]) -> bool {
    let Ok(packet) = IpView::parse(bytes) else { return false };
    let Some(upper) = packet.upper().filter(|upper| protocol == 0 || upper.protocol == protocol) else {
        return false;
    };
    let has_ports = matches!(upper.protocol, ip::TCP | ip::UDP) || WITH_PORTS.contains(&upper.protocol);
    let ports = match *packet.payload(&upper) {
        _ if !upper.has_header() => None,
        [a, b, c, d, ..] if has_ports => Some([[a, b], [c, d]].map(u16::from_be_bytes)),
        [kind, code, ..] if matches!(upper.protocol, ip::ICMP | ip::ICMPV6) => {
            Some([kind.into(), code.into()])
        }
        _ => None,
    };
    (0..2).all(|at| {
        masks[at].mask == 0 || ports.is_some_and(|it| (it[at] ^ masks[at].port) & masks[at].mask == 0)
    })
}
