//! The product's engine in this process, between two ports.

use std::net::Ipv4Addr;

use anyhow::Result;
use ipnet::IpNet;
use lanegate_engine::{EngineCommand, EngineConfig, EngineHandle, Threads};
use lanegate_packet::Pool;
use lanegate_packet::tunnel::TunnelId;
use lanegate_ports::Queue;
use lanegate_router::{NatConfig, PortConfig, Role, Route, RouterChange};
use lanegate_wireguard::{Entropy, WireGuardControl};

use super::locks;
use crate::forward::network::{self, *};
use crate::forward::setup::{Case, Setup};

fn port(side: usize, setup: &Setup) -> (PortConfig, lanegate_router::DeviceInfo) {
    let (macs, neighbour) = (Macs::default(), LOAD_ADDRESSES[side].into());
    let config = PortConfig {
        role: if side == OUTSIDE { Role::Outside } else { Role::Inside },
        mtu: setup.link_mtu(),
        vlan: None,
        addresses: vec![IpNet::new_assert(GATEWAY_ADDRESSES[side].into(), 24)],
        routes: Vec::from_iter(
            (side == OUTSIDE).then(|| Route { prefix: IpNet::default(), via: Some(neighbour) }),
        ),
        neighbours: vec![(neighbour, macs.load[side])],
    };
    (
        config,
        lanegate_router::DeviceInfo {
            index: side,
            mac: macs.gateway[side],
            finishes_checksums: false,
            kernel_link: None,
        },
    )
}

/// Starts the control thread. Only what the setup's role needs is turned on.
pub fn start(
    setup: &Setup,
    [inside, outside]: [Vec<Queue>; 2],
    pool: &'static Pool,
) -> Result<(EngineHandle<WireGuardControl>, Threads<WireGuardControl>)> {
    let peers = network::peers(setup.peers)?;
    let layout = EngineConfig {
        plan: setup.plan,
        host: Vec::new(),
        ports: [INSIDE, OUTSIDE].map(|side| port(side, setup)).into(),
        devices: vec![inside, locks::add(setup.lock, peers.len(), outside)],
        xdp_support: None,
        tunnel_mtu: setup.tunnel_mtu,
        pool,
    };
    let (device, transport) =
        WireGuardControl::new(Entropy::new(|bytes| getrandom::fill(bytes).expect("random bytes")));
    let (control, threads) = lanegate_engine::start(device, transport, layout)?;
    let role = setup.role;
    control.call(move |device, now, orders| {
        device.set_private_key(&gateway_key(), now.time);
        device.set_up(true, now.time);
        for (tunnel, (key, prefix)) in (0..).map(TunnelId).zip(peers) {
            device.add_peer(tunnel, key);
            orders.extend(
                prefix.map(|prefix| EngineCommand::Router(RouterChange::Allow(prefix.into(), tunnel))),
            );
        }
        let addresses = NAT_ADDRESSES.network().to_bits()..=NAT_ADDRESSES.broadcast().to_bits();
        let addresses = addresses.map(|bits| Ipv4Addr::from_bits(bits).into()).collect();
        let nat = NatConfig { port: OUTSIDE as u16, addresses, ports: 1024..=u16::MAX, forwards: Vec::new() };
        let nat = RouterChange::Nat(role.is_nat().then(|| nat.into()));
        orders.extend(
            [RouterChange::ListenPort(LISTEN_PORT), nat, RouterChange::Relay(role == Case::Relay)]
                .map(EngineCommand::Router),
        );
    });
    Ok((control, threads))
}
