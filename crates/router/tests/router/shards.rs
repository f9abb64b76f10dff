//! Three workers' routers act as one, whichever of them each packet reaches.

use std::num::NonZeroU64;

use lanegate_packet::DropReason;
use lanegate_packet::tunnel::TunnelId;
use lanegate_router::{Policy, RouterChange, Rule, Shard};

use crate::harness::*;
use crate::link::neighbour_frame;
use crate::packets::*;

const SIZE: usize = 3;

struct Workers(Vec<Harness>);

impl Workers {
    fn new(tunnel_owners: usize, changes: &[RouterChange]) -> Self {
        let mut workers = Self(
            Shard::for_workers(SIZE, tunnel_owners, None)
                .into_iter()
                .map(|it| Harness::with_shard(ports(), it))
                .collect(),
        );
        changes.iter().for_each(|change| workers.apply(change));
        workers
    }

    fn apply(&mut self, change: &RouterChange) {
        self.0.iter_mut().for_each(|harness| harness.apply(change.clone()));
    }

    fn pass_handoffs(&mut self) -> Sent {
        let has_handoffs = |it: &Harness| it.batch.to_other_worker.len() + it.batch.to_all_workers.len() > 0;
        while let Some(sender) = self.0.iter().position(has_handoffs) {
            for notice in std::mem::take(&mut self.0[sender].batch.to_all_workers) {
                let others = self.0.iter_mut().enumerate().filter(|(index, _)| *index != sender);
                others.for_each(|(_, it)| it.router.apply_notice(notice, &mut it.batch));
            }
            if let Some((to, handoff)) = self.0[sender].batch.to_other_worker.pop() {
                let Harness { router, batch, .. } = &mut self.0[to];
                router.route_handoff(handoff, batch);
            }
        }
        Sent(self.0.iter_mut().flat_map(|harness| harness.collect().0).collect())
    }

    /// Each packet goes to the router after the last one's.
    fn send_all(&mut self, first: usize, place: Place, packets: &[Vec<u8>]) -> Sent {
        let mut sent: Vec<_> = (first..)
            .zip(packets.chunks(1))
            .flat_map(|(at, it)| self.0[at % SIZE].send_all(place, it).0)
            .collect();
        sent.extend(self.pass_handoffs().0);
        Sent(sent)
    }

    fn send(&mut self, router: usize, place: Place, packet: &Packet) -> Sent {
        self.send_all(router, place, &[packet.bytes()])
    }
}

/// Every case of: sharded as `workers` or as a pipeline, each IP version, and each pair of routers.
fn cases() -> impl Iterator<Item = (usize, Version, usize, usize)> {
    let pairs =
        |(tunnel_owners, v)| (0..SIZE * SIZE).map(move |pair| (tunnel_owners, v, pair / SIZE, pair % SIZE));
    [SIZE, 1].into_iter().flat_map(|tunnel_owners| BOTH.map(|v| (tunnel_owners, v))).flat_map(pairs)
}

#[test]
fn replies_errors_and_hairpins_find_their_flow_and_no_port_is_given_twice() {
    for (tunnel_owners, v, one, other) in cases() {
        let mut workers = Workers::new(tunnel_owners, &[nat(&[OUTSIDE], 2000..=2009, Vec::new())]);
        let [alice, bob] = [ALICE, BOB].map(|host| Body::Udp.between(v.at(host, 2000), v.at(SERVER, 53)));
        let outside = [(A, &alice), (B, &bob)]
            .map(|(place, packet)| source_of(&workers.send(one, place, packet).one_at(WAN)));
        assert_ne!(outside[0], outside[1]);
        for ((place, packet), outside) in [(A, &alice), (B, &bob)].into_iter().zip(outside) {
            workers.send(other, place, packet).expect(WAN, &packet.from(outside).hop());
            workers.send(other, WAN, &packet.from(outside).reply()).expect(place, &packet.reply().hop());
            let error = |packet: &Packet| packet.error(v.ip(SERVER), CLOSED_PORT, 0);
            workers.send(other, WAN, &error(&packet.from(outside))).expect(place, &error(packet).hop());
        }
        workers.apply(&RouterChange::Relay(true));
        workers.send(one, A, &alice.to(outside[1])).expect_nothing();
        workers.send(other, B, &bob.to(outside[0])).expect(A, &bob.from(outside[1]).to(alice.from).hop());
    }
}

#[test]
fn fragments_meet_in_one_place() {
    for (tunnel_owners, v, one, other) in cases().filter(|(tunnel_owners, ..)| *tunnel_owners > 1) {
        let mut workers = Workers::new(tunnel_owners, &[nat(&[OUTSIDE], 2000..=2009, Vec::new())]);
        let packet = Packet { may_fragment: true, ..Body::Udp.between(v.at(ALICE, 2000), v.at(SERVER, 53)) }
            .with_len(3000);
        let outside = packet.from(v.at(OUTSIDE, 2000));
        workers.send_all(one, A, &packet.fragments(1200)).expect_fragments(WAN, &outside.hop(), 1500);
        let reply = |packet: &Packet| Packet { may_fragment: true, ..packet.reply() };
        workers.send_all(other, WAN, &reply(&outside).fragments(1200)).expect_fragments(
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
    for (tunnel_owners, v, one, other) in cases() {
        let mut workers = Workers::new(tunnel_owners, &[deny_all()]);
        let question = Body::Udp.between(v.at(PRINTER, 1), v.at(BOB, 2));
        workers.send(other, B, &question.reply()).one_at(B);
        workers.send(one, LAN, &question).expect(B, &question.hop());
        workers.send(other, B, &question.reply()).expect(LAN, &question.reply().hop());
    }
}

#[test]
fn a_rate_limit_is_one_for_all_workers() {
    let limit = [policy(Policy { bits_per_second: NonZeroU64::new(1000), ..Policy::default() })];
    let packets =
        vec![Body::Udp.between(BOTH[0].at(PRINTER, 1), BOTH[0].at(BOB, 2)).with_len(1024).bytes(); 600];
    let mut alone = Harness::new();
    alone.apply(limit[0].clone());
    let allowed = alone.send_all(LAN, &packets).all_at(B).len();
    assert!(allowed < 200);
    assert_eq!(Workers::new(SIZE, &limit).send_all(0, LAN, &packets).all_at(B).len(), allowed);
}

#[test]
fn a_packet_between_routers_never_reaches_the_tunnel_s_next_owner() {
    let mut workers = Workers::new(SIZE, &[deny_all()]);
    let [to_alice, to_bob] =
        [ALICE, BOB].map(|host| Body::Udp.between(BOTH[0].at(PRINTER, 1), BOTH[0].at(host, 2)));
    workers.0[0].send_all(LAN, &[to_alice.bytes(), to_bob.bytes()]).expect_nothing();
    workers.apply(&RouterChange::TunnelRemoved(TunnelId(1)));
    workers.pass_handoffs().expect(B, &to_bob.hop());
    assert_eq!(workers.0[1].drops(DropReason::SessionExpired), 1);
}

#[test]
fn a_neighbour_s_new_address_reaches_the_router_that_uses_it() {
    let (v, neighbour, new_mac) = (Version::V4, "10.1.0.9", [2, 0, 0, 0, 0, 9]);
    let (mut workers, packet) =
        (Workers::new(SIZE, &[]), Body::Udp.between(v.at(ALICE, 1), v.at(neighbour, 2)));
    workers.send(1, A, &packet).expect_nothing();
    workers.0[0].put(LAN, &neighbour_frame(v, true, neighbour, INSIDE));
    workers.pass_handoffs().expect(LAN, &packet.hop());

    let mut announcement = neighbour_frame(v, false, neighbour, neighbour);
    announcement[22..28].copy_from_slice(&new_mac);
    workers.0[0].put(LAN, &announcement);
    workers.pass_handoffs().expect_nothing();
    workers.0[1].send(A, &packet).expect(LAN, &packet.hop());
    assert_eq!(workers.0[1].frames[0].1[..6], new_mac);
}
