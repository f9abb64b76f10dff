//! What an upgrade keeps besides sessions: changes by `wg` and by hooks, totals, policy flows and the host's setup.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::monitoring::metrics::SCRAPE;
use crate::support::lab::{Keys, PATIENCE, eventually};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::traffic::{receive, stays_silent};
use crate::support::variant::{Driver, Variant, on_each_driver};

on_each_driver!(
    settings_and_totals_stay_and_no_hook_runs,
    a_peer_with_rules_may_still_answer_and_open_nothing
);

fn upgrade(site: &Site) {
    let old = (site.supervisor(), site.packet_process());
    site.gateway.sh(&format!("lanegate upgrade {}", site.link));
    assert!(site.supervisor() != old.0 && site.packet_process() != old.1);
}

/// Asserts that no number in `after` is smaller than in `before`, and that all else is equal.
fn assert_goes_on(before: &Value, after: &Value, path: &str) {
    let is_rate = ["_per_second", "load", "frames_in_use"].iter().any(|name| path.ends_with(name));
    match (before, after) {
        _ if is_rate => {}
        (Value::Number(before), Value::Number(after)) => assert!(after.as_f64() >= before.as_f64(), "{path}"),
        (Value::Object(fields), _) => {
            fields.iter().for_each(|(key, it)| assert_goes_on(it, &after[key], &format!("{path}.{key}")))
        }
        (Value::Array(items), Value::Array(later)) if items.len() == later.len() => {
            items.iter().zip(later).for_each(|(before, after)| assert_goes_on(before, after, path))
        }
        _ => assert_eq!(before, after, "{path}"),
    }
}

fn settings_and_totals_stay_and_no_hook_runs(variant: Variant) {
    let hooks = ["PreUp", "PostUp", "PreDown", "PostDown"]
        .map(|it| format!("{it} = echo {it} >> $CONFIG_FILE.ran\n"));
    let interface = hooks.concat() + "PostUp = ip address del fd09::1/64 dev %i\nMetrics = 127.0.0.1:9586";
    let peer = format!("{}\nName = berlin\nAllowedIPs = 10.8.0.0/24", INITIATING.peer);
    let site = Site::before_up(variant, Extra { interface: &interface, peer: &peer, ..INITIATING });
    let (Site { gateway, host, remote, link, lab, file, .. }, clean) = (&site, site.gateway.state());
    lab.up(gateway, link, &site.config);
    let [gone, added, secret] = [(); 3].map(|()| Keys::new());
    gateway.sh(&format!(
        "wg set {link} peer {0}; wg set {link} fwmark 5 peer {1} preshared-key <(echo {2}) allowed-ips 10.9.0.7 peer {0} remove",
        gone.public, added.public, secret.private
    ));
    host.exchange_file(remote, "10.9.0.2", 1 << 20);
    // The new peer has no endpoint, so this counts as its drop.
    host.cannot_ping("10.9.0.7");
    eventually("it is counted", || site.status()["peers"][1]["drops"]["no_endpoint"].as_u64() > Some(0));
    // An edit waits for a reload, even one that is wrong.
    lab.write(&format!("{link}.conf"), "[Interface]\nListenProt = 1\n");

    let running = || gateway.sh(&format!("wg showconf {link}; wg show {link} latest-handshakes"));
    let (status, settings, on_host) = (site.status(), running(), gateway.state());
    upgrade(&site);
    assert_goes_on(&status, &site.status(), "status");
    assert_eq!((running(), gateway.state()), (settings, on_host.clone()));
    let mut scraper =
        gateway.enter(|| TcpStream::connect_timeout(&"127.0.0.1:9586".parse().unwrap(), PATIENCE)).unwrap();
    let mut page = String::new();
    scraper.write_all(SCRAPE.as_bytes()).and_then(|()| scraper.read_to_string(&mut page)).unwrap();
    assert!(page.contains("berlin"), "{page}");
    assert_eq!(lab.log().matches("berlin is connected").count(), 1);

    // The new supervisor repairs the host, but not what the hook has removed, and it cleans up.
    gateway.sh(&format!("ip route del 10.8.0.0/24 dev {link}"));
    eventually("the route is restored", || gateway.state() == on_host);
    lab.write(&format!("{link}.conf"), &site.config);
    gateway.sh(&format!("lanegate reload {link}"));
    assert_eq!(gateway.state(), on_host);
    gateway.sh(&format!("lanegate down {link}"));
    assert_eq!(gateway.sh(&format!("xargs < {file}.ran")), "PreUp PostUp PreDown PostDown");
    assert_eq!(gateway.state(), clean);
    eventually("its files are gone", || !gateway.succeeds(&format!("ls /var/run/wireguard/{link}.*")));
}

fn a_peer_with_rules_may_still_answer_and_open_nothing(variant: Variant) {
    let site =
        Site::new(variant, Extra { peer: &format!("{}\nDeny = 10.1.0.0/24", INITIATING.peer), ..INITIATING });
    let (inside, other, peer) =
        (site.host.udp("10.1.0.2:7000"), site.host.udp("10.1.0.2:7001"), site.remote.udp("10.9.0.2:7000"));
    site.host.ping("10.9.0.2");
    inside.send_to(b"question", "10.9.0.2:7000").unwrap();
    receive(&peer);
    upgrade(&site);
    ["10.1.0.2:7000", "10.1.0.2:7001"].into_iter().for_each(|to| drop(peer.send_to(b"answer", to)));
    assert!(receive(&inside).0 == b"answer" && stays_silent(&other));
}

#[test]
fn a_link_that_is_down_and_a_standby_stay_so() {
    let site = Site::new(Driver::Kernel, Extra { interface: "FailoverAddress = 198.51.100.9", ..INITIATING });
    let Site { gateway, link, .. } = &site;
    upgrade(&site);
    assert_eq!(site.status()["standby"], true);
    site.host.cannot_ping("10.9.0.2");
    gateway.sh(&format!("ip link set {link} down; ip address add 198.51.100.9/24 dev wan"));
    eventually("it is active", || site.status()["standby"] == false);
    upgrade(&site);
    assert!(!gateway.succeeds("ss -Huln | grep :51820"));
    gateway.sh(&format!("ip link set {link} up"));
    site.host.ping("10.9.0.2");
}
