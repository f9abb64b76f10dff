//! The control plane: turns each tunnel's configuration into the workers' tables, keeps each key's counters, and
//! collects the workers' notices.

mod handover;
mod status;

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lanegate_packet::tunnel::{ControlOutput, ControlPlane, TunnelId};
use lanegate_packet::{Now, Path, Time};
use zeroize::Zeroizing;

pub use self::status::{SaReport, TunnelStatus};
use crate::cipher::{Cipher, GcmLibrary};
use crate::config::{Action, InboundSa, Sa, SaId, TunnelConfig};
use crate::data::{Command, CommandKind, EspData, Notice};
use crate::sa::{Counters, KeyedAction, KeyedSa, SharedTunnel, Throttle, Tunnel};
use crate::selector::Selector;

/// Further notices are dropped. The workers repeat them.
pub const MAX_NOTICES: usize = 256;

type Fill = dyn FnMut(&mut [u8]) + Send;

struct TunnelState {
    shared: Arc<SharedTunnel>,
    /// The path of its first outbound SA, if it has an inbound one too.
    path: Option<Path>,
    /// The Unix time since which it has been able to carry packets both ways.
    connected_since: Option<Duration>,
    /// When it stops counting as connected, as it has lost its SAs.
    disconnects_at: Option<Time>,
    /// The last `path` that it has had.
    endpoint: Option<Path>,
    /// The Unix time at which it has last got a new key.
    last_keyed: Option<Duration>,
}

pub struct EspControl {
    library: GcmLibrary,
    fill_randomly: Box<Fill>,
    /// Called when the first notice begins to wait.
    pub on_notice: Option<Box<dyn Fn() + Send>>,
    is_up: bool,
    tunnels: HashMap<TunnelId, TunnelState>,
    /// Every key that has been used, until [`Self::forget`].
    counters: HashMap<SaId, Arc<Counters>>,
    notices: Vec<Notice>,
    /// Each `disconnects_at`.
    deadlines: BTreeSet<(Time, TunnelId)>,
    /// The tunnels whose status has changed, and those of them that have come or gone.
    changed: BTreeSet<TunnelId>,
    moved: BTreeSet<TunnelId>,
    outputs: Vec<ControlOutput<Command>>,
}

impl EspControl {
    /// Outside tests, `fill_randomly` must be cryptographically secure. The tunnels start down.
    pub fn new(
        library: GcmLibrary,
        fill_randomly: impl FnMut(&mut [u8]) + Send + 'static,
    ) -> (Self, EspData) {
        let control = Self {
            library,
            fill_randomly: Box::new(fill_randomly),
            on_notice: None,
            is_up: false,
            tunnels: HashMap::new(),
            counters: HashMap::new(),
            notices: Vec::new(),
            deadlines: BTreeSet::new(),
            changed: BTreeSet::new(),
            moved: BTreeSet::new(),
            outputs: Vec::new(),
        };
        (control, EspData::default())
    }

    fn command(&mut self, kind: CommandKind) {
        self.outputs.push(ControlOutput::Command(Command(kind)));
    }

    /// Whether the tunnels may send and receive.
    pub fn set_up(&mut self, is_up: bool, now: Now) {
        self.is_up = is_up;
        self.command(CommandKind::SetUp(is_up));
        self.tunnels
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.follow_connection(id, now));
    }

    fn keyed_sa(
        &mut self,
        sa: Sa,
        selectors: &[(Selector, bool)],
        tunnel: &mut TunnelState,
        now: Now,
    ) -> Option<Arc<KeyedSa>> {
        let (id, mut iv_key) = (sa.keys.id(), Zeroizing::new([0; 16]));
        (self.fill_randomly)(&mut *iv_key);
        let cipher = Cipher::new(&sa.keys, self.library, &iv_key)?;
        let counters = self.counters.entry(id).or_insert_with(|| {
            let mut first_iv = [0; 8];
            (self.fill_randomly)(&mut first_iv);
            tunnel.last_keyed = Some(now.wall);
            let counters = Counters::default();
            counters.first_iv.store(u64::from_ne_bytes(first_iv), Relaxed);
            Arc::new(counters)
        });
        let selectors = selectors.iter().map(|(selector, may_pass)| (selector.into(), *may_pass)).collect();
        let (counters, tunnel) = (counters.clone(), tunnel.shared.clone());
        Some(Arc::new(KeyedSa { id, settings: sa, cipher, counters, tunnel, selectors }))
    }

    /// Adds the tunnel, or replaces its SAs and policies. A key that is known goes on with its counters.
    pub fn set_tunnel(&mut self, id: TunnelId, config: TunnelConfig, now: Now) {
        let mut state = self.tunnels.remove(&id).unwrap_or_else(|| TunnelState {
            shared: Arc::new(SharedTunnel::new(id)),
            path: None,
            connected_since: None,
            disconnects_at: None,
            endpoint: None,
            last_keyed: None,
        });
        let key_inbound = |InboundSa { sa, selectors }| self.keyed_sa(sa, &selectors, &mut state, now);
        let inbound: Vec<_> = config.inbound.into_iter().filter_map(key_inbound).collect();
        // Policies that name one SA must share it, or its packets would be put into several groups.
        let (mut outbound, mut senders) = (Vec::new(), HashMap::new());
        state.path = None;
        for (selector, action) in config.outbound {
            let outcome = match action {
                Action::Protect(sa) => {
                    let keyed = senders
                        .entry((sa.spi, sa.keys.id()))
                        .or_insert_with(|| self.keyed_sa(sa, &[], &mut state, now));
                    state.path = state
                        .path
                        .or(keyed.as_ref().filter(|_| !inbound.is_empty()).map(|it| it.settings.path));
                    keyed.clone().map_or(KeyedAction::Discard, KeyedAction::Protect)
                }
                Action::Acquire(number) => KeyedAction::Acquire(number, Throttle::default()),
                Action::Discard => KeyedAction::Discard,
            };
            outbound.push(((&selector).into(), outcome));
        }
        self.tunnels.insert(id, state);
        self.command(CommandKind::SetTunnel(id, Some(Arc::new(Tunnel { inbound, outbound }))));
        self.follow_connection(id, now);
    }

    pub fn remove_tunnel(&mut self, id: TunnelId) {
        let Some(state) = self.tunnels.remove(&id) else { return };
        state.shared.is_removed.store(true, Relaxed);
        state.disconnects_at.map(|time| self.deadlines.remove(&(time, id)));
        self.changed.remove(&id);
        self.moved.insert(id);
        self.command(CommandKind::SetTunnel(id, None));
    }

    /// Frees a key's counters. No later configuration may have that key, as its numbers would start again.
    pub fn forget(&mut self, id: SaId) {
        self.counters.remove(&id);
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }
}

impl ControlPlane for EspControl {
    type Data = EspData;

    fn on_message(&mut self, _: Now, message: Infallible, _: bool) {
        match message {}
    }

    fn on_event(&mut self, _: Now, notice: Notice) {
        self.on_notice.iter().filter(|_| self.notices.is_empty()).for_each(|wake| wake());
        if self.notices.len() < MAX_NOTICES {
            self.notices.push(notice);
        }
    }

    fn next_deadline(&self) -> Option<Time> {
        self.deadlines.first().map(|(time, _)| *time)
    }

    fn on_deadline(&mut self, now: Now) {
        if let Some(&(_, id)) = self.deadlines.first().filter(|(time, _)| *time <= now.time) {
            self.follow_connection(id, now);
        }
    }

    fn outputs(&mut self) -> &mut Vec<ControlOutput<Command>> {
        &mut self.outputs
    }
}
