//! A rate limit that allows bursts.

use std::time::Duration;

use crate::Time;

/// A token bucket, which starts full.
#[derive(Default)]
pub struct TokenBucket {
    full_at: Time,
}

impl TokenBucket {
    /// One token comes back every `cost`, and the bucket holds `burst` of them.
    pub fn take(&mut self, now: Time, cost: Duration, burst: u32) -> bool {
        let after = now.max(self.full_at) + cost;
        let allowed = after <= now + cost * burst;
        if allowed {
            self.full_at = after;
        }
        allowed
    }

    pub fn is_full(&self, now: Time) -> bool {
        self.full_at <= now
    }
}
