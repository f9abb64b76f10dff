//! Lanegate must behave as Linux's WireGuard driver does with traffic, paths and addresses.

use crate::support::bare::{Bare, Counter, introduce, pair, wired};
use crate::support::lab::{Host, Keys, Lab, eventually};
use crate::support::traffic::{SILENCE, receive, stays_silent};

fn carries_everything(endpoint: &str) {
    let (_lab, a, b) = pair();
    let secret = format!("preshared-key <(echo {})", Keys::new().private);
    a.set_peer(&b, &format!("endpoint {endpoint} {secret}"));
    b.set_peer(&a, &secret);
    for mtu in [1420, 34_736] {
        for side in [&a, &b] {
            side.sh(&format!("ip link set $link mtu {mtu}; wg show $link"));
        }
        for (near, far, headers) in [("10.9.0.1", "10.9.0.2", 28), ("[fd09::1]", "[fd09::2]", 48)] {
            let address = far.trim_matches(['[', ']']);
            a.host.ping(&format!("-M do -s {} {address}", mtu - headers));
            let (from, to) = (a.host.udp(&format!("{near}:0")), b.host.udp(&format!("{far}:0")));
            for len in [0, 1, mtu - headers, 60_000] {
                from.send_to(&vec![7; len], to.local_addr().unwrap()).unwrap();
                assert_eq!(receive(&to).0, vec![7; len]);
            }
            std::thread::scope(|scope| {
                for _ in 0..4 {
                    scope.spawn(|| a.host.exchange_file(&b.host, address, 1 << 20));
                }
            });
        }
    }
}

#[test]
fn all_traffic_passes_over_ipv4() {
    carries_everything("198.51.100.2:51822");
}

#[test]
fn all_traffic_passes_over_ipv6() {
    carries_everything("[2001:db8::2]:51822");
}

#[test]
fn a_moved_link_leaves_its_sockets_behind() {
    let lab = Lab::new();
    let origin = lab.host("origin");
    let [a, b] = ["a", "b"].map(|name| {
        let (bare, host) = (Bare::new(&lab, &origin, name), lab.host(name));
        bare.sh(&format!("ip link set $link netns {}", host.namespace));
        Bare { host, ..bare }
    });
    introduce(&a, &b);
    // No control request is sent meanwhile: each gateway must notice by itself that its link is up.
    eventually("both listen", || origin.sh("ss -Huln | wc -l") == "4");
    a.set_peer(&b, "endpoint 127.0.0.1:51822");
    a.host.exchange_file(&b.host, "fd09::2", 1 << 20);
    assert_eq!(b.show_peer(&a, "endpoints"), "127.0.0.1:51821");
    a.sh("ip link set $link down");
    eventually("one has stopped listening", || origin.sh("ss -Huln | wc -l") == "2");
    a.sh("ip link delete $link");
    origin.sh(&format!("ip netns delete {}", b.host.namespace));
    eventually("both have ended", || origin.processes("lanegate").is_empty());
}

#[test]
fn the_counters_hold_whole_messages() {
    let (_lab, a, b) = pair();
    a.host.sh("for _ in {1..10}; do ping -n -c 1 -W 30 10.9.0.2; done");
    let (initiation, response, echoes, keepalive) = (148, 92, 10 * 128, 32);
    let (received, sent) = a.transfer(&b);
    assert_eq!(received, response + echoes);
    assert!([0, keepalive].contains(&(sent - initiation - echoes)), "{sent}");
    assert_eq!(b.transfer(&a), (sent, received));
    assert!(a.show_peer(&b, "latest-handshakes") != "0" && b.show_peer(&a, "latest-handshakes") != "0");
}

#[test]
fn the_endpoint_follows_the_peer() {
    let (_lab, a, b) = pair();
    let aim = format!("wg set $link peer {} endpoint", b.keys.public);
    let swap = |old: &str, new: &str| format!("ip address del {old} dev eth0; ip address add {new} dev eth0");
    for (change, seen_as) in [
        (String::new(), "198.51.100.1:51821"),
        (swap("198.51.100.1/24", "198.51.100.7/24"), "198.51.100.7:51821"),
        ("wg set $link listen-port 4000".into(), "198.51.100.7:4000"),
        (format!("{aim} [2001:db8::2]:51822"), "[2001:db8::1]:4000"),
        (swap("2001:db8::1/64", "2001:db8::7/64"), "[2001:db8::7]:4000"),
        ("wg set $link listen-port 4001".into(), "[2001:db8::7]:4001"),
    ] {
        a.sh(&change);
        a.host.ping("10.9.0.2");
        assert_eq!(b.show_peer(&a, "endpoints"), seen_as);
    }
}

#[test]
fn a_narrower_prefix_blocks_delivery_but_not_roaming() {
    let (_lab, a, b) = pair();
    let (other, listener) = (Keys::new().public, b.host.udp("10.9.0.2:7000"));
    b.set_peer(&a, "allowed-ips 10.9.0.0/24");
    a.host.ping("10.9.0.2");
    b.set(&format!("peer {other} allowed-ips 10.9.0.1/32"));
    a.set("listen-port 4000");
    let sender = a.host.udp("10.9.0.1:0");
    sender.send_to(b"blocked", "10.9.0.2:7000").unwrap();
    eventually("the endpoint has moved", || b.show_peer(&a, "endpoints") == "198.51.100.1:4000");
    assert!(stays_silent(&listener));
    b.set(&format!("peer {other} remove"));
    sender.send_to(b"allowed", "10.9.0.2:7000").unwrap();
    assert_eq!(receive(&listener).0, b"allowed");
}

#[test]
fn a_new_private_key_starts_a_handshake_with_the_next_packet() {
    let (_lab, mut a, b) = pair();
    a.host.ping("10.9.0.2");
    b.set_peer(&a, "remove");
    a.keys = Keys::new();
    b.set_peer(&a, "allowed-ips 10.9.0.1");
    a.set_key();
    // A timer would take five seconds or more, and the old key would lose this one packet.
    a.host.sh("ping -n -c 1 -W 4 10.9.0.2");
    assert_ne!(b.show_peer(&a, "latest-handshakes"), "0");
}

/// A link on 10.8.0.`number`, which takes 10.8.0.0/24 from `peer`.
fn join_inner(bare: &Bare, number: u8, peer: &Bare) {
    bare.set_key();
    bare.set(&format!("listen-port 500{number}"));
    bare.set_peer(peer, "allowed-ips 10.8.0.0/24");
    bare.sh(&format!("ip address add 10.8.0.{number}/24 dev $link; ip link set $link mtu 1340 up"));
}

#[test]
fn a_tunnel_runs_inside_another() {
    let (lab, a, b) = pair();
    let (inner_a, inner_b) = (Bare::new(&lab, &a.host, "c"), Bare::new(&lab, &b.host, "d"));
    join_inner(&inner_a, 1, &inner_b);
    join_inner(&inner_b, 2, &inner_a);
    inner_a.set_peer(&inner_b, "endpoint [fd09::2]:5002");
    a.host.exchange_file(&b.host, "10.8.0.2", 1 << 20);
    assert_eq!(inner_b.show_peer(&inner_a, "endpoints"), "[fd09::1]:5001");
}

#[test]
fn a_peer_is_reached_through_another_of_the_same_link() {
    let (lab, a, b) = pair();
    let inner = Bare::new(&lab, &b.host, "c");
    join_inner(&inner, 2, &a);
    a.set_peer(&inner, "allowed-ips 10.8.0.2 endpoint 10.9.0.2:5002");
    a.sh("ip address add 10.8.0.1/24 dev $link");
    a.host.exchange_file(&b.host, "10.8.0.2", 1 << 20);
    assert_eq!(inner.show_peer(&a, "endpoints"), "10.9.0.1:51821");
}

fn await_silence(mut sent: impl FnMut() -> u64) -> u64 {
    let mut last = sent();
    eventually("nothing more is sent", || {
        std::thread::sleep(SILENCE);
        std::mem::replace(&mut last, sent()) == last
    });
    last
}

#[test]
fn a_loop_within_one_link_ends_at_once() {
    let (_lab, a, b) = pair();
    a.host.ping("10.9.0.2");
    for endpoint in ["10.9.0.2:51822", "[fd09::2]:51822"] {
        let before = a.transfer(&b).1;
        a.set_peer(&b, &format!("endpoint {endpoint}"));
        a.host.cannot_ping("10.9.0.2");
        let sent = await_silence(|| a.transfer(&b).1) - before;
        assert!((1..70_000).contains(&sent), "{sent} bytes");
    }
    a.set_peer(&b, "endpoint 198.51.100.2:51822");
    a.host.ping("10.9.0.2");
}

#[test]
fn a_loop_across_two_links_ends_when_it_is_removed() {
    let (lab, a, b) = pair();
    let (inner_a, inner_b) = (Bare::new(&lab, &a.host, "c"), Bare::new(&lab, &b.host, "d"));
    join_inner(&inner_a, 1, &inner_b);
    join_inner(&inner_b, 2, &inner_a);
    inner_a.set_peer(&inner_b, "endpoint 10.9.0.2:5002");
    a.host.ping("10.8.0.2");
    a.set_peer(&b, "endpoint 10.8.0.2:51822");
    a.host.cannot_ping("10.8.0.2");
    a.set_peer(&b, "endpoint 198.51.100.2:51822");
    await_silence(|| a.transfer(&b).1);
    a.host.exchange_file(&b.host, "10.8.0.2", 1 << 20);
    assert_eq!(a.host.processes("lanegate").len(), 4);
}

/// A host at 10.1.0.2 whose packets `router` forwards under its own address.
fn behind(lab: &Lab, router: &Host) -> Host {
    let host = lab.host("inside");
    router.connect("lan", &host, "eth0");
    router.add_addresses("lan", &["10.1.0.1/24"]);
    host.add_addresses("eth0", &["10.1.0.2/24"]);
    host.sh("ip route add default via 10.1.0.1");
    router.forward();
    router.sh("nft 'add table ip nat; add chain ip nat out { type nat hook postrouting priority 100; }
                    add rule ip nat out iifname lan masquerade'");
    host
}

#[test]
fn keepalives_hold_a_nat_mapping() {
    let lab = Lab::new();
    let [router, outside] = wired(&lab);
    let (a, b) = (Bare::new(&lab, &behind(&lab, &router), "a"), Bare::new(&lab, &outside, "b"));
    router.sh("cd /proc/sys/net/netfilter; echo 6 | tee nf_conntrack_udp_timeout{,_stream}");
    introduce(&a, &b);
    a.set_peer(&b, "endpoint 198.51.100.2:51822 persistent-keepalive 1");
    eventually("the handshake is done", || b.show_peer(&a, "latest-handshakes") != "0");
    let new_mappings = Counter::new(&router, "iifname lan udp dport 51822 ct state new");
    let before = b.transfer(&a).0;
    eventually("the keepalives have outlasted the timeout", || b.transfer(&a).0 >= before + 8 * 32);
    b.sh("ping -n -c 1 -W 10 10.9.0.1");
    assert_eq!(new_mappings.packets(), 0);
    assert_eq!(b.show_peer(&a, "endpoints"), "198.51.100.1:51821");
}

#[test]
fn a_destination_without_a_peer_is_unreachable_also_through_nat() {
    let (lab, a, _b) = pair();
    let inside = behind(&lab, &a.host);
    for (host, target, answer) in [
        (&a.host, "10.9.0.99", "Host Unreachable"),
        (&a.host, "fd09::99", "unreachable"),
        (&inside, "10.9.0.99", "Host Unreachable"),
    ] {
        let printed = host.fails(&format!("ping -n -c 1 -W 10 {target}"));
        assert!(printed.contains(answer), "{printed}");
    }
}

#[test]
fn bound_and_marked_senders_get_through() {
    let (_lab, a, b) = pair();
    b.host.add_addresses("lo", &["203.0.113.1/32"]);
    a.set_peer(&b, "allowed-ips 0.0.0.0/0");
    a.sh("echo 0 | tee /proc/sys/net/ipv4/conf/{all,$link}/rp_filter");
    a.host.ping(&format!("-I {} 203.0.113.1", a.link));
    a.sh("ip route add 203.0.113.1 dev eth0; ip route add default dev $link table 7; ip rule add fwmark 7 table 7
          nft 'add table ip steer; add chain ip steer out { type route hook output priority 0; }
               add rule ip steer out ip daddr 203.0.113.1 meta mark set 7'");
    let through = Counter::new(&b.host, &format!("iifname {} ip daddr 203.0.113.1", b.link));
    a.host.ping("-I 10.9.0.1 203.0.113.1");
    assert_ne!(through.packets(), 0);
}

#[test]
fn the_mark_keeps_the_underlay_out_of_a_default_route() {
    for (version, router, endpoint, target) in [
        (4, "198.51.100.2", "192.0.2.1:51822", "192.0.2.1"),
        (6, "2001:db8::2", "[2001:db8:1::1]:51822", "2001:db8:1::1"),
    ] {
        let (_lab, a, b) = pair();
        b.host.add_addresses("lo", &[target]);
        a.set(&format!("fwmark 9 peer {} allowed-ips 0.0.0.0/0,::/0 endpoint {endpoint}", b.keys.public));
        a.sh(&format!(
            "ip route add default via {router}; ip -{version} route add default dev $link table 9
             ip -{version} rule add not fwmark 9 table 9; ip -{version} rule add table main suppress_prefixlength 0
             echo 0 | tee /proc/sys/net/ipv4/conf/{{all,eth0}}/rp_filter"
        ));
        let seen = a.host.exchange_file(&b.host, target, 1 << 20).to_string();
        assert!(["10.9.0.1", "fd09::1"].contains(&seen.as_str()), "{seen}");
    }
}
