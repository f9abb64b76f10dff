//! The state of one peer that only the control plane uses.

use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;
use lanegate_packet::{Path, Time};

use super::cookie::PeerCookie;
use super::noise::{Identity, Pending};
use super::presence::Presence;
use super::primitives::Secret;
use super::service::Client;
use super::status::HandshakeFailure;
use super::timers::Timers;
use super::timestamp::{RisingClock, Timestamp};
use crate::key::{PublicKey, SecretKey};
use crate::shared_peer::SharedPeer;

pub struct Peer {
    pub public: PublicKey,
    pub preshared: SecretKey,
    pub shared: Arc<SharedPeer>,
    /// The Diffie-Hellman result of the two static keys, computed at first use so that loading many peers is cheap.
    static_secret: Option<Secret>,
    pub pending: Option<Box<Pending>>,
    pub cookie: PeerCookie,
    pub clock: RisingClock,
    /// The newest timestamp of the peer's initiations that was plausible by our clock. It is saved for the next run.
    pub newest_timestamp: Timestamp,
    /// The newest one that was far in the future. It is not saved, or a clock that was wrong once would lock the peer
    /// out even after a restart.
    pub future_timestamp: Timestamp,
    /// The peer's initiations are dropped until this time, which limits how fast it can start handshakes.
    pub accept_from: Time,
    pub timers: Timers,
    /// The time of this peer's entry in the control plane's schedule.
    pub scheduled: Option<Time>,
    pub last_handshake: Option<Duration>,
    /// A handshake has completed under our present private key.
    pub has_connected: bool,
    /// Why a handshake has failed since the last complete one. That also resets `unconfirmed_responses`.
    pub refusal: Option<HandshakeFailure>,
    pub unconfirmed_responses: u32,
    /// After a saved endpoint was restored, the other endpoint to try. Each retry swaps the two.
    pub fallback: Option<Box<Path>>,
    /// Start a handshake as soon as the interface is up and has a private key.
    pub needs_handshake: bool,
    /// No handshake begins or is answered, so the peer has no session.
    pub is_disabled: bool,
    pub presence: Option<Presence>,
    /// `None` until the peer has used a service address.
    pub client: Option<Box<Client>>,
}

impl Peer {
    pub fn new(public: PublicKey) -> Self {
        Self {
            public,
            preshared: SecretKey::default(),
            shared: Arc::default(),
            static_secret: None,
            pending: None,
            cookie: PeerCookie::default(),
            clock: RisingClock::default(),
            newest_timestamp: Timestamp::default(),
            future_timestamp: Timestamp::default(),
            accept_from: Time::default(),
            timers: Timers::default(),
            scheduled: None,
            last_handshake: None,
            has_connected: false,
            refusal: None,
            unconfirmed_responses: 0,
            fallback: None,
            needs_handshake: false,
            is_disabled: false,
            presence: None,
            client: None,
        }
    }

    pub fn static_secret(&mut self, us: &Identity) -> Option<Secret> {
        if self.static_secret.is_none() {
            self.static_secret = us.agree(&self.public);
        }
        self.static_secret.clone()
    }

    pub fn on_new_identity(&mut self) {
        self.static_secret = None;
        self.has_connected = false;
        self.pending = None;
        self.shared.lock().snapshot.keypairs.disable_sending();
        self.timers.allow_initiation();
    }

    pub fn is_replay(&self, timestamp: Timestamp) -> bool {
        timestamp <= self.newest_timestamp.max(self.future_timestamp)
    }

    pub fn accept_timestamp(&mut self, timestamp: Timestamp, wall: Duration) {
        if timestamp.is_far_ahead_of(wall) {
            self.future_timestamp = timestamp;
        } else {
            self.newest_timestamp = timestamp;
        }
    }

    pub fn forget_timestamps(&mut self) {
        self.newest_timestamp = Timestamp::default();
        self.future_timestamp = Timestamp::default();
    }

    /// Our indices for this peer's sessions and its pending handshake.
    pub fn indices(&self) -> impl Iterator<Item = u32> + use<> {
        let state = self.shared.lock();
        let sessions = state.snapshot.keypairs.iter().map(|session| session.id().local_index);
        let pending = self.pending.as_ref().map(|pending| pending.index);
        sessions.chain(pending).collect::<ArrayVec<u32, 4>>().into_iter()
    }

    pub fn has_index(&self, index: u32) -> bool {
        self.indices().any(|held| held == index)
    }

    pub fn on_handshake_complete(&mut self, wall: Duration) {
        self.timers.on_handshake_complete();
        self.last_handshake = Some(wall);
        self.has_connected = true;
        self.refusal = None;
        self.unconfirmed_responses = 0;
    }

    /// Erases the sessions, the pending handshake and the staged packets. Returns how many packets were lost.
    pub fn wipe(&mut self) -> usize {
        self.pending = None;
        self.shared.update(|snapshot| snapshot.keypairs.clear());
        self.shared.lock().staged.clear()
    }
}
