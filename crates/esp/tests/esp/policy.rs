//! Which packets an SA carries, and what becomes of their headers and trailers.

use lanegate_esp::{Action, Cipher, InboundSa, Notice, PortMask, Sa, Selector, TunnelConfig};
use lanegate_packet::DropReason::*;
use lanegate_packet::MAX_FRAME_LEN;

use crate::end::*;

#[test]
fn the_first_matching_policy_chooses_the_sa_and_nothing_leaves_without_one() {
    let dns = Selector {
        protocol: 17,
        destination_port: PortMask { port: 53, mask: !0 },
        ..selector("10.1.0.0/16", "10.2.0.0/16")
    };
    let outbound = vec![
        (selector("10.1.0.0/16", "10.2.9.0/24"), Action::Discard),
        (dns, Action::Protect(sa(1))),
        (selector("10.1.0.0/16", "10.2.0.0/16"), Action::Protect(sa(2))),
        (selector("::/0", "fd02::/64"), Action::Acquire(77)),
    ];
    let mut end = End::new(TunnelConfig { outbound, ..TunnelConfig::default() });
    let to = |address: &str| {
        udp(if address.starts_with('[') { "[fd01::2]:1" } else { "10.1.0.2:1" }, address, b"")
    };
    let mut later_fragment = to("10.2.0.2:53");
    later_fragment[7] = 1;
    let packets = [
        "10.2.0.2:53",
        "10.2.0.2:54",
        "10.2.0.2:53",
        "10.2.9.2:53",
        "10.3.0.2:53",
        "[fd02::2]:1",
        "[fd02::2]:1",
        "[fd03::2]:1",
    ];
    let sent = end.send(&[&packets.map(to)[..], &[later_fragment]].concat());
    assert_eq!(sent.iter().map(|it| (it[3], it[7])).collect::<Vec<_>>(), [(1, 1), (2, 1), (1, 2), (2, 2)]);
    assert_eq!(
        (end.drops(), end.notices()),
        (vec![(NoSa, 3), (OutsideSelectors, 2)], vec![Notice::Acquire(TUNNEL, 77)])
    );
}

#[test]
fn a_decrypted_packet_must_match_its_sas_selectors() {
    let selectors =
        vec![(selector("10.2.9.0/24", "0.0.0.0/0"), false), (selector("10.2.0.0/16", "10.1.0.0/16"), true)];
    let mut receiver =
        End::new(TunnelConfig { inbound: vec![InboundSa { sa: sa(1), selectors }], outbound: Vec::new() });
    let ends = [
        ("10.2.0.2:1", "10.1.0.2:1"),
        ("10.2.9.2:1", "10.1.0.2:1"),
        ("10.2.0.2:1", "10.3.0.2:1"),
        ("[::ffff:10.2.0.2]:1", "[::ffff:10.1.0.2]:1"),
    ];
    let packets = ends.map(|(from, to)| udp(from, to, b""));
    assert_eq!(receiver.receive(&End::new(config(&[], &sa(1))).send(&packets)), packets[..1]);
    assert_eq!(receiver.drops(), [(OutsideSelectors, 3)]);
}

#[test]
fn a_dummy_is_dropped_silently_and_a_wrong_trailer_is_malformed() {
    let (sa, packet) = (sa(1), numbered(1));
    let cipher = Cipher::new(&sa.keys, Default::default(), &[0; 16]).unwrap();
    let with_filler = [&packet[..], &[0; 40]].concat();
    let texts = [
        (&packet[..], [0, 59]),
        (&packet, [0, 41]),
        (&packet, [0, 6]),
        (&packet, [200, 4]),
        (&[], [0, 4]),
        (&with_filler, [0, 4]),
    ];
    let seal = |(number, (inner, trailer)): (u8, (&[u8], [u8; 2]))| {
        let mut message = [&[0, 0, 0, 1, 0, 0, 0, number][..], &[0; 8], inner, &trailer, &[0; 16]].concat();
        cipher.seal(number.into(), None, &mut message);
        message
    };
    let [mut receiver, _] = End::pair(&sa);
    let messages: Vec<_> = (1..).zip(texts).map(seal).chain([seal((0, (&packet, [0, 4])))]).collect();
    assert_eq!(receiver.receive(&messages), std::slice::from_ref(&with_filler));
    assert_eq!(receiver.drops(), [(Malformed, 4), (Replayed, 1)]);
}

#[test]
fn ecn_and_dscp_are_copied_unless_the_daemon_says_not_to() {
    let (mut v4, mut v6) = (numbered(1), udp("[fd01::2]:1", "[fd02::2]:1", b""));
    (v4[1], v6[0], v6[1]) = (0xba, 0x6b, 0xa0);
    for (copies_ecn, copies_dscp, class, ecn) in
        [(true, true, 0xba, 3), (true, false, 2, 3), (false, true, 0xb8, 0)]
    {
        for packet in [&v4, &v6] {
            let [mut sender, mut receiver] = End::pair(&Sa { copies_ecn, copies_dscp, ..sa(1) });
            receiver.class = 0x23;
            assert_eq!(receiver.receive(&sender.send(std::slice::from_ref(packet))).len(), 1);
            assert_eq!((sender.class, receiver.ecn), (class, ecn));
        }
    }
}

#[test]
fn a_packet_of_any_length_finds_room_for_its_trailer() {
    for suite in SUITES {
        let [mut sender, mut receiver] = End::pair(&sa_of_suite(1, suite));
        for len in (0..2100).chain([MAX_FRAME_LEN.min(65_000)]) {
            let packet = [udp("10.1.0.2:1", "10.2.0.2:2", &vec![len as u8; len])];
            assert!(receiver.receive(&sender.send(&packet)) == packet, "{len} bytes: {:?}", sender.drops());
        }
    }
}
