//! The identification field of the IP packets that we originate, translate or fragment.

use ahash::RandomState;

pub struct IpIds {
    last: u16,
    /// Each shard counts from its index in steps of this size, so no two use the same identifier.
    step: u16,
    hasher: RandomState,
    random_ids_drawn: u64,
}

impl IpIds {
    pub fn new(shard: usize, shards: usize) -> Self {
        let step = shards.next_power_of_two() as u16;
        Self { last: shard as u16, step, hasher: RandomState::new(), random_ids_drawn: 0 }
    }

    #[inline(always)]
    pub fn next_v4(&mut self) -> u16 {
        self.last = self.last.wrapping_add(self.step);
        self.last
    }

    /// For an IPv6 fragment header. Anyone who could guess the identifier could corrupt the packet (RFC 7739).
    pub fn next_v6(&mut self) -> u32 {
        self.random_ids_drawn += 1;
        self.hasher.hash_one(self.random_ids_drawn) as u32
    }
}
