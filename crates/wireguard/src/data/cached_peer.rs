//! One worker's copy of a peer's [`Snapshot`], so that it takes the peer's lock only after a change.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;

use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Path, Time};

use super::{Event, EventKind, SharedPeer, Snapshot};
use crate::session::{Keypairs, Session, SessionId};
use crate::staged::StagedPacket;

/// A packet of the current session touches only the fields before `previous`, which fill one cache line.
#[repr(C, align(64))]
pub struct CachedPeer {
    pub shared: Arc<SharedPeer>,
    pub current: Option<Arc<Session>>,
    pub endpoint: Option<Path>,
    version: u32,
    group: u16,
    pub supports_ecn: bool,
    pub has_staged: bool,
    previous: Option<Arc<Session>>,
    next: Option<Arc<Session>>,
    worker: u32,
    /// The compiler would keep the tag of an `Option<CachedPeer>` in a plain `bool` here, and every packet would then
    /// read this cache line too.
    pub in_backlog: Cell<bool>,
}

const _: () = assert!(std::mem::offset_of!(CachedPeer, previous) == 64);

impl CachedPeer {
    pub fn new(shared: Arc<SharedPeer>, worker: u32) -> Self {
        let mut peer = Self {
            shared,
            current: None,
            endpoint: None,
            version: 0,
            group: 0,
            supports_ecn: false,
            has_staged: false,
            previous: None,
            next: None,
            worker,
            in_backlog: Cell::new(false),
        };
        peer.refresh();
        peer
    }

    #[cold]
    pub fn refresh(&mut self) {
        let state = self.shared.lock();
        self.version = self.shared.version();
        let keypairs;
        Snapshot { keypairs, endpoint: self.endpoint, supports_ecn: self.supports_ecn } =
            state.snapshot.clone();
        Keypairs { previous: self.previous, current: self.current, next: self.next } = keypairs;
        self.has_staged = state.staged.waits_for(self.worker);
    }

    #[inline]
    pub fn is_stale(&self) -> bool {
        self.version != self.shared.version()
    }

    #[inline]
    pub fn refresh_if_stale(&mut self) {
        if self.is_stale() {
            self.refresh();
        }
    }

    /// The position of the peer's group in the latest batch, of either direction, that had one. It may be stale, so
    /// check it before use.
    #[inline]
    pub fn group(&self) -> usize {
        self.group.into()
    }

    /// Returns `position`. If it exceeds 16 bits, the peer's further packets just get groups of their own.
    #[inline]
    pub fn set_group(&mut self, position: usize) -> u32 {
        self.group = position as u16;
        position as u32
    }

    #[inline(always)]
    pub fn session(&self, local_index: u32) -> Option<&Arc<Session>> {
        let has_index = |session: &&Arc<Session>| session.id().local_index == local_index;
        self.current
            .as_ref()
            .filter(has_index)
            .or_else(|| self.previous.iter().chain(&self.next).find(has_index))
    }

    /// Whether this is the session that waits for the initiator's first message.
    #[inline(always)]
    pub fn is_next(&self, id: SessionId) -> bool {
        let is_it = |session: &Option<Arc<Session>>| session.as_ref().is_some_and(|it| it.id() == id);
        !is_it(&self.current) && is_it(&self.next)
    }

    #[cfg(test)]
    pub fn sessions(&self) -> impl Iterator<Item = &Arc<Session>> {
        [&self.current, &self.previous, &self.next].into_iter().flatten()
    }

    pub fn take_staged(&mut self) -> VecDeque<StagedPacket> {
        self.has_staged = false;
        self.shared.lock().staged.take(self.worker)
    }

    pub fn request_handshake(&self, tunnel: TunnelId, now: Time, events: &mut Vec<Event>) {
        if self.shared.activity.may_request_handshake(now) {
            events.push(Event::Peer(tunnel, EventKind::HandshakeRequest));
        }
    }

    pub fn join_backlog(&mut self, tunnel: TunnelId, backlog: &mut VecDeque<TunnelId>) {
        if !self.in_backlog.replace(true) {
            backlog.push_back(tunnel);
        }
    }
}
