//! The data plane of one worker: its cache of the peers, and the stages that the engine calls for each batch.

mod inbound;
mod outbound;
mod prefetch;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use lanegate_aead::Cipher;
use lanegate_packet::tunnel::{Context, DataPlane, Datagram, Inner, Punted, TunnelId};
use lanegate_packet::{Path, Time};

use crate::indices::IndexTable;
use crate::message::{HandshakeMessage, KEEPALIVE_LEN};
use crate::shared_peer::{SharedPeer, Snapshot};
use crate::staged::Budget;

/// How many packets go to the cipher in one call.
const CIPHER_BATCH: usize = 64;

/// From the control plane to every worker.
#[derive(Clone)]
pub enum Command {
    SetPeer(TunnelId, Option<Arc<SharedPeer>>),
    SetIndices(IndexTable),
    /// Take a new snapshot of this peer. The old one may hold the last reference to a session's keys, and a worker
    /// that sees none of the peer's packets would never replace it.
    Refresh(TunnelId),
    /// Take a new snapshot of this peer, and send what is staged for it.
    Flush(TunnelId),
}

pub struct Event {
    pub(crate) tunnel: TunnelId,
    pub(crate) kind: EventKind,
}

pub(crate) enum EventKind {
    HandshakeRequest,
    TimerStarted,
    Roamed,
    /// The initiator has used the session with this index.
    Confirmed(u32),
}

/// One worker's cached copy of a peer's shared state.
struct CachedPeer {
    shared: Arc<SharedPeer>,
    worker: u32,
    version: u32,
    has_staged: bool,
    in_backlog: bool,
    /// The positions of the peer's groups in the latest batches. They may be stale, so they are checked before use.
    inbound_group: u32,
    outbound_group: u32,
    snapshot: Snapshot,
}

impl CachedPeer {
    fn new(shared: Arc<SharedPeer>, worker: u32) -> Self {
        let mut peer = Self {
            shared,
            worker,
            version: 0,
            has_staged: false,
            in_backlog: false,
            inbound_group: 0,
            outbound_group: 0,
            snapshot: Snapshot::default(),
        };
        peer.refresh();
        peer
    }

    #[cold]
    fn refresh(&mut self) {
        let state = self.shared.lock();
        self.version = self.shared.version();
        self.snapshot = state.snapshot.clone();
        self.has_staged = state.staged.waits_for(self.worker);
    }

    #[inline]
    fn is_stale(&self) -> bool {
        self.version != self.shared.version()
    }

    #[inline]
    fn refresh_if_stale(&mut self) {
        if self.is_stale() {
            self.refresh();
        }
    }

    fn request_handshake(&self, tunnel: TunnelId, now: Time, events: &mut Vec<Event>) {
        if self.shared.activity.may_request_handshake(now) {
            events.push(Event { tunnel, kind: EventKind::HandshakeRequest });
        }
    }

    fn join_backlog(&mut self, tunnel: TunnelId, backlog: &mut VecDeque<TunnelId>) {
        if !std::mem::replace(&mut self.in_backlog, true) {
            backlog.push_back(tunnel);
        }
    }
}

pub struct WireGuardData {
    /// Differs for each worker. It marks the packets that this one has staged.
    worker: u32,
    next_worker: Arc<AtomicU32>,
    peers: Vec<Option<CachedPeer>>,
    indices: IndexTable,
    /// Peers whose staged packets may have a session now.
    backlog: VecDeque<TunnelId>,
    budget: Budget,
    punted: Punted<HandshakeMessage, Event>,
}

impl WireGuardData {
    pub(crate) fn new(indices: IndexTable, budget: Budget) -> Self {
        Self {
            worker: 0,
            next_worker: Arc::new(AtomicU32::new(1)),
            peers: Vec::new(),
            indices,
            backlog: VecDeque::new(),
            budget,
            punted: Punted::default(),
        }
    }
}

impl DataPlane for WireGuardData {
    type Command = Command;
    type Message = HandshakeMessage;
    type Event = Event;
    type Inbound = inbound::Batch;
    type Outbound = outbound::Batch;
    type Cipher = Cipher;

    const OVERHEAD: usize = KEEPALIVE_LEN;

    #[inline]
    fn is_control(datagram: &[u8]) -> bool {
        matches!(datagram, [1..=3, 0, 0, 0, ..])
    }

    #[inline]
    fn is_data(datagram: &[u8]) -> bool {
        matches!(datagram, [4, 0, 0, 0, ..])
    }

    fn for_another_worker(&self) -> Self {
        Self {
            worker: self.next_worker.fetch_add(1, Ordering::Relaxed),
            next_worker: self.next_worker.clone(),
            ..Self::new(self.indices.clone(), self.budget.clone())
        }
    }

    fn apply(&mut self, command: Command) {
        match command {
            Command::SetPeer(tunnel, shared) => {
                if self.peers.len() <= tunnel.index() {
                    self.peers.resize_with(tunnel.index() + 1, || None);
                }
                self.peers[tunnel.index()] = shared.map(|shared| CachedPeer::new(shared, self.worker));
            }
            Command::SetIndices(indices) => self.indices = indices,
            Command::Refresh(tunnel) => {
                if let Some(Some(peer)) = self.peers.get_mut(tunnel.index()) {
                    peer.refresh_if_stale();
                }
            }
            Command::Flush(tunnel) => {
                if let Some(Some(peer)) = self.peers.get_mut(tunnel.index()) {
                    peer.refresh();
                    peer.join_backlog(tunnel, &mut self.backlog);
                }
            }
        }
    }

    fn punted(&mut self) -> &mut Punted<HandshakeMessage, Event> {
        &mut self.punted
    }

    fn look_up_keys(
        &mut self,
        datagrams: &mut Vec<Datagram>,
        batch: &mut inbound::Batch,
        context: &mut Context,
    ) {
        let upcoming = self.upcoming_inbound(datagrams);
        for (at, datagram) in datagrams.drain(..).enumerate() {
            self.prefetch_ahead(&upcoming, at);
            self.look_up_key(datagram, batch, context);
        }
    }

    fn decrypt(cipher: &mut Cipher, batch: &mut inbound::Batch) {
        batch.decrypt(cipher);
    }

    fn check_replay(&mut self, batch: &mut inbound::Batch, packets: &mut Vec<Inner>, context: &mut Context) {
        self.check_groups(batch, context.now);
        batch.deliver(self, packets, context);
    }

    fn endpoint(&self, tunnel: TunnelId) -> Option<Path> {
        self.peers.get(tunnel.index())?.as_ref()?.shared.lock().snapshot.endpoint
    }

    fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    fn assign_nonces(
        &mut self,
        packets: &mut Vec<Inner>,
        mtu: usize,
        batch: &mut outbound::Batch,
        context: &mut Context,
    ) {
        self.group_by_peer(packets, mtu, batch, context);
        self.assign_counters(batch, context);
    }

    fn encrypt(cipher: &mut Cipher, batch: &mut outbound::Batch) {
        batch.encrypt(cipher);
    }

    fn emit(batch: &mut outbound::Batch, datagrams: &mut Vec<Datagram>) {
        batch.emit(datagrams);
    }
}
