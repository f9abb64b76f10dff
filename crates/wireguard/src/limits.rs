//! The protocol's constants, under the names of the WireGuard paper (section 6.1).

use std::time::Duration;

pub const REKEY_AFTER_MESSAGES: u64 = 1 << 60;
pub const REJECT_AFTER_MESSAGES: u64 = u64::MAX - (1 << 13);
pub const REKEY_AFTER_TIME: Duration = Duration::from_secs(120);
pub const REJECT_AFTER_TIME: Duration = Duration::from_secs(180);
pub const REKEY_TIMEOUT: Duration = Duration::from_secs(5);
pub const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(10);
/// REKEY_ATTEMPT_TIME in retries, as the other implementations count it.
pub const MAX_RETRIES: u8 = 19;
pub const MAX_JITTER_MILLIS: u32 = 333;
/// The last moment at which a side that only receives can still rekey in time.
pub const LAST_CALL_TIME: Duration = Duration::from_secs(165);
pub const NO_REPLY_TIMEOUT: Duration = Duration::from_secs(15);
pub const WIPE_AFTER_TIME: Duration = Duration::from_secs(540);
pub const MIN_INITIATION_GAP: Duration = Duration::from_millis(20);

pub const MAX_PEERS: usize = 1 << 20;
