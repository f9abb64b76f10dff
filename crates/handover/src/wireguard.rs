//! WireGuard's sessions, handshakes and timers. What the file or `wg` has set is in the supervisor's state.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Moment, Path, ReplayWindow, Secret};

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// No two of our indices are equal modulo this number.
    pub index_slots: u32,
    /// The secret of the cookies that we have issued, and when it expires.
    pub cookie_secret: Option<(Secret, Moment)>,
    pub peers: Vec<Peer>,
}

#[derive(Serialize, Deserialize)]
pub struct Peer {
    pub tunnel: u32,
    pub public_key: [u8; 32],
    pub endpoint: Option<Path>,
    /// The endpoint to try in turn with the other, until one answers.
    pub fallback: Option<Path>,
    pub supports_ecn: bool,
    /// The previous session, the current one, and the one that waits for the initiator's first message.
    pub sessions: [Option<Box<Session>>; 3],
    pub initiation: Option<Box<Initiation>>,
    pub handshakes: Handshakes,
    pub timers: Timers,
    pub traffic: Traffic,
    /// If the peer is here: since when, from the Unix epoch, and when it has last sent authenticated data.
    pub presence: Option<(Duration, Moment)>,
    /// The peer's next data counts as a new arrival.
    pub awaits_arrival: bool,
    /// The packets that wait for a handshake, each with its ECN bits. An empty one is a keepalive.
    pub staged: Vec<(Vec<u8>, u8)>,
}

#[derive(Serialize, Deserialize)]
pub struct Session {
    pub send_key: Secret,
    pub receive_key: Secret,
    pub local_index: u32,
    pub remote_index: u32,
    pub created: Moment,
    pub is_initiator: bool,
    /// False once our private key has changed.
    pub may_send: bool,
    pub has_requested_rekey: bool,
    /// No message has been sent with this counter, or a higher one.
    pub next_counter: u64,
    pub window: ReplayWindow,
}

/// An initiation of ours that waits for its response.
#[derive(Serialize, Deserialize)]
pub struct Initiation {
    pub index: u32,
    pub ephemeral: Secret,
    pub chaining_key: Secret,
    pub hash: [u8; 32],
}

/// What earlier handshakes have left.
#[derive(Serialize, Deserialize)]
pub struct Handshakes {
    /// The newest TAI64N timestamp of the peer that was plausible, and the newest that was far in the future.
    pub their_timestamps: [[u8; 12]; 2],
    /// The earliest timestamp for our next initiation. Like `last_complete`, it counts from the Unix epoch.
    pub our_timestamp: Duration,
    pub last_complete: Option<Duration>,
    pub has_connected: bool,
    pub is_needed: bool,
    pub refusal: Option<Refusal>,
    pub unconfirmed_responses: u32,
    pub last_mac1: Option<[u8; 16]>,
    /// The peer's cookie, and when it came.
    pub cookie: Option<([u8; 16], Moment)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Refusal {
    StaleTimestamp,
    BadResponse,
    WeakKey,
}

#[derive(Serialize, Deserialize)]
pub struct Timers {
    pub reconnect_at: Option<Moment>,
    pub retry_at: Option<Moment>,
    pub wipe_at: Option<Moment>,
    pub earliest_initiation: Moment,
    pub last_keepalive: Moment,
    pub is_initiation_due: bool,
    pub retries: u8,
    pub unanswered: u32,
    pub jitter_millis: u16,
}

#[derive(Serialize, Deserialize)]
pub struct Traffic {
    pub received_bytes: u64,
    pub sent_bytes: u64,
    pub last: Moment,
    /// Since when we have received data and sent nothing, and whether more data has come since.
    pub reply_owed_since: Option<Moment>,
    pub owes_another: bool,
    /// Since when we have sent data and received nothing.
    pub reply_awaited_since: Option<Moment>,
}
