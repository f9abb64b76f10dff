//! Starts Lanegate's engine in this process, between two ports in memory.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;
use ipnet::IpNet;
use lanegate_dataplane::esp::choose_library;
use lanegate_dataplane::protocols::Protocols;
use lanegate_engine::{EngineCommand, EngineConfig, EngineHandle, Threads};
use lanegate_esp::{Action, InboundSa, Keys, NATIVE, Sa, Selector, Suite, TunnelConfig};
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Path, Pool};
use lanegate_ports::Queue;
use lanegate_router::{
    DeviceInfo, Listener, Listeners, MAIN_TABLE, MirrorChanges, MirrorWriter, NatConfig, NextHop, PortConfig,
    Role, Route, RouteAction, RouteSet, RouteSetId, RouterChange, Uplink,
};

use super::locks;
use crate::esp_peer::{self, Towards};
use crate::forward::features::Feature;
use crate::forward::network::{self, *};
use crate::forward::setup::{Case, Setup};
use crate::keys;

const INSIDE_ROUTERS: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 1, 0, 253), Ipv4Addr::new(10, 1, 0, 254)];
/// Under [`Feature::RoutedIps`], the only address in the first loaded peer's `AllowedIPs`.
const PEER_ROUTER: Ipv4Addr = Ipv4Addr::new(10, 3, 255, 253);

/// The route that a routing daemon would have given the kernel.
fn kernel_route(feature: Feature) -> Option<MirrorChanges> {
    let (prefix, set) = match feature {
        Feature::Ecmp => {
            let hop = |router| (NextHop { port: INSIDE as u16, via: Some(IpAddr::V4(router).into()) }, 1);
            let action = RouteAction::Ports { hops: INSIDE_ROUTERS.map(hop).into(), has_other_links: false };
            (
                port_subnet(INSIDE).trunc(),
                RouteSet { actions: vec![(MAIN_TABLE, action)], ..RouteSet::default() },
            )
        }
        Feature::RoutedIps => {
            let (tun_tables, tun_gateways) = (vec![MAIN_TABLE], vec![(IpAddr::V4(PEER_ROUTER).into(), 1)]);
            (
                prefix(FIRST_LOADED)?,
                RouteSet { is_to_tun: true, tun_tables, tun_gateways, actions: Vec::new() },
            )
        }
        _ => return None,
    };
    let (sets, prefixes) = (vec![(RouteSetId(0), set)], vec![(prefix.into(), Some(RouteSetId(0)))]);
    Some(MirrorChanges { sets, prefixes, ..MirrorChanges::default() })
}

fn port(side: usize, setup: &Setup) -> (PortConfig, DeviceInfo) {
    let macs = Macs::default();
    let neighbours = in_each_version(LOAD_ADDRESSES[side], setup);
    let default_route =
        |via: &IpNet| Route { prefix: IpNet::new_assert(via.addr(), 0).trunc(), via: Some(via.addr()) };
    let mut config = PortConfig {
        role: if side == OUTSIDE { Role::Outside } else { Role::Inside },
        mtu: setup.link_mtu(),
        vlan: setup.vlan(side),
        addresses: in_each_version(port_subnet(side), setup),
        routes: neighbours.iter().filter(|_| side == OUTSIDE).map(default_route).collect(),
        neighbours: neighbours.iter().map(|it| (it.addr(), macs.load[side])).collect(),
    };
    if setup.feature == Feature::Ecmp && side == INSIDE {
        config.addresses = in_each_version(GATEWAY_ADDRESSES[side], setup);
        config.neighbours = INSIDE_ROUTERS.map(|router| (router.into(), macs.load[side])).into();
    }
    let mac = macs.gateway[side];
    (config, DeviceInfo { index: side, mac, finishes_checksums: false, kernel_link: None, host_link: None })
}

/// A pair of SAs as an IKE daemon would have negotiated for a route-based tunnel.
fn esp_tunnel(peer: usize, key_len: usize, setup: &Setup) -> TunnelConfig {
    let [remote, local] = [endpoint(peer), GATEWAY_ADDRESSES[OUTSIDE]]
        .map(|it| in_version(it, setup.is_ipv6_outside(peer)).into());
    let sa = |towards| {
        let keys = Keys::new(Suite::AesGcm, &esp_peer::key_material(peer, towards, key_len), &[]);
        let path = Path { remote, local, link: 0, port: 0, via: NATIVE };
        Sa::new(esp_peer::spi(peer, towards), keys.expect("the key has 16 or 32 bytes"), path)
    };
    let all = |&is_ipv6: &bool| IpNet::new_assert(in_version(Ipv4Addr::UNSPECIFIED, is_ipv6), 0).trunc();
    let selectors = || setup.versions().iter().map(all).map(|all| Selector::between(all, all));
    TunnelConfig {
        inbound: vec![InboundSa {
            sa: sa(Towards::Gateway),
            selectors: selectors().map(|it| (it, true)).collect(),
        }],
        outbound: selectors().map(|it| (it, Action::Protect(sa(Towards::Peer)))).collect(),
    }
}

/// Starts the control thread. Only what the setup's role needs is turned on.
pub fn start(
    setup: &Setup,
    [inside, outside]: [Vec<Queue>; 2],
    pool: &'static Pool,
) -> Result<(EngineHandle<Protocols>, Threads<Protocols>)> {
    let peers = network::peers(setup);
    let config = EngineConfig {
        plan: setup.plan,
        host: Vec::new(),
        ports: [INSIDE, OUTSIDE].map(|side| port(side, setup)).into(),
        devices: vec![inside, locks::add(setup.lock, peers.len(), outside)],
        mirror_support: None,
        tunnel_mtu: setup.tunnel_mtu,
        pool,
    };
    let (control, data) = Protocols::new(choose_library());
    let (engine, threads) = lanegate_engine::start(control, data, config)?;
    let (setup, role) = (setup.clone(), setup.role);
    engine.call(move |control, now, commands| {
        control.wireguard.set_private_key(&keys::gateway_secret(), now.time);
        control.set_up(true, now);
        if let Some(route) = kernel_route(setup.feature) {
            MirrorWriter::default().apply(&route, |version| commands.push(EngineCommand::Mirror(version)));
        }
        let mut change = |change: RouterChange| commands.push(EngineCommand::Router(change));
        for (tunnel, (key, mut prefixes)) in (0..).map(TunnelId).zip(peers) {
            // The probes stay WireGuard's, as they measure handshakes.
            match setup.protocol.aes_key_len().filter(|_| tunnel.index() >= RELAY_TARGET) {
                Some(key_len) => {
                    control.esp.set_tunnel(tunnel, esp_tunnel(tunnel.index(), key_len, &setup), now)
                }
                None => control.wireguard.add_peer(tunnel, key),
            }
            if setup.feature == Feature::RoutedIps && tunnel.index() == FIRST_LOADED {
                change(RouterChange::Routed(
                    tunnel,
                    std::mem::replace(&mut prefixes, in_each_version(PEER_ROUTER, &setup)),
                ));
            }
            prefixes.into_iter().for_each(|prefix| change(RouterChange::Allow(prefix, tunnel)));
            change(RouterChange::Policy(Some(tunnel), setup.policy(tunnel.index()).into()));
        }
        let addresses = (NAT_ADDRESSES.network().to_bits()..=NAT_ADDRESSES.broadcast().to_bits())
            .map(Ipv4Addr::from_bits);
        let addresses = addresses.flat_map(|it| in_each_version(it, &setup)).map(|it| it.addr()).collect();
        let nat = NatConfig {
            uplinks: vec![Uplink { port: OUTSIDE as u16, addresses }],
            ports: 1024..=u16::MAX,
            forwards: Vec::new(),
        };
        change(RouterChange::ListenPort(LISTEN_PORT));
        if setup.protocol.aes_key_len().is_some() {
            let table = vec![Listener::Ip(esp_peer::IP_PROTOCOL), Listener::Udp(4500)];
            change(RouterChange::Listeners(Listeners { table, ..Listeners::default() }.into()));
        }
        change(RouterChange::Nat(role.is_nat().then(|| nat.into())));
        change(RouterChange::Relay(role == Case::Relay));
    });
    Ok((engine, threads))
}
