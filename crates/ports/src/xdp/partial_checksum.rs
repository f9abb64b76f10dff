//! Completes partial checksums, which a sender on the same machine (over veth, say) leaves for a NIC to offload.
//!
//! XDP has no flag for them, but the field then holds exactly the sum of the pseudo-header. A complete checksum has
//! that value once in 65,536 packets, and computing it again then changes nothing.

use std::mem::offset_of;

use lanegate_packet::checksum::Sum;
use lanegate_packet::ethernet::HEADER_LEN;
use lanegate_packet::ip::{self, IpView};
use lanegate_packet::transport::{TcpHeader, UdpHeader};
use lanegate_packet::{Checksum, Frame};

#[inline]
pub fn finish(frame: &mut Frame) {
    if frame.get_mut(HEADER_LEN..).and_then(finish_packet).is_some() {
        frame.set_checksum(Checksum::Verified);
    }
}

#[inline]
fn finish_packet(bytes: &mut [u8]) -> Option<()> {
    let mut packet = IpView::parse(bytes).ok()?;
    let upper = packet.upper().filter(|upper| upper.fragment.is_none())?;
    let at = match upper.protocol {
        ip::TCP => offset_of!(TcpHeader, checksum),
        ip::UDP => offset_of!(UdpHeader, checksum),
        _ => return None,
    };
    let (source, destination) = (packet.source(), packet.destination());
    let payload = packet.payload_mut(&upper);
    let pseudo_header = Sum::pseudo_header(source, destination, upper.protocol, payload.len()).fold();
    payload.get(at..at + 2).filter(|field| **field == pseudo_header.to_be_bytes())?;
    let checksum = Sum::of(payload).finish_nonzero();
    payload[at..at + 2].copy_from_slice(&checksum.to_be_bytes());
    Some(())
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::*;

    #[test]
    fn only_a_partial_checksum_is_replaced() {
        let (mut udp, mut tcp) = (Vec::new(), Vec::new());
        PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64).udp(1, 2).write(&mut udp, b"odd").unwrap();
        PacketBuilder::ipv6([0x20; 16], [0x21; 16], 64).tcp(1, 2, 3, 4).write(&mut tcp, b"even").unwrap();
        for (correct, start, field) in [(udp, 20, 26), (tcp, 40, 56)] {
            let mut packet = correct.clone();
            let view = IpView::parse(&mut packet).unwrap();
            let (protocol, len) = (view.upper().unwrap().protocol, correct.len() - start);
            let partial = Sum::pseudo_header(view.source(), view.destination(), protocol, len).fold();
            packet[field..field + 2].copy_from_slice(&partial.to_be_bytes());
            assert!(finish_packet(&mut packet).is_some() && packet == correct);

            *packet.last_mut().unwrap() ^= 1;
            let damaged = packet.clone();
            assert!(finish_packet(&mut packet).is_none() && packet == damaged);
        }
    }
}
