//! `lanegate status --probe` finds the largest packet that gets through a tunnel.

use serde_json::{Value, json};

use crate::support::site::{Extra, INITIATING, Site};
use crate::support::variant::{Driver, Variant, on_each_driver};

on_each_driver!(it_finds_an_mtu_black_hole);

const BERLIN: Extra =
    Extra { interface: "MTU = 1420", peer: "Endpoint = 198.51.100.2:51821\nName = berlin", ..INITIATING };

/// The exit code, and the address and the largest packet of each probe. The gateway must be healthy.
fn probe(site: &Site, options: &str) -> (Option<i32>, Value) {
    let output =
        site.gateway.run(&format!("lanegate status {} --peer berlin --probe --json {options}", site.link));
    let status: Value = serde_json::from_slice(&output.stdout).expect("it prints the status");
    assert_eq!(status["healthy"], true, "{status}");
    let probes = status["peers"][0]["probes"].as_array().unwrap().iter();
    (output.status.code(), probes.map(|it| json!([it["address"], it["largest_packet"]])).collect())
}

fn it_finds_an_mtu_black_hole(variant: Variant) {
    let site = Site::new(variant, BERLIN);
    assert_eq!(probe(&site, ""), (Some(0), json!([["10.9.0.2", 1420], ["fd09::2", 1420]])));

    // Without segmentation offload, the firewall sees each datagram as a wire would carry it.
    site.gateway.sh("ethtool -K wan tx-udp-segmentation off");
    site.remote.sh("ethtool -K eth0 gro off
         nft 'add table ip path; add chain ip path in { type filter hook input priority 0; }
              add rule ip path in iifname eth0 meta length > 1400 drop'");
    // WireGuard pads a packet to a multiple of 16 bytes, and with IPv4 and UDP adds 60.
    assert_eq!(probe(&site, ""), (Some(1), json!([["10.9.0.2", 1328], ["fd09::2", 1328]])));
    let text =
        site.gateway.fails(&format!("lanegate status {} --peer berlin --probe --to fd09::2", site.link));
    assert!(
        text.contains("IPv6 probe") && text.contains("set `MTU = 1328`") && !text.contains("IPv4"),
        "{text}"
    );
}

#[test]
fn it_says_when_it_cannot_tell() {
    let site = Site::new(Driver::Kernel, BERLIN);
    let command = format!("lanegate status {} --peer berlin --probe", site.link);
    site.remote.sh("echo 1 > /proc/sys/net/ipv4/icmp_echo_ignore_all");
    let text = site.gateway.sh(&command);
    assert!(text.contains("IPv4 probe: cannot tell: even small pings to 10.9.0.2 get no reply"), "{text}");
    assert!(text.contains("IPv6 probe: packets of 1420 bytes"), "{text}");

    assert!(site.gateway.fails(&format!("{command} --to 10.1.0.2")).contains("does not lead to this peer"));
    assert!(site.host.fails(&command).contains("this network namespace has no link"));
    site.gateway
        .sh(&format!("wg set {} peer {} allowed-ips 203.0.113.0/24", site.link, site.remote_keys.public));
    assert!(site.gateway.fails(&command).contains("cannot tell: its AllowedIPs show no address to ping"));
}
