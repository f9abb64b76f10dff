//! The fast path's headers, read and written a word at a time: unfragmented IPv4 without options, on untagged
//! Ethernet. The views of `ip` and `ethernet` handle every packet, but take several times as long.

use std::mem::offset_of;

use crate::Address;
use crate::ethernet::{HEADER_LEN, Mac};
use crate::flow_tuple::{Side, TransportAddress};
use crate::ip::{DEFAULT_TTL, DONT_FRAGMENT, TCP, UDP, V4_HEADER_LEN};
use crate::transport::{TcpHeader, UDP_HEADER_LEN, UdpHeader, tcp};

/// The Ethernet, IPv4 and UDP headers in front of a tunnel datagram.
pub const OUTER_HEADERS_LEN: usize = HEADER_LEN + V4_HEADER_LEN + UDP_HEADER_LEN;
/// The bytes that are read, up to TCP's flags. A shorter packet, in a frame without padding, takes the slow path.
const VIEW_LEN: usize = V4_HEADER_LEN + 14;

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

#[inline(always)]
fn fold(sum: u64) -> u16 {
    let (low, carry) = (sum as u32).overflowing_add((sum >> 32) as u32);
    let sum = low + u32::from(carry);
    (sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16
}

/// A copy of a valid IPv4 header, and of the start of the transport header.
#[derive(Clone, Copy)]
pub struct SimpleIpv4 {
    words: [u32; 7],
    tcp_flags: u8,
}

impl SimpleIpv4 {
    #[inline(always)]
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let view = bytes.first_chunk::<VIEW_LEN>()?;
        let packet =
            Self { words: std::array::from_fn(|at| word(view, 4 * at)), tcp_flags: view[VIEW_LEN - 1] };
        let [first, second, third, source, destination, ..] = packet.words.map(u64::from);
        let is_simple = first >> 24 == 0x45 && second as u16 & !DONT_FRAGMENT == 0;
        let is_intact = fold(first + second + third + source + destination) == u16::MAX;
        (is_simple
            && is_intact
            && (V4_HEADER_LEN + UDP_HEADER_LEN..=bytes.len()).contains(&packet.total_len()))
        .then_some(packet)
    }

    /// Reads the packet in an Ethernet frame, if that is from a unicast MAC address to `ours`.
    #[inline(always)]
    pub fn read_frame(frame: &[u8], ours: Mac) -> Option<Self> {
        let (header, rest) = frame.split_first_chunk::<HEADER_LEN>()?;
        (header[..6] == ours.0 && header[6] & 1 == 0 && header[12..] == [8, 0]).then(|| Self::read(rest))?
    }

    #[inline(always)]
    pub fn total_len(&self) -> usize {
        usize::from(self.words[0] as u16)
    }

    #[inline(always)]
    pub fn class(&self) -> u8 {
        (self.words[0] >> 16) as u8
    }

    #[inline(always)]
    pub fn ttl(&self) -> u8 {
        (self.words[2] >> 24) as u8
    }

    #[inline(always)]
    fn protocol(&self) -> u8 {
        (self.words[2] >> 16) as u8
    }

    #[inline(always)]
    pub fn source(&self) -> u32 {
        self.words[3]
    }

    #[inline(always)]
    pub fn destination(&self) -> u32 {
        self.words[4]
    }

    #[inline(always)]
    pub fn may_be_syn(&self) -> bool {
        self.protocol() == TCP && self.tcp_flags & tcp::SYN != 0
    }

    /// The source port, if this is UDP to `port` that fills the packet, and whether it has a checksum.
    #[inline(always)]
    pub fn as_udp_to(&self, port: u16) -> Option<(u16, bool)> {
        let [.., ports, rest] = self.words;
        let fills = (rest >> 16) as usize + V4_HEADER_LEN == self.total_len();
        (self.protocol() == UDP && ports as u16 == port && fills)
            .then_some(((ports >> 16) as u16, rest as u16 != 0))
    }

    #[inline(always)]
    pub fn may_fragment(&self) -> bool {
        self.words[1] as u16 & DONT_FRAGMENT == 0
    }

    /// The protocol, the source and the destination, if this is UDP or has a whole TCP header.
    #[inline(always)]
    pub fn flow_tuple(&self) -> Option<(u8, TransportAddress, TransportAddress)> {
        let is_tcp = self.protocol() == TCP && self.total_len() >= V4_HEADER_LEN + size_of::<TcpHeader>();
        let end =
            |address: u32, port: u32| TransportAddress { address: Address::v4(address), port: port as u16 };
        let [.., source, destination, ports, _] = self.words;
        (is_tcp || self.protocol() == UDP)
            .then(|| (self.protocol(), end(source, ports >> 16), end(destination, ports)))
    }

    /// Rewrites the source or the destination, sets the IP identifier if one is given, and lowers the TTL.
    #[inline(always)]
    pub fn translate(&self, bytes: &mut [u8], side: Side, new: TransportAddress, id: Option<u16>) {
        let [first, second, third, source, destination, ports, _] = self.words;
        let (address, port) = (new.address.low_bits(), u32::from(new.port));
        let (new_source, new_destination, new_ports) = match side {
            Side::Source => (address, destination, port << 16 | ports & 0xffff),
            Side::Destination => (source, address, ports & 0xffff_0000 | port),
        };
        let second = id.map_or(second, |id| u32::from(id) << 16 | second & 0xffff);
        let (third, addresses) =
            ((third & 0xffff_0000) - (1 << 24), u64::from(new_source) + u64::from(new_destination));
        let checksum = !fold(u64::from(first) + u64::from(second) + u64::from(third) + addresses);
        let words = [second, third | u32::from(checksum), new_source, new_destination, new_ports];
        for (room, word) in bytes[4..24].as_chunks_mut().0.iter_mut().zip(words) {
            *room = word.to_be_bytes();
        }

        let is_udp = self.protocol() == UDP;
        let at = V4_HEADER_LEN
            + if is_udp { offset_of!(UdpHeader, checksum) } else { offset_of!(TcpHeader, checksum) };
        let old = u16::from_be_bytes([bytes[at], bytes[at + 1]]);
        let without_old = u64::from(!old) + u64::from(!source) + u64::from(!destination) + u64::from(!ports);
        let checksum = match (is_udp, old, !fold(without_old + addresses + u64::from(new_ports))) {
            // In UDP a checksum of zero means none.
            (true, 0, _) => 0,
            (true, _, 0) => u16::MAX,
            (.., checksum) => checksum,
        };
        bytes[at..at + 2].copy_from_slice(&checksum.to_be_bytes());
    }

    /// `bytes` must be the packet that was read, and its TTL above zero.
    #[inline(always)]
    pub fn lower_ttl(&self, bytes: &mut [u8]) {
        // RFC 1624, equation 3.
        let checksum = !fold(u64::from(!(self.words[2] as u16)) + 0xfeff);
        let third = (self.words[2] & 0xffff_0000).wrapping_sub(1 << 24) | u32::from(checksum);
        bytes[8..12].copy_from_slice(&third.to_be_bytes());
    }
}

#[inline(always)]
pub fn write_link_header(header: &mut [u8], destination: Mac, source: Mac) {
    header[..6].copy_from_slice(&destination.0);
    header[6..12].copy_from_slice(&source.0);
    header[12..HEADER_LEN].copy_from_slice(&[8, 0]);
}

/// The IPv4 and UDP headers that we put in front of a tunnel datagram.
pub struct OuterHeaders {
    pub source: (u32, u16),
    pub destination: (u32, u16),
    pub class: u8,
    pub id: u16,
    /// Whether the device computes the UDP checksum. If not, the datagram goes without one.
    pub is_offloaded: bool,
}

impl OuterHeaders {
    #[inline(always)]
    pub fn write(&self, headers: &mut [u8], datagram_len: u16) {
        let ((source, from), (destination, to)) = (self.source, self.destination);
        let udp_len = u32::from(datagram_len) + UDP_HEADER_LEN as u32;
        let first = 0x4500_0000 | u32::from(self.class) << 16 | (udp_len + V4_HEADER_LEN as u32);
        let (second, third) = (u32::from(self.id) << 16, u32::from(DEFAULT_TTL) << 24 | u32::from(UDP) << 16);
        let addresses = u64::from(source) + u64::from(destination);
        let checksum = !fold(u64::from(first) + u64::from(second) + u64::from(third) + addresses);
        let pseudo_header =
            if self.is_offloaded { fold(addresses + u64::from(UDP) + u64::from(udp_len)) } else { 0 };
        let ports = u32::from(from) << 16 | u32::from(to);
        let words = [
            first,
            second,
            third | u32::from(checksum),
            source,
            destination,
            ports,
            udp_len << 16 | u32::from(pseudo_header),
        ];
        for (at, word) in words.into_iter().enumerate() {
            headers[4 * at..4 * at + 4].copy_from_slice(&word.to_be_bytes());
        }
    }
}
