//! `RateLimit`: a leaky bucket for each peer and direction, and a short queue for the packets that exceed it.
//!
//! A limit that only drops takes whole windows from a TCP flow, which then waits for its timeout and gets about half
//! the rate. Behind a queue, TCP's acknowledgements pace it. `lanegate-bench fairness` measures that.
//!
//! A packet that waits is a copy, so it holds no receive buffer.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::num::NonZeroU64;
use std::time::Duration;

use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Allocator, DropReason, Frame, Time};

use crate::flows::Direction;

/// A peer's burst allowance: this much time at its rate, and at least two of the kernel's largest (64 KiB) GSO packets.
const BURST_TIME: Duration = Duration::from_millis(100);
const MIN_BURST_BYTES: usize = 128 << 10;
/// A packet waits at most this long. At a low rate that would be too few packets for TCP to recover from a loss
/// without a timeout, so the queue then holds `MIN_QUEUE_BYTES`, up to `LONGEST_QUEUE_TIME`.
const QUEUE_TIME: Duration = Duration::from_millis(50);
const MIN_QUEUE_BYTES: usize = 24 << 10;
const LONGEST_QUEUE_TIME: Duration = Duration::from_millis(200);
/// The limit for all queues together. No queue may grow larger than the part that is still free, so none takes all.
const MAX_BYTES: usize = 32 << 20;
/// Buffers are a multiple of this long, so that most packets fit a buffer that another has left.
const BUFFER_UNIT: usize = 1536;
/// The most bytes of empty buffers that are kept for the next packets.
const MAX_SPARE_BYTES: usize = 1 << 20;
/// Deadlines are rounded up to a multiple of this many nanoseconds, so that at a high rate packets leave in batches.
const TICK_NANOS: u64 = 1_000_000;

#[derive(Default)]
struct Bucket {
    bits_per_second: u64,
    /// When the bucket will be empty again.
    drained_at: Time,
    /// The size of the buffers that wait, and when the last of them leaves.
    waiting_bytes: usize,
    last_departure: Time,
}

/// What a packet that need not wait does to its bucket.
#[derive(Clone, Copy)]
pub struct Charge {
    drained_at: Time,
}

#[inline(always)]
fn nanos_for(bytes: usize, bits_per_second: NonZeroU64) -> u64 {
    bytes as u64 * 8_000_000_000 / bits_per_second
}

/// A packet's place in the queue of one peer and direction.
#[derive(Clone, Copy)]
pub struct Departure {
    pub tunnel: TunnelId,
    pub direction: Direction,
    at: Time,
}

struct Waiting<T> {
    departure: Departure,
    bytes: Vec<u8>,
    note: T,
}

/// The earliest departure is the greatest, so that it is at the top of the heap.
impl<T> Ord for Waiting<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        other.departure.at.cmp(&self.departure.at)
    }
}

impl<T> PartialOrd for Waiting<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Waiting<T> {
    fn eq(&self, other: &Self) -> bool {
        self.departure.at == other.departure.at
    }
}

impl<T> Eq for Waiting<T> {}

/// Each packet waits with a note of type `T`, which the caller gets back with the packet.
pub struct Shaper<T> {
    /// By tunnel, then by direction.
    buckets: Vec<[Bucket; 2]>,
    waiting: BinaryHeap<Waiting<T>>,
    waiting_bytes: usize,
    spare: Vec<Vec<u8>>,
    spare_bytes: usize,
}

impl<T> Default for Shaper<T> {
    fn default() -> Self {
        Self {
            buckets: Vec::new(),
            waiting: BinaryHeap::new(),
            waiting_bytes: 0,
            spare: Vec::new(),
            spare_bytes: 0,
        }
    }
}

impl<T> Shaper<T> {
    fn bucket(&mut self, tunnel: TunnelId, direction: Direction) -> &mut Bucket {
        if self.buckets.len() <= tunnel.index() {
            self.buckets.resize_with(tunnel.index() + 1, Default::default);
        }
        &mut self.buckets[tunnel.index()][direction as usize]
    }

    /// Gives the next peer with this identifier a full burst allowance.
    pub fn forget_tunnel(&mut self, tunnel: TunnelId) {
        let buckets = self.buckets.get_mut(tunnel.index()).into_iter().flatten();
        buckets.for_each(|bucket| bucket.drained_at = Time::default());
    }

    /// The commonest case of [`Self::admit`], for the fast path. It changes nothing until [`Self::apply`].
    #[inline(always)]
    pub fn charge_within_burst(
        &self,
        tunnel: TunnelId,
        direction: Direction,
        rate: NonZeroU64,
        len: usize,
        now: Time,
    ) -> Option<Charge> {
        let bucket = &self.buckets.get(tunnel.index())?[direction as usize];
        (bucket.bits_per_second == rate.get()
            && bucket.waiting_bytes == 0
            && bucket.drained_at <= now + BURST_TIME)
            .then(|| Charge { drained_at: Time(now.max(bucket.drained_at).0 + nanos_for(len, rate)) })
    }

    #[inline(always)]
    pub fn apply(&mut self, tunnel: TunnelId, direction: Direction, charge: Charge) {
        self.buckets[tunnel.index()][direction as usize].drained_at = charge.drained_at;
    }

    /// Charges a packet of `len` bytes. Unless it may pass at once, returns its departure, for [`Self::hold`].
    pub fn admit(
        &mut self,
        tunnel: TunnelId,
        direction: Direction,
        rate: NonZeroU64,
        len: usize,
        now: Time,
    ) -> Result<Option<Departure>, DropReason> {
        let cost = |bytes: usize| Duration::from_nanos(nanos_for(bytes, rate));
        let free_bytes = MAX_BYTES.saturating_sub(self.waiting_bytes);
        let bucket = self.bucket(tunnel, direction);
        // A new rate empties the bucket, as what was charged at a lower rate could hold up the peer for minutes.
        if std::mem::replace(&mut bucket.bits_per_second, rate.get()) != rate.get() {
            bucket.drained_at = now;
        }
        let wait = bucket.drained_at.since(now + BURST_TIME.max(cost(MIN_BURST_BYTES)));
        let departure = if wait.is_zero() && bucket.waiting_bytes == 0 {
            None
        } else if wait > cost(MIN_QUEUE_BYTES).clamp(QUEUE_TIME, LONGEST_QUEUE_TIME)
            || bucket.waiting_bytes + len > free_bytes
        {
            return Err(DropReason::RateLimited);
        } else {
            // No two departures of one queue are at the same time, which keeps its packets in order.
            bucket.last_departure = (now + wait).max(bucket.last_departure + Duration::from_nanos(1));
            Some(Departure { tunnel, direction, at: bucket.last_departure })
        };
        bucket.drained_at = now.max(bucket.drained_at) + cost(len);
        Ok(departure)
    }

    pub fn hold(&mut self, departure: Departure, packet: &[u8], note: T) {
        let mut bytes = self.spare.pop().unwrap_or_default();
        self.spare_bytes -= bytes.capacity();
        bytes.reserve_exact(packet.len().next_multiple_of(BUFFER_UNIT));
        bytes.extend_from_slice(packet);
        self.waiting_bytes += bytes.capacity();
        self.bucket(departure.tunnel, departure.direction).waiting_bytes += bytes.capacity();
        self.waiting.push(Waiting { departure, bytes, note });
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.waiting.peek().map(|first| Time(first.departure.at.0.next_multiple_of(TICK_NANOS)))
    }

    /// Takes out the next packet that is due. Its frame is `None` if the allocator has none.
    pub fn pop_due(&mut self, now: Time, allocator: &mut Allocator) -> Option<(Option<Frame>, T)> {
        let first = self.waiting.peek_mut().filter(|first| first.departure.at <= now)?;
        let Waiting { departure, mut bytes, note } = PeekMut::pop(first);
        let frame = allocator.copy(&bytes);
        self.waiting_bytes -= bytes.capacity();
        self.bucket(departure.tunnel, departure.direction).waiting_bytes -= bytes.capacity();
        if self.spare_bytes + bytes.capacity() <= MAX_SPARE_BYTES {
            bytes.clear();
            self.spare_bytes += bytes.capacity();
            self.spare.push(bytes);
        }
        Some((frame, note))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_queues_together_are_bounded_and_none_takes_all() {
        let (mut shaper, rate) = (Shaper::default(), NonZeroU64::new(10_000_000_000).unwrap());
        let mut fill = |tunnel| {
            let before = shaper.waiting_bytes;
            while let Ok(departure) = shaper.admit(TunnelId(tunnel), Direction::ToPeer, rate, 1400, Time(1)) {
                departure.into_iter().for_each(|it| shaper.hold(it, &[0; 1400], ()));
            }
            (shaper.waiting_bytes - before + BUFFER_UNIT) >> 20
        };
        assert_eq!([0, 1, 2, 3].map(&mut fill), [16, 8, 4, 2]);
        (4..20).for_each(|tunnel| _ = fill(tunnel));
        assert!(shaper.waiting_bytes <= MAX_BYTES + BUFFER_UNIT);

        let mut allocator = lanegate_packet::Pool::new().allocator();
        while shaper.pop_due(Time(1) + QUEUE_TIME, &mut allocator).is_some() {}
        assert!(shaper.waiting_bytes == 0 && shaper.spare_bytes <= MAX_SPARE_BYTES);
    }
}
