//! Records what comes out of the gateway. During the timing only the start of each frame is kept. Afterwards every
//! packet is matched with the one that was sent, and a sample is checked byte for byte.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};

use anyhow::{Context, Result, ensure};
use etherparse::{LinkExtSlice, NetSlice, SlicedPacket, TransportSlice};
use lanegate_packet::Time;
use lanegate_packet::ethernet::HEADER_LEN;

use super::network::{INSIDE, NAT_ADDRESSES, OUTSIDE, ipv4_part};
use super::setup::Case;
use super::traffic::{DISCARD_PORT, NUMBERS_LEN, RoundInput, Traffic, headers_len};
use crate::{esp_peer, initiator};

/// One frame in this many is checked whole. A prime, so that the sample covers every flow and every place in a batch.
const SAMPLE_GAP: usize = 509;
const SEALED_HEAD: usize = initiator::HEADER_LEN + headers_len(true) + NUMBERS_LEN;

enum Head {
    /// The test data's numbers, and the packet's source with the last four bytes of its address.
    Plain([u8; NUMBERS_LEN], SocketAddrV4),
    /// The start of a WireGuard data message or of an ESP packet, whose headers are equally long.
    Sealed([u8; SEALED_HEAD]),
}

pub struct Record {
    case: Case,
    heads: Vec<(Head, Time)>,
    /// Whole frames, each with its side.
    samples: Vec<(usize, Vec<u8>)>,
    pub probes_answered: usize,
    /// When each frame of the round was offered, if the round had a set rate.
    pub offered_at: Vec<Time>,
}

pub struct Audit {
    pub delivered: usize,
    /// Packets that came after a later one of their flow.
    pub reordered: usize,
    /// In nanoseconds.
    pub latencies: Vec<u32>,
}

/// A frame's IP protocol, the last four bytes of its source address, and all after its IP header. It goes by fixed
/// offsets, as it runs within the timing.
#[inline]
fn split_ip(frame: &[u8]) -> Option<(u8, &[u8; 4], &[u8])> {
    let (ethertype, packet) = match frame.get(HEADER_LEN - 2..)? {
        [0x81, 0, _, _, rest @ ..] | rest => rest.split_first_chunk::<2>()?,
    };
    let (protocol_at, source_at, payload_at) = match ethertype {
        [0x08, 0x00] => (9, 12, 20),
        [0x86, 0xdd] => (6, 20, 40),
        _ => return None,
    };
    let payload = packet.get(payload_at..)?;
    Some((packet[protocol_at], packet[source_at..].first_chunk()?, payload))
}

impl Record {
    pub fn new(case: Case, count: usize) -> Self {
        // Write to the memory now, so that no page fault falls within the timing.
        let mut heads: Vec<_> = (0..count).map(|_| (Head::Sealed([1; _]), Time(1))).collect();
        std::hint::black_box(&mut heads).clear();
        Self { case, heads, samples: Vec::new(), probes_answered: 0, offered_at: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.heads.len()
    }

    /// Records a frame of the test traffic. ARP, keepalives and the gateway's own handshakes are ignored.
    #[inline]
    pub fn note(&mut self, side: usize, frame: &[u8], time: Time) {
        let (source, udp) = match split_ip(frame) {
            Some((17, source, udp)) => (source, udp),
            Some((esp_peer::IP_PROTOCOL, _, esp)) if self.case.leaves_sealed() && side == OUTSIDE => {
                return esp
                    .first_chunk()
                    .into_iter()
                    .for_each(|start| self.keep(Head::Sealed(*start), side, frame, time));
            }
            _ => return,
        };
        let Some((&[a, b, c, d, ..], payload)) = udp.split_first_chunk::<8>() else { return };
        let head = match (
            [c, d] == DISCARD_PORT.to_be_bytes(),
            payload.first_chunk(),
            payload.first_chunk::<SEALED_HEAD>(),
        ) {
            (true, Some(numbers), _)
                if self.case.leaves_plain() && (side == INSIDE) == (self.case == Case::Decrypt) =>
            {
                Head::Plain(*numbers, SocketAddrV4::new(Ipv4Addr::from(*source), u16::from_be_bytes([a, b])))
            }
            (false, _, Some(start @ [4, ..])) if self.case.leaves_sealed() && side == OUTSIDE => {
                Head::Sealed(*start)
            }
            (false, ..) => {
                return self.probes_answered += usize::from(side == OUTSIDE && payload.starts_with(&[2]));
            }
            _ => return,
        };
        self.keep(head, side, frame, time);
    }

    #[inline]
    fn keep(&mut self, head: Head, side: usize, frame: &[u8], time: Time) {
        if self.heads.len().is_multiple_of(SAMPLE_GAP) {
            self.samples.push((side, frame.to_vec()));
        }
        self.heads.push((head, time));
    }

    /// When the last packet came.
    pub fn end(&self) -> Option<Time> {
        self.heads.iter().map(|(_, time)| *time).max()
    }

    /// Also tells `traffic` how the NAT has translated each flow, so that it can send replies.
    pub fn audit(mut self, traffic: &mut Traffic, input: &RoundInput) -> Result<Audit> {
        let is_correct =
            |(side, frame): &(usize, Vec<u8>)| self.is_correct(*side, frame, traffic, input) == Some(true);
        ensure!(self.samples.iter().all(is_correct), "the gateway has put out a wrong packet");
        let mut newest_of_flow = HashMap::new();
        let mut is_seen = vec![false; input.items.len()];
        let mut audit = Audit { delivered: 0, reordered: 0, latencies: Vec::new() };
        for (head, time) in &mut self.heads {
            let (data, source) = match head {
                Head::Plain(numbers, source) => (Some(&numbers[..]), Some(*source)),
                Head::Sealed(start) => {
                    let packet = traffic.session_of(start).and_then(|it| it.peek(start));
                    (packet.and_then(|packet| packet.get(headers_len(packet[0] >> 4 == 6)..)), None)
                }
            };
            let (round, number) =
                data.and_then(numbers).context("the gateway has used an unknown session")?;
            // A late packet of an earlier round has been counted as lost there.
            let Some(item) = input.items.get(number as usize).filter(|_| round == input.round) else {
                continue;
            };
            let is_repeated = std::mem::replace(&mut is_seen[number as usize], true);
            ensure!(!is_repeated, "the gateway has repeated a packet");
            if let Some(source) = source.filter(|_| self.case == Case::RemoteAccess) {
                traffic.translated.insert(item.flow, source);
            }
            let newest = newest_of_flow.entry((item.flow, item.is_reply)).or_insert(number);
            audit.delivered += 1;
            audit.reordered += usize::from(number < *newest);
            *newest = number.max(*newest);
            let latency = self.offered_at.get(number as usize).map(|offered| time.since(*offered));
            audit.latencies.extend(latency.map(|it| it.as_nanos().min(u32::MAX.into()) as u32));
        }
        Ok(audit)
    }

    fn is_correct(&self, side: usize, frame: &[u8], traffic: &Traffic, input: &RoundInput) -> Option<bool> {
        let outer = SlicedPacket::from_ethernet(frame).ok()?;
        let tag =
            outer.link_exts.first().map(|it| if let LinkExtSlice::Vlan(tag) = it { Some(tag) } else { None });
        let vlan = tag.flatten().map(|tag| tag.vlan_identifier().value());
        let (sealed, is_outer_intact) = match &outer.transport {
            Some(TransportSlice::Udp(udp)) => (
                (udp.destination_port() != DISCARD_PORT).then(|| udp.payload()),
                intact_source(&outer).is_some(),
            ),
            _ => (Some(outer.ip_payload()?.payload), has_intact_header(outer.net.as_ref()?)),
        };
        let plaintext = match sealed {
            Some(message) => traffic.session_of(message)?.open(message)?,
            None => frame[HEADER_LEN + 4 * outer.link_exts.len()..].to_vec(),
        };
        let inner = SlicedPacket::from_ip(&plaintext).ok()?;
        let Some(TransportSlice::Udp(udp)) = &inner.transport else { return None };
        let (round, number) = numbers(udp.payload())?;
        if round != input.round {
            return Some(round < input.round);
        }
        let (item, source) = (input.items.get(number as usize)?, intact_source(&inner)?);
        let translated = NAT_ADDRESSES.contains(&ipv4_part(source.ip())).then_some(source);
        let mut expected = Vec::new();
        traffic.packet(self.case, (round, number, item), 63, translated, &mut expected).ok()?;
        // A kernel that merges and splits datagrams gives them new identifiers, and so header checksums.
        let is_same = |range: std::ops::Range<usize>| plaintext.get(range.clone()) == expected.get(range);
        let is_unchanged = match source {
            SocketAddr::V4(_) => [0..4, 6..10, 12..expected.len()].into_iter().all(is_same),
            SocketAddr::V6(_) => is_same(0..expected.len()),
        };
        let is_framed = vlan == traffic.setup.vlan(side) && is_outer_intact;
        Some(translated.is_some() == (self.case.is_nat() && !item.is_reply) && is_framed && is_unchanged)
    }
}

/// A UDP packet's source, if the checksum that its IP version requires is right.
pub fn intact_source(packet: &SlicedPacket) -> Option<SocketAddr> {
    let Some(TransportSlice::Udp(udp)) = &packet.transport else { return None };
    let (address, is_intact): (IpAddr, _) = match packet.net.as_ref()? {
        net @ NetSlice::Ipv4(ip) => (ip.header().source_addr().into(), has_intact_header(net)),
        NetSlice::Ipv6(ip) => {
            let checksum = udp.to_header().calc_checksum_ipv6(&ip.header().to_header(), udp.payload());
            (ip.header().source_addr().into(), checksum == Ok(udp.checksum()))
        }
        _ => return None,
    };
    is_intact.then(|| SocketAddr::new(address, udp.source_port()))
}

fn has_intact_header(packet: &NetSlice) -> bool {
    packet
        .ipv4_ref()
        .map(|ip| ip.header())
        .is_none_or(|it| it.to_header().calc_header_checksum() == it.header_checksum())
}

/// Reads the round's number and the packet's from the start of the test data.
fn numbers(data: &[u8]) -> Option<(u32, u32)> {
    Some((u32::from_be_bytes(*data.first_chunk()?), u32::from_be_bytes(*data.get(4..)?.first_chunk()?)))
}
