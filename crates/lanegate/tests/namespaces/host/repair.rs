//! What others take from the host, the gateway restores. What it cannot restore makes it unhealthy.

use std::time::Instant;

use crate::host::wg_quick::{
    EVERYTHING, FAR, IN_TUNNEL, LoneHost, crash, distant_site, distant_site_on, iptables_rules, seen_as,
    without_nft,
};
use crate::support::hub::{Hub, SERVER};
use crate::support::lab::{Host, eventually};
use crate::support::site::Site;
use crate::support::traffic::{BEFORE_THE_PEER_NOTICES, SILENCE, receive};
use crate::support::variant::Driver;

pub const DELETE_RULES: &str = "ip rule delete not fwmark 51820 table 51820
                                ip rule delete table main suppress_prefixlength 0";

/// The host's state as sorted lines, as a restored object may be listed in another place.
pub fn sorted_state(host: &Host) -> Vec<String> {
    let mut lines: Vec<_> = host.state().lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

#[track_caller]
fn assert_restored(host: &Host, link: &str, damages: &[&str]) {
    let before = sorted_state(host);
    for damage in damages {
        host.sh(&damage.replace("%i", link));
        eventually(&format!("`{damage}` is undone"), || sorted_state(host) == before);
    }
    host.await_healthy(link);
}

fn full_tunnel(interface: &str) -> Site {
    let site = distant_site(interface);
    site.lab.up(&site.gateway, &site.link, &(site.config.clone() + EVERYTHING + "AllowedIPs = 10.2.0.0/16"));
    site
}

#[test]
fn a_full_tunnels_rules_routes_addresses_and_firewall_are_restored() {
    let site = full_tunnel("");
    let damages = [
        DELETE_RULES,
        "ip -6 rule delete not fwmark 51820 table 51820",
        "ip route delete default dev %i table 51820",
        "ip route delete unreachable 10.2.0.0/16; ip -6 route delete unreachable default table 51820",
        "ip route delete 10.9.0.0/24 dev %i; ip route delete fd09::/64 dev %i",
        "ip address delete 10.9.0.1/24 dev %i; ip address delete fd09::1/64 dev %i",
        "nft flush ruleset",
        "nft flush chain ip lanegate-%i shield",
        "nft 'add table ip lanegate-%i { flags dormant; }'",
        "sysctl net.ipv4.conf.all.src_valid_mark=0",
    ];
    assert_restored(&site.gateway, &site.link, &damages);
    assert_eq!(seen_as(&site), IN_TUNNEL);
    eventually("the repair is logged", || site.lab.log().contains("restored the IPv4 routing rule"));
}

#[test]
fn a_route_that_has_replaced_ours_stays_behind_it_unless_the_table_is_ours() {
    let site @ Site { gateway, link, .. } = &full_tunnel("");
    // Without `dev`, the kernel would find the next hop by our default route, so the new one would be no leak.
    let in_our_table = ["198.51.100.2", "2001:db8::2"]
        .map(|it| format!("ip route replace default via {it} dev wan table 51820"));
    assert_restored(gateway, link, &[&in_our_table[0], &in_our_table[1]]);
    for (route, address) in [
        ("10.2.0.0/16 via 198.51.100.2", "10.2.0.1"),
        ("10.9.0.0/24 via 198.51.100.2", "10.9.0.2"),
        ("fd09::/64 via 2001:db8::2", "fd09::2"),
    ] {
        let metric = if address.contains(':') { 256 } else { 0 };
        gateway.sh(&format!("ip route replace {route} metric {metric}"));
        eventually("our route wins", || gateway.sh(&format!("ip route get {address}")).contains(link));
        assert!(gateway.sh("ip -4 route; ip -6 route").contains(route));
    }
    assert_eq!(seen_as(site), IN_TUNNEL);
}

#[test]
fn iptables_rules_are_restored_without_doubling_those_that_stayed() {
    let site @ Site { gateway, file, .. } = &distant_site("");
    gateway.sh(&format!("printf '{EVERYTHING}' >> {file}"));
    gateway.sh(&without_nft(&format!("lanegate up {file}")));
    let before = iptables_rules(gateway);
    gateway.sh("iptables -t mangle -F PREROUTING");
    eventually("the rules are back", || iptables_rules(gateway) == before);
    assert_eq!(seen_as(site), IN_TUNNEL);
}

#[test]
fn the_nat_is_restored_and_a_flow_that_began_without_it_is_translated() {
    let hub = Hub::before_up(Driver::Kernel, "NAT = wan\nNATAddress = 198.51.100.8", "");
    let Hub { gateway, link, .. } = &hub;
    let before = gateway.state();
    hub.up();
    let damages = [
        "nft flush ruleset",
        "sysctl net.ipv4.ip_forward=0",
        "sysctl net.ipv6.conf.all.forwarding=0; nft delete table inet lanegate-%i",
        "ip address delete 198.51.100.8/32 dev wan",
        "sysctl net.ipv4.conf.wan.forwarding=0",
    ];
    assert_restored(gateway, link, &damages);
    SERVER.iter().for_each(|server| hub.alice.ping(server));

    // The new firewall tracks connections, so it remembers the flow as one that is not translated.
    hub.reload(&hub.config.replace("NAT = wan", "NAT = wan\nRepair = off"));
    gateway
        .sh("nft 'flush ruleset; add table ip own; add chain ip own c { type filter hook input priority 0; }
                     add rule ip own c ct state established accept'");
    let (client, server) = (hub.alice.udp("0.0.0.0:0"), hub.internet.udp("203.0.113.9:7"));
    let source =
        || client.send_to(b"", "203.0.113.9:7").map(|_| receive(&server).1.ip().to_string()).unwrap();
    assert_eq!(source(), "10.9.0.2");
    gateway.await_problem(link, "the NAT's firewall table");
    gateway.sh(&format!("lanegate reload {link}"));
    assert_eq!(source(), "198.51.100.8");

    // Forwarding goes off again, though the table that recorded it as our doing is gone.
    gateway.sh(&format!("nft flush ruleset; lanegate down {link}"));
    assert_eq!(gateway.state(), before);
}

#[test]
fn forwarding_that_the_host_had_on_by_itself_is_restored_too() {
    let hub = Hub::before_up(Driver::Kernel, "NAT = wan", "");
    hub.gateway.forward();
    hub.up();
    hub.gateway.sh("sysctl net.ipv4.ip_forward=0");
    hub.alice.ping(SERVER[0]);
    assert_eq!(hub.gateway.sh(&format!("lanegate down {}; sysctl -n net.ipv4.ip_forward", hub.link)), "1");
}

#[test]
fn the_reserved_ports_of_a_nat_on_xdp_are_restored() {
    let hub = Hub::new(Driver::Xdp, "NAT = wan", "");
    assert_restored(&hub.gateway, &hub.link, &["echo > /proc/sys/net/ipv4/ip_local_reserved_ports"]);
}

#[test]
fn with_repair_off_it_only_reports_and_the_tunnels_connections_do_not_leak() {
    let site @ Site { gateway, remote, link, .. } = &full_tunnel("Repair = off");
    let (before, in_clear) = (sorted_state(gateway), remote.count_arrivals("eth0", "udp dport 9"));
    let connection = gateway.udp("0.0.0.0:0");
    connection.connect((FAR[0], 9)).unwrap();
    gateway.sh(DELETE_RULES);
    gateway.await_problem(link, "Repair is off");
    assert_ne!(sorted_state(gateway), before);
    connection.send(b"secret").unwrap_err();
    assert_eq!(in_clear(), 0);

    assert_eq!(gateway.sh(&format!("lanegate reload {link} 2>&1; lanegate status {link} > /dev/null")), "");
    assert_eq!(sorted_state(gateway), before);
    assert_eq!(seen_as(site), IN_TUNNEL);
}

#[test]
fn a_link_that_is_set_down_stays_down_and_gets_all_back_when_it_comes_up() {
    let site @ Site { gateway, link, lab, .. } = &full_tunnel("");
    gateway.sh(&format!("ip link set {link} down"));
    gateway.await_problem(link, "is down");
    lab.write(
        &format!("{link}.conf"),
        site.config.clone() + EVERYTHING + "AllowedIPs = 10.3.0.0/16, fd03::/48",
    );
    gateway.sh(&format!("lanegate reload {link}"));
    assert_eq!(gateway.sh(&format!("ip link show {link} up")), "");
    FAR.iter().for_each(|far| drop(gateway.cannot_ping(far)));

    gateway.sh(&format!("ip link set {link} up"));
    for address in ["10.3.0.1", "fd03::1", "fd09::2"].iter().chain(&FAR) {
        eventually("the route is back", || {
            gateway.succeeds(&format!("ip route get {address} | grep {link}"))
        });
    }
    assert_eq!(seen_as(site), IN_TUNNEL);
    gateway.await_healthy(link);
}

#[test]
fn it_backs_off_from_a_program_that_keeps_removing_a_route() {
    let lone @ LoneHost { host, link, .. } = &LoneHost::new();
    lone.up("", "AllowedIPs = 10.2.0.0/16, 10.3.0.0/16");
    let delete = |prefix| host.succeeds(&format!("ip route delete {prefix} dev {link}"));
    eventually("the gateway gives way", || {
        (0..4).for_each(|_| _ = delete("10.2.0.0/16"));
        host.status(link)["problems"].to_string().contains("keeps removing the route to 10.2.0.0/16")
    });
    // Other objects are still restored at once.
    assert!(delete("10.3.0.0/16"));
    eventually("the other route is back", || lone.routes("main").contains(&"10.3.0.0/16".into()));
    host.sh(&format!("lanegate reload {link}; lanegate status {link}"));
    assert_eq!(lone.routes("main"), ["10.2.0.0/16", "10.3.0.0/16"]);
}

#[test]
fn what_cannot_be_restored_is_named_until_it_can() {
    let lone @ LoneHost { host, link, .. } = &LoneHost::new();
    lone.up("Address = fd09::1/64", "");
    host.sh(&format!("sysctl net.ipv6.conf.{link}.disable_ipv6=1"));
    host.await_problem(link, "cannot restore the address fd09::1/64");
    host.sh(&format!("sysctl net.ipv6.conf.{link}.disable_ipv6=0"));
    host.await_healthy(link);
    host.ping("fd09::1");
}

#[test]
fn nothing_is_restored_while_the_down_hooks_run() {
    let lone @ LoneHost { host, .. } = &LoneHost::new();
    let before = host.state();
    let hook = format!(
        "PreDown = ip route delete 10.2.0.0/16 dev %i; sleep {}; ip route show dev %i",
        SILENCE.as_secs_f32()
    );
    lone.up(&hook, "AllowedIPs = 10.2.0.0/16");
    assert_eq!(lone.down(), "");
    assert_eq!(host.state(), before);
}

/// systemd-networkd deletes the rules and unreachable routes of other programs, unless their protocol is `kernel`.
#[test]
fn our_rules_and_unreachable_routes_have_the_protocol_that_networkd_spares() {
    let lone @ LoneHost { host, .. } = &LoneHost::new();
    lone.up("", EVERYTHING);
    let listed =
        host.sh("for v in 4 6; do ip -$v -d rule; ip -$v route show table 51820 type unreachable; done");
    assert!(listed.lines().count() == 11 && listed.lines().all(|it| it.contains("proto kernel")), "{listed}");
}

#[test]
fn anothers_rule_that_takes_traffic_out_of_the_tunnel_stays_and_is_named() {
    let Site { gateway, link, .. } = &full_tunnel("");
    let findings = || gateway.status(link)["peers"][0]["findings"].to_string();
    assert!(!findings().contains("out of"), "{}", findings());
    gateway
        .sh(&format!("ip rule add priority 9 lookup main; lanegate reload {link}; lanegate status {link}"));
    assert!(findings().contains("routes 0.0.0.0/0 out of wan"), "{}", findings());
}

#[test]
fn the_rules_for_replies_on_xdp_let_no_new_connection_out_while_the_link_is_down_or_gone() {
    let site @ Site { gateway, link, .. } = &distant_site_on(Driver::Xdp, "");
    let before = gateway.state();
    site.lab.up(gateway, link, &(site.config.clone() + EVERYTHING));
    assert!(gateway.sh(&format!("ip route get {} from 2001:db8::1", FAR[1])).contains("dev wan"));
    let assert_refused = || {
        FAR.iter().for_each(|far| assert!(gateway.cannot_ping(far).contains("connect: No route to host")));
        gateway.ping("2001:db8::2");
    };
    gateway.sh(&format!("ip link set {link} down"));
    assert_refused();
    crash(site);
    assert_refused();
    gateway.sh(&format!("lanegate down {link}"));
    assert_eq!(gateway.state(), before);
}

#[test]
fn a_client_is_called_when_the_link_comes_up_again() {
    let Hub { gateway, alice, link, .. } = &Hub::new(Driver::Kernel, "", "");
    gateway.sh(&format!("ip link set {link} down; wg show {link}; ip link set {link} up"));
    assert!(alice.time_to_resume("10.9.0.1", Instant::now()) < BEFORE_THE_PEER_NOTICES);
}
