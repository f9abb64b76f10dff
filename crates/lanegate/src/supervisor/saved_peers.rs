//! Gives peers the endpoints and timestamps that an earlier run, or the other gateway of a failover pair, has saved.

use anyhow::Result;
use lanegate_dataplane::messages::Change;
use lanegate_dataplane::wireguard::Change::Restore;
use lanegate_wireguard::SavedPeer;

use super::Supervisor;
use crate::wireguard::saved_state::SavedPeers;

impl Supervisor {
    /// Reads the saved state. Each peer gets its entry in the next `reconcile`, or in the one that adds the peer.
    pub(super) fn load_saved_state(&mut self) -> Result<()> {
        // After `up`, only a failover reads the file. A damaged one may then be a copy in progress, so it stays.
        let (path, may_rename) = (self.saved_state.path.clone(), !self.is_up);
        let saved = self.wait_for(|| Ok(SavedPeers::read(&path, may_rename)))?;
        self.saved_state.load(saved);
        Ok(())
    }

    /// Appends to `changes` what was saved of the peers that have not had their entry yet.
    pub(super) fn restore_peers(&mut self, changes: &mut Vec<Change>) {
        let Self { saved_state, wireguard, underlay, setup, routing, is_up, config, .. } = self;
        saved_state.restore(wireguard, *is_up, changes, || {
            // With only DPDK ports, an answer to one of the host's addresses would never reach us. If the host's
            // addresses cannot be read, the routes choose our source address.
            let on_host =
                underlay.uses_kernel().then(|| setup.netlink.usable_addresses().unwrap_or_default());
            let on_ports = routing.ports.iter().flat_map(|port| &port.config.addresses).map(|it| it.addr());
            let shared = config.interface.service_addresses.iter().copied();
            on_host.into_iter().flatten().chain(on_ports).chain(shared).collect()
        });
    }

    /// For a standby that becomes active: restores the peers from the saved state as it is now, and starts a handshake
    /// with each whose endpoint is known, however long ago the last one was.
    pub(super) fn take_over_peers(&mut self) -> Result<()> {
        self.load_saved_state()?;
        let call =
            |tunnel| Restore(tunnel, SavedPeer { needs_handshake: true, ..SavedPeer::default() }.into());
        let mut changes = self.tunnels.ids().into_iter().map(|tunnel| call(tunnel).into()).collect();
        self.restore_peers(&mut changes);
        self.packet_process.apply(changes, &[])
    }
}
