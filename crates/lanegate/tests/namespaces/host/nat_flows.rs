//! The NAT's flows are counted, and end with their peer, on every driver.

use std::net::SocketAddr;

use crate::support::hub::{Hub, SERVER};
use crate::support::lab::Keys;
use crate::support::traffic::{receive, stays_silent};
use crate::support::variant::{Driver, Variant, on_each_driver};

on_each_driver!(a_new_owner_of_an_address_does_not_get_the_old_owners_stream, the_status_counts_flows);

fn a_new_owner_of_an_address_does_not_get_the_old_owners_stream(variant: Variant) {
    let hub @ Hub { alice, bob, lab, .. } = &Hub::new(variant, "NAT = wan", "");
    let (server, [of_alice, of_bob]) =
        (hub.internet.udp("203.0.113.9:7"), [alice, bob].map(|it| it.udp("0.0.0.0:5000")));
    let [alices_flow, bobs_flow] = [&of_alice, &of_bob].map(|client| {
        client.send_to(b"", "203.0.113.9:7").unwrap();
        receive(&server).1
    });
    let is_delivered = |flow, client| server.send_to(b"stream", flow).map(|_| !stays_silent(client)).unwrap();

    // One reload gives the address to another key, which the same client host then uses.
    let successor = Keys::new();
    hub.reload(&hub.config.replace(&hub.alice_keys.public, &successor.public));
    alice.sh(&format!("wg set {} private-key {}", lab.link("a"), lab.write("key", &successor.private)));
    alice.ping("10.9.0.1");
    assert!(!is_delivered(alices_flow, &of_alice));
    server.send_to(b"stream", bobs_flow).unwrap();
    assert_eq!(receive(&of_bob).0, b"stream");

    // The same holds for an address that moves between two peers who both stay.
    let moved = format!("wg set {} peer {} allowed-ips 10.9.0.2,10.9.0.3", hub.link, successor.public);
    hub.gateway.sh(&moved);
    alice.add_addresses(&lab.link("a"), &["10.9.0.3"]);
    assert!(!is_delivered(bobs_flow, &of_alice));
}

fn the_status_counts_flows(variant: Variant) {
    let hub = Hub::new(variant, "NAT = wan", "");
    for (server, any) in SERVER.into_iter().zip(["0.0.0.0:0", "[::]:0"]) {
        let listener = hub.internet.udp(&any.replace(":0", ":7"));
        for client in [hub.alice.udp(any), hub.alice.udp(any), hub.bob.udp(any)] {
            client.send_to(b"", (server, 7)).unwrap();
            receive(&listener);
        }
    }
    // Neither the host's own connections nor those to it are the NAT's.
    hub.alice.ping("10.9.0.1");
    assert_eq!(hub.gateway.status(&hub.link)["nat_flows"], 6);
}

#[test]
fn the_kernels_flows_of_each_kind_are_listed_and_end_with_their_peer() {
    let hub @ Hub { gateway, internet, alice, bob, link, .. } = &Hub::new(Driver::Kernel, "NAT = wan", "");
    gateway.sh("nft 'add table inet t; add chain inet t c { type filter hook prerouting priority raw; }
                add rule inet t c udp dport 8 ct zone set 5'");
    for (server, own) in SERVER.into_iter().zip(["10.9.0.2:5000", "[fd09::2]:5000"]) {
        alice.ping(&format!("-e 77 {server}"));
        let socket = alice.udp(own);
        for port in [7, 8] {
            let listener = internet.udp(&SocketAddr::new(server.parse().unwrap(), port).to_string());
            socket.send_to(b"", (server, port)).unwrap();
            receive(&listener);
        }
    }
    bob.ping(SERVER[0]);
    let listed = gateway.sh(&format!(
        r#"lanegate flows {link} --json --peer {} | jq -r '[.flows[] | "\(.protocol) \(.inside) \(.remote)"] | sort[]'"#,
        hub.alice_keys.public
    ));
    let expected = "icmp 10.9.0.2:77 203.0.113.9:0\nicmp [fd09::2]:77 [2001:db8:9::9]:0\n\
                    udp 10.9.0.2:5000 203.0.113.9:7\nudp 10.9.0.2:5000 203.0.113.9:8\n\
                    udp [fd09::2]:5000 [2001:db8:9::9]:7\nudp [fd09::2]:5000 [2001:db8:9::9]:8";
    assert_eq!(listed, expected);

    // Flows that had stayed would count as hers again.
    let peer = format!("wg set {link} peer {}", hub.alice_keys.public);
    gateway.sh(&format!("{peer} remove; {peer} allowed-ips 10.9.0.2,fd09::2"));
    assert_eq!(gateway.status(link)["nat_flows"], 1);
}
