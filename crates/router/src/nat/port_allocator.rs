//! Allocates the NAT's outside TCP and UDP ports and ICMP identifiers, which is all that its shards share. The lock
//! is taken when a flow begins or ends, and never for the flow's other packets.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU16};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use lanegate_packet::{Address, Time, ip, lock};

use super::mapping_log::{Mapping, MappingEvent, MappingLog};
use super::mappings::{MappingKey, Mappings, PortChoice, PortUsage};
use super::table::MAX_FLOWS;
use crate::config::MAX_NAT_ADDRESSES;

/// For each ICMP identifier, how many NAT mappings use it outside. The XDP program reads this table to tell the echo
/// replies for peers from those for the host.
pub type EchoIds = [AtomicU16; 1 << 16];

const PROTOCOLS: usize = 3;

/// The port allocators, by their NAT's serial number. Until every shard has applied a change, the old NAT has one too.
pub struct PortAllocators {
    by_number: Mutex<Vec<(u64, Weak<PortAllocator>)>>,
    echo_ids: Option<&'static EchoIds>,
    pub log: Arc<MappingLog>,
}

impl PortAllocators {
    pub fn new(echo_ids: Option<&'static EchoIds>) -> Self {
        Self { by_number: Mutex::default(), echo_ids, log: Arc::default() }
    }

    /// The first shard to ask for a NAT's allocator creates it.
    pub fn get(&self, number: u64, range: RangeInclusive<u16>, shards: usize) -> Arc<PortAllocator> {
        let mut all = lock(&self.by_number);
        all.retain(|(_, allocator)| allocator.strong_count() > 0);
        if let Some(known) = all.iter().filter(|(it, _)| *it == number).find_map(|(_, it)| it.upgrade()) {
            return known;
        }
        let pages = if shards > 1 { MAX_NAT_ADDRESSES * PROTOCOLS } else { 0 };
        let allocator = Arc::new(PortAllocator {
            mappings: Mutex::new(Mappings::new(MAX_FLOWS, range)),
            shards: (0..pages).map(|_| OnceLock::new()).collect(),
            echo_ids: self.echo_ids,
            log: self.log.clone(),
        });
        all.push((number, Arc::downgrade(&allocator)));
        allocator
    }
}

pub struct PortAllocator {
    mappings: Mutex<Mappings>,
    /// By outside address and protocol, then by port: one more than the shard that last used it. Empty with one shard.
    shards: Box<[OnceLock<Box<[AtomicU8]>>]>,
    echo_ids: Option<&'static EchoIds>,
    /// Written under the lock of `mappings`, so that a port's end always comes before its next start.
    pub log: Arc<MappingLog>,
}

#[inline(always)]
fn page(outside_index: u8, protocol: u8) -> usize {
    usize::from(outside_index) * PROTOCOLS
        + usize::from(protocol == ip::TCP)
        + 2 * usize::from(protocol == ip::UDP)
}

fn describe(key: &MappingKey, outside: Address, port: u16) -> Mapping {
    let inside = (key.inside.address.ip(), key.inside.port).into();
    Mapping { protocol: key.protocol, inside, outside: (outside.ip(), port).into() }
}

impl PortAllocator {
    fn echo_count(&self, key: &MappingKey, port: u16) -> Option<&AtomicU16> {
        let ids = self.echo_ids.filter(|_| matches!(key.protocol, ip::ICMP | ip::ICMPV6))?;
        Some(&ids[usize::from(port)])
    }

    /// Returns the outside port for one more flow of the mapping, and notes that `shard` has its flows. `outside`
    /// is the address that the key's index stands for.
    pub fn acquire(
        &self,
        key: &MappingKey,
        outside: Address,
        shard: usize,
        choice: PortChoice,
        now: Time,
    ) -> Option<u16> {
        let mut mappings = lock(&self.mappings);
        let (port, is_new) = mappings.acquire(key, choice)?;
        if is_new && matches!(choice, PortChoice::Except(_)) {
            self.log.note(|| MappingEvent::Start(now, describe(key, outside, port), key.owner.tunnel()));
        }
        drop(mappings);
        if is_new {
            if let Some(page) = self.shards.get(page(key.outside_index, key.protocol)) {
                let page = page.get_or_init(|| (0..=u16::MAX).map(|_| AtomicU8::new(0)).collect());
                page[usize::from(port)].store(shard as u8 + 1, Release);
            }
            self.echo_count(key, port).map(|count| count.fetch_add(1, Release));
        }
        Some(port)
    }

    pub fn release(&self, key: &MappingKey, outside: Address, now: Time) {
        let mut mappings = lock(&self.mappings);
        let Some(port) = mappings.release(key) else { return };
        self.log.note(|| MappingEvent::End(now, describe(key, outside, port)));
        drop(mappings);
        self.echo_count(key, port).map(|count| count.fetch_sub(1, Release));
    }

    pub fn usage(&self) -> PortUsage {
        lock(&self.mappings).usage()
    }

    /// The only shard that can have a flow on this outside port, or `None` if the port was never used.
    #[inline(always)]
    pub fn shard_of(&self, outside_index: u8, protocol: u8, port: u16) -> Option<usize> {
        let Some(page) = self.shards.get(page(outside_index, protocol)) else { return Some(0) };
        usize::from(page.get()?[usize::from(port)].load(Acquire)).checked_sub(1)
    }
}
