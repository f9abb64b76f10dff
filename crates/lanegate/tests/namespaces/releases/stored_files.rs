//! What a release has left on disk: configuration files, the saved state, and the journal of a crash.

use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use serde_json::Value;

use super::Replay;
use super::recording::{Recording, assert_contains, for_each_release};
use crate::host::wg_quick::mock_resolvconf;
use crate::support::lab::eventually;

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn configuration_files_mean_the_same() {
    for_each_release(|recording| {
        let replay = Replay::new(recording);
        let mut compared = 0;
        // The first folder has files that use every key, and the second those that the release wrote itself.
        for folder in ["input/files", "output/files"] {
            for name in replay.list(folder).iter().filter_map(|file| file.strip_suffix(".conf")) {
                let file = replay
                    .lab
                    .write(&format!("{name}.conf"), recording.read(&format!("{folder}/{name}.conf")));
                for command in ["check", "strip"] {
                    let old = recording.read(&format!("output/files/{name}.{command}"));
                    assert_eq!(
                        replay.gateway.sh(&format!("lanegate {command} {file}")),
                        old.trim(),
                        "{command} {name}"
                    );
                    compared += 1;
                }
            }
        }
        assert_eq!(compared, replay.list("output/files").iter().filter(|it| !it.ends_with(".conf")).count());
    });
}

/// Gives today's gateway the release's saved state, and returns that. What a gateway does with an entry depends on the
/// time since its handshake, so that one field is set to `age_seconds` ago.
fn install_saved_state(replay: &Replay, age_seconds: u64) -> Value {
    let mut state = replay.read_json("output/running/saved-state.json");
    let then = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() - age_seconds;
    for peer in state["peers"].as_array_mut().unwrap() {
        let handshake = &mut peer["last_handshake_unix_seconds"];
        assert!(handshake.is_u64(), "each saved peer of the recording has had a handshake");
        *handshake = then.into();
    }
    let folder = replay.gateway.state_folder();
    std::fs::create_dir_all(&folder).unwrap();
    // The gateway writes no indentation, so a file that it has saved again can be told from this one.
    std::fs::write(folder.join(format!("{}.json", replay.link)), format!("{state:#}")).unwrap();
    state
}

/// Stops the gateway, and returns the state that it has saved.
fn save_again(replay: &Replay) -> Value {
    replay.lanegate("down");
    let text =
        std::fs::read_to_string(replay.gateway.state_folder().join(format!("{}.json", replay.link))).unwrap();
    assert!(!text.contains("\n  "), "the gateway has not saved its state");
    serde_json::from_str(&text).unwrap()
}

#[test]
fn a_recent_saved_state_gives_every_endpoint_and_is_saved_again_whole() {
    for_each_release(|recording| {
        let replay = Replay::new(recording);
        let (mut old, link) = (install_saved_state(&replay, 0), &replay.link);
        let shown =
            replay.gateway.sh(&format!("lanegate up {link}.conf >> log 2>&1; wg show {link} endpoints"));
        let new = save_again(&replay);
        for (index, peer) in old["peers"].as_array_mut().unwrap().iter_mut().enumerate() {
            let line = ["public_key", "endpoint"].map(|field| peer[field].as_str().unwrap()).join("\t");
            assert!(shown.lines().any(|it| it == line), "{line} is not in\n{shown}");
            // The gateway has started a handshake with each of these peers, which moves its own timestamp on.
            let field = "our_timestamp_unix_nanoseconds";
            assert!(new["peers"][index][field].as_u64() >= peer[field].as_u64(), "{new}");
            peer.as_object_mut().unwrap().remove(field);
        }
        assert_contains(&new, &old, "state");
    });
}

/// The first handshake initiation that the release's gateway accepted, from the recorded capture.
fn recorded_initiation(replay: &Replay) -> Vec<u8> {
    let payloads = replay.gateway.sh(&format!(
        "tshark -n -r '{}' -Y 'wg.type == 1 && udp.dstport == 51820 && !frame.comment' -T fields -e udp.payload",
        replay.recording.folder.join("output/running/capture.pcapng").display()
    ));
    hex::decode(payloads.lines().next().unwrap()).unwrap()
}

#[test]
fn an_old_saved_state_keeps_its_timestamps_and_refuses_a_replayed_initiation() {
    for_each_release(|recording| {
        let replay = Replay::new(recording);
        let mut old = install_saved_state(&replay, 24 * 3600);
        replay.lanegate("up");
        replay.gateway.udp("127.0.0.1:0").send_to(&recorded_initiation(&replay), "127.0.0.1:51820").unwrap();
        eventually("the replay is refused", || {
            replay.gateway.status(&replay.link)["drops"]["stale_timestamp"] == 1
        });
        // After so long, an endpoint in the configuration takes the place of the saved one.
        for peer in old["peers"].as_array_mut().unwrap().iter_mut().map(|it| it.as_object_mut().unwrap()) {
            if peer.contains_key("configured_endpoint") {
                peer.retain(|field, _| field != "endpoint" && field != "local_address");
            }
        }
        assert_contains(&save_again(&replay), &old, "state");
    });
}

/// A host on which the release's gateway was killed.
struct Crash {
    replay: Replay,
    name: String,
}

impl Crash {
    fn for_each(recording: &Recording, test: impl Fn(&Self)) {
        for name in Replay::new(recording).list("output/crashes") {
            println!("after the crash {name}");
            let replay = Replay::new(recording);
            mock_resolvconf(&replay.lab, &replay.gateway);
            replay
                .lab
                .write(&format!("{}.conf", replay.link), replay.read(&format!("input/crashes/{name}.conf")));
            test(&Self { replay, name });
        }
    }

    /// Puts the release's journal and all that it lists on the host. Returns the hooks that the crash has skipped.
    fn restore(&self) -> &'static str {
        let Self { replay: replay @ Replay { gateway, link, .. }, name } = self;
        let before = self.host_state();
        gateway.sh(&replay.read(&format!("output/crashes/{name}/leftovers.sh")));
        assert_ne!(self.host_state(), before, "the crash has left nothing");
        let mut journal = replay.read_json(&format!("output/crashes/{name}/journal.json"));
        // A journal holds only for the network namespace that it names.
        journal["namespace"] =
            std::fs::metadata(format!("/var/run/netns/{}", gateway.namespace)).unwrap().ino().into();
        std::fs::create_dir_all("/var/run/wireguard").unwrap();
        std::fs::write(format!("/var/run/wireguard/{link}.journal"), journal.to_string()).unwrap();
        gateway.sh(&format!(": > {link}.conf.ran"));
        if journal["ran_down_hooks"] == true { "" } else { "PreDown\nPostDown\n" }
    }

    fn hooks_run(&self) -> String {
        std::fs::read_to_string(self.replay.lab.path(&format!("{}.conf.ran", self.replay.link))).unwrap()
    }

    /// Sorted lines, without the link indices and the route metrics made from them, which differ from start to start.
    /// Rules have their place in the list instead of their priority, which the kernel derives from the earlier rules.
    fn host_state(&self) -> Vec<String> {
        let gateway = &self.replay.gateway;
        // `state` has most of these settings too, but without the names that tell them apart once they are sorted.
        let more = "cat dns; sysctl net.ipv4.{ip_forward,conf.all.src_valid_mark}
                    sysctl net.ipv6.conf.{all.forwarding,eth0.accept_ra}
                    ip -4 rule | cut -f2 | cat -n; ip -6 rule | cut -f2 | cat -n";
        let state = gateway.state() + "\n" + &gateway.sh(more);
        let is_stable =
            |word: &&str| !word.starts_with("400000") && word.strip_suffix(':').is_none_or(|it| it.len() > 3);
        let mut lines: Vec<_> = state
            .lines()
            .filter(|line| !line.contains(":\tfrom ") && !line.contains(":\tnot from "))
            .map(|line| line.split(' ').filter(is_stable).collect::<Vec<_>>().join(" "))
            .collect();
        lines.sort();
        lines
    }

    #[track_caller]
    fn assert_down_leaves(&self, clean: &[String]) {
        self.replay.lanegate("down");
        assert_eq!(self.host_state(), clean);
        self.replay.gateway.fails(&format!("test -e /var/run/wireguard/{}.journal", self.replay.link));
    }
}

#[test]
fn down_undoes_all_that_a_journal_lists() {
    for_each_release(|recording| {
        Crash::for_each(recording, |crash| {
            let clean = crash.host_state();
            let skipped_hooks = crash.restore();
            crash.assert_down_leaves(&clean);
            if !skipped_hooks.is_empty() {
                assert_eq!(crash.hooks_run(), skipped_hooks);
            }
        });
    });
}

#[test]
fn up_takes_over_from_a_journal_and_ends_as_on_a_clean_host() {
    for_each_release(|recording| {
        Crash::for_each(recording, |crash| {
            let clean = crash.host_state();
            crash.replay.lanegate("up");
            let running = crash.host_state();
            crash.assert_down_leaves(&clean);

            let skipped_hooks = crash.restore();
            crash.replay.lanegate("up");
            assert_eq!(crash.host_state(), running);
            assert_eq!(crash.hooks_run(), format!("{skipped_hooks}PreUp\nPostUp\n"));
            crash.assert_down_leaves(&clean);
        });
    });
}
