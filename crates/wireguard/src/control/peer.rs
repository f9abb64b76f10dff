//! What only the control plane knows about a peer.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arrayvec::ArrayVec;
use lanegate_packet::{Path, Time};
use serde::{Deserialize, Serialize};

use super::cookie::CookieJar;
use super::noise::{Identity, Pending};
use super::primitives::Secret;
use super::timers::Timers;
use super::timestamp::{RisingClock, Timestamp};
use crate::key::{PublicKey, SecretKey};
use crate::link::Link;

pub struct Peer {
    pub public: PublicKey,
    pub preshared: SecretKey,
    pub link: Arc<Link>,
    /// The agreement of the two static keys, computed at first use so that loading peers is cheap.
    static_secret: Option<Secret>,
    pub pending: Option<Box<Pending>>,
    pub cookies: CookieJar,
    pub clock: RisingClock,
    pub newest_timestamp: Timestamp,
    pub next_initiation_allowed: Time,
    pub timers: Timers,
    /// Where the peer stands in the device's schedule.
    pub scheduled: Option<Time>,
    pub last_handshake: Option<Duration>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PeerStatus {
    pub endpoint: Option<Path>,
    /// Since the Unix epoch.
    pub last_handshake: Option<Duration>,
    pub unanswered_initiations: u32,
    pub rx_bytes: u64,
    pub tx_bytes: u64,
}

impl Peer {
    pub fn new(public: PublicKey) -> Self {
        Self {
            public,
            preshared: SecretKey::default(),
            link: Arc::default(),
            static_secret: None,
            pending: None,
            cookies: CookieJar::default(),
            clock: RisingClock::default(),
            newest_timestamp: Timestamp::default(),
            next_initiation_allowed: Time::default(),
            timers: Timers::default(),
            scheduled: None,
            last_handshake: None,
        }
    }

    pub fn static_secret(&mut self, us: &Identity) -> Option<Secret> {
        if self.static_secret.is_none() {
            self.static_secret = us.agree(&self.public);
        }
        self.static_secret.clone()
    }

    pub fn on_new_identity(&mut self) {
        (self.static_secret, self.pending) = (None, None);
        self.link.lock().snapshot.keypairs.bar_from_sending();
        self.timers.open_gate();
    }

    /// The indices of ours that are in use for this peer.
    pub fn indices(&self) -> impl Iterator<Item = u32> + use<> {
        let state = self.link.lock();
        let sessions = state.snapshot.keypairs.iter().map(|session| session.local_index);
        sessions
            .chain(self.pending.as_ref().map(|pending| pending.index))
            .collect::<ArrayVec<u32, 4>>()
            .into_iter()
    }

    pub fn forget_source(&self) {
        self.link.update(|shared| shared.endpoint = shared.endpoint.map(|path| path.without_source()));
    }

    /// Returns how many staged packets went with the keys.
    pub fn wipe(&mut self) -> usize {
        self.pending = None;
        self.link.update(|shared| shared.keypairs.clear());
        self.link.lock().staged.clear()
    }

    pub fn status(&self) -> PeerStatus {
        PeerStatus {
            endpoint: self.link.lock().snapshot.endpoint,
            last_handshake: self.last_handshake,
            unanswered_initiations: self.timers.unanswered,
            rx_bytes: self.link.activity.rx_bytes.load(Relaxed),
            tx_bytes: self.link.activity.tx_bytes.load(Relaxed),
        }
    }
}
