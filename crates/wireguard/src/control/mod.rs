//! The control plane: one device's peers, handshakes and timers.

mod configure;
mod cookie;
mod entropy;
mod handshake;
mod indices;
mod memory;
mod noise;
mod peer;
mod primitives;
mod rate_limit;
mod sources;
mod status;
mod timers;
mod timestamp;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use lanegate_packet::tap::{Disposition, Layer, Tap};
use lanegate_packet::tunnel::{ControlOutput, ControlPlane, TunnelId};
use lanegate_packet::{DropReason, Drops, Now, Time};

use self::cookie::Doorkeeper;
pub use self::entropy::Entropy;
pub(crate) use self::indices::IndexTable;
pub use self::memory::{SavedPeer, Timestamps};
use self::noise::Identity;
use self::peer::Peer;
use self::rate_limit::RateLimiter;
use self::sources::Sources;
pub use self::status::{HandshakeFailure, PeerStatus, Stranger, Strangers};
use self::timers::Due;
use crate::data::{Change, Command, Event, Fact, WireGuardData};
use crate::key::PublicKey;
use crate::message::HandshakeMessage;
use crate::staged::Budget;

pub struct WireGuardControl {
    identity: Option<(Identity, Doorkeeper)>,
    up: bool,
    peers: Vec<Option<Box<Peer>>>,
    by_key: HashMap<PublicKey, TunnelId>,
    indices: IndexTable,
    /// At most one entry for each peer: the next time to look at its timers.
    schedule: BTreeSet<(Time, TunnelId)>,
    under_load_until: Time,
    limiter: RateLimiter,
    budget: Budget,
    entropy: Entropy,
    outputs: Vec<ControlOutput<Command>>,
    drops: Drops,
    sources: Sources,
    /// The peers that the operator has yet to hear about.
    changed: BTreeSet<TunnelId>,
    strangers: Strangers,
    /// Sees the handshake messages that are refused.
    pub tap: Option<Arc<dyn Tap>>,
}

fn peer_mut(peers: &mut [Option<Box<Peer>>], tunnel: TunnelId) -> Option<&mut Peer> {
    peers.get_mut(tunnel.index())?.as_deref_mut()
}

impl WireGuardControl {
    /// The data plane must get every command that the device puts out.
    pub fn new(entropy: Entropy) -> (Self, WireGuardData) {
        let device = Self {
            identity: None,
            up: false,
            peers: Vec::new(),
            by_key: HashMap::new(),
            indices: IndexTable::for_peers(0),
            schedule: BTreeSet::new(),
            under_load_until: Time::default(),
            limiter: RateLimiter::default(),
            budget: Budget::default(),
            entropy,
            outputs: Vec::new(),
            drops: Drops::default(),
            sources: Sources::default(),
            changed: BTreeSet::new(),
            strangers: Strangers::default(),
            tap: None,
        };
        let transport = WireGuardData::new(device.indices.clone(), device.budget.clone());
        (device, transport)
    }

    pub fn drops(&self) -> &Drops {
        &self.drops
    }

    fn command(&mut self, change: Change) {
        self.outputs.push(ControlOutput::Command(Command(change)));
    }

    fn reschedule(&mut self, tunnel: TunnelId, now: Time) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        let deadline = peer.timers.next_deadline(&peer.link.activity, now).filter(|_| self.up);
        if let Some(old) = std::mem::replace(&mut peer.scheduled, deadline) {
            self.schedule.remove(&(old, tunnel));
        }
        self.schedule.extend(deadline.map(|deadline| (deadline, tunnel)));
    }

    fn send_keepalive(&mut self, tunnel: TunnelId, now: Time) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel).filter(|_| self.up) else { return };
        peer.timers.on_keepalive_staged(&peer.link.activity, now);
        self.stage_keepalive(tunnel);
    }

    /// Whatever is staged serves as well as an empty packet. Without a key, this starts a handshake.
    fn stage_keepalive(&mut self, tunnel: TunnelId) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        let mut state = peer.link.lock();
        if self.identity.is_none() || state.snapshot.endpoint.is_none() {
            return;
        }
        if state.staged.is_empty() {
            state.staged.push(&[], 0, None, &self.budget);
        }
        drop(state);
        self.command(Change::Flush(tunnel));
    }

    fn wipe(&mut self, tunnel: TunnelId) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        self.drops.add(DropReason::NoSession, peer.wipe());
        self.changed.insert(tunnel);
        // The packet threads' snapshots hold the last references to the keys.
        self.command(Change::Flush(tunnel));
    }
}

impl ControlPlane for WireGuardControl {
    type Data = WireGuardData;

    fn on_message(&mut self, now: Now, message: HandshakeMessage, crowded: bool) {
        if let Err(reason) = self.receive(now, &message, crowded) {
            self.drops.add(reason, 1);
            if reason == DropReason::BadMac1 {
                self.strangers.misaddressed = Some(Stranger { path: message.path, seen: now.wall });
            }
            if let Some(tap) = &self.tap {
                tap.see(Layer::Outer(message.path), Disposition::Dropped(reason), message.body.as_bytes());
            }
        }
    }

    fn on_event(&mut self, now: Now, Event { tunnel, fact }: Event) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        match fact {
            Fact::TimerStarted => {}
            Fact::Roamed => drop(self.changed.insert(tunnel)),
            Fact::Confirmed(index) => {
                if peer.indices().any(|held| held == index) {
                    peer.on_handshake_complete(now.wall);
                    self.changed.insert(tunnel);
                }
                // Another data plane may have packets that waited for this key.
                if !peer.link.lock().staged.is_empty() {
                    self.command(Change::Flush(tunnel));
                }
            }
            Fact::WantsHandshake => {
                peer.link.activity.on_wish_heard(now.time);
                peer.timers.on_handshake_wanted();
                // Only a retry gives up a silent path. Steady traffic would always beat its jitter.
                if peer.pending.is_none() || !peer.timers.will_retry() {
                    self.initiate(tunnel, now);
                }
            }
        }
        self.reschedule(tunnel, now.time);
    }

    fn next_deadline(&self) -> Option<Time> {
        self.schedule.first().map(|(deadline, _)| *deadline)
    }

    fn on_deadline(&mut self, now: Now) {
        let Some(&(_, tunnel)) = self.schedule.first().filter(|(deadline, _)| *deadline <= now.time) else {
            return;
        };
        while let Some(peer) = peer_mut(&mut self.peers, tunnel)
            && let Some(due) = peer.timers.pop_due(&peer.link.activity, now.time)
        {
            match due {
                Due::Initiate => {
                    if let Some(path) = peer.fallback.take() {
                        peer.fallback =
                            peer.link.update(|shared| shared.endpoint.replace(*path)).map(Box::new);
                    }
                    self.forget_source(tunnel);
                    self.initiate(tunnel, now);
                }
                Due::Call => drop(self.initiate(tunnel, now)),
                Due::GiveUp => self.drops.add(DropReason::NoSession, peer.link.lock().staged.clear()),
                Due::Keepalive => self.stage_keepalive(tunnel),
                Due::Wipe => self.wipe(tunnel),
            }
        }
        self.reschedule(tunnel, now.time);
    }

    fn outputs(&mut self) -> &mut Vec<ControlOutput<Command>> {
        &mut self.outputs
    }
}
