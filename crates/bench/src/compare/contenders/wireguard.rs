//! Lanegate and the other WireGuard implementations. They have no settings for speed, so each runs as it comes.

use anyhow::Result;

use super::{Contender, Pinning, Trigger, pinned};
use crate::compare::network::*;
use crate::peers::{key, public};
use crate::wireguard;

const HUB: usize = 2;

/// For `wg setconf`, with `more` after its `[Interface]` lines. Edges are 0 and 1.
fn config(own: usize, more: &str) -> Result<String> {
    let key_of = |gateway: usize| key("compared", gateway as u32);
    let mut text =
        format!("[Interface]\nPrivateKey = {}\nListenPort = 51820\n{more}", *key_of(own).expose_base64());
    for peer in if own == HUB { 0..HUB } else { HUB..HUB + 1 } {
        text += &format!("[Peer]\nPublicKey = {}\n", public(&key_of(peer))?);
        text += &match peer {
            HUB => format!("AllowedIPs = {}\nEndpoint = {}:51820\n", beyond(own).join(","), carrier(own)[0]),
            _ => format!("AllowedIPs = {}\nEndpoint = {}:51820\n", behind(peer), carrier(peer)[1]),
        };
    }
    Ok(text)
}

fn gateway(network: &mut Network, which: usize) -> &mut Gateway {
    network.edges.get_mut(which).unwrap_or(&mut network.hub)
}

pub struct Program(pub &'static str);

impl Program {
    fn start(&self, network: &mut Network, which: usize, pinning: &Pinning) -> Result<()> {
        let host = &mut gateway(network, which).host;
        let link = wireguard::start(host, self.0, &config(which, "")?, pinned(pinning, which == HUB))?;
        let prefixes = if which == HUB { [0, 1].map(behind).to_vec() } else { beyond(which).to_vec() };
        let routes: String =
            prefixes.iter().map(|prefix| format!("ip route add {prefix} dev {link}\n")).collect();
        host.sh(&format!("ip link set {link} mtu {TUNNEL_MTU} up\n{routes}")).map(drop)
    }
}

impl Contender for Program {
    fn prepare(&mut self, network: &mut Network, pinning: &Pinning) -> Result<()> {
        network.give_all_to_kernel()?;
        [HUB, 1].into_iter().try_for_each(|which| self.start(network, which, pinning))
    }

    fn start_edge(&mut self, network: &mut Network, pinning: &Pinning) -> Result<Trigger> {
        self.start(network, 0, pinning).map(|()| Box::new(|_: &Network| Ok(())) as Trigger)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ports {
    None,
    Xdp,
    Dpdk,
}

pub struct Lanegate(pub Ports);

impl Lanegate {
    fn port(&self, Link { name, address, is_carrier }: &Link) -> String {
        let role = if *is_carrier || name == "out" { "outside" } else { "inside" };
        let mtu = if *is_carrier { CARRIER_MTU } else { TUNNEL_MTU };
        match self.0 {
            Ports::None => String::new(),
            Ports::Xdp => format!("[Port]\nDriver = xdp\nDevice = {name}\nRole = {role}\n"),
            Ports::Dpdk => format!(
                "[Port]\nName = {name}\nDriver = dpdk\nDevice = net_af_packet_{name},iface={name}\n\
                 Role = {role}\nAddress = {address}\nMTU = {mtu}\n"
            ),
        }
    }

    fn start(&self, network: &mut Network, which: usize, pinning: &Pinning) -> Result<()> {
        let Gateway { host, links } = gateway(network, which);
        let mut more = format!("MTU = {TUNNEL_MTU}\n");
        more.extend(pinned(pinning, which == HUB).map(|cpus| format!("CPUs = {cpus}\n")));
        more.extend((which == HUB).then_some("Relay = on\nNAT = out\n"));
        more.extend(links.iter().map(|link| self.port(link)));
        wireguard::start_lanegate(host, &config(which, &more)?).map(drop)
    }
}

impl Contender for Lanegate {
    fn prepare(&mut self, network: &mut Network, pinning: &Pinning) -> Result<()> {
        if self.0 == Ports::Dpdk {
            for host in network.servers.iter().chain([&network.client]) {
                host.sh("ethtool -K eth0 tx off tso off gso off")?;
            }
        } else {
            network.gateways().into_iter().try_for_each(Gateway::give_links_to_kernel)?;
        }
        [HUB, 1].into_iter().try_for_each(|which| self.start(network, which, pinning))
    }

    fn start_edge(&mut self, network: &mut Network, pinning: &Pinning) -> Result<Trigger> {
        self.start(network, 0, pinning).map(|()| Box::new(|_: &Network| Ok(())) as Trigger)
    }
}
