//! XDP ports route as the kernel does, whatever its table holds, and never by a wider route.

use crate::support::lab::{eventually, while_stopped};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::variant::Driver::Xdp;
use crate::support::variant::Variant;

const WITH_NAT: Extra = Extra { interface: "NAT = wan", ..INITIATING };

/// The remote sends these networks into the tunnel, and the host answers for the first address of 172.20.0.0/16.
fn site_with_networks(variant: impl Into<Variant>, extra: Extra) -> Site {
    let site = Site::before_up(variant, extra);
    site.remote.sh(&format!(
        "wg set {0} peer {1} allowed-ips 10.0.0.0/8,172.16.0.0/12; ip route add 172.16.0.0/12 dev {0}",
        site.remote_link, site.gateway_keys.public
    ));
    site.host.add_addresses("lo", &["172.20.0.1/32"]);
    site
}

fn add_routes(site: &Site, count: u32, next_hop: &str) {
    let route =
        |n: u32| format!("route add {}/24 {next_hop}\n", std::net::Ipv4Addr::from((11 << 24) + (n << 8)));
    site.gateway
        .sh(&format!("ip -batch {}", site.lab.write("routes", (0..count).map(route).collect::<String>())));
}

fn is_answered(site: &Site, address: &str) -> bool {
    site.remote.succeeds(&format!("ping -n -c 1 -W 0.3 {address}"))
}

#[test]
fn beside_a_large_table_nothing_for_the_lan_or_a_blackhole_leaves_by_the_uplink() {
    let site = site_with_networks(Xdp, WITH_NAT);
    add_routes(&site, 66_000, "via 198.51.100.2");
    site.gateway.sh("ip route add 172.20.0.0/16 via 10.1.0.2; ip route add blackhole 172.21.0.0/16
         ip route add prohibit 172.22.0.0/16; ip route add throw 172.23.0.0/16");
    site.lab.up(&site.gateway, &site.link, &site.config);
    let leaked = site.remote.count_arrivals("eth0", "ip daddr 172.16.0.0/12");
    site.gateway.ping("10.9.0.2");
    site.remote.ping("172.20.0.1");
    assert!(!is_answered(&site, "172.21.0.1"));
    for (address, error) in [("172.22.0.1", "Packet filtered"), ("172.23.0.1", "Net Unreachable")] {
        eventually(error, || site.remote.fails(&format!("ping -n -c 1 -W 0.3 {address}")).contains(error));
    }
    assert_eq!(leaked(), 0);
    eventually("another address takes the default route", || {
        !is_answered(&site, "172.24.0.1") && leaked() > 0
    });
}

#[test]
fn a_route_whose_notification_is_lost_is_found_again() {
    let site = site_with_networks(Xdp, INITIATING);
    site.gateway.sh("ip nexthop add id 1 via 198.51.100.2 dev wan");
    add_routes(&site, 4000, "nhid 1");
    site.lab.up(&site.gateway, &site.link, &site.config);
    site.gateway.ping("10.9.0.2");
    // The kernel announces each of the nexthop object's routes at each replacement.
    let storm = site.lab.write("storm", "nexthop replace id 1 via 198.51.100.2 dev wan\n".repeat(120));
    while_stopped(site.supervisor(), || {
        site.gateway.sh(&format!("ip -batch {storm}; ip route add 172.20.0.0/16 via 10.1.0.2"));
    });
    eventually("the route is found", || is_answered(&site, "172.20.0.1"));
    assert!(site.lab.log().contains("so all are read again"));
    assert_eq!(site.status()["healthy"], true);
}

#[test]
fn a_lan_is_reached_by_each_form_of_route() {
    let site = site_with_networks(Variant { driver: Xdp, architecture: "workers", threads: 2 }, INITIATING);
    site.host.add_addresses("eth0", &["10.1.0.3/24"]);
    site.gateway.sh("echo 0 > /proc/sys/net/ipv4/nexthop_compat_mode
         ip nexthop add id 1 via 10.1.0.2 dev lan; ip nexthop add id 2 via fd01::2 dev lan; ip nexthop add id 3 group 1/2");
    site.lab.up(&site.gateway, &site.link, &site.config);
    site.gateway.ping("10.9.0.2");
    for next_hops in ["nexthop via 10.1.0.2 nexthop via 10.1.0.3", "via inet6 fd01::2", "nhid 1", "nhid 3"] {
        site.gateway.sh(&format!("ip route add 172.20.0.0/16 {next_hops}"));
        eventually(next_hops, || is_answered(&site, "172.20.0.1"));
        site.remote.exchange_file(&site.host, "172.20.0.1", 100_000);
        site.gateway.sh("ip route del 172.20.0.0/16");
        eventually("the route is gone", || site.remote.is_ping_filtered("172.20.0.1"));
    }
}

#[test]
fn the_underlay_takes_a_default_route_with_several_next_hops() {
    let site = Site::before_up(Xdp, Extra { peer: "Endpoint = 192.0.2.7:51821", ..INITIATING });
    site.remote.add_addresses("lo", &["192.0.2.7/32"]);
    site.gateway.sh("ip route replace default nexthop via 198.51.100.2 nexthop via inet6 2001:db8::2
         nft 'add table inet t; add chain inet t c { type filter hook output priority 0; }
              add rule inet t c udp sport 51820 drop'");
    site.lab.up(&site.gateway, &site.link, &site.config);
    site.host.ping("10.9.0.2");
}

#[test]
fn a_route_that_only_the_kernel_can_follow_is_left_to_it_both_ways_but_not_on_an_uplink() {
    let site = site_with_networks(Xdp, WITH_NAT);
    site.gateway.forward();
    site.gateway
        .sh("ip route add 172.20.0.0/16 via 10.1.0.2; ip route add 172.20.0.0/16 tos 0x10 via 10.1.0.9
         ip route add 172.21.0.0/16 via 10.1.0.2; ip route add 172.21.0.0/16 tos 0x10 via 198.51.100.2");
    site.lab.up(&site.gateway, &site.link, &site.config);
    assert!(site.lab.log().contains("cannot follow the route to 172.20.0.0/16, which has a TOS"));
    let leaked = site.remote.count_arrivals("eth0", "ip daddr 172.16.0.0/12");
    site.gateway.ping("10.9.0.2");
    site.remote.ping("172.20.0.1");
    eventually("the packet is dropped", || {
        !is_answered(&site, "-Q 0x10 172.21.0.1") && site.status()["drops"]["route_unknown"] != 0
    });
    assert_eq!(leaked(), 0);
}

#[test]
fn a_rule_is_followed_or_else_named_and_never_passed_over() {
    let site = site_with_networks(Xdp, WITH_NAT);
    site.gateway.sh(
        "ip route add 172.20.0.0/16 via 10.1.0.2 table 7; ip rule add from 10.9.0.0/24 table 7 priority 70",
    );
    site.lab.up(&site.gateway, &site.link, &site.config);
    let leaked = site.remote.count_arrivals("eth0", "ip daddr 172.16.0.0/12");
    site.gateway.ping("10.9.0.2");
    site.remote.ping("172.20.0.1");

    site.gateway.sh("ip rule add tos 0x10 table 7 priority 77; ip rule del priority 70");
    eventually("the rule is named", || {
        site.status()["problems"].to_string().contains("rule 77 of `ip -4 rule`")
    });
    eventually("its packets are dropped", || {
        !is_answered(&site, "172.20.0.1") && site.status()["drops"]["route_unknown"] != 0
    });
    site.remote.ping("10.1.0.2");
    assert_eq!(leaked(), 0);
    site.gateway.sh("ip rule del priority 77");
    eventually("the gateway is healthy", || site.status()["healthy"] == true);
}

#[test]
fn a_route_into_the_tunnel_in_a_rules_table_and_a_subnet_on_loopback_are_not_passed_over() {
    let site = site_with_networks(Xdp, WITH_NAT);
    site.gateway.sh("ip address add 172.21.0.1/24 dev lo; ip route add default via 198.51.100.2 table 7
                     ip rule add from 10.9.0.0/24 to 172.20.0.0/16 table 7 priority 70");
    let hook = "NAT = wan\nPostUp = ip route add 172.20.0.0/24 dev %i table 7";
    site.lab.up(&site.gateway, &site.link, &site.config.replace("NAT = wan", hook));
    // The reload returns once the mirror has the hook's route.
    site.gateway.sh(&format!("lanegate reload {}", site.link));
    let leaked = site.remote.count_arrivals("eth0", "ip daddr 172.16.0.0/12");
    site.gateway.ping("10.9.0.2");
    site.remote.ping("172.21.0.5");
    eventually("it is refused", || {
        site.remote.fails("ping -n -c 1 -W 0.3 172.20.0.1").contains("Unreachable")
    });
    assert_eq!(leaked(), 0);
    eventually("another address takes the default route", || {
        !is_answered(&site, "172.20.1.1") && leaked() > 0
    });
}
