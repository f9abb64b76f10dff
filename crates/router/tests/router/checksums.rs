//! Compares each incrementally updated checksum with a recomputed one.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use lanegate_packet::flow_tuple::{Side, TransportAddress};
use lanegate_packet::ip::IpView;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::harness::*;
use crate::packets::*;

/// Mistakes in one's complement arithmetic show at all zeros and all ones, so those values are made likely.
fn word() -> impl Strategy<Value = u16> {
    prop_oneof![Just(0), Just(0xffff), Just(1), any::<u16>()]
}

fn end(is_v6: bool, [high, low, port]: [u16; 3]) -> SocketAddr {
    let v4 = Ipv4Addr::from(u32::from(high) << 16 | u32::from(low));
    SocketAddr::new(
        if is_v6 { Ipv6Addr::new(0x2001, high, 0, low, 0, 0, high, low).into() } else { v4.into() },
        port,
    )
}

fn changed(packet: &Packet, change: impl FnOnce(&mut IpView)) -> Vec<u8> {
    let mut bytes = packet.bytes();
    change(&mut IpView::parse(&mut bytes).unwrap());
    bytes
}

fn check_rewrite(packet: &Packet, side: Side, new: SocketAddr) {
    let end = TransportAddress { address: new.ip().into(), port: new.port() };
    let expected = if side == Side::Source { packet.from(new) } else { packet.to(new) };
    assert_eq!(
        changed(packet, |view| view.rewrite(&view.flow_tuple().unwrap(), side, end)),
        expected.bytes()
    );
}

/// Varies one word through all values, so that each checksum takes every value, zero too.
#[test]
fn a_rewrite_to_any_port_equals_a_recomputation() {
    for v in BOTH {
        let (alice, outside) = (v.at(ALICE, 7), v.ip(OUTSIDE));
        for (body, side) in [
            (Body::Udp, Side::Source),
            (tcp(ACK), Side::Source),
            (Body::Ping, Side::Source),
            (Body::Pong, Side::Destination),
        ] {
            (0..=u16::MAX).for_each(|port| {
                check_rewrite(&body.between(alice, alice), side, SocketAddr::new(outside, port))
            });
        }
    }
}

proptest! {
    #![proptest_config(crate::cases(3000))]

    #[test]
    fn header_changes_equal_a_recomputation(
        is_v6: bool,
        body in prop::sample::select(vec![Body::Udp, tcp(ACK), Body::Ping, Body::Pong]),
        [from, to, new] in [[word(), word(), word()], [word(), word(), word()], [word(), word(), word()]],
        [id, new_id] in [word(), word()],
        may_fragment: bool,
        option_words in 0..3usize,
        data in vec(prop_oneof![Just(0), any::<u8>()], 0..6),
    ) {
        let ip_options = vec![1; 4 * option_words];
        let packet = Packet { id, may_fragment, ip_options, data, ..body.between(end(is_v6, from), end(is_v6, to)) };
        check_rewrite(&packet, Side::Source, end(is_v6, new));
        check_rewrite(&packet, Side::Destination, end(is_v6, new));
        let renumbered = Packet { id: new_id, ..packet.clone() };
        prop_assert_eq!(changed(&packet, |view| view.lower_ttl()), packet.hop().bytes());
        prop_assert_eq!(changed(&packet, |view| view.set_id(new_id)), renumbered.bytes());
        prop_assert_eq!(changed(&packet, |view| view.allow_fragments(new_id)), Packet { may_fragment: true, ..renumbered }.bytes());
    }
}

proptest! {
    #![proptest_config(crate::cases(300))]

    #[test]
    fn a_clamped_segment_size_equals_a_recomputation(is_v6: bool, size in prop_oneof![word(), 1350..1390u16], port: u16, flags in prop::sample::select(vec![SYN, SYN | ACK, ACK])) {
        let (v, mut harness) = (BOTH[usize::from(is_v6)], Harness::new());
        let limit = if flags == ACK { u16::MAX } else { TUNNEL_MTU as u16 - v.pick(40, 60) };
        for offset in 0..4 {
            let offer = |size: u16, from, to| {
                let tcp_options = [&vec![1; offset][..], &[2, 4], &size.to_be_bytes(), &vec![1; 4 - offset]].concat();
                Packet { tcp_options, ..tcp(flags).between(v.at(from, port), v.at(to, 80)) }
            };
            harness.send(LAN, &offer(size, PRINTER, ALICE)).expect(A, &offer(size.min(limit), PRINTER, ALICE).hop());
            harness.send(A, &offer(size, ALICE, PRINTER)).expect(LAN, &offer(size.min(limit), ALICE, PRINTER).hop());
        }
    }
}
