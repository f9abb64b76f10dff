//! One peer from its first day to its last.

use std::net::{TcpStream, UdpSocket};
use std::time::Duration;

use serde_json::json;

use super::{DAY, time_in};
use crate::support::health::Drops;
use crate::support::hub::{Hub, SERVER};
use crate::support::lab::{Keys, PATIENCE, eventually};
use crate::support::traffic::{receive, stays_silent};
use crate::support::variant::{Driver, Variant, on_each_driver};

on_each_driver!(from_hiring_to_expiry, relay_never_keeps_clients_apart);

/// Carl works from Bob's machine, and may reach one UDP port of the server.
struct Carl<'a> {
    hub: &'a Hub,
    socket: UdpSocket,
    service: UdpSocket,
}

impl Carl<'_> {
    fn status(&self) -> serde_json::Value {
        self.hub.gateway.status(&format!("{} --peer carl", self.hub.link))["peers"][0].take()
    }

    #[track_caller]
    fn assert_reaches_only_his_service(&self) {
        let Hub { internet, bob, .. } = self.hub;
        eventually("Carl is connected", || self.status()["connected"] == true);
        while !stays_silent(&self.service) {}
        self.socket.send_to(b"hello", (SERVER[0], 7000)).unwrap();
        let (_, outside) = receive(&self.service);
        self.service.send_to(b"welcome", outside).unwrap();
        assert_eq!(receive(&self.socket).0, b"welcome");
        let flows = self.hub.flows("--peer carl");
        let expected = json!({
            "peer": "carl", "public_key": self.status()["public_key"], "protocol": "udp", "inside": "10.9.0.3:5000",
            "outside": outside.to_string(), "remote": "203.0.113.9:7000",
        });
        assert_eq!(flows, [expected]);

        let other_port = internet.listen((SERVER[0], 0)).local_addr().unwrap();
        let refusal = bob.enter(|| TcpStream::connect_timeout(&other_port, PATIENCE)).unwrap_err();
        assert_eq!(refusal.kind(), std::io::ErrorKind::HostUnreachable);
        bob.cannot_ping("10.9.0.1");
    }

    #[track_caller]
    fn assert_is_cut_off(&self, state: &str) {
        let (status, Hub { gateway, link, .. }) = (self.status(), self.hub);
        assert_eq!((&status["state"], &status["connected"]), (&json!(state), &json!(false)));
        assert!(self.hub.flows("--peer carl").is_empty());
        eventually("his port is free", || gateway.status(link)["nat_ports_used"] == 0);
        self.socket.send_to(b"hello", (SERVER[0], 7000)).unwrap();
        assert!(stays_silent(&self.service));
    }

    /// His client begins a new handshake, which the gateway refuses.
    fn assert_cannot_come_back(&self, client_file: &serde_json::Value) {
        let refusals = || self.status()["drops"]["peer_disabled"].as_u64().unwrap_or(0);
        let before = refusals();
        self.hub.use_client_file(&self.hub.bob, "b", client_file);
        eventually("his handshake is refused", || refusals() > before);
    }
}

fn from_hiring_to_expiry(variant: Variant) {
    let hub @ Hub { gateway, internet, bob, link, lab, .. } = &Hub::new(variant, "NAT = wan", "");
    let bobs_key = hub.peer("list", "")["peers"][1]["public_key"].take();
    hub.peer("remove", &bobs_key.to_string());
    let friday = &time_in(3 * DAY)[..10];
    let arguments =
        format!("carl --permit '{} udp 7000' --expires {friday} --endpoint 198.51.100.1", SERVER[0]);
    let mut added = hub.peer("add", &arguments)["peers"][0].take();
    hub.use_client_file(bob, "b", &added["client_file"]);
    let carl =
        Carl { hub, socket: bob.udp("10.9.0.3:5000"), service: internet.udp(&format!("{}:7000", SERVER[0])) };
    carl.assert_reaches_only_his_service();

    let mut rotated = hub.peer("rotate", "carl")["peers"][0].take();
    assert!(hub.flows("").is_empty());
    carl.socket.send_to(b"with the old key", (SERVER[0], 7000)).unwrap();
    assert!(stays_silent(&carl.service));
    let client_file = rotated["client_file"].take();
    assert_ne!(added["public_key"].take(), rotated["public_key"].take());
    added["client_file"].take();
    assert_eq!(rotated, added);
    hub.use_client_file(bob, "b", &client_file);
    carl.assert_reaches_only_his_service();

    hub.peer("disable", "carl");
    carl.assert_is_cut_off("disabled");
    let key = carl.status()["public_key"].take();
    gateway.sh(&format!(
        "wg showconf {link} > running; wg set {link} peer {key} remove; wg syncconf {link} running"
    ));
    carl.assert_cannot_come_back(&client_file);
    gateway.sh(&format!("lanegate restart {}", hub.file()));
    carl.assert_cannot_come_back(&client_file);
    carl.assert_is_cut_off("disabled");

    hub.peer("enable", "carl");
    hub.use_client_file(bob, "b", &client_file);
    carl.assert_reaches_only_his_service();

    lab.step_clock(2 * DAY);
    gateway.sh(&format!("lanegate upgrade {link}"));
    assert_eq!(carl.status()["connected"], true);
    lab.step_clock(4 * DAY);
    eventually("he has expired", || carl.status()["state"] == "expired");
    carl.assert_is_cut_off("expired");
    gateway.sh(&format!("lanegate upgrade {link}; lanegate restart {}", hub.file()));
    carl.assert_cannot_come_back(&client_file);
    carl.assert_is_cut_off("expired");
    assert_eq!(hub.peer("list", "")["peers"][1]["state"], "expired");

    // A clock that was wrong locks no one out for good.
    lab.step_clock(Duration::ZERO);
    eventually("he may connect again", || carl.status()["state"] == "enabled");
}

#[test]
fn a_peer_expires_as_time_passes() {
    let hub = Hub::new(Driver::Kernel, "", "Name = alice");
    let ends = jiff::Timestamp::from_second(jiff::Timestamp::now().as_second() + 3).unwrap();
    hub.peer("set", &format!("alice --expires {ends}"));
    eventually("her pings end", || !hub.alice.succeeds("ping -n -c 1 -w 3 10.9.0.1"));
    assert!(jiff::Timestamp::now() > ends);
    assert_eq!(hub.gateway.status(&hub.link)["peers"][0]["state"], "expired");
    hub.bob.ping("10.9.0.1");
    // The gateway calls her, so she need not notice first that her session is gone.
    hub.peer("set", "alice --clear expires");
    eventually("she is back", || hub.gateway.status(&hub.link)["peers"][0]["connected"] == true);
}

fn relay_never_keeps_clients_apart(variant: Variant) {
    let hub = Hub::new(variant, "NAT = wan\nRelay = never", "Permit = 0.0.0.0/0, ::/0");
    for (bob, gateway, server) in [("10.9.0.3", "10.9.0.1", SERVER[0]), ("fd09::3", "fd09::1", SERVER[1])] {
        [gateway, server].iter().for_each(|address| hub.alice.ping(address));
        hub.alice.cannot_ping(bob);
    }
    Drops(&hub.gateway, &hub.link).await_exactly("relay_off", 4);
    let link_local = hub.config.replace("10.9.0.3,", "10.9.0.3,169.254.0.3,");
    hub.reload(&link_local);
    let (link, key) = (hub.lab.link("a"), &hub.gateway_keys.public);
    hub.alice
        .sh(&format!("wg set {link} peer {key} allowed-ips 0.0.0.0/0; ip route add 169.254.0.3 dev {link}"));
    hub.alice.cannot_ping("169.254.0.3");
    Drops(&hub.gateway, &hub.link).await_exactly("relay_off", 6);
    if variant.driver == Driver::Kernel {
        hub.reload(&hub.config.replace("Relay = never", "Relay = off"));
        hub.alice.ping("10.9.0.3");
    }
}

#[test]
fn a_disabled_peer_keeps_its_prefixes_through_strip_syncconf_and_save_config() {
    let (site, wide) = (Keys::new().public, Keys::new().public);
    let hub = Hub::before_up(
        Driver::Kernel,
        "SaveConfig = true",
        "Name = alice\nDeny = 10.1.0.0/16\nExpires = 2999-01-01",
    );
    let (Hub { gateway, link, .. }, file) = (&hub, hub.file());
    let more = format!(
        "[Peer]\n# Name = site\nPublicKey = {site}\nAllowedIPs = 10.9.0.4, 10.2.0.0/24\nEndpoint = 198.51.100.2:9\n\
         PersistentKeepalive = 1\nDisabled = on\n[Peer]\nPublicKey = {wide}\nAllowedIPs = 10.2.0.0/16\n"
    );
    let datagrams = hub.internet.count_arrivals("eth0", "udp dport 9");
    hub.lab.up(gateway, link, &(hub.config.clone() + &more));
    gateway.cannot_ping("10.2.0.1");
    Drops(gateway, link).await_exactly("peer_disabled", 2);
    assert_eq!(
        gateway.status(&format!("{link} --peer site"))["peers"][0]["drops"],
        json!({"peer_disabled": 2})
    );
    assert_eq!(datagrams(), 0);

    let warnings = gateway.sh(&format!("lanegate strip {file} 2>&1 > stripped.conf"));
    assert!(warnings.contains("peer site is disabled, and so left out"), "{warnings}");
    assert!(warnings.contains("peer alice is no longer restricted by Deny, Expires"), "{warnings}");
    gateway.sh(&format!("wg-quick strip ./stripped.conf > stock; wg syncconf {link} stock"));
    assert!(!gateway.sh(&format!("wg show {link} peers")).contains(&site));
    gateway.sh(&format!("lanegate down {file}"));
    let saved = hub.peer("list", "")["peers"][3].take();
    assert_eq!([&saved["name"], &saved["state"], &saved["addresses"][0]], ["site", "disabled", "10.9.0.4"]);
    assert_eq!(hub.peer("add", "next")["peers"][0]["addresses"][0], "10.9.0.5");
}
