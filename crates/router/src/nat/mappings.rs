//! Which outside port each inside end has. An end keeps one for all its flows (RFC 4787 REQ-1), and
//! shares it with no other (REQ-3).

use std::ops::RangeInclusive;

use ahash::{AHashMap, RandomState};
use lanegate_packet::flow_tuple::TransportAddress;

use crate::flows::{NONE, Owner, SHARE_OF_FREE};
use crate::reserved::{Reserved, reserve};

const BUCKETS: usize = 1 << 20;
const WORDS: usize = (1 << 16) / 64;
const EVEN_PORTS: u64 = 0x5555_5555_5555_5555;

#[derive(Clone, Copy, Default)]
struct Mapping {
    /// As bytes, because an `Address` would pad this.
    inside: [u8; 16],
    owner: Owner,
    next: u32,
    inside_port: u16,
    outside_port: u16,
    flows: u16,
    protocol: u8,
}

/// The ports of one outside address and protocol.
struct PortPool {
    available: Box<[u64; WORDS]>,
    free: usize,
}

impl PortPool {
    fn new(range: RangeInclusive<u16>) -> Self {
        let mut pool = Self { available: Box::new([0; WORDS]), free: 0 };
        range.for_each(|port| pool.set(port, true));
        pool
    }

    fn set(&mut self, port: u16, is_available: bool) {
        self.available[usize::from(port / 64)] ^= 1 << (port % 64);
        self.free = if is_available { self.free + 1 } else { self.free - 1 };
    }

    /// The inside port if it is free; else one at random (RFC 6056), of the same parity if there is one.
    fn choose(&self, inside_port: u16, random: u64, is_reserved: impl Fn(u16) -> bool) -> Option<u16> {
        if self.available[usize::from(inside_port / 64)] >> (inside_port % 64) & 1 == 1
            && !is_reserved(inside_port)
        {
            return Some(inside_port);
        }
        let (first_word, first_bit) = (random as usize % WORDS, (random >> 32) as u32 % 64);
        let among = |wanted: u64| {
            let words =
                (first_word..WORDS).chain(0..first_word).filter(|word| self.available[*word] & wanted != 0);
            let ports =
                words.flat_map(|word| (first_bit..64).chain(0..first_bit).map(move |bit| (word, bit)));
            let free = ports.filter(|(word, bit)| (self.available[*word] & wanted) >> bit & 1 == 1);
            free.map(|(word, bit)| word as u16 * 64 + bit as u16).find(|port| !is_reserved(*port))
        };
        among(EVEN_PORTS << (inside_port & 1)).or_else(|| among(u64::MAX))
    }
}

/// Who asks for a port, and on which of the outside addresses.
#[derive(Clone, Copy)]
pub struct Claim {
    pub inside: TransportAddress,
    pub protocol: u8,
    pub owner: Owner,
    pub outside_index: u8,
}

pub struct Mappings {
    mappings: Reserved<Mapping>,
    buckets: Vec<u32>,
    free: u32,
    hasher: RandomState,
    draws: u64,
    range: RangeInclusive<u16>,
    pools: AHashMap<(u8, u8), PortPool>,
    /// Ports held, by outside address and protocol. An owner without any has no entry.
    held: AHashMap<(Owner, u8, u8), u32>,
}

impl Mappings {
    pub fn new(capacity: usize, range: RangeInclusive<u16>) -> Self {
        let mappings = reserve(capacity);
        let (hasher, pools, held) = Default::default();
        Self { mappings, buckets: vec![NONE; BUCKETS], free: NONE, hasher, draws: 0, range, pools, held }
    }

    /// The bucket, the mapping before the claim's in its chain, and the claim's.
    fn find(&self, claim: &Claim) -> (usize, u32, u32) {
        let key = (claim.inside.address.bits().to_ne_bytes(), claim.inside.port, claim.protocol, claim.owner);
        let bucket = self.hasher.hash_one(key) as usize % BUCKETS;
        let (mut before, mut id) = (NONE, self.buckets[bucket]);
        while let mapping = &self.mappings[id as usize]
            && id != NONE
            && (mapping.inside, mapping.inside_port, mapping.protocol, mapping.owner) != key
        {
            (before, id) = (id, mapping.next);
        }
        (bucket, before, id)
    }

    /// The outside port for one more flow of the inside end, and whether it is the first.
    pub fn acquire(&mut self, claim: &Claim, is_reserved: impl Fn(u16) -> bool) -> Option<(u16, bool)> {
        let (bucket, _, id) = self.find(claim);
        if id != NONE {
            let mapping = &mut self.mappings[id as usize];
            mapping.flows = mapping.flows.checked_add(1)?;
            return Some((mapping.outside_port, false));
        }
        let Claim { inside, protocol, owner, outside_index } = *claim;
        let pool =
            self.pools.entry((outside_index, protocol)).or_insert_with(|| PortPool::new(self.range.clone()));
        if self.held.get(&(owner, outside_index, protocol)).map_or(0, |held| *held as usize)
            >= SHARE_OF_FREE * pool.free
        {
            return None;
        }
        self.draws += 1;
        let outside_port = pool.choose(inside.port, self.hasher.hash_one(self.draws), is_reserved)?;
        pool.set(outside_port, false);
        *self.held.entry((owner, outside_index, protocol)).or_default() += 1;

        let id = match self.free {
            NONE => {
                self.mappings.push(Mapping::default());
                self.mappings.len() as u32 - 1
            }
            id => std::mem::replace(&mut self.free, self.mappings[id as usize].next),
        };
        let (next, bytes) =
            (std::mem::replace(&mut self.buckets[bucket], id), inside.address.bits().to_ne_bytes());
        self.mappings[id as usize] = Mapping {
            inside: bytes,
            owner,
            next,
            inside_port: inside.port,
            outside_port,
            flows: 1,
            protocol,
        };
        Some((outside_port, true))
    }

    /// One flow of the inside end has ended. With the last one, the port is free again, and is returned.
    pub fn release(&mut self, claim: &Claim) -> Option<u16> {
        let (bucket, before, id) = self.find(claim);
        let mapping = &mut self.mappings[id as usize];
        mapping.flows -= 1;
        if mapping.flows > 0 {
            return None;
        }
        let (next, port) = (std::mem::replace(&mut mapping.next, self.free), mapping.outside_port);
        self.free = id;
        *(if before == NONE {
            &mut self.buckets[bucket]
        } else {
            &mut self.mappings[before as usize].next
        }) = next;
        self.pools.entry((claim.outside_index, claim.protocol)).and_modify(|pool| pool.set(port, true));
        let key = (claim.owner, claim.outside_index, claim.protocol);
        if let Some(held @ 2..) = self.held.remove(&key) {
            self.held.insert(key, held - 1);
        }
        Some(port)
    }
}
