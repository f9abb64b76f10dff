//! The fast path's headers, read and written a word at a time: unfragmented IPv4 without options, and IPv6 without
//! extension headers. The views of `ip` handle every packet, but take several times as long.

mod v4;
mod v6;

use std::mem::offset_of;

pub use self::v4::SimpleIpv4;
pub use self::v6::SimpleIpv6;
use crate::Address;
use crate::flow_tuple::{Side, TransportAddress};
use crate::ip::{TCP, UDP};
use crate::transport::{TcpHeader, UdpHeader, tcp};

/// The bytes that are read after the IP header, up to TCP's flags. A shorter packet, in a frame without padding, takes
/// the slow path.
const TRANSPORT_LEN: usize = 14;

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

/// A copy of the start of what follows the IP header.
#[derive(Clone, Copy)]
pub struct TransportStart {
    ports: u32,
    udp_len_and_checksum: u32,
    tcp_flags: u8,
}

impl TransportStart {
    #[inline(always)]
    fn read(bytes: &[u8]) -> Self {
        Self {
            ports: word(bytes, 0),
            udp_len_and_checksum: word(bytes, 4),
            tcp_flags: bytes[offset_of!(TcpHeader, flags)],
        }
    }

    /// Rewrites one port in the TCP or UDP header at the start of `bytes`. `address_change` is what the change of the
    /// addresses adds to the checksum's sum.
    #[inline(always)]
    fn translate(self, bytes: &mut [u8], protocol: u8, side: Side, port: u16, address_change: u64) {
        let ports = match side {
            Side::Source => u32::from(port) << 16 | self.ports & 0xffff,
            Side::Destination => self.ports & 0xffff_0000 | u32::from(port),
        };
        bytes[..4].copy_from_slice(&ports.to_be_bytes());
        let is_udp = protocol == UDP;
        let at = if is_udp { offset_of!(UdpHeader, checksum) } else { offset_of!(TcpHeader, checksum) };
        let old = u16::from_be_bytes([bytes[at], bytes[at + 1]]);
        let sum = u64::from(!old) + u64::from(!self.ports) + u64::from(ports) + address_change;
        let checksum = match (is_udp, old, !fold(sum)) {
            // In UDP a checksum of zero means none.
            (true, 0, _) => 0,
            (true, _, 0) => u16::MAX,
            (.., checksum) => checksum,
        };
        bytes[at..at + 2].copy_from_slice(&checksum.to_be_bytes());
    }
}

/// The IP and UDP headers that we put in front of a tunnel datagram.
pub struct OuterHeaders {
    pub source: TransportAddress,
    pub destination: TransportAddress,
    pub class: u8,
    pub id: u16,
    /// Whether the device computes the UDP checksum. If not, an IPv4 datagram goes without one.
    pub is_offloaded: bool,
}

impl OuterHeaders {
    #[inline(always)]
    fn ports(&self) -> u32 {
        u32::from(self.source.port) << 16 | u32::from(self.destination.port)
    }
}

/// A copy of a valid IP header, and of the start of the transport header. Each method's `bytes` must be the packet that
/// was read.
pub trait SimpleIp: Copy {
    const ETHERTYPE: u16;
    const HEADER_LEN: usize;
    const NEEDS_UDP_CHECKSUM: bool;

    fn read(bytes: &[u8]) -> Option<Self>;
    fn total_len(&self) -> usize;
    fn class(&self) -> u8;
    fn ttl(&self) -> u8;
    fn protocol(&self) -> u8;
    fn source(&self) -> Address;
    fn destination(&self) -> Address;
    fn may_fragment(&self) -> bool;
    fn transport(&self) -> TransportStart;

    /// The TTL must be above zero.
    fn lower_ttl(&self, bytes: &mut [u8]);

    /// Rewrites the source or the destination of TCP or UDP, sets the IPv4 identifier if one is given, and lowers the
    /// TTL, which must be above zero.
    fn translate(&self, bytes: &mut [u8], side: Side, new: TransportAddress, id: Option<u16>);

    /// Fills in the headers at the start of `packet`, whose length must fit 16 bits.
    fn write_outer_headers(headers: &OuterHeaders, packet: &mut [u8]);

    /// As [`Self::write_outer_headers`], for a datagram of this IP protocol that has no UDP header.
    fn write_outer_ip_header(headers: &OuterHeaders, protocol: u8, packet: &mut [u8]);

    #[inline(always)]
    fn may_be_syn(&self) -> bool {
        self.protocol() == TCP && self.transport().tcp_flags & tcp::SYN != 0
    }

    /// The source port, if this is UDP to `port` that fills the packet, and whether it has a checksum.
    #[inline(always)]
    fn as_udp_to(&self, port: u16) -> Option<(u16, bool)> {
        let TransportStart { ports, udp_len_and_checksum: rest, .. } = self.transport();
        let fills = (rest >> 16) as usize + Self::HEADER_LEN == self.total_len();
        (self.protocol() == UDP && ports as u16 == port && fills)
            .then_some(((ports >> 16) as u16, rest as u16 != 0))
    }

    /// The protocol, the source and the destination, if this is UDP or has a whole TCP header.
    #[inline(always)]
    fn flow_tuple(&self) -> Option<(u8, TransportAddress, TransportAddress)> {
        let is_tcp = self.protocol() == TCP && self.total_len() >= Self::HEADER_LEN + size_of::<TcpHeader>();
        let ports = self.transport().ports;
        let source = TransportAddress { address: self.source(), port: (ports >> 16) as u16 };
        let destination = TransportAddress { address: self.destination(), port: ports as u16 };
        (is_tcp || self.protocol() == UDP).then_some((self.protocol(), source, destination))
    }
}
