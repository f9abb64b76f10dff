//! The usual layout: a host behind Lanegate, and wireguard-go on the outside.
//!
//! ```text
//! host ─────────── lan  gateway  wan ─────────────── remote
//! 10.1.0.2    10.1.0.1  10.9.0.1  198.51.100.1    198.51.100.2, and 10.9.0.2 in the tunnel
//! fd01::2      fd01::1  fd09::1   2001:db8::1     2001:db8::2,  and fd09::2
//! ```

use rustix::process::Pid;

use crate::support::lab::{Host, Keys, Lab};
use crate::support::variant::Variant;

/// Extra lines for the gateway's `[Interface]` and `[Peer]`, and for the remote's `[Peer]`.
#[derive(Default)]
pub struct Extra<'a> {
    pub interface: &'a str,
    pub peer: &'a str,
    pub remotes_peer: &'a str,
}

/// Only the gateway has its peer's endpoint, so it starts the handshake.
pub const INITIATING: Extra =
    Extra { interface: "", peer: "Endpoint = 198.51.100.2:51821", remotes_peer: "" };

/// Only the remote has its peer's endpoint, so the gateway responds to the handshake.
pub const RESPONDING: Extra =
    Extra { interface: "", peer: "", remotes_peer: "Endpoint = 198.51.100.1:51820" };

pub struct Site {
    pub host: Host,
    pub gateway: Host,
    pub remote: Host,
    pub link: String,
    pub remote_link: String,
    pub gateway_keys: Keys,
    pub remote_keys: Keys,
    /// The gateway's configuration, and its path.
    pub config: String,
    pub file: String,
    pub lab: Lab,
}

impl Site {
    pub fn new(variant: impl Into<Variant>, extra: Extra) -> Self {
        let site = Self::before_up(variant, extra);
        site.lab.up(&site.gateway, &site.link, &site.config);
        site
    }

    /// The gateway's file is written, but Lanegate does not run yet.
    pub fn before_up(variant: impl Into<Variant>, extra: Extra) -> Self {
        let (lab, variant) = (Lab::new(), variant.into());
        let [host, gateway, remote] = ["host", "gateway", "remote"].map(|name| lab.host(name));
        let lan = variant.attach(&gateway, "lan", &["10.1.0.1/24", "fd01::1/64"], &[], &host);
        let wan = variant.attach(
            &gateway,
            "wan",
            &["198.51.100.1/24", "2001:db8::1/64"],
            &["198.51.100.2", "2001:db8::2"],
            &remote,
        );
        host.add_addresses("eth0", &["10.1.0.2/24", "fd01::2/64"]);
        host.sh("ip route add default via 10.1.0.1; ip route add default via fd01::1");
        remote.add_addresses("eth0", &["198.51.100.2/24", "2001:db8::2/64"]);

        let (link, remote_link, gateway_keys, remote_keys) =
            (lab.link("g"), lab.link("r"), Keys::new(), Keys::new());
        let remote_config = format!(
            "[Interface]\nPrivateKey = {}\nListenPort = 51821\n\
             [Peer]\nPublicKey = {}\nAllowedIPs = 10.9.0.0/24, fd09::/64, 10.1.0.0/24, fd01::/64\n{}\n",
            remote_keys.private, gateway_keys.public, extra.remotes_peer
        );
        lab.wireguard_go(&remote, &remote_link, &remote_config, &["10.9.0.2/24", "fd09::2/64"]);
        remote.sh(&format!(
            "ip route add 10.1.0.0/24 dev {remote_link}; ip route add fd01::/64 dev {remote_link}"
        ));
        let config = format!(
            "[Interface]\nPrivateKey = {}\nListenPort = 51820\nAddress = 10.9.0.1/24, fd09::1/64\n{}{}\n{lan}{wan}\
             [Peer]\nPublicKey = {}\nAllowedIPs = 10.9.0.2/32, fd09::2/128\n{}\n",
            gateway_keys.private,
            variant.lines(),
            extra.interface,
            remote_keys.public,
            extra.peer
        );
        let file = lab.write(&format!("{link}.conf"), &config);
        Self { host, gateway, remote, link, remote_link, gateway_keys, remote_keys, config, file, lab }
    }

    pub fn status(&self) -> serde_json::Value {
        self.gateway.status(&self.link)
    }

    pub fn packet_process(&self) -> Pid {
        self.gateway.processes("--packet-process")[0]
    }

    pub fn supervisor(&self) -> Pid {
        self.gateway.processes("lanegate up")[0]
    }

    /// What `wg show LINK WHAT` says of the gateway's first peer, without the peer's key.
    pub fn show(&self, what: &str) -> String {
        self.gateway.sh(&format!("wg show {} {what} | sed -n 1p | cut -f2-", self.link))
    }
}
