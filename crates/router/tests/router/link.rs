//! ARP, neighbour discovery and VLAN tags.

use std::net::{IpAddr, SocketAddr};

use etherparse::EtherType;
use lanegate_packet::DropReason;

use crate::harness::*;
use crate::packets::*;

const UNKNOWN: &str = "10.1.0.9";

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

pub fn neighbour_frame(v: Version, is_answer: bool, sender: &str, ours: &str) -> Vec<u8> {
    let (theirs, our_octets, step) = (octets(v.ip(sender)), octets(v.ip(ours)), u8::from(is_answer));
    if v == Version::V4 {
        let arp = [&[0, 1, 8, 0, 6, 4, 0, 1 + step][..], &THEIR_MAC.0, &theirs, &[0; 6], &our_octets];
        return ethernet(EtherType::ARP, &arp.concat());
    }
    let data = [if is_answer { &theirs[..] } else { &our_octets }, &[1 + step, 1], &THEIR_MAC.0].concat();
    let body = Body::Icmp([(135 + step, 0); 2], if is_answer { 0x6000_0000 } else { 0 });
    framed(&Packet { ttl: 255, data, ..body.between(v.at(sender, 0), v.at(ours, 0)) }.bytes())
}

/// How many of the last frames ask for the address, and how many say that we have it.
fn mentions(harness: &Harness, address: IpAddr) -> (usize, usize) {
    let address = octets(address);
    let count = |is_claim: bool| {
        let is_match = |frame: &[u8]| match (&frame[12..14], is_claim) {
            ([8, 6], true) => frame[28..32] == address && frame[22..28] == OUR_MAC.0,
            ([8, 6], false) => frame[38..42] == address && frame[28..32] != address && frame[21] == 1,
            ([0x86, 0xdd], _) if frame[54] == 135 + u8::from(is_claim) && frame[62..78] == address => {
                let end =
                    |at: usize| SocketAddr::from((<[u8; 16]>::try_from(&frame[at..at + 16]).unwrap(), 0));
                let body = Body::Icmp([(frame[54], 0); 2], u32::from(frame[58]) << 24);
                let data = [&address[..], &[1 + u8::from(is_claim), 1], &OUR_MAC.0].concat();
                assert_eq!(frame[14..], Packet { ttl: 255, data, ..body.between(end(22), end(38)) }.bytes());
                true
            }
            _ => false,
        };
        harness.frames.iter().filter(|(_, frame)| is_match(frame)).count()
    };
    (count(false), count(true))
}

#[test]
fn a_packet_waits_for_its_neighbour() {
    for v in BOTH {
        let (mut harness, packet) = (Harness::new(), Body::Udp.between(v.at(ALICE, 1), v.at(UNKNOWN, 2)));
        harness.send(A, &packet).expect_nothing();
        harness.wait(0).expect_nothing();
        assert_eq!(mentions(&harness, v.ip(UNKNOWN)), (1, 0));
        harness.put(LAN, &neighbour_frame(v, true, UNKNOWN, INSIDE));
        harness.collect().expect(LAN, &packet.hop());
        assert_eq!(harness.frames[0].1[..12], [THEIR_MAC.0, OUR_MAC.0].concat());
        harness.send(A, &packet).expect(LAN, &packet.hop());
    }
}

#[test]
fn a_silent_neighbour_is_asked_three_times_and_then_reported_even_through_the_nat() {
    for (v, host) in BOTH.into_iter().flat_map(|v| [(v, UNKNOWN), (v, "198.51.100.77")]) {
        let (mut harness, packet) = (Harness::with_nat(), Body::Udp.between(v.at(ALICE, 1), v.at(host, 2)));
        harness.send_all(A, &[packet.bytes()]).expect_nothing();
        for seconds in [0, 1, 1] {
            harness.wait(seconds).expect_nothing();
            assert_eq!(mentions(&harness, v.ip(host)), (1, 0));
        }
        harness.wait(1).expect(A, &packet.hop().error(v.ip(IN_TUNNEL), NO_HOST, 0));
    }
}

#[test]
fn our_addresses_and_the_nat_s_are_announced_twice_and_answered_for() {
    for v in BOTH {
        let (mut harness, borrowed) = (Harness::new(), "198.51.100.8");
        let announced = |harness: &mut Harness, address| {
            [0, 1, 1, 100].map(|seconds| {
                harness.wait(seconds);
                mentions(harness, v.ip(address)).1
            })
        };
        assert_eq!(announced(&mut harness, OUTSIDE), [1, 0, 1, 0]);
        harness.apply(nat(&[borrowed], 1024..=65535, Vec::new()));
        assert_eq!(announced(&mut harness, borrowed), [1, 0, 1, 0]);
        for (address, answers) in [(OUTSIDE, 1), (borrowed, 1), ("198.51.100.9", 0), (INSIDE, 0)] {
            harness.put(WAN, &neighbour_frame(v, false, UPSTREAM, address));
            harness.collect();
            assert_eq!(mentions(&harness, v.ip(address)), (0, answers), "{address}");
        }
    }
}

#[test]
fn tags_keep_ports_on_one_device_apart() {
    for v in BOTH {
        let mut ports = ports();
        (ports[0].0.vlan, ports[1].0.vlan, ports[1].1.index) = (Some(100), Some(200), 0);
        let (mut harness, packet) =
            (Harness::with_ports(ports), Body::Udp.between(v.at(PRINTER, 1), v.at(ALICE, 2)));
        let mut tagged = |tag: u16| {
            let mut frame = framed(&packet.bytes());
            frame.splice(12..12, [0x8100, tag].into_iter().flat_map(u16::to_be_bytes));
            harness.put(Place::Device(0), &frame);
            harness.collect()
        };
        tagged(200).expect(A, &packet.hop());
        tagged(0xe000 | 200).expect(A, &packet.hop());
        [100, 300, 0].into_iter().for_each(|tag| tagged(tag).expect_nothing());
        harness.send(Place::Device(0), &packet).expect_nothing();
        assert_eq!((harness.drops(DropReason::Stranger), harness.drops(DropReason::NotForUs)), (1, 3));
        harness.send(A, &packet.reply()).expect(Place::Device(0), &packet.reply().hop());
        assert_eq!(harness.frames[0].1[12..16], [0x81, 0, 0, 200]);
    }
}

#[test]
fn a_tag_of_either_kind_with_a_priority_only_is_as_none() {
    let packet = Body::Udp.between(Version::V4.at(PRINTER, 1), Version::V4.at(ALICE, 2));
    for (tag, passes) in
        [([0x81, 0, 0xa0, 0], true), ([0x88, 0xa8, 0xa0, 0], true), ([0x88, 0xa8, 0, 7], false)]
    {
        let (mut harness, mut frame) = (Harness::new(), framed(&packet.bytes()));
        frame.splice(12..12, tag);
        harness.put(LAN, &frame);
        assert_eq!(harness.collect().all_at(A).len(), usize::from(passes));
    }
}
