//! MTUs and fragments, of inner packets and of the underlay's.

use lanegate_packet::tunnel::Datagram;
use lanegate_packet::{DropReason, Path};
use lanegate_router::{Forward, RouterChange};

use crate::harness::*;
use crate::packets::*;

fn inward(v: Version, len: usize) -> Packet {
    Body::Udp.between(v.at(PRINTER, 1), v.at(ALICE, 2)).with_len(len)
}

fn underlay(v: Version, len: usize) -> Packet {
    Body::Udp.between(v.at(OUTSIDE, LISTEN_PORT), v.at(SERVER, 4000)).with_len(len)
}

fn send_datagram(harness: &mut Harness, packet: &Packet) -> Sent {
    let frame = harness.batch.context.allocator.copy(&packet.data).unwrap();
    harness.router.encapsulate_udp(
        &mut vec![Datagram { frame, path: Path::to(packet.to), class: 0 }],
        &mut harness.batch,
    );
    harness.collect()
}

#[test]
fn what_is_too_big_is_refused_or_cut() {
    for v in BOTH {
        let (mut harness, full, over) = (Harness::new(), inward(v, TUNNEL_MTU), inward(v, TUNNEL_MTU + 1));
        harness.send(LAN, &full).expect(A, &full.hop());
        harness.send(LAN, &over).expect(LAN, &over.error(v.ip(INSIDE), TOO_BIG, TUNNEL_MTU as u32));
        let over = inward(v, 1501).reply();
        harness.send(A, &over).expect(A, &over.error(v.ip(IN_TUNNEL), TOO_BIG, 1500));
    }
    let (mut harness, large) = (Harness::new(), Packet { may_fragment: true, ..inward(Version::V4, 4000) });
    harness.send(LAN, &large).expect_fragments(A, &large.hop(), TUNNEL_MTU);
    harness.send_all(LAN, &large.fragments(1480)).expect_fragments(A, &large.hop(), TUNNEL_MTU);
}

#[test]
fn jumbo_frames_pass_whole() {
    for v in BOTH {
        let mut ports = ports();
        ports.iter_mut().for_each(|(config, _)| config.mtu = 9000);
        let (mut harness, packet) = (Harness::with_ports(ports), inward(v, 8920));
        harness.apply(RouterChange::TunnelMtu(8920));
        harness.send(LAN, &packet).expect(A, &packet.hop());
        harness.send(A, &packet.reply()).expect(LAN, &packet.reply().hop());
        assert_eq!(send_datagram(&mut harness, &underlay(v, 9000)).one_at(WAN).len(), 9000);
    }
}

#[test]
fn the_underlay_is_put_together_and_cut() {
    for v in BOTH {
        let (mut harness, packet) = (Harness::with_nat(), underlay(v, 4000));
        let mut fragments = packet.reply().fragments(1400);
        fragments.reverse();
        fragments.insert(1, fragments[0].clone());
        harness.send_all(WAN, &fragments).expect_nothing();
        let received: Vec<_> =
            harness.batch.to_decrypt.iter().map(|it| (it.path.socket_address(), it.frame.to_vec())).collect();
        assert_eq!(received, [(packet.to, packet.data.clone())]);

        let mut expected = packet.bytes();
        if v == Version::V4 {
            expected[26..28].fill(0);
        }
        assert_eq!(
            without_id(&join(&send_datagram(&mut harness, &packet).all_at(WAN), 1500)),
            without_id(&expected)
        );
    }
}

#[test]
fn an_incomplete_packet_is_given_up_after_a_minute() {
    for v in BOTH {
        let (mut harness, packet) = (Harness::new(), inward(v, 300).to(v.at(INSIDE, LISTEN_PORT)));
        let first = packet.fragments(200).remove(0);
        harness.send_all(LAN, std::slice::from_ref(&first)).expect_nothing();
        harness.send_all(WAN, &underlay(v, 300).reply().fragments(200)[..1]).expect_nothing();
        harness.wait(59).expect_nothing();
        harness
            .wait(1)
            .expect(LAN, &Packet { data: first, ..packet.error(v.ip(INSIDE), REASSEMBLY_EXPIRED, 0) });
        assert_eq!(harness.drops(DropReason::FragmentsIncomplete), 2);
    }
}

#[test]
fn a_long_first_header_does_not_multiply_fragments() {
    let (v, mut harness) = (Version::V6, Harness::new());
    harness.apply(nat(
        &[OUTSIDE],
        1024..=65535,
        vec![Forward { protocol: 17, port: 53, target: v.at(BOB, 53) }],
    ));
    let packet = Body::Udp.between(v.at(SERVER, 1), v.at(OUTSIDE, 53)).with_len(40 + 8 + 1200);
    let data = packet.bytes().split_off(40);
    let mut first = packet.fragment(0, &data[..8], true);
    // Hop-by-hop options of 1200 bytes, which every fragment would have to repeat.
    first.splice(40..40, [44, 149].into_iter().chain([0; 1198]));
    first[4..7].copy_from_slice(&[4, 192, 0]);
    harness.send_all(WAN, &[first, packet.fragment(8, &data[8..], false)]).expect_nothing();
    assert_eq!(harness.drops(DropReason::TooBig), 1);
}

#[test]
fn an_ipv6_path_mtu_is_learned_from_credible_reports_and_forgotten() {
    let (v, mut harness) = (Version::V6, Harness::with_nat());
    let packet = underlay(v, 1500);
    let report = |harness: &mut Harness, mtu| {
        harness.send(WAN, &packet.error(v.ip("192.0.2.1"), TOO_BIG, mtu)).expect_nothing()
    };
    report(&mut harness, 1300);
    send_datagram(&mut harness, &packet).expect(WAN, &packet);
    report(&mut harness, 1279);
    send_datagram(&mut harness, &packet).expect(WAN, &packet);
    report(&mut harness, 1300);
    report(&mut harness, 1400);
    harness.wait(599);
    send_datagram(&mut harness, &packet).expect_fragments(WAN, &packet, 1300);
    harness.wait(1);
    send_datagram(&mut harness, &packet).expect(WAN, &packet);
}
