//! The gateway's keys and peers as `wg` sees them. The model turns an [`Update`] into edits of the tunnel registry and
//! changes for the packet process, and makes none where nothing differs.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ipnet::IpNet;
use jiff::Timestamp;
use lanegate_dataplane::messages;
use lanegate_dataplane::wireguard::Change;
use lanegate_packet::Path;
use lanegate_packet::tunnel::TunnelId;
use lanegate_wireguard::{PublicKey, SecretKey};

use crate::config::{MAX_PEERS, MAX_PREFIXES, PeerState};
use crate::tunnels::{TunnelSettings, Tunnels};

pub type PeerSettings = HashMap<PublicKey, Arc<TunnelSettings>>;
type Changes = Vec<messages::Change>;

/// A request to change the keys and peers, from `wg set` or from the file. `None` leaves a value as it is.
#[derive(Debug, Default, PartialEq)]
pub struct Update {
    pub private_key: Option<SecretKey>,
    pub listen_port: Option<u16>,
    pub fwmark: Option<u32>,
    pub replace_peers: bool,
    pub peers: Vec<PeerUpdate>,
    /// Each peer's name, configured endpoint and policy. Only the file gives these; `wg set` leaves them as they are.
    pub settings: Option<PeerSettings>,
    /// The time by which to judge which peers have expired.
    pub now: Option<Timestamp>,
}

#[derive(Debug, PartialEq)]
pub struct PeerUpdate {
    pub public_key: PublicKey,
    pub remove: bool,
    pub update_only: bool,
    pub preshared_key: Option<SecretKey>,
    pub endpoint: Option<Path>,
    pub persistent_keepalive: Option<u16>,
    pub replace_prefixes: bool,
    pub prefixes: Vec<PrefixUpdate>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PrefixUpdate {
    Add(IpNet),
    Remove(IpNet),
}

impl PeerUpdate {
    pub fn new(public_key: PublicKey) -> Self {
        Self {
            public_key,
            remove: false,
            update_only: false,
            preshared_key: None,
            endpoint: None,
            persistent_keepalive: None,
            replace_prefixes: false,
            prefixes: Vec::new(),
        }
    }
}

#[derive(Clone)]
pub struct Peer {
    pub(super) public_key: PublicKey,
    pub(super) preshared_key: SecretKey,
    pub(super) persistent_keepalive: u16,
    /// The file or `wg` has given the peer an endpoint.
    pub(super) has_endpoint: bool,
    /// What the packet process has been told. An expired peer is disabled there too.
    is_disabled: bool,
}

impl Peer {
    fn follow_state(
        &mut self,
        tunnel: TunnelId,
        now: Timestamp,
        tunnels: &mut Tunnels,
        changes: &mut Changes,
    ) {
        let is_disabled = tunnels.settings(tunnel).state(now) != PeerState::Enabled;
        if std::mem::replace(&mut self.is_disabled, is_disabled) != is_disabled {
            changes.push(Change::Disabled(tunnel, is_disabled).into());
            is_disabled.then(|| tunnels.note_disabled(tunnel));
        }
    }
}

#[derive(Default)]
pub struct Model {
    pub(super) private_key: SecretKey,
    pub(super) public_key: Option<PublicKey>,
    /// The public key for which the peers' handshake timestamps count. It stays while the gateway has no key, as
    /// `wg syncconf` removes a key that its file lacks, and a script may then set the same one again.
    pub last_public_key: Option<PublicKey>,
    pub(super) peers: HashMap<TunnelId, Peer>,
    pub by_key: HashMap<PublicKey, TunnelId>,
    /// The file's settings for each peer, running or not, so that a peer that `wg` adds again gets its policy back.
    settings: PeerSettings,
    /// The time by which the peers' states were last judged.
    pub judged_at: Timestamp,
    /// Each `Expires` among `settings`, sorted by time.
    expiries: Vec<(Timestamp, PublicKey)>,
}

impl Model {
    pub fn has_expiries(&self) -> bool {
        !self.expiries.is_empty()
    }

    fn expired_by(&self, time: Timestamp) -> usize {
        self.expiries.partition_point(|(at, _)| *at <= time)
    }

    pub fn next_expiry(&self) -> Option<Timestamp> {
        self.expiries.get(self.expired_by(self.judged_at)).map(|(at, _)| *at)
    }

    /// Whether a peer has expired since the last update, or the clock has been set back to before an expiry.
    pub fn is_outdated(&self, now: Timestamp) -> bool {
        self.expired_by(now) != self.expired_by(self.judged_at)
    }

    /// A peer's preshared key and its keepalive interval.
    pub fn session_settings(&self, tunnel: TunnelId) -> Option<(SecretKey, u16)> {
        self.peers.get(&tunnel).map(|peer| (peer.preshared_key.clone(), peer.persistent_keepalive))
    }

    /// The gateway's public key as text, if it has a private key.
    pub fn own_identity(&self) -> Option<String> {
        self.public_key.map(|key| key.to_string())
    }

    /// The text by which users know a tunnel's far end: its public key.
    pub fn identity(&self, tunnel: TunnelId) -> Option<String> {
        self.peers.get(&tunnel).map(|peer| peer.public_key.to_string())
    }

    /// The inverse of [`Self::identity`].
    pub fn find(&self, identity: &str) -> Option<TunnelId> {
        self.by_key.get(&identity.parse().ok()?).copied()
    }

    /// A peer's `Endpoint` in the file, as text.
    pub(super) fn configured_endpoint(&self, key: &PublicKey) -> Option<String> {
        self.settings.get(key)?.endpoint.as_ref().map(ToString::to_string)
    }

    /// Whether the gateway would be within its limits after the update.
    pub fn has_room_for(&self, update: &Update, tunnels: &Tunnels) -> bool {
        let others = tunnels.len() - self.peers.len();
        let (mut peers, mut prefixes) =
            if update.replace_peers { (others, 0) } else { (tunnels.len(), tunnels.all_prefixes().len()) };
        let mut cleared = HashSet::new();
        for block in &update.peers {
            let existing = self.by_key.get(&block.public_key).filter(|_| !update.replace_peers);
            if let Some(tunnel) =
                existing.filter(|it| (block.remove || block.replace_prefixes) && cleared.insert(*it))
            {
                prefixes -= tunnels.prefixes_of(*tunnel).count();
                peers -= usize::from(block.remove);
            } else if !block.remove && existing.is_none_or(|tunnel| cleared.contains(tunnel)) {
                peers += 1;
            }
            prefixes += block.prefixes.iter().filter(|it| matches!(it, PrefixUpdate::Add(_))).count();
        }
        peers <= MAX_PEERS && prefixes <= MAX_PREFIXES
    }

    /// Applies all of the update but its UDP port and mark, which belong to the underlay.
    pub fn apply(&mut self, update: Update, tunnels: &mut Tunnels, changes: &mut Changes) {
        let earlier = self.judged_at;
        self.judged_at = update.now.unwrap_or(earlier);
        if let Some(settings) = update.settings {
            for (tunnel, peer) in &mut self.peers {
                tunnels.configure(*tunnel, settings.get(&peer.public_key).cloned());
                peer.follow_state(*tunnel, self.judged_at, tunnels, changes);
            }
            self.expiries = settings.iter().filter_map(|(key, it)| Some((it.expires?.at, *key))).collect();
            self.expiries.sort_unstable_by_key(|(at, _)| *at);
            (self.settings, tunnels.edits.may_affect_all) = (settings, true);
        } else {
            let [from, to] =
                [earlier.min(self.judged_at), earlier.max(self.judged_at)].map(|it| self.expired_by(it));
            for tunnel in self.expiries[from..to].iter().filter_map(|(_, key)| self.by_key.get(key)) {
                self.peers
                    .entry(*tunnel)
                    .and_modify(|it| it.follow_state(*tunnel, self.judged_at, tunnels, changes));
            }
        }
        if let Some(key) = update.private_key.map(SecretKey::clamped).filter(|key| *key != self.private_key) {
            self.public_key = key.public_key();
            if let Some(own) = self.public_key {
                self.remove_peer(&own, tunnels, changes);
                if self.last_public_key.replace(own).is_some_and(|last| last != own) {
                    changes.push(Change::ForgetTimestamps.into());
                }
            }
            self.private_key = key.clone();
            changes.push(Change::PrivateKey(key).into());
        }
        let replaced = if update.replace_peers { self.by_key.clone() } else { HashMap::new() };
        replaced.keys().for_each(|key| self.remove_peer(key, tunnels, changes));
        update.peers.into_iter().for_each(|block| self.update_peer(block, tunnels, changes));
        let successors = replaced.iter().map(|(key, tunnel)| (*tunnel, self.by_key.get(key).copied()));
        tunnels.edits.successors.extend(successors);
    }

    fn update_peer(&mut self, block: PeerUpdate, tunnels: &mut Tunnels, changes: &mut Changes) {
        if block.remove {
            return self.remove_peer(&block.public_key, tunnels, changes);
        }
        let tunnel = match self.by_key.get(&block.public_key) {
            Some(tunnel) => *tunnel,
            None if block.update_only || self.public_key == Some(block.public_key) => return,
            None => self.add_peer(block.public_key, tunnels, changes),
        };
        let Some(peer) = self.peers.get_mut(&tunnel) else { return };
        if let Some(key) = block.preshared_key.filter(|key| *key != peer.preshared_key) {
            peer.preshared_key = key.clone();
            changes.push(Change::PresharedKey(tunnel, key).into());
        }
        peer.has_endpoint |= block.endpoint.is_some();
        changes.extend(block.endpoint.map(|path| Change::Endpoint(tunnel, path).into()));
        if let Some(seconds) = block.persistent_keepalive.filter(|it| *it != peer.persistent_keepalive) {
            peer.persistent_keepalive = seconds;
            changes.push(Change::Keepalive(tunnel, seconds).into());
        }
        if block.replace_prefixes {
            tunnels.clear_prefixes(tunnel);
        }
        for change in block.prefixes {
            match change {
                PrefixUpdate::Add(prefix) => tunnels.set_owner(prefix.trunc(), Some(tunnel)),
                PrefixUpdate::Remove(prefix) if tunnels.owner(&prefix.trunc()) == Some(tunnel) => {
                    tunnels.set_owner(prefix.trunc(), None);
                }
                PrefixUpdate::Remove(_) => {}
            }
        }
    }

    fn add_peer(&mut self, public_key: PublicKey, tunnels: &mut Tunnels, changes: &mut Changes) -> TunnelId {
        let tunnel = tunnels.add();
        tunnels.configure(tunnel, self.settings.get(&public_key).cloned());
        let mut peer = Peer {
            public_key,
            preshared_key: SecretKey::default(),
            persistent_keepalive: 0,
            has_endpoint: false,
            is_disabled: false,
        };
        changes.push(Change::AddPeer(tunnel, public_key).into());
        peer.follow_state(tunnel, self.judged_at, tunnels, changes);
        self.peers.insert(tunnel, peer);
        self.by_key.insert(public_key, tunnel);
        tunnel
    }

    fn remove_peer(&mut self, key: &PublicKey, tunnels: &mut Tunnels, changes: &mut Changes) {
        let Some(tunnel) = self.by_key.remove(key) else { return };
        self.peers.remove(&tunnel);
        tunnels.remove(tunnel);
        changes.push(Change::RemovePeer(tunnel).into());
    }

    /// The part of an update that gives a tunnel another endpoint.
    pub fn endpoint_update(&self, tunnel: TunnelId, path: Path) -> Option<PeerUpdate> {
        Some(PeerUpdate { endpoint: Some(path), ..PeerUpdate::new(self.peers.get(&tunnel)?.public_key) })
    }
}

#[cfg(test)]
mod tests {
    use lanegate_dataplane::messages::Change::{Router, WireGuard};
    use lanegate_router::RouterChange;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn block() -> impl Strategy<Value = PeerUpdate> {
        let prefix = (0u8..4, 30u8..=32, any::<bool>()).prop_map(|(host, len, is_added)| {
            let prefix = IpNet::new([10, 0, 0, host].into(), len).unwrap();
            if is_added { PrefixUpdate::Add(prefix) } else { PrefixUpdate::Remove(prefix) }
        });
        (0u8..4, 0u8..8, vec(prefix, 0..5)).prop_map(|(key, kind, prefixes)| PeerUpdate {
            remove: kind == 0,
            update_only: kind == 1,
            replace_prefixes: kind > 4,
            prefixes,
            ..PeerUpdate::new(PublicKey([key; 32]))
        })
    }

    type Listing = Vec<(PublicKey, Vec<IpNet>)>;

    /// The rules of the control socket, applied to simple lists.
    fn obey(listing: &mut Listing, block: &PeerUpdate) {
        listing.retain(|(key, _)| !block.remove || *key != block.public_key);
        if !block.remove && !block.update_only && listing.iter().all(|(key, _)| *key != block.public_key) {
            listing.push((block.public_key, Vec::new()));
        }
        let Some(at) = listing.iter().position(|(key, _)| *key == block.public_key) else { return };
        listing[at].1.retain(|_| !block.replace_prefixes);
        for change in &block.prefixes {
            match change {
                PrefixUpdate::Remove(prefix) => listing[at].1.retain(|it| *it != prefix.trunc()),
                PrefixUpdate::Add(prefix) => {
                    listing.iter_mut().for_each(|(_, prefixes)| prefixes.retain(|it| *it != prefix.trunc()));
                    listing[at].1.push(prefix.trunc());
                }
            }
        }
    }

    proptest! {
        #[test]
        fn the_model_and_its_changes_follow_the_rules(updates in vec((0u8..8, vec(block(), 0..6)), 0..12)) {
            let (mut model, mut tunnels, mut expected) = (Model::default(), Tunnels::default(), Listing::new());
            let (mut keys, mut routes) = (HashMap::new(), HashMap::new());
            for (kind, peers) in updates {
                expected.retain(|_| kind != 0);
                peers.iter().for_each(|block| obey(&mut expected, block));
                let update = Update { replace_peers: kind == 0, peers, ..Update::default() };
                prop_assert!(model.has_room_for(&update, &tunnels));
                let mut changes = Vec::new();
                model.apply(update, &mut tunnels, &mut changes);
                let edits = std::mem::take(&mut tunnels.edits);
                for change in changes.into_iter().chain(tunnels.router_changes(&edits).map(Router)) {
                    match change {
                        WireGuard(Change::AddPeer(tunnel, key)) => prop_assert!(keys.insert(tunnel, key).is_none()),
                        WireGuard(Change::RemovePeer(tunnel)) => prop_assert!(keys.remove(&tunnel).is_some()),
                        Router(RouterChange::Allow(prefix, tunnel)) => {
                            prop_assert_ne!(routes.insert(prefix, tunnel), Some(tunnel));
                        }
                        Router(RouterChange::Disallow(prefix)) => prop_assert!(routes.remove(&prefix).is_some()),
                        other => prop_assert!(false, "{other:?}"),
                    }
                }
                let listed = |it| (model.peers[&it].public_key, tunnels.prefixes_of(it).collect());
                let listed = tunnels.ids().into_iter().map(listed);
                prop_assert_eq!(&listed.collect::<Listing>(), &expected);
                let routed: HashMap<_, _> = routes.iter().map(|(prefix, tunnel)| (*prefix, keys[tunnel])).collect();
                prop_assert_eq!(routed, expected.iter().flat_map(|(key, all)| all.iter().map(|it| (*it, *key))).collect());
            }
        }
    }

    #[test]
    fn an_update_beyond_the_limits_finds_no_room() {
        let prefixes = vec![PrefixUpdate::Add("10.0.0.0/8".parse().unwrap()); MAX_PREFIXES + 1];
        let peers = vec![PeerUpdate { prefixes, ..PeerUpdate::new(PublicKey([1; 32])) }];
        assert!(!Model::default().has_room_for(&Update { peers, ..Update::default() }, &Tunnels::default()));
    }
}
