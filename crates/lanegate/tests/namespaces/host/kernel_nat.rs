//! What NAT on the kernel path does to the host, and what it leaves.

use crate::support::hub::{Hub, SERVER};
use crate::support::lab::Keys;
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

    hub.lab.write(&format!("{}.conf", hub.link), hub.config.replace("NAT = wan", "NAT = missing"));
    assert!(hub.gateway.fails(&format!("lanegate up {}.conf", hub.link)).contains("link missing"));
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
