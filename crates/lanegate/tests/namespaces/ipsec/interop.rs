//! Each kind of SA against Linux's own ESP, and what Lanegate refuses.

use serde_json::json;

use super::network::{Network, REMOTE, mirrored, near_connection, write};
use crate::support::lab::eventually;
use crate::support::variant::{Driver, Variant};

const SUITES: [(&str, &str); 5] = [
    ("aes128gcm16", "AES-128-GCM"),
    ("aes256gcm16", "AES-256-GCM"),
    ("chacha20poly1305", "ChaCha20-Poly1305"),
    ("aes128-sha256", "AES-128-CBC with HMAC-SHA-256"),
    ("aes256-sha256", "AES-256-CBC with HMAC-SHA-256"),
];
const OUTER: [(&str, &str, &str); 2] =
    [("v4", "198.51.100.1", "192.0.2.2"), ("v6", "2001:db8::1", "2001:db8:2::2")];
const XDP: Variant = Variant { driver: Driver::Xdp, architecture: "single", threads: 1 };

/// One connection for each IP version and encapsulation, and in it one child for each suite, with ESN and without.
fn connections() -> String {
    let mut text = String::from("secrets {\nike {\nsecret = made-up-for-this-test\n}\n}\nconnections {\n");
    for ((version, near, far), encap) in OUTER.into_iter().flat_map(|outer| [(outer, "no"), (outer, "yes")]) {
        let name = format!("{version}-{encap}");
        text += &format!(
            "{name} {{\nlocal_addrs = {near}\nremote_addrs = {far}\nencap = {encap}\nproposals = aes128-sha256-x25519\n\
             if_id_in = 42\nif_id_out = 42\nlocal {{\nauth = psk\nid = near-{name}\n}}\nremote {{\nauth = psk\nid = far-{name}\n}}\nchildren {{\n"
        );
        let proposals =
            SUITES.iter().flat_map(|(suite, _)| ["esn", "noesn"].map(|esn| format!("{suite}-{esn}")));
        let all = proposals.chain(["aes128-sha1".into()]).collect::<Vec<_>>();
        for proposal in &all {
            text += &format!(
                "{name}-{proposal} {{\nlocal_ts = 10.1.0.0/16, fd01::/48\nremote_ts = 10.50.0.0/16, fd50::/48\n\
                 esp_proposals = {proposal}\n}}\n"
            );
        }
        text += &format!(
            "{name}-any {{\nlocal_ts = 10.1.0.0/16, fd01::/48\nremote_ts = 10.50.0.0/16, fd50::/48\nesp_proposals = {}\n}}\n}}\n}}\n",
            all.join(", ")
        );
    }
    text + "}\n"
}

/// The connections of a responder, which has only the child that takes every proposal.
fn for_responder(connections: &str) -> String {
    let mut lines = connections.lines();
    let mut text = String::new();
    while let Some(line) = lines.next() {
        if line.ends_with("esn {") || line.ends_with("sha1 {") {
            lines.nth(3);
        } else {
            text += &format!("{line}\n");
        }
    }
    text
}

#[test]
#[ignore = "NOT RUN: needs `make test-ipsec`"]
fn each_suite_in_each_ip_version_with_and_without_udp_and_esn_from_either_side() {
    let network @ Network { gateway, far, lan, remote, .. } = &Network::boot(XDP);
    network.configure("ipsec-site-to-site", "");
    let all = connections();
    network.start(&all, &mirrored(&for_responder(&all)));
    for initiator in [gateway, far] {
        for ((version, ..), encap) in OUTER.into_iter().flat_map(|outer| [(outer, "no"), (outer, "yes")]) {
            for ((suite, name), esn) in
                SUITES.into_iter().flat_map(|suite| [(suite, "esn"), (suite, "noesn")])
            {
                let child = format!("{version}-{encap}-{suite}-{esn}");
                initiator.sh(&format!("swanctl --initiate --child {child}"));
                for address in REMOTE {
                    lan.ping(address);
                    lan.exchange_file(remote, address, 20_000);
                }
                let tunnel = network.tunnel();
                let kinds: Vec<_> = tunnel["sas"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|it| json!([it["suite"], it["in_udp"], it["esn"]]))
                    .collect();
                assert_eq!(kinds, vec![json!([name, encap == "yes", esn == "esn"]); 2], "{child}");
                assert_eq!(tunnel["endpoint"].as_str().unwrap().contains("2001"), version == "v6");
                initiator.sh(&format!("swanctl --terminate --child {child}"));
            }
            initiator.sh(&format!("swanctl --terminate --ike {version}-{encap}"));
        }
        for (guest, connections) in [(gateway, for_responder(&all)), (far, mirrored(&all))] {
            write(guest, "swanctl.conf", &connections);
            guest.sh("swanctl --load-conns --file /swanctl.conf");
        }
    }
    let drops = &network.status()["drops"];
    assert!(["bad_tag", "replayed", "malformed"].iter().all(|reason| drops[reason] == 0), "{drops}");

    far.sh("swanctl --initiate --child v4-no-aes128-sha1");
    network.await_diagnosis("cbc(aes) with 128 bits of key material, and hmac(sha1)");
    lan.cannot_ping(REMOTE[0]);
}

#[test]
#[ignore = "NOT RUN: needs `make test-ipsec`"]
fn limits_fragments_and_the_kernels_own_tunnels() {
    let network @ Network { gateway, far, lan, remote, internet, .. } = &Network::boot(XDP);
    network.configure("ipsec-site-to-site", "");
    gateway.sh("ip link add taken type xfrm if_id 42");
    for command in ["up", "check --host"] {
        assert!(
            gateway
                .fails(&format!("lanegate {command} /wg0.conf"))
                .contains("the xfrm interface taken has the InterfaceId 42")
        );
    }
    gateway.sh("ip link delete taken");
    let limited = near_connection()
        .replace("start_action", "rekey_bytes = 300000\nlife_bytes = 3000000\nrand_bytes = 0\nstart_action");
    let own = "own {\nlocal_ts = 198.51.100.1\nremote_ts = 192.0.2.2\n}\n";
    let with_own = |connection: &str| connection.replace("children {\n", &format!("children {{\n{own}"));
    network.start(&with_own(&limited), &mirrored(&with_own(&near_connection())));
    network.await_diagnosis("it has no SA");
    lan.ping(REMOTE[0]);

    // The daemon sees our counts, and rekeys by them.
    let spis =
        || network.tunnel()["sas"].as_array().unwrap().iter().map(|it| it["spi"].clone()).collect::<Vec<_>>();
    let first = spis();
    lan.sh(&format!("ping -n -c 5 -i 0.1 -s 972 {}", REMOTE[0]));
    let counted = format!("{} bytes", network.tunnel()["tx_bytes"]);
    eventually("swanctl shows the bytes", || gateway.sh("swanctl --list-sas").contains(&counted));
    lan.exchange_file(remote, REMOTE[0], 400_000);
    eventually("the soft limit has led to a rekey", || spis().iter().all(|spi| !first.contains(spi)));

    // Inner fragments, and then outer ones.
    assert!(lan.fails(&format!("ping -n -c 1 -w 5 -s 4000 {}", REMOTE[1])).contains("mtu=1400"));
    REMOTE.iter().for_each(|address| lan.ping(&format!("-s 4000 {address}")));
    internet.sh("ip route add 198.51.100.1 dev gateway mtu lock 600");
    remote.ping("-M dont -s 1100 10.1.0.2");
    internet.sh("ip route delete 198.51.100.1");

    // An SA without our interface id is the kernel's, on the same link.
    gateway.sh("swanctl --initiate --child own; ping -c 1 -w 20 192.0.2.2");
    assert!(gateway.sh("swanctl --list-sas").contains(" 84 bytes"));

    // Without a soft limit, the hard one ends the SAs, and the daemon makes new ones.
    write(
        gateway,
        "swanctl.conf",
        &limited.replace("rekey_bytes = 300000", "rekey_bytes = 0").replace("3000000", "20000"),
    );
    gateway.sh("swanctl --terminate --ike partner; swanctl --load-conns --file /swanctl.conf");
    lan.ping(REMOTE[0]);
    let first = spis();
    lan.exchange_file(remote, REMOTE[0], 30_000);
    assert!(spis().iter().all(|spi| !first.contains(spi)));
    assert!(gateway.sh("cat charon.log").contains("creating delete job for CHILD_SA"));

    gateway.sh("ip link add taken type xfrm if_id 42");
    network.await_diagnosis("the xfrm interface taken");
    assert_eq!(network.status()["healthy"], false);
    let before = network.tunnel()["tx_bytes"].clone();
    lan.cannot_ping(REMOTE[0]);
    assert_eq!(network.tunnel()["tx_bytes"], before);
    gateway.sh("ip link delete taken");
    lan.ping(REMOTE[0]);

    // The tunnel ends at an address of the loopback link.
    internet.sh("ip route add 203.0.113.9 via 198.51.100.1");
    gateway.sh("ip address add 203.0.113.9/32 dev lo; swanctl --terminate --ike partner");
    let moved = near_connection().replace("198.51.100.1", "203.0.113.9");
    for (guest, connection) in [(far, &mirrored(&moved)), (gateway, &moved)] {
        write(guest, "swanctl.conf", connection);
        guest.sh("swanctl --load-conns --file /swanctl.conf");
    }
    gateway.sh("swanctl --initiate --child net");
    eventually("the status names the address", || {
        network.tunnel()["findings"].to_string().contains("203.0.113.9")
    });
    network.configure("ipsec-site-to-site", "[Interface]\nServiceAddress = 203.0.113.9");
    gateway.sh("lanegate restart /wg0.conf 2>> lanegate.log");
    lan.ping(REMOTE[0]);
}
