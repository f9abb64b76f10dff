//! What the file says beyond WireGuard itself: relay, NAT, policy, TCP and names. `wg` cannot change any of it.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use lanegate_packet::Address;
use lanegate_router::{NatConfig, Policy, PortConfig, RouterChange};
use lanegate_wireguard::PublicKey;

use super::Model;
use crate::config::role_values::every_address;
use crate::config::{Config, Endpoint, Peer, Table};
use crate::host::nat_ports;
use crate::packet_process::protocol::Change;

const DEFAULT_NAT_PORTS: RangeInclusive<u16> = 1024..=65_535;

#[derive(Debug, Default, PartialEq)]
pub struct Roles {
    pub relays: bool,
    /// The kernel's routes decide what enters a tunnel.
    pub is_steered: bool,
    pub listen_tcp: Option<u16>,
    pub uses_tcp: bool,
    pub names: HashMap<PublicKey, Box<str>>,
    /// As the file has them.
    pub endpoints: HashMap<PublicKey, Endpoint>,
    nat: Option<NatConfig>,
    default_policy: Policy,
    /// By key, so that a peer that `wg` removes and adds again has its policy again.
    policies: HashMap<PublicKey, Policy>,
}

/// `None` on the kernel path, where nftables does it. It has only the addresses that the file names.
fn router_nat(config: &Config) -> Option<NatConfig> {
    let (nat, (position, port)) = (&config.interface.nat, config.nat_port()?);
    let ports = match port.kernel_link() {
        Some(_) => nat_ports::range(nat),
        None => nat.ports.clone().unwrap_or(DEFAULT_NAT_PORTS),
    };
    let (addresses, forwards) = (every_address(&nat.addresses), nat.forwards.clone());
    Some(NatConfig { port: position as u16, addresses, ports, forwards })
}

fn by_key<T>(config: &Config, value: impl Fn(&Peer) -> Option<T>) -> HashMap<PublicKey, T> {
    config.peers.iter().filter_map(|peer| Some((peer.public_key, value(peer)?))).collect()
}

impl Roles {
    pub fn of(config: &Config) -> Self {
        let interface = &config.interface;
        let dials =
            config.peers.iter().any(|peer| peer.endpoint.as_ref().is_some_and(|endpoint| endpoint.over_tcp));
        Self {
            relays: interface.relays,
            is_steered: interface.table == Table::Off,
            listen_tcp: interface.listen_tcp,
            uses_tcp: dials || interface.listen_tcp.is_some(),
            names: by_key(config, |peer| Some(peer.shown_name()?.into())),
            endpoints: by_key(config, |peer| peer.endpoint.clone()),
            nat: router_nat(config),
            default_policy: interface.policy.clone(),
            policies: by_key(config, |peer| peer.policy.as_deref().cloned()),
        }
    }

    /// For an IP version that the file names no address of, NAT takes the first of its port's.
    pub fn nat(&self, ports: &[PortConfig]) -> Option<NatConfig> {
        let mut nat = self.nat.clone()?;
        for own in ports[usize::from(nat.port)].addresses.iter().map(|address| address.addr()) {
            if Address::from(own).is_routable()
                && nat.addresses.iter().all(|ip| ip.is_ipv4() != own.is_ipv4())
            {
                nat.addresses.push(own);
            }
        }
        Some(nat)
    }

    /// Whether the router must know the host's addresses even without ports.
    pub fn needs_host_view(&self) -> bool {
        self.relays || !self.default_policy.is_empty() || !self.policies.is_empty()
    }

    /// Takes on `new`, if given, and adds to the model's `changes` what the router must hear of either.
    pub fn follow(&mut self, new: Option<Self>, model: &Model, changes: &mut Vec<Change>) {
        let mut concerned = Vec::new();
        if let Some(new) = new {
            let differs = |key: &&PublicKey| self.policies.get(key) != new.policies.get(key);
            concerned.extend(self.policies.keys().chain(new.policies.keys()).filter(differs));
            changes.extend(
                [
                    RouterChange::Relay(new.relays),
                    RouterChange::ListenTcp(new.listen_tcp),
                    RouterChange::Policy(None, new.default_policy.clone().into()),
                ]
                .map(Change::Router),
            );
            *self = new;
        }
        let added = changes
            .iter()
            .filter_map(|change| if let Change::AddPeer(_, key) = change { Some(*key) } else { None });
        concerned.extend(added.filter(|key| self.policies.contains_key(key)));
        changes.extend(concerned.iter().filter_map(|key: &PublicKey| {
            let policy = self.policies.get(key).cloned().unwrap_or_default();
            Some(Change::Router(RouterChange::Policy(Some(model.peer(key)?.tunnel), policy.into())))
        }));
    }
}
