//! `lanegate capture`, as tshark and tcpdump read it.

use rustix::process::{Signal, kill_process};

use crate::support::lab::{Keys, eventually};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::variant::{Driver, Variant, on_each_driver};

on_each_driver!(it_shows_inner_outer_and_dropped_packets);

const BERLIN: Extra =
    Extra { peer: "Endpoint = 198.51.100.2:51821\nName = berlin\nDeny = 10.1.0.2 udp 7", ..INITIATING };

/// One line for each packet, captured while good packets and bad ones are sent.
fn capture(site: &Site, options: &str) -> String {
    let starts = site.lab.log().matches("capturing on").count();
    let pid = site.lab.spawn(&site.gateway, &format!("lanegate capture {} {options} -w packets", site.link));
    eventually("it captures", || site.lab.log().matches("capturing on").count() > starts);
    assert!(site.gateway.fails(&format!("lanegate capture {}", site.link)).contains("another capture"));
    site.host.ping("10.9.0.2");
    site.remote.udp("10.9.0.2:0").send_to(b"denied", "10.1.0.2:7").unwrap();
    let unknown_host = site.remote.udp("198.51.100.2:4000");
    unknown_host.send_to(&[&[1, 0, 0, 0][..], &[9; 144]].concat(), "198.51.100.1:51820").unwrap();
    site.host.udp("10.1.0.2:0").send_to(b"to another peer", "10.9.0.3:9").unwrap();
    site.host.ping("10.9.0.2");
    site.status();
    kill_process(pid, Signal::INT).unwrap();
    assert_eq!(site.lab.wait(pid), Some(0));
    assert_eq!(site.gateway.sh("stat -c %a packets"), "600");
    let fields = "-e frame.interface_name -e ip.src -e ip.dst -e wg.type -e icmp.type -e frame.comment";
    site.gateway.sh(&format!("tshark -n -r packets -Y ip -T fields -E separator=, -E occurrence=f {fields}"))
}

fn with_a_second_peer(variant: Variant) -> Site {
    let site = Site::before_up(variant, BERLIN);
    let other = format!("[Peer]\nName = paris\nPublicKey = {}\nAllowedIPs = 10.9.0.3\n", Keys::new().public);
    site.lab.up(&site.gateway, &site.link, &(site.config.clone() + &other));
    site
}

const DENIED: &str = "10.9.0.2,10.1.0.2,,,dropped: denied";
const BAD_MAC1: &str = "outer,198.51.100.2,198.51.100.1,1,,dropped: bad_mac1";
const OTHER_PEER: &str = "inner,10.1.0.2,10.9.0.3,,,dropped: no_endpoint; peer: paris";
const OF_BERLIN: [&str; 5] = [
    "inner,10.1.0.2,10.9.0.2,,8,peer: berlin",
    "inner,10.9.0.2,10.1.0.2,,0,peer: berlin",
    "outer,198.51.100.1,198.51.100.2,4,,",
    "outer,198.51.100.2,198.51.100.1,4,,",
    DENIED,
];

fn it_shows_inner_outer_and_dropped_packets(variant: Variant) {
    let packets = capture(&with_a_second_peer(variant), "");
    for line in OF_BERLIN.iter().chain(&["outer,198.51.100.2,198.51.100.1,2,,", BAD_MAC1, OTHER_PEER]) {
        assert!(packets.contains(line), "{line} is not in\n{packets}");
    }
}

#[test]
fn it_filters_by_peer_by_drops_and_by_count() {
    let site = with_a_second_peer(Driver::Kernel.into());
    let packets = capture(&site, "--peer berlin");
    assert!(OF_BERLIN.iter().all(|line| packets.contains(line)), "{packets}");
    assert!(!packets.contains("bad_mac1") && !packets.contains("paris"), "{packets}");
    site.gateway.sh("chmod 644 packets");
    let packets = capture(&site, "--drops");
    assert!([DENIED, BAD_MAC1, OTHER_PEER].iter().all(|line| packets.contains(line)), "{packets}");
    assert!(packets.lines().all(|line| line.contains("dropped: ")), "{packets}");

    site.lab.spawn(&site.host, "ping -q -i 0.05 -w 30 10.9.0.2");
    assert_eq!(
        site.gateway.sh(&format!("lanegate capture {} -c 3 | tshark -n -r - | wc -l", site.link)),
        "3"
    );
    assert!(site.gateway.fails(&format!("lanegate capture {} --peer rome", site.link)).contains("no peer"));
}

#[test]
fn tcpdump_reads_its_pcap() {
    let site = Site::new(Driver::Xdp, BERLIN);
    let Site { gateway, link, lab, .. } = &site;
    let pipe = format!("lanegate capture {link} --pcap | tcpdump -lner - > lines");
    lab.spawn(gateway, &format!("bash -c '{pipe}'"));
    eventually("it captures", || lab.log().contains("capturing on"));
    site.host.ping("10.9.0.2");
    site.host.ping("fd09::2");
    site.remote.udp("10.9.0.2:0").send_to(b"denied", "10.1.0.2:7").unwrap();
    // The capture still runs, so each packet must have been passed on at once.
    for parts in [
        [" Out ", "10.1.0.2 > 10.9.0.2: ICMP echo request"],
        [" In ", "fd09::2 > fd01::2: ICMP6, echo reply"],
        [" Out ", "198.51.100.1.51820 > 198.51.100.2.51821: UDP"],
        [" In ", "> 10.1.0.2.7: UDP"],
    ] {
        let lines = || std::fs::read_to_string(lab.path("lines")).unwrap_or_default();
        eventually(parts[1], || lines().lines().any(|line| parts.iter().all(|part| line.contains(part))));
    }
}
