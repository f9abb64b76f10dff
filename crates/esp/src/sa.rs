//! An SA as the workers use it: its keys, and the counters that outlive them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use lanegate_packet::Time;
use lanegate_packet::replay::{COUNTER_LIMIT, ReplayWindow, WINDOW_LEN};
use lanegate_packet::tunnel::TunnelId;

use crate::cipher::Cipher;
use crate::config::{Sa, SaId, Usage};
use crate::data::Notice;
use crate::selector::Matcher;

/// Without ESN a new SA is asked for from this sequence number on, which leaves half a minute at 30 Mpps.
const REKEY_AFTER_SEQUENCE: u64 = 3 << 30;
const NOTICE_INTERVAL: Duration = Duration::from_secs(1);

/// Lets one notice pass in each [`NOTICE_INTERVAL`], or one of each worker if they race.
#[derive(Default)]
pub struct Throttle(AtomicU64);

impl Throttle {
    #[inline]
    pub fn is_open(&self, now: Time) -> bool {
        self.0.load(Relaxed) <= now.0
    }

    pub fn pass(&self, now: Time) -> bool {
        self.is_open(now).then(|| self.0.store((now + NOTICE_INTERVAL).0, Relaxed)).is_some()
    }
}

/// An SA's mutable state. It belongs to the keys, and stays when the SA's other settings change.
#[derive(Default)]
pub struct Counters {
    pub last_sent: AtomicU64,
    /// A packet's IV is this plus its sequence number. It starts at random, so that IVs differ even if another process
    /// has had the key.
    pub first_iv: AtomicU64,
    pub packets: AtomicU64,
    pub bytes: AtomicU64,
    pub window: ReplayWindow,
    soft_limit_notices: Throttle,
    hard_limit_notices: Throttle,
    pub path_notices: Throttle,
}

impl Counters {
    #[inline]
    pub fn usage(&self) -> Usage {
        Usage { packets: self.packets.load(Relaxed), bytes: self.bytes.load(Relaxed) }
    }
}

/// What all SAs of a tunnel share.
pub struct SharedTunnel {
    pub id: TunnelId,
    pub received_bytes: AtomicU64,
    pub sent_bytes: AtomicU64,
    /// The identifier may be another tunnel's by now, so packets that are still being decrypted must be dropped.
    pub is_removed: AtomicBool,
}

impl SharedTunnel {
    pub fn new(id: TunnelId) -> Self {
        Self { id, received_bytes: 0.into(), sent_bytes: 0.into(), is_removed: false.into() }
    }
}

pub struct KeyedSa {
    pub id: SaId,
    pub settings: Sa,
    pub cipher: Cipher,
    pub counters: Arc<Counters>,
    pub tunnel: Arc<SharedTunnel>,
    /// Empty for an outbound SA.
    pub selectors: Vec<(Matcher, bool)>,
}

impl KeyedSa {
    /// Sequence numbers never wrap.
    #[inline]
    pub fn last_sequence(&self) -> u64 {
        if self.settings.has_esn { COUNTER_LIMIT - 1 } else { u32::MAX.into() }
    }

    #[inline]
    pub fn high_half(&self, sequence: u64) -> Option<u32> {
        self.settings.has_esn.then_some((sequence >> 32) as u32)
    }

    /// The first number with this low half that is not behind the replay window (RFC 4303, appendix A2.2).
    #[inline]
    pub fn received_sequence(&self, low_half: u32) -> u64 {
        if !self.settings.has_esn {
            return low_half.into();
        }
        let oldest = self.counters.window.highest().saturating_sub(WINDOW_LEN);
        oldest.saturating_add(low_half.wrapping_sub(oldest as u32).into())
    }

    /// Counts packets, of which the last has this sequence number. Returns a notice if the SA is at a limit.
    #[inline]
    pub fn count(&self, more: Usage, sequence: u64, now: Time) -> Option<Notice> {
        let Counters { packets, bytes, soft_limit_notices, hard_limit_notices, .. } = &*self.counters;
        let usage = Usage {
            packets: packets.fetch_add(more.packets, Relaxed).saturating_add(more.packets),
            bytes: bytes.fetch_add(more.bytes, Relaxed).saturating_add(more.bytes),
        };
        if usage.has_reached(self.settings.hard_limit) || sequence >= self.last_sequence() {
            return hard_limit_notices.pass(now).then_some(Notice::HardLimit(self.id));
        }
        let runs_out = !self.settings.has_esn && sequence >= REKEY_AFTER_SEQUENCE;
        ((runs_out || usage.has_reached(self.settings.soft_limit)) && soft_limit_notices.pass(now))
            .then_some(Notice::SoftLimit(self.id))
    }

    /// How much more the SA may carry. As in Linux, the packet that crosses the limit on bytes still passes.
    #[inline]
    pub fn room(&self) -> Usage {
        let (used, limit) = (self.counters.usage(), self.settings.hard_limit);
        Usage {
            packets: limit.packets.saturating_sub(used.packets),
            bytes: limit.bytes.saturating_sub(used.bytes),
        }
    }
}

/// An [`Action`](crate::Action) as the workers use it.
pub enum KeyedAction {
    Protect(Arc<KeyedSa>),
    Acquire(u32, Throttle),
    Discard,
}

/// One version of a tunnel's SAs and policies. A change replaces it whole.
pub struct Tunnel {
    pub inbound: Vec<Arc<KeyedSa>>,
    pub outbound: Vec<(Matcher, KeyedAction)>,
}
