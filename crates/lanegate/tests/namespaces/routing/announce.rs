//! One node's service address and `AnnounceTable`.

use std::time::{Instant, SystemTime, UNIX_EPOCH};

use rustix::process::{Signal, kill_process};

use crate::support::hub::{Hub, SERVER};
use crate::support::lab::{Keys, eventually};
use crate::support::traffic::BEFORE_THE_PEER_NOTICES;
use crate::support::variant::{Driver, Variant, on_each_driver};

const SERVICE: &str = "192.0.2.100";
const LINES: &str = "ServiceAddress = 192.0.2.100, 2001:db8:100::1\nAnnounceTable = 100\nNAT = wan";

on_each_driver!(the_table_follows_the_node_and_its_peers);

/// Only alice has the service address as her endpoint, and neither client has sent anything yet.
fn node(variant: impl Into<Variant>) -> Hub {
    let hub = Hub::before_up(variant, LINES, "");
    hub.internet.sh(&format!("ip route add {SERVICE} via 198.51.100.1"));
    hub.alice.sh(&format!(
        "wg set {} peer {} endpoint {SERVICE}:51820",
        hub.lab.link("a"),
        hub.gateway_keys.public
    ));
    hub
}

/// Each route's destination and metric.
fn routes(hub: &Hub) -> Vec<(String, u64)> {
    let listed = hub.gateway.sh("for v in 4 6; do ip -$v route show table 100 2>/dev/null || true; done");
    let metric =
        |line: &str| line.split_once("metric ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
    listed.lines().map(|line| (line.split(' ').next().unwrap().to_owned(), metric(line))).collect()
}

#[track_caller]
fn await_routes(hub: &Hub, wanted: &[&str]) {
    eventually(&format!("the table has {wanted:?}"), || {
        routes(hub).iter().map(|(prefix, _)| prefix).eq(wanted)
    });
}

fn the_table_follows_the_node_and_its_peers(variant: Variant) {
    let hub = node(variant);
    let Hub { gateway, internet, alice, link, lab, config, .. } = &hub;
    let before = gateway.state();
    lab.up(gateway, link, config);
    await_routes(&hub, &[SERVICE, "2001:db8:100::1"]);

    let from_own_address = internet.count_arrivals("eth0", "ip saddr 198.51.100.1 udp sport 51820");
    alice.exchange_file(internet, SERVER[0], 1 << 20);
    let all = ["10.9.0.2", SERVICE, "2001:db8:100::1", "fd09::2"];
    await_routes(&hub, &all);
    let (announced, now) = (routes(&hub), SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs());
    assert!((now - 120..=now).contains(&(u64::from(u32::MAX) - announced[0].1)), "{announced:?}");
    let rows = gateway.status(link)["ports"].as_array().unwrap().clone();
    let by_socket =
        rows.iter().find(|row| row["name"] == "udp").map_or(0, |row| row["rx_packets"].as_u64().unwrap());
    assert_eq!(by_socket > 0, variant.driver == Driver::Kernel, "ports take the service address");

    gateway.sh(&format!("lanegate drain {link}; lanegate upgrade {link}"));
    alice.ping(SERVER[0]);
    assert_eq!(routes(&hub), [announced[0].clone(), announced[3].clone()]);
    assert!(gateway.sh(&format!("lanegate status {link}")).contains("healthy, drained"));
    gateway.sh(&format!("lanegate resume {link}"));
    assert_eq!(routes(&hub), announced);

    gateway.sh("ip route flush table 100");
    await_routes(&hub, &all);
    gateway.sh(&format!("wg set {link} peer {} allowed-ips 10.9.0.2,10.8.0.0/24", hub.alice_keys.public));
    await_routes(&hub, &["10.8.0.0/24", "10.9.0.2", SERVICE, "2001:db8:100::1"]);
    internet.sh("ip link set eth0 down");
    await_routes(&hub, &["10.8.0.0/24", "10.9.0.2"]);
    gateway.sh(&format!("wg set {link} peer {} remove", hub.alice_keys.public));
    internet.sh("ip link set eth0 up");
    await_routes(&hub, &[SERVICE, "2001:db8:100::1"]);
    assert_eq!(from_own_address(), 0);

    kill_process(gateway.processes("lanegate up")[0], Signal::KILL).unwrap();
    await_routes(&hub, &[]);
    gateway.sh(&format!("lanegate down {link}"));
    eventually("the host is as before", || gateway.state() == before);
}

#[test]
fn a_client_from_another_nodes_saved_state_is_called_when_its_data_arrives() {
    let hub = node(Driver::Kernel);
    let Hub { gateway, internet, alice, link, lab, config, .. } = &hub;
    lab.up(gateway, link, config);
    alice.ping(SERVER[0]);
    // Alice's keepalives are blocked, as they would start the handshake early.
    internet.sh(&format!("ip route replace blackhole {SERVICE}"));
    let folder = gateway.state_folder().display().to_string();
    gateway.sh(&format!(
        "lanegate down {link}; cd {folder}; mkdir {link}.nodes; mv {link}.json {link}.nodes/other.json"
    ));
    let stranger = format!(r#"{{"version":1,"public_key":"{}","peers":[]}}"#, Keys::new().public);
    gateway
        .sh(&format!("cd {folder}/{link}.nodes; echo '{stranger}' > stranger.json; echo '[' > damaged.json"));

    let initiations = internet.count_arrivals("eth0", "udp sport 51820 @th,64,8 1");
    lab.up(gateway, link, config);
    eventually("the files are read", || {
        ["another PrivateKey", "damaged.json"].iter().all(|it| lab.log().contains(it))
    });
    gateway.cannot_ping("10.9.0.2");
    assert_eq!(initiations(), 0);
    internet.sh(&format!("ip route replace {SERVICE} via 198.51.100.1"));
    assert!(alice.time_to_resume(SERVER[0], Instant::now()) < BEFORE_THE_PEER_NOTICES);
    assert!(initiations() > 0);
}

#[test]
fn a_gateway_that_announces_no_address_cannot_be_drained() {
    let hub = Hub::new(Driver::Kernel, "AnnounceTable = 100", "");
    assert!(hub.gateway.fails(&format!("lanegate drain {}", hub.link)).contains("needs ServiceAddress"));
    await_routes(&hub, &["10.9.0.2", "10.9.0.3", "fd09::2", "fd09::3"]);
}
