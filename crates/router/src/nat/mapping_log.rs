//! The starts and ends of the NAT's mappings, which wait here until the audit log fetches them. The workers never wait
//! for that: what finds no room is counted.

use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Time, lock};
use serde::{Deserialize, Serialize};

/// Enough for three seconds of 20,000 new mappings a second, and as many ends.
const MAX_EVENTS: usize = 1 << 17;

/// For ICMP, the ports are the query's identifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mapping {
    pub protocol: u8,
    pub inside: SocketAddr,
    pub outside: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum MappingEvent {
    Start(Time, Mapping, TunnelId),
    End(Time, Mapping),
    /// The earlier events that name this tunnel are of a peer that has been removed.
    TunnelRemoved(TunnelId),
}

#[derive(Default, Serialize, Deserialize)]
pub struct MappingEvents {
    pub events: Vec<MappingEvent>,
    /// How many further events have found no room.
    pub lost: u64,
}

#[derive(Default)]
pub struct MappingLog {
    is_on: AtomicBool,
    waiting: Mutex<MappingEvents>,
}

impl MappingLog {
    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    #[inline]
    pub(crate) fn note(&self, event: impl FnOnce() -> MappingEvent) {
        if self.is_on() {
            let mut waiting = lock(&self.waiting);
            if waiting.events.len() < MAX_EVENTS { waiting.events.push(event()) } else { waiting.lost += 1 }
        }
    }

    /// This event is never left out, or a mapping could be put down to the next peer with the tunnel's identifier.
    pub(crate) fn note_removal(&self, tunnel: TunnelId) {
        let mut waiting = lock(&self.waiting);
        if !waiting.events.is_empty() {
            waiting.events.push(MappingEvent::TunnelRemoved(tunnel));
        }
    }

    /// Takes the events so far, and turns the log on or off.
    pub fn take(&self, stays_on: bool) -> MappingEvents {
        self.is_on.store(stays_on, Relaxed);
        // With room for twice as many as last time, a worker seldom has to allocate.
        let capacity = (2 * lock(&self.waiting).events.len()).min(MAX_EVENTS);
        let empty = MappingEvents { events: Vec::with_capacity(capacity), lost: 0 };
        std::mem::replace(&mut lock(&self.waiting), empty)
    }
}
