//! A peer gets round neither its rules nor the source check, with the addresses that the host really has.

use crate::support::site::{Extra, RESPONDING, Site};
use crate::support::traffic::receive;
use crate::support::variant::Driver;

#[test]
fn a_broadcast_does_not_reach_a_denied_gateway() {
    let site = Site::new(Driver::Kernel, Extra { peer: "Deny = 10.9.0.1, 10.1.0.1 udp 7000", ..RESPONDING });
    site.remote.sh(&format!("ip route add 192.0.2.1 dev {}", site.remote_link));
    site.remote
        .sh(&format!("wg set {} peer {} allowed-ips 0.0.0.0/0", site.remote_link, site.gateway_keys.public));
    site.gateway.add_addresses("lo", &["192.0.2.1"]);
    site.remote.ping("10.9.0.1");
    let (listener, sender) = (site.gateway.udp("0.0.0.0:7000"), site.remote.udp("10.9.0.2:0"));
    sender.set_broadcast(true).unwrap();
    for address in ["10.9.0.255", "10.1.0.255", "255.255.255.255", "224.0.0.1", "192.0.2.1"] {
        sender.send_to(address.as_bytes(), (address, 7000)).unwrap();
    }
    assert_eq!(String::from_utf8(receive(&listener).0).unwrap(), "192.0.2.1");
}

/// The kernel itself refuses such a packet only in IPv4.
#[test]
fn a_peer_cannot_send_from_the_tunnels_own_address() {
    for driver in [Driver::Kernel, Driver::Xdp] {
        let site = Site::new(driver, Extra { peer: "AllowedIPs = fd09::/64", ..RESPONDING });
        site.remote.ping("fd01::2");
        site.remote.add_addresses("lo", &["fd09::1"]);
        let listener = site.host.udp("[fd01::2]:7000");
        for source in ["fd09::1", "fd09::2"] {
            site.remote.udp(&format!("[{source}]:7000")).send_to(b"hello", "[fd01::2]:7000").unwrap();
        }
        assert_eq!(receive(&listener).1.to_string(), "[fd09::2]:7000");
    }
}
