//! IPv6 without extension headers.

use super::{OuterHeaders, SimpleIp, TRANSPORT_LEN, TransportStart, fold};
use crate::checksum::Sum;
use crate::flow_tuple::{Side, TransportAddress};
use crate::ip::{self, DEFAULT_TTL, UDP, V6_HEADER_LEN};
use crate::transport::UDP_HEADER_LEN;
use crate::{Address, ethernet};

const TTL_AT: usize = 7;
const SOURCE_AT: usize = 8;
const DESTINATION_AT: usize = 24;

#[derive(Clone, Copy)]
pub struct SimpleIpv6 {
    /// All fields before the addresses.
    start: u64,
    source: Address,
    destination: Address,
    transport: TransportStart,
}

#[inline(always)]
fn write_address(bytes: &mut [u8], at: usize, address: Address) {
    bytes[at..at + 16].copy_from_slice(&address.bits().to_be_bytes());
}

#[inline(always)]
fn sum(bits: u128) -> u64 {
    [0, 32, 64, 96].into_iter().map(|shift| u64::from((bits >> shift) as u32)).sum()
}

impl SimpleIp for SimpleIpv6 {
    const ETHERTYPE: u16 = ethernet::IPV6;
    const HEADER_LEN: usize = V6_HEADER_LEN;
    const NEEDS_UDP_CHECKSUM: bool = true;

    #[inline(always)]
    fn read(bytes: &[u8]) -> Option<Self> {
        let view = bytes.first_chunk::<{ V6_HEADER_LEN + TRANSPORT_LEN }>()?;
        let address = |at: usize| Some(Address::v6(u128::from_be_bytes(*view[at..].first_chunk()?)));
        let packet = Self {
            start: u64::from_be_bytes(*view.first_chunk()?),
            source: address(SOURCE_AT)?,
            destination: address(DESTINATION_AT)?,
            transport: TransportStart::read(&view[V6_HEADER_LEN..]),
        };
        (packet.start >> 60 == 6
            && !ip::is_skipped_extension(packet.protocol())
            && !packet.source.is_v4()
            && !packet.destination.is_v4()
            && (V6_HEADER_LEN + UDP_HEADER_LEN..=bytes.len()).contains(&packet.total_len()))
        .then_some(packet)
    }

    #[inline(always)]
    fn total_len(&self) -> usize {
        V6_HEADER_LEN + usize::from((self.start >> 16) as u16)
    }

    #[inline(always)]
    fn class(&self) -> u8 {
        (self.start >> 52) as u8
    }

    #[inline(always)]
    fn ttl(&self) -> u8 {
        self.start as u8
    }

    #[inline(always)]
    fn protocol(&self) -> u8 {
        (self.start >> 8) as u8
    }

    #[inline(always)]
    fn source(&self) -> Address {
        self.source
    }

    #[inline(always)]
    fn destination(&self) -> Address {
        self.destination
    }

    #[inline(always)]
    fn may_fragment(&self) -> bool {
        false
    }

    #[inline(always)]
    fn transport(&self) -> TransportStart {
        self.transport
    }

    #[inline(always)]
    fn lower_ttl(&self, bytes: &mut [u8]) {
        bytes[TTL_AT] = self.ttl().wrapping_sub(1);
    }

    #[inline(always)]
    fn translate(&self, bytes: &mut [u8], side: Side, new: TransportAddress, _: Option<u16>) {
        let (at, old) = match side {
            Side::Source => (SOURCE_AT, self.source),
            Side::Destination => (DESTINATION_AT, self.destination),
        };
        self.lower_ttl(bytes);
        write_address(bytes, at, new.address);
        let change = sum(!old.bits()) + sum(new.address.bits());
        self.transport.translate(&mut bytes[V6_HEADER_LEN..], self.protocol(), side, new.port, change);
    }

    #[inline(always)]
    fn write_outer_headers(headers: &OuterHeaders, packet: &mut [u8]) {
        let udp_len = (packet.len() - V6_HEADER_LEN) as u64;
        let (room, datagram) = packet.split_at_mut(V6_HEADER_LEN + UDP_HEADER_LEN);
        let [source, destination] = [headers.source.address, headers.destination.address];
        let pseudo_header = sum(source.bits()) + sum(destination.bits()) + u64::from(UDP) + udp_len;
        let checksum = if headers.is_offloaded {
            fold(pseudo_header)
        } else {
            let udp = u64::from(headers.ports()) + udp_len + u64::from(Sum::of(datagram).fold());
            // In UDP a checksum of zero means none.
            Some(!fold(pseudo_header + udp)).filter(|it| *it != 0).unwrap_or(u16::MAX)
        };
        let udp = u64::from(headers.ports()) << 32 | udp_len << 16 | u64::from(checksum);
        room[V6_HEADER_LEN..].copy_from_slice(&udp.to_be_bytes());
        Self::write_outer_ip_header(headers, UDP, packet);
    }

    #[inline(always)]
    fn write_outer_ip_header(headers: &OuterHeaders, protocol: u8, packet: &mut [u8]) {
        let payload_len = (packet.len() - V6_HEADER_LEN) as u64;
        let version_and_class = 6 << 60 | u64::from(headers.class) << 52;
        let start = version_and_class | payload_len << 16 | u64::from(protocol) << 8 | u64::from(DEFAULT_TTL);
        packet[..SOURCE_AT].copy_from_slice(&start.to_be_bytes());
        write_address(packet, SOURCE_AT, headers.source.address);
        write_address(packet, DESTINATION_AT, headers.destination.address);
    }
}
