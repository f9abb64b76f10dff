//! The bounded table of TCP connections, and its eviction policy.
//!
//! Anyone can connect, but we send only to authenticated peers, so sending on a connection protects it for a while. A
//! full table evicts the oldest connection that we never sent on, or else the one whose protection expired first. If
//! all are protected, the new connection is refused.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use lanegate_packet::{Address, Path, Time};

/// How long a send protects a connection from eviction. It is longer than a session lives without a handshake.
const PROTECTION_TIME: Duration = Duration::from_secs(200);
const REDIAL_INTERVAL: Duration = Duration::from_secs(1);

pub type Id = u64;

pub struct Entry<C> {
    pub connection: C,
    pub path: Path,
    pub protected_until: Time,
}

pub struct Connections<C> {
    entries: HashMap<Id, Entry<C>>,
    by_remote: HashMap<(Address, u16), Id>,
    eviction_order: BTreeSet<(Time, Id)>,
    /// The endpoints dialed in the current [`REDIAL_INTERVAL`].
    dialed: BTreeSet<(Address, u16)>,
    dial_interval_end: Time,
    capacity: usize,
    last_id: Id,
}

impl<C> Connections<C> {
    pub fn new(capacity: usize) -> Self {
        Self {
            entries: HashMap::new(),
            by_remote: HashMap::new(),
            eviction_order: BTreeSet::new(),
            dialed: BTreeSet::new(),
            dial_interval_end: Time::default(),
            capacity,
            last_id: 0,
        }
    }

    pub fn find(&self, remote: Address, port: u16) -> Option<Id> {
        self.by_remote.get(&(remote, port)).copied()
    }

    pub fn get(&mut self, id: Id) -> Option<&mut Entry<C>> {
        self.entries.get_mut(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry<C>> {
        self.entries.values()
    }

    /// Evicts one connection if the table is full, which closes it. Returns whether there is room for another.
    pub fn make_room(&mut self, now: Time) -> bool {
        if let Some(&(protected_until, victim)) = self.eviction_order.first()
            && self.entries.len() >= self.capacity
            && protected_until <= now
        {
            self.remove(victim);
        }
        self.entries.len() < self.capacity
    }

    /// Replaces any connection with the same remote address and TCP port. Identifiers start at 1 and are never reused.
    pub fn insert(&mut self, path: Path, connection: C) -> Id {
        self.find(path.remote, path.port).map(|earlier| self.remove(earlier));
        self.last_id += 1;
        self.by_remote.insert((path.remote, path.port), self.last_id);
        self.eviction_order.insert((Time::default(), self.last_id));
        self.entries.insert(self.last_id, Entry { connection, path, protected_until: Time::default() });
        self.last_id
    }

    pub fn remove(&mut self, id: Id) -> Option<C> {
        let entry = self.entries.remove(&id)?;
        self.by_remote.remove(&(entry.path.remote, entry.path.port));
        self.eviction_order.remove(&(entry.protected_until, id));
        Some(entry.connection)
    }

    /// Renews the connection's protection, at most about once a second, as that reorders `eviction_order`.
    pub fn on_sent(&mut self, id: Id, now: Time) {
        if self
            .entries
            .get(&id)
            .is_some_and(|it| it.protected_until + REDIAL_INTERVAL < now + PROTECTION_TIME)
        {
            self.protect(id, now + PROTECTION_TIME);
        }
    }

    pub fn protect(&mut self, id: Id, until: Time) {
        if let Some(entry) = self.entries.get_mut(&id) {
            self.eviction_order.remove(&(std::mem::replace(&mut entry.protected_until, until), id));
            self.eviction_order.insert((until, id));
        }
    }

    /// Limits dialing, so that an endpoint that refuses is tried about once a second and not once for each packet.
    pub fn may_dial(&mut self, path: &Path, now: Time) -> bool {
        if now >= self.dial_interval_end {
            self.dialed = BTreeSet::new();
            self.dial_interval_end = now + REDIAL_INTERVAL;
        }
        self.dialed.len() < self.capacity
            && self.dialed.insert((path.remote, path.port))
            && self.make_room(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unauthenticated_connections_evict_each_other_but_never_a_peer() {
        let (mut table, path) = (Connections::new(3), |port: u16| Path::to(([192, 0, 2, 1], port).into()));
        let peer = table.insert(path(0), ());
        table.on_sent(peer, Time(1));
        for port in 1..100 {
            assert!(table.make_room(Time(2)));
            table.insert(path(port), ());
        }
        let held: Vec<_> = (0..100).filter_map(|port| table.find(path(port).remote, port)).collect();
        assert_eq!(held, [peer, 99, 100]);
        held.into_iter().for_each(|id| table.on_sent(id, Time(3)));
        assert!(!table.make_room(Time(4)) && table.make_room(Time(3) + PROTECTION_TIME));
    }
}
