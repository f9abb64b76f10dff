//! One request to change the device, as the control socket and the configuration file both make them.

use ipnet::IpNet;
use lanegate_packet::Path;
use lanegate_wireguard::{PublicKey, SecretKey};

use super::Roles;

/// `None` leaves a setting as it is.
#[derive(Debug, Default, PartialEq)]
pub struct Update {
    pub private_key: Option<SecretKey>,
    pub listen_port: Option<u16>,
    pub fwmark: Option<u32>,
    pub replace_peers: bool,
    pub peers: Vec<PeerUpdate>,
    pub roles: Option<Roles>,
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

    pub fn removal(public_key: PublicKey) -> Self {
        Self { remove: true, ..Self::new(public_key) }
    }
}
