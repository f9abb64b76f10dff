//! A session (a keypair with its send counter and replay window), and the rotation of a peer's three sessions.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use lanegate_aead::Key;
use lanegate_handover::wireguard as record;
use lanegate_packet::Time;
use lanegate_packet::replay::ReplayWindow;

use crate::limits::*;
use crate::sharing::Sharing;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Initiator,
    Responder,
}

pub struct SessionKeys {
    pub send: Key,
    pub receive: Key,
}

/// A session is not `Clone`: two send counters under one key would repeat nonces. Each direction has what its packets
/// touch in one cache line, which is why both have the session's age and role.
pub struct Session {
    pub sending: Sending,
    pub receiving: Receiving,
}

#[repr(align(64))]
pub struct Sending {
    key: Key,
    next_counter: AtomicU64,
    created: Time,
    pub remote_index: u32,
    role: Role,
    is_disabled: AtomicBool,
}

#[repr(C, align(64))]
pub struct Receiving {
    pub key: Key,
    created: Time,
    pub local_index: u32,
    role: Role,
    is_revoked: AtomicBool,
    requested_rekey: AtomicBool,
    pub window: ReplayWindow,
}

const _: () = assert!(size_of::<Sending>() == 64 && std::mem::offset_of!(Receiving, window) == 48);

/// A range of one session's counters, with copies of what else it takes to send with them. A copy of the key costs
/// less than counting a reference to the session.
pub struct Reservation {
    pub key: Key,
    pub receiver: u32,
    pub first_counter: u64,
}

/// Tells a session from all others, also from an earlier one with its index.
#[derive(Clone, Copy, PartialEq)]
pub struct SessionId {
    pub local_index: u32,
    created: Time,
}

impl Session {
    pub fn new(keys: SessionKeys, role: Role, local_index: u32, remote_index: u32, now: Time) -> Arc<Self> {
        let sending = Sending {
            key: keys.send,
            next_counter: 0.into(),
            created: now,
            remote_index,
            role,
            is_disabled: false.into(),
        };
        let receiving = Receiving {
            key: keys.receive,
            created: now,
            local_index,
            role,
            is_revoked: false.into(),
            requested_rekey: false.into(),
            window: ReplayWindow::default(),
        };
        Arc::new(Self { sending, receiving })
    }

    pub fn export(&self) -> record::Session {
        let Self { sending, receiving } = self;
        record::Session {
            send_key: (*sending.key.bytes()).into(),
            receive_key: (*receiving.key.bytes()).into(),
            local_index: receiving.local_index,
            remote_index: sending.remote_index,
            created: sending.created.into(),
            is_initiator: sending.role == Role::Initiator,
            may_send: !sending.is_disabled.load(Acquire),
            has_requested_rekey: receiving.requested_rekey.load(Relaxed),
            next_counter: sending.next_counter.load(Relaxed),
            window: (&receiving.window).into(),
        }
    }

    pub fn import(record: &record::Session) -> Arc<Self> {
        let keys = SessionKeys { send: Key::new(&record.send_key), receive: Key::new(&record.receive_key) };
        let role = if record.is_initiator { Role::Initiator } else { Role::Responder };
        let session = Self::new(keys, role, record.local_index, record.remote_index, record.created.into());
        session.sending.next_counter.store(record.next_counter, Relaxed);
        session.sending.is_disabled.store(!record.may_send, Relaxed);
        session.receiving.requested_rekey.store(record.has_requested_rekey, Relaxed);
        record.window.copy_to(&session.receiving.window);
        session
    }

    #[inline]
    pub fn id(&self) -> SessionId {
        SessionId { local_index: self.receiving.local_index, created: self.receiving.created }
    }

    #[inline]
    pub fn can_receive(&self, now: Time) -> bool {
        now < self.receiving.created + REJECT_AFTER_TIME && !self.receiving.is_revoked.load(Acquire)
    }

    #[inline]
    pub fn can_send(&self, now: Time) -> bool {
        let Sending { next_counter, created, is_disabled, .. } = &self.sending;
        // The margin exceeds any batch, so packets are staged for a new session instead of failing in `reserve`.
        let has_counters = next_counter.load(Relaxed) < REJECT_AFTER_MESSAGES - (1 << 20);
        now < *created + REJECT_AFTER_TIME && has_counters && !is_disabled.load(Acquire)
    }

    /// Reserves `count` consecutive counters, or returns `None` if too few are left.
    #[inline(always)]
    pub fn reserve(&self, count: u64, sharing: Sharing) -> Option<Reservation> {
        let advance = |first: u64| first.checked_add(count).filter(|end| *end <= REJECT_AFTER_MESSAGES);
        let first_counter = sharing.update(&self.sending.next_counter, advance)?;
        Some(Reservation {
            key: self.sending.key.clone(),
            receiver: self.sending.remote_index,
            first_counter,
        })
    }

    #[inline]
    pub fn needs_rekey_after_sending(&self, now: Time) -> bool {
        let Sending { next_counter, created, role, .. } = &self.sending;
        next_counter.load(Relaxed) > REKEY_AFTER_MESSAGES
            || (*role == Role::Initiator && now >= *created + REKEY_AFTER_TIME)
    }

    /// Returns true at most once for a session.
    #[inline]
    pub fn needs_rekey_after_receiving(&self, now: Time) -> bool {
        let Receiving { created, role, requested_rekey, .. } = &self.receiving;
        *role == Role::Initiator
            && now >= *created + REKEY_AFTER_TIME_RECEIVING
            && !requested_rekey.swap(true, Relaxed)
    }
}

#[derive(Clone, Default)]
pub struct Keypairs {
    pub previous: Option<Arc<Session>>,
    pub current: Option<Arc<Session>>,
    /// A session that we derived as the responder. It sends nothing until the initiator has used it.
    pub next: Option<Arc<Session>>,
}

/// Workers may still have cached a session that its peer has dropped. This makes them stop using it.
fn revoke(session: Option<Arc<Session>>) {
    if let Some(session) = session {
        session.sending.is_disabled.store(true, Release);
        session.receiving.is_revoked.store(true, Release);
    }
}

impl Keypairs {
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Session>> {
        [&self.current, &self.previous, &self.next].into_iter().flatten()
    }

    pub fn install(&mut self, session: Arc<Session>) {
        revoke(self.previous.take());
        match session.sending.role {
            Role::Responder => revoke(self.next.replace(session)),
            Role::Initiator => {
                self.previous = self.current.replace(session);
                if self.next.is_some() {
                    revoke(std::mem::replace(&mut self.previous, self.next.take()));
                }
            }
        }
    }

    /// Notes that the initiator has used this session. Returns whether that promoted it from next to current.
    pub fn confirm(&mut self, id: SessionId) -> bool {
        let promoted = self.next.as_ref().is_some_and(|next| next.id() == id);
        if promoted {
            revoke(self.previous.take());
            self.previous = std::mem::replace(&mut self.current, self.next.take());
        }
        promoted
    }

    pub fn disable_sending(&self) {
        self.iter().for_each(|session| session.sending.is_disabled.store(true, Release));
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
            .map(|it| it.as_ref().map_or(0, |it| it.id().local_index))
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
                assert_eq!(keypairs.confirm(sessions[index - 1].id()), index == 4);
            } else {
                keypairs.install(sessions[installed].clone());
                installed += 1;
            }
            assert_eq!(indices(&keypairs), expected);
            for session in &sessions[..installed] {
                let is_kept = expected.contains(&session.id().local_index);
                assert_eq!([session.can_receive(Time(1)), session.can_send(Time(1))], [is_kept; 2]);
            }
        }
    }

    #[test]
    fn counters_ask_for_a_new_key_and_never_wrap() {
        for sharing in [Sharing::OnlyWorker, Sharing::SeveralWorkers] {
            let session = session(Role::Responder, 1);
            let reserve = |count| session.reserve(count, sharing).map(|it| it.first_counter);
            assert_eq!(reserve(REKEY_AFTER_MESSAGES), Some(0));
            assert!(!session.needs_rekey_after_sending(Time(1)));
            assert_eq!(reserve(1), Some(REKEY_AFTER_MESSAGES));
            assert!(session.needs_rekey_after_sending(Time(1)) && session.can_send(Time(1)));
            reserve(REJECT_AFTER_MESSAGES - REKEY_AFTER_MESSAGES - 2).unwrap();
            assert!(!session.can_send(Time(1)));
            assert_eq!([2, u64::MAX, 1, 1].map(reserve), [None, None, Some(REJECT_AFTER_MESSAGES - 1), None]);
        }
    }
}
