//! Builds IP packets with correct lengths and checksums, whatever else is in them.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use super::choices::Choices;
use super::parsed::*;

#[derive(Clone, Debug)]
pub struct Packet {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    pub class: u8,
    pub ttl: u8,
    pub id: u16,
    pub may_fragment: bool,
    /// IPv6's extension headers with their types, or IPv4's options.
    pub extensions: Vec<(u8, Vec<u8>)>,
    /// The transport header and data. Its checksum is filled in later; all ones in a UDP header's field asks for none.
    pub transport: Vec<u8>,
}

impl Packet {
    pub fn new(source: IpAddr, destination: IpAddr, protocol: u8, transport: Vec<u8>) -> Self {
        Self {
            source,
            destination,
            protocol,
            class: 0,
            ttl: 64,
            id: 0,
            may_fragment: false,
            extensions: Vec::new(),
            transport,
        }
    }

    fn with_ports(from: SocketAddr, to: SocketAddr, protocol: u8, rest: &[&[u8]]) -> Self {
        let transport = [&from.port().to_be_bytes()[..], &to.port().to_be_bytes(), &rest.concat()].concat();
        Self::new(from.ip(), to.ip(), protocol, transport)
    }

    pub fn udp(from: SocketAddr, to: SocketAddr, data: &[u8]) -> Self {
        Self::with_ports(from, to, UDP, &[&(8 + data.len() as u16).to_be_bytes(), &[0; 2], data])
    }

    pub fn tcp(from: SocketAddr, to: SocketAddr, header: &Tcp, data: &[u8]) -> Self {
        let Tcp { sequence, acknowledged, flags, window, options } = header;
        let numbers = [sequence.to_be_bytes(), acknowledged.to_be_bytes()].concat();
        let words = (5 + options.len() as u8 / 4) << 4;
        Self::with_ports(
            from,
            to,
            TCP,
            &[&numbers, &[words, *flags], &window.to_be_bytes(), &[0; 4], options, data],
        )
    }

    /// `kinds` holds the ICMP type to use for IPv4, then the one for IPv6.
    pub fn icmp(source: IpAddr, destination: IpAddr, kinds: [u8; 2], parameter: u32, body: &[u8]) -> Self {
        let (protocol, kind) = if source.is_ipv4() { (ICMP, kinds[0]) } else { (ICMPV6, kinds[1]) };
        Self::new(source, destination, protocol, [&[kind, 0, 0, 0], &parameter.to_be_bytes(), body].concat())
    }

    /// Adds options or extension headers.
    pub fn add_extensions(&mut self, choices: &mut Choices) {
        for _ in 0..=choices.below(3) {
            let len = if self.source.is_ipv4() {
                choices.pick(&[4, 8, 12])
            } else {
                choices.pick(&[8, 8, 16, 200])
            };
            let mut bytes = vec![0; len];
            bytes[..2].copy_from_slice(&[choices.byte_like(&[7, 0x83, 0x94, 1]), len as u8]);
            if choices.one_in(4) {
                bytes.iter_mut().zip(choices.bytes(12)).for_each(|(byte, any)| *byte = *any);
            }
            self.extensions.push((choices.pick(&[60, 0, 43]), bytes));
        }
    }

    /// The transport header and data, with the checksum filled in.
    pub fn finished_transport(&self) -> Vec<u8> {
        let mut transport = self.transport.clone();
        let at = match self.protocol {
            TCP => 16,
            UDP => 6,
            _ => 2,
        };
        if let Some(field) = transport.get_mut(at..at + 2) {
            let has_none = self.protocol == UDP && field == [0xff; 2];
            field.fill(0);
            let sum = match transport_checksum(self.source, self.destination, self.protocol, &transport) {
                _ if has_none => 0,
                0 if self.protocol == UDP => 0xffff,
                sum => sum,
            };
            transport[at..at + 2].copy_from_slice(&sum.to_be_bytes());
        }
        transport
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.with_ip_headers(&self.finished_transport(), None)
    }

    /// The IP fragment that carries this range of `transport`, which comes from `finished_transport`.
    pub fn fragment(&self, transport: &[u8], range: Range<usize>) -> Vec<u8> {
        let fragment =
            FragmentInfo { id: self.id.into(), offset: range.start, more: range.end < transport.len() };
        self.with_ip_headers(&transport[range], Some(fragment))
    }

    /// Puts this packet's IP headers before `data`.
    pub fn with_ip_headers(&self, data: &[u8], fragment: Option<FragmentInfo>) -> Vec<u8> {
        let addresses = [octets(self.source), octets(self.destination)].concat();
        let mut bytes = Vec::with_capacity(data.len() + 128);
        if self.source.is_ipv4() {
            let options: Vec<u8> = self.extensions.iter().flat_map(|(_, bytes)| bytes).copied().collect();
            let flags = fragment.map_or(0, |it| (it.offset / 8) as u16 | u16::from(it.more) << 13);
            let flags = flags | u16::from(!self.may_fragment) << 14;
            bytes.extend([0x45 + options.len() as u8 / 4, self.class]);
            bytes.extend(
                [(20 + options.len() + data.len()) as u16, self.id, flags].map(u16::to_be_bytes).concat(),
            );
            bytes.extend([&[self.ttl, self.protocol, 0, 0][..], &addresses, &options].concat());
            fix_header_checksum(&mut bytes);
        } else {
            bytes.extend([0x60 | self.class >> 4, self.class << 4, 0, 0, 0, 0, 0, self.ttl]);
            bytes.extend(addresses);
            let fragment_header = fragment.map(|it| {
                let offset_and_more = (it.offset as u32 & 0xfff8) | u32::from(it.more);
                (FRAGMENT, [offset_and_more.to_be_bytes(), it.id.to_be_bytes()].concat())
            });
            let mut next_header_at = 6;
            for (kind, header) in self.extensions.iter().chain(&fragment_header) {
                (bytes[next_header_at], next_header_at) = (*kind, bytes.len());
                bytes.extend([0, (header.len() / 8 - 1) as u8]);
                bytes.extend(&header[2..]);
            }
            bytes[next_header_at] = self.protocol;
            let len = (bytes.len() - 40 + data.len()) as u16;
            bytes[4..6].copy_from_slice(&len.to_be_bytes());
        }
        bytes.extend(data);
        bytes
    }
}

#[derive(Clone, Debug, Default)]
pub struct Tcp {
    pub sequence: u32,
    pub acknowledged: u32,
    pub flags: u8,
    pub window: u16,
    pub options: Vec<u8>,
}

pub fn tcp_options(choices: &mut Choices) -> Vec<u8> {
    let mut options = Vec::new();
    for _ in 0..choices.below(5) {
        match choices.below(8) {
            0 | 1 => options.extend([2, 4, choices.byte_like(&[5, 0, 0xff]), choices.byte()]),
            2 => options.extend([3, 3, choices.byte_like(&[0, 7, 14, 15])]),
            3 => options.extend([4, 2]),
            4 => options.push(1),
            // Selective acknowledgements and timestamps.
            5 | 6 => options.extend([&[choices.pick(&[5, 8]), 10][..], &choices.filler(8)].concat()),
            _ => options.extend(choices.bytes(8)),
        }
    }
    options.resize(options.len().next_multiple_of(4).min(40), 0);
    options
}
