//! Which of its addresses Lanegate sends from.

use crate::support::bare::{Bare, pair};
use crate::support::lab::eventually;

/// Adds a second veth pair: 192.0.2.1 and 2001:db8:1::1 at `a`, and 192.0.2.2 and 2001:db8:1::2 at `b`.
fn add_second_link(a: &Bare, b: &Bare) {
    a.host.connect("eth1", &b.host, "eth1");
    for (side, n) in [(a, 1), (b, 2)] {
        side.host.add_addresses("eth1", &[&format!("192.0.2.{n}/24"), &format!("2001:db8:1::{n}/64")]);
        side.sh("echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter");
    }
}

#[test]
fn replies_come_from_the_address_that_the_peer_sent_to() {
    let (_lab, a, b) = pair();
    add_second_link(&a, &b);
    b.host.add_addresses("eth0", &["198.51.100.3/24", "2001:db8::3/64"]);
    a.sh("ip route add 192.0.2.2 via 198.51.100.2; ip route add 2001:db8:1::2 via 2001:db8::2");
    for address in
        ["198.51.100.3", "198.51.100.2", "192.0.2.2", "[2001:db8::3]", "[2001:db8::2]", "[2001:db8:1::2]"]
    {
        a.set_peer(&b, &format!("endpoint {address}:51822"));
        a.host.ping("10.9.0.2");
        b.host.ping("10.9.0.1");
        assert_eq!(a.show_peer(&b, "endpoints"), format!("{address}:51822"));
    }
}

#[test]
fn a_source_that_is_removed_gives_way_to_another() {
    let (_lab, a, b) = pair();
    for (extra, target, remaining) in [
        ("198.51.100.3/24", "198.51.100.3", "198.51.100.2"),
        ("2001:db8::3/64", "[2001:db8::3]", "[2001:db8::2]"),
    ] {
        b.host.add_addresses("eth0", &[extra]);
        a.set_peer(&b, &format!("endpoint {target}:51822"));
        a.host.ping("10.9.0.2");
        b.sh(&format!("ip address del {extra} dev eth0; ping -n -c 1 -W 10 10.9.0.1"));
        assert_eq!(a.show_peer(&b, "endpoints"), format!("{remaining}:51822"));
    }
}

#[test]
fn the_source_follows_a_better_route() {
    let (_lab, a, b) = pair();
    add_second_link(&a, &b);
    b.host.add_addresses("lo", &["203.0.113.1/32"]);
    a.sh("ip route add 203.0.113.0/24 via 198.51.100.2");
    a.set_peer(&b, "endpoint 203.0.113.1:51822");
    a.host.ping("10.9.0.2");
    assert_eq!(b.show_peer(&a, "endpoints"), "198.51.100.1:51821");
    for (change, source) in [("add", "192.0.2.1:51821"), ("del", "198.51.100.1:51821")] {
        a.sh(&format!("ip route {change} 203.0.113.1 via 192.0.2.2"));
        eventually(&format!("the source is {source}"), || {
            a.host.ping("10.9.0.2");
            b.show_peer(&a, "endpoints") == source
        });
    }
}

#[test]
fn a_link_local_endpoint_keeps_its_link() {
    let (_lab, a, b) = pair();
    add_second_link(&a, &b);
    for (side, address) in [(&a, "fe80::1/64"), (&b, "fe80::2/64")] {
        side.sh(&format!("ip -6 address flush dev eth1; ip address add {address} dev eth1"));
    }
    a.set_peer(&b, "endpoint [fe80::2%eth1]:51822");
    a.host.exchange_file(&b.host, "10.9.0.2", 1 << 20);
    assert_eq!(b.show_peer(&a, "endpoints"), "[fe80::1%eth1]:51821");
}
