//! The `lanegate` program between two other namespaces, and how the soak reloads and inspects it.
//!
//! ```text
//! peers ──────────── wan  gateway  lan ──────────── server
//! 198.51.100.2   198.51.100.1   192.168.0.1    192.168.0.2
//! ```

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::Driver;
use crate::forward::network::{GATEWAY_ADDRESSES, LISTEN_PORT, LOAD_ADDRESSES, OUTSIDE};
use crate::host::Host;
use crate::peers::{interface_section, peer_section};
use crate::{keys, measure, wireguard};

pub const SERVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 168, 0, 2), 7000);
const LAN_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 168, 0, 1);
/// Each version of the file gives one in this many of the permanent peers a further prefix.
const CHANGED_ONE_IN: u32 = 16;
const MAX_GUESTS: u32 = 32;

/// The part of `lanegate status --json` that the soak reads.
#[derive(Deserialize)]
pub struct Status {
    pub frames_in_use: u64,
    pub drops: BTreeMap<String, u64>,
    peers: Vec<serde::de::IgnoredAny>,
}

pub struct Gateway {
    host: Host,
    /// The peers' namespace and the server's.
    neighbours: [Host; 2],
    link: String,
    /// The parts of the configuration file that are the same in every version.
    head: String,
    peer_sections: Vec<String>,
}

/// A prefix that is in one version only. It is outside the tunnel's subnet, so that the host's routes change too.
fn temporary_prefix(number: u32) -> String {
    let address = Ipv4Addr::from_bits(Ipv4Addr::new(172, 16, 0, 0).to_bits() + number % (1 << 20));
    format!("AllowedIPs = {address}/32\n")
}

/// How many guests this version of the file has: peers that are in no other version.
fn guests(version: u32) -> u32 {
    1 + version * 7 % MAX_GUESTS
}

impl Gateway {
    pub fn start(driver: Driver, threads: usize, peers: u32) -> Result<Self> {
        let host = Host::new()?;
        let neighbours = [Host::new()?, Host::new()?];
        let links = [
            ("wan", GATEWAY_ADDRESSES[OUTSIDE], LOAD_ADDRESSES[OUTSIDE]),
            ("lan", LAN_ADDRESS, *SERVER.ip()),
        ];
        let mut head = format!("{}Threads = {threads}\n", interface_section());
        for ((link, near, far), neighbour) in links.into_iter().zip(&neighbours) {
            host.connect(link, neighbour, "eth0", 1500)?;
            neighbour.sh(&format!("ip address add {far}/24 dev eth0; ip route add default via {near}"))?;
            let (address, role) = (
                format!("ip address add {near}/24 dev {link}"),
                if link == "wan" { "outside" } else { "inside" },
            );
            match driver {
                Driver::Kernel => {
                    _ = host.sh(&format!("{address}; echo 1 > /proc/sys/net/ipv4/ip_forward"))?
                }
                Driver::Xdp => {
                    host.sh(&address)?;
                    head += &format!("[Port]\nDriver = xdp\nDevice = {link}\nRole = {role}\n");
                }
                Driver::Dpdk => {
                    // A packet socket gets a veth's packets before their checksums are finished.
                    neighbour.sh("ethtool -K eth0 tx off")?;
                    let device = format!("net_af_packet_{link},iface={link}");
                    head += &format!(
                        "[Port]\nDriver = dpdk\nDevice = {device}\nRole = {role}\nAddress = {near}/24\n"
                    );
                }
            }
        }
        let peer_sections = (0..peers).map(peer_section).collect();
        let mut gateway = Self { host, neighbours, link: String::new(), head, peer_sections };
        let file = gateway.file(0);
        gateway.link = wireguard::start_lanegate(&mut gateway.host, &file)?;
        Ok(gateway)
    }

    /// The peers' socket and the server's.
    pub fn sockets(&self) -> Result<[UdpSocket; 2]> {
        let outside = self.neighbours[0].enter(|| Ok(UdpSocket::bind((LOAD_ADDRESSES[OUTSIDE], 0))?))?;
        outside.connect((GATEWAY_ADDRESSES[OUTSIDE], LISTEN_PORT))?;
        Ok([outside, self.neighbours[1].enter(|| Ok(UdpSocket::bind(SERVER)?))?])
    }

    /// No guest's key comes twice, so whatever the gateway keeps of removed peers adds up.
    fn file(&self, version: u32) -> String {
        let mut file = self.head.clone();
        let mut prefixes = (version.wrapping_mul(1 << 12)..).map(temporary_prefix);
        for (peer, section) in (0..).zip(&self.peer_sections) {
            file += section;
            file.extend(prefixes.by_ref().take((peer % CHANGED_ONE_IN == version % CHANGED_ONE_IN).into()));
        }
        for (guest, prefix) in (0..guests(version)).zip(prefixes) {
            let key = keys::public("guest", version * MAX_GUESTS + guest);
            file += &format!("\n[Peer]\nPublicKey = {key}\n{prefix}");
        }
        file
    }

    pub fn reload(&self, version: u32) -> Result<()> {
        self.host.write(&format!("{}.conf", self.link), &self.file(version))?;
        self.host.sh(&format!("lanegate reload {}", self.link))?;
        let running = self.status()?.peers.len();
        let wanted = self.peer_sections.len() + guests(version) as usize;
        ensure!(running == wanted, "after a reload the gateway has {running} peers, and its file {wanted}");
        Ok(())
    }

    pub fn status(&self) -> Result<Status> {
        let text = self.host.sh(&format!("lanegate status {} --json", self.link))?;
        serde_json::from_str(&text).context("cannot read the gateway's status")
    }

    /// The memory of the supervisor and of the packet process, in bytes, from this `field` of their status in `/proc`.
    pub fn memory(&self, field: &str) -> Result<[usize; 2]> {
        let processes = self.host.processes();
        let of = |argument: &str| {
            let has_argument = |pid: &i32| {
                std::fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.contains(argument))
            };
            let pid = processes.iter().map(|pid| pid.as_raw_pid()).find(has_argument);
            let pid = pid.with_context(|| format!("the gateway has ended: {}", self.host.log()))?;
            measure::memory_bytes(pid, field)
        };
        Ok([of("--foreground")?, of("--packet-process")?])
    }
}
