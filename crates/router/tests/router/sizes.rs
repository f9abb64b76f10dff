//! MTUs and fragments, of inner packets and of the carrier's.

use lanegate_packet::tunnel::Datagram;
use lanegate_packet::{DropReason, Path};
use lanegate_router::{Forward, RouterChange};

use crate::packets::*;
use crate::rig::*;

fn inward(v: Version, len: usize) -> Packet {
    Body::Udp.between(v.at(PRINTER, 1), v.at(ALICE, 2)).with_len(len)
}

fn carrier(v: Version, len: usize) -> Packet {
    Body::Udp.between(v.at(OUTSIDE, LISTEN_PORT), v.at(SERVER, 4000)).with_len(len)
}

fn send_datagram(rig: &mut Rig, packet: &Packet) -> Sent {
    let frame = rig.context.allocator.copy(&packet.data).unwrap();
    rig.router
        .send_datagrams(&mut vec![Datagram { frame, path: Path::to(packet.to), class: 0 }], &mut rig.context);
    rig.collect()
}

#[test]
fn what_is_too_big_is_refused_or_cut() {
    for v in BOTH {
        let (mut rig, full, over) = (Rig::new(), inward(v, TUNNEL_MTU), inward(v, TUNNEL_MTU + 1));
        rig.send(LAN, &full).expect(A, &full.hop());
        rig.send(LAN, &over).expect(LAN, &over.error(v.ip(INSIDE), TOO_BIG, TUNNEL_MTU as u32));
        let over = inward(v, 1501).reply();
        rig.send(A, &over).expect(A, &over.error(v.ip(IN_TUNNEL), TOO_BIG, 1500));
    }
    let (mut rig, large) = (Rig::new(), Packet { may_fragment: true, ..inward(Version::V4, 4000) });
    rig.send(LAN, &large).expect_pieces(A, &large.hop(), TUNNEL_MTU);
    rig.send_all(LAN, &large.fragments(1480)).expect_pieces(A, &large.hop(), TUNNEL_MTU);
}

#[test]
fn jumbo_frames_pass_whole() {
    for v in BOTH {
        let mut ports = ports();
        ports.iter_mut().for_each(|(config, _)| config.mtu = 9000);
        let (mut rig, packet) = (Rig::with_ports(ports), inward(v, 8920));
        rig.apply(RouterChange::TunnelMtu(8920));
        rig.send(LAN, &packet).expect(A, &packet.hop());
        rig.send(A, &packet.reply()).expect(LAN, &packet.reply().hop());
        assert_eq!(send_datagram(&mut rig, &carrier(v, 9000)).one_at(WAN).len(), 9000);
    }
}

#[test]
fn the_carrier_is_put_together_and_cut() {
    for v in BOTH {
        let (mut rig, packet) = (Rig::with_nat(), carrier(v, 4000));
        let mut pieces = packet.reply().fragments(1400);
        pieces.reverse();
        pieces.insert(1, pieces[0].clone());
        rig.send_all(WAN, &pieces).expect_nothing();
        let received: Vec<_> =
            rig.router.received.iter().map(|it| (it.path.socket_address(), it.frame.to_vec())).collect();
        assert_eq!(received, [(packet.to, packet.data.clone())]);

        let mut expected = packet.bytes();
        if v == Version::V4 {
            expected[26..28].fill(0);
        }
        assert_eq!(
            without_id(&join(&send_datagram(&mut rig, &packet).all_at(WAN), 1500)),
            without_id(&expected)
        );
    }
}

#[test]
fn an_incomplete_packet_is_given_up_after_a_minute() {
    for v in BOTH {
        let (mut rig, packet) = (Rig::new(), inward(v, 300).to(v.at(INSIDE, LISTEN_PORT)));
        let first = packet.fragments(200).remove(0);
        rig.send_all(LAN, std::slice::from_ref(&first)).expect_nothing();
        rig.send_all(WAN, &carrier(v, 300).reply().fragments(200)[..1]).expect_nothing();
        rig.wait(59).expect_nothing();
        rig.wait(1).expect(LAN, &Packet { data: first, ..packet.error(v.ip(INSIDE), REASSEMBLY_EXPIRED, 0) });
        assert_eq!(rig.drops(DropReason::FragmentsIncomplete), 2);
    }
}

#[test]
fn a_long_first_header_does_not_multiply_fragments() {
    let (v, mut rig) = (Version::V6, Rig::new());
    rig.apply(nat(&[OUTSIDE], 1024..=65535, vec![Forward { protocol: 17, port: 53, target: v.at(BOB, 53) }]));
    let packet = Body::Udp.between(v.at(SERVER, 1), v.at(OUTSIDE, 53)).with_len(40 + 8 + 1200);
    let data = packet.bytes().split_off(40);
    let mut first = packet.fragment(0, &data[..8], true);
    // Hop-by-hop options of 1200 bytes, which every piece would have to repeat.
    first.splice(40..40, [44, 149].into_iter().chain([0; 1198]));
    first[4..7].copy_from_slice(&[4, 192, 0]);
    rig.send_all(WAN, &[first, packet.fragment(8, &data[8..], false)]).expect_nothing();
    assert_eq!(rig.drops(DropReason::TooBig), 1);
}

#[test]
fn an_ipv6_path_mtu_is_learned_from_credible_reports_and_forgotten() {
    let (v, mut rig) = (Version::V6, Rig::with_nat());
    let packet = carrier(v, 1500);
    let report =
        |rig: &mut Rig, mtu| rig.send(WAN, &packet.error(v.ip("192.0.2.1"), TOO_BIG, mtu)).expect_nothing();
    report(&mut rig, 1300);
    send_datagram(&mut rig, &packet).expect(WAN, &packet);
    report(&mut rig, 1279);
    send_datagram(&mut rig, &packet).expect(WAN, &packet);
    report(&mut rig, 1300);
    report(&mut rig, 1400);
    rig.wait(599);
    send_datagram(&mut rig, &packet).expect_pieces(WAN, &packet, 1300);
    rig.wait(1);
    send_datagram(&mut rig, &packet).expect(WAN, &packet);
}
