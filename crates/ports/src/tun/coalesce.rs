//! Software GRO for writes to a TUN device: merges packets of one flow, if segmenting would restore them unchanged.
//!
//! The frames are never altered, so they can still be written singly. The kernel trusts the checksum of a merged
//! packet, so only segments whose checksum we have verified are merged.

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

/// The most segments that the oldest kernels with UDP GSO accept in one packet.
const MAX_SEGMENTS: usize = 64;
const MAX_PACKET_LEN: usize = 65_535;
/// An IPv6 header, and a TCP header with the most options.
const MAX_HEADERS_LEN: usize = 100;
/// How many of the most recent groups are searched for a packet's flow.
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
    /// Neither TCP nor UDP, so its order against merged flows does not matter.
    Unrelated,
    /// A fragment, or a packet with IP options or bad headers. It may belong to any flow, so nothing may overtake it.
    Unknown,
}

fn classify(frame: &mut [u8]) -> Kind {
    let len = frame.len();
    let Ok(packet) = IpView::parse(frame) else { return Kind::Unknown };
    let Some(upper) = packet.upper() else { return Kind::Unknown };
    let transport = packet.payload(&upper);
    let ip_len = IpHeader::len_for(packet.source());
    let header_len = match upper.protocol {
        ip::TCP => TcpHeader::ref_from_prefix(transport)
            .ok()
            .map(|(tcp, _)| tcp.header_len())
            .filter(|it| *it >= TCP_HEADER_LEN),
        ip::UDP => Some(UDP_HEADER_LEN),
        _ => return Kind::Unrelated,
    };
    let is_simple = upper.offset == ip_len && upper.fragment.is_none() && packet.total_len() == len;
    match (header_len, transport.first_chunk()) {
        (Some(header_len), Some(&ports))
            if is_simple && header_len <= transport.len() && packet.header_checksum_is_valid() =>
        {
            let (source, destination) = (packet.source(), packet.destination());
            let flow = Flow { ports, protocol: upper.protocol, source, destination };
            let data_len = transport.len() - header_len;
            Kind::Segment(Segment { flow, ip_len, headers_len: ip_len + header_len, data_len })
        }
        _ => Kind::Unknown,
    }
}

impl Segment {
    fn tcp<'a>(&self, frame: &'a [u8]) -> Option<&'a TcpHeader> {
        let header = TcpHeader::ref_from_prefix(&frame[self.ip_len..]).ok();
        header.filter(|_| self.flow.protocol == ip::TCP).map(|(header, _)| header)
    }

    fn has_valid_checksum(&self, frame: &[u8]) -> bool {
        let Flow { source, destination, protocol, .. } = self.flow;
        let transport = &frame[self.ip_len..];
        let is_complete_udp =
            |(udp, _): (&UdpHeader, _)| udp.checksum != 0 && usize::from(udp.len.get()) == transport.len();
        (protocol == ip::TCP || UdpHeader::ref_from_prefix(transport).is_ok_and(is_complete_udp))
            && ip::transport_sum(source, destination, protocol, transport).is_valid()
    }
}

/// Frames that are merged into one write.
struct Group {
    first: Option<Segment>,
    members: ArrayVec<u32, MAX_SEGMENTS>,
    data_len: usize,
    is_open: bool,
}

impl Group {
    fn try_extend(&mut self, next: &Segment, at: usize, frames: &[Frame]) -> bool {
        let Some(first) = self.first.filter(|_| self.is_open) else { return false };
        let (head, frame) = (&frames[self.members[0] as usize], &frames[at]);
        let fits = (1..=first.data_len).contains(&next.data_len)
            && next.headers_len == first.headers_len
            && first.headers_len + self.data_len + next.data_len <= MAX_PACKET_LEN
            && ip::is_later_segment(head, frame, self.members.len() as u16);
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
        let are_valid =
            || next.has_valid_checksum(frame) && (self.members.len() > 1 || first.has_valid_checksum(head));
        if !(fits && follows() && are_valid()) {
            return false;
        }
        self.members.push(at as u32);
        self.data_len += next.data_len;
        let is_pushed = next.tcp(frame).is_some_and(|tcp| tcp.flags & tcp::PSH != 0);
        self.is_open = next.data_len == first.data_len && !is_pushed && !self.members.is_full();
        true
    }

    /// The virtio, IP and transport headers of the merged packet. `None` if the group has only one frame.
    fn merged_headers(&self, frames: &[Frame]) -> Option<(VirtioHeader, ArrayVec<u8, MAX_HEADERS_LEN>)> {
        let first = self.first.filter(|_| self.members.len() > 1)?;
        let last = &frames[*self.members.last()? as usize];
        let Flow { source, destination, protocol, .. } = first.flow;
        let mut headers = ArrayVec::try_from(&frames[self.members[0] as usize][..first.headers_len]).ok()?;
        ip::resize(&mut headers, first.headers_len + self.data_len, 0)?;
        let transport_len = first.headers_len - first.ip_len + self.data_len;
        let pseudo_header = Sum::pseudo_header(source, destination, protocol, transport_len).fold().into();
        let (gso_type, checksum_offset) = if let Some(last) = first.tcp(last) {
            let (tcp, _) = TcpHeader::mut_from_prefix(&mut headers[first.ip_len..]).ok()?;
            (tcp.flags, tcp.checksum) = (last.flags, pseudo_header);
            let gso_type = if source.is_v4() { virtio::GSO_TCPV4 } else { virtio::GSO_TCPV6 };
            (gso_type, offset_of!(TcpHeader, checksum))
        } else {
            let (udp, _) = UdpHeader::mut_from_prefix(&mut headers[first.ip_len..]).ok()?;
            (udp.len, udp.checksum) = ((transport_len as u16).into(), pseudo_header);
            (virtio::GSO_UDP_L4, offset_of!(UdpHeader, checksum))
        };
        let [headers_len, segment_len, checksum_start, checksum_offset] =
            [first.headers_len, first.data_len, first.ip_len, checksum_offset].map(|len| (len as u16).into());
        let flags = virtio::NEEDS_CHECKSUM;
        let virtio =
            VirtioHeader { flags, gso_type, headers_len, segment_len, checksum_start, checksum_offset };
        Some((virtio, headers))
    }
}

pub struct Coalescer {
    offloads: Offloads,
    groups: Vec<Group>,
}

impl Coalescer {
    pub fn new(offloads: Offloads) -> Self {
        Self { offloads, groups: Vec::new() }
    }

    fn form_groups(&mut self, frames: &mut [Frame]) {
        let mut barrier = 0;
        for at in 0..frames.len() {
            let first = match classify(&mut frames[at]) {
                Kind::Segment(segment) => Some(segment),
                Kind::Unrelated => None,
                Kind::Unknown => {
                    barrier = self.groups.len();
                    None
                }
            };
            let first = first
                .filter(|it| if it.flow.protocol == ip::TCP { self.offloads.tcp } else { self.offloads.udp });
            if let Some(segment) = &first {
                // Only the flow's latest group may grow, which keeps the flow's packets in order.
                let mut latest = self.groups[barrier..].iter_mut().rev().take(SEARCH_DEPTH);
                let same_flow =
                    latest.find(|group| group.first.is_some_and(|first| first.flow == segment.flow));
                if same_flow.is_some_and(|group| group.try_extend(segment, at, frames)) {
                    continue;
                }
            }
            let members = [at as u32].into_iter().collect();
            let data_len = first.map_or(0, |it| it.data_len);
            self.groups.push(Group { first, members, data_len, is_open: true });
        }
    }

    /// Merges what it can and calls `write` for each result. Returns how many frames could not be written.
    pub fn write(
        &mut self,
        frames: &mut [Frame],
        mut write: impl FnMut(&[IoSlice]) -> io::Result<usize>,
    ) -> usize {
        self.form_groups(frames);
        let mut lost = 0;
        for group in &self.groups {
            let members = || group.members.iter().map(|&at| &frames[at as usize]);
            if let Some((virtio, headers)) = group.merged_headers(frames) {
                let mut parts = ArrayVec::<IoSlice, { MAX_SEGMENTS + 2 }>::new();
                parts.extend([virtio.as_bytes(), &headers].map(IoSlice::new));
                parts.extend(members().map(|frame| IoSlice::new(&frame[headers.len()..])));
                if write(&parts).is_ok() {
                    continue;
                }
            }
            let no_offload = VirtioHeader::default();
            lost += members()
                .filter(|frame| write(&[no_offload.as_bytes(), frame].map(IoSlice::new)).is_err())
                .count();
        }
        self.groups.clear();
        lost
    }
}
