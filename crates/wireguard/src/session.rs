//! A session (a keypair with its send counter and replay window), and the rotation of a peer's three sessions.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use lanegate_aead::Key;
use lanegate_packet::Time;
use lanegate_packet::cache::prefetch;

use crate::limits::*;
use crate::replay::ReplayWindow;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Initiator,
    Responder,
}

pub struct SessionKeys {
    pub send: Key,
    pub receive: Key,
}

/// A session is not `Clone`: two send counters under one key would repeat nonces.
#[repr(C)]
pub struct Session {
    pub local_index: u32,
    pub remote_index: u32,
    role: Role,
    send_disabled: AtomicBool,
    is_revoked: AtomicBool,
    requested_rekey: AtomicBool,
    window: Mutex<ReplayWindow>,
    next_counter: AtomicU64,
    created: Time,
    /// Keep this field last: [`Session::prefetch`] loads up to its end.
    pub keys: SessionKeys,
}

impl Session {
    pub fn new(keys: SessionKeys, role: Role, local_index: u32, remote_index: u32, now: Time) -> Arc<Self> {
        Arc::new(Self {
            keys,
            local_index,
            remote_index,
            created: now,
            next_counter: AtomicU64::new(0),
            role,
            send_disabled: AtomicBool::new(false),
            is_revoked: AtomicBool::new(false),
            requested_rekey: AtomicBool::new(false),
            window: Mutex::default(),
        })
    }

    /// Prefetches all that an in-order packet touches, starting at the reference counts of the session's `Arc`.
    #[inline(always)]
    pub fn prefetch(&self) {
        const COUNTS: usize = 2 * size_of::<usize>();
        const LEN: usize = COUNTS + std::mem::offset_of!(Session, keys) + size_of::<SessionKeys>();
        prefetch::<LEN>(std::ptr::from_ref(self).cast::<u8>().wrapping_sub(COUNTS));
    }

    #[inline]
    pub fn can_receive(&self, now: Time) -> bool {
        now < self.created + REJECT_AFTER_TIME && !self.is_revoked.load(Acquire)
    }

    #[inline]
    pub fn can_send(&self, now: Time) -> bool {
        // The margin exceeds any batch, so packets are staged for a new session instead of failing in `reserve`.
        let has_counters = self.next_counter.load(Relaxed) < REJECT_AFTER_MESSAGES - (1 << 20);
        self.can_receive(now) && has_counters && !self.send_disabled.load(Relaxed)
    }

    /// Reserves `count` consecutive counters and returns the first, or `None` if too few are left.
    #[inline]
    pub fn reserve(&self, count: u64) -> Option<u64> {
        let advance = |first: u64| first.checked_add(count).filter(|end| *end <= REJECT_AFTER_MESSAGES);
        self.next_counter.fetch_update(Relaxed, Relaxed, advance).ok()
    }

    #[inline]
    pub fn window(&self) -> MutexGuard<'_, ReplayWindow> {
        lanegate_packet::lock(&self.window)
    }

    #[inline]
    pub fn needs_rekey_after_sending(&self, now: Time) -> bool {
        self.next_counter.load(Relaxed) > REKEY_AFTER_MESSAGES
            || (self.role == Role::Initiator && now >= self.created + REKEY_AFTER_TIME)
    }

    /// Returns true at most once for a session.
    #[inline]
    pub fn needs_rekey_after_receiving(&self, now: Time) -> bool {
        self.role == Role::Initiator
            && now >= self.created + REKEY_AFTER_TIME_RECEIVING
            && !self.requested_rekey.swap(true, Relaxed)
    }
}

#[derive(Clone, Default)]
pub struct Keypairs {
    previous: Option<Arc<Session>>,
    pub current: Option<Arc<Session>>,
    /// A session that we derived as the responder. It sends nothing until the initiator has used it.
    next: Option<Arc<Session>>,
}

/// Batches in flight may still hold a session that its peer has dropped. This makes them stop using it.
fn revoke(session: Option<Arc<Session>>) {
    if let Some(session) = session {
        session.is_revoked.store(true, Release);
    }
}

impl Keypairs {
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Session>> {
        [&self.current, &self.previous, &self.next].into_iter().flatten()
    }

    pub fn install(&mut self, session: Arc<Session>) {
        revoke(self.previous.take());
        match session.role {
            Role::Responder => revoke(self.next.replace(session)),
            Role::Initiator => {
                self.previous = self.current.replace(session);
                if self.next.is_some() {
                    revoke(std::mem::replace(&mut self.previous, self.next.take()));
                }
            }
        }
    }

    #[inline]
    pub fn is_next(&self, session: &Arc<Session>) -> bool {
        self.next.as_ref().is_some_and(|next| Arc::ptr_eq(next, session))
    }

    /// Notes that the initiator has used `session`. Returns whether that promoted it from next to current.
    pub fn confirm(&mut self, session: &Arc<Session>) -> bool {
        let promoted = self.is_next(session);
        if promoted {
            revoke(self.previous.take());
            self.previous = std::mem::replace(&mut self.current, self.next.take());
        }
        promoted
    }

    pub fn disable_sending(&self) {
        self.iter().for_each(|session| session.send_disabled.store(true, Relaxed));
    }

    pub fn clear(&mut self) {
        [self.previous.take(), self.current.take(), self.next.take()].into_iter().for_each(revoke);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn session(role: Role, index: u32) -> Arc<Session> {
        let keys = SessionKeys { send: Key::new(&[1; 32]), receive: Key::new(&[2; 32]) };
        Session::new(keys, role, index, 0, Time(1))
    }

    fn indices(keypairs: &Keypairs) -> [u32; 3] {
        [&keypairs.previous, &keypairs.current, &keypairs.next]
            .map(|it| it.as_ref().map_or(0, |it| it.local_index))
    }

    #[test]
    fn sessions_rotate_and_a_dropped_one_is_revoked() {
        use Role::*;
        let roles = [Initiator, Initiator, Responder, Responder, Responder, Initiator];
        let sessions: Vec<_> = roles.into_iter().zip(1..).map(|(role, index)| session(role, index)).collect();
        let mut keypairs = Keypairs::default();
        let mut installed = 0;
        for (confirm, expected) in [
            (None, [0, 1, 0]),
            (None, [1, 2, 0]),
            (None, [0, 2, 3]),
            (None, [0, 2, 4]),
            (Some(3), [0, 2, 4]),
            (Some(4), [2, 4, 0]),
            (None, [0, 4, 5]),
            (None, [5, 6, 0]),
        ] {
            if let Some(index) = confirm {
                assert_eq!(keypairs.confirm(&sessions[index - 1]), index == 4);
            } else {
                keypairs.install(sessions[installed].clone());
                installed += 1;
            }
            assert_eq!(indices(&keypairs), expected);
            for session in &sessions[..installed] {
                assert_eq!(session.can_receive(Time(1)), expected.contains(&session.local_index));
            }
        }
    }

    #[test]
    fn counters_ask_for_a_new_key_and_never_wrap() {
        let session = session(Role::Responder, 1);
        assert_eq!(session.reserve(REKEY_AFTER_MESSAGES), Some(0));
        assert!(!session.needs_rekey_after_sending(Time(1)));
        assert_eq!(session.reserve(1), Some(REKEY_AFTER_MESSAGES));
        assert!(session.needs_rekey_after_sending(Time(1)) && session.can_send(Time(1)));
        session.reserve(REJECT_AFTER_MESSAGES - REKEY_AFTER_MESSAGES - 2).unwrap();
        assert!(!session.can_send(Time(1)));
        assert_eq!(
            [2, u64::MAX, 1, 1].map(|n| session.reserve(n)),
            [None, None, Some(REJECT_AFTER_MESSAGES - 1), None]
        );
    }
}
