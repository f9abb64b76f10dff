//! What NAT on the kernel path does to the host, and what it leaves.

use crate::support::hub::{Hub, SERVER};
use crate::support::lab::{Keys, eventually};
use crate::support::variant::Driver;

const FORWARDING: &str = "cat /proc/sys/net/ipv4/ip_forward";

#[test]
fn down_removes_the_table_the_addresses_and_forwarding() {
    let hub = Hub::before_up(
        Driver::Kernel,
        "NAT = wan\nNATAddress = 198.51.100.1, 198.51.100.8\nForward = tcp 1 10.9.0.2:1",
        "",
    );
    let state = || hub.gateway.state() + &hub.gateway.sh("cat /proc/sys/net/ipv6/conf/wan/accept_ra");
    hub.gateway
        .sh("nft 'add table inet own; add chain inet own through { type filter hook forward priority 0; }'");
    let before = state();
    hub.up();
    hub.reload(&hub.config.replace("tcp 1", "tcp 2"));
    assert_eq!(hub.gateway.sh(&format!("{FORWARDING} /proc/sys/net/ipv6/conf/wan/accept_ra")), "1\n2");
    hub.alice.ping(SERVER[0]);
    hub.reload(
        &hub.config
            .replace(", fd09::1/64", "")
            .replace(",fd09::2", "")
            .replace(",fd09::3", "")
            .replace("NAT = wan", "NAT = lo"),
    );
    hub.gateway.sh(&format!("lanegate down {}", hub.link));
    assert_eq!(state(), before);
}

#[test]
fn forwarding_stays_while_others_need_it() {
    let hub = Hub::new(Driver::Kernel, "NAT = wan", "");
    let (first, second) = (&hub.link, hub.lab.link("h"));
    let config =
        format!("[Interface]\nPrivateKey = {}\nAddress = 10.8.0.1/24\nNAT = wan", Keys::new().private);
    hub.lab.up(&hub.gateway, &second, &config);
    assert_eq!(hub.gateway.sh(&format!("lanegate down {first}; {FORWARDING}")), "1");
    assert_eq!(hub.gateway.sh(&format!("lanegate down {second}; {FORWARDING}")), "0");

    hub.lab.up(&hub.gateway, &second, &config);
    hub.gateway.sh("iptables -t nat -A POSTROUTING -s 172.17.0.0/16 -j MASQUERADE");
    assert_eq!(hub.gateway.sh(&format!("lanegate down {second}; {FORWARDING}")), "1");
}

#[test]
fn up_prints_the_fix_for_a_firewall_table_that_drops() {
    for firewall in [
        "iptables -N DOCKER-USER; iptables -A FORWARD -j DOCKER-USER; iptables -P FORWARD DROP",
        "nft 'add table inet own; add chain inet own through { type filter hook forward priority 0; policy drop; }'",
    ] {
        let hub = Hub::before_up(Driver::Kernel, "NAT = wan", "");
        hub.gateway.sh(firewall);
        hub.up();
        hub.alice.cannot_ping(SERVER[0]);
        let log = hub.lab.log();
        hub.gateway.sh(log
            .lines()
            .find_map(|line| line.split_once("PostUp line: "))
            .expect("a cure is named")
            .1);
        hub.alice.ping(SERVER[0]);
        assert_eq!(hub.gateway.sh(&format!("lanegate reload {} 2>&1", hub.link)), "");
    }
}

#[test]
fn the_nats_link_may_appear_late_and_be_made_anew() {
    let hub = Hub::before_up(Driver::Kernel, "NAT = ppp0\nNATAddress = 192.0.2.99", "");
    let Hub { gateway, internet, link, .. } = &hub;
    let before = gateway.state();
    hub.up();
    gateway.await_problem(link, "ppp0 does not exist");
    for _ in 0..2 {
        gateway.connect("ppp0", internet, "isp");
        gateway.add_addresses("ppp0", &["192.0.2.97/29"]);
        internet.add_addresses("isp", &["192.0.2.98/29"]);
        gateway.sh("ip route add 203.0.113.0/24 via 192.0.2.98");
        gateway.await_healthy(link);
        assert_eq!(hub.alice.exchange_file(internet, SERVER[0], 1000).to_string(), "192.0.2.99");
        gateway.sh("ip link delete ppp0");
        gateway.await_problem(link, "ppp0 does not exist");
    }
    gateway.sh(&format!("lanegate down {link}"));
    assert_eq!(gateway.state(), before);
}

fn add_second_uplink(Hub { gateway, internet, .. }: &Hub) {
    gateway.connect("wan1", internet, "eth1");
    gateway.add_addresses("wan1", &["192.0.2.97/29"]);
    internet.add_addresses("eth1", &["192.0.2.98/29"]);
}

#[test]
fn no_tunnel_address_appears_on_a_second_uplink() {
    let hub = Hub::before_up(Driver::Kernel, "NAT = wan", "");
    let Hub { gateway, internet, link, .. } = &hub;
    add_second_uplink(&hub);
    // The clients' own datagrams keep to one link, and each flow to the server may take either.
    gateway.sh("ip route add 192.0.2.0/29 via 198.51.100.2; sysctl net.ipv4.fib_multipath_hash_policy=1
                ip route replace default nexthop via 198.51.100.2 nexthop via 192.0.2.98");
    hub.up();
    let [leaked, on_second] =
        ["ip saddr 10.9.0.0/24", "udp dport 9"].map(|it| internet.count_arrivals("eth1", it));
    let send_flows = || (0..40).for_each(|_| drop(hub.alice.udp("0.0.0.0:0").send_to(b"", (SERVER[0], 9))));
    let on_first = internet.count_arrivals("eth0", "udp dport 9");
    send_flows();
    eventually("some flows leave by the NAT's link", || on_first() > 0);
    gateway.await_problem(link, "out of wan1");
    assert_eq!(leaked(), 0);

    // The cure that the status names works.
    gateway.sh(&format!("iptables -t nat -A POSTROUTING -o wan1 -j MASQUERADE; lanegate reload {link}"));
    send_flows();
    eventually("some flows leave by the second link", || on_second() > 0);
    gateway.await_healthy(link);
    assert_eq!(leaked(), 0);
}

#[test]
fn nat_into_a_lan_leaves_the_default_route_alone() {
    let hub = Hub::before_up(Driver::Kernel, "NAT = lan", "");
    hub.gateway.connect("lan", &hub.lab.host("lan"), "eth0");
    hub.gateway.add_addresses("lan", &["10.1.0.1/24"]);
    hub.internet.sh("ip route add 10.9.0.0/24 via 198.51.100.1");
    hub.up();
    assert_eq!(hub.alice.exchange_file(&hub.internet, SERVER[0], 1000).to_string(), "10.9.0.2");
}

#[test]
fn an_uplink_that_only_peers_use_counts_as_one() {
    let hub = Hub::before_up(Driver::Kernel, "NAT = wan1", "");
    let Hub { gateway, internet, link, .. } = &hub;
    add_second_uplink(&hub);
    gateway.sh(&format!("ip route add default via 192.0.2.98 table 7; ip rule add iif {link} lookup 7"));
    hub.up();
    assert_eq!(hub.alice.exchange_file(internet, SERVER[0], 1000).to_string(), "192.0.2.97");
    gateway.sh("ip route flush table 7");
    gateway.await_problem(link, "lost its IPv4 default route");
    let leaked = internet.count_arrivals("eth0", "ip saddr 10.9.0.0/24");
    hub.alice.cannot_ping(SERVER[0]);
    assert_eq!(leaked(), 0);
}

#[test]
fn flows_outlive_wg_setconf_and_the_removal_of_another_peers_wide_prefix() {
    let hub = Hub::new(Driver::Kernel, "NAT = wan", "");
    let (Hub { gateway, link, .. }, wide) = (&hub, Keys::new().public);
    // This peer's prefix has the server in it, which the host does not route into the tunnel.
    gateway.sh(&format!("wg set {link} peer {wide} allowed-ips 203.0.0.0/16"));
    hub.alice.udp("0.0.0.0:0").send_to(b"", (SERVER[0], 9)).unwrap();
    eventually("the flow exists", || gateway.status(link)["nat_flows"] == 1);
    gateway
        .sh(&format!("wg set {link} peer {wide} remove; wg showconf {link} > same; wg setconf {link} same"));
    assert_eq!(gateway.status(link)["nat_flows"], 1);
}
