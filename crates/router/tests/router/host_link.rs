//! The outside port has a host link, which is device 2.

use etherparse::EtherType;
use lanegate_packet::DropReason;

use crate::harness::*;
use crate::packets::*;

const TAP: Place = Place::Device(2);

fn with_host_link() -> Harness {
    let mut ports = ports();
    (ports[0].1.kernel_link, ports[0].1.host_link) = (Some(7), Some(2));
    let mut harness = Harness::with_ports(ports);
    harness.batch.to_devices.push(Vec::new());
    harness.apply(nat(&[OUTSIDE], 61000..=65535, Vec::new()));
    harness
}

#[test]
fn the_host_gets_its_own_packets_and_overload_keeps_them() {
    for v in BOTH {
        let mut harness = with_host_link();
        for (destination, port, is_hosts) in
            [(OUTSIDE, 179, true), (OUTSIDE, 61000, false), (ALICE, 179, false)]
        {
            let packet = Body::Udp.between(v.at(UPSTREAM, 1234), v.at(destination, port));
            assert_eq!(harness.router.may_be_control(&mut framed(&packet.bytes()), |_| false), is_hosts);
            let sent = harness.send(WAN, &packet);
            if is_hosts { sent.expect(TAP, &packet) } else { sent.expect_nothing() }
        }
        let packet = Body::Udp.between(v.at(OUTSIDE, 179), v.at(UPSTREAM, 1234));
        harness.send(TAP, &packet).expect(WAN, &packet);
    }
}

#[test]
fn a_second_vlan_tag_does_not_get_a_packet_to_the_kernel() {
    let (mut harness, packet) =
        (with_host_link(), Body::Udp.between(Version::V4.at(SERVER, 1), Version::V4.at(ALICE, 1)));
    let tags = [0, 0, 0x81, 0, 0, 0, 8, 0];
    harness.put(WAN, &ethernet(EtherType::VLAN_TAGGED_FRAME, &[&tags[..], &packet.bytes()].concat()));
    harness.collect();
    assert_eq!((harness.frames.len(), harness.drops(DropReason::NotForUs)), (0, 1));
}

#[test]
fn a_packet_for_no_address_of_the_host_cannot_be_forwarded_by_its_kernel() {
    let (mut harness, v) = (with_host_link(), Version::V4);
    for (destination, mac) in [(OUTSIDE, OUR_MAC.0), ("192.168.7.9", [0xff; 6]), ("169.254.1.1", [0xff; 6])] {
        harness.send(WAN, &Body::Udp.between(v.at(UPSTREAM, 67), v.at(destination, 68))).one_at(TAP);
        assert_eq!(harness.frames[0].1[..6], mac, "{destination}");
    }
}

#[test]
fn a_flood_from_afar_leaves_room_for_the_neighbours() {
    let (mut harness, v) = (with_host_link(), Version::V4);
    let flood = vec![Body::Udp.between(v.at(SERVER, 1), v.at(OUTSIDE, 22)).bytes(); 1500];
    assert_eq!(harness.send_all(WAN, &flood).all_at(TAP).len(), 1000);
    assert_eq!(harness.drops(DropReason::Overload), 500);
    let packet = Body::Udp.between(v.at(UPSTREAM, 1), v.at(OUTSIDE, 179));
    harness.send(WAN, &packet).expect(TAP, &packet);
}

#[test]
fn fragments_for_a_listeners_port_are_reassembled_to_tell_whose_they_are() {
    for v in BOTH {
        let mut harness = with_host_link();
        harness.apply(crate::listeners::table());
        let mut packet = Body::Udp.between(v.at(SERVER, 4500), v.at(OUTSIDE, 4500));
        packet.data = vec![0; 3000];
        harness.send_all(WAN, &packet.fragments(1200)).expect(TAP, &packet);
        packet.data = vec![1; 3000];
        harness.send_all(WAN, &packet.fragments(1200)).expect_nothing();
        assert_eq!(harness.batch.to_decrypt[0].frame[..], packet.data);
    }
}
