//! Datagrams on another IP protocol, or on a UDP port that the host uses too.

use std::net::IpAddr;

use etherparse::PacketBuilder;
use lanegate_packet::tunnel::Datagram;
use lanegate_packet::{DropReason, Path, Via};
use lanegate_router::{Listener, Listeners, RouterChange};

use crate::harness::*;
use crate::packets::*;

const OF_HOST: u32 = 0x0707_0707;

pub fn table() -> RouterChange {
    let table = vec![Listener::Ip(50), Listener::Udp(4500)];
    RouterChange::Listeners(Listeners { table, numbers_of_host: [OF_HOST].into() }.into())
}

pub fn packet(v: Version, from: &str, to: &str, is_udp: bool, payload: &[u8]) -> Vec<u8> {
    let (mut bytes, ip) = match (v.at(from, 0).ip(), v.at(to, 0).ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            (Vec::new(), PacketBuilder::ipv4(from.octets(), to.octets(), 64))
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            (Vec::new(), PacketBuilder::ipv6(from.octets(), to.octets(), 64))
        }
        _ => unreachable!(),
    };
    if is_udp {
        ip.udp(14_500, 4500).write(&mut bytes, payload)
    } else {
        ip.write(&mut bytes, 50.into(), payload)
    }
    .unwrap();
    bytes
}

#[test]
fn a_listener_takes_only_what_is_not_the_hosts_and_answers_the_same_way() {
    for (v, is_udp) in BOTH.into_iter().flat_map(|v| [(v, false), (v, true)]) {
        let (mut harness, ours) = (Harness::new(), vec![1; 60]);
        let offer = |harness: &mut Harness, payload: &[u8]| {
            harness.put(WAN, &framed(&packet(v, SERVER, OUTSIDE, is_udp, payload)));
            std::mem::take(&mut harness.batch.to_decrypt)
        };
        assert!(offer(&mut harness, &ours).is_empty());
        harness.apply(table());
        for of_host in [&[0xff][..], &[0; 60], &[7; 60], &[1; 7]] {
            assert!(offer(&mut harness, of_host).is_empty());
        }
        let mut datagrams = offer(&mut harness, &ours);
        let [Datagram { frame, path, .. }] = &datagrams[..] else { panic!("the listener has not taken it") };
        assert_eq!(
            (&frame[..], path.via, path.port),
            (&ours[..], Via::Listener(is_udp.into()), if is_udp { 14_500 } else { 0 })
        );

        harness.router.encapsulate_udp(&mut datagrams, &mut harness.batch);
        let sent = harness.batch.to_devices.iter().flatten().map(|frame| frame.to_vec()).collect::<Vec<_>>();
        let sent = etherparse::SlicedPacket::from_ethernet(&sent[0]).unwrap();
        let payload = sent.ip_payload().unwrap();
        let header: &[u8] = if is_udp { &[0x11, 0x94, 0x38, 0xa4] } else { &[] };
        assert_eq!(payload.ip_number.0, if is_udp { 17 } else { 50 });
        assert!(payload.payload.starts_with(header) && payload.payload[2 * header.len()..] == ours);
    }
}

#[test]
fn a_listeners_datagram_never_goes_to_the_kernels_socket() {
    let mut harness = Harness::new();
    harness.apply(table());
    // The first has no route, and the second no listener.
    for (to, position) in [("[fe80::1%99]:4500", 1), ("203.0.113.7:4500", 2)] {
        let path = Path { via: Via::Listener(position), ..Path::to(to.parse().unwrap()) };
        let frame = harness.batch.context.allocator.copy(&[1; 60]).unwrap();
        let mut router = lanegate_router::Router::new(
            Vec::new(),
            1400,
            lanegate_router::Shard::for_workers(1, 1, None).remove(0),
        );
        router.apply(table(), &mut harness.batch);
        let router = if position == 1 { &mut router } else { &mut harness.router };
        router.encapsulate_udp(&mut vec![Datagram { frame, path, class: 0 }], &mut harness.batch);
    }
    assert!(harness.batch.to_udp_socket.is_empty() && harness.drops(DropReason::NoRoute) == 2);
}
