//! The host's own traffic on a DPDK port with a `HostLink`.

use crate::support::hub::{Hub, SERVER};
use crate::support::lab::eventually;
use crate::support::traffic::{receive, stays_silent};
use crate::support::variant::{Driver, Variant};

/// The hub's uplink is the link `wan0`, which a hook configures.
fn hub(architecture: &'static str, threads: usize) -> Hub {
    let mut hub = Hub::before_up(Variant { driver: Driver::Dpdk, architecture, threads }, "NAT = wan", "");
    let own_lines = "Address = 198.51.100.1/24, 2001:db8::1/64\nGateway = 198.51.100.2, 2001:db8::2\n";
    hub.config = hub.config.replace(own_lines, "HostLink = wan0\n")
        + "[Interface]\nPostUp = ip address add 198.51.100.1/24 dev wan0; ip address add 2001:db8::1/64 dev wan0\n\
           PostUp = ip route add default via 198.51.100.2; ip route add default via 2001:db8::2\n";
    hub.up();
    hub
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn the_host_and_the_nat_share_the_ports_addresses() {
    for (architecture, threads) in [("single", 1), ("workers", 3), ("pipeline", 4)] {
        let hub = hub(architecture, threads);
        let Hub { gateway, internet, alice, link, .. } = &hub;
        for (server, own) in SERVER.into_iter().zip(["198.51.100.1", "2001:db8::1"]) {
            assert_eq!(alice.exchange_file(internet, server, 1 << 18).to_string(), own);
            assert_eq!(gateway.exchange_file(internet, server, 1 << 18).to_string(), own);
            internet.exchange_file(gateway, own, 1 << 10);
            [alice, gateway].iter().for_each(|host| host.ping(&format!("-s 1600 {server}")));
            gateway.sh(&format!("lanegate upgrade {link}"));
        }
        assert_eq!(gateway.status(link)["healthy"], true);
    }
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn the_host_has_its_firewall_and_gets_nothing_to_forward() {
    let hub = hub("single", 1);
    let Hub { gateway, internet, alice, link, lab, .. } = &hub;
    gateway.forward();
    gateway.sh("nft 'add table inet own; add chain inet own input { type filter hook input priority 0; }; add rule inet own input udp dport 8 drop'");
    internet.sh("ip route add 10.9.0.0/24 via 198.51.100.1");
    let sender = internet.udp("0.0.0.0:0");
    for (host, address, arrives) in
        [(gateway, "198.51.100.1:7", true), (gateway, "198.51.100.1:8", false), (alice, "10.9.0.2:7", false)]
    {
        let listener = host.udp(address);
        sender.send_to(b"?", address).unwrap();
        assert!(if arrives { receive(&listener).0 == b"?" } else { stays_silent(&listener) }, "{address}");
    }

    let mac = |name: &str| gateway.sh(&format!("cat /sys/class/net/{name}/address"));
    gateway.sh("ip link set wan0 address 02:00:00:00:00:77");
    eventually("the link has the port's address again", || mac("wan0") == mac("wan"));
    internet.sh("ip link set eth0 down");
    eventually("the link has no carrier", || gateway.sh("cat /sys/class/net/wan0/carrier") == "0");
    assert_eq!(gateway.status(link)["healthy"], false);
    gateway.sh("ip link delete wan0");
    eventually("the gateway ends", || gateway.processes("lanegate").is_empty());
    assert!(lab.log().contains("the HostLink wan0 is gone"));
}
