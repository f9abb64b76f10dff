//! Splits an IP packet into fragments, and takes a fragment apart for reassembly (RFC 791; RFC 8200, 4.5).

use arrayvec::ArrayVec;

use crate::ip::{self, Fragment, IpView};
use crate::{Allocator, DropReason, Frame};

const FRAGMENT_HEADER_LEN: usize = 8;
const V4_MAX_HEADER_LEN: usize = 60;
const NEXT_HEADER_AT: usize = 6;
const COPIED_OPTION: u8 = 0x80;

/// The length of an IPv6 packet's unfragmentable part, and the offset of its last "next header" field.
fn unfragmentable_part(packet: &[u8]) -> Option<(usize, usize)> {
    let (mut end, mut next_header_at) = (ip::V6_HEADER_LEN, NEXT_HEADER_AT);
    let mut found = (end, next_header_at);
    loop {
        match *packet.get(next_header_at)? {
            ip::FRAGMENT => return Some((end, next_header_at)),
            kind @ (ip::HOP_BY_HOP | ip::ROUTING | ip::DESTINATION_OPTIONS) => {
                (next_header_at, end) = (end, end + 8 + 8 * usize::from(*packet.get(end + 1)?));
                if kind != ip::DESTINATION_OPTIONS {
                    found = (end, next_header_at);
                }
            }
            _ => return Some(found),
        }
    }
}

/// The header for IPv4 fragments after the first: options not meant for them become no-ops.
fn later_header(first: &[u8]) -> Option<ArrayVec<u8, V4_MAX_HEADER_LEN>> {
    let mut header = ArrayVec::try_from(first).ok()?;
    let mut options = header.get_mut(ip::V4_HEADER_LEN..)?;
    while let [kind @ 1..=255, ..] = *options {
        let len = if kind == 1 { 1 } else { usize::from(*options.get(1)?).max(2) };
        let option = options.split_off_mut(..len)?;
        if kind & COPIED_OPTION == 0 {
            option.fill(1);
        }
    }
    Some(header)
}

/// Appends fragments of at most `mtu` bytes. An IPv6 packet must not be a fragment already, and gets `id`.
pub fn split(
    packet: &mut [u8],
    mtu: usize,
    id: u32,
    fragments: &mut Vec<Frame>,
    allocator: &mut Allocator,
) -> Result<(), DropReason> {
    let view = IpView::parse(packet)?;
    let (is_v4, upper, len) = (view.is_v4(), view.upper().ok_or(DropReason::Malformed)?, view.total_len());
    let (header_len, next_header_at) =
        if is_v4 { Some((upper.offset, 0)) } else { unfragmentable_part(packet) }
            .ok_or(DropReason::Malformed)?;
    let (header, data) = packet[..len].split_at_checked(header_len).ok_or(DropReason::Malformed)?;
    let headers_len = header_len + if is_v4 { 0 } else { FRAGMENT_HEADER_LEN };
    let step = mtu.saturating_sub(headers_len) / 8 * 8;
    let whole = upper.fragment.unwrap_or(Fragment { id, offset: 0, more: false });
    // If the repeated headers left room for only a few bytes each, one packet would become a flood of fragments.
    let is_wasteful = step == 0 || headers_len > step.max(V4_MAX_HEADER_LEN);
    if is_wasteful || (!is_v4 && upper.fragment.is_some()) || whole.offset + data.len() > u16::MAX.into() {
        return Err(DropReason::TooBig);
    }
    let later = if is_v4 { later_header(header).ok_or(DropReason::Malformed)? } else { ArrayVec::new() };

    for (start, part) in (0..).step_by(step).zip(data.chunks(step)) {
        let mut fragment = allocator.frame(headers_len + part.len()).ok_or(DropReason::NoBuffer)?;
        fragment[..header_len].copy_from_slice(if is_v4 && start > 0 { &later } else { header });
        fragment[headers_len..].copy_from_slice(part);
        let (offset, more) = ((whole.offset + start) as u16, whole.more || start + part.len() < data.len());
        if is_v4 {
            ip::set_v4_fragment(&mut fragment, offset, more);
        } else {
            let ([high, low], [a, b, c, d]) = ((offset | u16::from(more)).to_be_bytes(), id.to_be_bytes());
            fragment[header_len..headers_len].copy_from_slice(&[
                header[next_header_at],
                0,
                high,
                low,
                a,
                b,
                c,
                d,
            ]);
            fragment[next_header_at] = ip::FRAGMENT;
        }
        ip::resize(&mut fragment, headers_len + part.len(), 0).ok_or(DropReason::Malformed)?;
        fragments.push(fragment);
    }
    Ok(())
}

/// Returns the header that the reassembled packet will have, except for its length, and the fragment's data.
pub fn take_apart(fragment: &mut [u8]) -> Option<(Vec<u8>, &[u8])> {
    let view = IpView::parse(fragment).ok()?;
    let (is_v4, upper, len) = (view.is_v4(), view.upper()?, view.total_len());
    if is_v4 {
        let mut header = fragment[..upper.offset].to_vec();
        ip::set_v4_fragment(&mut header, 0, false);
        return Some((header, &fragment[upper.offset..len]));
    }
    let (end, next_header_at) = unfragmentable_part(fragment)
        .filter(|(_, next_header_at)| fragment[*next_header_at] == ip::FRAGMENT)?;
    let mut header = fragment.get(..end)?.to_vec();
    header[next_header_at] = *fragment.get(end)?;
    Some((header, fragment.get(end + FRAGMENT_HEADER_LEN..len)?))
}
