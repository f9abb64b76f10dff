//! Software GSO for reads from a TUN device: splits oversized packets into segments, and completes partial checksums.

use lanegate_packet::checksum::Sum;
use lanegate_packet::ip::{self, IpView};
use lanegate_packet::transport::{TCP_HEADER_LEN, TcpHeader, UDP_HEADER_LEN, UdpHeader, tcp};
use lanegate_packet::{Allocator, DropReason, Frame};
use zerocopy::FromBytes;

use super::virtio::{self, VirtioHeader};
use crate::Skipped;

const MALFORMED: DropReason = DropReason::Malformed;

pub fn split(read: &mut [u8], frames: &mut Vec<Frame>, allocator: &mut Allocator) -> Result<(), DropReason> {
    let (header, packet) = VirtioHeader::mut_from_prefix(read).map_err(|_| MALFORMED)?;
    match header.gso_type {
        virtio::GSO_NONE => {
            if header.flags & virtio::NEEDS_CHECKSUM != 0 {
                finish_checksum(header, packet).ok_or(MALFORMED)?;
            }
            frames.push(allocator.copy(packet).ok_or(DropReason::NoBuffer)?);
            Ok(())
        }
        virtio::GSO_TCPV4 | virtio::GSO_TCPV6 => segment(header, packet, ip::TCP, frames, allocator),
        virtio::GSO_UDP_L4 => segment(header, packet, ip::UDP, frames, allocator),
        _ => Err(MALFORMED),
    }
}

/// The IP packet in `read`, and how much [`split`] would make of it.
pub fn measure(read: &mut [u8]) -> Option<(&mut [u8], Skipped)> {
    let (header, packet) = VirtioHeader::mut_from_prefix(read).ok()?;
    let transport = usize::from(header.checksum_start.get());
    let headers_len = match header.gso_type {
        virtio::GSO_NONE => {
            let whole = Skipped { frames: 1, bytes: packet.len() };
            return Some((packet, whole));
        }
        virtio::GSO_UDP_L4 => transport + UDP_HEADER_LEN,
        _ => transport + tcp_header(packet.get_mut(transport..)?).ok()?.header_len(),
    };
    let data_len = packet.len().checked_sub(headers_len)?;
    let frames = data_len.div_ceil(header.segment_len.get().max(1).into());
    Some((packet, Skipped { frames, bytes: frames * headers_len + data_len }))
}

/// Completes a partial checksum, whose field already holds the sum of the pseudo-header.
fn finish_checksum(header: &VirtioHeader, packet: &mut [u8]) -> Option<()> {
    let covered = packet.get_mut(header.checksum_start.get().into()..)?;
    let checksum = Sum::of(covered).finish_nonzero();
    *covered.get_mut(header.checksum_offset.get().into()..)?.first_chunk_mut()? = checksum.to_be_bytes();
    Some(())
}

fn segment(
    header: &VirtioHeader,
    packet: &mut [u8],
    protocol: u8,
    frames: &mut Vec<Frame>,
    allocator: &mut Allocator,
) -> Result<(), DropReason> {
    let view = IpView::parse(packet)?;
    let upper = view
        .upper()
        .filter(|upper| upper.protocol == protocol && upper.fragment.is_none())
        .ok_or(MALFORMED)?;
    let (source, destination, total_len) = (view.source(), view.destination(), view.total_len());
    let transport_header_len = match protocol {
        ip::UDP => Some(UDP_HEADER_LEN),
        _ => TcpHeader::ref_from_prefix(view.payload(&upper))
            .ok()
            .map(|(tcp, _)| tcp.header_len())
            .filter(|len| *len >= TCP_HEADER_LEN),
    };
    let headers_len = upper.offset + transport_header_len.ok_or(MALFORMED)?;
    let (headers, data) = packet[..total_len].split_at_checked(headers_len).ok_or(MALFORMED)?;
    let segment_len = usize::from(header.segment_len.get());
    if segment_len == 0 || data.is_empty() {
        return Err(MALFORMED);
    }

    for (index, part) in data.chunks(segment_len).enumerate() {
        let mut frame = allocator.frame(headers_len + part.len()).ok_or(DropReason::NoBuffer)?;
        frame[..headers_len].copy_from_slice(headers);
        frame[headers_len..].copy_from_slice(part);
        ip::resize(&mut frame, headers_len + part.len(), index as u16).ok_or(MALFORMED)?;
        let transport = &mut frame[upper.offset..];
        let len = transport.len();
        let checksum = |transport: &[u8]| ip::transport_sum(source, destination, protocol, transport);
        if protocol == ip::UDP {
            let udp = udp_header(transport)?;
            (udp.len, udp.checksum) = ((len as u16).into(), 0.into());
            udp_header(transport)?.checksum = checksum(transport).finish_nonzero().into();
        } else {
            let tcp = tcp_header(transport)?;
            let offset = index * segment_len;
            (tcp.sequence, tcp.checksum) = (tcp.sequence.get().wrapping_add(offset as u32).into(), 0.into());
            if index > 0 {
                tcp.flags &= !tcp::CWR;
            }
            if offset + part.len() < data.len() {
                tcp.flags &= !(tcp::FIN | tcp::PSH);
            }
            tcp_header(transport)?.checksum = checksum(transport).finish().into();
        }
        frames.push(frame);
    }
    Ok(())
}

fn tcp_header(transport: &mut [u8]) -> Result<&mut TcpHeader, DropReason> {
    TcpHeader::mut_from_prefix(transport).map(|(header, _)| header).map_err(|_| MALFORMED)
}

fn udp_header(transport: &mut [u8]) -> Result<&mut UdpHeader, DropReason> {
    UdpHeader::mut_from_prefix(transport).map(|(header, _)| header).map_err(|_| MALFORMED)
}
