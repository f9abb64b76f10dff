//! The fast path does exactly what the slow path does.

use fastrand::Rng;
use lanegate_packet::tunnel::{Datagram, Inner, TunnelId};
use lanegate_packet::{DropReason, Path};
use lanegate_router::{HostView, Policy, RouterChange};
use proptest::prelude::*;

use crate::damage::damage;
use crate::harness::*;
use crate::packets::Version::V4;
use crate::packets::*;

const ODD: [&str; 8] =
    [IN_TUNNEL, OUTSIDE, INSIDE, SERVER, "10.1.0.255", "10.1.0.9", "169.254.0.1", "0.0.0.0"];

fn sample(rng: &mut Rng) -> (Place, Vec<u8>) {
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
    let ports = if from == SERVER && rng.bool() { [ports[1], 2000] } else { ports };
    let body =
        rng.choice([Body::Udp, Body::Udp, tcp(SYN), tcp(ACK), tcp(ACK), tcp(RST), Body::Ping]).unwrap();
    let packet = Packet {
        ttl: rng.choice([1, 2, 64, 64, 255]).unwrap(),
        id: rng.u16(..),
        tcp_options: vec![2, 4, 0xff, 0xff],
        ..body.between(V4.at(from, ports[0]), V4.at(to, ports[1]))
    };
    let mut bytes = packet.with_len(rng.choice([0, 45, 46, 100, 1420, 1421, 1500, 1501]).unwrap()).bytes();
    bytes.extend(vec![0; rng.choice([0, 0, 7]).unwrap()]);
    if rng.usize(..4) == 0 {
        damage(&mut bytes, rng);
    }
    (place, bytes)
}

fn change(rng: &mut Rng) -> RouterChange {
    let steered = HostView { follows_kernel_routes: true, ..host_view() };
    let denial = lanegate_router::Rule { prefix: V4.net("10.1.0.0/24"), protocol: None, ports: Vec::new() };
    match rng.usize(..10) {
        0 => RouterChange::Relay(rng.bool()),
        1 => RouterChange::Allow(V4.net("10.9.1.0/24"), TunnelId(rng.u32(1..3))),
        2 => RouterChange::Allow(V4.net("10.1.0.5/32"), TunnelId(3)),
        3 => RouterChange::Disallow(V4.net("10.1.0.5/32")),
        4 => RouterChange::Host(Box::new(if rng.usize(..4) == 0 { steered } else { host_view() })),
        5 | 8 | 9 => nat(&[OUTSIDE], 2000..=2000, Vec::new()),
        6 => RouterChange::Nat(None),
        _ => RouterChange::Policy(
            None,
            Box::new(Policy {
                deny: Vec::from_iter((rng.usize(..4) == 0).then_some(denial)),
                ..Policy::default()
            }),
        ),
    }
}

/// Offers one packet, sends any tunnel datagram in it back to its sender, and describes all results.
fn outcome(harness: &mut Harness, place: Place, bytes: &[u8], ecn: u8) -> String {
    match place {
        Place::Peer(id) => {
            let packet = Inner {
                frame: harness.batch.context.allocator.copy(bytes).unwrap(),
                tunnel: TunnelId(id),
                ecn,
            };
            harness.router.route_from_tunnels(&mut vec![packet], &mut harness.batch);
        }
        _ => harness.put(place, &framed(bytes)),
    }
    let mut datagrams: Vec<Datagram> = std::mem::take(&mut harness.batch.to_decrypt);
    let received: Vec<(Path, u8, Vec<u8>)> =
        datagrams.iter().map(|it| (it.path, it.class, it.frame.to_vec())).collect();
    harness.router.encapsulate_udp(&mut datagrams, &mut harness.batch);
    let marks: Vec<_> = harness.batch.to_encrypt.iter().map(|it| it.ecn).collect();
    let offloads: Vec<_> = harness.batch.to_devices.iter().flatten().map(|it| it.checksum()).collect();
    format!("{received:?} {marks:?} {offloads:?} {:?} {:?}", harness.collect(), harness.frames)
}

proptest! {
    #[test]
    fn both_paths_agree_on_every_packet(seed: u64, finishes_checksums: bool) {
        let (mut rng, mut ports) = (Rng::with_seed(seed), ports());
        ports[0].1.finishes_checksums = finishes_checksums;
        let [mut fast, mut slow] = [(); 2].map(|()| Harness::with_ports(ports.clone()));
        slow.router.disable_fast_path();
        for _ in 0..300 {
            if rng.usize(..20) == 0 {
                let change = change(&mut rng);
                [&mut fast, &mut slow].into_iter().for_each(|harness| harness.apply(change.clone()));
            }
            if rng.usize(..10) == 0 {
                let changes = crate::mirror::random_change(&mut rng);
                [&mut fast, &mut slow].into_iter().for_each(|harness| harness.change_mirror(&changes));
            }
            let ((place, bytes), ecn, refused) = (sample(&mut rng), rng.u8(..4), slow.drops(DropReason::BadChecksum));
            let expected = outcome(&mut slow, place, &bytes, ecn);
            // The fast path leaves a known sender's damaged datagram to the tunnel's tag.
            let is_udp_s = bytes.len() > 20 && etherparse::Ipv4Header::from_slice(&bytes).is_ok_and(|(it, _)| it.header_checksum == it.calc_header_checksum());
            if slow.drops(DropReason::BadChecksum) == refused || !is_udp_s {
                prop_assert_eq!(outcome(&mut fast, place, &bytes, ecn), expected, "{:?} {:?}", place, bytes);
            }
        }
    }
}

#[test]
fn a_new_sender_s_checksum_is_always_checked() {
    let (mut harness, datagram) =
        (Harness::new(), Body::Udp.between(V4.at(SERVER, 7), V4.at(OUTSIDE, LISTEN_PORT)).with_len(60));
    let mut damaged = datagram.bytes();
    damaged[21] ^= 1;
    harness.send_all(WAN, &[datagram.bytes(), damaged.clone(), damaged]).expect_nothing();
    assert_eq!((harness.batch.to_decrypt.len(), harness.drops(DropReason::BadChecksum)), (1, 2));
}
