//! OpenVPN, point to point over UDP with TLS. It uses the kernel's offload by itself where there is one.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};

use super::{Pinning, Trigger, Vpn, pinned};
use crate::compare::network::*;
use crate::host::{Host, require, taskset};

/// The settings for speed from OpenVPN's manual. Its MSS clamp is off, as the underlay's MTU has room.
const TUNING: &str = "--fast-io --sndbuf 4194304 --rcvbuf 4194304 --txqueuelen 1000 --mssfix 0";

pub struct OpenVpn {
    cipher: &'static str,
    instances: usize,
    /// The options that name the key and the certificate, which both ends share.
    credentials: String,
}

impl OpenVpn {
    pub fn new(cipher: &'static str, instances: usize) -> Self {
        Self { cipher, instances, credentials: String::new() }
    }

    /// Starts one end of the tunnels between the hub and an edge, with routes that spread flows over them.
    fn start(&self, host: &mut Host, edge: usize, is_hub: bool, pinning: &Pinning) -> Result<()> {
        let [hub, own] = underlay(edge);
        let Self { cipher, credentials, .. } = self;
        let links: Vec<_> = (0..self.instances).map(|instance| format!("tun{edge}x{instance}")).collect();
        for (port, link) in (1194 + 100 * edge..).zip(&links) {
            let role = match (is_hub, edge) {
                (true, _) => format!("--tls-server --dh none --remote {own}"),
                (false, 0) => {
                    format!("--tls-client --remote {hub} --management {link}.sock unix --management-hold")
                }
                (false, _) => format!("--tls-client --remote {hub}"),
            };
            // With a link that is there already, routes can be set before the tunnel is up.
            host.sh(&format!(
                "ip tuntap add {link} mode tun; ip link set {link} mtu {TUNNEL_MTU} txqueuelen 1000 up"
            ))?;
            host.spawn(&format!(
                "{} openvpn --dev {link} --port {port} {role} {credentials} --data-ciphers {cipher} --auth SHA256 \
                 --tun-mtu {TUNNEL_MTU} {TUNING} --verb 1",
                taskset(pinned(pinning, is_hub))
            ))?;
        }
        let hops: String = links.iter().map(|link| format!(" nexthop dev {link}")).collect();
        let routes = routes(edge, is_hub, &hops);
        host.sh(&format!(
            "cd /proc/sys/net/ipv4; echo 1 > fib_multipath_hash_policy; echo 0 | tee conf/*/rp_filter\n{routes}"
        ))
        .map(drop)
    }
}

fn await_line(console: &UnixStream, start: &str) {
    BufReader::new(console).lines().map_while(Result::ok).find(|line| line.starts_with(start));
}

impl Vpn for OpenVpn {
    fn prepare(&mut self, network: &mut Network, pinning: &Pinning) -> Result<()> {
        require("openvpn").and(require("openssl"))?;
        network.give_all_to_kernel()?;
        let hub = &mut network.hub.host;
        let fingerprint = hub
            .sh("openssl req -x509 -newkey ed25519 -nodes -subj /CN=bench -keyout key -out certificate
             openssl x509 -in certificate -noout -fingerprint -sha256 | cut -d= -f2")?;
        let folder = hub.folder().display();
        self.credentials =
            format!("--key '{folder}/key' --cert '{folder}/certificate' --peer-fingerprint {fingerprint}");
        (0..2).try_for_each(|edge| self.start(hub, edge, true, pinning))?;
        let listeners = (2 * self.instances).to_string();
        hub.wait_until("OpenVPN listens", |hub| hub.sh("ss -Huan | wc -l").is_ok_and(|it| it == listeners))?;
        self.start(&mut network.edges[1].host, 1, false, pinning)
    }

    fn start_edge(&mut self, network: &mut Network, pinning: &Pinning) -> Result<Trigger> {
        let host = &mut network.edges[0].host;
        let mut consoles = Vec::new();
        self.start(host, 0, false, pinning)?;
        for instance in 0..self.instances {
            let socket = host.folder().join(format!("tun0x{instance}.sock"));
            let mut console = None;
            host.wait_until("OpenVPN waits for its order", |_| {
                console = UnixStream::connect(&socket).ok();
                console.is_some()
            })?;
            let console = console.context("it has connected")?;
            await_line(&console, ">HOLD");
            consoles.push(console);
        }
        Ok(Box::new(move |_| {
            for mut console in &consoles {
                console.write_all(b"hold release\n")?;
            }
            // Wait for the replies: OpenVPN would miss a command whose sender has closed the connection.
            consoles.iter().for_each(|console| await_line(console, "SUCCESS"));
            Ok(())
        }))
    }
}
