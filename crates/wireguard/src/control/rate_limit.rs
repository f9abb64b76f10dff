//! Limits the handshake messages of each source address while the gateway is under load.

use std::collections::HashMap;
use std::time::Duration;

use lanegate_packet::{Address, Time, TokenBucket};

/// Allows twenty messages a second.
const COST: Duration = Duration::from_millis(50);
const BURST: u32 = 5;
/// While the table holds this many source addresses, new ones are refused.
const MAX_SOURCES: usize = 65_536;
const SWEEP_GAP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct RateLimiter {
    buckets: HashMap<Address, TokenBucket>,
    next_sweep: Time,
}

impl RateLimiter {
    pub fn allow(&mut self, source: Address, now: Time) -> bool {
        if now >= self.next_sweep {
            self.buckets.retain(|_, bucket| !bucket.is_full(now));
            self.next_sweep = now + SWEEP_GAP;
        }
        // One IPv6 subscriber has a whole /64.
        let source = if source.is_v4() { source } else { Address::v6(source.bits() >> 64 << 64) };
        if self.buckets.len() >= MAX_SOURCES && !self.buckets.contains_key(&source) {
            return false;
        }
        self.buckets.entry(source).or_default().take(now, COST, BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_of_five_then_twenty_a_second_for_each_subscriber() {
        let mut limiter = RateLimiter::default();
        let mut allowed = |prefix: u128, millis: std::ops::Range<u64>| {
            millis
                .filter(|&at| limiter.allow(Address::v6(prefix << 64 | u128::from(at)), Time(at * 1_000_000)))
                .count()
        };
        assert_eq!(allowed(1, 0..40), 5);
        assert_eq!(allowed(2, 0..40), 5);
        assert_eq!(allowed(1, 40..2040), 40);
    }

    #[test]
    fn the_table_is_bounded_and_empties() {
        let mut limiter = RateLimiter::default();
        assert_eq!((0..100_000).filter(|&n| limiter.allow(Address::v4(n), Time(1))).count(), MAX_SOURCES);
        assert!(limiter.allow(Address::v4(u32::MAX), Time(1) + SWEEP_GAP));
        assert_eq!(limiter.buckets.len(), 1);
    }
}
