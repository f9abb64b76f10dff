//! What IPv6 routers have said of the carrier's paths (RFC 8201). Over IPv4 they fragment for us.

use std::time::Duration;

use ahash::{AHashMap, RandomState};
use lanegate_packet::ip::V6_MIN_MTU;
use lanegate_packet::{Address, Time};

/// After this long, a larger size gets another try.
const MEMORY: Duration = Duration::from_secs(600);
/// While this many are known, further reports are ignored.
const MAX_PATHS: usize = 65_536;
const RECENT_SLOTS: usize = 4096;

pub struct PathMtus {
    known: AHashMap<Address, (usize, Time)>,
    /// Fingerprints of where we have lately sent, so that a report about anywhere else is ignored.
    recent: Box<[u64; RECENT_SLOTS]>,
    hasher: RandomState,
    next_sweep: Time,
}

impl Default for PathMtus {
    fn default() -> Self {
        Self {
            known: AHashMap::new(),
            recent: Box::new([0; _]),
            hasher: RandomState::new(),
            next_sweep: Time::default(),
        }
    }
}

impl PathMtus {
    /// The limit for a packet that is about to be sent.
    pub fn before_sending(&mut self, remote: Address, port: u16, now: Time) -> Option<usize> {
        if remote.is_v4() {
            return None;
        }
        let fingerprint = self.hasher.hash_one((remote, port));
        self.recent[fingerprint as usize % RECENT_SLOTS] = fingerprint;
        self.known.get(&remote).filter(|(_, until)| now < *until).map(|(mtu, _)| *mtu)
    }

    pub fn on_report(&mut self, remote: Address, port: u16, mtu: usize, now: Time) -> Option<()> {
        let fingerprint = self.hasher.hash_one((remote, port));
        let is_credible =
            self.recent[fingerprint as usize % RECENT_SLOTS] == fingerprint && mtu >= V6_MIN_MTU;
        if now >= self.next_sweep {
            self.known.retain(|_, (_, until)| now < *until);
            self.next_sweep = now + MEMORY / 10;
        }
        let is_lower = is_credible && self.before_sending(remote, port, now).is_none_or(|known| mtu < known);
        (is_lower && self.known.len() < MAX_PATHS).then(|| self.known.extend([(remote, (mtu, now + MEMORY))]))
    }
}
