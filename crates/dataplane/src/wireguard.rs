//! WireGuard's part of the packet process: its changes, and how each reaches the protocol.

use std::time::Duration;

use lanegate_engine::EngineCommand;
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Address, Path, Time};
use lanegate_router::RouterChange;
use lanegate_wireguard::{PublicKey, SavedPeer, SecretKey, Timestamps, WireGuardControl};
use serde::{Deserialize, Serialize};

use crate::Commands;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    PrivateKey(SecretKey),
    /// Forgets the peers' handshake timestamps, which were for another key of ours.
    ForgetTimestamps,
    AddPeer(TunnelId, PublicKey),
    RemovePeer(TunnelId),
    /// Disabling a peer ends its sessions and flows.
    Disabled(TunnelId, bool),
    PresharedKey(TunnelId, SecretKey),
    Endpoint(TunnelId, Path),
    Keepalive(TunnelId, u16),
    /// Lets the routes choose our source address towards the peer again.
    ForgetSource(TunnelId),
    /// Our source addresses towards all peers, in place of the routes' choice: the host's failover addresses.
    Sources(Vec<Address>),
    Restore(TunnelId, Box<SavedPeer>),
    ServiceAddresses(Vec<Address>),
    SeenByOtherNode(TunnelId, Box<Sighting>),
}

/// What another node of the pool has saved of a client.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Sighting {
    pub endpoint: Path,
    pub timestamps: Timestamps,
    /// The time since the client's last handshake there.
    pub age: Duration,
}

impl Change {
    pub(crate) fn apply(self, protocol: &mut WireGuardControl, now: Time, commands: &mut Commands) {
        match self {
            Self::PrivateKey(key) => {
                protocol.set_private_key(&key, now);
                // Otherwise the next peer's struct could copy pieces of the key to the heap in its padding bytes.
                crate::secrecy::wipe_stack();
            }
            Self::ForgetTimestamps => protocol.forget_timestamps(),
            Self::AddPeer(tunnel, key) => protocol.add_peer(tunnel, key),
            Self::RemovePeer(tunnel) => {
                protocol.remove_peer(tunnel);
                commands.push(EngineCommand::Router(RouterChange::TunnelRemoved(tunnel)));
            }
            Self::Disabled(tunnel, is_disabled) => {
                protocol.set_disabled(tunnel, is_disabled, now);
                commands.extend(is_disabled.then_some(EngineCommand::Router(RouterChange::EndFlows(tunnel))));
            }
            Self::PresharedKey(tunnel, key) => protocol.set_preshared_key(tunnel, &key),
            Self::Endpoint(tunnel, path) => protocol.set_endpoint(tunnel, path, now),
            Self::Keepalive(tunnel, seconds) => protocol.set_persistent_keepalive(tunnel, seconds, now),
            Self::ForgetSource(tunnel) => protocol.forget_source(tunnel),
            Self::Sources(addresses) => protocol.set_sources(addresses),
            Self::Restore(tunnel, saved) => protocol.restore_peer(tunnel, &saved, now),
            Self::ServiceAddresses(addresses) => protocol.set_service_addresses(addresses),
            Self::SeenByOtherNode(tunnel, it) => {
                protocol.learn_from_other_node(tunnel, &it.endpoint, &it.timestamps, it.age, now)
            }
        }
    }
}
