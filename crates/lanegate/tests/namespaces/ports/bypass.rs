//! What Lanegate must do by itself on bypass ports, where packets never pass through the kernel.

use crate::support::lab::{Keys, Lab, eventually};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::traffic::{receive, stays_silent};
use crate::support::variant::Driver;

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn an_unknown_host_on_an_outside_port_gets_nothing_in() {
    let site = Site::new(Driver::Dpdk, INITIATING);
    let unknown_host = site.lab.host("unknown");
    site.remote
        .sh(&format!("ip link add eth1 link eth0 netns {} type macvlan mode bridge", unknown_host.namespace));
    // The unknown host also claims the inside host's addresses.
    unknown_host
        .add_addresses("eth1", &["198.51.100.66/24", "2001:db8::66/64", "10.1.0.2/32", "fd01::2/128"]);
    unknown_host.sh(
        "ethtool -K eth1 tx off; ip route add default via 198.51.100.1; ip route add default via 2001:db8::1",
    );
    unknown_host.ping("198.51.100.1");
    unknown_host.ping("2001:db8::1");
    site.host.ping("10.9.0.2");

    let listeners = [&site.remote, &site.gateway].map(|host| host.udp("[::]:7000"));
    let inside = site.host.udp("[::]:7000");
    let sent_before = site.show("transfer");
    for (sources, targets) in [
        (["198.51.100.66", "10.1.0.2"], ["10.9.0.2", "10.9.0.1", "10.1.0.2"]),
        (["[2001:db8::66]", "[fd01::2]"], ["[fd09::2]", "[fd09::1]", "[fd01::2]"]),
    ] {
        for (source, target) in sources.iter().flat_map(|source| targets.map(|target| (source, target))) {
            unknown_host.udp(&format!("{source}:0")).send_to(b"unknown", format!("{target}:7000")).unwrap();
        }
    }
    // An answer to a forged source must not be routed into the tunnel either.
    unknown_host.sh("ip address add 10.9.0.2/32 dev eth1; ip address del 10.1.0.2/32 dev eth1");
    unknown_host.run("ping -c 1 -W 0.2 -I 10.9.0.2 198.51.100.1");
    unknown_host.cannot_ping("10.1.0.2");
    assert!(listeners.iter().all(stays_silent) && stays_silent(&inside));
    assert_eq!(site.show("transfer"), sent_before);

    inside.send_to(b"friend", "[fd09::2]:7000").unwrap();
    assert_eq!(receive(&listeners[0]).0, b"friend");
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn nothing_is_forwarded_between_ports() {
    let site = Site::new(Driver::Dpdk, INITIATING);
    assert!(site.host.ping_error("198.51.100.2").contains("Packet filtered"));
    assert!(site.host.ping_error("2001:db8::2").contains("prohibited"));
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn a_peer_that_owns_every_address_makes_no_loop() {
    let site = Site::new(
        Driver::Dpdk,
        Extra { peer: "Endpoint = 203.0.113.9:51821\nAllowedIPs = 0.0.0.0/0", ..INITIATING },
    );
    site.remote.add_addresses("lo", &["203.0.113.9/32", "192.0.2.1/32", "10.9.0.77/32"]);
    site.host.exchange_file(&site.remote, "192.0.2.1", 1 << 20);
    site.host.ping("10.9.0.77");
}

/// DPDK's tap driver is the virtual device that offers checksum offloads.
#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn a_device_finishes_the_underlay_checksums() {
    let site = Site::before_up(Driver::Dpdk, INITIATING);
    let config =
        site.config.replace("net_af_packet_wan,iface=wan", "net_tap0,iface=tap0,mac=02:00:00:00:00:01");
    site.lab.up(&site.gateway, &site.link, &config);
    assert!(site.lab.log().contains("finishes_checksums: true"));
    site.gateway.sh(&format!("ip link set tap0 address 02:00:00:00:00:02 netns {}", site.remote.namespace));
    site.remote.sh("ip address flush dev eth0");
    site.remote.add_addresses("tap0", &["198.51.100.2/24", "2001:db8::2/64"]);
    site.remote.sh("nft 'add table inet t; add chain inet t c { type filter hook input priority 0; }; add rule inet t c udp checksum 0 drop'");
    for endpoint in ["198.51.100.2:51821", "[2001:db8::2]:51821"] {
        site.gateway
            .sh(&format!("wg set {} peer {} endpoint {endpoint}", site.link, site.remote_keys.public));
        site.host.exchange_file(&site.remote, "10.9.0.2", 200_000);
        assert_eq!(site.show("endpoints"), endpoint);
        std::thread::sleep(crate::support::traffic::SILENCE);
    }
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn underlay_packets_are_fragmented_and_reassembled() {
    assert_a_fragmented_underlay_works(Driver::Dpdk);
}

pub fn assert_a_fragmented_underlay_works(driver: Driver) {
    let site = Site::new(driver, Extra { interface: "MTU = 1500", ..INITIATING });
    site.remote.sh(&format!("ip link set {} mtu 1500", site.remote_link));
    for endpoint in ["198.51.100.2:51821", "[2001:db8::2]:51821"] {
        site.gateway
            .sh(&format!("wg set {} peer {} endpoint {endpoint}", site.link, site.remote_keys.public));
        site.host.ping("-M do -s 1472 10.9.0.2");
        site.host.ping("-s 20000 fd09::2");
        assert_eq!(site.show("endpoints"), endpoint);
    }
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn jumbo_frames_cross_whole() {
    let site = Site::before_up(Driver::Dpdk, INITIATING);
    site.gateway.sh("ip link set lan mtu 9000; ip link set wan mtu 9000");
    site.host.sh("ip link set eth0 mtu 9000");
    site.remote.sh(&format!("ip link set eth0 mtu 9000; ip link set {} mtu 8920", site.remote_link));
    site.lab.up(
        &site.gateway,
        &site.link,
        &site.config.replace("Driver = dpdk", "Driver = dpdk\nMTU = 9000"),
    );
    site.host.ping("-M do -s 8892 10.9.0.2");
    site.host.exchange_file(&site.remote, "fd09::2", 2 << 20);
}

/// The kernel may lack VLANs, so a second gateway is on the other side of the link.
#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn tagged_ports_share_a_device_and_stay_apart() {
    let lab = Lab::new();
    let (hosts, keys) = ([lab.host("one"), lab.host("two")], [Keys::new(), Keys::new()]);
    hosts[0].connect("eth0", &hosts[1], "eth0");
    for (own, other, tags) in [(0, 1, [100, 200]), (1, 0, [100, 300])] {
        let port = |(network, tag)| {
            format!(
                "[Port]\nDriver = dpdk\nDevice = net_af_packet0,iface=eth0\nVLAN = {tag}\nAddress = 10.{network}.0.{}/24\n",
                own + 1
            )
        };
        let config = format!(
            "[Interface]\nPrivateKey = {}\nListenPort = 1\nAddress = 10.9.0.{}/24\n{}\
             [Peer]\nPublicKey = {}\nAllowedIPs = 10.9.0.0/24\nEndpoint = 10.1.0.{}:1",
            keys[own].private,
            own + 1,
            (1..).zip(tags).map(port).collect::<String>(),
            keys[other].public,
            other + 1
        );
        lab.up(&hosts[own], &lab.link(&own.to_string()), &config);
    }
    hosts[0].exchange_file(&hosts[1], "10.9.0.2", 1 << 20);
    hosts[0].sh(&format!("wg set {} peer {} endpoint 10.2.0.2:1", lab.link("0"), keys[1].public));
    hosts[0].cannot_ping("10.9.0.2");
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn with_table_off_the_kernel_s_routes_decide_what_enters() {
    let site = Site::new(
        Driver::Dpdk,
        Extra {
            interface: "Table = off",
            peer: "Endpoint = 198.51.100.2:51821\nAllowedIPs = 0.0.0.0/0",
            ..INITIATING
        },
    );
    site.remote.add_addresses("lo", &["192.0.2.1/32"]);
    site.host.ping("10.9.0.2");
    site.host.cannot_ping("192.0.2.1");
    site.gateway.sh(&format!("ip route add 192.0.2.0/24 dev {}", site.link));
    eventually("the route counts", || site.host.succeeds("ping -c 1 -W 0.3 192.0.2.1"));
}
