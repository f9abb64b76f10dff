//! Unfragmented IPv4 without options.

use super::{OuterHeaders, SimpleIp, TRANSPORT_LEN, TransportStart, fold, word};
use crate::flow_tuple::{Side, TransportAddress};
use crate::ip::{DEFAULT_TTL, DONT_FRAGMENT, UDP, V4_HEADER_LEN};
use crate::transport::UDP_HEADER_LEN;
use crate::{Address, ethernet};

#[derive(Clone, Copy)]
pub struct SimpleIpv4 {
    words: [u32; 5],
    transport: TransportStart,
}

#[inline(always)]
fn write_words<const COUNT: usize>(bytes: &mut [u8], words: [u32; COUNT]) {
    for (room, word) in bytes[..4 * COUNT].as_chunks_mut().0.iter_mut().zip(words) {
        *room = word.to_be_bytes();
    }
}

#[inline(always)]
fn sum<const COUNT: usize>(words: [u32; COUNT]) -> u64 {
    words.into_iter().map(u64::from).sum()
}

/// The words of an outer header before its addresses.
#[inline(always)]
fn header_start(headers: &OuterHeaders, protocol: u8, total_len: usize) -> [u32; 3] {
    let [source, destination] = [headers.source, headers.destination].map(|it| it.address.low_bits());
    let first = 0x4500_0000 | u32::from(headers.class) << 16 | total_len as u32;
    let second = u32::from(headers.id) << 16;
    let third = u32::from(DEFAULT_TTL) << 24 | u32::from(protocol) << 16;
    [first, second, third | u32::from(!fold(sum([first, second, third, source, destination])))]
}

impl SimpleIp for SimpleIpv4 {
    const ETHERTYPE: u16 = ethernet::IPV4;
    const HEADER_LEN: usize = V4_HEADER_LEN;
    const NEEDS_UDP_CHECKSUM: bool = false;

    #[inline(always)]
    fn read(bytes: &[u8]) -> Option<Self> {
        let view = bytes.first_chunk::<{ V4_HEADER_LEN + TRANSPORT_LEN }>()?;
        let words = std::array::from_fn(|at| word(view, 4 * at));
        let packet = Self { words, transport: TransportStart::read(&view[V4_HEADER_LEN..]) };
        let is_simple = words[0] >> 24 == 0x45 && words[1] as u16 & !DONT_FRAGMENT == 0;
        (is_simple
            && fold(sum(words)) == u16::MAX
            && (V4_HEADER_LEN + UDP_HEADER_LEN..=bytes.len()).contains(&packet.total_len()))
        .then_some(packet)
    }

    #[inline(always)]
    fn total_len(&self) -> usize {
        usize::from(self.words[0] as u16)
    }

    #[inline(always)]
    fn class(&self) -> u8 {
        (self.words[0] >> 16) as u8
    }

    #[inline(always)]
    fn ttl(&self) -> u8 {
        (self.words[2] >> 24) as u8
    }

    #[inline(always)]
    fn protocol(&self) -> u8 {
        (self.words[2] >> 16) as u8
    }

    #[inline(always)]
    fn source(&self) -> Address {
        Address::v4(self.words[3])
    }

    #[inline(always)]
    fn destination(&self) -> Address {
        Address::v4(self.words[4])
    }

    #[inline(always)]
    fn may_fragment(&self) -> bool {
        self.words[1] as u16 & DONT_FRAGMENT == 0
    }

    #[inline(always)]
    fn transport(&self) -> TransportStart {
        self.transport
    }

    #[inline(always)]
    fn lower_ttl(&self, bytes: &mut [u8]) {
        // RFC 1624, equation 3.
        let checksum = !fold(u64::from(!(self.words[2] as u16)) + 0xfeff);
        let third = (self.words[2] & 0xffff_0000).wrapping_sub(1 << 24) | u32::from(checksum);
        write_words(&mut bytes[8..], [third]);
    }

    #[inline(always)]
    fn translate(&self, bytes: &mut [u8], side: Side, new: TransportAddress, id: Option<u16>) {
        let [first, second, third, source, destination] = self.words;
        let address = new.address.low_bits();
        let (old, source, destination) = match side {
            Side::Source => (source, address, destination),
            Side::Destination => (destination, source, address),
        };
        let second = id.map_or(second, |id| u32::from(id) << 16 | second & 0xffff);
        let third = (third & 0xffff_0000) - (1 << 24);
        let checksum = !fold(sum([first, second, third, source, destination]));
        write_words(&mut bytes[4..], [second, third | u32::from(checksum), source, destination]);
        let transport = &mut bytes[V4_HEADER_LEN..];
        self.transport.translate(transport, self.protocol(), side, new.port, sum([!old, address]));
    }

    #[inline(always)]
    fn write_outer_headers(headers: &OuterHeaders, packet: &mut [u8]) {
        let [source, destination] = [headers.source, headers.destination].map(|it| it.address.low_bits());
        let udp_len = (packet.len() - V4_HEADER_LEN) as u32;
        let pseudo_header =
            if headers.is_offloaded { fold(sum([source, destination, UDP.into(), udp_len])) } else { 0 };
        let last = udp_len << 16 | u32::from(pseudo_header);
        let [first, second, third] = header_start(headers, UDP, packet.len());
        write_words(packet, [first, second, third, source, destination, headers.ports(), last]);
    }

    #[inline(always)]
    fn write_outer_ip_header(headers: &OuterHeaders, protocol: u8, packet: &mut [u8]) {
        let [source, destination] = [headers.source, headers.destination].map(|it| it.address.low_bits());
        let [first, second, third] = header_start(headers, protocol, packet.len());
        write_words(packet, [first, second, third, source, destination]);
    }
}
