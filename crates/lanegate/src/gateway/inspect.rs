//! Looks at the running device without changing it.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use ipnet::IpNet;
use lanegate_ports::udp::Sockets;
use lanegate_wireguard::{PeerStatus, PublicKey, SecretKey};

use super::{Gateway, Peer};

pub struct Snapshot {
    pub private_key: SecretKey,
    pub listen_port: u16,
    pub fwmark: u32,
    pub peers: Vec<(Peer, Vec<IpNet>, PeerStatus)>,
}

impl Gateway {
    /// `None` for a key that is no peer's.
    pub fn statuses(&mut self, keys: &[PublicKey]) -> Result<Vec<Option<PeerStatus>>> {
        let tunnels: Vec<_> = keys.iter().map(|key| self.model.peer(key).map(|peer| peer.tunnel)).collect();
        let mut statuses = self.packets.status(tunnels.iter().flatten().copied().collect())?.into_iter();
        Ok(tunnels.iter().map(|tunnel| tunnel.and_then(|_| statuses.next())).collect())
    }

    pub fn snapshot(&mut self) -> Result<Snapshot> {
        let peers = self.model.peers();
        let statuses = self.packets.status(peers.iter().map(|peer| peer.tunnel).collect())?;
        let describe = |(peer, status): (&Peer, _)| {
            (peer.clone(), self.model.prefixes_of(peer.tunnel).collect(), status)
        };
        let peers = peers.into_iter().zip(statuses).map(describe).collect();
        Ok(Snapshot {
            private_key: self.model.private_key.clone(),
            listen_port: self.listen_port,
            fwmark: self.fwmark,
            peers,
        })
    }

    /// The peer's name, or else its public key.
    pub fn label(&self, key: &PublicKey) -> String {
        self.roles.names.get(key).map_or_else(|| key.to_string(), ToString::to_string)
    }

    /// Those with this name or public key. There is at least one.
    pub fn find_peers(&self, wanted: &str) -> Result<Vec<PublicKey>> {
        let wanted_key = wanted.parse().ok();
        let is_wanted = |key: &PublicKey| {
            wanted_key == Some(*key) || self.roles.names.get(key).is_some_and(|it| **it == *wanted)
        };
        let keys: Vec<_> = self.model.peers().iter().map(|peer| peer.public_key).filter(is_wanted).collect();
        // The text is not repeated: it may be a private key, given by mistake.
        ensure!(!keys.is_empty(), "no peer has this name or public key");
        Ok(keys)
    }

    pub fn is_link_up(&self) -> bool {
        self.link_state.is_up
    }

    /// Whether the kernel has a part in the carrier.
    pub fn has_sockets(&self) -> bool {
        self.socket_sets > 0
    }

    pub fn missed_datagrams(&self) -> Option<u64> {
        self.has_sockets().then(|| self.sockets.iter().map(Sockets::missed).sum())
    }

    pub fn port_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.ports.iter().flat_map(|port| &port.addresses).map(IpNet::addr)
    }
}
