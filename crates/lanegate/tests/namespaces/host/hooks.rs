//! What hooks do to the host: it works as under wg-quick, and no reload or repair undoes it.

use rustix::process::{Signal, kill_process};

use crate::host::repair::{DELETE_RULES, sorted_state};
use crate::host::wg_quick::{EVERYTHING, IN_CLEAR, IN_TUNNEL, LoneHost, distant_site, seen_as};
use crate::support::lab::{Keys, eventually};
use crate::support::site::Site;

#[test]
fn what_a_hook_has_changed_stays_so() {
    let hooks = "MTU = 1400\nPostUp = ip route delete default dev %i table 51820\nPostUp = ip route get 192.0.2.7\n\
                 PostUp = ip link set %i mtu 1300; ip rule add to 192.0.2.9 lookup main\n\
                 PostUp = nft flush chain ip lanegate-%i shield";
    let site @ Site { gateway, link, .. } = &distant_site(hooks);
    site.lab.up(gateway, link, &(site.config.clone() + EVERYTHING));
    let state = || (sorted_state(gateway), gateway.sh(&format!("cat /sys/class/net/{link}/mtu")));
    let before = state();
    assert_eq!(seen_as(site), [IN_CLEAR[0], IN_TUNNEL[1]]);
    gateway.sh(&format!("lanegate reload {link}; lanegate status {link}"));
    assert_eq!(state(), before);
    // The rules return behind the hook's, and the table without the rule that the hook has removed.
    gateway.sh(&format!("{DELETE_RULES}; nft flush ruleset"));
    eventually("all is as the hooks left it", || state() == before);
    assert_eq!(before.1, "1300");
}

#[test]
fn a_hooks_rule_into_our_table_goes_with_the_gateway() {
    let lone @ LoneHost { host, link, .. } = &LoneHost::new();
    host.sh("ip rule add from 198.51.100.9 lookup 51820");
    let (before, add) = (host.state(), "PostUp = ip rule add fwmark 0x1 lookup 51820");
    lone.up(add, EVERYTHING);
    host.sh(&format!("lanegate restart {link}.conf"));
    assert_eq!(host.sh("ip rule | grep -c 'fwmark 0x1 '"), "1");
    lone.down();
    assert_eq!(host.state(), before);

    // A file may also remove the rule itself, or fail to start.
    lone.up(&format!("{add}\nPostDown = ip rule delete fwmark 0x1 lookup 51820"), EVERYTHING);
    lone.down();
    host.fails(&format!("lanegate up {}", lone.write(&format!("{add}; false"), EVERYTHING)));
    assert_eq!(host.state(), before);

    for _ in 0..2 {
        lone.up(add, EVERYTHING);
        host.processes("lanegate up").into_iter().for_each(|pid| kill_process(pid, Signal::KILL).unwrap());
    }
    lone.down();
    assert_eq!(host.state(), before);
}

#[test]
fn a_hook_can_name_the_routing_table() {
    let lone @ LoneHost { host, link, .. } = &LoneHost::new();
    // The mount is seen only by this command and the gateway that it starts.
    let up = |hook| {
        let file = lone.write(&format!("Table = late\nPreUp = {hook}"), "AllowedIPs = 10.2.0.0/16");
        format!("unshare --mount bash -ec 'mount -t tmpfs none /etc/iproute2; lanegate up {file}'")
    };
    assert!(host.fails(&up("true")).contains("late is no routing table"));
    host.sh(&up("echo 77 late > /etc/iproute2/rt_tables"));
    host.sh(&format!("lanegate reload {link}"));
    assert_eq!(lone.routes("77"), ["10.2.0.0/16"]);
}

#[test]
fn a_link_that_a_hook_has_moved_takes_reloads() {
    for table in ["off", "auto"] {
        let lone @ LoneHost { host, link, lab } = &LoneHost::new();
        let (before, inner, peer) = (host.state(), lab.host("inner"), Keys::new().public);
        let lines = format!(
            "Table = {table}\nAddress = 10.9.0.1/24\nPostUp = ip link set %i netns {}",
            inner.namespace
        );
        lone.up(&lines, "AllowedIPs = 10.2.0.0/16");
        inner.add_addresses(link, &["10.8.0.1/24"]);
        let added = format!("[Peer]\nPublicKey = {peer}\nAllowedIPs = 10.3.0.0/16");
        lone.write(&format!("{lines}\nMTU = 1300"), &added);
        assert_eq!(host.sh(&format!("lanegate reload {link} 2>&1; lanegate status {link} > /dev/null")), "");
        assert!(host.sh(&format!("wg show {link} allowed-ips")).contains(&format!("{peer}\t10.3.0.0/16")));
        assert_eq!(
            inner.sh(&format!("cat /sys/class/net/{link}/mtu; ip route | cut -d' ' -f1")),
            "1300\n10.8.0.0/24"
        );
        assert_eq!(host.state(), before);
    }
}

#[test]
fn after_a_firewall_flush_it_warns_that_the_hooks_rules_are_gone() {
    let lone @ LoneHost { host, link, lab } = &LoneHost::new();
    let hook = "iptables -t nat -A POSTROUTING -o wan -j MASQUERADE";
    host.sh("iptables -A INPUT -p tcp --dport 7 -j DROP");
    host.sh(&format!(
        "LOG_LEVEL=info lanegate up {} >> log 2>&1",
        lone.write(&format!("PostUp = {hook}"), "")
    ));
    let warnings = || host.status(link)["warnings"].to_string();
    host.sh(&format!("iptables -F INPUT; lanegate reload {link}"));
    assert_eq!(warnings(), "[]");
    host.sh("nft flush ruleset");
    eventually("it warns", || {
        [warnings(), lab.log()].iter().all(|it| it.contains("hooks have added are gone"))
    });
    host.sh(hook);
    eventually("the warning ends", || warnings() == "[]");
}

#[test]
fn a_pre_up_hook_that_cleans_up_does_not_cancel_the_rules_in_a_restart() {
    let lone @ LoneHost { host, link, .. } = &LoneHost::new();
    lone.up("PreUp = ip rule delete not fwmark 51820 table 51820 || true\nPostUp = true", EVERYTHING);
    let rules = host.sh("ip rule");
    assert_eq!(host.sh(&format!("lanegate restart {link}.conf; ip rule")), rules);
}

#[test]
fn what_one_hook_removes_and_the_next_adds_again_is_still_ours() {
    let lone @ LoneHost { host, link, .. } = &LoneHost::new();
    let (before, rule, route) = (host.state(), "not fwmark 51820 table 51820", "10.2.0.0/16 dev %i");
    let hooks = format!(
        "PostUp = ip rule delete {rule}; ip route delete {route}\nPostUp = ip rule add {rule} priority 99; ip route add {route}"
    );
    lone.up(&hooks, &format!("{EVERYTHING}AllowedIPs = 10.2.0.0/16"));
    let running = sorted_state(host);
    assert!(running.iter().any(|line| line.starts_with("unreachable 10.2.0.0/16")));
    host.sh(&format!("ip rule delete priority 99; ip route delete 10.2.0.0/16 dev {link}"));
    eventually("both are back", || sorted_state(host) == running);
    host.sh(&format!("lanegate reload {link}"));
    assert_eq!(sorted_state(host), running);
    lone.down();
    assert_eq!(host.state(), before);
}

#[test]
fn a_hook_that_removes_the_nat_makes_the_gateway_unhealthy() {
    let lone @ LoneHost { host, link, .. } = &LoneHost::new();
    lone.up("Address = 10.9.0.1/24\nNAT = wan\nPostUp = nft flush ruleset", "");
    host.await_problem(link, "hook has removed the NAT's firewall table");
}
