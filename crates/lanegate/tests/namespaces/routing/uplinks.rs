//! NAT on two uplinks, with a multipath default route. The client is on a third link.

use std::collections::BTreeSet;
use std::net::UdpSocket;

use crate::support::lab::{Keys, Lab, eventually};
use crate::support::traffic::receive;
use crate::support::variant::{Driver, Variant, on_each_driver};

const ADDRESSES: [&str; 2] = ["198.51.100.1", "198.51.101.1"];

on_each_driver!(each_uplink_translates_to_its_own_address);

fn each_uplink_translates_to_its_own_address(variant: Variant) {
    let (lab, keys, clients_keys) = (Lab::new(), Keys::new(), Keys::new());
    let [gateway, internet, client] = ["gateway", "internet", "client"].map(|name| lab.host(name));
    let mut ports = variant.attach_mirrored(&gateway, "lan", "10.1.0.1/24", &client, "near");
    for number in 0..2 {
        let name = format!("wan{number}");
        ports +=
            &variant.attach_mirrored(&gateway, &name, &format!("198.51.10{number}.1/24"), &internet, &name);
        internet.add_addresses(&name, &[&format!("198.51.10{number}.2/24")]);
    }
    internet.add_addresses("lo", &["203.0.113.9"]);
    client.add_addresses("near", &["10.1.0.2/24"]);
    gateway.sh("cd /proc/sys/net/ipv4; echo 1 > fib_multipath_hash_policy; echo 1 > conf/all/ignore_routes_with_linkdown");
    let (link, clients_link) = (lab.link("g"), lab.link("c"));
    let config = format!(
        "{ports}[Interface]\nPrivateKey = {}\nListenPort = 51820\nAddress = 10.9.0.1/24\nNAT = wan0, wan1\n{}\
         PostUp = ip route add default nexthop via 198.51.100.2 nexthop via 198.51.101.2\n\
         [Peer]\nPublicKey = {}\nAllowedIPs = 10.9.0.2\n",
        keys.private,
        variant.lines(),
        clients_keys.public
    );
    lab.up(&gateway, &link, &config);
    let own = format!(
        "[Interface]\nPrivateKey = {}\n[Peer]\nPublicKey = {}\nEndpoint = 10.1.0.1:51820\nAllowedIPs = 0.0.0.0/0\n",
        clients_keys.private, keys.public
    );
    lab.wireguard_go(&client, &clients_link, &own, &["10.9.0.2"]);
    client.sh(&format!("ip route add default dev {clients_link}; echo 0 > /proc/sys/net/ipv4/icmp_ratemask"));
    client.ping("203.0.113.9");

    let misplaced = [0, 1].map(|at| {
        internet.count_arrivals(&format!("wan{at}"), &format!("udp dport 7 ip saddr != {}", ADDRESSES[at]))
    });
    let server = internet.udp("203.0.113.9:7");
    let seen_as = |socket: &UdpSocket| {
        socket.send_to(b"?", "203.0.113.9:7").unwrap();
        let (_, source) = receive(&server);
        server.send_to(b"!", source).unwrap();
        assert_eq!(receive(socket).0, b"!");
        source
    };
    let open = || (0..40).map(|_| client.udp("10.9.0.2:0")).collect::<Vec<_>>();
    let addresses =
        |flows: &[UdpSocket]| flows.iter().map(|it| seen_as(it).ip().to_string()).collect::<BTreeSet<_>>();
    let flows = open();
    assert!(addresses(&flows).iter().eq(ADDRESSES));
    // An ICMP error about a flow has that flow's address. Only a bypass port also sends it by that flow's uplink.
    let errors = [0, 1].map(|at| {
        let sources =
            if variant.driver == Driver::Kernel { ADDRESSES.join(", ") } else { ADDRESSES[at].into() };
        internet.count_arrivals(&format!("wan{at}"), &format!("icmp type 3 ip saddr {{ {sources} }}"))
    });
    let refusing = open();
    for socket in &refusing {
        let outside = seen_as(socket);
        // The client's kernel answers any other sender to a connected socket as it would for a closed port.
        socket.connect("203.0.113.9:9").unwrap();
        server.send_to(b"!", outside).unwrap();
    }
    eventually("the errors arrive", || errors[0]() + errors[1]() == refusing.len());
    let before: Vec<_> = flows.iter().map(seen_as).collect();
    gateway.sh(&format!("lanegate upgrade {link}"));
    assert_eq!(flows.iter().map(seen_as).collect::<Vec<_>>(), before);

    let has_carrier = |wanted: bool| {
        eventually("the gateway notices", || {
            gateway.status(&link)["warnings"].to_string().contains("NAT's link wan1 is down") != wanted
        });
        gateway.sh(&format!("lanegate reload {link}"));
    };
    internet.sh("ip link set wan1 down");
    has_carrier(false);
    assert_eq!(gateway.status(&link)["healthy"], true);
    let flows = open();
    assert!(addresses(&flows).iter().eq(&ADDRESSES[..1]));
    internet.sh("ip link set wan1 up");
    has_carrier(true);
    gateway.ping("198.51.101.2");
    assert!(addresses(&open()).iter().eq(ADDRESSES));
    if variant.driver != Driver::Kernel {
        assert!(addresses(&flows).iter().eq(&ADDRESSES[..1]), "flows stay on their uplink");
    }
    assert_eq!(misplaced.map(|count| count()), [0; 2]);
}
