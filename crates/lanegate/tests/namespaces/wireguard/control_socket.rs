//! The control socket, with stock `wg` and with raw requests.

use std::io::Write;
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::bare::{Bare, Counter, alone, pair, reply};
use crate::support::lab::{Keys, eventually};
use crate::support::traffic::receive;

const DONE: &str = "errno=0";

fn peer(number: u8) -> String {
    format!("public_key={}", hex::encode([number; 32]))
}

#[track_caller]
fn set(bare: &Bare, lines: &str) {
    assert_eq!(bare.ask(&format!("set=1\n{lines}")), DONE);
}

/// Each peer's prefixes, one peer to a line.
fn prefixes(bare: &Bare) -> String {
    bare.show("allowed-ips | cut -f2")
}

#[test]
fn wg_reads_back_what_it_set() {
    let (_lab, bare) = alone();
    let (peer, secret) = (Keys::new().public, Keys::new().private);
    assert_eq!(bare.show("dump"), "(none)\t(none)\t0\toff");
    assert!(bare.sh("wg show interfaces").split(' ').any(|name| name == bare.link));
    bare.set_key();
    bare.set(&format!(
        "listen-port 4000 fwmark 0x2a peer {peer} preshared-key <(echo {secret}) endpoint [2001:db8::2]:5 \
         persistent-keepalive 25 allowed-ips 10.2.3.4/16,fd02::1/64,10.1.0.1 2> /dev/null"
    ));
    let Keys { private, public } = &bare.keys;
    assert_eq!(
        bare.show("dump"),
        format!(
            "{private}\t{public}\t4000\t0x2a\n\
             {peer}\t{secret}\t[2001:db8::2]:5\t10.2.0.0/16,fd02::/64,10.1.0.1/32\t0\t0\t0\t25"
        )
    );
    bare.set(&format!("fwmark off peer {peer} persistent-keepalive off allowed-ips ''"));
    assert_eq!([bare.show("fwmark"), prefixes(&bare)], ["off", "(none)"]);
    assert_eq!(bare.show("persistent-keepalive | cut -f2"), "off");
}

#[test]
fn setconf_replaces_addconf_adds_and_syncconf_matches() {
    let (lab, bare) = alone();
    let interface = format!("[Interface]\nListenPort = 4000\nPrivateKey = {}\n", bare.keys.private);
    let [one, two, three] = [1, 2, 3].map(|n| {
        let key = Keys::new().public;
        format!("\n[Peer]\nPublicKey = {key}\nAllowedIPs = 10.{n}.0.0/16\nEndpoint = 192.0.2.{n}:5\n")
    });
    for (command, file, expected) in [
        ("setconf", format!("{interface}{one}"), one.clone()),
        ("addconf", two.clone(), format!("{one}{two}")),
        ("syncconf", format!("{interface}{three}{two}"), format!("{two}{three}")),
        ("setconf", format!("{interface}{three}{one}"), format!("{three}{one}")),
        ("syncconf", interface.clone(), String::new()),
    ] {
        bare.sh(&format!("wg {command} $link {}", lab.write("next", file)));
        assert_eq!(bare.sh("wg showconf $link"), format!("{interface}{expected}").trim(), "{command}");
    }
}

#[test]
fn a_port_is_chosen_at_link_up_and_freed_at_link_down() {
    let (_lab, bare) = alone();
    assert_eq!(bare.show("listen-port"), "0");
    let port = bare.sh("ip link set $link up; wg show $link listen-port");
    assert_eq!(bare.sh(&format!("ss -Huln sport = {port} | wc -l")), "2");
    assert_eq!(bare.sh("ip link set $link down; wg show $link > /dev/null; ss -Huln"), "");
}

#[test]
fn a_bad_request_gets_its_errno_and_changes_nothing() {
    let (_lab, bare) = alone();
    bare.sh("ip link set $link up");
    set(&bare, &format!("listen_port=4000\n{}\nallowed_ip=10.1.0.0/16", peer(1)));
    let (before, _taken) = (bare.ask("get=1"), bare.host.udp("0.0.0.0:4001"));
    let of_device = [
        ("no equals sign", -71),
        ("colour=red", -22),
        ("Listen_Port=1", -22),
        ("listen_port=65536", -22),
        ("listen_port=", -22),
        ("fwmark=4294967296", -22),
        ("private_key=abcd", -22),
        ("replace_peers=false", -22),
        ("allowed_ip=10.0.0.0/8", -22),
        ("listen_port=4001", -98),
    ];
    let of_peer = [
        "fwmark=1",
        "endpoint=192.0.2.1",
        "endpoint=name.invalid:5",
        "allowed_ip=10.0.0.1",
        "allowed_ip=10.0.0.0/33",
        "allowed_ip=+10.0.0.0/8",
        "persistent_keepalive_interval=65536",
        "protocol_version=2",
        "remove=true\npreshared_key=xyz",
    ];
    let of_device = of_device.map(|(line, errno)| (format!("{line}\n{}", peer(2)), errno));
    for (lines, errno) in of_device.into_iter().chain(of_peer.map(|it| (format!("{}\n{it}", peer(2)), -22))) {
        let answer = bare.ask(&format!("set=1\nfwmark=7\nreplace_peers=true\n{lines}"));
        assert_eq!(answer, format!("errno={errno}"), "{lines}");
        assert_eq!(bare.ask("get=1"), before, "{lines}");
    }
    let refusal = bare.host.fails(&format!("wg set {} listen-port 4001", bare.link));
    assert!(refusal.contains("Address already in use"), "{refusal}");
}

#[test]
fn one_connection_serves_many_requests() {
    let (_lab, bare) = alone();
    // `wg` probes with connections that say nothing.
    for _ in 0..100 {
        drop(bare.connect());
    }
    let mut stream = bare.connect();
    let requests: String =
        (1..=50).map(|mark| format!("set=1\nfwmark={mark}\n\nset=1\nfwmark=x\n\nget=1\n\n")).collect();
    stream.write_all(requests.as_bytes()).unwrap();
    for mark in 1..=50 {
        let replies = [(); 3].map(|()| reply(&stream));
        assert_eq!(replies, [DONE, "errno=-22", &format!("fwmark={mark}\n{DONE}")]);
    }
    stream.write_all(b"list=1\n").unwrap();
    assert_eq!(reply(&stream), "", "an unknown request closes the connection");
}

#[test]
fn a_request_cut_off_within_a_line_changes_nothing() {
    let (_lab, bare) = alone();
    let mut stream = bare.connect();
    stream.write_all(b"set=1\nfwmark=1\nlisten_port=40").unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    assert_ne!(reply(&stream), DONE);
    assert_eq!(bare.ask("get=1"), DONE);
}

#[test]
fn update_only_creates_no_peer() {
    let (_lab, bare) = alone();
    set(&bare, &peer(1));
    let block = |n| format!("{}\nupdate_only=true\nallowed_ip=10.{n}.0.0/16", peer(n));
    set(&bare, &format!("{}\n{}", block(1), block(2)));
    assert_eq!(prefixes(&bare), "10.1.0.0/16");
}

#[test]
fn a_prefix_has_one_owner_and_only_an_exact_removal_counts() {
    let (_lab, bare) = alone();
    set(&bare, &format!("{}\nallowed_ip=10.1.0.0/16\nallowed_ip=10.1.2.0/24\nallowed_ip=fd01::/64", peer(1)));
    set(&bare, &format!("{}\nallowed_ip=10.1.2.3/24\nallowed_ip=-10.1.0.0/16", peer(2)));
    set(&bare, &format!("{}\nallowed_ip=-10.1.0.0/17\nallowed_ip=-10.0.0.0/8", peer(1)));
    assert_eq!(prefixes(&bare), "10.1.0.0/16 fd01::/64\n10.1.2.0/24");
    set(&bare, &format!("{}\nallowed_ip=-fd01::/64\n{}\nremove=true", peer(1), peer(9)));
    assert_eq!(prefixes(&bare), "10.1.0.0/16\n10.1.2.0/24");
}

#[test]
fn a_stalled_client_holds_up_no_other() {
    let (_lab, bare) = alone();
    // The reply to `get` must be more than a socket's buffer holds.
    let many: String = (0..40_000).map(|n| format!("\nallowed_ip=fd01::{n:x}/128")).collect();
    set(&bare, &format!("{}{many}", peer(1)));
    let (_silent, mut writing, mut reading) = (bare.connect(), bare.connect(), bare.connect());
    writing.write_all(b"set=1\nfwmark=1\n").unwrap();
    reading.write_all(b"get=1\n\n").unwrap();
    std::io::Read::read_exact(&mut reading, &mut [0]).unwrap();
    assert_eq!(bare.sh("wg set $link fwmark 2; wg show $link fwmark"), "0x2");
    writing.write_all(b"\n").unwrap();
    assert_eq!([reply(&writing), bare.show("fwmark")], [DONE, "0x1"]);
}

#[test]
fn changes_during_traffic_lose_no_packet_and_cause_no_handshake() {
    let (_lab, a, b) = pair();
    a.host.ping("10.9.0.2");
    let initiations = [&a, &b].map(|it| Counter::new(&it.host, "iifname eth0 meta l4proto udp @th,64,8 1"));
    let (near, far) = (a.host.udp("10.9.0.1:7000"), b.host.udp("10.9.0.2:7000"));
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        // Exactly one packet is in flight at a time, so the loss of any ends the exchange.
        scope.spawn(|| {
            for number in (0..5_000_000u32).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                near.send_to(&number.to_be_bytes(), "10.9.0.2:7000").unwrap();
                far.send_to(&receive(&far).0, "10.9.0.1:7000").unwrap();
                assert_eq!(receive(&near).0, number.to_be_bytes());
            }
        });
        let changed = a.host.succeeds(&format!(
            "link={}; wg showconf $link > base
             {{ cat base; printf '[Peer]\\nPublicKey = {}\\nAllowedIPs = 10.9.0.0/16\\n'; }} > more
             for round in {{1..20}}; do
                 wg set $link peer {} allowed-ips 10.9.0.2,10.8.$round.0/24
                 wg syncconf $link more
                 wg syncconf $link base
             done",
            a.link,
            Keys::new().public,
            b.keys.public
        ));
        is_done.store(true, Ordering::Relaxed);
        assert!(changed);
    });
    assert_eq!(initiations.map(|it| it.packets()), [0, 0]);
    assert_eq!(prefixes(&a), "10.9.0.2/32 fd09::2/128");
}

#[test]
fn a_link_that_came_up_on_a_taken_port_recovers() {
    let (lab, a, b) = pair();
    b.sh("ip link set $link down; wg show $link");
    let _taken = b.host.udp("0.0.0.0:51822");
    b.sh("ip link set $link up");
    eventually("the cause is logged", || lab.log().contains("cannot listen on UDP port 51822"));
    set(&b, "fwmark=1");
    assert_eq!(b.ask("set=1\nfwmark=2\nlisten_port=51822"), "errno=-98");
    assert_eq!(b.show("fwmark"), "0x1");
    b.set("listen-port 4000");
    a.set_peer(&b, "endpoint 198.51.100.2:4000");
    a.host.ping("10.9.0.2");
}
