//! A peer's traffic as its timers need to know it. Workers record it once a batch.
//!
//! A worker does not wake the control plane for every timer that it starts. These timers run for ten seconds or more,
//! so while one is running the control plane polls at least that often, and finds any other in time.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use lanegate_handover::wireguard::Traffic;
use lanegate_packet::Time;

use super::sharing::Sharing;
use super::sync::{AtomicBool, AtomicU64};
use crate::last_heard::LastHeard;
use crate::one_way::{OneWay, OneWayDetector};

/// Traffic for a peer without a session requests a handshake at most this often.
const REQUEST_GAP: Duration = Duration::from_millis(100);
const REQUEST_PENDING: u64 = u64::MAX;

/// When a timer was started, if it is running.
#[derive(Default)]
pub struct TimerStart(AtomicU64);

impl TimerStart {
    #[inline]
    pub fn get(&self) -> Option<Time> {
        Some(self.0.load(SeqCst)).filter(|nanos| *nanos != 0).map(Time)
    }

    /// Returns false, and changes nothing, if the timer is running already.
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
    /// The bytes of data messages. Only workers write these two.
    rx_bytes: AtomicU64,
    tx_bytes: AtomicU64,
    /// Runs while data has been received and nothing sent since. It leads to a passive keepalive.
    pub owed_reply: TimerStart,
    /// Runs while data has been sent and nothing received since. It leads to a new handshake.
    pub awaited_reply: TimerStart,
    /// More data came in while `owed_reply` was running, which takes a second keepalive.
    pub owed_another: AtomicBool,
    is_polled: AtomicBool,
    pub one_way: OneWayDetector,
    last_traffic: AtomicU64,
    pub last_heard: LastHeard,
    next_request: AtomicU64,
    /// The bytes of handshake messages. Only the control plane writes these two.
    handshake_rx_bytes: AtomicU64,
    handshake_tx_bytes: AtomicU64,
    /// Set from a change of the endpoint until the next status report, so that one event covers all changes between.
    has_roamed: AtomicBool,
}

impl Activity {
    /// How many leading bytes of the struct every packet touches. Loom's atomics, which the tests use, are larger.
    #[cfg(not(test))]
    pub const HOT_LEN: usize = std::mem::offset_of!(Self, next_request);

    /// Returns whether the control plane must start polling. For a keepalive, the control plane has cancelled
    /// `owed_reply` already, when it queued that.
    #[inline]
    pub fn on_sent(&self, now: Time, bytes: usize, has_data: bool, sharing: Sharing) -> bool {
        sharing.add(&self.tx_bytes, bytes as u64);
        self.last_traffic.store(now.0, Relaxed);
        if has_data {
            self.owed_reply.cancel();
            self.one_way.on_data(OneWay::ToPeer, now);
        }
        has_data && self.awaited_reply.start(now) && self.start_polling()
    }

    /// Returns whether the control plane must start polling.
    #[inline]
    pub fn on_received(&self, now: Time, bytes: usize, data_packets: usize, sharing: Sharing) -> bool {
        sharing.add(&self.rx_bytes, bytes as u64);
        self.last_traffic.store(now.0, Relaxed);
        self.awaited_reply.cancel();
        if data_packets > 0 {
            self.one_way.on_data(OneWay::FromPeer, now);
        }
        let started = data_packets > 0 && self.owed_reply.start(now);
        if data_packets > usize::from(started) {
            self.owed_another.store(true, Relaxed);
        }
        started && self.start_polling()
    }

    pub fn on_handshake_sent(&self, now: Time, bytes: usize) {
        self.handshake_tx_bytes.fetch_add(bytes as u64, Relaxed);
        self.last_traffic.store(now.0, Relaxed);
        self.owed_reply.cancel();
    }

    pub fn on_handshake_received(&self, now: Time, bytes: usize) {
        self.handshake_rx_bytes.fetch_add(bytes as u64, Relaxed);
        self.last_traffic.store(now.0, Relaxed);
        self.awaited_reply.cancel();
    }

    pub fn rx_bytes(&self) -> u64 {
        self.rx_bytes.load(Relaxed).wrapping_add(self.handshake_rx_bytes.load(Relaxed))
    }

    pub fn tx_bytes(&self) -> u64 {
        self.tx_bytes.load(Relaxed).wrapping_add(self.handshake_tx_bytes.load(Relaxed))
    }

    pub fn export(&self) -> Traffic {
        Traffic {
            received_bytes: self.rx_bytes(),
            sent_bytes: self.tx_bytes(),
            last: self.last_traffic().into(),
            reply_owed_since: self.owed_reply.get().map(Into::into),
            owes_another: self.owed_another.load(Relaxed),
            reply_awaited_since: self.awaited_reply.get().map(Into::into),
        }
    }

    /// For a peer that has had no traffic, while the workers are paused.
    pub fn import(&self, traffic: &Traffic) {
        self.rx_bytes.store(traffic.received_bytes, Relaxed);
        self.tx_bytes.store(traffic.sent_bytes, Relaxed);
        self.last_traffic.store(Time::from(traffic.last).0, Relaxed);
        traffic.reply_owed_since.map(|since| self.owed_reply.start(since.into()));
        self.owed_another.store(traffic.owes_another, Relaxed);
        traffic.reply_awaited_since.map(|since| self.awaited_reply.start(since.into()));
    }

    #[inline]
    fn start_polling(&self) -> bool {
        !self.is_polled.load(SeqCst) && !self.is_polled.swap(true, SeqCst)
    }

    /// Whether the control plane must poll again. If not, the next timer to start sends it an event. No timer is missed
    /// in a race: either this function sees the timer, or the worker that starts it sees the cleared flag.
    /// Each side stores to one atomic and then loads another, and only `SeqCst` on both stores and both loads keeps
    /// that order.
    pub fn keep_polling(&self) -> bool {
        self.is_polled.store(false, SeqCst);
        let running = self.owed_reply.get().or(self.awaited_reply.get()).is_some();
        if running {
            self.is_polled.store(true, SeqCst);
        }
        running
    }

    /// Call this after changing the endpoint. Returns whether the control plane must be told.
    #[inline]
    pub fn on_roamed(&self) -> bool {
        !self.has_roamed.swap(true, SeqCst)
    }

    /// Call this before reading the endpoint for a status report, so that a change that it misses causes an event.
    pub fn reset_roamed(&self) {
        self.has_roamed.store(false, SeqCst);
    }

    pub fn last_traffic(&self) -> Time {
        Time(self.last_traffic.load(Relaxed))
    }

    /// Whether a worker may request a handshake. At most one request is pending, which bounds the event queue.
    #[inline]
    pub fn may_request_handshake(&self, now: Time) -> bool {
        let claim = |next: u64| (next <= now.0).then_some(REQUEST_PENDING);
        self.next_request.fetch_update(Relaxed, Relaxed, claim).is_ok()
    }

    pub fn on_handshake_request(&self, now: Time) {
        self.next_request.store((now + REQUEST_GAP).0, Relaxed);
    }

    /// Allows the next handshake request at once, after a change that may let it succeed.
    pub fn reset_request_gap(&self) {
        let _ =
            self.next_request.fetch_update(Relaxed, Relaxed, |next| (next != REQUEST_PENDING).then_some(0));
    }
}
