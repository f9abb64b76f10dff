//! SYN cookies (RFC 4987, section 3.6) for the user-space stack. A SYN gets its answer and leaves no state, so a flood
//! from forged addresses cannot keep a client out.
//!
//! The cookie is our first sequence number: the client's TCP options in eight bits, and a keyed hash in the other 24.
//! When the client acknowledges it, its SYN is made again for smoltcp. smoltcp chooses a sequence number of its own, so
//! the connection's segments are [renumbered](renumber).

use std::hash::{BuildHasher, RandomState};

use lanegate_packet::checksum::{self, Sum};
use lanegate_packet::flow_tuple::TransportAddress;
use lanegate_packet::ip::{self, IpHeader, IpView};
use lanegate_packet::transport::{TCP_HEADER_LEN, TcpHeader};
use lanegate_packet::{Allocator, Frame, Time};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpAddress, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber};
use zerocopy::network_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use super::BUFFER_LEN;

/// A cookie is valid in the period in which it was made, and in the next.
const PERIOD_NANOS: u64 = 30_000_000_000;
/// The client's segment size is rounded down to one of these. The first is also the default of RFC 9293.
const SEGMENT_SIZES: [u16; 8] = [536, 1200, 1300, 1360, 1400, 1440, 1460, 8940];
/// The client does not scale its window. The largest scale is 14.
const NO_WINDOW_SCALE: u8 = 15;
/// What smoltcp chooses for a receive buffer of just under [`BUFFER_LEN`].
const OUR_WINDOW_SCALE: u8 = BUFFER_LEN.ilog2() as u8 - 16;

/// A SYN's options: three bits for the segment size, four for the window scale, and one for selective acknowledgements.
fn pack_options(syn: &TcpRepr) -> u8 {
    let size = SEGMENT_SIZES.iter().rposition(|size| Some(*size) <= syn.max_seg_size).unwrap_or(0);
    (size as u8) << 5 | syn.window_scale.unwrap_or(NO_WINDOW_SCALE) << 1 | u8::from(syn.sack_permitted)
}

fn with_options(options: u8, syn: TcpRepr) -> TcpRepr {
    TcpRepr {
        max_seg_size: Some(SEGMENT_SIZES[usize::from(options >> 5)]),
        window_scale: Some(options >> 1 & 15).filter(|scale| *scale != NO_WINDOW_SCALE),
        sack_permitted: options & 1 != 0,
        ..syn
    }
}

/// A segment with its addresses. Those that this module makes have no data.
pub struct Segment {
    pub source: TransportAddress,
    pub destination: TransportAddress,
    pub header: TcpRepr<'static>,
}

impl Segment {
    /// `None` unless the packet is TCP with a correct checksum and well-formed options.
    pub fn parse(packet: &IpView) -> Option<Self> {
        let tuple = packet.flow_tuple()?;
        let (source, destination) = (tuple.source, tuple.destination);
        let [from, to] = [source, destination].map(|it| IpAddress::from(it.address.ip()));
        let tcp = TcpPacket::new_checked(packet.payload(&tuple.upper)).ok()?;
        let parsed = TcpRepr::parse(&tcp, &from, &to, &ChecksumCapabilities::default()).ok()?;
        let TcpRepr { control, seq_number, ack_number, window_len, .. } = parsed;
        let TcpRepr { window_scale, max_seg_size, sack_permitted, .. } = parsed;
        let bare = Self::bare(source, destination, control, seq_number);
        let header =
            TcpRepr { ack_number, window_len, window_scale, max_seg_size, sack_permitted, ..bare.header };
        Some(Self { header, ..bare })
    }

    fn bare(
        source: TransportAddress,
        destination: TransportAddress,
        control: TcpControl,
        seq_number: TcpSeqNumber,
    ) -> Self {
        let header = TcpRepr {
            src_port: source.port,
            dst_port: destination.port,
            control,
            seq_number,
            ack_number: None,
            window_len: 0,
            window_scale: None,
            max_seg_size: None,
            sack_permitted: false,
            sack_ranges: [None; 3],
            timestamp: None,
            payload: &[],
        };
        Self { source, destination, header }
    }

    /// The reset that answers this acknowledgement.
    pub fn reset(&self) -> Option<Self> {
        Some(Self::bare(self.destination, self.source, TcpControl::Rst, self.header.ack_number?))
    }

    pub fn to_frame(&self, allocator: &mut Allocator) -> Option<Frame> {
        let (source, destination) = (self.source.address, self.destination.address);
        let mut frame = allocator.frame(self.header.buffer_len())?;
        frame.fill(0);
        let (from, to) = (source.ip().into(), destination.ip().into());
        self.header.emit(
            &mut TcpPacket::new_unchecked(&mut *frame),
            &from,
            &to,
            &ChecksumCapabilities::default(),
        );
        IpHeader::new(source, destination, ip::TCP).push(&mut frame).map(|()| frame)
    }
}

#[derive(Default)]
pub struct SynCookies {
    key: RandomState,
}

impl SynCookies {
    fn cookie(&self, syn: &Segment, period: u64) -> TcpSeqNumber {
        let options = pack_options(&syn.header);
        let hash = self.key.hash_one((syn.source, syn.destination, syn.header.seq_number.0, options, period));
        TcpSeqNumber(i32::from(options) << 24 | hash as i32 & 0xff_ffff)
    }

    /// The SYN-ACK for `syn`, on a path with this MTU.
    pub fn answer(&self, syn: &Segment, mtu: usize, now: Time) -> Segment {
        let cookie = self.cookie(syn, now.0 / PERIOD_NANOS);
        let mut answer = Segment::bare(syn.destination, syn.source, TcpControl::Syn, cookie);
        let segment_size = mtu.saturating_sub(IpHeader::len_for(syn.source.address) + TCP_HEADER_LEN);
        answer.header.ack_number = Some(syn.header.seq_number + 1);
        answer.header.window_len = u16::MAX;
        answer.header.window_scale = syn.header.window_scale.map(|_| OUR_WINDOW_SCALE);
        answer.header.max_seg_size = Some(segment_size.try_into().unwrap_or(u16::MAX));
        answer.header.sack_permitted = syn.header.sack_permitted;
        answer
    }

    /// If `ack` is a client's first segment after our answer, returns that client's SYN, and the cookie.
    pub fn verify(&self, ack: &Segment, now: Time) -> Option<(Segment, u32)> {
        let cookie = ack.header.ack_number? - 1;
        let mut syn = Segment::bare(ack.source, ack.destination, TcpControl::Syn, ack.header.seq_number - 1);
        syn.header = with_options((cookie.0 >> 24) as u8, syn.header);
        let period = now.0 / PERIOD_NANOS;
        let is_ours = [period, period.wrapping_sub(1)].iter().any(|it| self.cookie(&syn, *it) == cookie);
        is_ours.then_some((syn, cookie.0 as u32))
    }
}

/// Adds `amount` to one of the two numbers in a packet's TCP header. A checksum that was wrong stays wrong.
pub fn renumber(bytes: &mut [u8], number: fn(&mut TcpHeader) -> &mut U32, amount: u32) -> Option<()> {
    let mut packet = IpView::parse(bytes).ok()?;
    let upper = packet.upper()?;
    let (header, _) = TcpHeader::mut_from_prefix(packet.payload_mut(&upper)).ok()?;
    let old = *number(header);
    let new = U32::new(old.get().wrapping_add(amount));
    *number(header) = new;
    header.checksum =
        checksum::patch(header.checksum.get(), Sum::of(old.as_bytes()), Sum::of(new.as_bytes())).into();
    Some(())
}
