//! The fast path does exactly what the slow path does.

use std::num::NonZeroU64;

use fastrand::Rng;
use lanegate_packet::tunnel::{Datagram, Inner, TunnelId};
use lanegate_packet::{DropReason, Path};
use lanegate_router::{Forward, HostView, Policy, Protocol, RouterChange, Rule};
use proptest::prelude::*;

use crate::damage::damage;
use crate::harness::*;
use crate::packets::*;

const ODD: [&str; 8] =
    [IN_TUNNEL, OUTSIDE, INSIDE, SERVER, "10.1.0.255", "10.1.0.9", "169.254.0.1", "0.0.0.0"];

const LENS: [usize; 9] = [0, 45, 46, 60, 100, 1420, 1421, 1500, 1501];

fn sample(rng: &mut Rng, v: Version) -> (Place, Vec<u8>) {
    let usual = [
        (LAN, PRINTER, ALICE),
        (A, ALICE, PRINTER),
        (A, ALICE, BOB),
        (B, BOB, SERVER),
        (WAN, SERVER, OUTSIDE),
    ];
    let (place, from, to) = rng.choice(usual).unwrap();
    let [from, to] =
        [from, to].map(|usual| if rng.usize(..8) == 0 { rng.choice(ODD).unwrap() } else { usual });
    let place = if rng.usize(..8) == 0 { rng.choice([A, B, LAN, WAN]).unwrap() } else { place };
    let ports = [rng.choice([0, 2000, 2001]).unwrap(), rng.choice([53, LISTEN_PORT, LISTEN_PORT]).unwrap()];
    // These are the ports of a reply to a NAT flow.
    let ports =
        if from == SERVER && rng.bool() { [ports[1], rng.choice([2000, 8080]).unwrap()] } else { ports };
    // These are the ports of a reply to a connection that a peer has accepted.
    let ports = if from == ALICE && rng.bool() { [ports[1], ports[0]] } else { ports };
    let body =
        rng.choice([Body::Udp, Body::Udp, tcp(SYN), tcp(ACK), tcp(ACK), tcp(RST), Body::Ping]).unwrap();
    let packet = Packet {
        ttl: rng.choice([1, 2, 64, 64, 255]).unwrap(),
        id: rng.u16(..),
        tcp_options: vec![2, 4, 0xff, 0xff],
        ..body.between(v.at(from, ports[0]), v.at(to, ports[1]))
    };
    let mut bytes = packet.with_len(rng.choice(LENS).unwrap()).bytes();
    // Some packets are for a listener, or would be but for their first word.
    let header_len = v.pick(20, 40);
    if rng.usize(..4) == 0 && bytes.len() >= header_len {
        bytes =
            crate::listeners::packet(v, from, to, rng.bool(), &bytes[rng.choice([4, header_len]).unwrap()..]);
    }
    bytes.extend(vec![0; rng.choice([0, 0, 7]).unwrap()]);
    if rng.usize(..4) == 0 {
        damage(&mut bytes, rng);
    }
    (place, bytes)
}

fn policy(rng: &mut Rng, v: Version) -> Policy {
    let mut rules = || {
        let count = rng.usize(..5).saturating_sub(2);
        let mut rule = || Rule {
            prefix: v.net(rng.choice(["0.0.0.0/0", "10.1.0.0/24", "10.9.0.0/16", "203.0.113.7/32"]).unwrap()),
            protocol: rng.choice([None, None, Some(Protocol::Tcp), Some(Protocol::Udp)]).unwrap(),
            ports: Vec::from_iter(rng.bool().then_some(53..=2000)),
        };
        (0..count).map(|_| rule()).collect()
    };
    let (permit, deny) = (rules(), rules());
    Policy { permit, deny, bits_per_second: NonZeroU64::new(rng.choice([0, 0, 100_000, 1 << 30]).unwrap()) }
}

fn change(rng: &mut Rng, v: Version) -> RouterChange {
    let host = HostView {
        follows_kernel_routes: rng.usize(..4) == 0,
        other_addresses: if rng.usize(..4) == 0 { nets("10.9.1.2/32") } else { Vec::new() },
        ..host_view()
    };
    let forwards =
        Vec::from_iter(rng.bool().then_some(Forward { protocol: 17, port: 8080, target: v.at(BOB, 2001) }));
    match rng.usize(..15) {
        0 => RouterChange::Relay(rng.bool()),
        1 => RouterChange::Allow(
            v.net(rng.choice(["10.9.1.0/24", "10.9.1.2/32"]).unwrap()),
            TunnelId(rng.u32(1..3)),
        ),
        2 => RouterChange::Allow(v.net("10.1.0.5/32"), TunnelId(3)),
        3 => RouterChange::Disallow(v.net("10.1.0.5/32")),
        4 => RouterChange::Host(Box::new(host)),
        5..=7 => nat(&[OUTSIDE], 2000..=2000, forwards),
        8 => RouterChange::Nat(None),
        9 => {
            RouterChange::Policy(None, Box::new(if rng.bool() { policy(rng, v) } else { Policy::default() }))
        }
        10 | 11 => {
            if rng.usize(..4) == 0 {
                RouterChange::Listeners(Box::default())
            } else {
                crate::listeners::table()
            }
        }
        _ => RouterChange::Policy(Some(TunnelId(rng.u32(1..3))), Box::new(policy(rng, v))),
    }
}

/// Offers one packet, sends any tunnel datagram in it back to its sender, and describes all results.
fn outcome(harness: &mut Harness, place: Place, bytes: &[u8], ecn: u8, vlan: Option<u16>) -> String {
    match place {
        Place::Peer(id) => {
            let packet = Inner {
                frame: harness.batch.context.allocator.copy(bytes).unwrap(),
                tunnel: TunnelId(id),
                ecn,
            };
            harness.router.route_from_tunnels(&mut vec![packet], &mut harness.batch);
        }
        _ => {
            let mut frame = framed(bytes);
            frame.splice(12..12, vlan.into_iter().flat_map(|id| (0x8100_a000 | u32::from(id)).to_be_bytes()));
            harness.put(place, &frame)
        }
    }
    let mut datagrams: Vec<Datagram> = std::mem::take(&mut harness.batch.to_decrypt);
    let received: Vec<(Path, u8, Vec<u8>)> =
        datagrams.iter().map(|it| (it.path, it.class, it.frame.to_vec())).collect();
    harness.router.encapsulate_udp(&mut datagrams, &mut harness.batch);
    let marks: Vec<_> = harness.batch.to_encrypt.iter().map(|it| it.ecn).collect();
    let offloads: Vec<_> = harness.batch.to_devices.iter().flatten().map(|it| it.checksum()).collect();
    let mut others = harness.collect().0;
    others.retain(|(place, _)| !matches!(place, Place::Device(_)));
    let framed = harness.frames.iter_mut().map(|(_, frame)| {
        let header_len = if frame[12..14] == [0x81, 0] { 18 } else { 14 };
        &mut frame[header_len..]
    });
    // The identifier of an IPv6 fragment is random.
    for packet in framed.chain(others.iter_mut().map(|(_, packet)| &mut packet[..])) {
        if packet.len() >= 48 && packet[0] >> 4 == 6 && packet[6] == 44 {
            packet[44..48].fill(0);
        }
    }
    format!("{received:?} {marks:?} {offloads:?} {others:?} {:?}", harness.frames)
}

/// The fast path leaves a known sender's datagram with a wrong UDP checksum to the tunnel's tag.
fn has_valid_ip_header(bytes: &[u8]) -> bool {
    let ipv4 = etherparse::Ipv4Header::from_slice(bytes);
    ipv4.is_ok_and(|(it, _)| it.header_checksum == it.calc_header_checksum())
        || (bytes.len() > 48 && bytes[0] >> 4 == 6 && bytes[46..48] != [0, 0])
}

proptest! {
    #[test]
    fn both_paths_agree_on_every_packet(seed: u64, finishes_checksums: bool, is_tagged: bool) {
        let (mut rng, mut ports) = (Rng::with_seed(seed), ports());
        let (usual_version, usual_vlan) = (rng.choice(BOTH).unwrap(), is_tagged.then_some(7));
        ports[0].1.finishes_checksums = finishes_checksums;
        ports.iter_mut().for_each(|(config, _)| config.vlan = usual_vlan);
        let [mut fast, mut slow] = [(); 2].map(|()| Harness::with_ports(ports.clone()));
        slow.router.disable_fast_path();
        for _ in 0..300 {
            let v = if rng.usize(..8) == 0 { rng.choice(BOTH).unwrap() } else { usual_version };
            let vlan = if rng.usize(..16) == 0 { rng.choice([None, Some(0), Some(8)]).unwrap() } else { usual_vlan };
            if rng.usize(..15) == 0 {
                let change = change(&mut rng, v);
                [&mut fast, &mut slow].into_iter().for_each(|harness| harness.apply(change.clone()));
            }
            if rng.usize(..10) == 0 {
                let changes = crate::mirror::random_change(&mut rng, v);
                [&mut fast, &mut slow].into_iter().for_each(|harness| harness.change_mirror(&changes));
            }
            if rng.usize(..40) == 0 {
                let seconds = rng.choice([1, 200]).unwrap();
                let [released, expected] = [&mut fast, &mut slow].map(|it| it.wait(seconds).0.len());
                prop_assert_eq!(released, expected);
            }
            // A run of equal packets uses up a rate limit's burst allowance.
            let ((place, bytes), ecn) = (sample(&mut rng, v), rng.u8(..4));
            for _ in 0..if rng.usize(..100) == 0 { 100 } else { 1 } {
                let refused = slow.drops(DropReason::BadChecksum);
                let expected = outcome(&mut slow, place, &bytes, ecn, vlan);
                if slow.drops(DropReason::BadChecksum) == refused || !has_valid_ip_header(&bytes) {
                    prop_assert_eq!(outcome(&mut fast, place, &bytes, ecn, vlan), expected, "{:?} {:?}", place, bytes);
                }
            }
        }
    }
}

#[test]
fn a_new_sender_s_checksum_is_always_checked() {
    for v in BOTH {
        let mut harness = Harness::new();
        let datagram = Body::Udp.between(v.at(SERVER, 7), v.at(OUTSIDE, LISTEN_PORT)).with_len(60);
        let mut damaged = datagram.bytes();
        damaged[v.pick(21, 9)] ^= 1;
        harness.send_all(WAN, &[datagram.bytes(), damaged.clone(), damaged]).expect_nothing();
        assert_eq!((harness.batch.to_decrypt.len(), harness.drops(DropReason::BadChecksum)), (1, 2));
    }
}
