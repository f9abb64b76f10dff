//! The file's `[IPsec]` sections as tunnels of the registry, and the form in which they pass to the next supervisor.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use lanegate_dataplane::esp::Change;
use lanegate_dataplane::messages;
use lanegate_esp::SaId;
use lanegate_packet::tunnel::TunnelId;
use serde::{Deserialize, Serialize};

use super::follower::Follower;
use crate::config::{Config, IPsec};
use crate::tunnels::{TunnelSettings, Tunnels};

/// What stands for a tunnel wherever a WireGuard peer has its public key.
pub fn identity(interface_id: u32) -> String {
    format!("ipsec:{interface_id}")
}

#[derive(Default)]
pub struct Model {
    by_interface_id: BTreeMap<u32, TunnelId>,
    interface_ids: HashMap<TunnelId, u32>,
    pub follower: Follower,
}

impl Model {
    pub fn is_empty(&self) -> bool {
        self.interface_ids.is_empty()
    }

    pub fn interface_id(&self, tunnel: TunnelId) -> Option<u32> {
        self.interface_ids.get(&tunnel).copied()
    }

    pub fn tunnel(&self, interface_id: u32) -> Option<TunnelId> {
        self.by_interface_id.get(&interface_id).copied()
    }

    /// The inverse of [`identity`].
    pub fn find(&self, identity: &str) -> Option<TunnelId> {
        self.tunnel(identity.strip_prefix("ipsec:")?.parse().ok()?)
    }

    pub fn remove_all_but(
        &mut self,
        wanted: &[IPsec],
        tunnels: &mut Tunnels,
        changes: &mut Vec<messages::Change>,
    ) {
        let is_unwanted = |id: &u32, _: &mut _| wanted.iter().all(|section| section.interface_id != *id);
        for (interface_id, tunnel) in self.by_interface_id.extract_if(.., is_unwanted) {
            self.interface_ids.remove(&tunnel);
            self.follower.remove_tunnel(interface_id);
            tunnels.remove(tunnel);
            changes.push(Change::RemoveTunnel(tunnel).into());
        }
    }

    /// Adds and updates the sections' tunnels. `is_upgrade` says that a predecessor has had them until now.
    pub fn apply(
        &mut self,
        sections: Vec<IPsec>,
        is_upgrade: bool,
        tunnels: &mut Tunnels,
        changes: &mut Vec<messages::Change>,
    ) {
        for IPsec { name, interface_id, allowed_ips, routed_ips, policy } in sections {
            let tunnel = *self.by_interface_id.entry(interface_id).or_insert_with(|| {
                let tunnel = tunnels.add();
                self.interface_ids.insert(tunnel, interface_id);
                self.follower.add_tunnel(interface_id, is_upgrade);
                changes.push(Change::SetTunnel(tunnel, Box::default()).into());
                tunnel
            });
            tunnels.configure(
                tunnel,
                Some(Arc::new(TunnelSettings { name, policy, routed_ips, ..TunnelSettings::default() })),
            );
            tunnels.clear_prefixes(tunnel);
            allowed_ips.into_iter().for_each(|prefix| tunnels.set_owner(prefix, Some(tunnel)));
        }
    }

    pub fn export(&self, tunnels: &Tunnels) -> ModelState {
        let export = |(&interface_id, &tunnel): (&u32, &TunnelId)| TunnelState {
            tunnel: tunnel.0,
            interface_id,
            prefixes: tunnels.prefixes_of(tunnel).collect(),
        };
        let mut states: Vec<_> = self.by_interface_id.iter().map(export).collect();
        states.sort_by_key(|state| tunnels.serial(TunnelId(state.tunnel)));
        ModelState { tunnels: states, keys: self.follower.export_keys() }
    }
}

/// Every later release must read this as JSON, so the names of the fields must stay.
#[derive(Default, Serialize, Deserialize)]
pub struct ModelState {
    /// The oldest first.
    tunnels: Vec<TunnelState>,
    /// The hash of each key that is remembered, and whether it is fresh.
    pub keys: Vec<(SaId, bool)>,
}

#[derive(Serialize, Deserialize)]
struct TunnelState {
    tunnel: u32,
    interface_id: u32,
    /// `wg` may have given some of the file's to a peer.
    prefixes: Vec<IpNet>,
}

impl ModelState {
    pub fn tunnel_ids(&self) -> impl Iterator<Item = TunnelId> {
        self.tunnels.iter().map(|state| TunnelId(state.tunnel))
    }

    /// The sections that give an empty model these tunnels, in the order of [`Self::tunnel_ids`].
    pub fn sections(&self, config: &Config) -> Result<Vec<IPsec>> {
        let mut known: HashMap<_, _> =
            config.ipsec.iter().map(|section| (section.interface_id, section)).collect();
        ensure!(known.len() == self.tunnels.len(), "the state has other IPsec tunnels than its file");
        let section = |state: &TunnelState| {
            let section = known
                .remove(&state.interface_id)
                .context("the state has an IPsec tunnel that its file lacks")?;
            Ok(IPsec { allowed_ips: state.prefixes.iter().map(IpNet::trunc).collect(), ..section.clone() })
        };
        self.tunnels.iter().map(section).collect()
    }
}
