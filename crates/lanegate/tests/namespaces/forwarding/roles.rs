//! Relay, NAT and policy, with wireguard-go clients, on every driver and architecture.

use std::net::{SocketAddr, TcpListener, TcpStream};

use crate::support::hub::{GATEWAY, Hub, SERVER};
use crate::support::lab::{Host, PATIENCE};
use crate::support::traffic::{SILENCE, is_refused, receive, stays_silent};
use crate::support::variant::{Driver, Variant, on_each_variant};

on_each_variant!(
    client_reaches_client_only_with_relay,
    a_server_sees_only_the_gateway,
    nat_uses_the_given_addresses_and_ports,
    a_forwarded_port_works_from_outside_and_inside,
    nat_carries_fragments_and_errors,
    nat_lets_no_unsolicited_packet_in,
    a_forbidden_port_does_not_work,
    policy_follows_the_key_and_the_file,
    a_rate_limit_drops_the_excess,
    each_hop_answers_a_traceroute,
);

const FILE_LEN: usize = 1 << 20;

fn listen(host: &Host, address: &str, port: u16) -> TcpListener {
    host.listen((address, port))
}

fn socket_address(address: &str, port: u16) -> SocketAddr {
    SocketAddr::new(address.parse().unwrap(), port)
}

#[track_caller]
fn assert_connects(client: &Host, address: &str, port: u16, expected: bool) {
    let timeout = if expected { PATIENCE } else { 3 * SILENCE };
    let outcome = client.enter(|| TcpStream::connect_timeout(&socket_address(address, port), timeout));
    assert_eq!(outcome.is_ok(), expected, "{address}, port {port}: {outcome:?}");
}

fn client_reaches_client_only_with_relay(variant: Variant) {
    let hub = Hub::new(variant, "Relay = on", "");
    for (alice, bob) in [("10.9.0.2", "10.9.0.3"), ("fd09::2", "fd09::3")] {
        hub.alice.ping(bob);
        assert_eq!(hub.alice.exchange_file(&hub.bob, bob, FILE_LEN).to_string(), alice);
    }
    let into_host = format!("cat /sys/class/net/{}/statistics/rx_bytes", hub.link);
    assert_eq!(hub.gateway.sh(&into_host), "0");
    hub.alice.ping("10.9.0.1");

    hub.reload(&hub.config.replace("Relay = on", ""));
    hub.alice.cannot_ping("10.9.0.3");
    hub.gateway.forward();
    match variant.driver {
        Driver::Kernel => hub.alice.ping("10.9.0.3"),
        Driver::Dpdk | Driver::Xdp => drop(hub.alice.cannot_ping("10.9.0.3")),
    }
}

fn a_server_sees_only_the_gateway(variant: Variant) {
    let hub = Hub::new(variant, "NAT = wan", "");
    for client in [&hub.alice, &hub.bob] {
        for (server, gateway) in SERVER.into_iter().zip(GATEWAY) {
            client.ping(server);
            assert_eq!(client.exchange_file(&hub.internet, server, FILE_LEN).to_string(), gateway);
        }
    }
    // Both clients use the same UDP source port, and each gets its own answer.
    let server = hub.internet.udp("203.0.113.9:53");
    let clients = [&hub.alice, &hub.bob].map(|client| client.udp("0.0.0.0:65535"));
    // The kernel's NAT drops one of two flows that choose the same port at the same instant, so they begin in turn.
    let questions = [0, 1].map(|mark| {
        clients[usize::from(mark)].send_to(&[mark], "203.0.113.9:53").unwrap();
        receive(&server)
    });
    for (question, sender) in questions {
        server.send_to(&question, sender).unwrap();
    }
    assert_eq!(clients.each_ref().map(|client| receive(client).0), [[0], [1]]);
}

fn nat_uses_the_given_addresses_and_ports(variant: Variant) {
    let hub =
        Hub::new(variant, "NAT = wan\nNATAddress = 198.51.100.8/30, 2001:db8::8\nNATPorts = 61000-61099", "");
    for (server, pool) in SERVER.into_iter().zip(["198.51.100.8/30", "2001:db8::8/128"]) {
        let (target, pool) = (socket_address(server, 7), pool.parse::<ipnet::IpNet>().unwrap());
        let server = hub.internet.udp(&target.to_string());
        let seen = [(); 4].map(|()| {
            let client = hub.alice.udp("[::]:0");
            client.send_to(b"?", target).unwrap();
            let (_, seen) = receive(&server);
            server.send_to(b"!", seen).unwrap();
            assert_eq!(receive(&client).0, b"!");
            seen
        });
        let is_right = |it: &SocketAddr| it.ip() == seen[0].ip() && (61000..=61099).contains(&it.port());
        assert!(pool.contains(&seen[0].ip()) && seen.iter().all(is_right), "{seen:?}");
    }
}

fn a_forwarded_port_works_from_outside_and_inside(variant: Variant) {
    let forwards =
        "Forward = tcp 8080 10.9.0.2:80\nForward = tcp 8080 [fd09::2]:80\nForward = udp 5353 10.9.0.2:53";
    let hub = Hub::new(
        variant,
        &format!("NAT = wan\nRelay = on\nNATAddress = 198.51.100.8, 2001:db8::8\n{forwards}"),
        "Deny = 0.0.0.0/0, ::/0",
    );
    // Alice must have a route back to whoever connects.
    hub.internet.sh("ip route add 198.51.100.8 dev eth0 src 203.0.113.9; ip route add 2001:db8::8 dev eth0 src 2001:db8:9::9");
    for ((inside, outside), server) in
        [("10.9.0.2", "198.51.100.8"), ("fd09::2", "2001:db8::8")].into_iter().zip(SERVER)
    {
        let (listener, target) = (listen(&hub.alice, inside, 80), socket_address(outside, 8080));
        assert_eq!(hub.internet.exchange_file_at(target, &listener, FILE_LEN).to_string(), server);
        let seen = hub.bob.exchange_file_at(target, &listener, FILE_LEN).to_string();
        assert!(!["10.9.0.3", "fd09::3"].contains(&seen.as_str()), "{seen}");
    }
    let (server, client) = (hub.alice.udp("10.9.0.2:53"), hub.internet.udp("203.0.113.9:0"));
    client.send_to(b"?", "198.51.100.8:5353").unwrap();
    server.send_to(b"!", receive(&server).1).unwrap();
    assert_eq!(receive(&client), (b"!".to_vec(), socket_address("198.51.100.8", 5353)));
}

fn nat_carries_fragments_and_errors(variant: Variant) {
    let hub = Hub::new(variant, "NAT = wan", "");
    for server in SERVER {
        // The first large answer may only teach the server the tunnel's MTU. af_packet cannot take a larger packet.
        hub.alice.ping(server);
        let large = format!("ping -n -c 1 -W 1 -s 1800 {server}");
        crate::support::lab::eventually("a large ping is answered", || hub.alice.succeeds(&large));
        let client = hub.alice.udp("[::]:0");
        client.connect((server, 9)).and_then(|()| client.send(b"?")).unwrap();
        assert!(is_refused(&client));
    }
}

fn nat_lets_no_unsolicited_packet_in(variant: Variant) {
    let hub = Hub::new(variant, "NAT = wan", "");
    let (client, server) = (hub.alice.udp("10.9.0.2:7000"), hub.internet.udp("203.0.113.9:7"));
    client.send_to(b"?", "203.0.113.9:7").unwrap();
    let (_, mapped) = receive(&server);
    hub.internet.sh("ip route add 10.9.0.0/24 via 198.51.100.1");
    let unknown_host = hub.internet.udp("203.0.113.9:8");
    unknown_host.send_to(b"?", mapped).and(unknown_host.send_to(b"?", "10.9.0.2:7000")).unwrap();
    assert!(stays_silent(&client));
    server.send_to(b"!", mapped).unwrap();
    assert_eq!(receive(&client).0, b"!");
}

fn a_forbidden_port_does_not_work(variant: Variant) {
    let hub = Hub::new(
        variant,
        "NAT = wan\nRelay = on\nDeny = 203.0.113.9 tcp 25",
        "Permit = 203.0.113.0/24 tcp 25,80-89",
    );
    let _servers = [25, 80, 443].map(|port| listen(&hub.internet, SERVER[0], port));
    let _others = [listen(&hub.gateway, "10.9.0.1", 22), listen(&hub.bob, "10.9.0.3", 22)];
    for (port, for_alice, for_bob) in [(25, false, false), (80, true, true), (443, false, true)] {
        assert_connects(&hub.alice, SERVER[0], port, for_alice);
        assert_connects(&hub.bob, SERVER[0], port, for_bob);
    }
    assert_connects(&hub.alice, "10.9.0.1", 22, false);
    assert_connects(&hub.alice, "10.9.0.3", 22, false);
    assert!(hub.alice.ping_error(SERVER[0]).contains("Packet filtered"));

    // Alice may still answer connections that others open.
    for asker in [&hub.bob, &hub.gateway] {
        asker.ping("-s 3000 10.9.0.2");
        asker.exchange_file(&hub.alice, "fd09::2", FILE_LEN);
    }
    hub.alice.cannot_ping("10.9.0.3");
}

fn policy_follows_the_key_and_the_file(variant: Variant) {
    let hub = Hub::new(variant, "SaveConfig = true", "Deny = 10.9.0.1 icmp");
    let peer = format!("wg set {} peer {}", hub.link, hub.alice_keys.public);
    let endpoint = hub.gateway.sh(&format!("wg show {} endpoints | sed -n 1p | cut -f2", hub.link));
    hub.gateway.sh(&format!("{peer} remove; {peer} allowed-ips 10.9.0.2,fd09::2 endpoint {endpoint}"));
    hub.gateway.ping("10.9.0.2");
    hub.alice.cannot_ping("10.9.0.1");
    hub.alice.ping("fd09::1");

    hub.reload(&hub.config.replace("Deny = 10.9.0.1 icmp", "Deny = fd09::1"));
    hub.alice.ping("10.9.0.1");
    hub.alice.cannot_ping("fd09::1");
    assert!(
        hub.gateway.sh(&format!("lanegate down {0}; cat {0}.conf", hub.link)).contains("Deny = fd09::1/128")
    );
}

fn a_rate_limit_drops_the_excess(variant: Variant) {
    let Hub { alice, bob, .. } = &Hub::new(variant, "Relay = on", "RateLimit = 1kbit");
    alice.assert_only_a_burst_reaches(bob, "10.9.0.3:7000");
    bob.assert_only_a_burst_reaches(alice, "10.9.0.2:7000");
}

fn each_hop_answers_a_traceroute(variant: Variant) {
    let hub = Hub::new(variant, "NAT = wan", "");
    let far = hub.lab.host("far");
    hub.internet.connect("to-far", &far, "eth0");
    hub.internet.add_addresses("to-far", &["203.0.113.129/30"]);
    far.add_addresses("eth0", &["203.0.113.130/30"]);
    far.sh("ip route add default via 203.0.113.129");
    let link = hub.lab.link("a");
    hub.alice.sh(&format!("wg set {link} peer {} allowed-ips 0.0.0.0/0", hub.gateway_keys.public));
    hub.alice.ping("203.0.113.130");
    for options in ["", "--icmp"] {
        let hops = hub.alice.sh(&format!(
            "traceroute -n -q 1 -N 1 -m 4 {options} 203.0.113.130 | tail -n +2 | tr -s ' ' | cut -d' ' -f3"
        ));
        assert_eq!(hops, "10.9.0.1\n198.51.100.2\n203.0.113.130");
    }
}
