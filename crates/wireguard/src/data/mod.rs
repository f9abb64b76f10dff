//! The data plane of one worker: its cache of the peers, and the stages that the engine calls for each batch.

mod cached_peer;
mod inbound;
mod outbound;
mod prefetch;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;

use lanegate_aead::Cipher;
use lanegate_packet::tunnel::{Context, DataPlane, Datagram, Inner, Punted, TunnelId};
use lanegate_packet::{MAX_BATCH, Path, TokenBucket};

use self::cached_peer::CachedPeer;
use crate::indices::IndexTable;
use crate::message::{HandshakeMessage, KEEPALIVE_LEN};
use crate::shared_peer::{SharedPeer, Snapshot};
use crate::sharing::Sharing;
use crate::staged::Budget;
use crate::stray_filter::StrayFilter;

/// How many packets go to the cipher in one call.
const CIPHER_BATCH: usize = MAX_BATCH;

/// As `Vec::append`, but it moves no element if `to` is empty, which it nearly always is.
#[inline]
fn move_all(from: &mut Vec<Datagram>, to: &mut Vec<Datagram>) {
    if to.is_empty() { std::mem::swap(from, to) } else { to.append(from) }
}

/// From the control plane to every worker.
#[derive(Clone)]
pub enum Command {
    SetPeer(TunnelId, Option<Arc<SharedPeer>>),
    SetIndices(IndexTable),
    SetStrayFilter(StrayFilter),
    /// Take a new snapshot of this peer. The old one may hold the last reference to a session's keys, and a worker
    /// that sees none of the peer's packets would never replace it.
    Refresh(TunnelId),
    /// Take a new snapshot of this peer, and send what is staged for it.
    Flush(TunnelId),
}

pub enum Event {
    Peer(TunnelId, EventKind),
    StrayData(Box<Path>),
}

pub enum EventKind {
    /// The first authenticated data since the control plane has asked to be told of it.
    Heard,
    HandshakeRequest,
    TimerStarted,
    Roamed,
    /// The initiator has used the session with this index.
    Confirmed(u32),
}

pub struct WireGuardData {
    /// Differs for each worker. It marks the packets that this one has staged.
    worker: u32,
    sharing: Sharing,
    peers: Vec<Option<CachedPeer>>,
    indices: IndexTable,
    /// Peers whose staged packets may have a session now.
    backlog: VecDeque<TunnelId>,
    budget: Budget,
    /// Only a gateway with a service address has one.
    stray_filter: Option<StrayFilter>,
    stray_reports: TokenBucket,
    punted: Punted<HandshakeMessage, Event>,
}

impl WireGuardData {
    pub(crate) fn new(indices: IndexTable, budget: Budget) -> Self {
        Self {
            worker: 0,
            sharing: Sharing::OnlyWorker,
            peers: Vec::new(),
            indices,
            backlog: VecDeque::new(),
            budget,
            stray_filter: None,
            stray_reports: TokenBucket::default(),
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

    fn for_workers(self, count: usize) -> Vec<Self> {
        assert!(self.sharing == Sharing::OnlyWorker, "the data plane has been divided already");
        let sharing = if count == 1 { Sharing::OnlyWorker } else { Sharing::SeveralWorkers };
        let one = |worker| Self { worker, sharing, ..Self::new(self.indices.clone(), self.budget.clone()) };
        (0..count as u32).map(one).collect()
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
            Command::SetStrayFilter(filter) => self.stray_filter = Some(filter),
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
        self.prefetch_inbound(datagrams);
        self.group_by_session(datagrams, batch, context);
    }

    fn decrypt(cipher: &mut Cipher, batch: &mut inbound::Batch) {
        batch.decrypt(cipher);
    }

    fn check_replay(&mut self, batch: &mut inbound::Batch, packets: &mut Vec<Inner>, context: &mut Context) {
        self.check_groups(batch, context.now);
        batch.deliver(self, packets, &mut context.sink);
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
