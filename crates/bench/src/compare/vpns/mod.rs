//! The VPNs that are compared, and how each is started.

mod openvpn;
mod strongswan;
mod wireguard;

use anyhow::Result;

use super::network::{Network, behind, underlay};

/// Makes the first edge connect. It does nothing where the first packet starts the handshake.
pub type Trigger = Box<dyn FnOnce(&Network) -> Result<()>>;

/// The CPUs of the hub, and of the edges, as lists for `taskset`.
pub type Pinning = Option<[String; 2]>;

pub trait Vpn {
    /// Starts the hub and the second edge. It fails with the reason if the VPN cannot run here.
    fn prepare(&mut self, network: &mut Network, pinning: &Pinning) -> Result<()>;
    /// Starts the first edge, which does not connect yet.
    fn start_edge(&mut self, network: &mut Network, pinning: &Pinning) -> Result<Trigger>;
}

fn pinned(pinning: &Pinning, is_hub: bool) -> Option<&str> {
    pinning.as_ref().map(|[hub, edges]| if is_hub { hub } else { edges }.as_str())
}

/// No tunnel at all.
struct NoTunnel;

impl Vpn for NoTunnel {
    fn prepare(&mut self, network: &mut Network, _: &Pinning) -> Result<()> {
        network.give_all_to_kernel()?;
        for (at, edge) in network.edges.iter().enumerate() {
            let [hub, own] = underlay(at);
            network.hub.host.sh(&format!("ip route add {} via {own}", behind(at)))?;
            edge.host.sh(&format!("ip route add default via {hub}"))?;
        }
        Ok(())
    }

    fn start_edge(&mut self, _: &mut Network, _: &Pinning) -> Result<Trigger> {
        Ok(Box::new(|_| Ok(())))
    }
}

pub const NO_TUNNEL: &str = "no-tunnel";
/// Each cipher's name here, in OpenVPN, and in strongSwan.
const CIPHERS: [[&str; 3]; 5] = [
    ["aes-128-gcm", "AES-128-GCM", "aes128gcm16"],
    ["aes-256-gcm", "AES-256-GCM", "aes256gcm16"],
    ["aes-128-cbc", "AES-128-CBC", "aes128-sha256"],
    ["aes-256-cbc", "AES-256-CBC", "aes256-sha256"],
    ["chacha20", "CHACHA20-POLY1305", "chacha20poly1305"],
];

/// Every VPN, with its name. OpenVPN has one thread, so it also runs as `several` instances side by side.
pub fn all(several: usize) -> Vec<(String, Box<dyn Vpn>)> {
    use self::wireguard::{Lanegate, Ports, Program};

    let mut all: Vec<(String, Box<dyn Vpn>)> = vec![(NO_TUNNEL.into(), Box::new(NoTunnel))];
    for (name, ports) in [("kernel", Ports::None), ("xdp", Ports::Xdp), ("dpdk-af-packet", Ports::Dpdk)] {
        all.push((format!("lanegate-{name}"), Box::new(Lanegate(ports))));
    }
    let names = ["wireguard-go", "boringtun", "gotatun", "kernel-wireguard"];
    let programs = ["wireguard-go", "boringtun-cli", "gotatun", crate::wireguard::IN_KERNEL];
    for (name, program) in names.into_iter().zip(programs) {
        all.push((name.into(), Box::new(Program(program))));
    }
    for (suffix, instances) in [("", 1), ("-several", several)] {
        for [name, cipher, _] in CIPHERS {
            all.push((format!("openvpn-{name}{suffix}"), Box::new(openvpn::OpenVpn::new(cipher, instances))));
        }
    }
    for [name, _, proposal] in CIPHERS {
        all.push((format!("strongswan-{name}"), Box::new(strongswan::StrongSwan::new(proposal))));
    }
    all
}
