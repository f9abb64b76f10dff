//! A bounded table of connections.
//!
//! Anyone can connect, but only peers get answers. So when the table is full, the oldest connection that we
//! never answered makes room; failing that, one that we have not answered for minutes; failing that, none.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use lanegate_packet::{Address, Path, Time};

/// Longer than a session lives without a handshake.
const PROTECTION: Duration = Duration::from_secs(200);
const REDIAL_GAP: Duration = Duration::from_secs(1);

pub type Id = u64;

pub struct Entry<C> {
    pub connection: C,
    pub path: Path,
    protected_until: Time,
}

pub struct Connections<C> {
    entries: HashMap<Id, Entry<C>>,
    by_remote: HashMap<(Address, u16), Id>,
    by_weakness: BTreeSet<(Time, Id)>,
    /// Those dialed in the current gap, which ends at the time beside it.
    dialed: (BTreeSet<(Address, u16)>, Time),
    capacity: usize,
    last_id: Id,
}

impl<C> Connections<C> {
    pub fn new(capacity: usize) -> Self {
        let (entries, by_remote, by_weakness, dialed) = Default::default();
        Self { entries, by_remote, by_weakness, dialed, capacity, last_id: 0 }
    }

    pub fn find(&self, remote: Address, port: u16) -> Option<Id> {
        self.by_remote.get(&(remote, port)).copied()
    }

    pub fn get(&mut self, id: Id) -> Option<&mut Entry<C>> {
        self.entries.get_mut(&id)
    }

    /// False if there is no room. A connection that had to make room is closed by dropping it.
    pub fn make_room(&mut self, now: Time) -> bool {
        if let Some(&(_, weakest)) =
            self.by_weakness.first().filter(|it| self.entries.len() >= self.capacity && it.0 <= now)
        {
            self.remove(weakest);
        }
        self.entries.len() < self.capacity
    }

    /// It replaces any other from the same address and port. Identifiers start at 1, and are never reused.
    pub fn insert(&mut self, path: Path, connection: C) -> Id {
        self.find(path.remote, path.port).map(|earlier| self.remove(earlier));
        self.last_id += 1;
        self.by_remote.insert((path.remote, path.port), self.last_id);
        self.by_weakness.insert((Time::default(), self.last_id));
        self.entries.insert(self.last_id, Entry { connection, path, protected_until: Time::default() });
        self.last_id
    }

    pub fn remove(&mut self, id: Id) -> Option<C> {
        let entry = self.entries.remove(&id)?;
        self.by_remote.remove(&(entry.path.remote, entry.path.port));
        self.by_weakness.remove(&(entry.protected_until, id));
        Some(entry.connection)
    }

    pub fn on_answered(&mut self, id: Id, now: Time) {
        if let Some(entry) =
            self.entries.get_mut(&id).filter(|it| it.protected_until + REDIAL_GAP < now + PROTECTION)
        {
            self.by_weakness.remove(&(entry.protected_until, id));
            entry.protected_until = now + PROTECTION;
            self.by_weakness.insert((entry.protected_until, id));
        }
    }

    /// An endpoint that refuses is tried about once a second, not once a packet.
    pub fn may_dial(&mut self, path: &Path, now: Time) -> bool {
        if now >= self.dialed.1 {
            self.dialed = (BTreeSet::new(), now + REDIAL_GAP);
        }
        self.dialed.0.len() < self.capacity
            && self.dialed.0.insert((path.remote, path.port))
            && self.make_room(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strangers_push_out_each_other_and_never_a_peer() {
        let (mut table, path) = (Connections::new(3), |port: u16| Path::to(([192, 0, 2, 1], port).into()));
        let peer = table.insert(path(0), ());
        table.on_answered(peer, Time(1));
        for port in 1..100 {
            assert!(table.make_room(Time(2)));
            table.insert(path(port), ());
        }
        let held: Vec<_> = (0..100).filter_map(|port| table.find(path(port).remote, port)).collect();
        assert_eq!(held, [peer, 99, 100]);
        held.into_iter().for_each(|id| table.on_answered(id, Time(3)));
        assert!(!table.make_room(Time(4)) && table.make_room(Time(3) + PROTECTION));
    }
}
