//! Changes to the configuration: the private key, the interface's state, and the peers.

use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Address, DropReason, Path, Time};

use super::cookie::CookieChecker;
use super::noise::Identity;
use super::peer::Peer;
use super::{IndexTable, WireGuardControl, peer_mut};
use crate::data::Command;
use crate::key::{PublicKey, SecretKey};

impl WireGuardControl {
    fn tunnels(&self) -> Vec<TunnelId> {
        let slots = (0..self.peers.len() as u32).map(TunnelId);
        slots.filter(|tunnel| self.peers[tunnel.index()].is_some()).collect()
    }

    /// Never inlined, so that copies of the key stay in a stack frame that the caller can wipe.
    #[inline(never)]
    pub fn set_private_key(&mut self, private: &SecretKey, now: Time) {
        let identity = Identity::new(private);
        if identity.as_ref().map(|it| it.public) == self.identity.as_ref().map(|(it, _)| it.public) {
            return;
        }
        self.identity = identity.map(|identity| {
            let checker = CookieChecker::new(&identity.public);
            (identity, checker)
        });
        self.peers.iter_mut().flatten().for_each(|peer| peer.on_new_identity());
        self.tunnels().into_iter().for_each(|tunnel| self.resume(tunnel, now));
    }

    /// Forgets the timestamps of the peers' initiations. Call it when our key is replaced: no initiation for the old
    /// key can be replayed to the new one, and whoever knew the old private key could forge any timestamp for any peer.
    pub fn forget_timestamps(&mut self) {
        self.peers.iter_mut().flatten().for_each(|peer| peer.forget_timestamps());
    }

    /// The interface starts down. Going down erases all keys but the configured ones.
    pub fn set_up(&mut self, up: bool, now: Time) {
        if std::mem::replace(&mut self.up, up) == up {
            return;
        }
        for tunnel in self.tunnels() {
            if !up {
                self.end_sessions(tunnel);
            }
            self.resume(tunnel, now);
        }
    }

    /// A disabled peer keeps its endpoint, counters and timestamps.
    pub fn set_disabled(&mut self, tunnel: TunnelId, is_disabled: bool, now: Time) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        if std::mem::replace(&mut peer.is_disabled, is_disabled) != is_disabled {
            // On enabling, this drops the packets that have come for the peer while it was disabled.
            self.end_sessions(tunnel);
            self.resume(tunnel, now);
        }
    }

    fn end_sessions(&mut self, tunnel: TunnelId) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        // The peer keeps its session, and would need 15 seconds to notice that ours is gone.
        peer.needs_handshake |= peer.shared.lock().snapshot.keypairs.iter().next().is_some();
        peer.timers.stop(&peer.shared.activity);
        self.wipe(tunnel);
    }

    /// After a change that may let us reach the peer: sends what was waiting to be sent.
    pub(super) fn resume(&mut self, tunnel: TunnelId, now: Time) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        peer.shared.activity.reset_request_gap();
        if self.up
            && self.identity.is_some()
            && !peer.is_disabled
            && std::mem::take(&mut peer.needs_handshake)
        {
            peer.timers.reconnect = Some(now);
        }
        if peer.timers.persistent_seconds > 0 || !peer.shared.lock().staged.is_empty() {
            self.send_keepalive(tunnel, now);
        }
        self.reschedule(tunnel, now);
    }

    /// The caller chooses `tunnel`, and must not give two peers the same key.
    pub fn add_peer(&mut self, tunnel: TunnelId, public: PublicKey) {
        self.remove_peer(tunnel);
        if self.peers.len() <= tunnel.index() {
            self.peers.resize_with(tunnel.index() + 1, || None);
        }
        let peer = Box::new(Peer::new(public));
        self.command(Command::SetPeer(tunnel, Some(peer.shared.clone())));
        self.peers[tunnel.index()] = Some(peer);
        self.by_key.insert(public, tunnel);
        if !self.indices.has_room_for(self.peers.len()) {
            self.grow_indices();
        }
    }

    fn grow_indices(&mut self) {
        self.indices = IndexTable::for_peers(self.peers.len());
        for (tunnel, peer) in (0..).map(TunnelId).zip(&self.peers) {
            let indices = peer.iter().flat_map(|peer| peer.indices());
            indices.for_each(|index| self.indices.assign(index, tunnel));
        }
        self.command(Command::SetIndices(self.indices.clone()));
    }

    pub fn remove_peer(&mut self, tunnel: TunnelId) {
        let Some(mut peer) = self.peers.get_mut(tunnel.index()).and_then(Option::take) else { return };
        self.drops.add(DropReason::NoSession, peer.wipe());
        self.tunnel_drops.forget(tunnel);
        self.by_key.remove(&peer.public);
        self.service.iter_mut().for_each(|service| service.forget_client(tunnel, &peer));
        if let Some(deadline) = peer.scheduled {
            self.schedule.remove(&(deadline, tunnel));
        }
        self.command(Command::SetPeer(tunnel, None));
    }

    pub fn set_preshared_key(&mut self, tunnel: TunnelId, preshared: &SecretKey) {
        if let Some(peer) = peer_mut(&mut self.peers, tunnel) {
            peer.preshared.clone_from(preshared);
        }
    }

    pub fn set_endpoint(&mut self, tunnel: TunnelId, path: Path, now: Time) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        peer.fallback = None;
        self.changed.insert(tunnel);
        if peer.shared.update(|snapshot| snapshot.endpoint.replace(self.sources.fill_in(path))).is_none() {
            self.resume(tunnel, now);
        }
    }

    pub fn set_persistent_keepalive(&mut self, tunnel: TunnelId, seconds: u16, now: Time) {
        let Some(peer) = peer_mut(&mut self.peers, tunnel) else { return };
        if std::mem::replace(&mut peer.timers.persistent_seconds, seconds) == 0 && seconds > 0 {
            self.send_keepalive(tunnel, now);
        }
        self.reschedule(tunnel, now);
    }

    /// Forgets the local address that was used towards the peer, so that it is chosen anew. A client keeps the service
    /// address, as it would roam to any other and then be tied to this node.
    pub fn forget_source(&mut self, tunnel: TunnelId) {
        let renewed = |path: Path| match self.is_client_path(&path) {
            true => Path { local: path.local, ..path.without_source() },
            false => self.sources.fill_in(path.without_source()),
        };
        if let Some(Some(peer)) = self.peers.get(tunnel.index()) {
            peer.shared.update(|snapshot| snapshot.endpoint = snapshot.endpoint.map(renewed));
        }
    }

    /// Sets the local addresses to send from, in place of those that the routes would choose.
    pub fn set_sources(&mut self, sources: Vec<Address>) {
        self.sources.0 = sources;
        self.tunnels().into_iter().for_each(|tunnel| self.forget_source(tunnel));
    }
}
