//! Peers 1 and 2 both have 172.20.0.0/16 as routed IPs.

use std::collections::BTreeSet;

use lanegate_packet::tunnel::TunnelId;
use lanegate_router::{MAIN_TABLE, RouteSet, RouterChange};

use crate::harness::*;
use crate::mirror::routes;
use crate::packets::*;

fn routed_via(v: Version, gateways: &[&str]) -> Harness {
    let mut harness = Harness::new();
    (1..=2).for_each(|peer| harness.apply(RouterChange::Routed(TunnelId(peer), nets("172.20.0.0/16"))));
    let tun_gateways = gateways.iter().map(|gateway| (v.ip(gateway).into(), 1)).collect();
    let set = RouteSet { is_to_tun: true, tun_tables: vec![MAIN_TABLE], tun_gateways, ..RouteSet::default() };
    harness.change_mirror(&routes(0, "172.20.1.0/24", set));
    harness
}

#[test]
fn allowed_ips_win_where_they_are_at_least_as_narrow() {
    for v in BOTH {
        for (prefix, owner) in
            [("0.0.0.0/0", A), ("172.20.0.0/16", Place::Peer(3)), ("172.20.1.0/28", Place::Peer(3))]
        {
            let mut harness = routed_via(v, &[ALICE]);
            harness.apply(RouterChange::Allow(v.net(prefix), TunnelId(3)));
            let packet = Body::Udp.between(v.at(PRINTER, 1), v.at("172.20.1.1", 2));
            harness.send(LAN, &packet).expect(owner, &packet.hop());
            let reply = Body::Udp.between(v.at("172.20.1.1", 2), v.at(PRINTER, 1));
            assert_eq!(harness.send(A, &reply).0.len(), usize::from(owner == A), "{prefix}");
        }
    }
}

#[test]
fn destinations_are_spread_over_the_peers_that_remain() {
    for v in BOTH {
        let mut harness = routed_via(v, &[ALICE, BOB, "10.9.3.2"]);
        let receivers = |harness: &mut Harness| {
            let packets: Vec<_> = (1..60)
                .map(|host| Body::Udp.between(v.at(PRINTER, 1), v.at(&format!("172.20.1.{host}"), 2)).bytes())
                .collect();
            harness
                .send_all(LAN, &packets)
                .0
                .iter()
                .map(|(place, _)| format!("{place:?}"))
                .collect::<BTreeSet<_>>()
        };
        assert!(receivers(&mut harness).iter().eq(["Peer(1)", "Peer(2)"]));
        // The next peer with this identifier must not inherit the routed IPs.
        harness.apply(RouterChange::TunnelRemoved(TunnelId(1)));
        assert!(receivers(&mut harness).iter().eq(["Peer(2)"]));
    }
}
