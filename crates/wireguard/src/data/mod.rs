//! The data plane of one packet thread.

mod inbound;
mod outbound;
mod warm;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use lanegate_aead::Cipher;
use lanegate_packet::tunnel::{Context, DataPlane, Datagram, Inner, Punted, TunnelId};
use lanegate_packet::{Path, Time};

use crate::control::IndexTable;
use crate::link::{Link, Snapshot};
use crate::message::{HandshakeMessage, KEEPALIVE_LEN};
use crate::staged::Budget;

/// How many packets go to the cipher in one call.
const CIPHER_BATCH: usize = 64;

#[derive(Clone)]
pub struct Command(pub(crate) Change);

#[derive(Clone)]
pub(crate) enum Change {
    Peer(TunnelId, Option<Arc<Link>>),
    Indices(IndexTable),
    /// Take a new snapshot of this peer, and send what is staged for it.
    Flush(TunnelId),
}

pub struct Event {
    pub(crate) tunnel: TunnelId,
    pub(crate) fact: Fact,
}

pub(crate) enum Fact {
    WantsHandshake,
    TimerStarted,
    Roamed,
    /// The initiator has used the session with this index.
    Confirmed(u32),
}

/// One thread's picture of a peer.
struct View {
    link: Arc<Link>,
    plane: u32,
    version: u32,
    has_staged: bool,
    in_backlog: bool,
    /// Where the peer's groups were in the latest batches: hints, checked before use.
    inbound_group: u32,
    outbound_group: u32,
    snapshot: Snapshot,
}

impl View {
    fn new(link: Arc<Link>, plane: u32) -> Self {
        let snapshot = Snapshot::default();
        let mut view = Self {
            link,
            plane,
            version: 0,
            has_staged: false,
            in_backlog: false,
            inbound_group: 0,
            outbound_group: 0,
            snapshot,
        };
        view.refresh();
        view
    }

    #[cold]
    fn refresh(&mut self) {
        let state = self.link.lock();
        self.version = self.link.version();
        self.snapshot = state.snapshot.clone();
        self.has_staged = state.staged.waits_for(self.plane);
    }

    #[inline]
    fn is_stale(&self) -> bool {
        self.version != self.link.version()
    }

    #[inline]
    fn refresh_if_stale(&mut self) {
        if self.is_stale() {
            self.refresh();
        }
    }

    fn want_handshake(&self, tunnel: TunnelId, now: Time, events: &mut Vec<Event>) {
        if self.link.activity.may_wish(now) {
            events.push(Event { tunnel, fact: Fact::WantsHandshake });
        }
    }

    fn join_backlog(&mut self, tunnel: TunnelId, backlog: &mut VecDeque<TunnelId>) {
        if !std::mem::replace(&mut self.in_backlog, true) {
            backlog.push_back(tunnel);
        }
    }
}

pub struct WireGuardData {
    /// Tells a device's data planes apart.
    plane: u32,
    planes_made: Arc<AtomicU32>,
    views: Vec<Option<View>>,
    indices: IndexTable,
    /// Peers whose staged packets may be able to leave.
    backlog: VecDeque<TunnelId>,
    budget: Budget,
    punted: Punted<HandshakeMessage, Event>,
}

impl WireGuardData {
    pub(crate) fn new(indices: IndexTable, budget: Budget) -> Self {
        let planes_made = Arc::new(AtomicU32::new(1));
        Self {
            plane: 0,
            planes_made,
            views: Vec::new(),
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

    fn for_another_worker(&self) -> Self {
        let (plane, planes_made) =
            (self.planes_made.fetch_add(1, Ordering::Relaxed), self.planes_made.clone());
        Self { plane, planes_made, ..Self::new(self.indices.clone(), self.budget.clone()) }
    }

    fn apply(&mut self, Command(change): Command) {
        match change {
            Change::Peer(tunnel, link) => {
                if self.views.len() <= tunnel.index() {
                    self.views.resize_with(tunnel.index() + 1, || None);
                }
                self.views[tunnel.index()] = link.map(|link| View::new(link, self.plane));
            }
            Change::Indices(indices) => self.indices = indices,
            Change::Flush(tunnel) => {
                if let Some(Some(view)) = self.views.get_mut(tunnel.index()) {
                    view.refresh();
                    view.join_backlog(tunnel, &mut self.backlog);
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
            self.warm(&upcoming, at);
            self.admit_one(datagram, batch, context);
        }
    }

    fn decrypt(cipher: &mut Cipher, batch: &mut inbound::Batch) {
        batch.open(cipher);
    }

    fn check_replay(&mut self, batch: &mut inbound::Batch, packets: &mut Vec<Inner>, context: &mut Context) {
        self.check_groups(batch, context.now);
        batch.deliver(packets, &mut context.sink);
    }

    fn endpoint(&self, tunnel: TunnelId) -> Option<Path> {
        self.views.get(tunnel.index())?.as_ref()?.link.lock().snapshot.endpoint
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
        self.gather(packets, mtu, batch, context);
        self.assign_counters(batch, context);
    }

    fn encrypt(cipher: &mut Cipher, batch: &mut outbound::Batch) {
        batch.seal(cipher);
    }

    fn emit(batch: &mut outbound::Batch, datagrams: &mut Vec<Datagram>) {
        batch.emit(datagrams);
    }
}
