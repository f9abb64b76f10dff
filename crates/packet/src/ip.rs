//! IPv4 and IPv6 headers: a checked view of either, and a builder that puts one in front of a payload.

use zerocopy::network_endian::{U16, U32, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::checksum::{Sum, patch};
use crate::{Address, DropReason, Frame};

pub const V4_HEADER_LEN: usize = 20;
pub const V6_HEADER_LEN: usize = 40;
pub const V6_MIN_MTU: usize = 1280;
pub const DEFAULT_TTL: u8 = 64;

pub const HOP_BY_HOP: u8 = 0;
pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ROUTING: u8 = 43;
pub const FRAGMENT: u8 = 44;
pub const ICMPV6: u8 = 58;
pub const DESTINATION_OPTIONS: u8 = 60;

/// Whether the protocol is an IPv6 extension header that [`IpView::upper`] looks past.
#[inline]
pub(crate) fn is_skipped_extension(protocol: u8) -> bool {
    matches!(protocol, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS)
}

/// Whether the protocol is an extension header (RFC 7045) that [`IpView::upper`] stops at, although a transport header
/// may follow: AH, Mobility, HIP, Shim6 and the two for experiments. To look past AH would let NAT and the MSS clamp
/// change what it protects.
pub fn hides_transport(protocol: u8) -> bool {
    matches!(protocol, 51 | 135 | 139 | 140 | 253 | 254)
}

pub const DONT_FRAGMENT: u16 = 0x4000;
pub const MORE_FRAGMENTS: u16 = 0x2000;
const OFFSET_MASK: u16 = 0x1fff;

/// The low bits of the traffic class (RFC 3168).
pub mod ecn {
    pub const MASK: u8 = 3;
    pub const NOT_ECT: u8 = 0;
    pub const ECT1: u8 = 1;
    pub const ECT0: u8 = 2;
    pub const CE: u8 = 3;
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct V4 {
    version_and_words: u8,
    class: u8,
    len: U16,
    id: U16,
    fragment: U16,
    ttl: u8,
    protocol: u8,
    checksum: U16,
    source: U32,
    destination: U32,
}

impl V4 {
    #[inline]
    fn patch(&mut self, old: u16, new: u16) {
        self.checksum = patch(self.checksum.get(), Sum::default().word(old), Sum::default().word(new)).into();
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct V6 {
    version_class_flow: U32,
    payload_len: U16,
    next_header: u8,
    ttl: u8,
    source: U128,
    destination: U128,
}

enum Fixed<'a> {
    V4(&'a mut V4),
    V6(&'a mut V6),
}

/// A packet whose version and lengths have been checked. Setters keep the header checksum right.
pub struct IpView<'a> {
    fixed: Fixed<'a>,
    /// All that follows the fixed header, up to the packet's stated length.
    rest: &'a mut [u8],
    options_len: usize,
}

/// What follows the IP header, its options and its extension headers.
#[derive(Clone, Copy)]
pub struct Upper {
    pub protocol: u8,
    /// Where the transport header starts, counted from the start of the packet. It is never past the packet's end.
    pub offset: usize,
    pub fragment: Option<Fragment>,
}

#[derive(Clone, Copy)]
pub struct Fragment {
    pub id: u32,
    pub offset: usize,
    pub more: bool,
}

impl Upper {
    /// False for a later fragment, which starts in the middle of the data.
    #[inline]
    pub fn has_header(&self) -> bool {
        self.fragment.is_none_or(|fragment| fragment.offset == 0)
    }
}

impl<'a> IpView<'a> {
    /// Bytes after the stated length, such as padding, are left out of the view.
    #[inline(always)]
    pub fn parse(bytes: &'a mut [u8]) -> Result<Self, DropReason> {
        Self::parse_with(bytes, |stated, _| stated)
    }

    /// Parses a packet that may be cut short, as an ICMP error quotes it.
    pub fn parse_quote(bytes: &'a mut [u8]) -> Result<Self, DropReason> {
        Self::parse_with(bytes, usize::min)
    }

    /// `len` gives the length after the fixed header, from the length that the header states and the bytes present.
    #[inline(always)]
    fn parse_with(bytes: &'a mut [u8], len: impl Fn(usize, usize) -> usize) -> Result<Self, DropReason> {
        let malformed = DropReason::Malformed;
        if bytes.first().ok_or(malformed)? >> 4 == 4 {
            let (fixed, rest) = V4::mut_from_prefix(bytes).map_err(|_| malformed)?;
            let options_len = usize::from(fixed.version_and_words & 15).checked_sub(5).ok_or(malformed)? * 4;
            let len = len(usize::from(fixed.len.get()).wrapping_sub(V4_HEADER_LEN), rest.len());
            let rest = rest.get_mut(..len).filter(|rest| rest.len() >= options_len).ok_or(malformed)?;
            return Ok(Self { fixed: Fixed::V4(fixed), rest, options_len });
        }
        let (fixed, rest) = V6::mut_from_prefix(bytes).map_err(|_| malformed)?;
        let len = len(fixed.payload_len.get().into(), rest.len());
        let rest =
            rest.get_mut(..len).filter(|_| fixed.version_class_flow.get() >> 28 == 6).ok_or(malformed)?;
        if Address::v6(fixed.source.get()).is_v4() || Address::v6(fixed.destination.get()).is_v4() {
            return Err(DropReason::Martian);
        }
        Ok(Self { fixed: Fixed::V6(fixed), rest, options_len: 0 })
    }

    #[inline]
    pub fn is_v4(&self) -> bool {
        matches!(self.fixed, Fixed::V4(_))
    }

    #[inline]
    fn fixed_len(&self) -> usize {
        if self.is_v4() { V4_HEADER_LEN } else { V6_HEADER_LEN }
    }

    #[inline]
    pub fn total_len(&self) -> usize {
        self.fixed_len() + self.rest.len()
    }

    #[inline]
    pub fn source(&self) -> Address {
        match &self.fixed {
            Fixed::V4(header) => Address::v4(header.source.get()),
            Fixed::V6(header) => Address::v6(header.source.get()),
        }
    }

    #[inline]
    pub fn destination(&self) -> Address {
        match &self.fixed {
            Fixed::V4(header) => Address::v4(header.destination.get()),
            Fixed::V6(header) => Address::v6(header.destination.get()),
        }
    }

    #[inline]
    pub fn ttl(&self) -> u8 {
        match &self.fixed {
            Fixed::V4(header) => header.ttl,
            Fixed::V6(header) => header.ttl,
        }
    }

    #[inline]
    pub fn class(&self) -> u8 {
        match &self.fixed {
            Fixed::V4(header) => header.class,
            Fixed::V6(header) => (header.version_class_flow.get() >> 20) as u8,
        }
    }

    /// Whether a router may fragment the packet: it is IPv4 without "don't fragment".
    #[inline]
    pub fn may_fragment(&self) -> bool {
        matches!(&self.fixed, Fixed::V4(header) if header.fragment.get() & DONT_FRAGMENT == 0)
    }

    #[inline]
    pub fn header_checksum_is_valid(&self) -> bool {
        match &self.fixed {
            Fixed::V4(header) if self.options_len == 0 => Sum::of(header.as_bytes()).is_valid(),
            Fixed::V4(header) => Sum::of(header.as_bytes()).bytes(&self.rest[..self.options_len]).is_valid(),
            Fixed::V6(_) => true,
        }
    }

    #[inline]
    pub fn lower_ttl(&mut self) {
        match &mut self.fixed {
            Fixed::V4(header) => {
                header.ttl = header.ttl.wrapping_sub(1);
                header.patch(0x0100, 0);
            }
            Fixed::V6(header) => header.ttl = header.ttl.wrapping_sub(1),
        }
    }

    /// Sets the IPv4 identifier. It does nothing for IPv6, where only a fragment header has one.
    #[inline]
    pub fn set_id(&mut self, id: u16) {
        if let Fixed::V4(header) = &mut self.fixed {
            header.patch(header.id.get(), id);
            header.id = id.into();
        }
    }

    pub fn allow_fragments(&mut self, id: u16) {
        self.set_id(id);
        if let Fixed::V4(header) = &mut self.fixed {
            header.patch(header.fragment.get() & DONT_FRAGMENT, 0);
            header.fragment &= !DONT_FRAGMENT;
        }
    }

    /// `before` and `after` are the sums of the old address and the new.
    #[inline(always)]
    pub(crate) fn set_address(&mut self, is_source: bool, address: Address, before: Sum, after: Sum) {
        match &mut self.fixed {
            Fixed::V4(header) => {
                *(if is_source { &mut header.source } else { &mut header.destination }) =
                    address.low_bits().into();
                header.checksum = patch(header.checksum.get(), before, after).into();
            }
            Fixed::V6(header) => {
                *(if is_source { &mut header.source } else { &mut header.destination }) =
                    address.bits().into()
            }
        }
    }

    pub fn set_ecn(&mut self, bits: u8) {
        let (old, new) = (self.class(), self.class() & !ecn::MASK | bits);
        match &mut self.fixed {
            Fixed::V4(header) => {
                header.class = new;
                header.patch(old.into(), new.into());
            }
            Fixed::V6(header) => header.version_class_flow ^= u32::from(old ^ new) << 20,
        }
    }

    /// `None` if the extension headers run past the end.
    #[inline(always)]
    pub fn upper(&self) -> Option<Upper> {
        match &self.fixed {
            Fixed::V4(header) => {
                let bits = header.fragment.get();
                let fragment = (bits & (MORE_FRAGMENTS | OFFSET_MASK) != 0).then(|| Fragment {
                    id: header.id.get().into(),
                    offset: usize::from(bits & OFFSET_MASK) * 8,
                    more: bits & MORE_FRAGMENTS != 0,
                });
                Some(Upper { protocol: header.protocol, offset: V4_HEADER_LEN + self.options_len, fragment })
            }
            Fixed::V6(header) if matches!(header.next_header, TCP | UDP) => {
                Some(Upper { protocol: header.next_header, offset: V6_HEADER_LEN, fragment: None })
            }
            Fixed::V6(header) => skip_extensions(header.next_header, self.rest),
        }
    }

    #[inline]
    pub fn payload(&self, upper: &Upper) -> &[u8] {
        &self.rest[upper.offset - self.fixed_len()..]
    }

    #[inline]
    pub fn payload_mut(&mut self, upper: &Upper) -> &mut [u8] {
        let start = upper.offset - self.fixed_len();
        &mut self.rest[start..]
    }

    /// The sum of a whole transport packet, with the pseudo-header if its protocol has one.
    #[inline]
    pub fn transport_sum(&self, upper: &Upper) -> Sum {
        transport_sum(self.source(), self.destination(), upper.protocol, self.payload(upper))
    }
}

#[inline]
pub fn transport_sum(source: Address, destination: Address, protocol: u8, payload: &[u8]) -> Sum {
    match protocol {
        ICMP => Sum::of(payload),
        _ => Sum::pseudo_header(source, destination, protocol, payload.len()).bytes(payload),
    }
}

fn skip_extensions(protocol: u8, rest: &[u8]) -> Option<Upper> {
    let mut upper = Upper { protocol, offset: V6_HEADER_LEN, fragment: None };
    while upper.has_header() && is_skipped_extension(upper.protocol) {
        let [next, extra_words, high, low, id @ ..] =
            *rest.get(upper.offset - V6_HEADER_LEN..)?.first_chunk::<8>()?;
        upper.offset += 8;
        if upper.protocol != FRAGMENT {
            upper.offset += 8 * usize::from(extra_words);
        } else if upper.fragment.is_none() {
            let (id, offset) = (u32::from_be_bytes(id), u16::from_be_bytes([high, low & !7]).into());
            upper.fragment = Some(Fragment { id, offset, more: low & 1 == 1 });
        } else {
            return None;
        }
        upper.protocol = next;
    }
    (upper.offset - V6_HEADER_LEN <= rest.len()).then_some(upper)
}

/// The header of a packet that we originate. Both addresses are of one IP version.
#[derive(Clone, Copy)]
pub struct IpHeader {
    pub source: Address,
    pub destination: Address,
    pub protocol: u8,
    pub class: u8,
    pub ttl: u8,
    /// The IPv4 identifier. Routers may fragment our packets, so it must vary.
    pub id: u16,
}

impl IpHeader {
    #[inline]
    pub fn new(source: Address, destination: Address, protocol: u8) -> Self {
        Self { source, destination, protocol, class: 0, ttl: DEFAULT_TTL, id: 0 }
    }

    #[inline]
    pub fn len_for(address: Address) -> usize {
        if address.is_v4() { V4_HEADER_LEN } else { V6_HEADER_LEN }
    }

    /// `None` if the frame has no room, or is too long for IP.
    #[inline(always)]
    pub fn push(&self, frame: &mut Frame) -> Option<()> {
        if self.destination.is_v4() {
            let len = u16::try_from(frame.len() + V4_HEADER_LEN).ok()?;
            let (source, destination) = (self.source.low_bits(), self.destination.low_bits());
            let mut header = V4 {
                version_and_words: 0x45,
                class: self.class,
                len: len.into(),
                id: self.id.into(),
                fragment: 0.into(),
                ttl: self.ttl,
                protocol: self.protocol,
                checksum: 0.into(),
                source: source.into(),
                destination: destination.into(),
            };
            header.checksum = Sum::of(header.as_bytes()).finish().into();
            frame.push_front(V4_HEADER_LEN)?.copy_from_slice(header.as_bytes());
        } else {
            let header = V6 {
                version_class_flow: (6 << 28 | u32::from(self.class) << 20).into(),
                payload_len: u16::try_from(frame.len()).ok()?.into(),
                next_header: self.protocol,
                ttl: self.ttl,
                source: self.source.bits().into(),
                destination: self.destination.bits().into(),
            };
            frame.push_front(V6_HEADER_LEN)?.copy_from_slice(header.as_bytes());
        }
        Some(())
    }
}

/// Sets the length in a copy of an IP header, adds `later` to its IPv4 identifier, and recomputes its checksum. This
/// serves for splitting a packet into segments or fragments, and for joining them.
#[inline]
pub fn resize(header: &mut [u8], total_len: usize, later: u16) -> Option<()> {
    if header.first()? >> 4 == 4 {
        let (fixed, rest) = V4::mut_from_prefix(header).ok()?;
        let options = rest.get(..usize::from(fixed.version_and_words & 15).checked_sub(5)? * 4)?;
        (fixed.len, fixed.checksum) = (u16::try_from(total_len).ok()?.into(), 0.into());
        fixed.id = fixed.id.get().wrapping_add(later).into();
        fixed.checksum = Sum::of(fixed.as_bytes()).bytes(options).finish().into();
    } else {
        let payload_len = u16::try_from(total_len.checked_sub(V6_HEADER_LEN)?).ok()?;
        V6::mut_from_prefix(header).ok()?.0.payload_len = payload_len.into();
    }
    Some(())
}

/// Sets an IPv4 header's fragment offset and "more fragments". Call [`resize`] afterwards, to update the checksum.
pub(crate) fn set_v4_fragment(header: &mut [u8], offset: u16, more: bool) {
    if let Ok((fixed, _)) = V4::mut_from_prefix(header) {
        fixed.fragment =
            (fixed.fragment.get() & DONT_FRAGMENT | if more { MORE_FRAGMENTS } else { 0 } | (offset / 8))
                .into();
    }
}

/// Whether the IP header `other` could be that of the segment `later` places after `first` in one GSO packet.
#[inline]
pub fn is_later_segment(first: &[u8], other: &[u8], later: u16) -> bool {
    if let (Ok((first, _)), Ok((other, _))) = (V4::ref_from_prefix(first), V4::ref_from_prefix(other))
        && first.version_and_words == 0x45
    {
        let fields = |it: &V4| {
            (it.version_and_words, it.class, it.fragment, it.ttl, it.protocol, it.source, it.destination)
        };
        // The identifier of a packet that is never fragmented has no meaning (RFC 6864).
        let is_next = first.fragment == DONT_FRAGMENT || other.id == first.id.get().wrapping_add(later);
        return is_next && fields(first) == fields(other);
    }
    let (Ok((first, _)), Ok((other, _))) = (V6::ref_from_prefix(first), V6::ref_from_prefix(other)) else {
        return false;
    };
    let fields = |it: &V6| (it.version_class_flow, it.next_header, it.ttl, it.source, it.destination);
    first.version_class_flow.get() >> 28 == 6 && fields(first) == fields(other)
}
