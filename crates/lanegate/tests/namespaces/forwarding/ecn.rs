//! Explicit congestion notification through the tunnel (RFC 6040).

use std::net::UdpSocket;

use crate::support::bare::pair;
use crate::support::lab::{Host, eventually};
use crate::support::site::{INITIATING, Site};
use crate::support::traffic::{receive, stays_silent};
use crate::support::variant::Driver;

const ECN_NAMES: [&str; 4] = ["not-ect", "ect1", "ect0", "ce"];

fn set_class(socket: &UdpSocket, class: u8) {
    rustix::net::sockopt::set_ip_tos(socket, class).unwrap();
    rustix::net::sockopt::set_ipv6_tclass(socket, class.into()).unwrap();
}

/// Sends one datagram to `far` with the given traffic class. Returns the ECN field of the outer packet, and
/// the field that it has on arrival, if it arrives.
fn trace_ecn(near: &Host, far: &Host, address: &str, class: u8) -> (&'static str, Option<&'static str>) {
    // The packet has 1024 bytes, so the outer packet is known by a UDP length of 1064.
    let version = if address.contains("::") { "ip6" } else { "ip" };
    let (sender, listener) = (near.udp("[::]:0"), far.udp(address));
    let target = listener.local_addr().unwrap();
    let port = target.port();
    let rules = ECN_NAMES.map(|name| {
        format!(
            "add rule inet watch in iifname eth0 udp length 1064 ip dscp 0 ip ecn {name} counter comment outer-{name}
             add rule inet watch in iifname eth0 udp length 1064 ip6 dscp 0 ip6 ecn {name} counter comment outer-{name}
             add rule inet watch in udp dport {port} {version} ecn {name} counter comment inner-{name}\n"
        )
    });
    far.sh(&format!(
        "nft 'add table inet watch; add chain inet watch in {{ type filter hook prerouting priority 0; }}\n{}'",
        rules.concat()
    ));
    set_class(&sender, class);
    sender.send_to(&vec![0; if version == "ip" { 996 } else { 976 }], target).unwrap();
    let seen = |layer: &str| {
        let listed = far.sh("nft list table inet watch | grep -v 'packets 0'");
        ECN_NAMES.into_iter().find(|name| listed.contains(&format!("{layer}-{name}")))
    };
    eventually("the outer packet arrives", || seen("outer").is_some());
    // The only case for a drop is a congestion mark outside a packet that is not ECN-capable.
    if seen("outer") == Some("ce") && class & 3 == 0 {
        assert!(stays_silent(&listener));
    } else {
        receive(&listener);
    }
    let fields = (seen("outer").unwrap(), seen("inner"));
    far.sh("nft delete table inet watch");
    fields
}

/// Passes one outer packet on with another ECN field, as a congested router would.
fn pass_on(relay: &UdpSocket, endpoint: &str, field: u8) {
    let outer = std::iter::repeat_with(|| receive(relay).0).find(|bytes| bytes.len() == 1056).unwrap();
    set_class(relay, field);
    relay.send_to(&outer, endpoint).unwrap();
}

fn ecn_crosses(endpoint: &str, address: &str) {
    let (_lab, a, b) = pair();
    a.set_peer(&b, &format!("endpoint {endpoint}"));
    a.host.ping("10.9.0.2");
    // The packet's DSCP must not show on the underlay.
    let trace = |field: u8| trace_ecn(&a.host, &b.host, address, 0xb8 | field);
    assert_eq!(trace(0), ("not-ect", Some("not-ect")));
    assert_eq!(trace(1), ("ect1", Some("ect1")));
    assert_eq!(trace(2), ("ect0", Some("ect0")));
    assert_eq!(trace(3), ("ce", Some("ce")));

    let relay = a.host.udp("[::]:7001");
    a.set_peer(&b, "endpoint 127.0.0.1:7001");
    let trace_marked = |field: u8, mark: u8| {
        std::thread::scope(|scope| {
            scope.spawn(|| pass_on(&relay, endpoint, mark));
            trace(field)
        })
    };
    assert_eq!(trace_marked(2, 3), ("ce", Some("ce")));
    assert_eq!(trace_marked(0, 3), ("ce", None));
    assert_eq!(trace_marked(2, 1), ("ect1", Some("ect1")));
    assert_eq!(trace_marked(0, 1), ("ect1", Some("not-ect")));
}

#[test]
fn ecn_crosses_an_ipv4_underlay() {
    ecn_crosses("198.51.100.2:51822", "[fd09::2]:0");
}

#[test]
fn ecn_crosses_an_ipv6_underlay() {
    ecn_crosses("[2001:db8::2]:51822", "10.9.0.2:0");
}

#[test]
fn wireguard_go_gets_outer_packets_without_ecn() {
    let site = Site::new(Driver::Kernel, INITIATING);
    site.host.ping("10.9.0.2");
    assert_eq!(trace_ecn(&site.host, &site.remote, "10.9.0.2:0", 2), ("not-ect", Some("ect0")));
}
