//! Puts fragments together, in any order and in bounded memory. When it is full the oldest packet goes, so
//! a flood costs fragments that arrive close together nothing, and whole packets never come here.

use std::collections::BTreeMap;
use std::time::Duration;

use ahash::AHashMap;
use lanegate_packet::ip::{self, Fragment, IpView, ecn};
use lanegate_packet::tunnel::Context;
use lanegate_packet::{Address, DropReason, Frame, Time, fragment};

use crate::Origin;

const MAX_BYTES: usize = 4 << 20;
/// What a fragment and a packet cost besides their data, roughly.
const PIECE_OVERHEAD: usize = 256;
const MAX_PIECES: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(60);
/// As much as an ICMP error can quote.
const QUOTE_LEN: usize = 1280;

/// With where it came from, so that no one adds to another's packet.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    entrance: u32,
    source: Address,
    destination: Address,
    id: u32,
    protocol: u8,
}

struct Partial {
    origin: Origin,
    /// Its place in the order of arrival.
    serial: u64,
    /// These two come with the first fragment.
    header: Vec<u8>,
    first_fragment: Vec<u8>,
    pieces: BTreeMap<usize, Box<[u8]>>,
    received: usize,
    data_len: Option<usize>,
    longest_fragment: usize,
    is_congested: bool,
}

impl Partial {
    fn cost(&self) -> usize {
        self.received
            + self.header.len()
            + self.first_fragment.len()
            + (1 + self.pieces.len()) * PIECE_OVERHEAD
    }

    /// `Ok(false)` for an exact repeat. Any other overlap spoils the packet (RFC 5722).
    fn has_room_for(&self, Fragment { offset, more, .. }: Fragment, data: &[u8]) -> Result<bool, DropReason> {
        let end = offset + data.len();
        if self.pieces.get(&offset).is_some_and(|held| **held == *data) {
            return Ok(false);
        }
        let end_before = |limit: usize| {
            self.pieces.range(..limit).next_back().map_or(0, |(start, held)| start + held.len())
        };
        let agrees_on_length = match (self.data_len, more) {
            (Some(len), _) => more && end < len,
            (None, true) => true,
            (None, false) => end_before(usize::MAX) <= offset,
        };
        if agrees_on_length && end_before(end) <= offset && self.pieces.len() < MAX_PIECES {
            Ok(true)
        } else {
            Err(DropReason::BadFragment)
        }
    }
}

pub struct Whole {
    pub frame: Frame,
    /// No piece of it may leave longer than this, as its sender knows of no larger path.
    pub longest_fragment: usize,
}

#[derive(Default)]
pub struct Reassembly {
    partials: AHashMap<Key, Partial>,
    by_age: BTreeMap<u64, (Time, Key)>,
    serial: u64,
    bytes: usize,
}

impl Reassembly {
    /// Copies the fragment. If it was the last one missing, returns the packet.
    pub fn add(
        &mut self,
        origin: Origin,
        bytes: &mut [u8],
        context: &mut Context,
    ) -> Result<Option<Whole>, DropReason> {
        let packet = IpView::parse(bytes)?;
        let (upper, len, is_congested) = (
            packet.upper().ok_or(DropReason::Malformed)?,
            packet.total_len(),
            packet.class() & ecn::MASK == ecn::CE,
        );
        let piece = upper.fragment.ok_or(DropReason::Malformed)?;
        let entrance = match origin {
            Origin::Tunnel(tunnel) => tunnel.0,
            Origin::Port { port, .. } => port.into(),
            Origin::Host => u32::MAX,
        };
        let protocol = if packet.is_v4() { upper.protocol } else { 0 };
        let key = Key {
            entrance,
            source: packet.source(),
            destination: packet.destination(),
            id: piece.id,
            protocol,
        };
        let first_fragment =
            if piece.offset == 0 { bytes[..len.min(QUOTE_LEN)].to_vec() } else { Vec::new() };
        let (header, data) = fragment::take_apart(bytes).ok_or(DropReason::Malformed)?;
        if data.is_empty()
            || (piece.more && data.len() % 8 != 0)
            || piece.offset + data.len() > u16::MAX.into()
        {
            return Err(DropReason::BadFragment);
        }

        let mut partial = self.remove(&key).unwrap_or_else(|| {
            self.serial += 1;
            self.by_age.insert(self.serial, (context.now + TIMEOUT, key));
            let (header, first_fragment, pieces) = Default::default();
            Partial {
                origin,
                serial: self.serial,
                header,
                first_fragment,
                pieces,
                received: 0,
                data_len: None,
                longest_fragment: 0,
                is_congested,
            }
        });
        let room = partial.has_room_for(piece, data);
        if room == Ok(true) {
            partial.pieces.insert(piece.offset, data.into());
            partial.received += data.len();
            partial.data_len = partial.data_len.or((!piece.more).then_some(piece.offset + data.len()));
            partial.longest_fragment = partial.longest_fragment.max(len);
            partial.is_congested |= is_congested;
            if piece.offset == 0 {
                (partial.header, partial.first_fragment) = (header, first_fragment);
            }
        }
        if room.is_err() || partial.data_len == Some(partial.received) {
            self.by_age.remove(&partial.serial);
            let whole = room.and_then(|_| join(&partial, context));
            // The caller counts this fragment.
            let others = partial.pieces.len() - usize::from(room.is_ok());
            return whole.map(Some).inspect_err(|reason| context.sink.drops.add(*reason, others));
        }
        self.bytes += partial.cost();
        self.partials.insert(key, partial);
        while self.bytes > MAX_BYTES && self.drop_oldest(context).is_some() {}
        if room == Ok(true) { Ok(None) } else { Err(DropReason::BadFragment) }
    }

    fn remove(&mut self, key: &Key) -> Option<Partial> {
        self.partials.remove(key).inspect(|partial| self.bytes -= partial.cost())
    }

    fn drop_oldest(&mut self, context: &mut Context) -> Option<Partial> {
        let (_, (_, key)) = self.by_age.pop_first()?;
        self.remove(&key)
            .inspect(|partial| context.sink.drops.add(DropReason::FragmentsIncomplete, partial.pieces.len()))
    }

    pub fn forget(&mut self, entrance: u32, context: &mut Context) {
        for (_, (_, key)) in
            self.by_age.extract_if(.., |_, (_, key)| key.entrance == entrance).collect::<Vec<_>>()
        {
            let pieces = self.remove(&key).map_or(0, |partial| partial.pieces.len());
            context.sink.drops.add(DropReason::FragmentsIncomplete, pieces);
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.by_age.first_key_value().map(|(_, (deadline, _))| *deadline)
    }

    /// Drops one packet whose time is up. Returns the start of its first fragment, empty if that never came.
    pub fn pop_expired(&mut self, context: &mut Context) -> Option<(Origin, Vec<u8>)> {
        self.next_deadline().filter(|deadline| *deadline <= context.now)?;
        self.drop_oldest(context).map(|partial| (partial.origin, partial.first_fragment))
    }
}

fn join(partial: &Partial, context: &mut Context) -> Result<Whole, DropReason> {
    let (header_len, len) = (partial.header.len(), partial.header.len() + partial.received);
    let mut frame = context.allocator.frame(len).ok_or(DropReason::NoBuffer)?;
    frame[..header_len].copy_from_slice(&partial.header);
    for (offset, data) in &partial.pieces {
        frame[header_len + offset..][..data.len()].copy_from_slice(data);
    }
    ip::resize(&mut frame, len, 0).ok_or(DropReason::BadFragment)?;
    let mut packet = IpView::parse(&mut frame)?;
    // A fragment inside a fragment would come back here without end.
    packet.upper().filter(|upper| upper.fragment.is_none()).ok_or(DropReason::BadFragment)?;
    if partial.is_congested && packet.class() & ecn::MASK != ecn::NOT_ECT {
        packet.set_ecn(ecn::CE);
    }
    Ok(Whole { frame, longest_fragment: partial.longest_fragment })
}

#[cfg(test)]
mod tests {
    use lanegate_packet::Pool;
    use lanegate_packet::ip::IpHeader;

    use super::*;

    #[test]
    fn a_flood_stays_within_the_budget_and_leaves_nothing() {
        let (mut reassembly, mut context) = (Reassembly::default(), Context::new(Pool::new().allocator()));
        for id in 0..20_000 {
            let (mut packet, mut pieces) = (context.allocator.frame(2000).unwrap(), Vec::new());
            IpHeader { id, ..IpHeader::new(Address::v4(1), Address::v4(2), ip::UDP) }
                .push(&mut packet)
                .unwrap();
            fragment::cut(&mut packet, 1500, 0, &mut pieces, &mut context.allocator).unwrap();
            assert!(
                reassembly
                    .add(Origin::Host, &mut pieces[usize::from(id % 2)], &mut context)
                    .unwrap()
                    .is_none()
            );
            assert!(reassembly.bytes <= MAX_BYTES && reassembly.partials.len() == reassembly.by_age.len());
        }
        context.now = context.now + TIMEOUT;
        while reassembly.pop_expired(&mut context).is_some() {}
        assert_eq!((reassembly.bytes, context.sink.drops.get(DropReason::FragmentsIncomplete)), (0, 20_000));
    }
}
