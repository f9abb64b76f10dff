//! Which handshake timestamps and endpoints a gateway keeps, across a change of its key and across restarts.

use std::net::UdpSocket;
use std::time::{Duration, SystemTime};

use lanegate_packet::tunnel::{ControlOutput, ControlPlane, TunnelId};
use lanegate_packet::{Now, Path, Time};
use lanegate_wireguard::{Entropy, SavedPeer, WireGuardControl};

use crate::support::lab::{Host, Keys, Lab, eventually};
use crate::support::traffic::receive;

const GATEWAY: &str = "127.0.0.1:51820";
const HOUR: Duration = Duration::from_secs(3600);
const RESPONSE: u8 = 2;

/// A gateway, and a peer that only sends initiations, at whatever time the test says that it is.
struct Pair {
    host: Host,
    link: String,
    keys: Keys,
    peer: Keys,
    lab: Lab,
}

impl Pair {
    fn new() -> Self {
        let lab = Lab::new();
        Self { host: lab.host("a"), link: lab.link("a"), keys: Keys::new(), peer: Keys::new(), lab }
    }

    fn write(&self, rest: &str) {
        let interface = format!("[Interface]\nPrivateKey = {}\nListenPort = 51820\n", self.keys.private);
        self.lab.write(&format!("{}.conf", self.link), interface + rest);
    }

    fn write_with_peer(&self) {
        self.write(&format!("[Peer]\nPublicKey = {}\n", self.peer.public));
    }

    fn lanegate(&self, command: &str) {
        self.host.sh(&format!("lanegate {command} {}.conf >> log 2>&1", self.link));
    }

    fn send_initiation(&self, time: SystemTime) -> UdpSocket {
        let (mut peer, _) = WireGuardControl::new(Entropy::new(fastrand::fill));
        let now = Now { time: Time(1), wall: time.duration_since(SystemTime::UNIX_EPOCH).unwrap() };
        peer.set_private_key(&self.peer.private.parse().unwrap(), now.time);
        peer.set_up(true, now.time);
        peer.add_peer(TunnelId(0), self.keys.public.parse().unwrap());
        let endpoint = Some(Path::to(GATEWAY.parse().unwrap()));
        peer.restore_peer(
            TunnelId(0),
            &SavedPeer { endpoint, needs_handshake: true, ..Default::default() },
            now.time,
        );
        peer.on_deadline(now);
        let socket = self.host.udp("127.0.0.1:0");
        for output in peer.outputs() {
            if let ControlOutput::Send { message, .. } = output {
                socket.send_to(message, GATEWAY).unwrap();
            }
        }
        socket
    }

    /// Returns the endpoint that the peer has from now on.
    #[track_caller]
    fn assert_accepts(&self, time: SystemTime) -> String {
        let socket = self.send_initiation(time);
        assert_eq!(receive(&socket).0[0], RESPONSE);
        socket.local_addr().unwrap().to_string()
    }

    #[track_caller]
    fn assert_refuses(&self, time: SystemTime) {
        let refused = || self.host.status(&self.link)["drops"]["stale_timestamp"].as_u64().unwrap();
        let before = refused();
        self.send_initiation(time);
        eventually("the initiation is refused", || refused() > before);
    }
}

#[test]
fn timestamps_count_only_for_the_key_that_they_were_sent_to() {
    let (mut pair, now) = (Pair::new(), SystemTime::now());
    pair.write_with_peer();
    pair.lanegate("up");
    pair.assert_accepts(now);
    // The same key, removed and set again, is no new key.
    pair.host.sh(&format!("wg set {} private-key /dev/null", pair.link));
    pair.lanegate("reload");
    pair.assert_refuses(now - HOUR);
    for (command, earlier) in [("reload", HOUR), ("restart", 2 * HOUR)] {
        pair.keys = Keys::new();
        pair.write_with_peer();
        pair.lanegate(command);
        pair.assert_accepts(now - earlier);
    }
}

#[test]
fn a_timestamp_far_in_the_future_ends_with_the_gateway() {
    let (pair, now) = (Pair::new(), SystemTime::now());
    pair.write_with_peer();
    pair.lanegate("up");
    pair.assert_accepts(now);
    pair.lanegate("restart");
    pair.assert_accepts(now + 100_000 * HOUR);
    pair.assert_refuses(now + HOUR);
    pair.lanegate("restart");
    pair.assert_refuses(now - HOUR);
    pair.assert_accepts(now + HOUR);
}

#[test]
fn a_timestamp_far_in_the_future_that_the_first_release_has_saved_is_dropped() {
    let pair = Pair::new();
    let entry = serde_json::json!({
        "public_key": pair.peer.public, "over_tcp": false,
        "their_timestamp": "400000100000000000000000", "our_timestamp_unix_nanoseconds": 0,
    });
    let (folder, state) = (pair.host.state_folder(), serde_json::json!({"version": 1, "peers": [entry]}));
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join(format!("{}.json", pair.link)), state.to_string()).unwrap();
    pair.write_with_peer();
    pair.lanegate("up");
    pair.assert_accepts(SystemTime::now());
    assert!(!pair.lab.log().contains("cannot use"));
}

#[test]
fn a_peer_that_is_added_later_gets_its_timestamp_and_endpoint() {
    let (pair, now) = (Pair::new(), SystemTime::now());
    let add = || pair.host.sh(&format!("wg set {} peer {}", pair.link, pair.peer.public));
    pair.write("");
    pair.lanegate("up");
    add();
    let endpoint = pair.assert_accepts(now);
    // The run in between never has the peer.
    pair.lanegate("restart");
    pair.lanegate("restart");
    add();
    assert_eq!(pair.host.sh(&format!("wg show {} endpoints | cut -f2", pair.link)), endpoint);
    pair.assert_refuses(now - HOUR);

    pair.lanegate("restart");
    let with_endpoint = format!(
        "wg set {0} peer {1} endpoint 127.0.0.1:7; wg show {0} endpoints | cut -f2",
        pair.link, pair.peer.public
    );
    assert_eq!(pair.host.sh(&with_endpoint), "127.0.0.1:7");

    // Removing a peer makes the gateway forget it, also for the next run.
    pair.host.sh(&format!("wg set {} peer {} remove", pair.link, pair.peer.public));
    pair.lanegate("restart");
    add();
    pair.assert_accepts(now - HOUR);
}

#[test]
fn timestamps_wait_for_a_key_that_a_hook_sets() {
    let (pair, now) = (Pair::new(), SystemTime::now());
    let hook = format!("PostUp = wg set %i private-key {}", pair.lab.write("key", &pair.keys.private));
    let config =
        format!("[Interface]\nListenPort = 51820\n{hook}\n[Peer]\nPublicKey = {}\n", pair.peer.public);
    pair.lab.up(&pair.host, &pair.link, &config);
    pair.assert_accepts(now);
    pair.lanegate("restart");
    pair.assert_refuses(now - HOUR);
}
