//! Losses that happen behind a driver's or a socket's back are counted too.

use crate::support::lab::eventually;
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::variant::{Driver, Variant, on_each_driver};

on_each_driver!(datagrams_that_end_with_their_tcp_connection_are_counted);

fn dropped(site: &Site, reason: &str) -> u64 {
    site.status()["drops"][reason].as_u64().unwrap_or(0)
}

fn send_to_peer(site: &Site, count: usize, len: usize) {
    let socket = site.host.udp("10.1.0.2:0");
    (0..count).for_each(|_| _ = socket.send_to(&vec![0; len], "10.9.0.2:9").unwrap());
}

fn datagrams_that_end_with_their_tcp_connection_are_counted(variant: Variant) {
    // Nothing listens there, so the handshake that waits for the connection is lost with it.
    let site = Site::new(variant, Extra { peer: "Endpoint = tcp://198.51.100.2:443", ..INITIATING });
    send_to_peer(&site, 1, 10);
    eventually("it is counted", || dropped(&site, "connection_closed") > 0);
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn what_the_kernel_refuses_from_af_packet_is_counted() {
    let site = Site::before_up(Driver::Dpdk, INITIATING);
    site.gateway.sh("ip link set wan mtu 1300");
    site.lab.up(&site.gateway, &site.link, &site.config);
    site.host.ping("10.9.0.2");
    send_to_peer(&site, 7, 1300);
    eventually("those beyond the link's MTU are counted", || dropped(&site, "too_big") == 7);
    site.gateway.sh("ip link set wan down");
    send_to_peer(&site, 5, 10);
    eventually("those for a link that is down are counted", || dropped(&site, "send_failed") >= 5);
}

#[test]
fn what_an_xdp_ports_link_drops_is_counted() {
    let site = Site::new(Driver::Xdp, INITIATING);
    site.host.ping("10.9.0.2");
    // A veth link drops what exceeds its far end's MTU.
    site.remote.sh("ip link set eth0 mtu 1300");
    send_to_peer(&site, 7, 1300);
    eventually("they are counted", || dropped(&site, "send_failed") == 7);
}
