//! Where packets go, and the errors about those that go nowhere.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use lanegate_packet::DropReason;
use lanegate_packet::tunnel::TunnelId;
use lanegate_router::{HostView, Role, Route, RouteSet, RouterChange};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::harness::*;
use crate::packets::*;

fn udp(v: Version, from: &str, to: &str) -> Packet {
    Body::Udp.between(v.at(from, 1000), v.at(to, 2000))
}

fn longest<T: Copy>(table: &[(IpNet, T)], address: IpAddr) -> Option<(u8, T)> {
    let matching = table.iter().filter(|(prefix, _)| prefix.contains(&address));
    matching.map(|(prefix, value)| (prefix.prefix_len(), *value)).max_by_key(|(len, _)| *len)
}

proptest! {
    #![proptest_config(crate::cases(200))]

    /// Enough prefixes for both forms of the table. A tunnel wins a tie with a port's route.
    #[test]
    fn routes_agree_with_a_list(
        is_v6: bool,
        routes in vec((any::<u8>(), 24..=32u8), 0..24),
        changes in vec((any::<u8>(), 24..=32u8, prop::option::weighted(0.8, 4..8u32)), 0..50),
    ) {
        let v = BOTH[usize::from(is_v6)];
        let prefix = |host: u8, len: u8| v.net(&format!("172.16.0.{host}/{len}")).trunc();
        let routes: Vec<_> = routes.into_iter().map(|(host, len)| (prefix(host, len), LAN)).collect();
        let mut ports = ports();
        ports[1].0.routes = routes.iter().map(|&(prefix, _)| Route { prefix, via: Some(v.ip(PRINTER)) }).collect();
        let (mut harness, mut tunnels) = (Harness::with_ports(ports), Vec::new());
        harness.apply(RouterChange::Relay(true));
        for (host, len, tunnel) in changes {
            let prefix = prefix(host, len);
            tunnels.retain(|(known, _)| *known != prefix);
            tunnels.extend(tunnel.map(|id| (prefix, Place::Peer(id))));
            harness.apply(tunnel.map_or(RouterChange::Disallow(prefix), |id| RouterChange::Allow(prefix, TunnelId(id))));
        }
        for host in (0..=255).step_by(3) {
            harness.wait(1);
            let packet = udp(v, ALICE, &format!("172.16.0.{host}"));
            let tunnel = longest(&tunnels, packet.to.ip());
            let way = longest(&routes, packet.to.ip()).into_iter().chain(tunnel).max_by_key(|(len, _)| *len).map(|(_, place)| place);
            match way {
                Some(place) => harness.send(A, &packet).expect(place, &packet.hop()),
                None => harness.send(A, &packet).expect(A, &packet.error(v.ip(IN_TUNNEL), PROHIBITED, 0)),
            }
            for place in [WAN, LAN, Place::Peer(4), Place::Peer(5)] {
                let sent = harness.send(place, &packet.reply());
                if Some(place) == if place == LAN { way } else { tunnel.map(|(_, place)| place) } {
                    sent.expect(A, &packet.reply().hop());
                } else {
                    sent.expect_nothing();
                }
            }
        }
    }
}

#[test]
fn peers_reach_each_other_only_with_relay_or_through_the_kernel() {
    for (v, has_ports) in BOTH.into_iter().flat_map(|v| [(v, true), (v, false)]) {
        let (mut harness, packet) =
            (Harness::with_ports(if has_ports { ports() } else { Vec::new() }), udp(v, ALICE, BOB));
        if has_ports {
            harness.send(A, &packet).expect(A, &packet.error(v.ip(IN_TUNNEL), PROHIBITED, 0));
        } else {
            harness.send(A, &packet).expect(Place::Host, &packet);
        }
        harness.apply(RouterChange::Relay(true));
        harness.send(A, &packet).expect(B, &packet.hop());
        harness.send(Place::Peer(3), &packet).expect_nothing();
        let dying = Packet { ttl: 1, ..packet };
        harness.send(A, &dying).expect(A, &dying.error(v.ip(IN_TUNNEL), TTL_EXPIRED, 0));
        for ours in [IN_TUNNEL, "192.168.7.7"].map(|host| udp(v, ALICE, host)) {
            harness.send(A, &ours).expect(Place::Host, &ours);
        }
    }
}

#[test]
fn nothing_is_forwarded_between_ports() {
    for (v, role) in BOTH.into_iter().flat_map(|v| [(v, Role::Outside), (v, Role::Inside)]) {
        let mut ports = ports();
        ports[0].0.role = role;
        let mut harness = Harness::with_ports(ports);
        harness.apply(nat(&[OUTSIDE], 1024..=65535, Vec::new()));
        for packet in [SERVER, "10.1.0.6", "192.168.7.7"].map(|host| udp(v, PRINTER, host)) {
            harness.send(LAN, &packet).expect(LAN, &packet.error(v.ip(INSIDE), PROHIBITED, 0));
        }
        let errors = harness.send(WAN, &udp(v, SERVER, PRINTER)).all_at(WAN);
        assert_eq!(errors.len(), usize::from(role == Role::Inside));
    }
}

#[test]
fn strangers_get_only_an_echo() {
    for v in BOTH {
        let mut harness = Harness::with_nat();
        for (from, to) in
            [(SERVER, ALICE), (PRINTER, ALICE), (SERVER, IN_TUNNEL), (SERVER, INSIDE), (SERVER, OUTSIDE)]
        {
            harness.send(WAN, &udp(v, from, to)).expect_nothing();
        }
        assert_eq!(harness.drops(DropReason::Stranger), 5);
        for ping in [SERVER, ALICE].map(|from| Body::Ping.between(v.at(from, 7), v.at(OUTSIDE, 0))) {
            harness.send(WAN, &ping).expect(WAN, &ping.reply());
        }
    }
}

#[test]
fn an_unowned_address_of_the_tunnel_does_not_follow_the_default_route() {
    for v in BOTH {
        let (mut harness, packet) = (Harness::with_nat(), udp(v, ALICE, "10.9.77.1"));
        harness.send(A, &packet).expect(A, &packet.error(v.ip(IN_TUNNEL), NO_ROUTE, 0));
        let packet = udp(v, IN_TUNNEL, SERVER);
        harness.send(Place::Host, &packet).expect(Place::Host, &packet.error(v.ip(SERVER), NO_HOST, 0));
    }
}

#[test]
fn when_steered_only_the_kernel_s_routes_lead_into_tunnels() {
    for v in BOTH {
        let mut harness = Harness::new();
        harness.apply(RouterChange::Host(Box::new(HostView { follows_kernel_routes: true, ..host_view() })));
        let steer =
            |prefix| crate::mirror::routes(0, prefix, RouteSet { is_to_tun: true, ..RouteSet::default() });
        harness.apply(RouterChange::Allow(v.net("172.16.0.0/16"), TunnelId(1)));
        harness.apply(RouterChange::Allow(v.net("10.1.0.5/32"), TunnelId(2)));
        let (routed, unrouted) = (udp(v, PRINTER, "172.16.1.1"), udp(v, PRINTER, "172.16.2.1"));
        harness.change_mirror(&steer("172.16.1.0/24"));
        harness.send(LAN, &routed).expect(A, &routed.hop());
        harness.send(LAN, &unrouted).expect(LAN, &unrouted.error(v.ip(INSIDE), PROHIBITED, 0));
        harness.send(A, &unrouted.reply()).expect(LAN, &unrouted.reply().hop());
        harness.change_mirror(&steer("172.16.0.0/12"));
        harness.send(LAN, &unrouted).expect(A, &unrouted.hop());
        let unowned = udp(v, PRINTER, "172.17.0.1");
        harness.send(LAN, &unowned).expect(LAN, &unowned.error(v.ip(INSIDE), NO_ROUTE, 0));
    }
}

#[test]
fn errors_are_limited_but_leave_room_for_too_big() {
    for v in BOTH {
        let (mut harness, lost) = (Harness::new(), vec![udp(v, ALICE, "10.9.77.1").bytes(); 200]);
        assert_eq!(harness.send_all(A, &lost).all_at(A).len(), 50);
        let large = udp(v, PRINTER, BOB).with_len(1500);
        harness.send(LAN, &large).expect(LAN, &large.error(v.ip(INSIDE), TOO_BIG, TUNNEL_MTU as u32));
        harness.wait(1);
        assert_eq!(harness.send_all(A, &lost).all_at(A).len(), 50);
    }
}

#[test]
fn no_error_is_about_an_error_a_later_fragment_or_a_group() {
    for v in BOTH {
        let (mut harness, lost) = (Harness::new(), udp(v, ALICE, "10.9.77.1"));
        harness.send(A, &lost.reply().error(v.ip(ALICE), CLOSED_PORT, 0)).expect_nothing();
        harness.send_all(A, &[lost.fragment(8, &[0; 8], false)]).expect_nothing();
        assert_eq!(harness.drops(DropReason::NoRoute), 2);
        let deny =
            vec![lanegate_router::Rule { prefix: v.net("0.0.0.0/0"), protocol: None, ports: Vec::new() }];
        harness.apply(RouterChange::Policy(
            None,
            Box::new(lanegate_router::Policy { deny, ..Default::default() }),
        ));
        for group in v.pick(["224.0.0.9", "10.1.0.255"], ["ff02::1", "ff0e::9"]) {
            harness.send(A, &lost.to(SocketAddr::new(group.parse().unwrap(), 9))).expect_nothing();
        }
        assert_eq!(harness.drops(DropReason::Denied), 2);
    }
}
