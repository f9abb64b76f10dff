//! A connection-tracking table of flows between peers and remote hosts. The NAT has one, and so has the policy.
//!
//! Ageing never scans the table. There is one list of flows for each timeout, and a packet only notes its time.
//! A flow that reaches the head of its list is removed if it has expired, and otherwise goes to the tail.

use std::hash::{BuildHasher, Hasher};
use std::ops::Range;

use ahash::RandomState;
use lanegate_handover::routing as record;
use lanegate_packet::flow_tuple::{FlowTuple, Kind, TransportAddress};
use lanegate_packet::ip::{self, IpView};
use lanegate_packet::transport::{TcpHeader, tcp};
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Address, Time};
use zerocopy::FromBytes;

use crate::reserved::{Reserved, reserve};

const SECOND: u64 = 1_000_000_000;
/// A flow is checked for expiry this many times per timeout, so it outlives its timeout by at most one interval.
const CHECKS_PER_TIMEOUT: u32 = 4;
/// A peer may hold at most this many times as many entries as are still free, so the next peer always finds room.
pub const SHARE_OF_FREE: usize = 3;
/// A table starts with this many hash buckets, so that few flows touch few pages. When half full, it uses them all.
const FIRST_BUCKETS: usize = 16_384;
/// How many flows one call of [`Flows::expired`] checks at most.
const CHECKS_PER_CALL: usize = 256;
/// The identifier of no flow. It is zero so that zeroed memory is an empty hash table.
pub const NONE: u32 = 0;

#[derive(Clone, Copy, PartialEq)]
enum Timeout {
    Query,
    Datagram,
    /// A TCP connection that is opening, closing or reset.
    Transitory,
    Established,
}

/// By [`Timeout`]: RFC 5508 REQ-2, RFC 4787 REQ-5, and RFC 5382 REQ-5 with RFC 7857's transitory time added.
const TIMEOUT_SECONDS: [u32; 4] = [60, 300, 240, 7440 + 240];

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    FromPeer,
    ToPeer,
}

/// The bits of a flow's TCP state. `SEEN` and `FINISHED` have one bit for each direction.
const SEEN: u8 = 0b11;
const FINISHED: u8 = 0b1100;
const RESET: u8 = 0b1_0000;
/// In place of the TCP state, this marks an entry that holds no flow.
const FREE: u8 = u8::MAX;
/// How far a reset's sequence number may be past the last acknowledged one to be believed, in units of 64 KiB.
const RESET_WINDOW: u16 = 256;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FlowKey {
    pub inside: TransportAddress,
    pub remote: TransportAddress,
    pub protocol: u8,
}

impl FlowKey {
    #[inline(always)]
    pub fn of(tuple: &FlowTuple, direction: Direction) -> Self {
        let (inside, remote) = if direction == Direction::FromPeer {
            (tuple.source, tuple.destination)
        } else {
            (tuple.destination, tuple.source)
        };
        Self { inside, remote, protocol: tuple.upper.protocol }
    }
}

#[inline(always)]
pub fn tcp_header<'a>(packet: &'a IpView, tuple: &FlowTuple) -> Option<&'a TcpHeader> {
    (tuple.upper.protocol == ip::TCP)
        .then(|| Some(TcpHeader::ref_from_prefix(packet.payload(&tuple.upper)).ok()?.0))?
}

/// Whether the packet can only start a flow: a TCP SYN or an ICMP query.
#[inline]
pub fn is_opening(packet: &IpView, tuple: &FlowTuple) -> bool {
    tuple.kind == Kind::IcmpQuery
        || tcp_header(packet, tuple).is_some_and(|it| it.flags & (tcp::SYN | tcp::ACK) == tcp::SYN)
}

/// A tunnel identifier with a generation count, which tells apart the peers that have had that identifier.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Owner(u32);

const GENERATION_BITS: u32 = 12;

impl Owner {
    pub fn tunnel(self) -> TunnelId {
        TunnelId(self.0 >> GENERATION_BITS)
    }
}

/// All of a flow's state that a packet touches, in one cache line.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct Flow {
    inside: Address,
    remote: Address,
    inside_port: u16,
    remote_port: u16,
    protocol: u8,
    tcp: u8,
    /// For each direction, the high half of the last TCP acknowledgement number.
    acknowledged: [u16; 2],
    last_used: u32,
    pub owner: Owner,
    next: u32,
    /// Only the NAT uses the last three fields: its address by index, its port, and its second hash chain.
    pub outside_index: u8,
    pub outside_port: u16,
    pub next_inbound: u32,
}

const _: () = assert!(size_of::<Flow>() == 64);

impl Flow {
    #[inline(always)]
    pub fn key(&self) -> FlowKey {
        let inside = TransportAddress { address: self.inside, port: self.inside_port };
        let remote = TransportAddress { address: self.remote, port: self.remote_port };
        FlowKey { inside, remote, protocol: self.protocol }
    }

    /// Compares field by field, because comparing whole keys would store them to memory first and stall.
    #[inline(always)]
    fn has_key(&self, FlowKey { inside, remote, protocol }: &FlowKey) -> bool {
        let addresses =
            (self.inside.bits() ^ inside.address.bits()) | (self.remote.bits() ^ remote.address.bits());
        let rest = (self.inside_port ^ inside.port)
            | (self.remote_port ^ remote.port)
            | u16::from(self.protocol ^ protocol);
        addresses | u128::from(rest) == 0
    }

    #[inline]
    fn timeout(&self) -> Timeout {
        match self.protocol {
            ip::TCP if self.tcp & (SEEN | RESET) == SEEN && self.tcp & FINISHED != FINISHED => {
                Timeout::Established
            }
            ip::TCP => Timeout::Transitory,
            ip::ICMP | ip::ICMPV6 => Timeout::Query,
            _ => Timeout::Datagram,
        }
    }

    fn has_expired(&self, now: Time) -> bool {
        seconds(now) > self.last_used + TIMEOUT_SECONDS[self.timeout() as usize]
    }

    /// Updates the TCP state as RFC 7857, section 2 says. Returns whether the segment keeps the flow alive.
    #[inline]
    fn track_tcp(&mut self, segment: &TcpHeader, direction: Direction) -> bool {
        let side = direction as usize;
        if segment.flags & tcp::RST != 0 {
            let distance = ((segment.sequence.get() >> 16) as u16).wrapping_sub(self.acknowledged[1 - side]);
            let is_plausible = self.tcp & RESET == 0 && distance.wrapping_add(1) <= RESET_WINDOW;
            self.tcp |= if is_plausible { RESET } else { 0 };
            return is_plausible;
        }
        if segment.flags & (tcp::SYN | tcp::ACK) == tcp::SYN
            && (self.tcp & RESET != 0 || self.tcp & FINISHED == FINISHED)
        {
            self.tcp = 0;
        }
        if segment.flags & tcp::ACK != 0 {
            self.acknowledged[side] = (segment.acknowledged.get() >> 16) as u16;
        }
        self.tcp = self.tcp & !RESET | 1 << side | u8::from(segment.flags & tcp::FIN != 0) << (2 + side);
        true
    }
}

#[derive(Clone, Copy, Default)]
struct AgeEntry {
    earlier: u32,
    later: u32,
    /// The second at which the flow is next checked for expiry.
    due: u32,
}

#[derive(Clone, Copy, Default)]
struct AgeList {
    head: u32,
    tail: u32,
}

#[derive(Clone, Copy, Default)]
struct TunnelUsage {
    generation: u32,
    flows: u32,
}

/// Address space for all flows is reserved at once and filled as they come, so forwarding never pauses to copy it.
pub struct Flows {
    flows: Reserved<Flow>,
    age_entries: Reserved<AgeEntry>,
    buckets: Vec<u32>,
    buckets_in_use: usize,
    hasher: RandomState,
    age_lists: [AgeList; 4],
    free: u32,
    len: usize,
    usage: Vec<TunnelUsage>,
    /// The search for the flows of forgotten tunnels goes round the table. It has this many slots left to check.
    slots_to_sweep: usize,
    last_swept: usize,
}

#[inline]
fn seconds(time: Time) -> u32 {
    (time.0 / SECOND) as u32
}

impl Flows {
    /// `capacity` is a power of two.
    pub fn new(capacity: usize) -> Self {
        Self {
            flows: reserve(capacity),
            age_entries: reserve(capacity),
            buckets: vec![NONE; capacity],
            buckets_in_use: capacity.min(FIRST_BUCKETS),
            hasher: RandomState::new(),
            age_lists: Default::default(),
            free: NONE,
            len: 0,
            usage: Vec::new(),
            slots_to_sweep: 0,
            last_swept: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn owner(&self, tunnel: TunnelId) -> Owner {
        let generation = self.usage.get(tunnel.index()).map_or(0, |usage| usage.generation);
        Owner(tunnel.0 << GENERATION_BITS | generation)
    }

    /// Starts the tunnel's next generation. Its present flows then match no peer, and [`Self::expired`] soon has them.
    pub fn forget_tunnel(&mut self, tunnel: TunnelId) {
        if let Some(usage) = self.usage.get_mut(tunnel.index()).filter(|usage| usage.flows > 0) {
            self.slots_to_sweep = self.flows.len();
            *usage = TunnelUsage { generation: (usage.generation + 1) % (1 << GENERATION_BITS), flows: 0 };
        }
    }

    #[inline(always)]
    pub fn bucket(&self, FlowKey { inside, remote, protocol }: &FlowKey) -> usize {
        let rest = u64::from(inside.port) << 24 | u64::from(remote.port) << 8 | u64::from(*protocol);
        let mut hasher = self.hasher.build_hasher();
        hasher.write_u128(inside.address.bits());
        hasher.write_u128(remote.address.bits());
        hasher.write_u64(rest);
        hasher.finish() as usize & (self.buckets_in_use - 1)
    }

    /// Loads the entries that `find` will read for each bucket. The CPU overlaps these back-to-back cache misses,
    /// whereas lookups that are spread over a batch's work would miss one at a time.
    #[inline]
    pub fn prefetch(&self, buckets: &mut [u32]) {
        buckets.iter_mut().for_each(|at| *at = self.buckets[*at as usize]);
        self.prefetch_chains(buckets, |flow| flow.next);
    }

    #[inline]
    pub fn prefetch_chains(&self, ids: &mut [u32], next: impl Fn(&Flow) -> u32) {
        for _ in 0..3 {
            ids.iter_mut().for_each(|id| *id = next(&self[*id]));
        }
        std::hint::black_box(ids);
    }

    #[inline(always)]
    pub fn find(&self, key: &FlowKey) -> Option<u32> {
        let mut id = self.buckets[self.bucket(key)];
        while id != NONE && !self[id].has_key(key) {
            id = self[id].next;
        }
        (id != NONE).then_some(id)
    }

    pub fn has_room_for(&self, tunnel: TunnelId) -> bool {
        let held = self.usage.get(tunnel.index()).map_or(0, |usage| usage.flows as usize);
        held < SHARE_OF_FREE * (self.buckets.len() - self.len)
    }

    /// A peer's share does not count here: it may have had its flows before the others filled the table.
    pub fn has_room_for_import(&self, key: &FlowKey) -> bool {
        self.len < self.buckets.len() && self.find(key).is_none()
    }

    /// The caller must have checked that the table has room, and has no flow with this key.
    pub fn insert(&mut self, key: &FlowKey, tunnel: TunnelId, now: Time) -> u32 {
        self.insert_with(key, tunnel, Flow { last_used: seconds(now), ..Flow::default() }, now)
    }

    /// As [`Self::insert`], for a flow of an earlier process.
    pub fn import(&mut self, key: &FlowKey, record: &record::Flow, now: Time) -> u32 {
        let record::Flow { tunnel, last_used, tcp_state, acknowledged, .. } = *record;
        let last_used = last_used.min(seconds(now));
        let state =
            Flow { last_used, tcp: tcp_state & (SEEN | FINISHED | RESET), acknowledged, ..Flow::default() };
        self.insert_with(key, TunnelId(tunnel), state, now)
    }

    pub fn slots(&self) -> usize {
        self.flows.len()
    }

    fn is_forgotten(&self, flow: &Flow) -> bool {
        self.owner(flow.owner.tunnel()) != flow.owner
    }

    /// The flows in these slots that have a peer. This is several times faster than a walk along the lists.
    pub fn in_slots(&self, slots: Range<usize>) -> impl Iterator<Item = &Flow> {
        let flows = self.flows.get(slots.start.max(1)..slots.end.min(self.slots())).unwrap_or_default();
        flows.iter().filter(|flow| flow.tcp != FREE && !self.is_forgotten(flow))
    }

    /// The flows that have a peer, each with its record.
    pub fn export(&self) -> impl Iterator<Item = (&Flow, record::Flow)> {
        self.in_slots(0..usize::MAX).map(|flow| {
            let record = record::Flow {
                tunnel: flow.owner.tunnel().0,
                protocol: flow.protocol,
                inside: (flow.inside.ip(), flow.inside_port),
                remote: (flow.remote.ip(), flow.remote_port),
                last_used: flow.last_used,
                tcp_state: flow.tcp,
                acknowledged: flow.acknowledged,
            };
            (flow, record)
        })
    }

    fn insert_with(&mut self, key: &FlowKey, tunnel: TunnelId, state: Flow, now: Time) -> u32 {
        if self.len == FIRST_BUCKETS / 2 && self.buckets_in_use < self.buckets.len() {
            self.use_all_buckets();
        }
        let id = match self.free {
            NONE => {
                self.flows.push(Flow::default());
                self.age_entries.push(AgeEntry::default());
                self.slots_to_sweep += usize::from(self.slots_to_sweep > 0);
                self.flows.len() as u32 - 1
            }
            id => {
                self.free = self[id].next;
                id
            }
        };
        let bucket = self.bucket(key);
        self[id] = Flow {
            inside: key.inside.address,
            remote: key.remote.address,
            inside_port: key.inside.port,
            remote_port: key.remote.port,
            protocol: key.protocol,
            owner: self.owner(tunnel),
            next: std::mem::replace(&mut self.buckets[bucket], id),
            ..state
        };
        if self.usage.len() <= tunnel.index() {
            self.usage.resize(tunnel.index() + 1, TunnelUsage::default());
        }
        self.usage[tunnel.index()].flows += 1;
        self.len += 1;
        self.append_to_list(id, now);
        id
    }

    #[cold]
    fn use_all_buckets(&mut self) {
        self.buckets[..self.buckets_in_use].fill(NONE);
        self.buckets_in_use = self.buckets.len();
        for id in self.ids().collect::<Vec<_>>() {
            let bucket = self.bucket(&self[id].key());
            self[id].next = std::mem::replace(&mut self.buckets[bucket], id);
        }
    }

    pub fn remove(&mut self, id: u32) -> Flow {
        let flow = self[id];
        self.remove_from_list(id, flow.timeout());
        let bucket = self.bucket(&flow.key());
        if self.buckets[bucket] == id {
            self.buckets[bucket] = flow.next;
        } else {
            let before = self.chain_member_before(self.buckets[bucket], id, |flow| flow.next);
            self[before].next = flow.next;
        }
        let tunnel = flow.owner.tunnel();
        if self.owner(tunnel) == flow.owner {
            let held = &mut self.usage[tunnel.index()].flows;
            *held = held.saturating_sub(1);
        }
        (self[id].next, self[id].tcp) = (std::mem::replace(&mut self.free, id), FREE);
        self.len -= 1;
        flow
    }

    pub fn chain_member_before(&self, mut at: u32, id: u32, next: impl Fn(&Flow) -> u32) -> u32 {
        while next(&self[at]) != id {
            at = next(&self[at]);
        }
        at
    }

    /// Refreshes the flow for a packet, and follows its TCP state if `segment` is given.
    #[inline(always)]
    pub fn touch(&mut self, id: u32, segment: Option<&TcpHeader>, direction: Direction, now: Time) {
        let flow = &mut self[id];
        let Some(segment) = segment else { return flow.last_used = seconds(now) };
        let before = flow.timeout();
        if flow.track_tcp(segment, direction) {
            flow.last_used = seconds(now);
        }
        if flow.timeout() != before {
            self.remove_from_list(id, before);
            self.append_to_list(id, now);
        }
    }

    fn append_to_list(&mut self, id: u32, now: Time) {
        let timeout = self[id].timeout() as usize;
        let list = &mut self.age_lists[timeout];
        let earlier = std::mem::replace(&mut list.tail, id);
        *(if earlier == NONE { &mut list.head } else { &mut self.age_entries[earlier as usize].later }) = id;
        self.age_entries[id as usize] = AgeEntry {
            earlier,
            later: NONE,
            due: seconds(now) + TIMEOUT_SECONDS[timeout] / CHECKS_PER_TIMEOUT,
        };
    }

    fn remove_from_list(&mut self, id: u32, timeout: Timeout) {
        let (AgeEntry { earlier, later, .. }, list) =
            (self.age_entries[id as usize], &mut self.age_lists[timeout as usize]);
        *(if earlier == NONE { &mut list.head } else { &mut self.age_entries[earlier as usize].later }) =
            later;
        *(if later == NONE { &mut list.tail } else { &mut self.age_entries[later as usize].earlier }) =
            earlier;
    }

    fn next_due(&self) -> Option<(u32, u32)> {
        self.age_lists
            .iter()
            .filter(|list| list.head != NONE)
            .map(|list| (self.age_entries[list.head as usize].due, list.head))
            .min()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let due = if self.slots_to_sweep > 0 { 0 } else { self.next_due()?.0 };
        Some(Time(u64::from(due) * SECOND))
    }

    /// Checks a bounded number of flows, and returns those that have expired. The caller removes them.
    pub fn expired(&mut self, now: Time) -> Vec<u32> {
        if self.slots_to_sweep > 0 {
            return self.sweep();
        }
        let mut expired = Vec::new();
        for _ in 0..self.len.min(CHECKS_PER_CALL) {
            let Some((_, id)) = self.next_due().filter(|(due, _)| *due <= seconds(now)) else { break };
            let timeout = self[id].timeout();
            if self[id].has_expired(now) {
                expired.push(id);
            }
            self.remove_from_list(id, timeout);
            self.append_to_list(id, now);
        }
        expired
    }

    #[cold]
    fn sweep(&mut self) -> Vec<u32> {
        let first = if self.last_swept + 1 < self.slots() { self.last_swept + 1 } else { 1 };
        let slots = first..(first + CHECKS_PER_CALL).min(self.slots());
        (self.last_swept, self.slots_to_sweep) =
            (slots.end - 1, self.slots_to_sweep.saturating_sub(slots.len()));
        slots
            .map(|slot| slot as u32)
            .filter(|id| self[*id].tcp != FREE && self.is_forgotten(&self[*id]))
            .collect()
    }

    /// The oldest flow in the list where new flows of this protocol start, if it belongs to the tunnel.
    pub fn oldest_of(&self, tunnel: TunnelId, protocol: u8) -> Option<u32> {
        let head = self.age_lists[Flow { protocol, ..Flow::default() }.timeout() as usize].head;
        (head != NONE && self[head].owner == self.owner(tunnel)).then_some(head)
    }

    fn list_members(&self, list: &AgeList) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(list.head), |id| Some(self.age_entries[*id as usize].later))
            .take_while(|id| *id != NONE)
    }

    /// Walks every flow, which is too slow for the packet path.
    pub fn ids(&self) -> impl Iterator<Item = u32> {
        self.age_lists.iter().flat_map(|list| self.list_members(list))
    }

    /// The flows of ICMP queries.
    pub fn queries(&self) -> impl Iterator<Item = u32> {
        self.list_members(&self.age_lists[Timeout::Query as usize])
    }
}

impl std::ops::Index<u32> for Flows {
    type Output = Flow;

    #[inline(always)]
    fn index(&self, id: u32) -> &Flow {
        &self.flows[id as usize]
    }
}

impl std::ops::IndexMut<u32> for Flows {
    #[inline(always)]
    fn index_mut(&mut self, id: u32) -> &mut Flow {
        &mut self.flows[id as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flows_are_found_and_removed_after_the_buckets_grow() {
        let (mut flows, end) =
            (Flows::new(4 * FIRST_BUCKETS), |port| TransportAddress { address: Address::v4(1), port });
        let keys = (0..FIRST_BUCKETS as u16).map(|port| FlowKey {
            inside: end(port),
            remote: end(0),
            protocol: ip::UDP,
        });
        let inserted: Vec<_> = keys.map(|key| (key, flows.insert(&key, TunnelId(0), Time(0)))).collect();
        for (key, id) in inserted {
            assert_eq!(flows.find(&key), Some(id));
            flows.remove(id);
            assert_eq!(flows.find(&key), None);
        }
    }

    #[test]
    fn greedy_peers_leave_room_for_the_next() {
        let mut flows = Flows::new(1024);
        let mut fill = |tunnel: u32| {
            let end = |port| TransportAddress { address: Address::v4(tunnel), port };
            let keys = (0..).map(|port| FlowKey { inside: end(port), remote: end(0), protocol: ip::UDP });
            let tunnel = TunnelId(tunnel);
            keys.take_while(|key| flows.has_room_for(tunnel) && flows.insert(key, tunnel, Time(0)) != NONE)
                .count()
        };
        assert_eq!([0, 1, 2].map(&mut fill), [768, 192, 48]);
        assert_eq!(flows.ids().count(), flows.len());
    }
}
