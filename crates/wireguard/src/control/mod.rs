//! The control plane: one device's peers, handshakes and timers.

mod configure;
mod cookie;
mod entropy;
mod handshake;
mod indices;
mod noise;
mod peer;
mod primitives;
mod rate_limit;
mod timers;
mod timestamp;

use std::collections::{BTreeSet, HashMap};

use lanegate_packet::tunnel::{ControlPlane, Output, TunnelId};
use lanegate_packet::{DropReason, Drops, Now, Time};

use self::cookie::Doorkeeper;
pub use self::entropy::Entropy;
pub(crate) use self::indices::IndexTable;
use self::noise::Identity;
use self::peer::Peer;
pub use self::peer::PeerStatus;
use self::rate_limit::RateLimiter;
use self::timers::Due;
use crate::data::{Change, Command, Fact, Signal, Transport};
use crate::key::PublicKey;
use crate::message::HandshakeMessage;
use crate::staged::Budget;

pub struct Device {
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
    outputs: Vec<Output<Command>>,
    drops: Drops,
}

fn peer_mut(peers: &mut [Option<Box<Peer>>], tunnel: TunnelId) -> Option<&mut Peer> {
    peers.get_mut(tunnel.index())?.as_deref_mut()
}

impl Device {
    /// The data plane must get every command that the device puts out.
    pub fn new(entropy: Entropy) -> (Self, Transport) {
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
        };
        let transport = Transport::new(device.indices.clone(), device.budget.clone());
        (device, transport)
    }

    pub fn status(&self, tunnel: TunnelId) -> Option<PeerStatus> {
        self.peers.get(tunnel.index())?.as_deref().map(Peer::status)
    }

    pub fn drops(&self) -> &Drops {
        &self.drops
    }

    fn command(&mut self, change: Change) {
        self.outputs.push(Output::Command(Command(change)));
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
        // The packet threads' snapshots hold the last references to the keys.
        self.command(Change::Flush(tunnel));
    }
}

impl ControlPlane for Device {
    type Data = Transport;

    fn on_message(&mut self, now: Now, message: HandshakeMessage, crowded: bool) {
        if let Err(reason) = self.receive(now, &message, crowded) {
            self.drops.add(reason, 1);
        }
    }

    fn on_signal(&mut self, now: Now, Signal { tunnel, fact }: Signal) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        match fact {
            Fact::TimerStarted => {}
            Fact::Confirmed(index) => {
                if peer.indices().any(|held| held == index) {
                    peer.timers.on_handshake_complete();
                    peer.last_handshake = Some(now.wall);
                }
                // Another data plane may have packets that waited for this key.
                if !peer.link.lock().staged.is_empty() {
                    self.command(Change::Flush(tunnel));
                }
            }
            Fact::WantsHandshake => {
                peer.link.activity.on_wish_heard(now.time);
                peer.timers.on_handshake_wanted();
                self.initiate(tunnel, now);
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
                    peer.forget_source();
                    self.initiate(tunnel, now);
                }
                Due::GiveUp => self.drops.add(DropReason::NoSession, peer.link.lock().staged.clear()),
                Due::Keepalive => self.stage_keepalive(tunnel),
                Due::Wipe => self.wipe(tunnel),
            }
        }
        self.reschedule(tunnel, now.time);
    }

    fn outputs(&mut self) -> &mut Vec<Output<Command>> {
        &mut self.outputs
    }
}
