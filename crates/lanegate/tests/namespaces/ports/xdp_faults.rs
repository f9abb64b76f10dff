//! What an XDP port does about new queues, a second gateway, and fragments out of order.

use std::net::{IpAddr, SocketAddr};

use etherparse::PacketBuilder;
use lanegate_packet::ip::IpView;
use lanegate_packet::{Pool, fragment};
use socket2::{Domain, Protocol, Socket, Type};

use crate::support::hub::{GATEWAY, Hub, SERVER};
use crate::support::lab::{Host, eventually};
use crate::support::site::{INITIATING, Site};
use crate::support::traffic::receive;
use crate::support::variant::Driver::Xdp;
use crate::support::variant::Variant;

const RAW_IP: i32 = 255;

#[test]
fn the_packets_of_a_new_queue_are_counted_and_the_gateway_is_unhealthy() {
    const FLOWS: u64 = 64;
    let site = Site::before_up(Xdp, INITIATING);
    site.host.sh("ethtool -L eth0 tx 1");
    site.gateway.sh("ethtool -L lan rx 1");
    site.lab.up(&site.gateway, &site.link, &site.config);
    site.host.ping("10.9.0.2");
    site.gateway.sh("ethtool -L lan rx 2");
    site.host.sh("ethtool -L eth0 tx 2");
    eventually("the queues are named", || {
        site.status()["problems"].to_string().contains("lan has 2 receive queues")
    });
    assert_eq!(site.status()["healthy"], false);

    let listener = site.remote.udp("10.9.0.2:7000");
    listener.set_nonblocking(true).unwrap();
    for _ in 0..FLOWS {
        site.host.udp("10.1.0.2:0").send_to(b"flow", "10.9.0.2:7000").unwrap();
    }
    let mut arrived = 0;
    eventually("each packet has arrived or is counted", || {
        arrived += std::iter::from_fn(|| listener.recv(&mut [0]).ok()).count() as u64;
        arrived + site.status()["ports"][0]["missed_packets"].as_u64().unwrap() == FLOWS
    });
    assert!(arrived < FLOWS);
    site.gateway.sh(&format!("lanegate restart {} >> log 2>&1", site.file));
    eventually("the gateway is healthy", || site.status()["healthy"] == true);
}

#[test]
fn a_second_gateway_is_told_which_one_has_the_link() {
    let site = Site::new(Xdp, INITIATING);
    let second = site.lab.write(&format!("{}.conf", site.lab.link("s")), &site.config);
    let said = site.gateway.fails(&format!("lanegate up {second}"));
    assert!(said.contains(&format!("`lanegate down {}`", site.link)) && !said.contains("xdp off"), "{said}");
}

/// Sends a UDP datagram in fragments, the last one first.
fn send_backwards(host: &Host, from: SocketAddr, to: SocketAddr, data: &[u8]) {
    let ip = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), 64),
        _ => unreachable!(),
    };
    let (mut packet, mut fragments) = (Vec::new(), Vec::new());
    ip.udp(from.port(), to.port()).write(&mut packet, data).unwrap();
    IpView::parse(&mut packet).unwrap().allow_fragments(to.port());
    let mut allocator = Pool::new().allocator();
    let mut packet = allocator.copy(&packet).unwrap();
    fragment::split(&mut packet, 1280, to.port().into(), &mut fragments, &mut allocator).unwrap();
    let socket =
        host.enter(|| Socket::new(Domain::for_address(to), Type::RAW, Some(Protocol::from(RAW_IP))).unwrap());
    for fragment in fragments.iter().rev() {
        socket.send_to(fragment, &SocketAddr::new(to.ip(), 0).into()).unwrap();
    }
}

#[test]
fn fragments_that_overtake_their_first_reach_a_peer_behind_nat_and_the_host() {
    let hub = Hub::new(Variant { driver: Xdp, architecture: "pipeline", threads: 4 }, "NAT = wan", "");
    let data: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(3001).collect();
    for (server, gateway) in SERVER.into_iter().zip(GATEWAY) {
        let [server, gateway] = [server, gateway].map(|ip| SocketAddr::new(ip.parse().unwrap(), 7000));
        let (listener, alice) = (hub.internet.udp(&server.to_string()), hub.alice.udp("[::]:0"));
        hub.alice.ping(&server.ip().to_string());
        alice.send_to(b"?", server).unwrap();
        send_backwards(&hub.internet, server, receive(&listener).1, &data);
        assert_eq!(receive(&alice).0, data);

        let on_host = hub.gateway.udp(&gateway.to_string());
        send_backwards(&hub.internet, server, gateway, &data);
        assert_eq!(receive(&on_host).0, data);
    }
}
