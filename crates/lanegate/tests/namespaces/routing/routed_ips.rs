//! A hub whose two peers, alice and bob, both lead to 172.20.0.0/16.

use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use super::{Daemon, Prober, echo};
use crate::support::bird::Bird;
use crate::support::how_to;
use crate::support::hub::{Hub, SERVER};
use crate::support::lab::{Host, eventually, stop};
use crate::support::steady::SetOnDrop;
use crate::support::traffic::{receive, stays_silent};
use crate::support::variant::{Driver, Variant, on_each_driver};

const SITE: [&str; 2] = ["172.20.1.1", "fd20::1"];

on_each_driver!(the_next_hop_chooses_the_peer, a_peer_sends_only_from_its_own_prefixes);

/// Also returns a host on the hub's LAN. Both peers have the site's addresses.
fn hub_with_lan(variant: Variant) -> (Hub, Host) {
    let mut hub = Hub::before_up(variant, "NAT = wan", "");
    let host = hub.lab.host("host");
    let lan = variant.attach(&hub.gateway, "lan", &["10.1.0.1/24", "fd01::1/64"], &[], &host);
    host.add_addresses("eth0", &["10.1.0.2/24", "fd01::2/64"]);
    host.sh("ip route add default via 10.1.0.1; ip route add default via fd01::1");
    let printed = how_to::blocks("dynamic-routing", "ini").remove(0);
    let routed = printed.lines().find(|line| line.contains("RoutedIPs")).unwrap();
    hub.config = hub.config.replace("[Peer]\n", &format!("[Peer]\n{routed}, fd20::/48\n")) + &lan;
    for (peer, name) in [(&hub.alice, "a"), (&hub.bob, "b")] {
        let (link, key) = (hub.lab.link(name), &hub.gateway_keys.public);
        peer.add_addresses("lo", &SITE);
        peer.sh(&format!(
            "wg set {link} peer {key} allowed-ips 0.0.0.0/0,::/0; ip route add 10.1.0.0/24 dev {link}; ip route add fd01::/64 dev {link}"
        ));
    }
    hub.up();
    (hub, host)
}

fn the_next_hop_chooses_the_peer(variant: Variant) {
    let (hub, host) = hub_with_lan(variant);
    let Hub { gateway, internet, alice, bob, link, .. } = &hub;
    let leaks = internet.count_arrivals("eth0", "ip daddr 172.20.0.0/16");
    for (peer, number) in [(alice, 2), (bob, 3), (alice, 2)] {
        gateway.sh(&format!(
            "ip route replace 172.20.1.0/24 via 10.9.0.{number}; ip route replace fd20::/64 via fd09::{number}"
        ));
        for (address, any) in SITE.into_iter().zip(["0.0.0.0:0", "[::]:0"]) {
            let listener = peer.enter(|| std::net::UdpSocket::bind((address, 0))).unwrap();
            listener.set_nonblocking(true).unwrap();
            eventually("the route counts", || {
                let _ = host.udp(any).send_to(b"?", listener.local_addr().unwrap());
                listener.recv(&mut [0]).is_ok()
            });
            host.exchange_file(peer, address, 1 << 18);
            gateway.exchange_file(peer, address, 1 << 10);
        }
        gateway.sh(&format!("lanegate upgrade {link}"));
    }
    // Neither peer has this network among its `RoutedIPs`, and no peer has this gateway.
    bob.add_addresses("lo", &["172.21.0.1"]);
    let arrivals = bob.count_arrivals(&hub.lab.link("b"), "ip daddr { 172.21.0.1, 172.20.1.1 }");
    gateway.sh("ip route add 172.21.0.0/24 via 10.9.0.3; ip route replace 172.20.1.0/24 via 10.9.0.77");
    host.cannot_ping("172.21.0.1");
    eventually("the route counts", || !host.succeeds("ping -c 1 -W 0.5 172.20.1.1"));
    gateway.sh("ip route del 172.20.1.0/24");
    [&host, gateway].iter().for_each(|sender| drop(sender.cannot_ping(SITE[0])));
    bob.cannot_ping(&format!("-I {} 172.20.9.9", hub.lab.link("b")));
    assert_eq!((arrivals(), leaks()), (0, 0));
}

fn a_peer_sends_only_from_its_own_prefixes(variant: Variant) {
    let (hub, host) = hub_with_lan(variant);
    let Hub { gateway, internet, alice, bob, link, .. } = &hub;
    gateway.sh("ip route add 172.20.0.0/16 via 10.9.0.2; ip address add 172.20.7.1 dev lo");
    hub.reload(&hub.config.replace("AllowedIPs = 10.9.0.2,", "AllowedIPs = 172.20.5.0/24, 10.9.0.2,"));
    let listener = host.udp("10.1.0.2:7");
    for (source, is_allowed) in [
        ("172.20.1.1", true),
        ("172.20.5.1", false),
        ("172.21.0.1", false),
        ("10.9.0.2", false),
        ("172.20.7.1", false),
    ] {
        bob.sh(&format!("ip address replace {source} dev lo"));
        bob.udp(&format!("{source}:0")).send_to(b"?", "10.1.0.2:7").unwrap();
        if is_allowed {
            assert_eq!(receive(&listener).1.ip().to_string(), source);
        } else {
            assert!(stays_silent(&listener), "{source}");
        }
    }
    assert!(gateway.status(link)["drops"]["source_not_allowed"].as_u64() >= Some(3));

    // The route leads to alice, but a port's NAT answers the peer that has opened the flow.
    let (sender, server) = (bob.udp("172.20.1.1:7000"), internet.udp(&format!("{}:7", SERVER[0])));
    let other = alice.udp("172.20.1.1:7000");
    sender.send_to(b"?", server.local_addr().unwrap()).unwrap();
    server.send_to(b"!", receive(&server).1).unwrap();
    assert_eq!(receive(if variant.driver == Driver::Kernel { &other } else { &sender }).0, b"!");
}

fn fail_over(daemon: Daemon, driver: Driver) {
    let (hub, host) = hub_with_lan(driver.into());
    let Hub { gateway, alice, bob, lab, .. } = &hub;
    daemon.start(lab, gateway, "dynamic-routing", str::to_owned);
    let birds = [(alice, "a", 2), (bob, "b", 3)].map(|(peer, name, number)| {
        let link = lab.link(name);
        peer.sh(&format!("ip address flush dev {link} to 10.9.0.{number}; ip address add 10.9.0.{number}/24 dev {link}
                          ip route replace 10.1.0.0/24 dev {link}"));
        let config = format!(
            "router id 10.9.0.{number};\nprotocol device {{}}\nprotocol static {{ ipv4; route 172.20.1.0/24 blackhole; }}\n\
             protocol bfd {{ interface \"*\" {{ interval 300 ms; multiplier 3; }}; }}\n\
             protocol bgp hub {{ local as 65010; neighbor 10.9.0.1 as 65000; bfd on; connect delay time 1;\n\
               error wait time 1, 2;\n\
               ipv4 {{ import none; export filter {{ bgp_med = {number}; accept; }}; }}; }}\n"
        );
        Bird::start(lab, peer, &config)
    });
    let is_up = |bird: &Bird| {
        bird.ask("show protocols hub").contains("Established")
            && bird.ask("show bfd sessions").contains("0.900")
    };
    let is_via =
        |address: &str| gateway.sh("ip route show 172.20.1.0/24").contains(&format!("via {address}"));
    eventually("both sessions are up", || birds.iter().all(is_up) && is_via("10.9.0.2"));

    let (is_over, prober) = (&AtomicBool::new(false), Prober::new(&host, "172.20.1.1:7"));
    let servers = [alice, bob].map(|peer| peer.udp("172.20.1.1:7"));
    std::thread::scope(|scope| {
        let _stopper = SetOnDrop(is_over);
        servers.iter().for_each(|socket| drop(scope.spawn(|| echo(socket, is_over))));
        scope.spawn(|| Prober::run(&[&prober], is_over));
        eventually("traffic flows", || prober.is_steady());
        let failed = Instant::now();
        stop(alice.processes("wireguard-go")[0]);
        eventually("the route moves", || is_via("10.9.0.3"));
        std::thread::sleep(Duration::from_secs(1));
        eventually("traffic flows again", || prober.is_steady());
        let outage = prober.outage(failed);
        println!(
            "{daemon:?}, {driver:?}: traffic is back {outage:?} after the failure, of which BFD takes up to 0.9 s"
        );
        assert!(!outage.is_zero() && outage < Duration::from_secs(2));
    });
}

#[test]
#[ignore = "NOT RUN: needs `make test-routing`"]
fn bgp_moves_a_network_to_the_other_peer() {
    for daemon in [Daemon::Bird, Daemon::Frr] {
        [Driver::Kernel, Driver::Xdp, Driver::Dpdk].into_iter().for_each(|driver| fail_over(daemon, driver));
    }
}
