//! One tunnel under traffic, through rekeys, upgrades and changes of address, and beside WireGuard.

use std::time::Duration;

use super::network::{Network, REMOTE, mirrored, near_connection};
use super::wiretap::Wiretap;
use crate::support::lab::{Keys, eventually};
use crate::support::variant::{Driver, Variant};

const REKEYS: usize = 20;
const PING_INTERVAL: Duration = Duration::from_millis(5);

impl Network {
    fn outbound_spi(&self) -> String {
        let policy = self.gateway.sh("ip xfrm policy list dir out | grep -m 1 -o 'spi 0x[0-9a-f]*' || true");
        policy.trim_start_matches("spi 0x").into()
    }

    fn await_endpoint(&self, endpoint: &str) {
        eventually(&format!("the tunnel has moved to {endpoint}"), || self.tunnel()["endpoint"] == endpoint);
    }

    /// A NAT in front of the far end, which adds this much to its UDP ports for IKE. It clears the checksum, as nft
    /// would turn one that is zero into a wrong one.
    fn translate_ports(&self, offset: u16) {
        let rules = [500, 4500].map(|port| {
            let outside = port + offset;
            format!(
                "iifname far udp sport {port} udp sport set {outside} udp checksum set 0;
                     iifname gateway udp dport {outside} udp dport set {port} udp checksum set 0;"
            )
        });
        self.internet.sh(&format!(
            "nft 'flush ruleset; table ip ports {{ chain translate {{ type filter hook prerouting priority 0; {} }}; }}'",
            rules.concat()
        ));
    }
}

fn a_file_arrives_whole(variant: Variant) {
    let network @ Network { gateway, far, lan, remote, internet, lab, .. } = &Network::boot(variant);
    let (wiretap, client, [ours, theirs]) =
        (Wiretap::start(network), lab.host("client"), [(); 2].map(|()| Keys::new()));
    let more = format!(
        "[Interface]\nPrivateKey = {}\nListenPort = 51820\nRelay = on\nHostFirewall = bypass\nAuditLog = /audit.jsonl\n\
         [Peer]\nPublicKey = {}\nAllowedIPs = 10.1.9.2",
        ours.private, theirs.public
    );
    network.configure("ipsec-site-to-site", &more);
    let far_connection = mirrored(&near_connection()).replace("local_addrs = 192.0.2.2", "");
    network.start(&near_connection(), &far_connection);
    remote.ping("10.1.0.2");

    internet.connect("client", &client, "eth0");
    internet.add_addresses("client", &["203.0.113.1/24"]);
    client.add_addresses("eth0", &["203.0.113.2/24"]);
    let (link, key) = (lab.link("c"), &ours.public);
    let file = format!(
        "[Interface]\nPrivateKey = {}\n[Peer]\nPublicKey = {key}\nEndpoint = 198.51.100.1:51820\nAllowedIPs = 10.50.0.0/16\n",
        theirs.private
    );
    lab.wireguard_go(&client, &link, &file, &["10.1.9.2/32"]);
    client.sh(&format!("ip route add default via 203.0.113.1; ip route add 10.50.0.0/16 dev {link}"));
    assert_eq!(client.exchange_file(remote, REMOTE[0], 200_000).to_string(), "10.1.9.2");
    assert_eq!(gateway.sh("wg show wg0 peers"), theirs.public);

    // The file comes slowly, so that the emulated machines lose no ping to overload.
    lan.slow_download_during(remote, REMOTE[0], || {
        let pings = lan.ping_during(REMOTE[0], PING_INTERVAL, || {
            for initiator in [gateway, far].into_iter().cycle().take(REKEYS) {
                let old = network.outbound_spi();
                eventually("a rekey is possible", || initiator.run("swanctl --rekey --child net").0);
                eventually("the SA is replaced", || network.outbound_spi() != old);
                eventually("the rekey is over", || {
                    [gateway, far].iter().all(|it| !it.sh("swanctl --list-sas").contains("REKEY"))
                });
            }
        });
        assert!(pings.lost == 0 && pings.sent > 500, "{pings:?}");

        // Neither an upgrade nor a new address needs new keys. On this kernel the upgrade opens the ports anew.
        let spi = network.outbound_spi();
        gateway.sh("lanegate upgrade wg0");
        lan.ping(REMOTE[0]);
        far.sh("echo 1 > /proc/sys/net/ipv4/conf/eth0/promote_secondaries
                ip address add 192.0.2.3/24 dev eth0; ip address delete 192.0.2.2/24 dev eth0");
        network.await_endpoint("192.0.2.3");
        lan.ping(REMOTE[0]);
        assert_eq!(network.outbound_spi(), spi);
    });

    far.sh("swanctl --terminate --ike partner; ip address add 192.0.2.2/24 dev eth0; ip address delete 192.0.2.3/24 dev eth0");
    eventually("the log has the end", || gateway.sh("cat audit.jsonl").contains("closed"));
    network.translate_ports(10_000);
    remote.ping("10.1.0.2");
    network.await_endpoint("192.0.2.2:14500");
    let spi = network.outbound_spi();
    network.translate_ports(20_000);
    remote.ping("10.1.0.2");
    network.await_endpoint("192.0.2.2:24500");
    assert_eq!(network.outbound_spi(), spi);

    let capture = "lanegate capture wg0 --peer partner --count 4 --pcap > packets & sleep 3; ping -c 2 -I 10.1.0.1 10.50.0.2 > /dev/null; wait $!";
    gateway.sh(capture);
    lab.write("packets.txt", gateway.sh("base64 packets"));
    let shown = lan.sh("base64 -d packets.txt | tcpdump -n -r - 2>/dev/null");
    assert!(
        shown.contains(&format!("198.51.100.1.4500 > 192.0.2.2.24500: UDP-encap: ESP(spi=0x{spi}")),
        "{shown}"
    );
    assert!(shown.contains("10.1.0.1 > 10.50.0.2: ICMP echo request"), "{shown}");
    let events = gateway.sh(
        r#"grep '"ipsec:42"' audit.jsonl | grep -v totals | grep -o '"event":"[a-z_]*' | cut -c 10- | xargs"#,
    );
    assert_eq!(events, "peer_loaded connect roam disconnect connect roam");
    assert!(wiretap.finish() > REKEYS);
}

#[test]
#[ignore = "NOT RUN: needs `make test-ipsec`"]
fn on_xdp_under_workers() {
    a_file_arrives_whole(Variant { driver: Driver::Xdp, architecture: "workers", threads: 2 });
}

#[test]
#[ignore = "NOT RUN: needs `make test-ipsec`"]
fn on_dpdk_under_a_pipeline() {
    a_file_arrives_whole(Variant { driver: Driver::Dpdk, architecture: "pipeline", threads: 4 });
}
