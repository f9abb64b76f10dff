//! Our two promises: a program written against a release works with every later one, and what a release has stored
//! opens whole in every later one. Each test runs once for each folder of `tests/releases`.

mod interfaces;
mod old_gateway;
#[path = "../../releases/recording.rs"]
mod recording;
mod stored_files;

use serde_json::Value;

use self::recording::Recording;
use crate::support::lab::{Host, Lab, PATIENCE};

/// The network in which a release was recorded, for today's program to run in.
struct Replay {
    recording: Recording,
    gateway: Host,
    /// The gateway's link, which was `wg0` in the recording.
    link: String,
    lab: Lab,
}

impl Replay {
    fn new(recording: &Recording) -> Self {
        let lab = Lab::new();
        let [gateway, _] = ["gateway", "remote"].map(|name| lab.host(name));
        let replay = Self { recording: recording.clone(), gateway, link: lab.link("wg0"), lab };
        replay.run_script("input/network.sh");
        for file in replay.list("input/running") {
            replay.lab.write(&replay.localise(&file), replay.read(&format!("input/running/{file}")));
        }
        replay
    }

    /// Tests share the folder of control sockets, so the recording's link names and paths become the lab's.
    fn localise(&self, text: &str) -> String {
        let text = (0..10).fold(text.to_owned(), |text, number| {
            text.replace(&format!("wg{number}"), &self.lab.link(&format!("wg{number}")))
        });
        text.replace("/etc/wireguard/", self.lab.path("").to_str().unwrap())
    }

    #[track_caller]
    fn read(&self, file: &str) -> String {
        self.localise(&self.recording.read(file))
    }

    #[track_caller]
    fn read_json(&self, file: &str) -> Value {
        serde_json::from_str(&self.read(file)).unwrap()
    }

    /// The names in one of the recording's folders.
    fn list(&self, folder: &str) -> Vec<String> {
        let entries = self.recording.folder.join(folder).read_dir().unwrap();
        let names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        assert!(!names.is_empty(), "{folder} is empty");
        names
    }

    /// Runs one of the recording's scripts, with the functions that it had from `scripts/namespaces.sh`.
    #[track_caller]
    fn run_script(&self, file: &str) {
        let (prefix, seconds) = (self.gateway.namespace.strip_suffix("gateway").unwrap(), PATIENCE.as_secs());
        self.gateway.sh(&format!(
            r#"on() {{ ip netns exec {prefix}"$1" "${{@:2}}"; }}
               await() {{ local end=$((SECONDS + {seconds})); until "$@"; do ((SECONDS < end)); sleep 0.05; done; }}
               exec >> log 2>&1
               {}"#,
            self.read(file)
        ));
    }

    /// Runs a command of today's program on the gateway's file.
    #[track_caller]
    fn lanegate(&self, command: &str) {
        self.gateway.sh(&format!("lanegate {command} {}.conf >> log 2>&1", self.link));
    }
}
