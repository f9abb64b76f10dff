//! A host behind Lanegate talks to wireguard-go, on every driver and architecture.

use crate::support::lab::{Keys, eventually};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::traffic::{receive, stays_silent};
use crate::support::variant::{Driver, Variant, on_each_variant};

on_each_variant!(
    lanegate_initiates_over_ipv4,
    lanegate_initiates_over_ipv6,
    wireguard_go_initiates_over_ipv4,
    wireguard_go_initiates_over_ipv6,
    a_preshared_key_must_match,
    the_peer_roams,
    a_peer_sends_only_from_its_allowed_ips,
    the_gateway_machine_uses_the_tunnel,
    wg_changes_a_running_gateway,
    the_gateway_is_a_proper_hop,
    down_leaves_the_host_as_it_was,
    a_failed_start_leaves_the_host_as_it_was,
);

const FILE_LEN: usize = 4 << 20;

fn assert_carries_both_versions(site: &Site) {
    for (host, remote) in [("10.1.0.2", "10.9.0.2"), ("fd01::2", "fd09::2")] {
        site.host.ping(remote);
        site.remote.ping(host);
        assert_eq!(site.host.exchange_file(&site.remote, remote, FILE_LEN).to_string(), host);
    }
}

fn lanegate_initiates(variant: Variant, endpoint: &str, seen_as: &str) {
    let site = Site::new(variant, Extra { peer: &format!("Endpoint = {endpoint}"), ..Extra::default() });
    assert_carries_both_versions(&site);
    assert!(site.remote.sh(&format!("wg show {} endpoints", site.remote_link)).ends_with(seen_as));
}

fn lanegate_initiates_over_ipv4(variant: Variant) {
    lanegate_initiates(variant, "198.51.100.2:51821", "198.51.100.1:51820");
}

fn lanegate_initiates_over_ipv6(variant: Variant) {
    lanegate_initiates(variant, "[2001:db8::2]:51821", "[2001:db8::1]:51820");
}

fn wireguard_go_initiates(variant: Variant, endpoint: &str, seen_as: &str) {
    let site =
        Site::new(variant, Extra { remotes_peer: &format!("Endpoint = {endpoint}"), ..Extra::default() });
    assert_eq!([site.show("endpoints"), site.show("latest-handshakes")], ["(none)", "0"]);
    site.remote.ping("10.1.0.2");
    assert_carries_both_versions(&site);
    assert_eq!(site.show("endpoints"), seen_as);
    assert_ne!(site.show("latest-handshakes"), "0");
}

fn wireguard_go_initiates_over_ipv4(variant: Variant) {
    wireguard_go_initiates(variant, "198.51.100.1:51820", "198.51.100.2:51821");
}

fn wireguard_go_initiates_over_ipv6(variant: Variant) {
    wireguard_go_initiates(variant, "[2001:db8::1]:51820", "[2001:db8::2]:51821");
}

fn a_preshared_key_must_match(variant: Variant) {
    let key = Keys::new().private;
    let site = Site::new(
        variant,
        Extra { peer: &format!("{}\nPresharedKey = {key}", INITIATING.peer), ..INITIATING },
    );
    site.host.cannot_ping("10.9.0.2");
    assert_eq!(site.show("latest-handshakes"), "0");
    site.remote.sh(&format!(
        "wg set {} peer {} preshared-key <(echo {key})",
        site.remote_link, site.gateway_keys.public
    ));
    assert_carries_both_versions(&site);
}

fn the_peer_roams(variant: Variant) {
    let site = Site::new(variant, INITIATING);
    site.host.ping("10.9.0.2");
    let handshake = site.show("latest-handshakes");
    let set = format!("wg set {}", site.remote_link);
    let peer = format!("{set} peer {} endpoint", site.gateway_keys.public);
    for (change, endpoint) in [
        (format!("{set} listen-port 4000"), "198.51.100.2:4000"),
        (
            format!(
                "ip -4 address flush dev eth0; ip address add 198.51.100.7/24 dev eth0; {peer} 198.51.100.1:51820"
            ),
            "198.51.100.7:4000",
        ),
        (format!("{peer} [2001:db8::1]:51820"), "[2001:db8::2]:4000"),
    ] {
        site.remote.sh(&change);
        site.remote.ping("10.1.0.2");
        assert_eq!(site.show("endpoints"), endpoint);
    }
    site.host.exchange_file(&site.remote, "10.9.0.2", FILE_LEN);
    assert_eq!(site.show("latest-handshakes"), handshake);
}

fn a_peer_sends_only_from_its_allowed_ips(variant: Variant) {
    let site = Site::new(variant, INITIATING);
    site.host.ping("10.9.0.2");
    site.remote.add_addresses(&site.remote_link, &["10.9.0.3/24"]);
    let listener = site.host.udp("10.1.0.2:7000");
    for source in ["10.9.0.3", "10.9.0.2"] {
        site.remote.udp(&format!("{source}:0")).send_to(source.as_bytes(), "10.1.0.2:7000").unwrap();
    }
    assert_eq!(receive(&listener).0, b"10.9.0.2");
    assert!(stays_silent(&listener));
}

fn the_gateway_machine_uses_the_tunnel(variant: Variant) {
    let site = Site::new(variant, INITIATING);
    for address in ["10.9.0.2", "fd09::2"] {
        site.gateway.ping(address);
        site.gateway.exchange_file(&site.remote, address, FILE_LEN);
    }
    site.host.exchange_file(&site.gateway, "10.9.0.1", FILE_LEN);
    assert!(site.gateway.ping_error("10.9.0.99").contains("Host Unreachable"));
}

fn wg_changes_a_running_gateway(variant: Variant) {
    let site = Site::new(variant, INITIATING);
    let (link, peer) = (&site.link, &site.remote_keys.public);
    assert_eq!(site.gateway.sh(&format!("wg show {link} public-key")), site.gateway_keys.public);
    assert_eq!(site.show("allowed-ips"), "10.9.0.2/32 fd09::2/128");
    site.host.ping("10.9.0.2");
    assert!(site.show("transfer").split('\t').all(|bytes| bytes.parse::<u32>().unwrap() > 200));

    site.gateway.sh(&format!("wg set {link} peer {peer} remove"));
    site.host.cannot_ping("10.9.0.2");
    site.gateway.sh(&format!(
        "wg set {link} listen-port 5000 peer {peer} allowed-ips 10.9.0.2 endpoint 198.51.100.2:51821"
    ));
    site.host.ping("10.9.0.2");
    assert!(site.remote.sh(&format!("wg show {} endpoints", site.remote_link)).ends_with(":5000"));
}

fn the_gateway_is_a_proper_hop(variant: Variant) {
    let site = Site::new(variant, INITIATING);
    for (port, remote) in [("10.1.0.1", "10.9.0.2"), ("fd01::1", "fd09::2")] {
        site.host.ping(port);
        site.host.ping(remote);
        assert!(site.host.sh(&format!("ping -n -c 1 {remote}")).contains("ttl=63"));
        let expired = site.host.ping_error(&format!("-t 1 {remote}"));
        assert!(expired.contains(&format!("From {port}")) && expired.contains("exceeded"), "{expired}");
        let too_big = site.host.ping_error(&format!("-M do -s 1400 {remote}"));
        assert!(too_big.contains("mtu = 1420") || too_big.contains("mtu=1420"), "{too_big}");
    }
    site.remote.ping("198.51.100.1");
    site.remote.ping("2001:db8::1");
    let unreachable = site.remote.fails("ping -n -c 1 -W 10 10.1.0.99");
    assert!(
        unreachable.contains("From 10.9.0.1") && unreachable.contains("Host Unreachable"),
        "{unreachable}"
    );
}

fn down_leaves_the_host_as_it_was(variant: Variant) {
    let site = Site::before_up(
        variant,
        Extra { peer: "AllowedIPs = 0.0.0.0/0, ::/0, 10.2.0.0/16", ..Extra::default() },
    );
    let before = site.gateway.state();
    site.gateway.sh(&format!("lanegate up {}", site.file));
    assert_ne!(site.gateway.state(), before);
    assert!(site.gateway.fails(&format!("lanegate up {}", site.file)).contains("running already"));
    site.gateway.sh(&format!("lanegate down {}", site.link));
    assert_eq!(site.gateway.state(), before);
    eventually("both processes have ended", || site.gateway.processes("lanegate").is_empty());
    assert_eq!(site.gateway.sh(&format!("find /var/run/wireguard -name '{}.*'", site.link)), "");
    assert!(site.gateway.fails(&format!("lanegate down {}", site.link)).contains("not running"));
}

fn a_failed_start_leaves_the_host_as_it_was(variant: Variant) {
    let site =
        Site::before_up(variant, Extra { peer: "AllowedIPs = 0.0.0.0/0, 10.2.0.0/16", ..Extra::default() });
    site.gateway.sh("ip route add 10.3.0.0/16 dev lo");
    let _taken = site.gateway.udp("0.0.0.0:4000");
    let before = site.gateway.state();
    for (from, to, cause) in [
        ("ListenPort = 51820", "ListenPort = 518200", ".conf:3: ListenPort"),
        ("ListenPort = 51820", "PostUp = exit 3", "PostUp command 1"),
        ("10.2.0.0/16", "10.2.0.0/16, 10.3.0.0/16", "route to 10.3.0.0/16 on another link"),
        match variant.driver {
            Driver::Kernel => ("51820", "4000", "cannot listen on UDP port 4000"),
            Driver::Dpdk => ("iface=wan", "iface=missing", "iface=missing"),
            Driver::Xdp => ("Device = wan", "Device = missing", "there is no link missing"),
        },
    ] {
        site.lab.write(&format!("{}.conf", site.link), site.config.replace(from, to));
        let error = site.gateway.fails(&format!("lanegate up {}", site.file));
        assert!(error.contains(cause), "{error}");
        assert_eq!(site.gateway.state(), before);
        assert_eq!(site.gateway.processes("lanegate"), []);
        assert_eq!(site.gateway.sh(&format!("find /var/run/wireguard -name '{}.*'", site.link)), "");
    }
}
