//! One peer's timers (paper, section 6). Other modules report what happened; only this one decides what follows.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lanegate_handover::wireguard as record;
use lanegate_packet::Time;

use crate::activity::Activity;
use crate::limits::*;

pub enum Due {
    /// Send the first initiation to a peer that was restored from an earlier run.
    Reconnect,
    /// The peer is silent: send an initiation again.
    Initiate,
    GiveUp,
    Keepalive,
    Wipe,
}

#[derive(Default)]
pub struct Timers {
    pub persistent_seconds: u16,
    pub reconnect: Option<Time>,
    /// An initiation is due, and waits for its turn among those of all peers.
    pub is_initiation_queued: bool,
    retry: Option<Time>,
    retries: u8,
    /// Initiations sent since the last complete handshake.
    pub unanswered: u32,
    wipe: Option<Time>,
    /// No initiation is sent before this time, which is REKEY_TIMEOUT after our last handshake message.
    next_initiation: Time,
    /// When a keepalive was last staged. The next is timed from then, as this one may never be sent.
    last_keepalive: Time,
    /// Drawn anew with each handshake message.
    jitter: Duration,
}

impl Timers {
    pub fn may_initiate(&self, now: Time) -> bool {
        now >= self.next_initiation
    }

    pub fn on_initiation_begun(&mut self, now: Time) {
        self.next_initiation = now + REKEY_TIMEOUT;
    }

    pub fn allow_initiation(&mut self) {
        self.next_initiation = Time::default();
    }

    pub fn will_retry(&self) -> bool {
        self.retry.is_some()
    }

    pub fn reset_retries(&mut self) {
        self.retries = 0;
    }

    pub fn on_initiation_sent(&mut self, now: Time, jitter: Duration) {
        self.jitter = jitter;
        self.retry = Some(now + REKEY_TIMEOUT + jitter);
        self.unanswered = self.unanswered.saturating_add(1);
    }

    pub fn on_response_sent(&mut self, now: Time, jitter: Duration) {
        self.jitter = jitter;
        self.next_initiation = now + REKEY_TIMEOUT;
    }

    pub fn on_keypair_derived(&mut self, now: Time) {
        self.wipe = Some(now + WIPE_AFTER_TIME);
    }

    pub fn on_handshake_complete(&mut self) {
        self.is_initiation_queued = false;
        self.retry = None;
        self.retries = 0;
        self.unanswered = 0;
    }

    pub fn on_keepalive_staged(&mut self, activity: &Activity, now: Time) {
        activity.owed_reply.cancel();
        self.last_keepalive = now;
    }

    pub fn stop(&mut self, activity: &Activity) {
        *self = Self { persistent_seconds: self.persistent_seconds, ..Self::default() };
        activity.owed_reply.cancel();
        activity.awaited_reply.cancel();
        activity.owed_another.store(false, Relaxed);
    }

    pub fn export(&self) -> record::Timers {
        record::Timers {
            reconnect_at: self.reconnect.map(Into::into),
            retry_at: self.retry.map(Into::into),
            wipe_at: self.wipe.map(Into::into),
            earliest_initiation: self.next_initiation.into(),
            last_keepalive: self.last_keepalive.into(),
            is_initiation_due: self.is_initiation_queued,
            retries: self.retries,
            unanswered: self.unanswered,
            jitter_millis: self.jitter.as_millis() as u16,
        }
    }

    /// The caller queues an initiation that is due.
    pub fn import(&mut self, record: &record::Timers) {
        *self = Self {
            persistent_seconds: self.persistent_seconds,
            reconnect: record.reconnect_at.map(Into::into),
            is_initiation_queued: false,
            retry: record.retry_at.map(Into::into),
            retries: record.retries,
            unanswered: record.unanswered,
            wipe: record.wipe_at.map(Into::into),
            next_initiation: record.earliest_initiation.into(),
            last_keepalive: record.last_keepalive.into(),
            jitter: Duration::from_millis(record.jitter_millis.into()),
        };
    }

    fn passive_keepalive(activity: &Activity) -> Option<Time> {
        activity.owed_reply.get().map(|since| since + KEEPALIVE_TIMEOUT)
    }

    fn no_reply(&self, activity: &Activity) -> Option<Time> {
        activity.awaited_reply.get().map(|since| since + NO_REPLY_TIMEOUT + self.jitter)
    }

    fn persistent_keepalive(&self, activity: &Activity) -> Option<Time> {
        let since = activity.last_traffic().max(self.last_keepalive);
        (self.persistent_seconds > 0).then(|| since + Duration::from_secs(self.persistent_seconds.into()))
    }

    pub fn next_deadline(&self, activity: &Activity, now: Time) -> Option<Time> {
        let next_poll = activity.keep_polling().then(|| now + KEEPALIVE_TIMEOUT);
        let from_traffic =
            [Self::passive_keepalive(activity), self.no_reply(activity), self.persistent_keepalive(activity)];
        [self.reconnect, self.retry, self.wipe, next_poll].into_iter().chain(from_traffic).flatten().min()
    }

    /// Stops one timer that has run out, and says what to do.
    pub fn pop_due(&mut self, activity: &Activity, now: Time) -> Option<Due> {
        let is_due = |deadline: Option<Time>| deadline.is_some_and(|deadline| deadline <= now);
        if is_due(self.wipe) {
            self.wipe = None;
            Some(Due::Wipe)
        } else if is_due(self.reconnect) {
            self.reconnect = None;
            Some(Due::Reconnect)
        } else if is_due(self.retry) && self.retries < MAX_RETRIES {
            self.retry = None;
            self.retries += 1;
            Some(Due::Initiate)
        } else if is_due(self.retry) {
            self.retry = None;
            self.wipe.get_or_insert(now + WIPE_AFTER_TIME);
            activity.owed_reply.cancel();
            Some(Due::GiveUp)
        } else if is_due(self.no_reply(activity)) {
            activity.awaited_reply.cancel();
            self.reset_retries();
            Some(Due::Initiate)
        } else if is_due(Self::passive_keepalive(activity)) {
            self.on_keepalive_staged(activity, now);
            if activity.owed_another.swap(false, Relaxed) {
                activity.owed_reply.start(now);
            }
            Some(Due::Keepalive)
        } else if is_due(self.persistent_keepalive(activity)) {
            self.on_keepalive_staged(activity, now);
            Some(Due::Keepalive)
        } else {
            None
        }
    }
}
