//! Floods of the tables that Lanegate keeps on bypass ports. On the kernel path these tables are the kernel's.

use std::net::{Ipv6Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::time::Duration;

use etherparse::{Icmpv6Type, IpNumber, Ipv4Header, PacketBuilder, UdpHeader};
use lanegate_packet::ethernet::Mac;
use rustix::net::{AddressFamily, SocketType, ipproto};

use super::{Drops, during_flood};
use crate::support::bare::Counter;
use crate::support::hub::{Hub, SERVER};
use crate::support::lab::{Host, eventually};
use crate::support::site::{INITIATING, Site};
use crate::support::traffic::receive;
use crate::support::variant::{Driver, Variant};

const FILE_LEN: usize = 1 << 18;

/// A socket that sends whole IP packets, headers included.
fn raw_socket(host: &Host, family: AddressFamily) -> UdpSocket {
    host.enter(|| rustix::net::socket(family, SocketType::RAW, Some(ipproto::RAW)).unwrap().into())
}

/// Sends the first fragments of datagrams whose rest never comes.
fn fragment_burst(host: &Host, addresses: [&str; 2]) -> impl FnMut() + Send + use<> {
    const LEN: u16 = 1200;
    let [from, to] = addresses.map(|address| address.parse::<SocketAddrV4>().unwrap());
    let mut ip = Ipv4Header::new(LEN, 64, IpNumber::UDP, from.ip().octets(), to.ip().octets()).unwrap();
    (ip.dont_fragment, ip.more_fragments) = (false, true);
    let udp =
        UdpHeader { source_port: from.port(), destination_port: to.port(), length: 2 * LEN, checksum: 0 };
    let socket = raw_socket(host, AddressFamily::INET);
    move || {
        for _ in 0..400 {
            ip.identification = ip.identification.wrapping_add(1);
            let mut packet = [&ip.to_bytes()[..], &udp.to_bytes()].concat();
            packet.resize(ip.total_len.into(), 0);
            socket.send_to(&packet, to).unwrap();
        }
    }
}

#[test]
fn a_flood_of_fragments_from_either_side_stops_neither_whole_packets_nor_others_fragments() {
    let hub = Hub::new(Driver::Xdp, "NAT = wan", "");
    let drops = Drops(&hub.gateway, &hub.link);
    for (flooder, addresses) in [
        (&hub.alice, ["10.9.0.2:7000", "203.0.113.9:7000"]),
        (&hub.internet, ["203.0.113.9:7000", "198.51.100.1:61000"]),
    ] {
        let mut burst = fragment_burst(flooder, addresses);
        // No reassembly times out this soon, so such a drop shows that the reassembly memory is full.
        drops.provoke("fragments_incomplete", &mut burst);
        during_flood(burst, || {
            hub.bob.exchange_file(&hub.internet, SERVER[0], FILE_LEN);
            hub.bob.ping(&format!("-M dont -s 3000 {}", SERVER[0]));
        });
    }
}

/// Different workers own the two peers, and both allocate from one range of NAT ports.
#[test]
fn a_peer_that_exhausts_its_share_of_the_nat_keeps_its_flows_and_leaves_room_for_another() {
    const FLOWS: u64 = 200;
    /// One peer may hold three quarters of the NAT ports.
    const SHARE: u64 = 75;
    let variant = Variant { driver: Driver::Xdp, architecture: "workers", threads: 2 };
    let hub = Hub::new(variant, "NAT = wan\nNATPorts = 61000-61099", "");
    let server = hub.internet.udp("203.0.113.9:7");
    let assert_echoes = |client: &UdpSocket| {
        client.send_to(b"?", "203.0.113.9:7").unwrap();
        server.send_to(b"!", receive(&server).1).unwrap();
        assert_eq!(receive(client).0, b"!");
    };
    let flows: Vec<_> = (0..FLOWS).map(|_| hub.alice.udp("10.9.0.2:0")).collect();
    assert_echoes(&flows[0]);
    let _sink = hub.internet.udp("203.0.113.9:9");
    flows[1..].iter().for_each(|flow| drop(flow.send_to(b"?", "203.0.113.9:9")));
    let drops = Drops(&hub.gateway, &hub.link);
    drops.await_exactly("nat_ports_exhausted", FLOWS - SHARE);

    assert_echoes(&flows[0]);
    [(); 10].map(|()| hub.bob.udp("10.9.0.3:0")).iter().for_each(assert_echoes);
    assert_eq!(drops.of("nat_ports_exhausted"), FLOWS - SHARE);
}

fn on_lan(group: u16, number: u16) -> Ipv6Addr {
    Ipv6Addr::new(0xfd01, 0, 0, 0, 0, 0, group, number)
}

/// A neighbour solicitation, which makes the gateway learn `sender` and answer it.
fn solicitation(sender: Ipv6Addr, Mac(mac): Mac) -> Vec<u8> {
    let (gateway, mut packet) = (on_lan(0, 1).octets(), Vec::new());
    PacketBuilder::ipv6(sender.octets(), gateway, u8::MAX)
        .icmpv6(Icmpv6Type::NeighborSolicitation)
        .write(&mut packet, &[&gateway[..], &[1, 1], &mac].concat())
        .unwrap();
    packet
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn a_full_neighbour_table_takes_a_new_host_and_a_scan_stops_no_known_one() {
    const MAX_NEIGHBOURS: u64 = 8192;
    let site = Site::new(Driver::Dpdk, INITIATING);
    site.host.ping("fd09::2");
    let mac = site.host.sh("cat /sys/class/net/eth0/address").parse().unwrap();
    let (socket, mut senders) = (raw_socket(&site.host, AddressFamily::INET6), 0..u16::MAX);
    let answers = Counter::new(&site.host, "icmpv6 type nd-neighbor-advert");
    eventually("more have been learned than fit", || {
        for number in senders.by_ref().take(1024) {
            socket.send_to(&solicitation(on_lan(1, number), mac), (on_lan(0, 1), 0)).unwrap();
            // Pauses keep the port's short receive ring from overflowing.
            if number % 64 == 0 {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        answers.packets() > MAX_NEIGHBOURS + 1000
    });
    site.host.add_addresses("eth0", &["fd01::3/64"]);
    site.remote.ping("fd01::3");

    let (scanner, mut targets) = (site.remote.udp("[fd09::2]:0"), (0..u16::MAX).cycle());
    let mut scan = || {
        let absent = targets.by_ref().take(300).map(|number| SocketAddr::from((on_lan(2, number), 9)));
        absent.for_each(|target| drop(scanner.send_to(b"?", target)));
    };
    Drops(&site.gateway, &site.link).provoke("no_neighbour", &mut scan);
    during_flood(scan, || {
        site.remote.exchange_file(&site.host, "fd01::2", FILE_LEN);
    });
}
