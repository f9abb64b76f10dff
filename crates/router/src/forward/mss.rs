//! MSS clamping: lowers the segment size that a TCP SYN offers, so that TCP works where ICMP "too big" is filtered.

use lanegate_packet::checksum::{Sum, patch};
use lanegate_packet::ip::{self, IpView};
use lanegate_packet::transport::{TCP_HEADER_LEN, TcpHeader, tcp};
use zerocopy::FromBytes;

const END: u8 = 0;
const NO_OPERATION: u8 = 1;
const MAX_SEGMENT_SIZE: u8 = 2;
/// TCP-AO's signature covers the other options (RFC 5925), so a segment that has it is left alone.
const AUTHENTICATION: u8 = 29;

#[inline(always)]
pub fn clamp(packet: &mut IpView, mtu: usize) {
    let Some(upper) = packet.upper().filter(|upper| upper.protocol == ip::TCP && upper.has_header()) else {
        return;
    };
    let headers = TCP_HEADER_LEN + if packet.is_v4() { ip::V4_HEADER_LEN } else { ip::V6_HEADER_LEN };
    if let Ok((header, rest)) = TcpHeader::mut_from_prefix(packet.payload_mut(&upper))
        && header.flags & tcp::SYN != 0
    {
        clamp_option(header, rest, mtu.saturating_sub(headers).min(u16::MAX.into()) as u16);
    }
}

#[cold]
fn clamp_option(header: &mut TcpHeader, rest: &mut [u8], limit: u16) -> Option<()> {
    let options = rest.get_mut(..header.header_len().checked_sub(TCP_HEADER_LEN)?)?;
    let (mut at, mut size_at) = (0, None);
    loop {
        match *options.get(at..)? {
            [] | [END, ..] => break,
            [NO_OPERATION, ..] => at += 1,
            [AUTHENTICATION, ..] | [_] | [_, 0 | 1, ..] => return None,
            [kind, len, ..] => {
                size_at = size_at.or((kind == MAX_SEGMENT_SIZE && len == 4).then_some(at + 2));
                at += usize::from(len);
            }
        }
    }
    // The option may lie at an odd offset, so the checksum is patched from sums over all options.
    let before = Sum::of(options);
    let size = options.get_mut(size_at?..)?.first_chunk_mut()?;
    if u16::from_be_bytes(*size) > limit {
        *size = limit.to_be_bytes();
        header.checksum = patch(header.checksum.get(), before, Sum::of(options)).into();
    }
    Some(())
}
