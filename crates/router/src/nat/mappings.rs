//! Maps each inside address and port to an outside port. All its flows use the same one (RFC 4787 REQ-1), which no
//! other inside address and port gets (REQ-3).

use std::ops::{Range, RangeInclusive};

use ahash::{AHashMap, RandomState};
use lanegate_packet::flow_tuple::TransportAddress;
use serde::{Deserialize, Serialize};

use crate::flows::{NONE, Owner, SHARE_OF_FREE};
use crate::reserved::{Reserved, reserve};

const BUCKETS: usize = 1 << 20;
const WORDS: usize = (1 << 16) / 64;
const EVEN_PORTS: u64 = 0x5555_5555_5555_5555;

#[derive(Clone, Copy, Default)]
struct Mapping {
    /// The inside address, as bytes because the alignment of an `Address` would make the entry larger.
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
    /// The words of `available` that the range of ports touches.
    words: Range<usize>,
    free: usize,
}

impl PortPool {
    fn new(range: RangeInclusive<u16>) -> Self {
        let words = usize::from(range.start() / 64)..usize::from(range.end() / 64) + 1;
        let mut pool = Self { available: Box::new([0; WORDS]), words, free: 0 };
        range.for_each(|port| pool.set(port, true));
        pool
    }

    fn set(&mut self, port: u16, is_available: bool) {
        self.available[usize::from(port / 64)] ^= 1 << (port % 64);
        self.free = if is_available { self.free + 1 } else { self.free - 1 };
    }

    fn is_available(&self, port: u16) -> bool {
        self.available[usize::from(port / 64)] >> (port % 64) & 1 == 1
    }

    /// Chooses the inside port if it is free; else one at random (RFC 6056), of the same parity if there is one.
    fn choose(&self, inside_port: u16, random: u64, is_reserved: impl Fn(u16) -> bool) -> Option<u16> {
        if self.is_available(inside_port) && !is_reserved(inside_port) {
            return Some(inside_port);
        }
        let Range { start, end } = self.words;
        let first_word = start + (random as u32 as usize).checked_rem(self.words.len())?;
        let first_bit = (random >> 32) as u32 % 64;
        let among = |wanted: u64| {
            let words =
                (first_word..end).chain(start..first_word).filter(|word| self.available[*word] & wanted != 0);
            let ports =
                words.flat_map(|word| (first_bit..64).chain(0..first_bit).map(move |bit| (word, bit)));
            let free = ports.filter(|(word, bit)| (self.available[*word] & wanted) >> bit & 1 == 1);
            free.map(|(word, bit)| word as u16 * 64 + bit as u16).find(|port| !is_reserved(*port))
        };
        among(EVEN_PORTS << (inside_port & 1)).or_else(|| among(u64::MAX))
    }
}

/// How many outside ports are in use, of the address and protocol that has the fewest left.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PortUsage {
    pub used: u32,
    pub limit: u32,
}

/// Identifies a mapping. `outside_index` picks one of the NAT's addresses.
#[derive(Clone, Copy)]
pub struct MappingKey {
    pub inside: TransportAddress,
    pub protocol: u8,
    pub owner: Owner,
    pub outside_index: u8,
}

/// Which outside port a new mapping gets.
#[derive(Clone, Copy)]
pub enum PortChoice<'a> {
    /// Any but those that the function says are reserved.
    Except(&'a dyn Fn(u16) -> bool),
    /// The one that the mapping had in an earlier process.
    Exactly(u16),
}

pub struct Mappings {
    mappings: Reserved<Mapping>,
    buckets: Vec<u32>,
    free: u32,
    hasher: RandomState,
    draws: u64,
    range: RangeInclusive<u16>,
    pools: AHashMap<(u8, u8), PortPool>,
    /// How many ports each peer holds, by outside address and protocol. A peer without any has no entry.
    held: AHashMap<(Owner, u8, u8), u32>,
}

impl Mappings {
    pub fn new(capacity: usize, range: RangeInclusive<u16>) -> Self {
        Self {
            mappings: reserve(capacity),
            buckets: vec![NONE; BUCKETS],
            free: NONE,
            hasher: RandomState::new(),
            draws: 0,
            range,
            pools: AHashMap::new(),
            held: AHashMap::new(),
        }
    }

    pub fn usage(&self) -> PortUsage {
        let limit = self.range.len();
        let fewest_free = self.pools.values().map(|pool| pool.free).min().unwrap_or(limit);
        PortUsage { used: (limit - fewest_free) as u32, limit: limit as u32 }
    }

    /// Returns the key's hash bucket, the previous mapping in the hash chain, and the key's mapping or `NONE`.
    fn find(&self, key: &MappingKey) -> (usize, u32, u32) {
        let wanted = (key.inside.address.bits().to_ne_bytes(), key.inside.port, key.protocol, key.owner);
        let bucket = self.hasher.hash_one(wanted) as usize % BUCKETS;
        let (mut before, mut id) = (NONE, self.buckets[bucket]);
        while let mapping = &self.mappings[id as usize]
            && id != NONE
            && (mapping.inside, mapping.inside_port, mapping.protocol, mapping.owner) != wanted
        {
            (before, id) = (id, mapping.next);
        }
        (bucket, before, id)
    }

    /// Returns the outside port for one more flow of the mapping, and whether the mapping is new.
    pub fn acquire(&mut self, key: &MappingKey, choice: PortChoice) -> Option<(u16, bool)> {
        let (bucket, _, id) = self.find(key);
        if id != NONE {
            let mapping = &mut self.mappings[id as usize];
            mapping.flows = mapping.flows.checked_add(1)?;
            return Some((mapping.outside_port, false));
        }
        let MappingKey { inside, protocol, owner, outside_index } = *key;
        let pool =
            self.pools.entry((outside_index, protocol)).or_insert_with(|| PortPool::new(self.range.clone()));
        let outside_port = match choice {
            PortChoice::Exactly(port) => pool.is_available(port).then_some(port)?,
            PortChoice::Except(is_reserved) => {
                let held = self.held.get(&(owner, outside_index, protocol)).map_or(0, |held| *held as usize);
                if held >= SHARE_OF_FREE * pool.free {
                    return None;
                }
                self.draws += 1;
                pool.choose(inside.port, self.hasher.hash_one(self.draws), is_reserved)?
            }
        };
        pool.set(outside_port, false);
        *self.held.entry((owner, outside_index, protocol)).or_default() += 1;

        let id = match self.free {
            NONE => {
                self.mappings.push(Mapping::default());
                self.mappings.len() as u32 - 1
            }
            id => std::mem::replace(&mut self.free, self.mappings[id as usize].next),
        };
        self.mappings[id as usize] = Mapping {
            inside: inside.address.bits().to_ne_bytes(),
            owner,
            next: std::mem::replace(&mut self.buckets[bucket], id),
            inside_port: inside.port,
            outside_port,
            flows: 1,
            protocol,
        };
        Some((outside_port, true))
    }

    /// Counts the end of one flow of the mapping. If it was the last, frees the outside port and returns it.
    pub fn release(&mut self, key: &MappingKey) -> Option<u16> {
        let (bucket, before, id) = self.find(key);
        let mapping = &mut self.mappings[id as usize];
        mapping.flows -= 1;
        if mapping.flows > 0 {
            return None;
        }
        let (next, port) = (std::mem::replace(&mut mapping.next, self.free), mapping.outside_port);
        self.free = id;
        match before {
            NONE => self.buckets[bucket] = next,
            _ => self.mappings[before as usize].next = next,
        }
        self.pools.entry((key.outside_index, key.protocol)).and_modify(|pool| pool.set(port, true));
        let holder = (key.owner, key.outside_index, key.protocol);
        if let Some(held @ 2..) = self.held.remove(&holder) {
            self.held.insert(holder, held - 1);
        }
        Some(port)
    }
}
