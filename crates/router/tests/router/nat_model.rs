//! Compares the NAT with a simple model, a list of flows, under random traffic.

use std::collections::HashMap;
use std::net::SocketAddr;

use proptest::collection::vec;
use proptest::prelude::*;

use crate::harness::*;
use crate::packets::*;

const ADDRESSES: [&str; 3] = [OUTSIDE, "198.51.100.8", "198.51.100.9"];
/// What opens a flow, and its timeout. Answered TCP has a longer one.
const PROTOCOLS: [(Body, u64); 3] = [(Body::Udp, 300), (tcp(SYN), 240), (Body::Ping, 60)];
const ESTABLISHED: u64 = 7440 + 240;

#[derive(Clone, Debug)]
enum Step {
    Out {
        is_v6: bool,
        protocol: usize,
        peer: u32,
        host: u8,
        port: u16,
        remote: (u8, u16),
    },
    /// A packet to an earlier flow's outside address and port, from that flow's remote host or from another.
    In {
        flow: usize,
        remote: Option<(u8, u16)>,
    },
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    let remote = || (1..3u8, 80..82u16);
    let port = prop::sample::select(vec![0, 2000, 2001, 65535]);
    prop_oneof![
        5 => (any::<bool>(), 0..3usize, 1..4u32, 1..3u8, port, remote())
            .prop_map(|(is_v6, protocol, peer, host, port, remote)| Step::Out { is_v6, protocol, peer, host, port, remote }),
        5 => (0..1000usize, prop::option::weighted(0.3, remote())).prop_map(|(flow, remote)| Step::In { flow, remote }),
        1 => prop_oneof![8 => 1..100u64, 2 => 200..400u64, 1 => 7000..10_000u64].prop_map(Step::Wait),
    ]
}

#[derive(Clone, Copy, Debug)]
struct Flow {
    peer: u32,
    protocol: usize,
    inside: SocketAddr,
    outside: SocketAddr,
    remote: SocketAddr,
    used: u64,
    /// Between its timeout and a quarter more, a flow may or may not still exist, or still count as established.
    surely_until: u64,
    at_most_until: u64,
}

impl Flow {
    fn last_for(&mut self, now: u64, surely: u64, at_most: u64) {
        (self.used, self.surely_until, self.at_most_until) =
            (now, now + surely, now + at_most + at_most / 4 + 1);
    }
}

fn remote_end(v: Version, protocol: usize, (host, port): (u8, u16)) -> SocketAddr {
    v.at(&format!("203.0.113.{host}"), if PROTOCOLS[protocol].0 == Body::Ping { 0 } else { port })
}

fn run(steps: Vec<Step>) {
    let mut harness = Harness::new();
    harness.apply(nat(&ADDRESSES, 2000..=2127, Vec::new()));
    let (mut flows, mut pairs, mut now) = (Vec::<Flow>::new(), HashMap::new(), 0);
    for step in steps {
        match step {
            Step::Wait(seconds) => {
                harness.wait(seconds).expect_nothing();
                now += seconds;
            }
            Step::Out { is_v6, protocol, peer, host, port, remote } => {
                let (v, (body, timeout)) = (BOTH[usize::from(is_v6)], PROTOCOLS[protocol]);
                let (inside, remote) =
                    (v.at(&format!("10.9.{peer}.{host}"), port), remote_end(v, protocol, remote));
                let outside = harness.open(Place::Peer(peer), &body.between(inside, remote).with_len(71));
                assert!(
                    ADDRESSES.iter().any(|it| v.ip(it) == outside.ip())
                        && (2000..=2127).contains(&outside.port())
                );
                assert_eq!(
                    *pairs.entry(inside.ip()).or_insert(outside.ip()),
                    outside.ip(),
                    "addresses are paired"
                );
                for flow in flows.iter_mut().filter(|flow| flow.protocol == protocol) {
                    if (flow.inside == inside) != (flow.outside == outside) {
                        assert!(now > flow.surely_until, "{inside} has {outside} beside {flow:?}");
                        flow.at_most_until = 0;
                    }
                }
                let same = flows.iter().position(|it| {
                    (it.protocol, it.inside, it.outside, it.remote) == (protocol, inside, outside, remote)
                });
                let (surely, at_most) = match same.map(|at| flows.remove(at)) {
                    Some(old) if now <= old.surely_until => (
                        old.surely_until - old.used,
                        if old.at_most_until - old.used > 1000 { ESTABLISHED } else { timeout },
                    ),
                    Some(old) if now <= old.at_most_until && old.at_most_until - old.used > 1000 => {
                        (timeout, ESTABLISHED)
                    }
                    _ => (timeout, timeout),
                };
                let mut flow = Flow {
                    peer,
                    protocol,
                    inside,
                    outside,
                    remote,
                    used: 0,
                    surely_until: 0,
                    at_most_until: 0,
                };
                flow.last_for(now, surely, at_most);
                flows.push(flow);
            }
            Step::In { flow, remote } => {
                let Some(&Flow { protocol, outside, remote: own, .. }) = flows.get(flow % flows.len().max(1))
                else {
                    continue;
                };
                let remote =
                    remote.map_or(own, |it| remote_end(BOTH[usize::from(own.is_ipv6())], protocol, it));
                let (body, timeout) = PROTOCOLS[protocol];
                let packet = body.between(outside, remote).with_len(90).reply();
                let sent = harness.send(WAN, &packet);
                let is_match = |it: &&mut Flow| {
                    (it.protocol, it.outside, it.remote) == (protocol, outside, remote)
                        && now <= it.at_most_until
                };
                match flows.iter_mut().find(is_match) {
                    None => sent.expect_nothing(),
                    Some(flow) if now > flow.surely_until && sent.0.is_empty() => flow.at_most_until = 0,
                    Some(flow) => {
                        sent.expect(Place::Peer(flow.peer), &packet.to(flow.inside).hop());
                        let timeout = if body == tcp(SYN) { ESTABLISHED } else { timeout };
                        flow.last_for(now, timeout, timeout);
                    }
                }
            }
        }
        let count = |until: fn(&Flow) -> u64| flows.iter().filter(|flow| now <= until(flow)).count();
        assert!(
            (count(|it| it.surely_until)..=count(|it| it.at_most_until))
                .contains(&harness.router.nat_flows())
        );
    }
    harness.wait(ESTABLISHED * 5 / 4 + 1);
    assert_eq!((harness.router.nat_flows(), harness.router.next_deadline()), (0, None));
}

proptest! {
    #![proptest_config(crate::cases(400))]

    #[test]
    fn the_nat_agrees_with_a_list_of_flows(steps in vec(step(), 1..300)) {
        run(steps);
    }
}
