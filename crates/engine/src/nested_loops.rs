//! Stops a routing loop through a second tunnel link: the host routes our datagrams into that link, and its datagrams
//! into ours.
//!
//! The other link's datagrams are encrypted, and look the same when its tunnel simply runs inside ours. But only in a
//! loop do their lengths depend on what we send. So we pad those whose length is in a certain range, the *band*, to one
//! of four *length classes*, and change that class at random. The receiver ignores the padding. In a loop every packet
//! grows with each round, so they come back a little longer. If those lengths follow twenty changes in a row, they are
//! our own packets.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lanegate_packet::flow_tuple::TransportAddress;
use lanegate_packet::ip::{self, IpView};
use lanegate_packet::transport::UDP_HEADER_LEN;
use lanegate_packet::tunnel::Context;
use lanegate_packet::{DropReason, Frame, Time, lock};
use lanegate_router::Router;

/// Tunnels pad to a multiple of `UNIT` bytes, so a length class is the number of units modulo `CLASSES`.
const UNIT: usize = 16;
const CLASSES: usize = 4;
/// Where the band starts. The other link may be Lanegate's too, and must not undo our padding with its own, so the link
/// with the lower UDP port uses the first band, and the other the second.
const BAND_STARTS: [usize; 2] = [160, 672];
/// What a packet gains in one round: at least two tunnels' headers over IPv4, at most those over IPv6 and our padding.
const MIN_GROWTH: usize = 120;
const MAX_GROWTH: usize = 240;
/// The lengths, counted from the band's start, of packets that were in the band one round ago. The range is as wide as
/// `MAX_GROWTH`, so no looping packet can skip it.
const RETURNING: Range<usize> = MAX_GROWTH..2 * MAX_GROWTH;
const BAND_LEN: usize = RETURNING.end - MIN_GROWTH;
const TESTED_LENS: Range<usize> = BAND_STARTS[0]..BAND_STARTS[1] + RETURNING.end;
/// Lengths are judged in samples of this many datagrams. A class *leads* if it has `LEAD` of them.
const SAMPLE_LEN: usize = 16;
const LEAD: usize = 12;
/// A change is given up after this many samples, which is more than the queues of a loop hold.
const MAX_SAMPLES: usize = 512;
/// The lengths must follow this many changes in a row to prove a loop. Other traffic follows a change by chance at most
/// one time in three.
const PROOF: usize = 20;
/// How long a flow that loops is dropped. After that it is tested again.
const BLOCK_TIME: Duration = Duration::from_secs(2);
/// On reaching this many flows, the tests forget them all, and no further flow is blocked.
const MAX_FLOWS: usize = 4096;

/// The datagrams from one UDP port of the host to one endpoint.
type Flow = (u16, TransportAddress);

/// The flows that loop. All workers share them, as the TUN device may give a flow's fragments to another worker.
#[derive(Default)]
pub struct LoopingFlows {
    blocked_until: Mutex<HashMap<Flow, Time>>,
    /// The latest time in `blocked_until`, so that no lock is taken while there is no loop.
    last_end: AtomicU64,
}

impl LoopingFlows {
    fn block(&self, flow: Flow, now: Time) {
        let mut blocked = lock(&self.blocked_until);
        blocked.retain(|_, until| now < *until);
        if blocked.len() < MAX_FLOWS {
            blocked.insert(flow, now + BLOCK_TIME);
        }
        self.last_end.fetch_max((now + BLOCK_TIME).0, Relaxed);
    }
}

#[derive(PartialEq)]
enum Step {
    Pass,
    /// Append this many bytes to the datagram.
    Pad(usize),
    LoopIsProven,
}

/// The test of whether one flow's lengths follow our padding.
#[derive(Default)]
struct LengthTest {
    padding_class: usize,
    sample: [usize; CLASSES],
    /// The class that led before our last change, and the one that will lead in a loop. `None` after any other has led.
    awaited: Option<(usize, usize)>,
    samples_left: usize,
    changes_followed: usize,
}

impl LengthTest {
    /// Counts a datagram of a returning length, and returns whether the loop is proven.
    fn observe(&mut self, len: usize, random: impl FnOnce() -> u64) -> bool {
        self.sample[len / UNIT % CLASSES] += 1;
        if self.sample.iter().sum::<usize>() < SAMPLE_LEN {
            return false;
        }
        self.samples_left = self.samples_left.saturating_sub(1);
        let Some(leader) = std::mem::take(&mut self.sample).iter().position(|count| *count >= LEAD) else {
            return false;
        };
        match self.awaited {
            Some((_, expected)) if leader == expected => self.changes_followed += 1,
            _ if self.samples_left == 0 => self.changes_followed = 0,
            awaited => {
                self.awaited = awaited.filter(|(earlier, _)| leader == *earlier);
                return false;
            }
        }
        let shift = 1 + random() as usize % (CLASSES - 1);
        self.padding_class = (self.padding_class + shift) % CLASSES;
        (self.awaited, self.samples_left) = (Some((leader, (leader + shift) % CLASSES)), MAX_SAMPLES);
        self.changes_followed >= PROOF
    }

    fn step(&mut self, band_start: usize, len: usize, random: impl FnOnce() -> u64) -> Step {
        match len.checked_sub(band_start) {
            Some(offset) if RETURNING.contains(&offset) && self.observe(len, random) => Step::LoopIsProven,
            Some(..BAND_LEN) => {
                let units = len.div_ceil(UNIT);
                Step::Pad((units + (CLASSES + self.padding_class - units % CLASSES) % CLASSES) * UNIT - len)
            }
            _ => Step::Pass,
        }
    }
}

#[derive(Default)]
pub struct NestedLoopGuard {
    tests: HashMap<Flow, LengthTest>,
    random_key: RandomState,
    random_counter: u64,
}

/// The flow of a packet that starts a tunnel's data message, if the host has sent it and not only forwarded it.
#[inline]
fn nested_flow(bytes: &mut [u8], is_data: impl Fn(&[u8]) -> bool) -> Option<Flow> {
    let packet = IpView::parse(bytes).ok().filter(|packet| packet.ttl() == ip::DEFAULT_TTL)?;
    let upper =
        packet.upper().filter(|it| it.protocol == ip::UDP && it.fragment.is_none_or(|it| it.offset == 0))?;
    let (udp, message) = packet.payload(&upper).split_first_chunk::<UDP_HEADER_LEN>()?;
    let port = |at: usize| u16::from_be_bytes([udp[at], udp[at + 1]]);
    is_data(message).then(|| (port(0), TransportAddress { address: packet.destination(), port: port(2) }))
}

impl NestedLoopGuard {
    /// Tests and pads the other tunnels' datagrams among the host's `frames`, and drops those that loop.
    #[inline]
    pub fn check(
        &mut self,
        frames: &mut Vec<Frame>,
        is_data: impl Fn(&[u8]) -> bool + Copy,
        looping: &LoopingFlows,
        router: &Router,
        context: &mut Context,
    ) {
        let now = context.now;
        if now.0 < looping.last_end.load(Relaxed) {
            let blocked = lock(&looping.blocked_until);
            let is_blocked = |flow: Flow| blocked.get(&flow).is_some_and(|until| now < *until);
            for frame in frames.extract_if(.., |it| nested_flow(it, is_data).is_some_and(is_blocked)) {
                router.discard_from_host(frame, DropReason::RoutingLoop, context);
            }
        }
        for frame in frames.iter_mut().filter(|it| TESTED_LENS.contains(&it.len())) {
            let Some(flow @ (port, _)) = nested_flow(frame, is_data) else { continue };
            if self.tests.len() >= MAX_FLOWS {
                self.tests.clear();
            }
            let test = self.tests.entry(flow).or_default();
            let random = || {
                self.random_counter += 1;
                self.random_key.hash_one(self.random_counter)
            };
            match test.step(BAND_STARTS[usize::from(router.listen_port() > port)], frame.len(), random) {
                Step::Pad(len) if frame.len() + len <= router.tunnel_mtu() => {
                    frame.push_back(len).into_iter().for_each(|padding| padding.fill(0))
                }
                Step::LoopIsProven => {
                    self.tests.remove(&flow);
                    looping.block(flow, now);
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Two links pass `packets` round, and each tests if it has a band. Returns whether one proves the loop.
    fn proves_loop(bands: [Option<usize>; 2], headers_len: usize, packets: usize, seed: u64) -> bool {
        let (mut tests, mut random) = (<[LengthTest; 2]>::default(), fastrand::Rng::with_seed(seed));
        // The tunnel has run inside the other before it began to loop.
        let earlier = BAND_STARTS[0] + BAND_LEN;
        (0..seed * 100).for_each(|_| _ = tests[0].step(BAND_STARTS[0], earlier, || random.u64(..)));
        let mut queue: VecDeque<_> = (0..packets).map(|at| (at % 2, random.usize(60..1420))).collect();
        (0..3_000_000).any(|_| {
            let (link, len) = queue.pop_front().unwrap();
            let step = bands[link].map(|band| tests[link].step(band, len, || random.u64(..)));
            let padding = if let Some(Step::Pad(len)) = step { len } else { 0 };
            let grown = (len + padding).next_multiple_of(UNIT) + headers_len;
            queue.push_back((1 - link, if grown > 1420 { 80 } else { grown }));
            step == Some(Step::LoopIsProven)
        })
    }

    #[test]
    fn a_loop_is_proven_however_many_packets_are_in_it_and_whether_or_not_the_other_link_tests_too() {
        let [low, high] = BAND_STARTS.map(Some);
        for bands in [[low, None], [high, None], [low, high]] {
            for (seed, packets) in (0..).zip([1, 10, 300, 8000]) {
                assert!(proves_loop(bands, 60, packets, seed), "IPv4, {bands:?}, {packets} packets");
                assert!(proves_loop(bands, 80, packets, seed), "IPv6, {bands:?}, {packets} packets");
            }
        }
    }

    #[test]
    fn lengths_that_ignore_the_padding_prove_nothing() {
        let mut random = fastrand::Rng::with_seed(1);
        for run_len in [1, 4, 16, 50, 1000, usize::MAX] {
            let (mut sweep, mut jumps, mut len) = (LengthTest::default(), LengthTest::default(), 0);
            for at in 0..500_000 {
                len = if at % run_len == 0 { random.usize(..MIN_GROWTH) } else { len };
                assert!(!jumps.observe(len, || random.u64(..)));
                assert!(!sweep.observe(at / run_len * UNIT, || random.u64(..)));
            }
        }
    }
}
