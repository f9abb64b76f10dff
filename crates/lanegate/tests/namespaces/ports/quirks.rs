//! A gateway whose outside NIC has the quirks of a real one. `support/quirky_nic.c` plays them.
#![cfg(feature = "dpdk")]

use std::process::Command;
use std::sync::LazyLock;

use rustix::process::Pid;

use crate::support::lab::{Host, eventually};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::traffic::send_frame;
use crate::support::variant::{Driver, Variant};

const FILE_LEN: usize = 1 << 20;
const OVER_IPV6: Extra = Extra { peer: "Endpoint = [2001:db8::2]:51821", ..INITIATING };
const HANG: u16 = 0x88b5;
const UNPLUG: u16 = 0x88b6;

static DRIVER: LazyLock<String> = LazyLock::new(|| {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/namespaces/support/quirky_nic.c");
    let library = format!("{}/quirky_nic.so", env!("CARGO_TARGET_TMPDIR"));
    // Another run of the tests may have the library loaded, so it is replaced and not overwritten.
    let build = format!(
        "cc -O1 -shared -fPIC -o {library}.$$ {source} $(pkg-config --cflags --libs libdpdk) &&
         mv {library}.$$ {library}"
    );
    assert!(
        Command::new("sh").args(["-c", &build]).status().unwrap().success(),
        "CANNOT RUN: `{build}` fails"
    );
    library
});

/// Starts the gateway in the foreground, with `lines` added to the outside port.
fn start(site: &Site, quirks: &str, lines: &str) -> Pid {
    let config = site.config.replace("Name = wan\n", &format!("Name = wan\n{lines}\n"));
    let file = site.lab.write(&format!("{}.conf", site.link), config);
    let variables = format!("LD_PRELOAD={} QUIRKY_DEVICE=net_af_packet_wan QUIRKS={quirks}", *DRIVER);
    let pid = site.lab.spawn(&site.gateway, &format!("env {variables} lanegate up --foreground {file}"));
    eventually("the gateway is up", || site.lab.log().contains(&format!("{} is up", site.link)));
    pid
}

fn one_thread(extra: Extra) -> Site {
    Site::before_up(Variant { driver: Driver::Dpdk, architecture: "single", threads: 1 }, extra)
}

/// Returns how many frames the device has not taken.
fn exchange_file(site: &Site) -> u64 {
    site.host.exchange_file(&site.remote, "10.9.0.2", FILE_LEN);
    eventually("every frame is back in its pool", || site.status()["frames_in_use"] == 0);
    site.status()["drops"]["send_failed"].as_u64().unwrap()
}

/// The gateway also announces its addresses unasked, which proves nothing.
fn solicit_anew(host: &Host, address: &str) {
    let answers =
        host.count_arrivals("eth0", &format!("ip6 saddr {address} ip6 daddr != ff02::1 icmpv6 type 136"));
    eventually(&format!("a solicitation for {address} is answered"), || {
        host.run(&format!("ip -6 neighbour flush all; ping -c 1 -W 0.2 {address}"));
        answers() > 0
    });
}

#[test]
fn a_port_is_found_by_its_device_and_gets_a_number_of_queues_that_it_takes() {
    let site = one_thread(INITIATING);
    start(&site, "other-name,even-queues", "Queues = 3\nDescriptors = 4096");
    let log = site.lab.log();
    assert!(log.contains("port wan: DPDK, 2 queues") && log.contains("has 4096 descriptors"), "{log}");
}

#[test]
fn an_offload_that_is_offered_and_refused_for_ipv6_is_not_used() {
    let site = one_thread(OVER_IPV6);
    start(&site, "ipv4-offload", "");
    exchange_file(&site);
}

#[test]
fn a_refused_packet_costs_no_other_and_none_is_refused_without_the_offload() {
    for (lines, expected) in [("", 60), ("ChecksumOffload = off", 70)] {
        let site = one_thread(OVER_IPV6);
        start(&site, "picky", lines);
        site.host.ping("10.9.0.2");
        let arrived = site.remote.count_arrivals(&site.remote_link, "udp dport 9");
        let socket = site.host.udp("0.0.0.0:0");
        crate::support::lab::while_stopped(site.packet_process(), || {
            (0..70).for_each(|_| _ = socket.send_to(b"", "10.9.0.2:9").unwrap());
        });
        eventually(&format!("{expected} datagrams arrive"), || arrived() == expected);
    }
}

#[test]
fn only_the_frames_that_a_reordering_device_has_left_are_freed() {
    let site = one_thread(INITIATING);
    start(&site, "reorders", "");
    eventually("the device leaves a frame", || exchange_file(&site) > 0);
}

#[test]
fn a_device_that_filters_gets_the_groups_of_the_port_and_of_a_nat_that_comes_later() {
    let site = one_thread(INITIATING);
    start(&site, "filters", "");
    solicit_anew(&site.remote, "2001:db8::1");
    let nat = "ListenPort = 51820\nNAT = wan\nNATAddress = 2001:db8::77\n";
    let config = std::fs::read_to_string(&site.file).unwrap().replace("ListenPort = 51820\n", nat);
    site.lab.write(&format!("{}.conf", site.link), config);
    site.gateway.sh(&format!("lanegate reload {}", site.link));
    solicit_anew(&site.remote, "2001:db8::77");
}

#[test]
fn a_device_that_filters_is_told_its_vlan() {
    let site = one_thread(INITIATING);
    start(&site, "filters", "VLAN = 100");
    let answers = site.remote.count_arrivals("eth0", "arp operation reply");
    // A tagged ARP request for the port's address.
    let request = [
        &[0, 100, 8, 6, 0, 1, 8, 0, 6, 4, 0, 1][..],
        &[2; 6],
        &[198, 51, 100, 2],
        &[0; 6],
        &[198, 51, 100, 1],
    ];
    send_frame(&site.remote, "eth0", 0x8100, &request.concat());
    eventually("the port answers", || answers() == 1);
}

#[test]
fn a_device_that_hangs_is_reset_and_keeps_its_sessions() {
    let site =
        Site::before_up(Variant { driver: Driver::Dpdk, architecture: "pipeline", threads: 4 }, INITIATING);
    start(&site, "filters", "");
    site.host.ping("10.9.0.2");
    let handshake = site.show("latest-handshakes");
    site.lab.spawn(&site.host, "ping -q -i 0.002 -w 20 10.9.0.2");
    for resets in 1..=2 {
        send_frame(&site.remote, "eth0", HANG, &[]);
        eventually("the device is reset", || site.lab.log().matches("works again").count() == resets);
        site.host.ping("10.9.0.2");
        solicit_anew(&site.remote, "2001:db8::1");
        site.gateway.await_healthy(&site.link);
    }
    assert_eq!(site.show("latest-handshakes"), handshake);
}

#[test]
fn a_device_that_is_removed_ends_the_gateway_with_the_cause() {
    let site = one_thread(INITIATING);
    let gateway = start(&site, "none", "");
    send_frame(&site.remote, "eth0", UNPLUG, &[]);
    assert_eq!(site.lab.wait(gateway), Some(1));
    assert!(site.lab.log().contains("has been removed"));
    site.lab.up(&site.gateway, &site.link, &site.config);
    site.host.ping("10.9.0.2");
}
