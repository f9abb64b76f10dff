//! The protocol's constants, under the names of the WireGuard paper (section 6.1).

use std::time::Duration;

pub const REKEY_AFTER_MESSAGES: u64 = 1 << 60;
pub const REJECT_AFTER_MESSAGES: u64 = lanegate_packet::replay::COUNTER_LIMIT;
pub const REKEY_AFTER_TIME: Duration = Duration::from_secs(120);
pub const REJECT_AFTER_TIME: Duration = Duration::from_secs(180);
pub const REKEY_TIMEOUT: Duration = Duration::from_secs(5);
pub const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(10);
/// REKEY_ATTEMPT_TIME as a number of retries, which is how Linux and wireguard-go count it.
pub const MAX_RETRIES: u8 = 19;
pub const MAX_JITTER_MILLIS: u32 = 333;
/// REJECT_AFTER_TIME - KEEPALIVE_TIMEOUT - REKEY_TIMEOUT: an initiator that only receives rekeys at this age.
pub const REKEY_AFTER_TIME_RECEIVING: Duration = Duration::from_secs(165);
pub const NO_REPLY_TIMEOUT: Duration = Duration::from_secs(15);
pub const WIPE_AFTER_TIME: Duration = Duration::from_secs(540);
pub const MIN_INITIATION_GAP: Duration = Duration::from_millis(20);
/// We count as under load for this long after the handshake queue was last too long.
pub const UNDER_LOAD_TIME: Duration = Duration::from_secs(1);

pub const MAX_PEERS: usize = 1 << 20;
