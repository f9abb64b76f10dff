//! What only the control plane knows about a peer.

use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;
use lanegate_packet::{Path, Time};

use super::cookie::CookieJar;
use super::noise::{Identity, Pending};
use super::primitives::Secret;
use super::status::HandshakeFailure;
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
    /// These two count from the last complete handshake.
    pub refusal: Option<HandshakeFailure>,
    pub unconfirmed_responses: u32,
    /// After a recall, the other endpoint to try. Each retry swaps the two.
    pub fallback: Option<Box<Path>>,
    /// As soon as the device is up and has a key.
    pub needs_call: bool,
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
            refusal: None,
            unconfirmed_responses: 0,
            fallback: None,
            needs_call: false,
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

    pub fn on_handshake_complete(&mut self, wall: Duration) {
        self.timers.on_handshake_complete();
        (self.last_handshake, self.refusal, self.unconfirmed_responses) = (Some(wall), None, 0);
    }

    /// Returns how many staged packets went with the keys.
    pub fn wipe(&mut self) -> usize {
        self.pending = None;
        self.link.update(|shared| shared.keypairs.clear());
        self.link.lock().staged.clear()
    }
}
