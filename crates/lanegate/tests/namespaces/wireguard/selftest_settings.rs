//! Lanegate must behave as Linux's WireGuard driver does with keys, peers and prefixes.

use lanegate_wireguard::{PublicKey, SecretKey};

use crate::support::bare::{Bare, alone};
use crate::support::lab::{Keys, Lab};
use crate::support::traffic::{receive, stays_silent};

#[test]
fn keepalives_wait_for_the_link_and_the_key() {
    for (first, second) in [(0, 1), (1, 0)] {
        let (_lab, bare) = alone();
        let steps = [
            "ip link set $link up".into(),
            format!("wg set $link private-key <(echo {})", bare.keys.private),
        ];
        let listener = bare.host.udp("127.0.0.1:7000");
        bare.set(&format!("peer {} endpoint 127.0.0.1:7000 persistent-keepalive 3600", Keys::new().public));
        bare.sh(&steps[first]);
        assert!(stays_silent(&listener));
        assert_eq!(bare.show("transfer | cut -f3"), "0");
        bare.sh(&steps[second]);
        assert_eq!(receive(&listener).0.len(), 148);
    }
}

fn load(lab: &Lab, bare: &Bare, peers: &[(String, Vec<String>)]) {
    let section = |(key, prefixes): &(String, Vec<String>)| {
        let lines: String = prefixes.iter().map(|prefix| format!("AllowedIPs = {prefix}\n")).collect();
        format!("[Peer]\nPublicKey = {key}\n{lines}")
    };
    bare.sh(&format!(
        "wg setconf $link {}",
        lab.write("peers", peers.iter().map(section).collect::<String>())
    ));
}

fn listed(bare: &Bare) -> Vec<(String, Vec<String>)> {
    let peer = |line: &str| {
        let mut words = line.split_whitespace().filter(|word| *word != "(none)").map(str::to_owned);
        (words.next().unwrap(), words.collect())
    };
    bare.show("allowed-ips").lines().map(peer).collect()
}

fn numbered(number: u32) -> String {
    match number % 2 {
        0 => format!("{}/32", std::net::Ipv4Addr::from(10 << 24 | number)),
        _ => format!("fd01::{:x}:{:x}/128", (number >> 16) + 1, number & 0xffff),
    }
}

#[test]
fn large_configurations_read_back_in_order() {
    let (lab, bare) = alone();
    for (peers, each) in [(1, 130_560), (40, 52), (30, 0)] {
        let peer = |n: u32| (Keys::new().public, (n * each..(n + 1) * each).map(numbered).collect());
        let peers: Vec<_> = (0..peers).map(peer).collect();
        load(&lab, &bare, &peers);
        assert!(listed(&bare) == peers, "{} peers with {each} prefixes each", peers.len());
    }
}

#[test]
fn some_of_many_prefixes_are_removed() {
    let (lab, bare) = alone();
    let (key, mut prefixes) = (PublicKey([5; 32]), (0..394).map(numbered).collect::<Vec<_>>());
    load(&lab, &bare, &[(key.to_string(), prefixes.clone())]);
    let removals =
        [393, 300, 201, 200, 1, 0].map(|at| format!("\nallowed_ip=-{}", prefixes.remove(at))).concat();
    assert_eq!(bare.ask(&format!("set=1\npublic_key={}{removals}", hex::encode(key.0))), "errno=0");
    assert_eq!(listed(&bare), [(key.to_string(), prefixes)]);
}

#[test]
fn nested_prefixes_replace_each_other() {
    let (_lab, bare) = alone();
    let key = Keys::new().public;
    for prefixes in [
        "0.0.0.0/0 10.0.0.0/8 10.1.0.0/16 10.1.2.3/32",
        "0.0.0.0/0",
        "::/0 fd00::/8 fd01::/64 10.1.0.0/16",
        "fd01::/64 ::/0 0.0.0.0/0",
    ] {
        bare.set(&format!("peer {key} allowed-ips {}", prefixes.replace(' ', ",")));
        assert_eq!(bare.show("allowed-ips | cut -f2"), prefixes);
    }
}

#[test]
fn keys_read_back_clamped_and_an_empty_file_removes_them() {
    let (_lab, bare) = alone();
    let (raw, peer) = (SecretKey::new(&[0xff; 32]), Keys::new().public);
    let text = raw.expose_base64().to_string();
    bare.set(&format!("private-key <(echo {text}) peer {peer} preshared-key <(echo {text})"));
    assert_eq!(bare.show("private-key"), raw.clamped().expose_base64().to_string());
    assert_eq!(bare.show("preshared-keys | cut -f2"), text);
    bare.set(&format!("private-key /dev/null peer {peer} preshared-key /dev/null"));
    assert_eq!([bare.show("private-key"), bare.show("preshared-keys | cut -f2")], ["(none)", "(none)"]);
}

#[test]
fn a_link_is_never_its_own_peer() {
    let (lab, bare) = alone();
    bare.set_peer(&bare, "allowed-ips 10.1.0.0/16");
    assert_eq!(bare.show("peers"), bare.keys.public);
    bare.set_key();
    assert_eq!(bare.show("peers"), "");
    bare.set_peer(&bare, "allowed-ips 10.1.0.0/16");
    assert_eq!(bare.show("peers"), "");
    bare.host.fails(&format!("wg show {}", lab.link("no")));
}

#[test]
fn nothing_is_sent_to_a_key_of_low_order() {
    let (_lab, bare) = alone();
    let listener = bare.host.udp("127.0.0.1:7000");
    bare.set_key();
    bare.host.add_addresses(&bare.link, &["10.9.0.1/24"]);
    let of_order_eight = "e0eb7a7c3b41b8ae1656e3faf19fc46ada098deb9c32b1fd866205165f49b800".into();
    for (number, key) in (2..).zip([format!("{:0<64}", "00"), format!("{:0<64}", "01"), of_order_eight]) {
        let settings = "endpoint=127.0.0.1:7000\npersistent_keepalive_interval=1";
        let request = format!("set=1\npublic_key={key}\n{settings}\nallowed_ip=10.9.0.{number}/32");
        assert_eq!(bare.ask(&request), "errno=0");
        bare.host.udp("10.9.0.1:0").send_to(b"secret", format!("10.9.0.{number}:7000")).unwrap();
    }
    assert!(stays_silent(&listener));
    assert_eq!(bare.show("transfer | cut -f3"), "0\n0\n0");
}
