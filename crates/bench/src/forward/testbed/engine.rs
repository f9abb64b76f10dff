//! Starts Lanegate's engine in this process, between two ports in memory.

use std::net::Ipv4Addr;

use anyhow::Result;
use ipnet::IpNet;
use lanegate_engine::{EngineCommand, EngineConfig, EngineHandle, Threads};
use lanegate_packet::Pool;
use lanegate_packet::tunnel::TunnelId;
use lanegate_ports::Queue;
use lanegate_router::{DeviceInfo, NatConfig, PortConfig, Role, Route, RouterChange};
use lanegate_wireguard::{Entropy, WireGuardControl};

use super::locks;
use crate::forward::network::{self, *};
use crate::forward::setup::{Case, Setup};
use crate::keys;

fn port(side: usize, setup: &Setup) -> (PortConfig, DeviceInfo) {
    let macs = Macs::default();
    let neighbour = LOAD_ADDRESSES[side].into();
    let default_route = Route { prefix: IpNet::default(), via: Some(neighbour) };
    let config = PortConfig {
        role: if side == OUTSIDE { Role::Outside } else { Role::Inside },
        mtu: setup.link_mtu(),
        vlan: None,
        addresses: vec![IpNet::new_assert(GATEWAY_ADDRESSES[side].into(), 24)],
        routes: if side == OUTSIDE { vec![default_route] } else { Vec::new() },
        neighbours: vec![(neighbour, macs.load[side])],
    };
    let mac = macs.gateway[side];
    (config, DeviceInfo { index: side, mac, finishes_checksums: false, kernel_link: None })
}

/// Starts the control thread. Only what the setup's role needs is turned on.
pub fn start(
    setup: &Setup,
    [inside, outside]: [Vec<Queue>; 2],
    pool: &'static Pool,
) -> Result<(EngineHandle<WireGuardControl>, Threads<WireGuardControl>)> {
    let peers = network::peers(setup.peers);
    let config = EngineConfig {
        plan: setup.plan,
        host: Vec::new(),
        ports: [INSIDE, OUTSIDE].map(|side| port(side, setup)).into(),
        devices: vec![inside, locks::add(setup.lock, peers.len(), outside)],
        xdp_support: None,
        tunnel_mtu: setup.tunnel_mtu,
        pool,
    };
    let entropy = Entropy::new(|bytes| getrandom::fill(bytes).expect("random bytes"));
    let (control, data) = WireGuardControl::new(entropy);
    let (engine, threads) = lanegate_engine::start(control, data, config)?;
    let role = setup.role;
    engine.call(move |control, now, commands| {
        control.set_private_key(&keys::gateway_secret(), now.time);
        control.set_up(true, now.time);
        let mut change = |change: RouterChange| commands.push(EngineCommand::Router(change));
        for (tunnel, (key, prefix)) in (0..).map(TunnelId).zip(peers) {
            control.add_peer(tunnel, key);
            if let Some(prefix) = prefix {
                change(RouterChange::Allow(prefix.into(), tunnel));
            }
        }
        let addresses = NAT_ADDRESSES.network().to_bits()..=NAT_ADDRESSES.broadcast().to_bits();
        let addresses = addresses.map(|bits| Ipv4Addr::from_bits(bits).into()).collect();
        let nat = NatConfig { port: OUTSIDE as u16, addresses, ports: 1024..=u16::MAX, forwards: Vec::new() };
        change(RouterChange::ListenPort(LISTEN_PORT));
        change(RouterChange::Nat(role.is_nat().then(|| nat.into())));
        change(RouterChange::Relay(role == Case::Relay));
    });
    Ok((engine, threads))
}
