//! RFC 4787, 5382, 5508 and 7857, and forwarded ports.

use lanegate_packet::DropReason;
use lanegate_packet::tunnel::TunnelId;
use lanegate_router::{DIAL_PORTS, Forward, MappingEvent, NatConfig, Role, RouterChange, Uplink};

use crate::harness::*;
use crate::packets::*;

const OPENERS: [Body; 3] = [Body::Udp, tcp(SYN), Body::Ping];

/// Below the NAT's range, so that the port must change.
fn request(v: Version, body: Body) -> Packet {
    body.between(v.at(ALICE, 700), v.at(SERVER, 80))
}

fn with_forward() -> Harness {
    let mut harness = Harness::new();
    let forwards = BOTH.map(|v| Forward { protocol: 6, port: 8080, target: v.at(BOB, 80) });
    harness.apply(nat(&[OUTSIDE], 1024..=65535, forwards.into()));
    harness
}

#[test]
fn errors_are_translated_both_ways_and_neither_end_nor_refresh_a_flow() {
    for (v, body) in BOTH.into_iter().flat_map(|v| OPENERS.map(|body| (v, body))) {
        let (mut harness, out) =
            (Harness::with_nat(), Packet { ip_options: vec![1; 8], ..request(v, body) }.with_len(200));
        let outside = harness.open(A, &out);
        let (back, router) = (out.from(outside).reply(), v.ip("192.0.2.1"));
        for (kind, parameter) in [(TOO_BIG, 1300), (TTL_EXPIRED, 0), (CLOSED_PORT, 0)] {
            let error = out.from(outside).error(router, kind, parameter);
            harness.send(WAN, &error).expect(A, &out.error(router, kind, parameter).hop());
            let error = out.reply().error(v.ip("10.9.1.1"), kind, parameter);
            harness.send(A, &error).expect(WAN, &back.error(outside.ip(), kind, parameter).hop());
        }
        assert_eq!(harness.router.nat_flows(), 1);
        for _ in 0..38 {
            harness.wait(10);
            harness.send(WAN, &out.from(outside).error(router, CLOSED_PORT, 0));
            harness.send(A, &out.reply().error(v.ip(ALICE), CLOSED_PORT, 0));
        }
        assert_eq!(harness.router.nat_flows(), 0);
    }
}

#[test]
fn an_error_may_quote_only_eight_bytes_or_carry_extensions() {
    let (v, mut harness) = (Version::V4, Harness::with_nat());
    let out = request(v, tcp(SYN));
    let outside = harness.open(A, &out);
    for len in [28, 140] {
        let error = |about: &Packet| {
            let mut error = about.error(v.ip(SERVER), TTL_EXPIRED, 0);
            error.data.resize(len, 0x20);
            error
        };
        harness.send(WAN, &error(&out.from(outside))).expect(A, &error(&out).hop());
    }
}

#[test]
fn damaged_and_unrelated_errors_stay_out() {
    for v in BOTH {
        let (mut harness, out) = (Harness::with_nat(), request(v, Body::Udp));
        let seen = out.from(harness.open(A, &out));
        let mut error = seen.error(v.ip(SERVER), CLOSED_PORT, 0);
        let mut damaged = error.bytes();
        *damaged.last_mut().unwrap() ^= 1;
        harness.send_all(WAN, &[damaged]).expect_nothing();
        harness.send(WAN, &seen.to(v.at(SERVER, 81)).error(v.ip(SERVER), CLOSED_PORT, 0)).expect_nothing();
        if v == Version::V4 {
            error.data[10] ^= 1;
            harness.send(WAN, &error).expect_nothing();
        }
    }
}

#[test]
fn peers_meet_at_their_outside_ends_and_so_do_their_errors() {
    for (v, body) in BOTH.into_iter().flat_map(|v| [(v, Body::Udp), (v, tcp(SYN))]) {
        let (mut harness, alice, bob) = (Harness::with_nat(), v.at(ALICE, 700), v.at(BOB, 700));
        harness.apply(RouterChange::Relay(true));
        let alice_outside = harness.open(A, &body.between(alice, v.at(SERVER, 80)));
        let bob_outside = harness.open(B, &body.between(bob, v.at(SERVER, 80)));
        harness.send(B, &body.between(bob, alice_outside)).expect_nothing();
        let (sent, arrived) = (body.between(alice, bob_outside), body.between(alice_outside, bob));
        harness.send(A, &sent).expect(B, &arrived.hop());
        harness.send(B, &arrived.reply()).expect(A, &sent.reply().hop());
        harness
            .send(B, &arrived.error(bob.ip(), CLOSED_PORT, 0))
            .expect(A, &sent.error(bob_outside.ip(), CLOSED_PORT, 0).hop());
    }
}

#[test]
fn fragments_pass_both_ways_in_any_order() {
    for v in BOTH {
        for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
            let shuffled = |packet: &Packet| order.map(|at| packet.fragments(1200).remove(at));
            let (mut harness, out) = (Harness::with_nat(), request(v, Body::Udp).with_len(3000));
            let outside = harness.open(A, &request(v, Body::Udp));
            harness.send_all(A, &shuffled(&out)).expect_fragments(WAN, &out.from(outside).hop(), 1248);
            harness.send_all(WAN, &shuffled(&out.from(outside).reply())).expect_fragments(
                A,
                &out.reply().hop(),
                1248,
            );
        }
    }
}

#[test]
fn a_flood_of_fragments_harms_neither_whole_packets_nor_those_in_order() {
    let (v, mut harness) = (Version::V4, Harness::with_nat());
    let out = request(v, Body::Udp);
    let back = out.from(harness.open(A, &out)).reply();
    let junk = |id| Packet { id, ..back.from(v.at("192.0.2.9", 1)) }.fragment(8, &[0; 1400], true);
    harness.send_all(WAN, &(0..5000).map(junk).collect::<Vec<_>>()).expect_nothing();
    assert!(harness.drops(DropReason::FragmentsIncomplete) > 0);
    harness.send(WAN, &back).expect(A, &out.reply().hop());
    let mut fragments = back.clone().with_len(2000).fragments(1200);
    fragments.splice(1..1, (5000..5100).map(junk));
    harness.send_all(WAN, &fragments).expect_fragments(A, &out.reply().with_len(2000).hop(), TUNNEL_MTU);
}

#[test]
fn two_hosts_fragments_get_different_identifiers() {
    let (v, mut harness) = (Version::V4, Harness::with_nat());
    let ids = [(A, ALICE), (B, BOB)].map(|(peer, host)| {
        let fragments = request(v, Body::Udp).from(v.at(host, 700)).with_len(2000).fragments(1200);
        harness.send_all(peer, &fragments).all_at(WAN)[0][4..6].to_vec()
    });
    assert_ne!(ids[0], ids[1]);
}

#[test]
fn simultaneous_open_works_and_an_early_syn_gets_no_answer() {
    for (v, role) in BOTH.into_iter().flat_map(|v| [(v, Role::Outside), (v, Role::Inside)]) {
        let mut ports = ports();
        ports[0].0.role = role;
        let mut harness = Harness::with_ports(ports);
        harness.apply(nat(&[OUTSIDE], 1024..=65535, Vec::new()));
        let (alice, outside, server) = (v.at(ALICE, 5000), v.at(OUTSIDE, 5000), v.at(SERVER, 80));
        harness.send(WAN, &tcp(SYN).between(server, outside)).expect_nothing();
        harness.wait(6).expect_nothing();
        for body in [SYN, SYN | ACK, ACK].map(tcp) {
            assert_eq!(harness.open(A, &body.between(alice, server)), outside);
            harness.send(WAN, &body.between(server, outside)).expect(A, &body.between(server, alice).hop());
        }
    }
}

/// Whether a connection is still there `idle` seconds after the server's and the client's last segments.
fn survives(last: &[(Place, Body)], idle: u64) -> bool {
    let (v, mut harness) = (Version::V4, Harness::with_nat());
    let (alice, server) = (v.at(ALICE, 700), v.at(SERVER, 80));
    let outside = harness.open(A, &tcp(SYN).between(alice, server));
    for &(place, body) in [(WAN, tcp(SYN | ACK)), (A, tcp(ACK))].iter().chain(last) {
        match place {
            WAN => harness
                .send(WAN, &body.between(server, outside))
                .expect(A, &body.between(server, alice).hop()),
            _ => assert_eq!(harness.open(A, &body.between(alice, server)), outside),
        }
    }
    harness.wait(idle);
    !harness.send(WAN, &tcp(ACK).between(server, outside)).0.is_empty()
}

#[test]
fn a_connection_may_idle_for_two_hours_until_it_is_closed_or_reset() {
    let stray_reset = Body::Tcp { flags: RST, sequence: 1 << 31, acknowledged: 0 };
    for open in [&[][..], &[(A, tcp(FIN | ACK))], &[(WAN, stray_reset)], &[(WAN, tcp(RST)), (A, tcp(ACK))]] {
        assert!(survives(open, 7440) && !survives(open, 9700), "{open:?}");
    }
    for closed in [&[(WAN, tcp(RST))][..], &[(A, tcp(RST))], &[(A, tcp(FIN | ACK)), (WAN, tcp(FIN | ACK))]] {
        assert!(survives(closed, 240) && !survives(closed, 302), "{closed:?}");
    }
}

#[test]
fn a_reset_opens_nothing() {
    let mut harness = Harness::with_nat();
    harness.send(A, &request(Version::V4, tcp(RST))).all_at(A);
    assert_eq!((harness.router.nat_flows(), harness.drops(DropReason::NoNatMapping)), (0, 1));
}

#[test]
fn the_last_port_works_and_the_gateway_s_own_are_left_alone() {
    for v in BOTH {
        let mut harness = Harness::with_nat();
        harness.apply(RouterChange::ListenTcp(Some(4430)));
        let mut outside_port = |body, port| {
            let out = request(v, body).from(v.at(ALICE, port));
            let outside = harness.open(A, &out);
            harness.send(WAN, &out.from(outside).reply()).expect(A, &out.reply().hop());
            outside.port()
        };
        assert_eq!([outside_port(Body::Udp, 65535), outside_port(Body::Ping, 65535)], [65535; 2]);
        assert!(!DIAL_PORTS.contains(&outside_port(tcp(SYN), 65535)));
        assert_ne!(outside_port(tcp(SYN), 4430), 4430);
        assert_ne!(outside_port(Body::Udp, LISTEN_PORT), LISTEN_PORT);
        assert_eq!([700, 701].map(|port| outside_port(Body::Udp, port) % 2), [0, 1]);
    }
}

#[test]
fn an_echo_of_all_zeros_has_a_valid_checksum() {
    let (v, mut harness) = (Version::V4, Harness::with_nat());
    let out = Packet { data: vec![0; 32], ..Body::Ping.between(v.at(ALICE, 0), v.at(SERVER, 0)) };
    let outside = harness.open(A, &out);
    let reply = harness.send(WAN, &out.from(outside).reply()).one_at(A);
    assert_eq!(reply[20..], [&[0, 0, 0xff, 0xff][..], &[0; 36]].concat());
}

#[test]
fn udp_without_a_checksum_stays_so() {
    let (v, mut harness) = (Version::V4, Harness::with_nat());
    let unsummed = |packet: &Packet| [&packet.bytes()[..26], &[0, 0]].concat();
    let out = request(v, Body::Udp);
    let bytes = harness.send_all(A, &[unsummed(&out)]).one_at(WAN);
    let seen = out.from(source_of(&bytes));
    assert_eq!(bytes, unsummed(&seen.hop()));
    assert_eq!(harness.send_all(WAN, &[unsummed(&seen.reply())]).one_at(A), unsummed(&out.reply().hop()));
}

#[test]
fn traceroute_and_too_big_see_the_gateway_from_both_sides() {
    for v in BOTH {
        let (mut harness, out) = (Harness::with_nat(), request(v, Body::Udp));
        let dying = Packet { ttl: 1, ..out.clone() };
        harness.send(A, &dying).expect(A, &dying.error(v.ip(IN_TUNNEL), TTL_EXPIRED, 0));
        let back = out.from(harness.open(A, &out)).reply();
        let (dying, large) = (Packet { ttl: 1, ..back.clone() }, back.with_len(1500));
        harness.send(WAN, &dying).expect(WAN, &dying.error(v.ip(OUTSIDE), TTL_EXPIRED, 0));
        harness.send(WAN, &large).expect(WAN, &large.error(v.ip(OUTSIDE), TOO_BIG, TUNNEL_MTU as u32));
    }
}

#[test]
fn a_forwarded_port_leads_to_its_peer_from_outside_and_from_behind() {
    for v in BOTH {
        let (mut harness, bob) = (with_forward(), v.at(BOB, 80));
        let syn = tcp(SYN).between(v.at(SERVER, 999), v.at(OUTSIDE, 8080));
        harness.send(WAN, &syn).expect(B, &syn.to(bob).hop());
        harness.send(B, &syn.to(bob).reply()).expect(WAN, &syn.reply().hop());
        harness.send(WAN, &Packet { body: Body::Udp, ..syn.clone() }).expect_nothing();
        for forged in [ALICE, PRINTER, IN_TUNNEL, OUTSIDE] {
            harness.send(WAN, &syn.from(v.at(forged, 999))).expect_nothing();
        }
        let (sent, arrived) = (syn.from(v.at(ALICE, 5000)), tcp(SYN).between(v.at(OUTSIDE, 5000), bob));
        harness.apply(RouterChange::Relay(true));
        harness.send(A, &sent).expect(B, &arrived.hop());
        harness.send(B, &arrived.reply()).expect(A, &sent.reply().hop());
        assert_ne!(harness.open(A, &tcp(SYN).between(v.at(ALICE, 8080), syn.from)).port(), 8080);
    }
}

#[test]
fn only_its_own_peer_may_report_errors_about_a_forwarded_port() {
    for v in BOTH {
        let (mut harness, syn) = (with_forward(), tcp(SYN).between(v.at(SERVER, 999), v.at(OUTSIDE, 8080)));
        let error = |reporter| syn.to(v.at(BOB, 80)).error(v.ip(reporter), CLOSED_PORT, 0);
        harness.send(B, &error(BOB)).expect(WAN, &syn.error(v.ip(OUTSIDE), CLOSED_PORT, 0).hop());
        harness.send(A, &error(ALICE)).expect_nothing();
    }
}

#[test]
fn random_ports_are_spread_over_a_narrow_range() {
    let (mut harness, v) = (Harness::with_nat(), Version::V4);
    harness.apply(nat(&[OUTSIDE], 61_000..=64_999, Vec::new()));
    let mut quarters = [0; 4];
    for port in 2000..2400 {
        let outside = harness.open(A, &request(v, Body::Udp).from(v.at(ALICE, port)));
        quarters[usize::from(outside.port() - 61_000) / 1000] += 1;
    }
    // Each quarter is due 100, with a standard deviation of 9.
    assert!(quarters.iter().all(|count| *count > 40), "{quarters:?}");
}

/// How many of the 64 ports the peer gets.
fn take_ports(harness: &mut Harness, peer: u32, host: &str) -> usize {
    let v = Version::V4;
    let packets: Vec<_> = (1..=64).map(|port| request(v, Body::Udp).from(v.at(host, port)).bytes()).collect();
    harness.send_all(Place::Peer(peer), &packets).0.iter().filter(|(place, _)| *place == WAN).count()
}

#[test]
fn one_peer_cannot_use_up_the_ports() {
    let (v, mut harness) = (Version::V4, Harness::new());
    harness.apply(nat(&[OUTSIDE], 2000..=2063, Vec::new()));
    assert_eq!(
        [(1, ALICE), (1, "10.9.1.3"), (2, BOB)].map(|(peer, host)| take_ports(&mut harness, peer, host)),
        [48, 0, 12]
    );
    harness.wait(1);
    let refused = request(v, Body::Udp);
    harness.send(A, &refused).expect(A, &refused.error(v.ip(IN_TUNNEL), PROHIBITED, 0));
    harness.wait(400);
    assert_eq!(take_ports(&mut harness, 1, ALICE), 48);
}

#[test]
fn an_address_that_moves_costs_its_old_peer_nothing_for_good() {
    let (v, mut harness) = (Version::V4, Harness::new());
    harness.apply(nat(&[OUTSIDE], 2000..=2063, Vec::new()));
    take_ports(&mut harness, 1, ALICE);
    harness.wait(100);
    harness.apply(RouterChange::Allow(v.net("10.9.1.2/32"), TunnelId(2)));
    for port in 1..=48 {
        harness.send(B, &Body::Udp.between(v.at(ALICE, port), v.at(SERVER, 81)));
    }
    harness.wait(400);
    assert_eq!(take_ports(&mut harness, 1, "10.9.1.3"), 48);
}

#[test]
fn a_reused_identifier_inherits_nothing() {
    for v in BOTH {
        let (mut harness, out) = (Harness::with_nat(), request(v, Body::Udp));
        let outside = harness.open(A, &out);
        let fragments = out.clone().with_len(2000).fragments(1200);
        harness.send_all(A, &fragments[..1]).expect_nothing();
        harness.apply(RouterChange::TunnelRemoved(TunnelId(1)));
        harness.send(WAN, &out.from(outside).reply()).expect_nothing();
        harness.send_all(A, &fragments[1..]).expect_nothing();
        assert_ne!(harness.open(A, &out.to(v.at(SERVER, 81))), outside);
        harness.wait(70).expect_nothing();
    }
}

#[test]
fn a_disabled_peers_ports_are_soon_free_and_the_log_has_each_start_and_end() {
    let (v, mut harness) = (Version::V4, Harness::with_nat());
    let log = harness.router.mapping_log();
    log.take(true);
    let from = |address, port| Body::Udp.between(v.at(address, port), v.at(SERVER, 80));
    for port in 2000..3000 {
        harness.open(A, &from(ALICE, port));
        harness.open(B, &from(BOB, port));
    }
    // A second flow of a mapping is no event.
    harness.open(A, &from(ALICE, 2000).to(v.at(SERVER, 81)));
    assert_eq!(harness.router.nat_port_usage().used, 2000);
    harness.apply(RouterChange::EndFlows(TunnelId(1)));
    let (flows, _) = harness.router.list_nat_flows(0..usize::MAX);
    assert!(flows.len() == 1000 && flows.iter().all(|it| it.mapping.inside.ip() == v.ip(BOB)));
    harness.wait(1);
    assert_eq!((harness.router.nat_flows(), harness.router.nat_port_usage().used), (1000, 1000));

    let mut open = Vec::new();
    for event in log.take(false).events {
        match event {
            MappingEvent::Start(_, mapping, _) => open.push(mapping),
            MappingEvent::End(_, mapping) => {
                _ = open.remove(open.iter().position(|it| *it == mapping).unwrap())
            }
            MappingEvent::TunnelRemoved(_) => panic!("no peer was removed"),
        }
    }
    assert_eq!(open, flows.iter().map(|it| it.mapping).collect::<Vec<_>>());
}

/// An uplink's IPv6 address comes after its IPv4 one, and changes by itself.
#[test]
fn flows_outlast_changes_to_the_other_versions_addresses() {
    for (v, other) in [(Version::V4, Version::V6), (Version::V6, Version::V4)] {
        let with = |others: &[&str]| {
            let addresses = others.iter().map(|it| other.ip(it)).chain([v.ip(OUTSIDE)]).collect();
            let config = NatConfig {
                uplinks: vec![Uplink { port: 0, addresses }],
                ports: 1024..=65535,
                forwards: Vec::new(),
            };
            RouterChange::Nat(Some(Box::new(config)))
        };
        let (mut harness, out) = (Harness::new(), request(v, Body::Udp));
        harness.apply(with(&[]));
        let outside = harness.open(A, &out);
        for others in [&[OUTSIDE][..], &["198.51.100.8", "198.51.100.9"], &["198.51.100.7"]] {
            harness.apply(with(others));
            harness.wait(5);
            assert_eq!(harness.router.nat_flows(), 1);
            harness.send(WAN, &out.from(outside).reply()).expect(A, &out.reply().hop());
            let moved = harness.open(A, &request(other, Body::Udp));
            assert!(others.iter().any(|it| other.ip(it) == moved.ip()), "{moved}");
        }
    }
}
