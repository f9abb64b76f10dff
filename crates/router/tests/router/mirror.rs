//! Routing by the mirror of the kernel's routes.

use fastrand::Rng;
use lanegate_packet::DropReason;
use lanegate_packet::tunnel::TunnelId;
use lanegate_router::{
    MAIN_TABLE, MirrorChanges, NextHop, Rejection, Role, RouteAction, RouteSet, RouteSetId, RouterChange,
    RoutingRule, RoutingRules, RuleAction, Selectors,
};

use crate::harness::*;
use crate::packets::Version::{V4, V6};
use crate::packets::*;

const FAR: &str = "172.20.0.1";

/// Gives the prefix, in both IP versions, the set with this identifier.
pub fn routes(id: u32, prefix: &str, set: RouteSet) -> MirrorChanges {
    let prefixes = nets(prefix).into_iter().map(|prefix| (prefix, Some(RouteSetId(id)))).collect();
    MirrorChanges { sets: vec![(RouteSetId(id), set)], prefixes, ..MirrorChanges::default() }
}

fn in_table(table: u32, action: RouteAction) -> RouteSet {
    RouteSet { actions: vec![(table, action)], ..RouteSet::default() }
}

/// A network on a link that is no port. No test uses its set's identifier.
pub fn host_network() -> MirrorChanges {
    routes(9, "192.168.7.0/24", in_table(MAIN_TABLE, RouteAction::Host))
}

/// A next hop on each port that has a weight. They are IPv6 ones, which serve both IP versions.
fn by_ports(weights: [u16; 2]) -> RouteAction {
    let hop = |(port, via)| NextHop { port, via: Some(V6.ip(via).into()) };
    let hops = [(0, UPSTREAM), (1, PRINTER)].map(hop).into_iter().zip(weights).filter(|(_, it)| *it > 0);
    RouteAction::Ports { hops: hops.collect(), has_other_links: false }
}

/// One rule and then the main table, for the IP version of the selectors only.
fn with_rule(selectors: Selectors, is_inverted: bool, action: RuleAction) -> MirrorChanges {
    let main = RuleAction::Lookup { table: MAIN_TABLE, min_len: 0 };
    let main = RoutingRule { selectors: Selectors::all(selectors.is_v4()), is_inverted: false, action: main };
    let from_peers = Some(vec![RoutingRule { selectors, is_inverted, action }, main]);
    MirrorChanges { rules: Some(RoutingRules { from_peers, underlay: None }), ..MirrorChanges::default() }
}

/// For the test that compares the fast path with the slow path.
pub fn random_change(rng: &mut Rng, v: Version) -> MirrorChanges {
    let prefix =
        rng.choice(["203.0.113.0/24", "203.0.0.0/16", "10.1.0.4/30", "10.9.2.0/24", "10.9.1.0/28"]).unwrap();
    let actions = [
        by_ports([1, 0]),
        by_ports([0, 1]),
        by_ports([2, 1]),
        RouteAction::Host,
        RouteAction::LeftToKernel(vec![1]),
        RouteAction::Reject(Rejection::Prohibit),
    ];
    let (id, table) = (rng.u32(..4), rng.choice([MAIN_TABLE, MAIN_TABLE, 7]).unwrap());
    let set = RouteSet { is_to_tun: rng.usize(..6) == 0, ..in_table(table, rng.choice(actions).unwrap()) };
    let from = v.net(rng.choice(["0.0.0.0/0", "10.9.1.0/24"]).unwrap());
    let selectors =
        Selectors { from, ports: [None, rng.bool().then_some(53..=53)], ..Selectors::all(v == V4) };
    match rng.usize(..8) {
        0 => MirrorChanges { is_incomplete: Some(rng.usize(..4) == 0), ..MirrorChanges::default() },
        1 => with_rule(selectors, rng.bool(), RuleAction::Lookup { table: 7, min_len: 0 }),
        2 | 3 => MirrorChanges { prefixes: vec![(v.net(prefix), None)], ..MirrorChanges::default() },
        4 | 5 => MirrorChanges { sets: Vec::new(), ..routes(id, prefix, set) },
        _ => routes(id, prefix, set),
    }
}

fn flow(v: Version, port: u16) -> Packet {
    Body::Udp.between(v.at(ALICE, port), v.at(FAR, 53)).with_len(100)
}

#[test]
fn flows_are_spread_by_weight_and_replies_may_come_by_any_port() {
    for v in BOTH {
        let mut ports = ports();
        ports[0].0.role = Role::Inside;
        let mut harness = Harness::with_ports(ports);
        harness.change_mirror(&routes(0, "172.20.0.0/16", in_table(MAIN_TABLE, by_ports([3, 1]))));
        let mut places = || Vec::from_iter((1..=1000).map(|port| harness.send(A, &flow(v, port)).0[0].0));
        let (first, again) = (places(), places());
        assert_eq!(first, again);
        assert!((700..800).contains(&first.iter().filter(|place| **place == WAN).count()));
        let reply = flow(v, 1).reply();
        [WAN, LAN].into_iter().for_each(|port| harness.send(port, &reply).expect(A, &reply.hop()));
    }
}

#[test]
fn a_next_hop_on_an_uplink_without_nat_is_left_out() {
    for v in BOTH {
        let mut harness = Harness::new();
        harness.change_mirror(&routes(0, "172.20.0.0/16", in_table(MAIN_TABLE, by_ports([1, 1]))));
        (1..50).for_each(|port| harness.send(A, &flow(v, port)).expect(LAN, &flow(v, port).hop()));
    }
}

#[test]
fn a_route_that_comes_and_goes_applies_at_once() {
    for (v, prefix) in BOTH.into_iter().flat_map(|v| ["172.20.0.0/24", "172.0.0.0/8"].map(|it| (v, it))) {
        let (mut harness, packet) = (Harness::with_nat(), flow(v, 2000));
        let added = routes(0, prefix, in_table(MAIN_TABLE, by_ports([0, 1])));
        harness.change_mirror(&MirrorChanges { prefixes: Vec::new(), ..added.clone() });
        for _ in 0..3 {
            harness.open(A, &packet);
            harness.change_mirror(&MirrorChanges { sets: Vec::new(), ..added.clone() });
            harness.send(A, &packet).expect(LAN, &packet.hop());
            harness.change_mirror(&MirrorChanges {
                prefixes: vec![(v.net(prefix), None)],
                ..Default::default()
            });
        }
    }
}

#[test]
fn while_the_mirror_is_incomplete_no_packet_takes_a_route_that_may_be_too_wide() {
    for v in BOTH {
        let mut harness = Harness::with_nat();
        harness.apply(RouterChange::Relay(true));
        harness.apply(RouterChange::Allow(v.net("10.9.3.3/32"), TunnelId(3)));
        harness.open(A, &flow(v, 2000));
        harness.change_mirror(&MirrorChanges { is_incomplete: Some(true), ..MirrorChanges::default() });
        let to = |address| Body::Udp.between(v.at(ALICE, 1), v.at(address, 2));
        harness.send_all(A, &[flow(v, 2000).bytes(), to(BOB).bytes()]).expect_nothing();
        assert_eq!(harness.drops(DropReason::RouteUnknown), 2);
        harness.send(A, &to("10.9.3.3")).expect(Place::Peer(3), &to("10.9.3.3").hop());
        harness.send(A, &to(IN_TUNNEL)).expect(Place::Host, &to(IN_TUNNEL));
        harness.change_mirror(&MirrorChanges { is_incomplete: Some(false), ..MirrorChanges::default() });
        harness.open(A, &flow(v, 2000));
    }
}

#[test]
fn a_rule_suppresses_a_short_route_but_no_blackhole() {
    for v in BOTH {
        let (mut harness, packet) = (Harness::new(), flow(v, 2000));
        let only_host_routes = RuleAction::Lookup { table: 7, min_len: v.pick(32, 128) };
        harness.change_mirror(&with_rule(Selectors::all(v == V4), false, only_host_routes));
        harness.change_mirror(&routes(0, "172.20.0.0/16", in_table(MAIN_TABLE, by_ports([0, 1]))));
        harness.change_mirror(&routes(1, "172.20.0.0/24", in_table(7, RouteAction::Host)));
        harness.send(A, &packet).expect(LAN, &packet.hop());
        harness.change_mirror(&routes(
            1,
            "172.20.0.0/24",
            in_table(7, RouteAction::Reject(Rejection::Blackhole)),
        ));
        harness.send(A, &packet).expect_nothing();
    }
}
