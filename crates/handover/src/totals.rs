//! The totals that the status and the metrics show. Drop reasons go by their names, which never change.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Moment;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Totals {
    pub drops: Vec<(String, u64)>,
    pub tunnel_drops: Vec<TunnelDrops>,
    /// For each device, and last for the TUN device.
    pub devices: Vec<Traffic>,
    /// For the kernel's UDP sockets, then its TCP ones.
    pub underlays: [Traffic; 2],
    /// For each packet thread.
    pub busy_times: Vec<Duration>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TunnelDrops {
    pub tunnel: u32,
    pub reason: String,
    pub packets: u64,
    pub last: Moment,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub received_packets: u64,
    pub received_bytes: u64,
    pub sent_packets: u64,
    pub sent_bytes: u64,
}
