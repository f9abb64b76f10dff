//! A separate IP parser and checksum for the targets' checks. It shares no code with the product.

use std::net::IpAddr;

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const FRAGMENT: u8 = 44;
pub const ICMPV6: u8 = 58;

pub fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

pub fn long(bytes: &[u8], at: usize) -> u32 {
    u32::from(word(bytes, at)) << 16 | u32::from(word(bytes, at + 2))
}

pub fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// The Internet checksum (RFC 1071). It is zero over bytes that include their correct checksum.
pub fn checksum(parts: &[&[u8]]) -> u16 {
    let mut sum = 0u64;
    for part in parts {
        let (words, tail) = part.as_chunks();
        sum += words.iter().map(|word| u64::from(u16::from_be_bytes(*word))).fold(0, u64::wrapping_add);
        sum += tail.first().map_or(0, |last| u64::from(*last) << 8);
    }
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    !(sum as u16)
}

pub fn transport_checksum(source: IpAddr, destination: IpAddr, protocol: u8, transport: &[u8]) -> u16 {
    let len = (transport.len() as u16).to_be_bytes();
    match protocol {
        ICMP => checksum(&[transport]),
        _ => checksum(&[&octets(source), &octets(destination), &[0, protocol], &len, transport]),
    }
}

/// The fragmentation fields of an IPv4 header, or of an IPv6 fragment header.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FragmentInfo {
    pub id: u32,
    pub offset: usize,
    pub more: bool,
}

#[derive(Debug)]
pub struct Parsed<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// The packet, cut to the length that its IP header states.
    pub bytes: &'a [u8],
    /// The transport protocol, or 255 if the extension headers run past the end.
    pub protocol: u8,
    /// The transport header and data. For a fragment, it is all of the fragment's data.
    pub transport: &'a [u8],
    pub fragment: Option<FragmentInfo>,
}

impl<'a> Parsed<'a> {
    pub fn of(bytes: &'a [u8]) -> Option<Self> {
        match bytes.first()? >> 4 {
            4 if bytes.len() >= 20 && bytes[0] & 15 >= 5 => Self::v4(bytes.get(..word(bytes, 2).into())?),
            6 if bytes.len() >= 40 => Self::v6(bytes.get(..40 + usize::from(word(bytes, 4)))?),
            _ => None,
        }
    }

    fn v4(bytes: &'a [u8]) -> Option<Self> {
        let transport = bytes.get(usize::from(bytes.first()? & 15) * 4..)?;
        let (id, bits) = (word(bytes, 4).into(), word(bytes, 6));
        let fragment = FragmentInfo { id, offset: usize::from(bits & 0x1fff) * 8, more: bits & 0x2000 != 0 };
        let [source, destination] = [12, 16].map(|at| IpAddr::from(long(bytes, at).to_be_bytes()));
        let fragment = (bits & 0x3fff != 0).then_some(fragment);
        Some(Self { source, destination, bytes, protocol: bytes[9], transport, fragment })
    }

    fn v6(bytes: &'a [u8]) -> Option<Self> {
        let address = |at: usize| bytes[at..].first_chunk::<16>().copied().map(IpAddr::from);
        let mut protocol = bytes[6];
        let mut transport = &bytes[40..];
        let mut fragment: Option<FragmentInfo> = None;
        while fragment.is_none() && matches!(protocol, 0 | 43 | FRAGMENT | 60) {
            let extra = transport.get(1).filter(|_| protocol != FRAGMENT).map_or(0, |it| usize::from(*it));
            let Some(header) = transport.split_off(..8 + 8 * extra) else {
                protocol = 255;
                break;
            };
            let (id, offset, more) = (long(header, 4), usize::from(word(header, 2) & !7), header[3] & 1 == 1);
            fragment = (protocol == FRAGMENT).then_some(FragmentInfo { id, offset, more });
            protocol = header[0];
        }
        Some(Self { source: address(8)?, destination: address(24)?, bytes, protocol, transport, fragment })
    }

    pub fn header(&self) -> &'a [u8] {
        &self.bytes[..self.bytes.len() - self.transport.len()]
    }

    pub fn header_is_intact(&self) -> bool {
        self.source.is_ipv6() || checksum(&[self.header()]) == 0
    }

    fn is_icmp(&self) -> bool {
        self.protocol == if self.source.is_ipv4() { ICMP } else { ICMPV6 }
    }

    /// Whether this is unfragmented TCP, UDP or ICMP with a correct checksum. UDP may also have none.
    pub fn is_intact(&self) -> bool {
        let is_known = matches!(self.protocol, TCP | UDP) || self.is_icmp();
        (is_known
            && self.fragment.is_none()
            && self.transport.len() >= if self.protocol == TCP { 20 } else { 8 })
            && ((self.protocol == UDP && word(self.transport, 6) == 0)
                || transport_checksum(self.source, self.destination, self.protocol, self.transport) == 0)
    }

    pub fn icmp_type(&self) -> Option<u8> {
        self.transport.first().copied().filter(|_| self.is_icmp() && self.fragment.is_none())
    }

    pub fn is_icmp_error(&self) -> bool {
        self.icmp_type()
            .is_some_and(|it| if self.source.is_ipv4() { matches!(it, 3 | 11 | 12) } else { it < 128 })
    }
}

/// Zeroes the IPv4 identifier, which routers may rewrite. The header checksum becomes zero if it was correct.
pub fn without_id(packet: &[u8]) -> Vec<u8> {
    let mut bytes = packet.to_vec();
    if let Some(header) = v4_header(&mut bytes) {
        let residue = checksum(&[header]);
        header[4..6].fill(0);
        header[10..12].copy_from_slice(&residue.to_be_bytes());
    }
    bytes
}

/// Recomputes an IPv4 header checksum, so that a mutated packet gets past the product's first check.
pub fn fix_header_checksum(packet: &mut [u8]) {
    if let Some(header) = v4_header(packet) {
        header[10..12].fill(0);
        let sum = checksum(&[header]);
        header[10..12].copy_from_slice(&sum.to_be_bytes());
    }
}

fn v4_header(packet: &mut [u8]) -> Option<&mut [u8]> {
    let first = packet.first().copied().filter(|first| (0x45..=0x4f).contains(first))?;
    packet.get_mut(..usize::from(first & 15) * 4)
}
