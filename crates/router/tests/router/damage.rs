//! Damaged and random frames from everywhere.

use etherparse::{EtherType, Ipv4Header};
use fastrand::Rng;
use lanegate_packet::tunnel::TunnelId;
use lanegate_router::{Forward, Policy, Protocol, RouterChange, Rule};
use proptest::prelude::*;

use crate::harness::*;
use crate::packets::*;

/// Good packets, or the fragments of one, to start from.
fn sample(rng: &mut Rng) -> (Place, Vec<Vec<u8>>) {
    let v = BOTH[rng.usize(..2)];
    let (place, from) =
        rng.choice([(A, ALICE), (B, BOB), (WAN, SERVER), (LAN, PRINTER), (Place::Host, IN_TUNNEL)]).unwrap();
    let to =
        rng.choice([ALICE, BOB, SERVER, PRINTER, IN_TUNNEL, OUTSIDE, OUTSIDE, INSIDE, "10.1.0.9"]).unwrap();
    let [from, to] = [from, to].map(|host| v.at(host, rng.choice([2000, 8080, LISTEN_PORT, 65535]).unwrap()));
    let solicitation = Body::Icmp([(13, 0), (135, 0)], 0);
    let flags = rng.u8(..);
    let body = rng.choice([Body::Udp, tcp(SYN), tcp(flags), Body::Ping, Body::Pong, solicitation]).unwrap();
    let mut packet = Packet {
        ttl: rng.choice([1, 64, 64, 255]).unwrap(),
        id: rng.u16(..3),
        may_fragment: rng.bool(),
        ip_options: [7, 4, 0, 0].repeat(rng.usize(..2)),
        tcp_options: vec![1, 2, 4, 0xff, 0xff, 1, 1, 0],
        ..body.between(from, to)
    }
    .with_len(rng.choice([0, 100, 1450, 3000]).unwrap());
    if rng.usize(..4) == 0 {
        // Damage to the quote alone leaves the error's own checksum right.
        packet =
            packet.reply().error(from.ip(), rng.choice([TOO_BIG, CLOSED_PORT]).unwrap(), rng.u32(..2000));
        damage(&mut packet.data, rng);
    }
    (place, if rng.usize(..3) == 0 { packet.fragments(8 * rng.usize(8..200)) } else { vec![packet.bytes()] })
}

pub fn damage(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let len = bytes.len();
    match rng.usize(..8) {
        0 => bytes.truncate(rng.usize(..=len.min(80))),
        1 => *bytes = (0..rng.usize(..100)).map(|_| rng.u8(..)).collect(),
        2 if len >= 48 && bytes[0] >> 4 == 6 => {
            let next = std::mem::replace(&mut bytes[6], rng.choice([0, 43, 44, 60]).unwrap());
            bytes.splice(40..40, [next, rng.u8(..2), 0, rng.u8(..2), 0, 0, 0, 0]);
            bytes[4..6].copy_from_slice(&(len as u16 - 32).to_be_bytes());
        }
        2..5 if len > 0 => {
            for _ in 0..rng.usize(1..4) {
                let any = rng.u8(..);
                bytes[rng.usize(..len.min(70))] = rng.choice([0, 1, 8, 44, 0x4f, 0xff, any]).unwrap();
            }
        }
        _ => {}
    }
    // Without a right header checksum, few damaged packets would get past the first check.
    if let Ok((header, _)) = Ipv4Header::from_slice(bytes) {
        bytes[10..12].copy_from_slice(&header.calc_header_checksum().to_be_bytes());
    }
}

proptest! {
    #![proptest_config(crate::cases(200))]

    #[test]
    fn nothing_panics_and_every_frame_comes_back(seed: u64, has_ports in prop::bool::weighted(0.8)) {
        let (mut rng, mut harness) = (Rng::with_seed(seed), Harness::with_ports(if has_ports { ports() } else { Vec::new() }));
        let forwards = BOTH.map(|v| Forward { protocol: 17, port: 8080, target: v.at(BOB, 2000) });
        harness.apply(nat(&[OUTSIDE], 2000..=2007, forwards.into()));
        harness.apply(RouterChange::Relay(true));
        let deny = nets("0.0.0.0/0").into_iter().map(|prefix| Rule { prefix, protocol: Some(Protocol::Udp), ports: Vec::new() });
        harness.apply(RouterChange::Policy(Some(TunnelId(2)), Box::new(Policy { deny: deny.collect(), ..Policy::default() })));
        for _ in 0..2000 {
            let (place, mut packets) = sample(&mut rng);
            rng.shuffle(&mut packets);
            for mut bytes in packets {
                damage(&mut bytes, &mut rng);
                match place {
                    Place::Device(_) if !has_ports => continue,
                    Place::Device(_) if rng.usize(..20) == 0 => {
                        let ether_type = rng.choice([EtherType::ARP, EtherType::VLAN_TAGGED_FRAME]).unwrap();
                        bytes = ethernet(ether_type, &[&[0, 1, 8, 0, 6, 4, 0, 1][..], &bytes].concat());
                        damage(&mut bytes, &mut rng);
                    }
                    Place::Device(_) => bytes = framed(&bytes),
                    _ => {}
                }
                harness.put(place, &bytes);
            }
            harness.wait(rng.u64(..2));
            prop_assert!(harness.frames.iter().all(|(_, frame)| (60..=1514).contains(&frame.len())));
        }
        harness.wait(10_000);
        prop_assert_eq!((harness.router.nat_flows(), harness.router.next_deadline()), (0, None));
        let pool = harness.pool;
        drop(harness);
        prop_assert_eq!(pool.outstanding(), 0);
    }
}
