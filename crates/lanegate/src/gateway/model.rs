//! The device's keys, peers and prefixes as `wg` sees them. It turns an update into the changes that the
//! packet process needs, and into none where nothing differs.

use std::collections::{BTreeMap, HashMap, HashSet};

use ipnet::IpNet;
use lanegate_packet::tunnel::TunnelId;
use lanegate_wireguard::{PublicKey, SecretKey};

use super::update::{PeerUpdate, PrefixUpdate, Update};
use crate::config::{MAX_PEERS, MAX_PREFIXES};
use crate::packet_process::protocol::Change;

#[derive(Clone)]
pub struct Peer {
    pub tunnel: TunnelId,
    pub public_key: PublicKey,
    pub preshared_key: SecretKey,
    pub persistent_keepalive: u16,
    created: u64,
}

#[derive(Default)]
pub struct Model {
    pub private_key: SecretKey,
    pub public_key: Option<PublicKey>,
    peers: Vec<Option<Peer>>,
    free_tunnels: Vec<TunnelId>,
    by_key: HashMap<PublicKey, TunnelId>,
    /// Each prefix's place in `prefixes`.
    owners: HashMap<IpNet, (TunnelId, u64)>,
    /// By peer, then by age.
    prefixes: BTreeMap<(TunnelId, u64), IpNet>,
    /// Rises with each peer and prefix added, to keep their order.
    serial: u64,
}

/// What one update has done so far.
#[derive(Default)]
struct Log {
    changes: Vec<Change>,
    /// The owner that each touched prefix had before.
    earlier_owners: HashMap<IpNet, Option<TunnelId>>,
}

impl Model {
    pub fn peer(&self, key: &PublicKey) -> Option<&Peer> {
        self.peers[self.by_key.get(key)?.index()].as_ref()
    }

    pub fn peer_at(&self, tunnel: TunnelId) -> Option<&Peer> {
        self.peers.get(tunnel.index())?.as_ref()
    }

    /// In the order of their creation.
    pub fn peers(&self) -> Vec<&Peer> {
        let mut peers: Vec<_> = self.peers.iter().flatten().collect();
        peers.sort_unstable_by_key(|peer| peer.created);
        peers
    }

    pub fn prefixes_of(&self, tunnel: TunnelId) -> impl Iterator<Item = IpNet> {
        self.prefixes.range((tunnel, 0)..=(tunnel, u64::MAX)).map(|(_, prefix)| *prefix)
    }

    pub fn all_prefixes(&self) -> impl Iterator<Item = IpNet> {
        self.prefixes.values().copied()
    }

    /// Counts what the update adds and what it clears, without doing either.
    pub fn has_room_for(&self, update: &Update) -> bool {
        let (mut peers, mut prefixes) =
            if update.replace_peers { (0, 0) } else { (self.by_key.len(), self.owners.len()) };
        let mut cleared = HashSet::new();
        for block in &update.peers {
            let existing = self.peer(&block.public_key).filter(|_| !update.replace_peers);
            if let Some(peer) =
                existing.filter(|it| (block.remove || block.replace_prefixes) && cleared.insert(it.tunnel))
            {
                prefixes -= self.prefixes_of(peer.tunnel).count();
                peers -= usize::from(block.remove);
            } else if !block.remove && existing.is_none_or(|peer| cleared.contains(&peer.tunnel)) {
                peers += 1;
            }
            prefixes += block.prefixes.iter().filter(|it| matches!(it, PrefixUpdate::Add(_))).count();
        }
        peers <= MAX_PEERS && prefixes <= MAX_PREFIXES
    }

    /// The port and the mark are not the model's.
    pub fn apply(&mut self, update: Update) -> Vec<Change> {
        let mut log = Log::default();
        if let Some(key) = update.private_key.map(SecretKey::clamped).filter(|key| *key != self.private_key) {
            self.public_key = key.public_key();
            if let Some(own) = self.public_key {
                self.remove_peer(&own, &mut log);
            }
            self.private_key = key.clone();
            log.changes.push(Change::PrivateKey(key));
        }
        if update.replace_peers {
            let keys: Vec<_> = self.by_key.keys().copied().collect();
            keys.iter().for_each(|key| self.remove_peer(key, &mut log));
        }
        update.peers.into_iter().for_each(|block| self.update_peer(block, &mut log));

        for (prefix, earlier) in log.earlier_owners {
            log.changes.extend(match self.owner(&prefix) {
                owner if owner == earlier => None,
                Some(tunnel) => Some(Change::Router(lanegate_router::RouterChange::Allow(prefix, tunnel))),
                None => Some(Change::Router(lanegate_router::RouterChange::Disallow(prefix))),
            });
        }
        log.changes
    }

    fn update_peer(&mut self, block: PeerUpdate, log: &mut Log) {
        if block.remove {
            return self.remove_peer(&block.public_key, log);
        }
        let tunnel = match self.by_key.get(&block.public_key) {
            Some(tunnel) => *tunnel,
            None if block.update_only || self.public_key == Some(block.public_key) => return,
            None => self.add_peer(block.public_key, log),
        };
        let Some(peer) = &mut self.peers[tunnel.index()] else { return };
        if let Some(key) = block.preshared_key.filter(|key| *key != peer.preshared_key) {
            peer.preshared_key = key.clone();
            log.changes.push(Change::PresharedKey(tunnel, key));
        }
        log.changes.extend(block.endpoint.map(|path| Change::Endpoint(tunnel, path)));
        if let Some(seconds) =
            block.persistent_keepalive.filter(|seconds| *seconds != peer.persistent_keepalive)
        {
            peer.persistent_keepalive = seconds;
            log.changes.push(Change::Keepalive(tunnel, seconds));
        }
        if block.replace_prefixes {
            self.clear_prefixes(tunnel, log);
        }
        for change in block.prefixes {
            match change {
                PrefixUpdate::Add(prefix) => self.set_owner(prefix.trunc(), Some(tunnel), log),
                PrefixUpdate::Remove(prefix) if self.owner(&prefix.trunc()) == Some(tunnel) => {
                    self.set_owner(prefix.trunc(), None, log);
                }
                PrefixUpdate::Remove(_) => {}
            }
        }
    }

    fn add_peer(&mut self, public_key: PublicKey, log: &mut Log) -> TunnelId {
        let tunnel = self.free_tunnels.pop().unwrap_or_else(|| {
            self.peers.push(None);
            TunnelId(self.peers.len() as u32 - 1)
        });
        self.serial += 1;
        let (preshared_key, created) = (SecretKey::default(), self.serial);
        self.peers[tunnel.index()] =
            Some(Peer { tunnel, public_key, preshared_key, persistent_keepalive: 0, created });
        self.by_key.insert(public_key, tunnel);
        log.changes.push(Change::AddPeer(tunnel, public_key));
        tunnel
    }

    fn remove_peer(&mut self, key: &PublicKey, log: &mut Log) {
        let Some(tunnel) = self.by_key.remove(key) else { return };
        self.clear_prefixes(tunnel, log);
        self.peers[tunnel.index()] = None;
        self.free_tunnels.push(tunnel);
        log.changes.push(Change::RemovePeer(tunnel));
    }

    fn clear_prefixes(&mut self, tunnel: TunnelId, log: &mut Log) {
        let prefixes: Vec<_> = self.prefixes_of(tunnel).collect();
        prefixes.into_iter().for_each(|prefix| self.set_owner(prefix, None, log));
    }

    fn owner(&self, prefix: &IpNet) -> Option<TunnelId> {
        self.owners.get(prefix).map(|(tunnel, _)| *tunnel)
    }

    fn set_owner(&mut self, prefix: IpNet, owner: Option<TunnelId>, log: &mut Log) {
        let earlier = self.owners.remove(&prefix);
        log.earlier_owners.entry(prefix).or_insert(earlier.map(|(tunnel, _)| tunnel));
        if let Some(place) = earlier {
            self.prefixes.remove(&place);
        }
        if let Some(tunnel) = owner {
            self.serial += 1;
            self.owners.insert(prefix, (tunnel, self.serial));
            self.prefixes.insert((tunnel, self.serial), prefix);
        }
    }
}

#[cfg(test)]
mod tests {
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

    /// The rules of the control socket, on plain lists.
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
            let (mut model, mut expected) = (Model::default(), Listing::new());
            let (mut keys, mut routes) = (HashMap::new(), HashMap::new());
            for (kind, peers) in updates {
                expected.retain(|_| kind != 0);
                peers.iter().for_each(|block| obey(&mut expected, block));
                let update = Update { replace_peers: kind == 0, peers, ..Update::default() };
                prop_assert!(model.has_room_for(&update));
                for change in model.apply(update) {
                    match change {
                        Change::AddPeer(tunnel, key) => prop_assert!(keys.insert(tunnel, key).is_none()),
                        Change::RemovePeer(tunnel) => prop_assert!(keys.remove(&tunnel).is_some()),
                        Change::Router(lanegate_router::RouterChange::Allow(prefix, tunnel)) => {
                            prop_assert_ne!(routes.insert(prefix, tunnel), Some(tunnel));
                        }
                        Change::Router(lanegate_router::RouterChange::Disallow(prefix)) => prop_assert!(routes.remove(&prefix).is_some()),
                        other => prop_assert!(false, "{other:?}"),
                    }
                }
                let listed = model.peers().into_iter().map(|it| (it.public_key, model.prefixes_of(it.tunnel).collect()));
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
        assert!(!Model::default().has_room_for(&Update { peers, ..Update::default() }));
    }
}
