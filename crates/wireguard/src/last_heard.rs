//! When authenticated data, which includes a keepalive, has last come from a peer.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use lanegate_packet::Time;

/// Time is kept in ticks of 2^28 ns, about a quarter of a second. 32 bits of them last for 36 years of uptime.
const TICK_SHIFT: u32 = 28;

/// Never zero.
#[inline]
pub fn tick(time: Time) -> u32 {
    ((time.0 >> TICK_SHIFT) as u32).saturating_add(1)
}

/// A tick, or zero while the control plane waits to be told of the next data.
#[derive(Default)]
pub struct LastHeard(AtomicU32);

impl LastHeard {
    /// Returns whether the control plane must be told.
    #[inline]
    pub fn note(&self, now: Time) -> bool {
        self.0.load(Relaxed) != tick(now) && self.0.swap(tick(now), Relaxed) == 0
    }

    /// Up to a tick earlier than the data has really come.
    pub fn get(&self) -> Option<Time> {
        self.0.load(Relaxed).checked_sub(1).map(|ticks| Time(u64::from(ticks) << TICK_SHIFT))
    }

    pub fn forget(&self) {
        self.0.store(0, Relaxed);
    }
}
