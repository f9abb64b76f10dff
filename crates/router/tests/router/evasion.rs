//! Ways in which a peer might get round its rules, `Relay = off` or the source check.

use lanegate_packet::DropReason;
use lanegate_packet::tunnel::TunnelId;
use lanegate_router::{Forward, HostView, Policy, Protocol, RouterChange, Rule};

use crate::harness::*;
use crate::packets::*;

/// The host's address on a link that is not a port.
const ELSEWHERE: &str = "192.168.7.1";

fn rules(prefixes: &[&str]) -> Vec<Rule> {
    let prefixes =
        prefixes.iter().flat_map(|it| if it.contains(':') { vec![it.parse().unwrap()] } else { nets(it) });
    prefixes.map(|prefix| Rule { prefix, protocol: None, ports: Vec::new() }).collect()
}

fn set(harness: &mut Harness, peer: u32, permit: Vec<Rule>, deny: Vec<Rule>) {
    harness.apply(RouterChange::Policy(
        Some(TunnelId(peer)),
        Box::new(Policy { permit, deny, ..Policy::default() }),
    ));
}

fn with_other_link(mut harness: Harness) -> Harness {
    let other_addresses = nets(&format!("{ELSEWHERE}/24"));
    harness.apply(RouterChange::Host(Box::new(HostView { other_addresses, ..host_view() })));
    harness
}

fn is_dropped(harness: &mut Harness, place: Place, packet: Vec<u8>, reason: DropReason) -> bool {
    let before = harness.drops(reason);
    let sent = harness.send_all(place, &[packet]);
    let is_dropped = harness.drops(reason) > before;
    assert_eq!(is_dropped, sent.0.iter().all(|(at, _)| *at == place), "{sent:?}");
    is_dropped
}

#[test]
fn an_error_may_quote_only_a_packet_to_the_peer_itself() {
    for v in BOTH {
        // The first rule permits the quoted connection, and the second the error too.
        for protocol in [Some(Protocol::Tcp), None] {
            let mut harness = Harness::new();
            let permit = rules(&["10.1.0.0/24"]).into_iter().map(|rule| Rule { protocol, ..rule });
            set(&mut harness, 1, permit.collect(), vec![]);
            let is_denied = [ALICE, BOB].map(|host| {
                let error =
                    tcp(ACK).between(v.at(PRINTER, 22), v.at(host, 5000)).error(v.ip(ALICE), TOO_BIG, 1280);
                is_dropped(&mut harness, A, error.bytes(), DropReason::Denied)
            });
            assert_eq!(is_denied, [false, true]);
        }
    }
}

#[test]
fn a_denied_gateway_is_not_reached_by_broadcast_multicast_or_a_link_local_address() {
    let v4 = ["10.9.255.255", "192.168.7.255", "255.255.255.255", "224.0.0.1"].map(|it| it.parse().unwrap());
    let v6 = [Version::V6.ip("10.9.0.0"), "ff02::1".parse().unwrap(), "fe80::1".parse().unwrap()];
    let gateway = || rules(&["10.9.0.1/32", "192.168.7.1/32"]);
    for alias in v4.into_iter().chain(v6) {
        let mut harness = with_other_link(Harness::with_ports(Vec::new()));
        let v = if v6.contains(&alias) { Version::V6 } else { Version::V4 };
        let named = vec![Rule { prefix: alias.into(), protocol: None, ports: Vec::new() }];
        for (permit, deny, expected) in [
            (vec![], rules(&["10.1.0.0/24"]), false),
            (vec![], gateway(), true),
            (rules(&["0.0.0.0/0"]), gateway(), true),
            (named.clone(), gateway(), false),
            (named, vec![], false),
        ] {
            set(&mut harness, 1, permit.clone(), deny);
            let packet = Body::Udp.between(v.at(ALICE, 5000), (alias, 53).into());
            assert_eq!(
                is_dropped(&mut harness, A, packet.bytes(), DropReason::Denied),
                expected,
                "{alias} {permit:?}"
            );
        }
    }
}

#[test]
fn a_rule_for_link_local_addresses_holds_although_the_gateway_is_denied() {
    let (mut harness, v) = (Harness::new(), Version::V6);
    set(&mut harness, 1, rules(&["fe80::/10"]), rules(&["0.0.0.0/0"]));
    let packet = tcp(SYN).between(v.at(ALICE, 5000), "[fe80::1]:179".parse().unwrap());
    harness.send(A, &packet).expect(Place::Host, &packet);
}

#[test]
fn a_peer_with_every_address_cannot_send_from_ours() {
    for v in BOTH {
        let mut harness = with_other_link(Harness::with_nat());
        harness.apply(RouterChange::Allow(v.net("0.0.0.0/0"), TunnelId(1)));
        harness.apply(RouterChange::Relay(true));
        let mut is_forged = |from, to| {
            let packet = Body::Udp.between(v.at(from, 1), v.at(to, 1)).with_len(100);
            is_dropped(&mut harness, A, packet.bytes(), DropReason::SourceNotAllowed)
        };
        for to in [PRINTER, BOB] {
            assert!([IN_TUNNEL, INSIDE, OUTSIDE, ELSEWHERE].into_iter().all(|from| is_forged(from, to)));
            assert!(!is_forged(SERVER, to));
        }
        assert!(is_forged(IN_TUNNEL, IN_TUNNEL));
    }
}

#[test]
fn a_hairpin_obeys_relay_and_the_rules_for_where_it_ends() {
    for v in BOTH {
        let mut harness = Harness::new();
        let forward = Forward { protocol: 6, port: 8080, target: v.at(BOB, 80) };
        harness.apply(nat(&[OUTSIDE], 1024..=65535, vec![forward]));
        let request = tcp(SYN).between(v.at(ALICE, 5000), v.at(OUTSIDE, 8080));
        let reply = tcp(SYN | ACK).between(v.at(BOB, 80), v.at(OUTSIDE, 5000));
        assert!(is_dropped(&mut harness, A, request.bytes(), DropReason::RelayOff));

        harness.apply(RouterChange::Relay(true));
        let are_denied = |harness: &mut Harness| {
            [(A, &request), (B, &reply)]
                .map(|(at, it)| is_dropped(harness, at, it.bytes(), DropReason::Denied))
        };
        set(&mut harness, 2, vec![], rules(&["10.0.0.0/8"]));
        assert_eq!(are_denied(&mut harness), [false, false]);
        set(&mut harness, 1, vec![], rules(&["10.0.0.0/8"]));
        assert_eq!(are_denied(&mut harness), [true, true]);
    }
}

#[test]
fn no_header_hides_a_port_from_the_rules() {
    let mut harness = Harness::new();
    let ssh = |rule| Rule { protocol: Some(Protocol::Tcp), ports: vec![22..=22], ..rule };
    set(&mut harness, 1, vec![], rules(&["10.1.0.0/24"]).into_iter().map(ssh).collect());
    let (ah, mobility, hip, shim6, experimental, gre) = (51, 135, 139, 140, 253, 47);
    for (v, protocol) in
        BOTH.into_iter().flat_map(|v| [ah, mobility, hip, shim6, experimental, gre].map(|it| (v, it)))
    {
        let plain = tcp(SYN).between(v.at(ALICE, 5000), v.at(PRINTER, 22)).bytes();
        let (header, segment) = plain.split_at(header_len(&plain));
        let mut bytes = [header, &[6, 0, 0, 0, 0, 0, 0, 0], segment].concat();
        bytes[v.pick(9, 6)] = protocol;
        lanegate_packet::ip::resize(&mut bytes, plain.len() + 8, 0).unwrap();
        assert_eq!(
            is_dropped(&mut harness, A, bytes, DropReason::Denied),
            protocol != gre,
            "{v:?} {protocol}"
        );
    }
}
