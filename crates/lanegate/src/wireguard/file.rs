//! Converts between the file's keys and `[Peer]` sections and the running model.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ipnet::IpNet;
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Path, Via};
use lanegate_wireguard::PublicKey;

use super::model::{Model, PeerSettings, PeerUpdate, PrefixUpdate, Update};
use super::uapi::Snapshot;
use crate::config::{Config, Endpoint, IPsec, Peer, PeerState};
use crate::tunnels::{TunnelSettings, Tunnels};
use crate::wall_clock;

/// Why the file is read, which decides how much of it is applied.
#[derive(Clone, Copy, PartialEq)]
pub enum Load<'a> {
    /// `lanegate up`. Peers that a PreUp hook has added stay.
    Up,
    Reload,
    /// `lanegate peer` has added, changed or removed these peers. Any other edit waits for a reload.
    Peers(&'a HashSet<PublicKey>),
}

impl Load<'_> {
    /// The configuration to run, given the one that runs now and the one that was just read.
    pub fn select(self, old: &Config, new: Config) -> Config {
        let Self::Peers(keys) = self else { return new };
        // The peers keep the file's order, so that a file without other edits equals what runs.
        let positions: HashMap<_, _> = new.peers.iter().map(|peer| peer.public_key).zip(0..).collect();
        let mut peers: Vec<_> =
            new.peers.into_iter().filter(|peer| keys.contains(&peer.public_key)).collect();
        let taken: HashSet<_> = peers.iter().flat_map(|peer| peer.allowed_ips.iter().copied()).collect();
        for mut other in old.peers.iter().filter(|peer| !keys.contains(&peer.public_key)).cloned() {
            other.allowed_ips.retain(|it| !taken.contains(it));
            peers.push(other);
        }
        peers.sort_by_cached_key(|peer| positions.get(&peer.public_key).copied().unwrap_or(usize::MAX));
        Config {
            interface: old.interface.clone(),
            ports: old.ports.clone(),
            peers,
            ipsec: without(&old.ipsec, &taken),
        }
    }

    fn covers(self, key: &PublicKey) -> bool {
        !matches!(self, Self::Peers(only) if !only.contains(key))
    }
}

/// The sections without the prefixes that peers have taken.
fn without(sections: &[IPsec], taken: &HashSet<IpNet>) -> Vec<IPsec> {
    let mut sections = sections.to_vec();
    sections.iter_mut().for_each(|section| section.allowed_ips.retain(|prefix| !taken.contains(prefix)));
    sections
}

fn by_key(config: &Config) -> HashMap<PublicKey, &Peer> {
    config.peers.iter().map(|peer| (peer.public_key, peer)).collect()
}

/// A file, and the one that was loaded before it.
pub struct FileChange<'a> {
    old: &'a Config,
    old_peers: HashMap<PublicKey, &'a Peer>,
    new: &'a Config,
    load: Load<'a>,
}

impl<'a> FileChange<'a> {
    pub fn new(old: &'a Config, new: &'a Config, load: Load<'a>) -> Self {
        Self { old, old_peers: by_key(old), new, load }
    }

    fn has_new_endpoint(&self, peer: &Peer) -> bool {
        self.old_peers.get(&peer.public_key).is_none_or(|old| old.endpoint != peer.endpoint)
    }

    /// For each peer of the new file, the endpoint to give it. One that the file has not changed is not set again, so
    /// that the peer stays where it has roamed to.
    pub fn endpoints_to_set(&self, model: &Model) -> Vec<Option<&'a Endpoint>> {
        let needs_it = |peer: &Peer| {
            self.load.covers(&peer.public_key)
                && (self.has_new_endpoint(peer) || !model.by_key.contains_key(&peer.public_key))
        };
        self.new.peers.iter().map(|peer| peer.endpoint.as_ref().filter(|_| needs_it(peer))).collect()
    }

    /// The update that makes the model match the new file. `paths` are the [`Self::endpoints_to_set`], resolved.
    pub fn update(&self, model: &Model, tunnels: &Tunnels, paths: Vec<Option<Path>>) -> Update {
        let Self { old, old_peers, new, load } = self;
        // A secret key that neither file has may come from a hook. It is kept, as a reload runs no hooks.
        let has_hooks = !new.interface.hooks.is_empty();
        let wanted: HashSet<_> = new.peers.iter().map(|peer| peer.public_key).collect();
        let running = tunnels.ids().into_iter().filter_map(|it| Some(model.peers.get(&it)?.public_key));
        let unwanted = running.filter(|key| *load != Load::Up && load.covers(key) && !wanted.contains(key));
        let mut peers: Vec<_> =
            unwanted.map(|key| PeerUpdate { remove: true, ..PeerUpdate::new(key) }).collect();
        for (peer, endpoint) in new.peers.iter().zip(paths) {
            if load.covers(&peer.public_key) && (endpoint.is_some() || !is_running_as(peer, model, tunnels)) {
                let had_key = old_peers.get(&peer.public_key).is_some_and(|old| old.preshared_key.is_set());
                let sets_key = peer.preshared_key.is_set() || had_key || !has_hooks;
                peers.push(PeerUpdate {
                    preshared_key: sets_key.then(|| peer.preshared_key.clone()),
                    endpoint,
                    persistent_keepalive: Some(peer.persistent_keepalive),
                    replace_prefixes: true,
                    prefixes: peer.allowed_ips.iter().copied().map(PrefixUpdate::Add).collect(),
                    ..PeerUpdate::new(peer.public_key)
                });
            }
        }
        let (interface, is_whole) = (&new.interface, !matches!(load, Load::Peers(_)));
        let sets_key = interface.private_key.is_set() || old.interface.private_key.is_set() || !has_hooks;
        Update {
            private_key: (is_whole && sets_key).then(|| interface.private_key.clone()),
            listen_port: (is_whole && interface.listen_port != 0).then_some(interface.listen_port),
            settings: Some(peer_settings(new)),
            now: Some(wall_clock::now()),
            peers,
            ..Update::default()
        }
    }
}

impl Model {
    pub fn public_keys(&self) -> impl Iterator<Item = &PublicKey> {
        self.by_key.keys()
    }

    /// The tunnels of those peers of the file that are running.
    pub fn tunnels_in(&self, config: &Config) -> Vec<TunnelId> {
        config.peers.iter().filter_map(|peer| self.by_key.get(&peer.public_key).copied()).collect()
    }
}

pub fn peer_settings(config: &Config) -> PeerSettings {
    config.peers.iter().filter_map(|peer| Some((peer.public_key, settings(peer)?))).collect()
}

fn settings(peer: &Peer) -> Option<Arc<TunnelSettings>> {
    let settings = TunnelSettings::of(peer);
    (settings != TunnelSettings::default()).then(|| Arc::new(settings))
}

fn is_running_as(peer: &Peer, model: &Model, tunnels: &Tunnels) -> bool {
    model.by_key.get(&peer.public_key).is_some_and(|tunnel| {
        let running = &model.peers[tunnel];
        running.preshared_key == peer.preshared_key
            && running.persistent_keepalive == peer.persistent_keepalive
            && tunnels.prefixes_of(*tunnel).eq(peer.allowed_ips.iter().copied())
    })
}

fn as_endpoint(path: Path) -> Option<Endpoint> {
    // No one listens at the far end of a connection that we accepted.
    let endpoint = path.socket_address().to_string().parse().ok().filter(|_| path.via != Via::AcceptedTcp)?;
    Some(Endpoint { over_tcp: path.via == Via::DialedTcp, ..endpoint })
}

/// `config` with the running keys, UDP port, mark and peers in place of its own. An endpoint given by name stays.
/// So does a disabled or expired peer that `wg` has removed, as `wg syncconf` does with the output of `strip`.
pub fn with_running_state(config: &Config, snapshot: Snapshot) -> Config {
    let (mut known, now) = (by_key(config), wall_clock::now());
    let peers = snapshot.peers.into_iter().map(|(running, allowed_ips, status)| {
        let old =
            known.remove(&running.public_key).map_or_else(|| Peer::new(running.public_key), Peer::clone);
        let is_name =
            old.endpoint.as_ref().is_some_and(|it| it.literal().is_none_or(|(_, link)| link.is_some()));
        let endpoint = if is_name { old.endpoint.clone() } else { status.endpoint.and_then(as_endpoint) };
        let (preshared_key, persistent_keepalive) = (running.preshared_key, running.persistent_keepalive);
        Peer { preshared_key, allowed_ips, endpoint, persistent_keepalive, ..old }
    });
    let mut peers: Vec<_> = peers.collect();
    let taken: HashSet<_> = peers.iter().flat_map(|peer| peer.allowed_ips.iter().copied()).collect();
    let removed = config.peers.iter().filter(|peer| known.contains_key(&peer.public_key));
    for mut inactive in removed.filter(|peer| peer.state(now) != PeerState::Enabled).cloned() {
        inactive.allowed_ips.retain(|prefix| !taken.contains(prefix));
        peers.push(inactive);
    }
    let Snapshot { private_key, listen_port, fwmark, .. } = snapshot;
    let interface = crate::config::Interface { private_key, listen_port, fwmark, ..config.interface.clone() };
    let taken = peers.iter().flat_map(|peer| peer.allowed_ips.iter().copied()).collect();
    Config { interface, ports: config.ports.clone(), peers, ipsec: without(&config.ipsec, &taken) }
}
