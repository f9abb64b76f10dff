//! Joins packets of one flow into one write, where the kernel could cut them apart again unchanged.
//!
//! The frames are never altered, so they can still be written singly. The kernel trusts the checksum of a
//! joined packet, so only segments whose checksum we have verified are joined.

use std::io::{self, IoSlice};
use std::mem::offset_of;

use arrayvec::ArrayVec;
use lanegate_packet::checksum::Sum;
use lanegate_packet::ip::{self, IpHeader, IpView};
use lanegate_packet::transport::{TCP_HEADER_LEN, TcpHeader, UDP_HEADER_LEN, UdpHeader, tcp};
use lanegate_packet::{Address, Frame};
use lanegate_sys::tun::Offloads;
use zerocopy::{FromBytes, IntoBytes};

use super::virtio::{self, VirtioHeader};

/// What the oldest kernels with UDP segmentation accept.
const MAX_SEGMENTS: usize = 64;
const MAX_PACKET_LEN: usize = 65_535;
/// IPv6, and TCP with all its options.
const MAX_HEADERS_LEN: usize = 100;
/// How many of the latest runs are searched for a packet's flow.
const SEARCH_DEPTH: usize = 16;

#[derive(Clone, Copy, PartialEq)]
struct Flow {
    ports: [u8; 4],
    protocol: u8,
    source: Address,
    destination: Address,
}

/// A TCP or UDP packet with no IP options.
#[derive(Clone, Copy)]
struct Segment {
    flow: Flow,
    ip_len: usize,
    headers_len: usize,
    data_len: usize,
}

enum Kind {
    Segment(Segment),
    /// It belongs to no flow that is joined.
    Unrelated,
    /// It may belong to any flow, so nothing may overtake it.
    Unknown,
}

fn classify(frame: &mut [u8]) -> Kind {
    let len = frame.len();
    let Ok(packet) = IpView::parse(frame) else { return Kind::Unknown };
    let Some(upper) = packet.upper() else { return Kind::Unknown };
    let (transport, ip_len) = (packet.payload(&upper), IpHeader::len_for(packet.source()));
    let header_len = match upper.protocol {
        ip::TCP => TcpHeader::ref_from_prefix(transport)
            .ok()
            .map(|(tcp, _)| tcp.header_len())
            .filter(|it| *it >= TCP_HEADER_LEN),
        ip::UDP => Some(UDP_HEADER_LEN),
        _ => return Kind::Unrelated,
    };
    let is_plain = upper.offset == ip_len && upper.fragment.is_none() && packet.total_len() == len;
    match (header_len, transport.first_chunk()) {
        (Some(header_len), Some(&ports))
            if is_plain && header_len <= transport.len() && packet.header_checksum_is_valid() =>
        {
            let flow = Flow {
                ports,
                protocol: upper.protocol,
                source: packet.source(),
                destination: packet.destination(),
            };
            Kind::Segment(Segment {
                flow,
                ip_len,
                headers_len: ip_len + header_len,
                data_len: transport.len() - header_len,
            })
        }
        _ => Kind::Unknown,
    }
}

impl Segment {
    fn tcp<'a>(&self, frame: &'a [u8]) -> Option<&'a TcpHeader> {
        let header = TcpHeader::ref_from_prefix(&frame[self.ip_len..]).ok();
        header.filter(|_| self.flow.protocol == ip::TCP).map(|(header, _)| header)
    }

    fn is_intact(&self, frame: &[u8]) -> bool {
        let (Flow { source, destination, protocol, .. }, transport) = (self.flow, &frame[self.ip_len..]);
        let is_plain_udp =
            |(udp, _): (&UdpHeader, _)| udp.checksum != 0 && usize::from(udp.len.get()) == transport.len();
        (protocol == ip::TCP || UdpHeader::ref_from_prefix(transport).is_ok_and(is_plain_udp))
            && ip::transport_sum(source, destination, protocol, transport).is_valid()
    }
}

/// Frames that go in one write.
struct Run {
    first: Option<Segment>,
    members: ArrayVec<u32, MAX_SEGMENTS>,
    data_len: usize,
    is_open: bool,
}

impl Run {
    fn try_extend(&mut self, next: &Segment, at: usize, frames: &[Frame]) -> bool {
        let Some(first) = self.first.filter(|_| self.is_open) else { return false };
        let (head, frame) = (&frames[self.members[0] as usize], &frames[at]);
        let fits = (1..=first.data_len).contains(&next.data_len)
            && next.headers_len == first.headers_len
            && first.headers_len + self.data_len + next.data_len <= MAX_PACKET_LEN
            && ip::is_sibling(head, frame, self.members.len() as u16);
        let follows = || match (first.tcp(head), next.tcp(frame)) {
            (Some(earlier), Some(later)) => {
                let options = first.ip_len + TCP_HEADER_LEN..first.headers_len;
                let fields = |it: &TcpHeader| (it.acknowledged, it.words, it.window, it.urgent);
                (earlier.flags, later.flags & !tcp::PSH) == (tcp::ACK, tcp::ACK)
                    && later.sequence == earlier.sequence.get().wrapping_add(self.data_len as u32)
                    && fields(earlier) == fields(later)
                    && head[options.clone()] == frame[options]
            }
            _ => true,
        };
        if !(fits && follows() && next.is_intact(frame) && (self.members.len() > 1 || first.is_intact(head)))
        {
            return false;
        }
        self.members.push(at as u32);
        self.data_len += next.data_len;
        let is_pushed = next.tcp(frame).is_some_and(|tcp| tcp.flags & tcp::PSH != 0);
        self.is_open = next.data_len == first.data_len && !is_pushed && !self.members.is_full();
        true
    }

    /// The virtio header and the packet's own headers, for all the members together.
    fn joined_headers(&self, frames: &[Frame]) -> Option<(VirtioHeader, ArrayVec<u8, MAX_HEADERS_LEN>)> {
        let (first, last) =
            (self.first.filter(|_| self.members.len() > 1)?, &frames[*self.members.last()? as usize]);
        let Flow { source, destination, protocol, .. } = first.flow;
        let mut headers = ArrayVec::try_from(&frames[self.members[0] as usize][..first.headers_len]).ok()?;
        ip::resize(&mut headers, first.headers_len + self.data_len, 0)?;
        let transport_len = first.headers_len - first.ip_len + self.data_len;
        let pseudo_header = Sum::pseudo_header(source, destination, protocol, transport_len).fold().into();
        let (segmentation, checksum_offset) = if let Some(last) = first.tcp(last) {
            let (tcp, _) = TcpHeader::mut_from_prefix(&mut headers[first.ip_len..]).ok()?;
            (tcp.flags, tcp.checksum) = (last.flags, pseudo_header);
            (if source.is_v4() { virtio::TCP_V4 } else { virtio::TCP_V6 }, offset_of!(TcpHeader, checksum))
        } else {
            let (udp, _) = UdpHeader::mut_from_prefix(&mut headers[first.ip_len..]).ok()?;
            (udp.len, udp.checksum) = ((transport_len as u16).into(), pseudo_header);
            (virtio::UDP, offset_of!(UdpHeader, checksum))
        };
        let [headers_len, segment_len, checksum_start, checksum_offset] =
            [first.headers_len, first.data_len, first.ip_len, checksum_offset].map(|len| (len as u16).into());
        let flags = virtio::NEEDS_CHECKSUM;
        Some((
            VirtioHeader { flags, segmentation, headers_len, segment_len, checksum_start, checksum_offset },
            headers,
        ))
    }
}

pub struct Coalescer {
    offloads: Offloads,
    runs: Vec<Run>,
}

impl Coalescer {
    pub fn new(offloads: Offloads) -> Self {
        Self { offloads, runs: Vec::new() }
    }

    fn plan(&mut self, frames: &mut [Frame]) {
        let mut barrier = 0;
        for at in 0..frames.len() {
            let first = match classify(&mut frames[at]) {
                Kind::Segment(segment) => Some(segment),
                Kind::Unrelated => None,
                Kind::Unknown => {
                    barrier = self.runs.len();
                    None
                }
            };
            let first = first
                .filter(|it| if it.flow.protocol == ip::TCP { self.offloads.tcp } else { self.offloads.udp });
            if let Some(segment) = &first {
                // Only the flow's latest run may grow, which keeps the flow's order.
                let mut latest = self.runs[barrier..].iter_mut().rev().take(SEARCH_DEPTH);
                let own = latest.find(|run| run.first.is_some_and(|first| first.flow == segment.flow));
                if own.is_some_and(|run| run.try_extend(segment, at, frames)) {
                    continue;
                }
            }
            let (members, data_len) = ([at as u32].into_iter().collect(), first.map_or(0, |it| it.data_len));
            self.runs.push(Run { first, members, data_len, is_open: true });
        }
    }

    /// Returns how many frames could not be written.
    pub fn write(
        &mut self,
        frames: &mut [Frame],
        mut write: impl FnMut(&[IoSlice]) -> io::Result<usize>,
    ) -> usize {
        self.plan(frames);
        let mut lost = 0;
        for run in &self.runs {
            let members = || run.members.iter().map(|&at| &frames[at as usize]);
            if let Some((virtio, headers)) = run.joined_headers(frames) {
                let mut parts = ArrayVec::<IoSlice, { MAX_SEGMENTS + 2 }>::new();
                parts.extend([virtio.as_bytes(), &headers].map(IoSlice::new));
                parts.extend(members().map(|frame| IoSlice::new(&frame[headers.len()..])));
                if write(&parts).is_ok() {
                    continue;
                }
            }
            let plain = VirtioHeader::default();
            lost += members()
                .filter(|frame| write(&[plain.as_bytes(), frame].map(IoSlice::new)).is_err())
                .count();
        }
        self.runs.clear();
        lost
    }
}
