//! The control plane: holds the peers, and acts on handshake messages, the workers' events and timers.

mod configure;
mod cookie;
mod entropy;
mod handover;
mod handshake;
mod initiations;
mod noise;
mod peer;
mod presence;
mod primitives;
mod rate_limit;
mod restore;
mod service;
mod sources;
mod status;
mod timers;
mod timestamp;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use lanegate_packet::tap::{Disposition, Layer, Tap};
use lanegate_packet::tunnel::{ControlOutput, ControlPlane, TunnelId};
use lanegate_packet::{DropReason, Drops, Now, Time, TunnelDrops};

use self::cookie::CookieChecker;
pub use self::entropy::Entropy;
use self::initiations::{InitiationQueue, Priority};
use self::noise::Identity;
use self::peer::Peer;
use self::rate_limit::RateLimiter;
pub use self::restore::{SavedPeer, Timestamps};
pub use self::service::ENDPOINT_LIFETIME;
use self::service::Service;
use self::sources::SourceAddresses;
pub use self::status::{HandshakeFailure, PeerStatus, UnknownSender, UnknownSenders};
use self::timers::Due;
use crate::data::{Command, Event, EventKind, WireGuardData};
use crate::indices::IndexTable;
use crate::key::PublicKey;
use crate::limits::UNDER_LOAD_TIME;
use crate::message::HandshakeMessage;
use crate::staged::Budget;

/// A timer costs far less than an initiation, so timers stay on time however many initiations wait.
const TIMERS_PER_INITIATION: usize = 16;

pub struct WireGuardControl {
    identity: Option<(Identity, CookieChecker)>,
    up: bool,
    peers: Vec<Option<Box<Peer>>>,
    by_key: HashMap<PublicKey, TunnelId>,
    indices: IndexTable,
    /// When each peer's timers must next be checked. A peer has at most one entry.
    schedule: BTreeSet<(Time, TunnelId)>,
    initiations: InitiationQueue,
    under_load_until: Time,
    limiter: RateLimiter,
    budget: Budget,
    entropy: Entropy,
    outputs: Vec<ControlOutput<Command>>,
    drops: Drops,
    tunnel_drops: TunnelDrops,
    sources: SourceAddresses,
    service: Option<Service>,
    /// The peers to report in [`Self::take_moved_peers`].
    moved: BTreeSet<TunnelId>,
    /// The peers to report in the next [`Self::take_changed_peers`].
    changed: BTreeSet<TunnelId>,
    unknown_senders: UnknownSenders,
    /// The packet capture, which gets the handshake messages that are dropped.
    pub tap: Option<Arc<dyn Tap>>,
}

fn peer_mut(peers: &mut [Option<Box<Peer>>], tunnel: TunnelId) -> Option<&mut Peer> {
    peers.get_mut(tunnel.index())?.as_deref_mut()
}

impl WireGuardControl {
    /// Also returns the first data plane. Every data plane must get every command of the control plane.
    pub fn new(entropy: Entropy) -> (Self, WireGuardData) {
        let control = Self {
            identity: None,
            up: false,
            peers: Vec::new(),
            by_key: HashMap::new(),
            indices: IndexTable::for_peers(0),
            schedule: BTreeSet::new(),
            initiations: InitiationQueue::default(),
            under_load_until: Time::default(),
            limiter: RateLimiter::default(),
            budget: Budget::default(),
            entropy,
            outputs: Vec::new(),
            drops: Drops::default(),
            tunnel_drops: TunnelDrops::default(),
            sources: SourceAddresses::default(),
            service: None,
            moved: BTreeSet::new(),
            changed: BTreeSet::new(),
            unknown_senders: UnknownSenders::default(),
            tap: None,
        };
        let data = WireGuardData::new(control.indices.clone(), control.budget.clone());
        (control, data)
    }

    pub fn drops(&self) -> &Drops {
        &self.drops
    }

    fn command(&mut self, command: Command) {
        self.outputs.push(ControlOutput::Command(command));
    }

    fn reschedule(&mut self, tunnel: TunnelId, now: Time) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        let deadlines =
            [peer.timers.next_deadline(&peer.shared.activity, now), peer.presence.map(|it| it.deadline())];
        let deadline = deadlines.into_iter().flatten().min().filter(|_| self.up && !peer.is_disabled);
        if let Some(old) = std::mem::replace(&mut peer.scheduled, deadline) {
            self.schedule.remove(&(old, tunnel));
        }
        self.schedule.extend(deadline.map(|deadline| (deadline, tunnel)));
    }

    fn run_timers(&mut self, tunnel: TunnelId, now: Time) {
        self.expire_presence(tunnel, now);
        while let Some(peer) = peer_mut(&mut self.peers, tunnel)
            && let Some(due) = peer.timers.pop_due(&peer.shared.activity, now)
        {
            match due {
                Due::Initiate => {
                    if let Some(path) = peer.fallback.take() {
                        let silent = peer.shared.update(|snapshot| snapshot.endpoint.replace(*path));
                        peer.fallback = silent.map(Box::new);
                    }
                    if !peer.was_heard_recently(now) {
                        self.on_departure(tunnel);
                    }
                    self.forget_source(tunnel);
                    self.queue_initiation(tunnel, now);
                }
                Due::Reconnect => self.queue_initiation(tunnel, now),
                Due::GiveUp => {
                    let lost = peer.shared.lock().staged.clear();
                    self.count_unsent(tunnel, lost);
                }
                Due::Keepalive => self.stage_keepalive(tunnel),
                Due::Wipe => self.wipe(tunnel),
            }
        }
        self.reschedule(tunnel, now);
    }

    fn send_keepalive(&mut self, tunnel: TunnelId, now: Time) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel).filter(|it| self.up && !it.is_disabled) else {
            return;
        };
        peer.timers.on_keepalive_staged(&peer.shared.activity, now);
        self.stage_keepalive(tunnel);
    }

    /// Stages an empty packet, unless others wait that serve as well. Without a session, this starts a handshake.
    fn stage_keepalive(&mut self, tunnel: TunnelId) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        let mut state = peer.shared.lock();
        if self.identity.is_none() || state.snapshot.endpoint.is_none() {
            return;
        }
        if state.staged.is_empty() {
            state.staged.push(&[], 0, None, &self.budget);
        }
        drop(state);
        self.command(Command::Flush(tunnel));
    }

    fn wipe(&mut self, tunnel: TunnelId) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        let lost = peer.wipe();
        self.count_unsent(tunnel, lost);
        self.on_departure(tunnel);
        self.changed.insert(tunnel);
        // The workers' snapshots hold the last references to the keys, and a flush replaces those.
        self.command(Command::Flush(tunnel));
    }
}

impl ControlPlane for WireGuardControl {
    type Data = WireGuardData;

    fn on_message(&mut self, now: Now, message: HandshakeMessage, is_overloaded: bool) {
        if is_overloaded {
            self.under_load_until = now.time + UNDER_LOAD_TIME;
        }
        if let Err(reason) = self.receive(now, &message) {
            self.drops.add(reason, 1);
            if reason == DropReason::BadMac1 {
                self.unknown_senders.wrong_mac1 = Some(UnknownSender { path: message.path, seen: now.wall });
            }
            if let Some(tap) = &self.tap {
                tap.see(Layer::Outer(message.path), Disposition::Dropped(reason), message.body.as_bytes());
            }
        }
    }

    fn on_event(&mut self, now: Now, event: Event) {
        let (tunnel, kind) = match event {
            Event::Peer(tunnel, kind) => (tunnel, kind),
            Event::StrayData(path) => return self.on_stray_data(*path, now.time).unwrap_or(()),
        };
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        match kind {
            EventKind::TimerStarted => {}
            // A worker may have read the peer's last packet just before it was disabled.
            EventKind::Heard if peer.is_disabled => {}
            EventKind::Heard => self.on_arrival(tunnel, now),
            EventKind::Roamed => {
                self.changed.insert(tunnel);
                self.recognise_endpoint(tunnel, now.time);
            }
            EventKind::Confirmed(index) => {
                if peer.has_index(index) {
                    peer.on_handshake_complete(now.wall);
                    self.changed.insert(tunnel);
                }
                // Another worker may have staged packets that waited for this session.
                if !peer.shared.lock().staged.is_empty() {
                    self.command(Command::Flush(tunnel));
                }
            }
            EventKind::HandshakeRequest if peer.is_disabled => {
                peer.shared.activity.on_handshake_request(now.time);
                let refused = peer.shared.lock().staged.clear();
                self.drops.add(DropReason::PeerDisabled, refused);
                self.tunnel_drops.add(tunnel, DropReason::PeerDisabled, refused);
            }
            EventKind::HandshakeRequest => {
                peer.shared.activity.on_handshake_request(now.time);
                // The first real packet must be able to ask again at once, which raises the priority.
                if Priority::of(peer, now.time) == Priority::Low {
                    peer.shared.activity.reset_request_gap();
                }
                peer.timers.reset_retries();
                // Leave a pending handshake to the retry timer, which alone gives up a silent endpoint or source
                // address. Under steady traffic a request would always come before the timer, which has jitter.
                if peer.pending.is_none() || !peer.timers.will_retry() {
                    self.queue_initiation(tunnel, now.time);
                }
            }
        }
        self.reschedule(tunnel, now.time);
    }

    fn next_deadline(&self) -> Option<Time> {
        let next_timer = self.schedule.first().map(|(deadline, _)| *deadline);
        if self.initiations.is_empty() { next_timer } else { Some(Time::default()) }
    }

    fn on_deadline(&mut self, now: Now) {
        for _ in 0..TIMERS_PER_INITIATION {
            match self.schedule.first() {
                Some(&(deadline, tunnel)) if deadline <= now.time => self.run_timers(tunnel, now.time),
                _ => break,
            }
        }
        self.send_next_initiation(now);
    }

    fn outputs(&mut self) -> &mut Vec<ControlOutput<Command>> {
        &mut self.outputs
    }

    fn take_tunnel_drops(&mut self) -> TunnelDrops {
        std::mem::take(&mut self.tunnel_drops)
    }
}
