//! The data plane of one worker: its tables of tunnels and SPIs, and the stages that the engine calls for each batch.

mod early;
mod inbound;
mod outbound;

use std::convert::Infallible;
use std::sync::Arc;

use ahash::AHashMap;
use lanegate_packet::Path;
use lanegate_packet::tunnel::{Context, DataPlane, Datagram, Inner, Punted, TunnelId};
use serde::{Deserialize, Serialize};

use self::early::EarlyDatagrams;
use crate::cipher::MAX_OVERHEAD;
use crate::config::SaId;
use crate::sa::{KeyedSa, Tunnel};

/// The next headers for an IPv4 packet, an IPv6 packet, and a dummy that only hides the pattern of the traffic.
const NEXT_IPV4: u8 = 4;
const NEXT_IPV6: u8 = 41;
const NEXT_NONE: u8 = 59;

/// From the control plane to every worker.
#[derive(Clone)]
pub struct Command(pub(crate) CommandKind);

#[derive(Clone)]
pub(crate) enum CommandKind {
    SetTunnel(TunnelId, Option<Arc<Tunnel>>),
    SetUp(bool),
}

/// What the IKE daemon should be told. Each is repeated about once a second, for as long as packets give cause.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    /// A packet has matched the tunnel's [`Action::Acquire`](crate::Action::Acquire) with this policy index.
    Acquire(TunnelId, u32),
    SoftLimit(SaId),
    /// The SA has reached its hard limit, or has no sequence number left.
    HardLimit(SaId),
    /// The newest authentic packet of an SA in UDP has come by another path, as when a NAT has changed its mapping.
    NewPath {
        sa: SaId,
        sequence: u64,
        path: Path,
        datagram: Vec<u8>,
    },
}

/// An entry of a worker's table, with the position of its latest group. That may be of an earlier batch.
struct Entry<T> {
    shared: Arc<T>,
    group: usize,
}

#[derive(Default)]
pub struct EspData {
    is_up: bool,
    has_other_workers: bool,
    tunnels: Vec<Option<Entry<Tunnel>>>,
    by_spi: AHashMap<u32, Entry<KeyedSa>>,
    early: EarlyDatagrams,
    punted: Punted<Infallible, Notice>,
}

impl EspData {
    /// False until the first tunnel is added, and true from then on.
    #[inline]
    pub fn has_had_tunnels(&self) -> bool {
        !self.tunnels.is_empty()
    }

    #[inline]
    pub fn has_tunnel(&self, tunnel: TunnelId) -> bool {
        matches!(self.tunnels.get(tunnel.index()), Some(Some(_)))
    }

    fn set_tunnel(&mut self, id: TunnelId, new: Option<Arc<Tunnel>>) {
        self.tunnels.resize_with(self.tunnels.len().max(id.index() + 1), || None);
        for sa in self.tunnels[id.index()].iter().flat_map(|old| &old.shared.inbound) {
            // Another tunnel may have taken the SPI meanwhile.
            if self.by_spi.get(&sa.settings.spi).is_some_and(|entry| Arc::ptr_eq(&entry.shared, sa)) {
                self.by_spi.remove(&sa.settings.spi);
            }
        }
        let inbound = new.iter().flat_map(|tunnel| &tunnel.inbound);
        self.by_spi.extend(inbound.map(|sa| (sa.settings.spi, Entry { shared: sa.clone(), group: 0 })));
        self.tunnels[id.index()] = new.map(|shared| Entry { shared, group: 0 });
    }
}

impl DataPlane for EspData {
    type Command = Command;
    type Message = Infallible;
    type Event = Notice;
    type Inbound = inbound::Batch;
    type Outbound = outbound::Batch;
    type Cipher = ();

    const OVERHEAD: usize = MAX_OVERHEAD;

    fn is_control(_: &[u8]) -> bool {
        false
    }

    fn for_workers(self, count: usize) -> Vec<Self> {
        (0..count).map(|_| Self { has_other_workers: count > 1, ..Self::default() }).collect()
    }

    fn apply(&mut self, Command(kind): Command) {
        match kind {
            CommandKind::SetTunnel(id, tunnel) => self.set_tunnel(id, tunnel),
            CommandKind::SetUp(is_up) => self.is_up = is_up,
        }
    }

    fn punted(&mut self) -> &mut Punted<Infallible, Notice> {
        &mut self.punted
    }

    fn look_up_keys(
        &mut self,
        datagrams: &mut Vec<Datagram>,
        batch: &mut inbound::Batch,
        context: &mut Context,
    ) {
        self.group_by_spi(datagrams, batch, context);
    }

    fn decrypt((): &mut (), batch: &mut inbound::Batch) {
        batch.decrypt();
    }

    fn check_replay(&mut self, batch: &mut inbound::Batch, packets: &mut Vec<Inner>, context: &mut Context) {
        self.check_groups(batch, context.now);
        batch.deliver(packets, &mut context.sink);
    }

    /// ESP never leaves by the kernel, so it cannot be in a routing loop.
    fn endpoint(&self, _: TunnelId) -> Option<Path> {
        None
    }

    fn release_early_datagrams(&mut self, datagrams: &mut Vec<Datagram>, context: &mut Context) {
        self.early.release(|spi| self.by_spi.contains_key(&spi), datagrams, context);
    }

    fn may_need_one_sender(&self) -> bool {
        self.has_had_tunnels()
    }

    fn needs_one_sender(&self, tunnel: TunnelId) -> bool {
        self.has_tunnel(tunnel)
    }

    fn has_backlog(&self) -> bool {
        false
    }

    fn assign_nonces(
        &mut self,
        packets: &mut Vec<Inner>,
        _: usize,
        batch: &mut outbound::Batch,
        context: &mut Context,
    ) {
        self.group_by_sa(packets, batch, context);
    }

    fn encrypt((): &mut (), batch: &mut outbound::Batch) {
        batch.encrypt();
    }

    fn emit(batch: &mut outbound::Batch, datagrams: &mut Vec<Datagram>) {
        batch.emit(datagrams);
    }
}
