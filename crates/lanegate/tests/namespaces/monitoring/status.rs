//! `lanegate status` and the log: the counters add up, and each failure has its explanation.

use std::time::Duration;

use serde_json::Value;

use crate::support::bare::Bare;
use crate::support::lab::{Keys, Lab, eventually, while_stopped};
use crate::support::site::{INITIATING, Site};
use crate::support::traffic::receive;
use crate::support::variant::{Driver, Variant, on_each_driver};

on_each_driver!(packets_in_equal_packets_out_plus_drops, a_port_without_a_link_is_unhealthy);

fn total(status: &Value, counter: &str) -> i64 {
    status["ports"].as_array().unwrap().iter().map(|port| port[counter].as_i64().unwrap()).sum()
}

fn drops(status: &Value) -> i64 {
    status["drops"].as_object().unwrap().values().map(|count| count.as_i64().unwrap()).sum()
}

fn packets_in_equal_packets_out_plus_drops(variant: Variant) {
    const EACH: i64 = 200;
    let site = Site::before_up(variant, INITIATING);
    // IPv6 would add the hosts' own neighbour discovery and multicast reports to the counts.
    for host in [&site.host, &site.remote, &site.gateway] {
        host.sh("echo 1 | tee /proc/sys/net/ipv6/conf/{all,default}/disable_ipv6");
    }
    site.lab.up(&site.gateway, &site.link, &site.config);
    site.host.ping("10.9.0.2");
    // A DPDK port announces its addresses again after 2 s, which is a packet out without one in.
    if variant.driver == Driver::Dpdk {
        std::thread::sleep(Duration::from_millis(2500));
    }
    let (inside, outside) = (site.host.udp("10.1.0.2:9"), site.remote.udp("10.9.0.2:9"));
    let (unknown_host, before) = (site.remote.udp("198.51.100.2:0"), site.status());
    for _ in 0..EACH {
        unknown_host.send_to(b"from a wrong address", "10.1.0.2:7").unwrap();
        unknown_host.send_to(b"no message", "198.51.100.1:51820").unwrap();
        unknown_host.send_to(&[&[4, 0, 0, 0][..], &[9; 60]].concat(), "198.51.100.1:51820").unwrap();
        unknown_host.send_to(&[&[1, 0, 0, 0][..], &[9; 144]].concat(), "198.51.100.1:51820").unwrap();
        for (from, to) in [(&inside, &outside), (&outside, &inside)] {
            from.send_to(b"hello", to.local_addr().unwrap()).unwrap();
            assert_eq!(receive(to).0, b"hello");
        }
    }
    let after = site.status();
    let growth = |count: &dyn Fn(&Value) -> i64| count(&after) - count(&before);
    for reason in ["source_not_allowed", "unknown_message", "unknown_session", "bad_mac1"] {
        assert_eq!(growth(&|it| it["drops"][reason].as_i64().unwrap()), EACH, "{reason}");
    }
    let (received, sent) = (growth(&|it| total(it, "rx_packets")), growth(&|it| total(it, "tx_packets")));
    assert!(received >= 6 * EACH && sent >= 2 * EACH, "{before}\n{after}");
    assert_eq!(received, sent + growth(&drops), "{before}\n{after}");
    assert_eq!(after["frames_in_use"], 0);

    // What the gateway cannot take in time is counted too.
    const FLOOD: i64 = 15_000;
    while_stopped(site.packet_process(), || {
        (0..FLOOD).for_each(|_| _ = unknown_host.send_to(&[0; 500], "198.51.100.1:51820").unwrap());
    });
    let lost = |it: &Value| {
        [total(it, "missed_packets") - total(&after, "missed_packets"), drops(it) - drops(&after)]
    };
    eventually("each is missed or dropped", || lost(&site.status()).iter().sum::<i64>() == FLOOD);
    assert!(lost(&site.status())[0] > 0);
}

fn a_port_without_a_link_is_unhealthy(variant: Variant) {
    let site = Site::new(variant, INITIATING);
    let (gateway, command) = (&site.gateway, format!("lanegate status {}", site.link));
    let text = gateway.sh(&command);
    assert!(text.starts_with(&format!("{}: healthy", site.link)) && text.contains("load"), "{text}");
    let (name, host, link) = if variant.driver == Driver::Xdp {
        ("wan", &site.remote, "eth0")
    } else {
        (&*site.link, gateway, &*site.link)
    };
    host.sh(&format!("ip link set {link} down"));
    eventually("it is unhealthy", || !gateway.succeeds(&command));
    assert!(gateway.fails(&command).contains(&format!("the link of {name} is down")));
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn an_af_packet_port_is_unhealthy_without_its_kernel_link() {
    let site = Site::new(Driver::Dpdk, INITIATING);
    let Site { gateway, remote, .. } = &site;
    for (host, change, cause, cure) in [
        (remote, "ip link set eth0 down", "it has no carrier", "check the cable"),
        (gateway, "ip link set wan down", "it is set down", "ip link set"),
        (
            gateway,
            "ip link delete wan; ip link add wan up type veth",
            "it has been deleted",
            "lanegate restart",
        ),
    ] {
        host.sh(change);
        let status = site.status();
        assert!(status["healthy"] == false && status["ports"][1]["up"] == false, "{status}");
        let problem = status["problems"][0].as_str().unwrap();
        assert!(
            problem.starts_with(&format!("the link of wan is down: {cause}")) && problem.contains(cure),
            "{problem}"
        );
    }
}

#[test]
fn it_says_why_each_peer_does_not_connect() {
    let (lab, ours) = (Lab::new(), Keys::new());
    let (host, link) = (lab.host("a"), lab.link("g"));
    let [good, initiator, responder, unknown, misled] =
        ["a", "b", "c", "d", "e"].map(|suffix| Bare::new(&lab, &host, suffix));
    let secret = format!("PresharedKey = {}", Keys::new().private);
    let peers = [
        ("good", good.keys.public.clone(), String::new()),
        ("initiator", initiator.keys.public.clone(), secret.clone()),
        (
            "responder",
            responder.keys.public.clone(),
            format!("{secret}\nEndpoint = 127.0.0.1:4002\nPersistentKeepalive = 1"),
        ),
        ("absent", Keys::new().public, "Endpoint = 127.0.0.1:4009\nPersistentKeepalive = 1".into()),
        ("silent", Keys::new().public, String::new()),
    ];
    let peers =
        peers.map(|(name, key, rest)| format!("[Peer]\n# Name = {name}\nPublicKey = {key}\n{rest}\n"));
    lab.up(
        &host,
        &link,
        &format!("[Interface]\nPrivateKey = {}\nListenPort = 51820\n{}", ours.private, peers.concat()),
    );
    let initiate = "endpoint 127.0.0.1:51820 persistent-keepalive 1";
    let wrong_key = Keys::new().public;
    for (at, (peer, key, rest)) in [
        (&good, &ours.public, initiate),
        (&initiator, &ours.public, initiate),
        (&responder, &ours.public, ""),
        (&unknown, &ours.public, initiate),
        (&misled, &wrong_key, initiate),
    ]
    .into_iter()
    .enumerate()
    {
        peer.set_key();
        peer.sh(&format!("wg set $link listen-port 400{at} peer {key} {rest}; ip link set $link up"));
    }
    for (name, words) in [
        ("initiator", "does not take our answers; the PresharedKey differs"),
        ("responder", "the answer from 127.0.0.1:4002 does not decrypt"),
        ("absent", "127.0.0.1:4009 does not answer"),
    ] {
        let line = |line: &str| line.contains(&format!("peer {name} cannot connect")) && line.contains(words);
        eventually(words, || lab.log().lines().any(line));
        assert!(host.fails(&format!("lanegate status {link} --peer {name}")).contains(words));
    }
    assert!(host.fails(&format!("lanegate status {link} --peer silent")).contains("it must call first"));
    assert!(host.fails(&format!("lanegate status {link} --peer nobody")).contains("no peer has this name"));
    host.sh(&format!("lanegate status {link} --peer {}", good.keys.public));
    good.set("listen-port 4010");
    eventually("it roams", || {
        lab.log().contains("peer good has roamed from 127.0.0.1:4000 to 127.0.0.1:4010")
    });

    let text = host.sh(&format!("lanegate status {link}"));
    let named = format!("a handshake from 127.0.0.1:4003 names the public key {}", unknown.keys.public);
    for once in [&named, "from 127.0.0.1:4004 is meant for another public key"] {
        assert!(text.contains(once), "{text}");
    }
    let unknown_host = host.udp("127.0.0.1:0");
    for _ in 0..25 {
        (0..40).for_each(|_| {
            drop(unknown_host.send_to(&[&[1, 0, 0, 0][..], &[9; 144]].concat(), "127.0.0.1:51820"))
        });
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    for once in
        [&named, "is meant for another public key", "peer good is connected at 127.0.0.1:4000", "peer absent"]
    {
        assert_eq!(lab.log().matches(once).count(), 1, "{once}");
    }
}

#[test]
fn it_shows_rates_watches_and_lists_every_gateway() {
    let site = Site::new(Driver::Kernel, INITIATING);
    site.lab.spawn(&site.host, "ping -q -i 0.01 -w 60 10.9.0.2");
    eventually("it shows a rate", || site.status()["peers"][0]["rx_bits_per_second"].as_f64() > Some(0.0));
    eventually("the watch shows traffic", || {
        let watched = site
            .gateway
            .sh(&format!("{{ lanegate status {} --watch --json || true; }} | head -2", site.link));
        let lines: Vec<Value> = watched.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        total(&lines[0], "rx_packets") < total(&lines[1], "rx_packets")
            && lines[1]["ports"][0]["tx_packets_per_second"].as_f64() > Some(0.0)
    });

    // The command gets a private folder of control sockets, so that it does not list other tests' gateways.
    let alone = format!(
        "mkdir run; touch run/{0}.sock run/{1}.sock; for link in {0} {1}; do mount --bind /var/run/wireguard/$link.sock run/$link.sock; done
         mount --rbind run /var/run/wireguard; lanegate status --json",
        site.link, site.remote_link
    );
    let listed: Value = serde_json::from_str(&site.gateway.sh(&alone)).unwrap();
    assert_eq!((&listed["version"], listed["name"].as_str()), (&1.into(), Some(&*site.link)));
    assert!(
        site.gateway
            .fails(&format!("lanegate status {}", site.remote_link))
            .contains("does not answer as Lanegate")
    );
    assert!(
        site.gateway.fails(&format!("lanegate status {}", site.lab.link("z"))).contains("it is not running")
    );
}
