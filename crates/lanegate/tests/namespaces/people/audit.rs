//! The audit log answers the questions of the remote-access guide, with the guide's own commands.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::{Value, json};

use super::{audit_line, audit_records, json_lines, time_in};
use crate::support::how_to::blocks;
use crate::support::hub::{Hub, SERVER};
use crate::support::lab::{Host, Keys, eventually, tool};
use crate::support::traffic::receive;
use crate::support::variant::{Driver, Variant, on_each_driver};

on_each_driver!(it_answers_across_an_upgrade_and_a_restart, a_mapping_is_never_put_down_to_the_next_peer);

const HOUR: Duration = Duration::from_secs(3600);

/// A hub with a log, whose clients are called alice and bob. They are silent unless a test makes them send.
fn audited_hub(variant: impl Into<Variant>) -> Hub {
    let mut hub = Hub::before_up(variant, "NAT = wan\nAuditFlows = on", "Name = alice");
    hub.config += &format!("Name = bob\n[Interface]\n{}", audit_line(&hub.lab));
    hub.lab.up(&hub.gateway, &hub.link, &hub.config);
    hub
}

impl Hub {
    /// Runs the guide's command that contains `marker`, with other values in the place of the guide's.
    fn ask_log(&self, marker: &str, values: &[(&str, &str)]) -> Vec<Value> {
        let blocks = blocks("remote-access", "sh");
        let script = ["audit() {", marker]
            .map(|text| blocks.iter().find(|it| it.contains(text)).unwrap().clone())
            .concat();
        let script = script.replace("/var/log/lanegate/wg0.jsonl", "logs/audit.jsonl");
        json_lines(
            &self.gateway.sh(&values.iter().fold(script, |script, (old, new)| script.replace(old, new))),
        )
    }

    fn connected_at(&self, time: &str) -> Vec<String> {
        let mut all = self.ask_log("{peer, endpoint}", &[("2027-01-05T14:30", time)]);
        all.sort_by_key(Value::to_string);
        let show =
            |it: &Value| format!("{} {}", it["peer"].as_str().unwrap(), it["endpoint"].as_str().unwrap());
        all.iter().map(show).collect()
    }

    fn holders_at(&self, time: &str, outside: SocketAddr) -> Vec<Value> {
        let values = [("2027-01-05T14:30", time), ("198.51.100.1:40123", &outside.to_string())];
        self.ask_log("--arg outside", &values).into_iter().map(|mut it| it["peer"].take()).collect()
    }

    /// Alice's bytes in these hours, received and sent.
    fn logged_bytes(&self, from: &str, until: &str) -> [u64; 2] {
        let all = self.ask_log("--arg until", &[("2027-01-04", from), ("2027-01-11", until)]);
        bytes_of(
            all.iter().find(|it| it["peer"] == "alice").unwrap_or(&json!({"rx_bytes": 0, "tx_bytes": 0})),
        )
    }

    fn counted_bytes(&self) -> [u64; 2] {
        bytes_of(&self.gateway.status(&self.link)["peers"][0])
    }

    fn await_record(&self, what: &str, count: usize, is_it: impl Fn(&Value) -> bool) {
        eventually(what, || audit_records(&self.lab).iter().filter(|it| is_it(it)).count() >= count);
    }

    /// Sends a datagram from this port of a client, and returns the source that the server sees.
    fn open_flow(&self, client: &Host, port: u16) -> SocketAddr {
        let server = self.internet.udp(&format!("{}:7000", SERVER[0]));
        client.udp(&format!("0.0.0.0:{port}")).send_to(b"hello", (SERVER[0], 7000)).unwrap();
        receive(&server).1
    }
}

fn bytes_of(object: &Value) -> [u64; 2] {
    ["rx_bytes", "tx_bytes"].map(|field| object[field].as_u64().unwrap())
}

/// The present time by a clock that is so far ahead. Nothing else happens within the same millisecond.
fn moment(ahead: Duration) -> String {
    std::thread::sleep(Duration::from_millis(5));
    let time = time_in(ahead);
    std::thread::sleep(Duration::from_millis(5));
    time
}

fn it_answers_across_an_upgrade_and_a_restart(variant: Variant) {
    let hub @ Hub { gateway, internet, alice, bob, link, lab, .. } = &audited_hub(variant);
    let before_anyone = moment(Duration::ZERO);
    alice.sh(&format!("wg set {} listen-port 1111", lab.link("a")));
    bob.sh(&format!("wg set {} listen-port 2222", lab.link("b")));
    let alices_port = hub.open_flow(alice, 20_123);
    alice.exchange_file(internet, SERVER[0], 200_000);
    hub.await_record("Alice is logged", 1, |it| it["event"] == "connect");
    let with_alice = moment(Duration::ZERO);

    gateway.sh(&format!("lanegate upgrade {link}"));
    let bobs_port = hub.open_flow(bob, 20_200);
    alice.sh(&format!("wg set {} listen-port 3333", lab.link("a")));
    alice.exchange_file(internet, SERVER[0], 100_000);
    hub.await_record("both are logged", 3, |it| it["event"] == "connect" || it["event"] == "roam");
    let with_both = moment(Duration::ZERO);
    // logrotate runs as the package sets it up.
    let rules = include_str!("../../../../../packaging/lanegate.logrotate");
    lab.write("rotation", rules.replace("/var/log/lanegate", lab.path("logs").to_str().unwrap()));
    gateway.sh(&format!(
        "{} --force --state /dev/null rotation; test -s logs/audit.jsonl.1",
        tool("logrotate").display()
    ));

    // A keepalive may pass at any time, so the totals are held between the counters before and after.
    let (least, later) = (hub.counted_bytes(), 2 * HOUR);
    lab.step_clock(later);
    let logged = || hub.logged_bytes("2000", &time_in(later)[..13]);
    let is_at_most = |low: [u64; 2], high: [u64; 2]| low[0] <= high[0] && low[1] <= high[1];
    eventually("the hour's totals are written", || is_at_most(least, logged()));
    let (first_hour, most) = (logged(), hub.counted_bytes());
    assert!(least[0] > 300_000 && is_at_most(first_hour, most), "{least:?} {first_hour:?} {most:?}");

    alice.exchange_file(internet, SERVER[0], 50_000);
    hub.peer("disable", "alice");
    let counted_before_restart = hub.counted_bytes();
    hub.await_record("her port is logged as free", 1, |it| {
        it["event"] == "nat_end" && it["outside"] == json!(alices_port)
    });
    hub.await_record("her connection has ended", 1, |it| it["event"] == "disconnect");
    let without_alice = moment(later);
    gateway.sh(&format!("lanegate restart {}", hub.file()));
    hub.peer("enable", "alice");
    alice.sh(&format!("wg showconf {0} > alice; wg setconf {0} alice", lab.link("a")));
    alice.exchange_file(internet, SERVER[0], 70_000);
    bob.ping(SERVER[0]);
    hub.await_record("both are back", 2, |it| it["event"] == "connect");
    let after_restart = moment(later);
    hub.peer("disable", "alice");
    let counted_since = hub.counted_bytes();
    gateway.sh(&format!("lanegate down {link}"));

    let [alice_first, alice_later, bob] =
        ["alice 192.0.2.2:1111", "alice 192.0.2.2:3333", "bob 192.0.2.6:2222"];
    for (time, connected, holders) in [
        (&before_anyone, &[][..], [None, None]),
        (&with_alice, &[alice_first], [Some("alice"), None]),
        (&with_both, &[alice_later, bob], [Some("alice"), Some("bob")]),
        (&without_alice, &[bob], [None, Some("bob")]),
        // The kernel's flows outlast a restart.
        (&after_restart, &[alice_later, bob], [None, (variant.driver == Driver::Kernel).then_some("bob")]),
        (&moment(later), &[], [None, None]),
    ] {
        assert_eq!(hub.connected_at(time), connected, "at {time}");
        for (port, holder) in [alices_port, bobs_port].into_iter().zip(holders) {
            assert_eq!(hub.holders_at(time, port), holder.as_slice(), "{port} at {time}");
        }
    }
    let counted = [0, 1].map(|direction| counted_before_restart[direction] + counted_since[direction]);
    assert_eq!(hub.logged_bytes("2000", "3000"), counted);
    let records = audit_records(lab);
    let ends: Vec<_> =
        records.iter().filter(|it| it["event"] == "disconnect" && it["peer"] == "alice").collect();
    assert_eq!(
        ends.iter().map(|it| bytes_of(it)).collect::<Vec<_>>(),
        [counted_before_restart, counted_since]
    );
    assert!(ends[0]["cause"] == "disabled" && ends[0]["duration_seconds"].as_u64() >= Some(later.as_secs()));
}

fn a_mapping_is_never_put_down_to_the_next_peer(variant: Variant) {
    let hub @ Hub { gateway, alice, link, lab, .. } = &audited_hub(variant);
    alice.ping(SERVER[0]);
    // She opens a flow every millisecond while another peer takes her place, with her address and her tunnel.
    let ping = lab.spawn(
        alice,
        &format!("bash -c 'for _ in $(seq 9999); do echo > /dev/udp/{}/9; sleep 0.001; done'", SERVER[0]),
    );
    hub.await_record("her flows are logged", 20, |it| it["event"] == "nat_start");
    let (old, new) = (&hub.alice_keys.public, Keys::new().public);
    gateway.sh(&format!("wg set {link} peer {old} remove peer {new} allowed-ips 10.9.0.2/32"));
    rustix::process::kill_process(ping, rustix::process::Signal::KILL).unwrap();
    let count = |event: &str| audit_records(lab).iter().filter(|it| it["event"] == event).count();
    eventually("each mapping has ended", || count("nat_start") == count("nat_end"));
    assert!(hub.flows("").is_empty());
    gateway.sh(&format!("lanegate down {link}"));
    let records = audit_records(lab);
    assert_eq!(records.iter().find(|it| it["event"] == "nat_start" && it["peer"] != "alice"), None);
}

#[test]
fn it_names_who_changed_what_and_holds_no_secret() {
    let hub @ Hub { gateway, link, lab, .. } = &audited_hub(Driver::Kernel);
    let (file, stranger) = (hub.file(), Keys::new());
    // A session of the machine's own may have set the login user already, and that counts before sudo's.
    let uid: u32 = gateway.sh("cat /proc/self/loginuid || echo 4294967295").parse().unwrap();
    let uid = if uid == u32::MAX { 1 } else { uid };
    let client_file = gateway.sh(&format!(
        "export SUDO_UID=1; echo {} > secret
         lanegate peer add {file} 'car\"l' --permit '10.1.0.5 tcp 22' --expires 2999-01-01
         lanegate peer set {file} 'car\"l' --rate-limit 1mbit --dns 10.1.0.53
         wg set {link} peer {} preshared-key secret allowed-ips 10.9.0.3/32
         wg showconf {link} > running; wg setconf {link} running
         sed -i 's/^NAT = wan/Deny = 10.2.0.0\\/16/; /AuditFlows/d' {file}; lanegate reload {link}
         lanegate down {link}; lanegate peer remove {file} alice",
        stranger.private, stranger.public
    ));
    let records = audit_records(lab);
    let summary = |it: &Value| {
        assert!(it["version"] == 1 && it["gateway"] == link.as_str());
        assert!(it["by"].is_null() || it["by"]["uid"] == uid && it["by"]["user"].is_string(), "{it}");
        let peer = it["peer"].as_str().map(|name| name.replace(&stranger.public, "stranger"));
        json!([it["event"], peer, it["by"]["via"], it["changed"]])
            .to_string()
            .replace("null", "")
            .replace('"', "")
    };
    let expected = [
        "[start,,,]",
        "[peer_loaded,alice,,]",
        "[peer_loaded,bob,,]",
        "[peer_added,car\\l,peer,]",
        "[peer_changed,car\\l,peer,[rate_limit_bits_per_second]]",
        "[peer_changed,bob,wg,[allowed_ips]]",
        "[peer_added,stranger,wg,]",
    ];
    let summaries: Vec<_> = records.iter().map(summary).collect();
    assert_eq!(summaries[..7], expected);
    let mut of_reload = summaries[7..11].to_vec();
    of_reload.sort();
    let expected = [
        "[peer_changed,alice,reload,[deny]]",
        "[peer_changed,bob,reload,[allowed_ips,deny]]",
        "[peer_changed,car\\l,reload,[deny]]",
        "[peer_removed,stranger,reload,]",
    ];
    assert_eq!(of_reload, expected);
    assert_eq!(summaries[11..], ["[stop,,,]", "[peer_removed,alice,peer,]"]);
    assert_eq!(
        [&records[3]["permit"][0], &records[3]["expires"]],
        ["10.1.0.5/32 tcp 22", "2999-01-02T00:00:00Z"]
    );

    let (text, is_secret) = (gateway.sh("cat logs/audit.jsonl"), |line: &&str| line.starts_with("Pr"));
    let printed = client_file.lines().filter(is_secret).map(|line| line.split_once(" = ").unwrap().1);
    let secrets: Vec<_> = printed.chain([stranger.private.as_str(), &hub.gateway_keys.private]).collect();
    assert!(secrets.len() == 4 && secrets.iter().all(|secret| !text.contains(secret)));
    assert_eq!(gateway.sh("stat -c %a logs logs/audit.jsonl | xargs"), "700 600");
}

#[test]
fn a_reload_starts_moves_and_stops_the_log() {
    let hub = Hub::new(Driver::Xdp, "NAT = wan", "Name = alice");
    let (with_log, outside) = (
        format!("{}[Interface]\nAuditFlows = on\n{}", hub.config, audit_line(&hub.lab)),
        hub.open_flow(&hub.alice, 5000),
    );
    hub.lab.write(&hub.file(), with_log.replace("logs/audit.jsonl", &format!("{}/audit.jsonl", hub.file())));
    for command in ["reload", "restart"] {
        let said = hub.gateway.fails(&format!("lanegate {command} {}", hub.file()));
        assert!(said.contains("the AuditLog"), "{said}");
    }
    hub.reload(&with_log);
    let with_both = moment(Duration::ZERO);
    hub.reload(&with_log.replace("audit.jsonl", "other.jsonl"));
    assert_eq!(hub.connected_at(&with_both).len(), 2);
    assert_eq!(hub.holders_at(&with_both, outside), ["alice"]);
    // A new range of ports ends every mapping.
    hub.reload(&(with_log.replace("audit.jsonl", "other.jsonl") + "NATPorts = 2000-3000\n"));
    hub.reload(&hub.config);
    let events = hub.gateway.sh("jq -r .event logs/other.jsonl | grep -v totals | sort | uniq -c | xargs");
    assert_eq!(events, "2 connect 2 disconnect 1 nat_end 1 nat_start 2 peer_loaded 1 start 1 stop");
}

#[test]
fn a_crash_of_the_packet_process_ends_each_connection_and_counts_its_totals_as_lost() {
    let hub @ Hub { gateway, lab, .. } = &audited_hub(Driver::Kernel);
    hub.alice.ping("10.9.0.1");
    hub.await_record("alice is connected", 1, |it| it["event"] == "connect");
    gateway.sh(&format!("kill -9 {}", gateway.processes("--packet-process")[0]));
    hub.await_record("the gateway stops", 1, |it| it["event"] == "stop");
    let records = audit_records(lab);
    let field = |event: &str, name: &str| -> Vec<_> {
        records.iter().filter(|it| it["event"] == event).map(|it| it[name].clone()).collect()
    };
    assert_eq!(field("disconnect", "cause"), ["crash"]);
    assert_eq!(field("lost", "records"), [1]);
}
