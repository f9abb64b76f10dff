//! Three routers act as one, whichever of them each packet reaches.

use std::num::NonZeroU64;

use lanegate_packet::DropReason;
use lanegate_packet::tunnel::TunnelId;
use lanegate_router::{Policy, RouterChange, Rule, Shard};

use crate::link::neighbour_frame;
use crate::packets::*;
use crate::rig::*;

const SIZE: usize = 3;

struct Team(Vec<Rig>);

impl Team {
    fn new(homes: usize, changes: &[RouterChange]) -> Self {
        let mut team =
            Self(Shard::team(SIZE, homes, None).into_iter().map(|it| Rig::seated(ports(), it)).collect());
        changes.iter().for_each(|change| team.apply(change));
        team
    }

    fn apply(&mut self, change: &RouterChange) {
        self.0.iter_mut().for_each(|rig| rig.apply(change.clone()));
    }

    fn settle(&mut self) -> Sent {
        while let Some((to, errand)) = self.0.iter_mut().find_map(|rig| rig.router.errands.pop()) {
            let rig = &mut self.0[to];
            rig.router.take_errand(errand, &mut rig.context);
        }
        Sent(self.0.iter_mut().flat_map(|rig| rig.collect().0).collect())
    }

    /// Each packet goes to the router after the last one's.
    fn send_all(&mut self, first: usize, place: Place, packets: &[Vec<u8>]) -> Sent {
        let mut sent: Vec<_> = (first..)
            .zip(packets.chunks(1))
            .flat_map(|(at, it)| self.0[at % SIZE].send_all(place, it).0)
            .collect();
        sent.extend(self.settle().0);
        Sent(sent)
    }

    fn send(&mut self, router: usize, place: Place, packet: &Packet) -> Sent {
        self.send_all(router, place, &[packet.bytes()])
    }
}

/// As workers and as a pipeline, each IP version, and each pair of routers.
fn cases() -> impl Iterator<Item = (usize, Version, usize, usize)> {
    let pairs = |(homes, v)| (0..SIZE * SIZE).map(move |pair| (homes, v, pair / SIZE, pair % SIZE));
    [SIZE, 1].into_iter().flat_map(|homes| BOTH.map(|v| (homes, v))).flat_map(pairs)
}

#[test]
fn replies_errors_and_hairpins_find_their_flow_and_no_port_is_given_twice() {
    for (homes, v, one, other) in cases() {
        let mut team = Team::new(homes, &[nat(&[OUTSIDE], 2000..=2009, Vec::new())]);
        let [alice, bob] = [ALICE, BOB].map(|host| Body::Udp.between(v.at(host, 2000), v.at(SERVER, 53)));
        let outside = [(A, &alice), (B, &bob)]
            .map(|(place, packet)| source_of(&team.send(one, place, packet).one_at(WAN)));
        assert_ne!(outside[0], outside[1]);
        for ((place, packet), outside) in [(A, &alice), (B, &bob)].into_iter().zip(outside) {
            team.send(other, place, packet).expect(WAN, &packet.from(outside).hop());
            team.send(other, WAN, &packet.from(outside).reply()).expect(place, &packet.reply().hop());
            let error = |packet: &Packet| packet.error(v.ip(SERVER), CLOSED_PORT, 0);
            team.send(other, WAN, &error(&packet.from(outside))).expect(place, &error(packet).hop());
        }
        team.send(one, A, &alice.to(outside[1])).expect_nothing();
        team.send(other, B, &bob.to(outside[0])).expect(A, &bob.from(outside[1]).to(alice.from).hop());
    }
}

#[test]
fn fragments_meet_in_one_place() {
    for (homes, v, one, other) in cases().filter(|(homes, ..)| *homes > 1) {
        let mut team = Team::new(homes, &[nat(&[OUTSIDE], 2000..=2009, Vec::new())]);
        let packet = Packet { may_fragment: true, ..Body::Udp.between(v.at(ALICE, 2000), v.at(SERVER, 53)) }
            .with_len(3000);
        let outside = packet.from(v.at(OUTSIDE, 2000));
        team.send_all(one, A, &packet.fragments(1200)).expect_pieces(WAN, &outside.hop(), 1500);
        let reply = |packet: &Packet| Packet { may_fragment: true, ..packet.reply() };
        team.send_all(other, WAN, &reply(&outside).fragments(1200)).expect_pieces(
            A,
            &reply(&packet).hop(),
            TUNNEL_MTU,
        );
    }
}

fn policy(policy: Policy) -> RouterChange {
    RouterChange::Policy(None, Box::new(policy))
}

fn deny_all() -> RouterChange {
    let deny = nets("0.0.0.0/0").into_iter().map(|prefix| Rule { prefix, protocol: None, ports: Vec::new() });
    policy(Policy { deny: deny.collect(), ..Policy::default() })
}

#[test]
fn a_peer_may_answer_through_any_router() {
    for (homes, v, one, other) in cases() {
        let mut team = Team::new(homes, &[deny_all()]);
        let question = Body::Udp.between(v.at(PRINTER, 1), v.at(BOB, 2));
        team.send(other, B, &question.reply()).one_at(B);
        team.send(one, LAN, &question).expect(B, &question.hop());
        team.send(other, B, &question.reply()).expect(LAN, &question.reply().hop());
    }
}

#[test]
fn a_rate_limit_is_one_for_the_whole_team() {
    let limit = [policy(Policy { bits_per_second: NonZeroU64::new(1000), ..Policy::default() })];
    let packets =
        vec![Body::Udp.between(BOTH[0].at(PRINTER, 1), BOTH[0].at(BOB, 2)).with_len(1024).bytes(); 600];
    let mut alone = Rig::new();
    alone.apply(limit[0].clone());
    let allowed = alone.send_all(LAN, &packets).all_at(B).len();
    assert!(allowed < 200);
    assert_eq!(Team::new(SIZE, &limit).send_all(0, LAN, &packets).all_at(B).len(), allowed);
}

#[test]
fn a_packet_between_routers_never_reaches_the_tunnel_s_next_owner() {
    let mut team = Team::new(SIZE, &[deny_all()]);
    let [to_alice, to_bob] =
        [ALICE, BOB].map(|host| Body::Udp.between(BOTH[0].at(PRINTER, 1), BOTH[0].at(host, 2)));
    team.0[0].send_all(LAN, &[to_alice.bytes(), to_bob.bytes()]).expect_nothing();
    team.apply(&RouterChange::Closed(TunnelId(1)));
    team.settle().expect(B, &to_bob.hop());
    assert_eq!(team.0[1].drops(DropReason::SessionExpired), 1);
}

#[test]
fn a_neighbour_s_new_address_reaches_the_router_that_uses_it() {
    let (v, neighbour, new_mac) = (Version::V4, "10.1.0.9", [2, 0, 0, 0, 0, 9]);
    let (mut team, packet) = (Team::new(SIZE, &[]), Body::Udp.between(v.at(ALICE, 1), v.at(neighbour, 2)));
    team.send(1, A, &packet).expect_nothing();
    team.0[0].put(LAN, &neighbour_frame(v, true, neighbour, INSIDE));
    team.settle().expect(LAN, &packet.hop());

    let mut announcement = neighbour_frame(v, false, neighbour, neighbour);
    announcement[22..28].copy_from_slice(&new_mac);
    team.0[0].put(LAN, &announcement);
    team.settle().expect_nothing();
    team.0[1].send(A, &packet).expect(LAN, &packet.hop());
    assert_eq!(team.0[1].frames[0].1[..6], new_mac);
}
