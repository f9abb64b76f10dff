//! Bare links: made by `lanegate NAME` without a file, and configured through the control socket.
//!
//! ```text
//! a  eth0 ─────────────────── eth0  b
//! 198.51.100.1, 2001:db8::1   198.51.100.2, 2001:db8::2
//! 10.9.0.1, fd09::1           10.9.0.2, fd09::2           in the tunnel
//! ```

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use rustix::process::Pid;

use crate::support::lab::{Host, Keys, Lab, PATIENCE};

pub fn socket_path(link: &str) -> String {
    format!("/var/run/wireguard/{link}.sock")
}

/// Reads one reply, without the empty line that ends it.
pub fn reply(stream: &UnixStream) -> String {
    // One byte at a time, so that nothing of the next reply is taken.
    let lines = BufReader::with_capacity(1, stream).lines().map(|line| line.expect("a reply arrives"));
    lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n")
}

pub struct Bare {
    pub host: Host,
    pub link: String,
    /// The link has no private key until [`Bare::set_key`] gives it this one.
    pub keys: Keys,
}

impl Bare {
    pub fn new(lab: &Lab, host: &Host, suffix: &str) -> Self {
        let link = lab.link(suffix);
        host.sh(&format!("LOG_LEVEL=debug lanegate {link} >> log 2>&1"));
        Self { host: host.clone(), link, keys: Keys::new() }
    }

    /// Runs a script in which `$link` is the link's name.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.host.sh(&format!("link={}\n{script}", self.link))
    }

    #[track_caller]
    pub fn set(&self, arguments: &str) {
        self.sh(&format!("wg set $link {arguments}"));
    }

    pub fn set_key(&self) {
        self.set(&format!("private-key <(echo {})", self.keys.private));
    }

    #[track_caller]
    pub fn set_peer(&self, peer: &Self, arguments: &str) {
        self.set(&format!("peer {} {arguments}", peer.keys.public));
    }

    #[track_caller]
    pub fn show(&self, what: &str) -> String {
        self.sh(&format!("wg show $link {what}"))
    }

    #[track_caller]
    pub fn show_peer(&self, peer: &Self, what: &str) -> String {
        self.sh(&format!("wg show $link {what} | grep -F '{}' | cut -f2-", peer.keys.public))
    }

    /// The bytes received from `peer`, and those sent to it.
    pub fn transfer(&self, peer: &Self) -> (u64, u64) {
        let shown = self.show_peer(peer, "transfer");
        shown.split_once('\t').map(|(rx, tx)| (rx.parse().unwrap(), tx.parse().unwrap())).unwrap()
    }

    pub fn connect(&self) -> UnixStream {
        let stream = UnixStream::connect(socket_path(&self.link)).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    /// Sends `request` and the empty line that ends it to the control socket, and returns the reply.
    pub fn ask(&self, request: &str) -> String {
        let mut stream = self.connect();
        stream.write_all(format!("{request}\n\n").as_bytes()).unwrap();
        reply(&stream)
    }

    pub fn packet_process(&self) -> Pid {
        let [pid] = self.host.processes("--packet-process")[..] else { panic!("the host has one link") };
        pid
    }
}

/// An unconfigured link on a host of its own.
pub fn alone() -> (Lab, Bare) {
    let lab = Lab::new();
    let bare = Bare::new(&lab, &lab.host("a"), "a");
    (lab, bare)
}

/// The two hosts of the layout above, without tunnels.
pub fn wired(lab: &Lab) -> [Host; 2] {
    let [a, b] = ["a", "b"].map(|name| lab.host(name));
    a.connect("eth0", &b, "eth0");
    a.add_addresses("eth0", &["198.51.100.1/24", "2001:db8::1/64"]);
    b.add_addresses("eth0", &["198.51.100.2/24", "2001:db8::2/64"]);
    [a, b]
}

/// Makes the two links peers, on UDP ports 51821 and 51822. Neither has an endpoint yet.
pub fn introduce(a: &Bare, b: &Bare) {
    for (us, ours, them, theirs) in [(a, 1, b, 2), (b, 2, a, 1)] {
        us.set_key();
        us.set(&format!("listen-port 5182{ours}"));
        us.set_peer(them, &format!("allowed-ips 10.9.0.{theirs},fd09::{theirs}"));
        us.host.add_addresses(&us.link, &[&format!("10.9.0.{ours}/24"), &format!("fd09::{ours}/64")]);
    }
}

/// The layout above. Only `a` has its peer's endpoint.
pub fn pair() -> (Lab, Bare, Bare) {
    let lab = Lab::new();
    let [a, b] = wired(&lab);
    let (a, b) = (Bare::new(&lab, &a, "a"), Bare::new(&lab, &b, "b"));
    introduce(&a, &b);
    a.set_peer(&b, "endpoint 198.51.100.2:51822");
    (lab, a, b)
}

/// Counts the packets that arrive at a host and match an nftables expression.
pub struct Counter(Host, String);

impl Counter {
    pub fn new(host: &Host, matching: &str) -> Self {
        let table = format!("inet count{}", fastrand::u32(..));
        host.sh(&format!(
            "nft 'add table {table}; add chain {table} early {{ type filter hook prerouting priority 0; }}
                  add rule {table} early {matching} counter'"
        ));
        Self(host.clone(), table)
    }

    pub fn packets(&self) -> u64 {
        let listed = self.0.sh(&format!("nft list table {}", self.1));
        listed.split_whitespace().skip_while(|word| *word != "packets").nth(1).unwrap().parse().unwrap()
    }
}
