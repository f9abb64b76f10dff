//! Packets built by etherparse. Comparing with one checks every checksum against a recomputed one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use etherparse::{
    IpFragOffset, IpHeaders, IpNumber, Ipv4Header, Ipv6FragmentHeader, Ipv6Header, PacketBuilder, TcpHeader,
};
use ipnet::IpNet;
pub use lanegate_packet::transport::tcp::{ACK, FIN, RST, SYN};

/// Tests name IPv4 addresses, and each of those stands for an IPv6 address too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Version {
    V4,
    V6,
}

pub const BOTH: [Version; 2] = [Version::V4, Version::V6];

impl Version {
    pub fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }

    pub fn ip(self, text: &str) -> IpAddr {
        let v4: Ipv4Addr = text.parse().unwrap();
        self.pick(v4.into(), Ipv6Addr::from(0x2001_0db8 << 96 | u128::from(v4.to_bits())).into())
    }

    pub fn at(self, text: &str, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip(text), port)
    }

    pub fn net(self, text: &str) -> IpNet {
        let (address, len) = text.split_once('/').unwrap();
        let len: u8 = len.parse().unwrap();
        IpNet::new(self.ip(address), if len == 0 { 0 } else { len + self.pick(0, 96) }).unwrap()
    }
}

pub fn nets(text: &str) -> Vec<IpNet> {
    BOTH.map(|version| version.net(text)).into()
}

/// An ICMP type and code, for IPv4 and for IPv6.
pub type Icmp = [(u8, u8); 2];
pub const NO_ROUTE: Icmp = [(3, 0), (1, 0)];
pub const NO_HOST: Icmp = [(3, 1), (1, 3)];
pub const CLOSED_PORT: Icmp = [(3, 3), (1, 4)];
pub const PROHIBITED: Icmp = [(3, 13), (1, 1)];
pub const TOO_BIG: Icmp = [(3, 4), (2, 0)];
pub const TTL_EXPIRED: Icmp = [(11, 0), (3, 0)];
pub const REASSEMBLY_EXPIRED: Icmp = [(11, 1), (3, 1)];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Body {
    Udp,
    Tcp {
        flags: u8,
        sequence: u32,
        acknowledged: u32,
    },
    /// The identifier is the asker's port.
    Ping,
    Pong,
    Icmp(Icmp, u32),
}

pub const fn tcp(flags: u8) -> Body {
    Body::Tcp { flags, sequence: 1000, acknowledged: 1000 }
}

#[derive(Clone, Debug)]
pub struct Packet {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub body: Body,
    pub ttl: u8,
    pub id: u16,
    pub may_fragment: bool,
    pub ip_options: Vec<u8>,
    pub tcp_options: Vec<u8>,
    pub data: Vec<u8>,
}

impl Body {
    pub fn between(self, from: SocketAddr, to: SocketAddr) -> Packet {
        let (ip_options, tcp_options, data) = Default::default();
        Packet { from, to, body: self, ttl: 64, id: 0, may_fragment: false, ip_options, tcp_options, data }
    }
}

impl Packet {
    pub fn bytes(&self) -> Vec<u8> {
        let headers = match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut header =
                    Ipv4Header::new(0, self.ttl, IpNumber::UDP, from.octets(), to.octets()).unwrap();
                (header.identification, header.dont_fragment) = (self.id, !self.may_fragment);
                header.options = self.ip_options[..].try_into().unwrap();
                IpHeaders::Ipv4(header, Default::default())
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let (source, destination) = (from.octets(), to.octets());
                let header = Ipv6Header { source, destination, hop_limit: self.ttl, ..Default::default() };
                IpHeaders::Ipv6(header, Default::default())
            }
            _ => panic!("two IP versions"),
        };
        let (builder, mut bytes) = (PacketBuilder::ip(headers), Vec::new());
        let ([v4, v6], parameter) = match self.body {
            Body::Udp => {
                builder.udp(self.from.port(), self.to.port()).write(&mut bytes, &self.data).unwrap();
                return bytes;
            }
            Body::Tcp { flags, sequence, acknowledged } => {
                let mut header = TcpHeader::new(self.from.port(), self.to.port(), sequence, 1000);
                [header.syn, header.ack, header.fin, header.rst] =
                    [SYN, ACK, FIN, RST].map(|it| flags & it != 0);
                header.acknowledgment_number = acknowledged;
                header.set_options_raw(&self.tcp_options).unwrap();
                builder.tcp_header(header).write(&mut bytes, &self.data).unwrap();
                return bytes;
            }
            Body::Ping => ([(8, 0), (128, 0)], u32::from(self.from.port()) << 16),
            Body::Pong => ([(0, 0), (129, 0)], u32::from(self.to.port()) << 16),
            Body::Icmp(kinds, parameter) => (kinds, parameter),
        };
        if self.from.is_ipv4() {
            builder.icmpv4_raw(v4.0, v4.1, parameter.to_be_bytes()).write(&mut bytes, &self.data).unwrap();
        } else {
            builder.icmpv6_raw(v6.0, v6.1, parameter.to_be_bytes()).write(&mut bytes, &self.data).unwrap();
        }
        bytes
    }

    pub fn with_len(self, len: usize) -> Self {
        Self { data: (self.bytes().len()..len).map(|at| (at % 251) as u8).collect(), ..self }
    }

    pub fn from(&self, from: SocketAddr) -> Self {
        Self { from, ..self.clone() }
    }

    pub fn to(&self, to: SocketAddr) -> Self {
        Self { to, ..self.clone() }
    }

    /// The packet after one router has forwarded it.
    pub fn hop(&self) -> Self {
        Self { ttl: self.ttl - 1, ..self.clone() }
    }

    pub fn reply(&self) -> Self {
        let body = match self.body {
            Body::Ping => Body::Pong,
            Body::Tcp { flags, .. } => tcp(flags | ACK),
            other => other,
        };
        Self { data: self.data.clone(), ..body.between(self.to, self.from) }
    }

    pub fn error(&self, reporter: IpAddr, kind: Icmp, parameter: u32) -> Self {
        let mut data = self.bytes();
        data.truncate(if self.from.is_ipv4() { 576 - 28 } else { 1280 - 48 });
        Self { data, ..Body::Icmp(kind, parameter).between(SocketAddr::new(reporter, 0), self.from) }
    }

    /// Splits the packet into fragments with at most `step` bytes of data each.
    pub fn fragments(&self, step: usize) -> Vec<Vec<u8>> {
        let bytes = self.bytes();
        let data = &bytes[header_len(&bytes)..];
        (0..)
            .step_by(step)
            .zip(data.chunks(step))
            .map(|(at, part)| self.fragment(at, part, at + step < data.len()))
            .collect()
    }

    pub fn fragment(&self, at: usize, part: &[u8], more: bool) -> Vec<u8> {
        let (bytes, offset) = (self.bytes(), IpFragOffset::try_new(at as u16 / 8).unwrap());
        if let Ok((mut header, _)) = Ipv4Header::from_slice(&bytes) {
            (header.dont_fragment, header.more_fragments, header.fragment_offset) = (false, more, offset);
            header.set_payload_len(part.len()).unwrap();
            header.header_checksum = header.calc_header_checksum();
            return [&header.to_bytes()[..], part].concat();
        }
        let (mut header, _) = Ipv6Header::from_slice(&bytes).unwrap();
        let extension = Ipv6FragmentHeader::new(header.next_header, offset, more, self.id.into());
        (header.next_header, header.payload_length) =
            (IpNumber::IPV6_FRAGMENTATION_HEADER, 8 + part.len() as u16);
        [&header.to_bytes()[..], &extension.to_bytes(), part].concat()
    }
}

pub fn header_len(bytes: &[u8]) -> usize {
    Ipv4Header::from_slice(bytes).map_or(40, |(header, _)| header.header_len())
}

/// The source address and port of a TCP segment, a UDP datagram or an echo request.
pub fn source_of(bytes: &[u8]) -> SocketAddr {
    let (address, is_icmp) = match Ipv4Header::from_slice(bytes) {
        Ok((header, _)) => (IpAddr::from(header.source), header.protocol == IpNumber::ICMP),
        Err(_) => (Ipv6Header::from_slice(bytes).unwrap().0.source.into(), bytes[6] == 58),
    };
    let at = header_len(bytes) + if is_icmp { 4 } else { 0 };
    SocketAddr::new(address, u16::from_be_bytes([bytes[at], bytes[at + 1]]))
}

/// Checks an IPv4 header, and clears what the router is free to choose in it.
pub fn without_id(bytes: &[u8]) -> Vec<u8> {
    let Ok((mut header, rest)) = Ipv4Header::from_slice(bytes) else { return bytes.to_vec() };
    assert_eq!(header.header_checksum, header.calc_header_checksum());
    (header.identification, header.dont_fragment, header.header_checksum) = (0, false, 0);
    [&header.to_bytes()[..], rest].concat()
}

/// Puts together fragments that are in order and no longer than `mtu`.
pub fn join(fragments: &[Vec<u8>], mtu: usize) -> Vec<u8> {
    let (mut data, mut ids, mut head) = (Vec::new(), Vec::new(), Vec::new());
    for (at, piece) in fragments.iter().enumerate() {
        assert!(piece.len() <= mtu, "{} bytes", piece.len());
        let expected = (data.len(), at + 1 < fragments.len());
        if let Ok((mut header, rest)) = Ipv4Header::from_slice(piece) {
            assert_eq!(
                (header.header_checksum, piece.len()),
                (header.calc_header_checksum(), header.total_len.into())
            );
            assert_eq!((usize::from(header.fragment_offset.value()) * 8, header.more_fragments), expected);
            ids.push(u32::from(header.identification));
            data.extend(rest);
            header.fragment_offset = IpFragOffset::ZERO;
            header.set_payload_len(data.len()).unwrap();
            header.header_checksum = header.calc_header_checksum();
            head = header.to_bytes().to_vec();
        } else {
            let (mut header, rest) = Ipv6Header::from_slice(piece).unwrap();
            assert_eq!((header.next_header.0, usize::from(header.payload_length)), (44, rest.len()));
            let (extension, rest) = Ipv6FragmentHeader::from_slice(rest).unwrap();
            assert_eq!(
                (usize::from(extension.fragment_offset.value()) * 8, extension.more_fragments),
                expected
            );
            ids.push(extension.identification);
            data.extend(rest);
            (header.next_header, header.payload_length) = (extension.next_header, data.len() as u16);
            head = header.to_bytes().to_vec();
        }
    }
    assert!(ids.len() > 1 && ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    [head, data].concat()
}
