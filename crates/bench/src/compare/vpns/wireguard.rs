//! Lanegate and the other WireGuard implementations. They have no settings for speed, so each runs as it comes.

use anyhow::Result;

use super::{Pinning, Trigger, Vpn, pinned};
use crate::compare::network::*;
use crate::forward::network::{LISTEN_PORT, interface_lines};
use crate::{keys, wireguard};

const HUB: usize = 2;

/// A gateway's file for `wg setconf`, with `more` after its `[Interface]` lines. `own` is an edge, 0 or 1, or [`HUB`].
fn config(own: usize, more: &str) -> String {
    let mut text = interface_lines(&keys::secret("compared", own as u32)) + more;
    for peer in if own == HUB { 0..HUB } else { HUB..HUB + 1 } {
        let key = keys::public("compared", peer as u32);
        let allowed = if peer == HUB { beyond(own).join(",") } else { behind(peer) };
        let host = if peer == HUB { &underlay(own)[0] } else { &underlay(peer)[1] };
        text +=
            &format!("[Peer]\nPublicKey = {key}\nAllowedIPs = {allowed}\nEndpoint = {host}:{LISTEN_PORT}\n");
    }
    text
}

fn gateway(network: &mut Network, which: usize) -> &mut Gateway {
    network.edges.get_mut(which).unwrap_or(&mut network.hub)
}

pub struct Program(pub &'static str);

impl Program {
    fn start(&self, network: &mut Network, which: usize, pinning: &Pinning) -> Result<()> {
        let host = &mut gateway(network, which).host;
        let link = wireguard::start(host, self.0, &config(which, ""), pinned(pinning, which == HUB))?;
        let edges = if which == HUB { 0..HUB } else { which..which + 1 };
        let routes: String = edges.map(|edge| routes(edge, which == HUB, &format!("dev {link}"))).collect();
        host.sh(&format!("ip link set {link} mtu {TUNNEL_MTU} up\n{routes}")).map(drop)
    }
}

impl Vpn for Program {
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
    fn port(&self, Link { name, address, is_underlay }: &Link) -> String {
        let role = if *is_underlay || name == "out" { "outside" } else { "inside" };
        let mtu = if *is_underlay { UNDERLAY_MTU } else { TUNNEL_MTU };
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
        wireguard::start_lanegate(host, &config(which, &more)).map(drop)
    }
}

impl Vpn for Lanegate {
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
