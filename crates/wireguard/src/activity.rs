//! The facts that a peer's timers follow from. Packet threads record them once a batch.
//!
//! They do not wake the control plane for each. A timer that they start runs for ten seconds or more, so
//! while one is running the control plane looks at least that often ("watches"), and misses no other.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use lanegate_packet::Time;

/// Traffic for a peer without a key asks for a handshake at most this often.
const WISH_GAP: Duration = Duration::from_millis(100);
const WISH_PENDING: u64 = u64::MAX;

/// A time, or none.
#[derive(Default)]
pub struct Moment(AtomicU64);

impl Moment {
    #[inline]
    pub fn get(&self) -> Option<Time> {
        Some(self.0.load(SeqCst)).filter(|nanos| *nanos != 0).map(Time)
    }

    /// False if it was set already.
    #[inline]
    pub fn start(&self, now: Time) -> bool {
        self.get().is_none() && self.0.compare_exchange(0, now.0.max(1), SeqCst, SeqCst).is_ok()
    }

    #[inline]
    pub fn cancel(&self) {
        self.0.store(0, Relaxed);
    }
}

#[derive(Default)]
#[repr(C)]
pub struct Activity {
    pub rx_bytes: AtomicU64,
    pub tx_bytes: AtomicU64,
    /// Data came in, and nothing has gone out since.
    pub owed_reply: Moment,
    /// Data went out, and nothing has come in since.
    pub awaited_reply: Moment,
    /// More data came in while a reply was owed.
    pub owed_another: AtomicBool,
    watched: AtomicBool,
    last_traffic: AtomicU64,
    next_wish: AtomicU64,
    /// Set from when the endpoint changes until the operator has heard of it, so that one signal is enough.
    pub has_roamed: AtomicBool,
}

impl Activity {
    /// The part that every packet needs.
    pub const HOT_LEN: usize = std::mem::offset_of!(Self, next_wish);

    /// Returns whether the control plane must be told to watch. For messages other than data, the control
    /// plane has settled the owed reply itself.
    #[inline]
    pub fn on_sent(&self, now: Time, bytes: usize, has_data: bool) -> bool {
        self.tx_bytes.fetch_add(bytes as u64, Relaxed);
        self.last_traffic.store(now.0, Relaxed);
        if has_data {
            self.owed_reply.cancel();
        }
        has_data && self.awaited_reply.start(now) && self.needs_watching()
    }

    /// Returns whether the control plane must be told to watch.
    #[inline]
    pub fn on_received(&self, now: Time, bytes: usize, data_packets: usize) -> bool {
        self.rx_bytes.fetch_add(bytes as u64, Relaxed);
        self.last_traffic.store(now.0, Relaxed);
        self.awaited_reply.cancel();
        let started = data_packets > 0 && self.owed_reply.start(now);
        if data_packets > usize::from(started) {
            self.owed_another.store(true, Relaxed);
        }
        started && self.needs_watching()
    }

    #[inline]
    fn needs_watching(&self) -> bool {
        !self.watched.load(SeqCst) && !self.watched.swap(true, SeqCst)
    }

    /// Whether the control plane must look again. If not, the next timer to start will tell it: either
    /// this sees that timer, or its starter sees the cleared flag.
    pub fn keep_watching(&self) -> bool {
        self.watched.store(false, SeqCst);
        let running = self.owed_reply.get().or(self.awaited_reply.get()).is_some();
        if running {
            self.watched.store(true, SeqCst);
        }
        running
    }

    pub fn last_traffic(&self) -> Time {
        Time(self.last_traffic.load(Relaxed))
    }

    /// Whether to ask for a handshake. One wish at most is on its way.
    #[inline]
    pub fn may_wish(&self, now: Time) -> bool {
        let claim = |next: u64| (next <= now.0).then_some(WISH_PENDING);
        self.next_wish.fetch_update(Relaxed, Relaxed, claim).is_ok()
    }

    pub fn on_wish_heard(&self, now: Time) {
        self.next_wish.store((now + WISH_GAP).0, Relaxed);
    }

    /// Lets the next wish through at once, because it may now succeed.
    pub fn reset_wish_gap(&self) {
        let _ = self.next_wish.fetch_update(Relaxed, Relaxed, |next| (next != WISH_PENDING).then_some(0));
    }
}
