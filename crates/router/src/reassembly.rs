//! Reassembles IP fragments, in any order and in bounded memory. A full table drops its oldest packet, so a flood
//! does not harm a packet whose fragments arrive close together. Unfragmented packets never come here.

use std::collections::BTreeMap;
use std::time::Duration;

use ahash::AHashMap;
use lanegate_packet::ip::{self, Fragment, IpView, ecn};
use lanegate_packet::tunnel::{Context, TunnelId};
use lanegate_packet::{Address, DropReason, Frame, Time, fragment};

use crate::Origin;

const MAX_BYTES: usize = 4 << 20;
/// Roughly the memory that a fragment or a partial packet takes besides its data.
const FRAGMENT_OVERHEAD: usize = 256;
const MAX_FRAGMENTS: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(60);
/// The most of a first fragment that an ICMP error can quote.
const QUOTE_LEN: usize = 1280;

/// Identifies a packet. It includes the tunnel or port, so that no sender can add to another's packet.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    origin_id: u32,
    source: Address,
    destination: Address,
    id: u32,
    protocol: u8,
}

struct Partial {
    origin: Origin,
    /// The packet's key in `by_age`.
    serial: u64,
    /// This and `first_fragment` are empty until the fragment at offset zero has come.
    header: Vec<u8>,
    first_fragment: Vec<u8>,
    fragments: BTreeMap<usize, Box<[u8]>>,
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
            + (1 + self.fragments.len()) * FRAGMENT_OVERHEAD
    }

    /// True if the fragment is new, false if it is an exact repeat. Any other overlap discards the packet (RFC 5722).
    fn is_new_fragment(&self, part: Fragment, data: &[u8]) -> Result<bool, DropReason> {
        let Fragment { offset, more, .. } = part;
        let end = offset + data.len();
        if self.fragments.get(&offset).is_some_and(|held| **held == *data) {
            return Ok(false);
        }
        let end_before = |limit: usize| {
            self.fragments.range(..limit).next_back().map_or(0, |(start, held)| start + held.len())
        };
        let agrees_on_length = match (self.data_len, more) {
            (Some(len), _) => more && end < len,
            (None, true) => true,
            (None, false) => end_before(usize::MAX) <= offset,
        };
        if agrees_on_length && end_before(end) <= offset && self.fragments.len() < MAX_FRAGMENTS {
            Ok(true)
        } else {
            Err(DropReason::BadFragment)
        }
    }
}

pub struct Reassembled {
    pub frame: Frame,
    /// The packet must leave in fragments no longer than this, as its sender has not tried the path with larger ones.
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
    /// Copies a fragment into the table. If it was the last one missing, returns the whole packet.
    pub fn add(
        &mut self,
        origin: Origin,
        bytes: &mut [u8],
        context: &mut Context,
    ) -> Result<Option<Reassembled>, DropReason> {
        let packet = IpView::parse(bytes)?;
        let upper = packet.upper().ok_or(DropReason::Malformed)?;
        let len = packet.total_len();
        let is_congested = packet.class() & ecn::MASK == ecn::CE;
        let part = upper.fragment.ok_or(DropReason::Malformed)?;
        let origin_id = match origin {
            Origin::Tunnel(tunnel) => tunnel.0,
            Origin::Port { port, .. } => port.into(),
            Origin::Host => u32::MAX,
        };
        let protocol = if packet.is_v4() { upper.protocol } else { 0 };
        let (source, destination) = (packet.source(), packet.destination());
        let key = Key { origin_id, source, destination, id: part.id, protocol };
        let first_fragment = if part.offset == 0 { bytes[..len.min(QUOTE_LEN)].to_vec() } else { Vec::new() };
        let (header, data) = fragment::take_apart(bytes).ok_or(DropReason::Malformed)?;
        if data.is_empty() || (part.more && data.len() % 8 != 0) || part.offset + data.len() > u16::MAX.into()
        {
            return Err(DropReason::BadFragment);
        }

        let mut partial = self.remove(&key).unwrap_or_else(|| {
            self.serial += 1;
            self.by_age.insert(self.serial, (context.now + TIMEOUT, key));
            Partial {
                origin,
                serial: self.serial,
                header: Vec::new(),
                first_fragment: Vec::new(),
                fragments: BTreeMap::new(),
                received: 0,
                data_len: None,
                longest_fragment: 0,
                is_congested,
            }
        });
        let is_new = partial.is_new_fragment(part, data);
        if is_new == Ok(true) {
            partial.fragments.insert(part.offset, data.into());
            partial.received += data.len();
            partial.data_len = partial.data_len.or((!part.more).then_some(part.offset + data.len()));
            partial.longest_fragment = partial.longest_fragment.max(len);
            partial.is_congested |= is_congested;
            if part.offset == 0 {
                (partial.header, partial.first_fragment) = (header, first_fragment);
            }
        }
        if is_new.is_err() || partial.data_len == Some(partial.received) {
            self.by_age.remove(&partial.serial);
            let whole = is_new.and_then(|_| join(&partial, context));
            // On failure the caller counts this fragment as dropped, and the others are counted here.
            let others = partial.fragments.len() - usize::from(is_new.is_ok());
            return whole.map(Some).inspect_err(|reason| count(origin, *reason, others, context));
        }
        self.bytes += partial.cost();
        self.partials.insert(key, partial);
        while self.bytes > MAX_BYTES && self.drop_oldest(context).is_some() {}
        if is_new == Ok(true) { Ok(None) } else { Err(DropReason::BadFragment) }
    }

    fn remove(&mut self, key: &Key) -> Option<Partial> {
        self.partials.remove(key).inspect(|partial| self.bytes -= partial.cost())
    }

    fn drop_oldest(&mut self, context: &mut Context) -> Option<Partial> {
        let (_, (_, key)) = self.by_age.pop_first()?;
        self.remove(&key).inspect(|partial| {
            count(partial.origin, DropReason::FragmentsIncomplete, partial.fragments.len(), context)
        })
    }

    pub fn forget_tunnel(&mut self, tunnel: TunnelId, context: &mut Context) {
        for (_, (_, key)) in
            self.by_age.extract_if(.., |_, (_, key)| key.origin_id == tunnel.0).collect::<Vec<_>>()
        {
            let fragments = self.remove(&key).map_or(0, |partial| partial.fragments.len());
            context.sink.drops.add(DropReason::FragmentsIncomplete, fragments);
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

fn count(origin: Origin, reason: DropReason, fragments: usize, context: &mut Context) {
    match origin {
        Origin::Tunnel(tunnel) => context.sink.count_for(tunnel, reason, fragments),
        _ => context.sink.drops.add(reason, fragments),
    }
}

fn join(partial: &Partial, context: &mut Context) -> Result<Reassembled, DropReason> {
    let (header_len, len) = (partial.header.len(), partial.header.len() + partial.received);
    let mut frame = context.allocator.frame(len).ok_or(DropReason::NoBuffer)?;
    frame[..header_len].copy_from_slice(&partial.header);
    for (offset, data) in &partial.fragments {
        frame[header_len + offset..][..data.len()].copy_from_slice(data);
    }
    ip::resize(&mut frame, len, 0).ok_or(DropReason::BadFragment)?;
    let mut packet = IpView::parse(&mut frame)?;
    // A reassembled packet that is itself a fragment could return to the table for ever.
    packet.upper().filter(|upper| upper.fragment.is_none()).ok_or(DropReason::BadFragment)?;
    if partial.is_congested && packet.class() & ecn::MASK != ecn::NOT_ECT {
        packet.set_ecn(ecn::CE);
    }
    Ok(Reassembled { frame, longest_fragment: partial.longest_fragment })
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
            let (mut packet, mut fragments) = (context.allocator.frame(2000).unwrap(), Vec::new());
            IpHeader { id, ..IpHeader::new(Address::v4(1), Address::v4(2), ip::UDP) }
                .push(&mut packet)
                .unwrap();
            fragment::split(&mut packet, 1500, 0, &mut fragments, &mut context.allocator).unwrap();
            assert!(
                reassembly
                    .add(Origin::Host, &mut fragments[usize::from(id % 2)], &mut context)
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
