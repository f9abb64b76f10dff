//! What ESP has learned from packets. It has no key: the successor reads those from the kernel.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ReplayWindow;

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    pub tunnels: Vec<Tunnel>,
    pub sas: Vec<Sa>,
}

#[derive(Serialize, Deserialize)]
pub struct Tunnel {
    pub tunnel: u32,
    pub received_bytes: u64,
    pub sent_bytes: u64,
    /// This and the next are Unix times.
    pub connected_since: Option<Duration>,
    pub last_keyed: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub struct Sa {
    /// A hash of its keys.
    pub id: [u8; 16],
    /// The last sequence number that has been sent.
    pub last_sent: u64,
    pub first_iv: u64,
    pub window: ReplayWindow,
    pub packets: u64,
    pub bytes: u64,
}
