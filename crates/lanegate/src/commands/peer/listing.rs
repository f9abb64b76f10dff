//! Peers as `lanegate peer` prints them. JSON fields may be added, but none may go or change its meaning.

use std::io::{self, Write};
use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;
use serde::Serialize;
use zeroize::Zeroizing;

use super::client_file;
use crate::commands::failure::JSON_VERSION;
use crate::config::nat_and_policy::show_rate;
use crate::config::{Config, Peer, PeerState};
use crate::status::{self, Access};
use crate::tunnels::TunnelSettings;
use crate::{table, wall_clock};

#[derive(Serialize)]
pub struct Entry {
    name: Option<String>,
    public_key: String,
    addresses: Vec<IpAddr>,
    #[serde(flatten)]
    access: Access,
    client_routes: Vec<IpNet>,
    client_dns: Vec<String>,
    #[serde(flatten)]
    connection: Option<Connection>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_file: Option<Zeroizing<String>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub removed: bool,
}

/// Only `list` asks the gateway for these.
#[derive(Default, Serialize)]
struct Connection {
    connected: bool,
    endpoint: Option<String>,
    last_handshake_unix_seconds: Option<u64>,
}

#[derive(Serialize)]
pub struct Listing {
    version: u32,
    /// Whether the gateway runs. `show` does not ask.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub running: Option<bool>,
    pub peers: Vec<Entry>,
    pub warnings: Vec<String>,
    #[serde(skip)]
    defaults: Access,
    #[serde(skip)]
    pub now: Timestamp,
}

impl Listing {
    pub fn new(config: &Config) -> Self {
        let (defaults, now) = (Access::defaults(&config.interface.policy), wall_clock::now());
        Self { version: JSON_VERSION, running: None, peers: Vec::new(), warnings: Vec::new(), defaults, now }
    }

    pub fn access(&self, peer: &Peer) -> Access {
        Access::of_peer(&self.defaults, &TunnelSettings::of(peer), peer.allowed_ips.clone(), self.now)
    }

    pub fn add(&mut self, config: &Config, peer: &Peer) -> &mut Entry {
        let client = client_file::settings(config, peer);
        self.peers.push_mut(Entry {
            name: peer.shown_name().map(Into::into),
            public_key: peer.public_key.to_string(),
            addresses: client.addresses,
            access: self.access(peer),
            client_routes: client.routes,
            client_dns: client.dns,
            connection: None,
            client_file: None,
            removed: false,
        })
    }

    pub fn write_json(&self, out: &mut impl Write) -> io::Result<()> {
        serde_json::to_writer(&mut *out, self)?;
        writeln!(out)
    }

    pub fn write_client_files(&self, out: &mut impl Write) -> io::Result<()> {
        self.peers
            .iter()
            .filter_map(|it| it.client_file.as_ref())
            .try_for_each(|text| out.write_all(text.as_bytes()))
    }

    pub fn write_table(&self, out: &mut impl Write) -> io::Result<()> {
        table::write(
            out,
            ["peer", "addresses", "networks", "state", "expires", "policy"],
            self.peers.iter().map(Entry::row),
        )
    }
}

impl Entry {
    pub fn public_key(&self) -> &str {
        &self.public_key
    }

    /// `None` if the gateway is down or lacks the peer.
    pub fn set_status(&mut self, status: Option<status::Peer>) {
        let of_status = |status::Peer { connected, endpoint, last_handshake_unix_seconds, .. }| Connection {
            connected,
            endpoint,
            last_handshake_unix_seconds,
        };
        self.connection = Some(status.map(of_status).unwrap_or_default());
    }

    fn row(&self) -> [String; 6] {
        let cell =
            |items: Vec<String>, separator| if items.is_empty() { "-".into() } else { items.join(separator) };
        let Access { state, expires, allowed_ips, routed_ips, permit, deny, rate_limit_bits_per_second } =
            &self.access;
        let is_address = |prefix: &IpNet| self.addresses.iter().any(|ip| IpNet::from(*ip) == *prefix);
        let networks = allowed_ips.iter().filter(|it| !is_address(it)).chain(routed_ips);
        let rules = [("permit", permit), ("deny", deny)]
            .into_iter()
            .flat_map(|(verb, rules)| rules.iter().map(move |rule| format!("{verb} {rule}")));
        let is_connected =
            *state == PeerState::Enabled && self.connection.as_ref().is_some_and(|it| it.connected);
        [
            self.name.as_ref().unwrap_or(&self.public_key).clone(),
            cell(self.addresses.iter().map(ToString::to_string).collect(), ","),
            cell(networks.map(ToString::to_string).collect(), ","),
            if is_connected { "connected" } else { state.name() }.into(),
            expires.map_or("never".into(), |time| time.to_string()),
            cell(rules.chain(rate_limit_bits_per_second.map(show_rate)).collect(), "; "),
        ]
    }
}
