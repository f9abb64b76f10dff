//! One port's table of its neighbours' MAC addresses, for ARP and NDP alike (RFC 4861, section 7.3).

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use ahash::AHashMap;
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Address, Checksum, Frame, Time};

use crate::Origin;

/// Beyond this many entries, the least recently used of the learned ones are evicted.
const MAX_ENTRIES: usize = 8192;
/// While this many neighbours are unresolved, only gateways are resolved, so that a scan of a subnet costs little.
const MAX_UNRESOLVED: usize = 256;
/// The limits of the queue for one unresolved neighbour. Beyond either, the oldest packet is dropped.
const MAX_WAITING_BYTES: usize = 16 << 10;
const MAX_WAITING_PACKETS: usize = 32;
const REACHABLE_TIME: Duration = Duration::from_secs(30);
const FIRST_PROBE_DELAY: Duration = Duration::from_secs(5);
const PROBE_GAP: Duration = Duration::from_secs(1);
const PROBES: u8 = 3;
const RECENT_SLOTS: usize = 8;

/// An IP packet that waits for its next hop. It is a copy, so that it holds no receive buffer.
pub struct Waiting {
    pub bytes: Box<[u8]>,
    pub checksum: Checksum,
    pub origin: Option<Origin>,
}

#[derive(Default)]
struct Entry {
    mac: Option<Mac>,
    is_static: bool,
    /// If the entry is used after this time, the neighbour is probed again.
    trusted_until: Time,
    next_probe: Option<Time>,
    probes_sent: u8,
    last_used: Time,
    waiting: VecDeque<Waiting>,
}

/// What a report of a MAC address is allowed to do to the table.
#[derive(Clone, Copy)]
pub struct Evidence {
    pub may_create: bool,
    pub may_change: bool,
    /// The report answers our probe, which proves that the neighbour is reachable.
    pub confirms: bool,
}

/// A neighbour's MAC address, as an ARP or NDP message or the kernel has given it.
#[derive(Clone, Copy)]
pub struct Report {
    pub address: Address,
    pub mac: Option<Mac>,
    pub evidence: Evidence,
}

pub enum Due {
    /// Send a probe for this address: unicast if we have a MAC address to confirm, otherwise to all.
    Probe(Address, Option<Mac>),
    Failed(VecDeque<Waiting>),
}

#[derive(Default)]
pub struct Neighbours {
    entries: AHashMap<Address, Entry>,
    probes: BTreeSet<(Time, Address)>,
    unresolved: usize,
    /// The last lookups' results and when they expire, by the address's low bits. Most packets go to a few routers.
    last_resolved: [Option<(Address, Mac, Time)>; RECENT_SLOTS],
}

impl Neighbours {
    pub fn insert_static(&mut self, address: Address, mac: Mac) {
        let entry =
            Entry { mac: Some(mac), is_static: true, trusted_until: Time(u64::MAX), ..Entry::default() };
        self.entries.insert(address, entry);
    }

    #[inline(always)]
    pub fn resolve(&mut self, address: Address, now: Time) -> Option<Mac> {
        match self.last_resolved[address.low_bits() as usize % RECENT_SLOTS] {
            Some((known, mac, until)) if known == address && now < until => Some(mac),
            _ => self.resolve_in_table(address, now),
        }
    }

    #[inline(never)]
    fn resolve_in_table(&mut self, address: Address, now: Time) -> Option<Mac> {
        let entry = self.entries.get_mut(&address)?;
        let mac = entry.mac?;
        entry.last_used = now;
        if now >= entry.trusted_until && entry.next_probe.is_none() {
            (entry.next_probe, entry.probes_sent) = (Some(now + FIRST_PROBE_DELAY), 0);
            self.probes.insert((now + FIRST_PROBE_DELAY, address));
        }
        self.last_resolved[address.low_bits() as usize % RECENT_SLOTS] =
            Some((address, mac, now + PROBE_GAP));
        Some(mac)
    }

    /// Keeps a copy of a packet whose next hop is unresolved. Returns how many packets were lost instead.
    pub fn wait(
        &mut self,
        address: Address,
        is_gateway: bool,
        frame: &Frame,
        origin: Option<Origin>,
        now: Time,
    ) -> usize {
        if !self.entries.contains_key(&address) {
            if self.unresolved >= MAX_UNRESOLVED && !is_gateway {
                return 1;
            }
            self.make_room();
            self.unresolved += 1;
            self.probes.insert((now, address));
        }
        let new = || Entry { next_probe: Some(now), last_used: now, ..Entry::default() };
        let waiting = &mut self.entries.entry(address).or_insert_with(new).waiting;
        waiting.push_back(Waiting { bytes: (**frame).into(), checksum: frame.checksum(), origin });
        let before = waiting.len();
        while waiting.len() > MAX_WAITING_PACKETS
            || (waiting.len() > 1
                && waiting.iter().map(|it| it.bytes.len()).sum::<usize>() > MAX_WAITING_BYTES)
        {
            waiting.pop_front();
        }
        before - waiting.len()
    }

    /// Returns the entry's MAC address and the packets that waited for it, or `None` if the report is ignored.
    pub fn learn(
        &mut self,
        address: Address,
        reported: Option<Mac>,
        evidence: Evidence,
        now: Time,
    ) -> Option<(Mac, VecDeque<Waiting>)> {
        if !self.entries.contains_key(&address) {
            let mac = reported.filter(|_| evidence.may_create)?;
            self.make_room();
            self.entries.insert(address, Entry { mac: Some(mac), ..Entry::default() });
        }
        let entry = self.entries.get_mut(&address).filter(|entry| !entry.is_static)?;
        let mac = reported.or(entry.mac)?;
        let has_changed = entry.mac != Some(mac);
        self.last_resolved = Default::default();
        if has_changed {
            entry.trusted_until = now;
            match entry.mac {
                None => self.unresolved -= 1,
                Some(_) if !evidence.may_change => return None,
                Some(_) => {}
            }
            entry.mac = Some(mac);
        }
        if evidence.confirms {
            entry.trusted_until = now + REACHABLE_TIME;
        }
        if let Some(probe) = entry.next_probe.take_if(|_| has_changed || evidence.confirms) {
            self.probes.remove(&(probe, address));
        }
        Some((mac, std::mem::take(&mut entry.waiting)))
    }

    /// The neighbours whose MAC addresses have been learned.
    pub fn learned(&self) -> impl Iterator<Item = (Address, Mac)> {
        let learned = self.entries.iter().filter(|(_, entry)| !entry.is_static);
        learned.filter_map(|(address, entry)| Some((*address, entry.mac?)))
    }

    /// Removes a resolved neighbour. An unresolved one stays until its probes fail, as packets wait for it.
    pub fn forget(&mut self, address: Address) {
        if self.entries.get(&address).is_some_and(|entry| entry.mac.is_some()) {
            self.remove(address);
        }
    }

    /// Keeps ICMP errors about the tunnel's waiting packets from reaching the next peer to get its identifier.
    pub fn forget_tunnel(&mut self, tunnel: TunnelId) {
        for (_, address) in &self.probes {
            for packet in self.entries.get_mut(address).into_iter().flat_map(|entry| &mut entry.waiting) {
                packet.origin.take_if(|origin| matches!(origin, Origin::Tunnel(sender) if *sender == tunnel));
            }
        }
    }

    /// Frees an eighth of a full table at once, so that the scan is rare.
    fn make_room(&mut self) {
        if self.entries.len() < MAX_ENTRIES {
            return;
        }
        let learned = self.entries.iter().filter(|(_, entry)| entry.mac.is_some() && !entry.is_static);
        let mut by_use: Vec<_> = learned.map(|(address, entry)| (entry.last_used, *address)).collect();
        by_use.sort_unstable();
        for (_, address) in by_use.into_iter().take(MAX_ENTRIES / 8) {
            self.remove(address);
        }
    }

    fn remove(&mut self, address: Address) -> VecDeque<Waiting> {
        let Some(entry) = self.entries.remove(&address) else { return VecDeque::new() };
        if let Some(probe) = entry.next_probe {
            self.probes.remove(&(probe, address));
        }
        self.unresolved -= usize::from(entry.mac.is_none());
        self.last_resolved = Default::default();
        entry.waiting
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.probes.first().map(|(deadline, _)| *deadline)
    }

    pub fn pop_due(&mut self, now: Time) -> Option<Due> {
        self.next_deadline().filter(|deadline| *deadline <= now)?;
        let (_, address) = self.probes.pop_first()?;
        let entry = self.entries.get_mut(&address)?;
        if entry.probes_sent == PROBES {
            return Some(Due::Failed(self.remove(address)));
        }
        (entry.next_probe, entry.probes_sent) = (Some(now + PROBE_GAP), entry.probes_sent + 1);
        self.probes.insert((now + PROBE_GAP, address));
        Some(Due::Probe(address, entry.mac))
    }
}

#[cfg(test)]
mod tests {
    use lanegate_packet::Pool;

    use super::*;

    const MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
    const REQUEST: Evidence = Evidence { may_create: true, may_change: true, confirms: false };

    #[test]
    fn a_flood_of_neighbours_does_not_push_out_one_in_use() {
        let (mut table, gateway) = (Neighbours::default(), Address::v4(0));
        table.learn(gateway, Some(MAC), REQUEST, Time(1));
        table.resolve(gateway, Time(2));
        for unknown in 1..5 * MAX_ENTRIES as u32 {
            table.learn(Address::v4(unknown), Some(MAC), REQUEST, Time(3));
            assert!(table.entries.len() <= MAX_ENTRIES);
        }
        assert_eq!(table.resolve(gateway, Time(4)), Some(MAC));
    }

    #[test]
    fn a_scan_holds_little_and_leaves_room_for_gateways() {
        let (mut table, frame) = (Neighbours::default(), Pool::new().allocator().frame(1000).unwrap());
        let lost: usize =
            (0..100_000).map(|n| table.wait(Address::v4(n % 1000), false, &frame, None, Time(1))).sum();
        assert_eq!(100_000 - lost, MAX_UNRESOLVED * (MAX_WAITING_BYTES / 1000));
        assert_eq!(table.wait(Address::v4(5000), true, &frame, None, Time(1)), 0);
        for second in 1..5 {
            while table.pop_due(Time(second * 1_000_000_000)).is_some() {}
        }
        assert_eq!((table.entries.len(), table.unresolved, table.next_deadline()), (0, 0, None));
    }
}
