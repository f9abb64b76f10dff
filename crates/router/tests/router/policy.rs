//! `Permit` and `Deny`.

use std::ops::RangeInclusive;

use lanegate_packet::DropReason;
use lanegate_packet::tunnel::TunnelId;
use lanegate_router::{Policy, Protocol, RouterChange, Rule};

use crate::harness::*;
use crate::packets::*;

fn any(prefix: &str) -> Vec<Rule> {
    nets(prefix).into_iter().map(|prefix| Rule { prefix, protocol: None, ports: Vec::new() }).collect()
}

fn only(prefix: &str, protocol: Protocol, ports: &[RangeInclusive<u16>]) -> Vec<Rule> {
    any(prefix)
        .into_iter()
        .map(|rule| Rule { protocol: Some(protocol), ports: ports.to_vec(), ..rule })
        .collect()
}

fn set(harness: &mut Harness, peer: Option<u32>, permit: Vec<Rule>, deny: Vec<Rule>) {
    harness.apply(RouterChange::Policy(
        peer.map(TunnelId),
        Box::new(Policy { permit, deny, bits_per_second: None }),
    ));
}

/// Whether Alice may open this. It is the same in both IP versions.
fn passes(harness: &mut Harness, body: Body, host: &str, port: u16) -> bool {
    let [v4, v6] = BOTH.map(|v| {
        let (packet, before) =
            (body.between(v.at(ALICE, 5000), v.at(host, port)), harness.drops(DropReason::Denied));
        let sent = harness.send(A, &packet);
        if harness.drops(DropReason::Denied) == before {
            assert_ne!(sent.0[0].0, A);
            return true;
        }
        sent.expect(A, &packet.error(v.ip(IN_TUNNEL), PROHIBITED, 0));
        false
    });
    assert_eq!(v4, v6);
    v4
}

#[test]
fn the_longest_prefix_decides_and_deny_wins_a_tie() {
    let mut harness = Harness::with_nat();
    for (permit, deny, printer, server) in [
        (vec![], vec![], true, true),
        (any("10.1.0.0/24"), vec![], true, false),
        (vec![], any("10.0.0.0/8"), false, true),
        (any("10.1.0.0/24"), any("10.0.0.0/8"), true, false),
        (any("0.0.0.0/0"), any("10.1.0.5/32"), false, true),
        (any("10.1.0.0/24"), any("10.1.0.0/24"), false, false),
        ([any("0.0.0.0/0"), any("10.1.0.5/32")].concat(), any("10.1.0.0/24"), true, true),
    ] {
        set(&mut harness, Some(1), permit, deny);
        assert_eq!(
            [PRINTER, SERVER].map(|host| passes(&mut harness, Body::Udp, host, 53)),
            [printer, server]
        );
    }
}

#[test]
fn rules_name_protocols_and_ports() {
    let mut harness = Harness::new();
    let permit = [
        only("10.1.0.0/24", Protocol::Tcp, &[22..=22, 8000..=8099]),
        only("10.1.0.0/24", Protocol::Icmp, &[]),
    ];
    set(&mut harness, Some(1), permit.concat(), vec![]);
    let ports = [21, 22, 7999, 8000, 8099, 8100];
    assert_eq!(
        ports.map(|port| passes(&mut harness, tcp(SYN), PRINTER, port)),
        [false, true, false, true, true, false]
    );
    assert!(passes(&mut harness, Body::Ping, PRINTER, 0) && !passes(&mut harness, Body::Udp, PRINTER, 22));
}

#[test]
fn rules_cover_other_peers_and_the_gateway_with_and_without_ports() {
    for mut harness in [Harness::new(), Harness::with_ports(Vec::new())] {
        harness.apply(RouterChange::Relay(true));
        assert!(passes(&mut harness, Body::Udp, BOB, 1) && passes(&mut harness, Body::Udp, IN_TUNNEL, 1));
        set(&mut harness, None, vec![], any("10.0.0.0/8"));
        assert_eq!(
            [BOB, IN_TUNNEL, INSIDE].map(|host| passes(&mut harness, Body::Ping, host, 0)),
            [false; 3]
        );
    }
}

#[test]
fn each_key_that_a_peer_lacks_comes_from_the_default() {
    let mut harness = Harness::with_nat();
    let reached =
        |harness: &mut Harness| [PRINTER, IN_TUNNEL, SERVER].map(|host| passes(harness, Body::Udp, host, 53));
    set(&mut harness, None, any("10.0.0.0/8"), any("10.1.0.5/32"));
    assert_eq!(reached(&mut harness), [false, true, false]);
    set(&mut harness, Some(1), any("0.0.0.0/0"), vec![]);
    assert_eq!(reached(&mut harness), [false, true, true]);
    set(&mut harness, Some(1), vec![], any("10.9.0.1/32"));
    assert_eq!(reached(&mut harness), [true, false, false]);
    harness.apply(RouterChange::TunnelRemoved(TunnelId(1)));
    assert_eq!(reached(&mut harness), [false, true, false]);
}

#[test]
fn replies_pass_and_open_nothing_else() {
    for (v, body) in BOTH.into_iter().flat_map(|v| [Body::Udp, tcp(SYN), Body::Ping].map(|body| (v, body))) {
        let mut harness = Harness::new();
        set(&mut harness, None, vec![], any("0.0.0.0/0"));
        let asked = body.between(v.at(PRINTER, 900), v.at(ALICE, 22));
        let is_denied = |harness: &mut Harness, packet: &Packet| {
            harness.send(A, packet).expect(A, &packet.error(v.ip(IN_TUNNEL), PROHIBITED, 0))
        };
        let error = asked.error(v.ip(ALICE), CLOSED_PORT, 0);
        is_denied(&mut harness, &asked.reply());
        harness.send(A, &error).expect_nothing();
        harness.send(LAN, &asked).expect(A, &asked.hop());
        harness.send(A, &asked.reply()).expect(LAN, &asked.reply().hop());
        harness.send(A, &error).expect(LAN, &error.hop());
        is_denied(&mut harness, &asked.reply().to(v.at(PRINTER, 901)));
        if body != Body::Udp {
            is_denied(&mut harness, &body.between(asked.to, asked.from));
        }
        harness.wait(10_000);
        is_denied(&mut harness, &asked.reply());
        harness.send(LAN, &asked);
        harness.apply(RouterChange::TunnelRemoved(TunnelId(1)));
        is_denied(&mut harness, &asked.reply());
    }
}

#[test]
fn fragments_cannot_slip_through() {
    for v in BOTH {
        let mut harness = Harness::new();
        set(&mut harness, Some(1), vec![], only("10.1.0.0/24", Protocol::Tcp, &[22..=22]));
        let to = |port| tcp(SYN).between(v.at(ALICE, 5000), v.at(PRINTER, port)).with_len(100);
        harness.send_all(A, &to(80).fragments(8)).expect_fragments(LAN, &to(80).hop(), 56);
        let (allowed, mut denied) = (to(80).fragments(8), to(22).fragments(8));
        denied.reverse();
        assert_eq!(harness.send_all(A, &denied).all_at(A).len(), 1);
        let overlapping = [&allowed[..1], &to(22).fragments(16)[..1], &allowed[1..]].concat();
        harness.send_all(A, &overlapping).expect_nothing();
        assert_eq!((harness.drops(DropReason::Denied), harness.drops(DropReason::BadFragment)), (1, 2));
    }
}

#[test]
fn a_source_route_cannot_carry_a_packet_past_the_rules() {
    let (mut harness, v) = (Harness::with_nat(), Version::V4);
    let loose_source_route = vec![0x83, 7, 4, 10, 7, 7, 7, 0];
    let packet =
        Packet { ip_options: loose_source_route, ..Body::Udp.between(v.at(ALICE, 1), v.at("10.1.0.2", 1)) };
    set(&mut harness, None, vec![], any("10.7.0.0/16"));
    harness.send(A, &Packet { ip_options: Vec::new(), ..packet.clone() });
    assert_eq!(harness.drops(DropReason::Denied), 0);
    harness.send(A, &packet);
    assert_eq!(harness.drops(DropReason::Denied), 1);
}
