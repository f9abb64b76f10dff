//! Path MTU discovery for an IPv6 underlay (RFC 8201). IPv4 needs none, because we let routers fragment.

use std::time::Duration;

use ahash::{AHashMap, RandomState};
use lanegate_handover::routing::PathMtu;
use lanegate_packet::flow_tuple::TransportAddress;
use lanegate_packet::ip::V6_MIN_MTU;
use lanegate_packet::{Address, Time, TokenBucket};

/// After this long a path's MTU is forgotten, so that larger packets get another try.
const LIFETIME: Duration = Duration::from_secs(600);
/// While this many paths are known, further reports are ignored.
const MAX_PATHS: usize = 65_536;
const RECENT_SLOTS: usize = 4096;
/// Limits the reports that go to the other workers, since anyone can forge them.
const SHARE_INTERVAL: Duration = Duration::from_micros(100);
const SHARE_BURST: u32 = 50;

pub struct PathMtus {
    known: AHashMap<Address, (usize, Time)>,
    /// Hashes of the endpoints that we have lately sent to, so that a report about any other is ignored.
    recent: Box<[u64; RECENT_SLOTS]>,
    hasher: RandomState,
    next_sweep: Time,
    share_limit: TokenBucket,
}

impl Default for PathMtus {
    fn default() -> Self {
        Self {
            known: AHashMap::new(),
            recent: Box::new([0; _]),
            hasher: RandomState::new(),
            next_sweep: Time::default(),
            share_limit: TokenBucket::default(),
        }
    }
}

impl PathMtus {
    pub fn may_share_report(&mut self, now: Time) -> bool {
        self.share_limit.take(now, SHARE_INTERVAL, SHARE_BURST)
    }

    pub fn export(&self) -> Vec<PathMtu> {
        let known = self.known.iter().map(|(remote, (mtu, expiry))| (remote.ip(), *mtu as u32, *expiry));
        known.map(|(remote, mtu, expiry)| PathMtu { remote, mtu, expiry: expiry.into() }).collect()
    }

    pub fn import(&mut self, PathMtu { remote, mtu, expiry }: PathMtu) {
        if mtu as usize >= V6_MIN_MTU && self.known.len() < MAX_PATHS {
            self.known.insert(remote.into(), (mtu as usize, expiry.into()));
        }
    }

    /// Notes that a packet is about to go to this endpoint, and returns the path's MTU if one was reported.
    pub fn before_sending(&mut self, remote: TransportAddress, now: Time) -> Option<usize> {
        if remote.address.is_v4() {
            return None;
        }
        let fingerprint = self.hasher.hash_one(remote);
        self.recent[fingerprint as usize % RECENT_SLOTS] = fingerprint;
        self.known.get(&remote.address).filter(|(_, until)| now < *until).map(|(mtu, _)| *mtu)
    }

    pub fn on_report(&mut self, remote: TransportAddress, mtu: usize, now: Time) -> Option<()> {
        let fingerprint = self.hasher.hash_one(remote);
        let is_credible =
            self.recent[fingerprint as usize % RECENT_SLOTS] == fingerprint && mtu >= V6_MIN_MTU;
        if now >= self.next_sweep {
            self.known.retain(|_, (_, until)| now < *until);
            self.next_sweep = now + LIFETIME / 10;
        }
        let is_lower = is_credible && self.before_sending(remote, now).is_none_or(|known| mtu < known);
        (is_lower && self.known.len() < MAX_PATHS)
            .then(|| self.known.extend([(remote.address, (mtu, now + LIFETIME))]))
    }
}
