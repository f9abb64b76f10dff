//! The keys and peers as they run, in the form in which they pass to the next supervisor in an upgrade.

use anyhow::{Context, Result};
use ipnet::IpNet;
use jiff::Timestamp;
use lanegate_packet::tunnel::TunnelId;
use lanegate_wireguard::{PublicKey, SecretKey};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::file::peer_settings;
use super::model::{Model, PeerUpdate, PrefixUpdate, Update};
use crate::config::Config;
use crate::tunnels::Tunnels;

/// Every later release must read this as JSON, so the names of the fields must stay. Keys are in base64.
#[derive(Serialize, Deserialize)]
pub struct ModelState {
    private_key: Option<Zeroizing<String>>,
    last_public_key: Option<String>,
    /// The successor judges the peers' expiry by this time until it runs, so that it agrees with the sessions.
    #[serde(default)]
    judged_at: Timestamp,
    /// The oldest first.
    peers: Vec<PeerState>,
}

#[derive(Serialize, Deserialize)]
struct PeerState {
    /// The packet process's state names the peer by this number.
    tunnel: u32,
    public_key: String,
    preshared_key: Option<Zeroizing<String>>,
    persistent_keepalive: u16,
    has_endpoint: bool,
    prefixes: Vec<IpNet>,
}

fn export_secret(key: &SecretKey) -> Option<Zeroizing<String>> {
    key.is_set().then(|| key.expose_base64())
}

fn import_secret(text: &Option<Zeroizing<String>>) -> Result<Option<SecretKey>> {
    text.as_ref().map(|text| text.parse()).transpose().context("a secret key is damaged")
}

fn import_public(text: &str) -> Result<PublicKey> {
    text.parse().context("a public key is damaged")
}

impl ModelState {
    pub fn of(model: &Model, tunnels: &Tunnels) -> Self {
        let export = |tunnel: TunnelId| {
            let peer = model.peers.get(&tunnel)?;
            Some(PeerState {
                tunnel: tunnel.0,
                public_key: peer.public_key.to_string(),
                preshared_key: export_secret(&peer.preshared_key),
                persistent_keepalive: peer.persistent_keepalive,
                has_endpoint: peer.has_endpoint,
                prefixes: tunnels.prefixes_of(tunnel).collect(),
            })
        };
        Self {
            private_key: export_secret(&model.private_key),
            last_public_key: model.last_public_key.map(|key| key.to_string()),
            judged_at: model.judged_at,
            peers: tunnels.ids().into_iter().filter_map(export).collect(),
        }
    }

    /// Returns an empty registry, and the update that gives it and an empty model these peers under the same numbers.
    /// `config` has their names and policies. Their endpoints are in the packet process's state.
    /// The registry gives `later_ids` to the tunnels that are added after these.
    pub fn update(
        &self,
        config: &Config,
        later_ids: impl Iterator<Item = TunnelId>,
    ) -> Result<(Tunnels, Update)> {
        let ids: Vec<_> = self.peers.iter().map(|peer| TunnelId(peer.tunnel)).chain(later_ids).collect();
        let tunnels = Tunnels::with_next_ids(&ids).context("the tunnels' numbers are damaged")?;
        let import = |peer: &PeerState| {
            anyhow::Ok(PeerUpdate {
                preshared_key: import_secret(&peer.preshared_key)?,
                persistent_keepalive: Some(peer.persistent_keepalive),
                prefixes: peer.prefixes.iter().copied().map(PrefixUpdate::Add).collect(),
                ..PeerUpdate::new(import_public(&peer.public_key)?)
            })
        };
        let update = Update {
            private_key: import_secret(&self.private_key)?,
            peers: self.peers.iter().map(import).collect::<Result<_>>()?,
            settings: Some(peer_settings(config)),
            now: Some(self.judged_at),
            ..Update::default()
        };
        Ok((tunnels, update))
    }

    /// Once `model` has had the update, gives it what no update can say.
    pub fn complete(&self, model: &mut Model) -> Result<()> {
        model.last_public_key = self.last_public_key.as_deref().map(import_public).transpose()?;
        for state in &self.peers {
            let peer = model.peers.get_mut(&TunnelId(state.tunnel)).context("a peer is listed twice")?;
            peer.has_endpoint = state.has_endpoint;
        }
        Ok(())
    }
}
