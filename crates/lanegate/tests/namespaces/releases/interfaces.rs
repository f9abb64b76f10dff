//! What a program that was written against a release relies on: the command line, the status JSON, the metrics, the
//! control socket and capture files.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use rustix::process::{Signal, kill_process};
use serde_json::Value;

use super::Replay;
use super::recording::{Recording, assert_contains, for_each_release};
use crate::monitoring::metrics::{SCRAPE, ask};
use crate::support::bare::{reply, socket_path};
use crate::support::lab::{LANEGATE, PATIENCE, eventually};

#[track_caller]
fn assert_none_is_gone(old: &BTreeSet<String>, new: &BTreeSet<String>) {
    assert!(!old.is_empty(), "the recording has nothing to compare");
    let (gone, added): (Vec<_>, Vec<_>) = (old.difference(new).collect(), new.difference(old).collect());
    assert!(gone.is_empty(), "gone: {gone:#?}\nadded: {added:#?}");
}

/// Today's gateway, after the traffic that the release's had seen when it was recorded.
fn after_traffic(recording: &Recording) -> Replay {
    let replay = Replay::new(recording);
    replay.lanegate("up");
    replay.run_script("input/running/traffic.sh");
    replay
}

#[test]
fn every_command_and_flag_is_still_accepted() {
    for_each_release(|recording| recording.assert_command_line_is_accepted("lanegate", LANEGATE));
}

#[test]
fn commands_exit_with_the_same_codes() {
    for_each_release(|recording| {
        let replay = Replay::new(recording);
        for line in replay.read("output/exit-codes.txt").lines() {
            let (code, command) = line.split_once(' ').unwrap();
            let status = replay.gateway.run(&format!("{command} >> log 2>&1")).status;
            assert_eq!(status.code(), Some(code.parse().unwrap()), "{command}");
        }
    });
}

/// Each field's path and type, such as `.peers[].rx_bytes: integer`. A field that can be null may have two entries.
fn typed_fields(value: &Value, path: &str) -> BTreeSet<String> {
    let kind = match value {
        Value::Object(fields) => {
            return fields.iter().flat_map(|(key, it)| typed_fields(it, &format!("{path}.{key}"))).collect();
        }
        Value::Array(items) if items.is_empty() => "array",
        Value::Array(items) => {
            return items.iter().flat_map(|it| typed_fields(it, &format!("{path}[]"))).collect();
        }
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "float",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
    };
    BTreeSet::from([format!("{path}: {kind}")])
}

#[test]
fn the_status_has_every_field_with_the_same_type() {
    for_each_release(|recording| {
        let replay = after_traffic(recording);
        let (old, new) =
            (replay.read_json("output/running/status.json"), replay.gateway.status(&replay.link));
        assert_none_is_gone(&typed_fields(&old, ""), &typed_fields(&new, ""));
        for field in ["version", "name", "healthy", "public_key", "listen_port"] {
            assert_eq!(new[field], old[field], "{field}");
        }
    });
}

#[test]
fn the_status_has_every_drop_reason() {
    for_each_release(|recording| {
        let replay = Replay::new(recording);
        replay.lanegate("up");
        let old = replay.read("output/running/drop-reasons.txt").lines().map(str::to_owned).collect();
        let new = replay.gateway.status(&replay.link)["drops"].as_object().unwrap().keys().cloned().collect();
        assert_none_is_gone(&old, &new);
    });
}

#[test]
fn the_status_command_prints_all_that_a_releases_gateway_sends() {
    for_each_release(|recording| {
        let replay = Replay::new(recording);
        let recorded = replay.read("output/running/status.reply");
        let sent: Value = serde_json::from_str(recorded.split_once("\n\n").unwrap().1).unwrap();
        std::fs::create_dir_all("/var/run/wireguard").unwrap();
        let listener = UnixListener::bind(socket_path(&replay.link)).unwrap();
        // Stands in for that gateway until a client says `end`. Another test's `wg` may connect and say nothing.
        let gateway = std::thread::spawn(move || {
            for mut client in listener.incoming().map(Result::unwrap) {
                match reply(&client).as_str() {
                    "" => continue,
                    "end" => return,
                    request => assert_eq!(request, "status=1"),
                }
                client.write_all(recorded.as_bytes()).unwrap();
            }
        });
        assert_contains(&replay.gateway.status(&replay.link), &sent, "status");
        let text = replay.gateway.sh(&format!("lanegate status {}", replay.link));
        for name in sent["peers"].as_array().unwrap().iter().filter_map(|peer| peer["name"].as_str()) {
            assert!(text.contains(name), "{name} is not in\n{text}");
        }
        UnixStream::connect(socket_path(&replay.link)).unwrap().write_all(b"end\n\n").unwrap();
        gateway.join().unwrap();
    });
}

/// The `# TYPE` lines of a metrics page, and each series with its labels but without its value.
fn types_and_series(page: &str) -> BTreeSet<String> {
    let types = page.lines().filter(|line| line.starts_with("# TYPE "));
    let samples = page.lines().filter(|line| !line.starts_with('#'));
    types.chain(samples.map(|line| line.rsplit_once(' ').unwrap().0)).map(str::to_owned).collect()
}

#[test]
fn every_metric_has_the_same_type_and_labels() {
    for_each_release(|recording| {
        let replay = Replay::new(recording);
        replay.lanegate("up");
        let label = |version: &str| format!("version=\"{version}\"");
        let old = replay.read("output/running/metrics.txt");
        let old = old.replace(&label(&recording.version), &label(env!("CARGO_PKG_VERSION")));
        let response = ask(&replay.gateway, "127.0.0.1:9586", SCRAPE);
        let (_, new) = response.split_once("\r\n\r\n").expect("the gateway serves metrics");
        assert_none_is_gone(&types_and_series(&old), &types_and_series(new));
    });
}

/// The lines of a reply to `get`, each after the key of its peer. Of counters and times only "zero or not" is kept.
fn settings(reply: &str) -> BTreeSet<String> {
    let (mut peer, mut settings) = ("", BTreeSet::new());
    for (key, value) in reply.lines().filter_map(|line| line.split_once('=')) {
        peer = if key == "public_key" {
            value
        } else if key == "errno" {
            ""
        } else {
            peer
        };
        let varies = key.ends_with("_bytes") || key.starts_with("last_handshake_time");
        let value = if varies && value.parse::<u64>().unwrap() > 0 { "positive" } else { value };
        settings.insert(format!("{peer} {key}={value}"));
    }
    settings
}

#[test]
fn the_control_socket_gives_the_same_replies() {
    for_each_release(|recording| {
        let replay = after_traffic(recording);
        let old_and_new = |request: &str| {
            let (mut stream, mut new) =
                (UnixStream::connect(socket_path(&replay.link)).unwrap(), String::new());
            stream.set_read_timeout(Some(PATIENCE)).unwrap();
            write!(stream, "{request}=1\n\n").and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
            stream.read_to_string(&mut new).unwrap();
            [replay.read(&format!("output/running/{request}.reply")), new]
        };
        let [old, new] = old_and_new("get").map(|reply| settings(&reply));
        assert_none_is_gone(&old, &new);
        let [old, new] = old_and_new("status").map(|reply| {
            let (head, json) = reply.split_once("\n\n").unwrap();
            let mut parts = typed_fields(&serde_json::from_str(json).unwrap(), "");
            parts.insert(head.to_owned());
            parts
        });
        assert_none_is_gone(&old, &new);
        for request in ["reload", "down"] {
            let [old, new] = old_and_new(request);
            assert_eq!(new, old, "{request}");
        }
    });
}

/// Each kind of packet in a capture, as tshark reads it. It leaves out the inner IPv6 that kernels send by themselves.
fn kinds_of_packet(replay: &Replay, file: &Path) -> BTreeSet<String> {
    let fields = "frame.{interface_id,interface_name,encap_type,packet_flags_direction,comment} \
                  ip.dst ipv6.dst icmp.type wg.type";
    let script = format!(
        "tshark -n -r '{}' -Y 'not icmpv6' -T fields -E separator=, $(printf -- '-e %s ' {fields})",
        file.display()
    );
    replay.gateway.sh(&script).lines().map(str::to_owned).collect()
}

#[test]
fn a_capture_shows_the_same_traffic_in_the_same_way() {
    for_each_release(|recording| {
        let replay = Replay::new(recording);
        let lab = &replay.lab;
        replay.lanegate("up");
        let capture =
            lab.spawn(&replay.gateway, &format!("lanegate capture {} --write packets", replay.link));
        eventually("the capture starts", || lab.log().contains("capturing on"));
        replay.run_script("input/running/traffic.sh");
        kill_process(capture, Signal::TERM).unwrap();
        assert_eq!(lab.wait(capture), Some(0));
        let old = kinds_of_packet(&replay, &recording.folder.join("output/running/capture.pcapng"));
        assert_none_is_gone(&old, &kinds_of_packet(&replay, &lab.path("packets")));
    });
}
