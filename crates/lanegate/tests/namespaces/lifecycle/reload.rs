//! A reload makes the running state the file's, or changes nothing.

use std::net::TcpStream;

use rustix::process::{Signal, kill_process};

use crate::host::wg_quick::{
    EVERYTHING, IN_CLEAR, IN_TUNNEL, distant_site, iptables_rules, seen_as, without_nft,
};
use crate::support::lab::{Keys, eventually};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::traffic::receive;
use crate::support::variant::{Driver, Variant, on_each_variant};

on_each_variant!(an_unchanged_peer_keeps_its_session_and_loses_no_packet);

fn rewrite(site: &Site, config: &str) -> String {
    format!("lanegate reload {}", site.lab.write(&format!("{}.conf", site.link), config))
}

#[track_caller]
fn reload(site: &Site, config: &str) {
    site.gateway.sh(&rewrite(site, config));
}

fn with_interface(config: &str, lines: &str) -> String {
    let end = config.find("[Port]").or(config.find("[Peer]")).unwrap();
    format!("{}{lines}\n{}", &config[..end], &config[end..])
}

fn another_peer(prefixes: &str) -> String {
    format!("[Peer]\nPublicKey = {}\nAllowedIPs = {prefixes}\n", Keys::new().public)
}

/// The state of gateway and host as sorted lines, without what depends on the link's index or on the order of events.
fn state(site: &Site) -> Vec<String> {
    let Site { gateway, link, .. } = site;
    let listed = gateway.sh(&format!(
        "wg showconf {link}; cat /sys/class/net/{link}/mtu dns /proc/sys/net/ipv4/conf/all/src_valid_mark
         ip -o address show scope global | awk '{{print $2, $4}}'
         for v in 4 6; do ip -$v rule | cut -f2 | paste -s; done; nft list ruleset
         ip route show table all | grep -v 'fe80\\|ff00\\|table local' | sed 's/metric 4[0-9]*//'"
    ));
    let mut lines: Vec<_> = listed.lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

#[test]
fn a_reload_ends_in_the_state_that_up_would_make() {
    let site = distant_site("");
    let (base, before) = (&site.config, site.gateway.state());
    let addresses = |new| base.replace("10.9.0.1/24, fd09::1/64", new);
    let files = [
        base.clone(),
        with_interface(base, "MTU = 1300\nDNS = 10.9.0.53") + &another_peer("10.2.0.0/16, fd02::/48"),
        with_interface(&addresses("10.9.0.7/24, fd09::1/48"), "DNS = 10.9.0.54, corp.example"),
        addresses("10.9.0.7/32") + "AllowedIPs = 10.9.0.0/24\nPersistentKeepalive = 600\n",
        with_interface(&addresses("10.8.0.1/24"), "Table = 1234") + EVERYTHING,
        base.clone() + EVERYTHING,
        with_interface(base, "FwMark = 0x99") + EVERYTHING,
        with_interface(&base.replace("51820", "51830"), "Table = off")
            + &format!("PresharedKey = {}\n", Keys::new().private),
        with_interface(&addresses("10.9.0.1/24").replace(", fd09::2/128", ""), "MTU = 1200"),
        base.replace(&site.gateway_keys.private, &Keys::new().private),
    ];
    let fresh = files.each_ref().map(|file| {
        site.lab.up(&site.gateway, &site.link, file);
        let state = state(&site);
        site.gateway.sh(&format!("lanegate down {}", site.link));
        state
    });
    site.lab.up(&site.gateway, &site.link, base);
    for at in (1..files.len()).chain((0..files.len()).rev()) {
        reload(&site, &files[at]);
        assert_eq!(state(&site), fresh[at], "{}", files[at]);
    }
    site.host.ping("10.9.0.2");
    site.gateway.sh(&format!("lanegate down {}", site.link));
    assert_eq!(site.gateway.state(), before);
}

#[test]
fn a_reload_undoes_changes_made_by_hand() {
    let site @ Site { gateway, link, .. } = &distant_site("MTU = 1400");
    site.lab.up(gateway, link, &(site.config.clone() + &another_peer("10.2.0.0/16")));
    let (before, known, unknown) = (state(site), &site.remote_keys.public, Keys::new().public);
    gateway.sh(&format!(
        "wg set {link} listen-port 7 fwmark 7 peer {known} allowed-ips 10.3.0.0/16 peer {unknown}
         ip route del 10.2.0.0/16 dev {link}; ip address del fd09::1/64 dev {link}; ip link set {link} mtu 1300
         lanegate reload {link}"
    ));
    assert_eq!(state(site), before);
}

#[test]
fn a_default_route_comes_and_goes_under_traffic() {
    let site = distant_site("");
    site.lab.up(&site.gateway, &site.link, &site.config);
    assert_eq!(seen_as(&site), IN_CLEAR);
    for mark in ["", "FwMark = 0x99"] {
        reload(&site, &(with_interface(&site.config, mark) + EVERYTHING));
        assert_eq!(seen_as(&site), IN_TUNNEL);
        assert!(site.gateway.sh("ip route get 10.1.0.2").contains("dev lan"));
    }
    reload(&site, &site.config);
    assert_eq!(seen_as(&site), IN_CLEAR);
    site.host.ping("10.9.0.2");
}

#[test]
fn sighup_reloads_and_survives_a_broken_file() {
    let site = Site::before_up(Driver::Kernel, INITIATING);
    let pid = site.lab.spawn(&site.gateway, &format!("lanegate up --foreground {}", site.file));
    eventually("it is up", || site.lab.log().contains("is up"));
    rewrite(&site, "nonsense");
    kill_process(pid, Signal::HUP).unwrap();
    eventually("it complains", || site.lab.log().contains("runs on unchanged"));
    rewrite(&site, &(site.config.clone() + "AllowedIPs = 10.2.0.0/16"));
    kill_process(pid, Signal::HUP).unwrap();
    eventually("the prefix is there", || site.show("allowed-ips").contains("10.2.0.0/16"));
    site.host.ping("10.9.0.2");
}

fn an_unchanged_peer_keeps_its_session_and_loses_no_packet(variant: Variant) {
    let site = Site::new(variant, INITIATING);
    site.host.ping("10.9.0.2");
    site.remote.sh("nft 'add table ip count; add chain ip count in { type filter hook input priority 0; }
                         add rule ip count in udp sport 51820 @th,64,8 { 1, 2 } counter'");
    let (near, far) = (site.host.udp("10.1.0.2:7"), site.remote.udp("10.9.0.2:7"));
    let files = (0..12).map(|round| {
        let lines = format!("Address = 10.8.{round}.1/24\nMTU = {}", 1400 + round);
        with_interface(&site.config, &lines) + &another_peer(&format!("10.2.{round}.0/24"))
    });
    let script: String = (0..)
        .zip(files)
        .map(|(round, file)| (site.lab.write(&format!("round{round}"), file), &site.file))
        .map(|(next, file)| format!("cp {next} {file}; lanegate reload {file}\n"))
        .collect();
    let gateway = &site.gateway;
    std::thread::scope(|scope| {
        let reloads = scope.spawn(|| gateway.sh(&script));
        for number in (0..200_000u32).take_while(|number| *number == 0 || !reloads.is_finished()) {
            for (from, to) in [(&near, &far), (&far, &near)] {
                from.send_to(&number.to_be_bytes(), to.local_addr().unwrap()).unwrap();
                assert_eq!(receive(to).0, number.to_be_bytes());
            }
        }
    });
    assert!(
        site.remote.sh("nft list table ip count").contains("counter packets 0 "),
        "there was a handshake"
    );
}

#[test]
fn a_roamed_endpoint_stays_until_the_file_names_another() {
    let site = Site::new(Driver::Kernel, INITIATING);
    site.host.ping("10.9.0.2");
    site.remote.sh(&format!("wg set {} listen-port 51900", site.remote_link));
    site.remote.ping("10.1.0.2");
    reload(&site, &(site.config.clone() + "AllowedIPs = 10.2.0.0/16"));
    assert_eq!(site.show("endpoints"), "198.51.100.2:51900");
    reload(&site, &site.config.replace("198.51.100.2:51821", "[2001:db8::2]:51900"));
    assert_eq!(site.show("endpoints"), "[2001:db8::2]:51900");
    site.host.ping("10.9.0.2");
}

#[test]
fn a_reload_that_fails_says_why_and_changes_nothing() {
    let site = distant_site("DNS = 10.9.0.53");
    site.lab.up(&site.gateway, &site.link, &site.config);
    let _taken = site.gateway.udp("0.0.0.0:51830");
    let before = state(&site);
    let changed = with_interface(&site.config, "Address = 10.8.0.1/24\nMTU = 1440\nDNS = 10.9.0.54")
        + &another_peer("10.2.0.0/16, 0.0.0.0/0");
    let port = "[Port]\nDriver = dpdk\nDevice = net_null0\nAddress = 10.4.0.1/24";
    let cases = [
        (changed.clone() + "AllowedIPs = 10.3.0.0/33", "no prefix"),
        (String::new(), "is empty"),
        (changed.replace("51820", "51830"), "UDP port 51830"),
        (changed.clone() + "AllowedIPs = 10.1.0.0/24", "route to 10.1.0.0/24"),
        (with_interface(&changed, "CPUs = 0"), "CPUs needs a restart"),
        (
            with_interface(&changed, "Architecture = auto\nThreads = 9"),
            "Threads and Architecture needs a restart",
        ),
        (changed.clone() + port, "[Port] needs a restart"),
    ];
    for (file, cause) in cases {
        let said = site.gateway.fails(&rewrite(&site, &file));
        assert!(said.contains(cause) && said.contains("runs on unchanged"), "{said}");
        assert_eq!(state(&site), before, "{cause}");
    }
    site.host.ping("10.9.0.2");
}

#[test]
fn iptables_rules_follow_a_reload_and_outlast_a_failed_one() {
    let site = distant_site("");
    let config = site.config.clone() + EVERYTHING;
    rewrite(&site, &config);
    site.gateway.sh(&without_nft(&format!("lanegate up {}", site.file)));
    let _taken = site.gateway.udp("0.0.0.0:51830");
    let (before, changed) = (iptables_rules(&site.gateway), config.replace("10.9.0.1/", "10.9.0.7/"));
    site.gateway.fails(&rewrite(&site, &changed.replace("51820", "51830")));
    assert_eq!(iptables_rules(&site.gateway), before);
    reload(&site, &changed);
    assert_eq!(iptables_rules(&site.gateway), before.replace("10.9.0.1/", "10.9.0.7/"));
}

#[test]
fn iptables_rules_are_rolled_back_when_a_reload_fails_after_installing_new_ones() {
    let site = distant_site("");
    let config = site.config.clone() + EVERYTHING;
    rewrite(&site, &config);
    site.gateway.sh(&without_nft(&format!("lanegate up {}", site.file)));
    let _taken = site.gateway.listen("0.0.0.0:443");
    let before = iptables_rules(&site.gateway);
    let changed = with_interface(&config.replace("10.9.0.1/", "10.9.0.7/"), "ListenTCP = 443");
    assert!(site.gateway.fails(&rewrite(&site, &changed)).contains("TCP port 443"));
    assert_eq!(iptables_rules(&site.gateway), before);
}

#[test]
fn a_reload_can_give_the_metrics_port_to_the_tcp_underlay() {
    let site = Site::new(Driver::Kernel, Extra { interface: "Metrics = 127.0.0.1:9586", ..INITIATING });
    reload(&site, &site.config.replace(":9586", ":9587\nListenTCP = 9586"));
    site.gateway.enter(|| ["198.51.100.1:9586", "127.0.0.1:9587"].map(|it| TcpStream::connect(it).unwrap()));
}

#[test]
fn a_rollback_restores_the_mark_and_the_mtu_even_if_the_old_metrics_port_is_gone() {
    let site = distant_site("Metrics = 127.0.0.1:9586\nFwMark = 7\nMTU = 1300");
    site.lab.up(&site.gateway, &site.link, &site.config);
    let take_port = "iperf3 -s -D -p 9586; until ss -ltn | grep -q :9586; do sleep 0.1; done; exit 1";
    site.gateway.sh(&format!("printf '#!/bin/sh\n{take_port}' > bin/resolvconf"));
    let changed = site
        .config
        .replace(":9586\nFwMark = 7\nMTU = 1300", ":9587\nFwMark = 8\nMTU = 1400\nDNS = 10.9.0.53");
    let said = site.gateway.fails(&rewrite(&site, &changed));
    assert!(said.contains("cannot serve Metrics on 127.0.0.1:9586"), "{said}");
    let link = &site.link;
    assert_eq!(
        site.gateway.sh(&format!("wg show {link} fwmark; cat /sys/class/net/{link}/mtu")),
        "0x7\n1300"
    );
}

#[test]
fn wg_and_status_are_answered_during_a_hook_and_a_reload_waits_its_turn() {
    let hook = "PostUp = wg set %i listen-port 51830; touch in-hook; until [ -e go-on ]; do sleep 0.1; done";
    let site = Site::before_up(Driver::Kernel, Extra { interface: hook, ..INITIATING });
    let pid = site.lab.spawn(&site.gateway, &format!("lanegate up --foreground {}", site.file));
    eventually("the hook runs", || site.lab.path("in-hook").exists());
    rewrite(&site, &site.config.replace("51820", "51840"));
    kill_process(pid, Signal::HUP).unwrap();
    assert_eq!(site.status()["listen_port"], 51830);
    site.gateway.sh("touch go-on");
    eventually("the reload follows the hook", || site.status()["listen_port"] == 51840);
}
