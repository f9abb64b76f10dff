//! The network that every VPN runs in. The same program runs on the hub and on both edges.
//!
//! ```text
//! client ── lan  edge  wan ═══ edge0  hub  site ── server of the other site
//! 10.1.0.2                            │ │   out ── server that only NAT reaches
//! client ── lan  edge  wan ═══ edge1 ─┘
//! 10.2.0.2
//! ```

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::host::Host;

pub const TUNNEL_MTU: usize = 1420;
/// The MTU between the gateways: enough that no protocol has to fragment.
pub const UNDERLAY_MTU: usize = 1600;
pub const SITE: &str = "10.3.0.0/24";
pub const OUTSIDE: &str = "203.0.113.0/24";

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scenario {
    /// Through one tunnel to a routed network
    Site,
    /// Through the hub to the other edge, so through two tunnels
    Relay,
    /// Through one tunnel, and out under the hub's address
    Nat,
}

impl Scenario {
    pub fn target(self) -> &'static str {
        match self {
            Self::Site => "10.3.0.2",
            Self::Relay => "10.2.0.2",
            Self::Nat => "203.0.113.2",
        }
    }
}

pub struct Link {
    pub name: String,
    pub address: String,
    pub is_underlay: bool,
}

pub struct Gateway {
    pub host: Host,
    /// The links have no addresses until a VPN assigns them.
    pub links: Vec<Link>,
}

impl Gateway {
    fn new() -> Result<Self> {
        let host = Host::new()?;
        host.sh("echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6 || true")?;
        Ok(Self { host, links: Vec::new() })
    }

    /// Adds a host at `.2` of `network`, with this gateway at `.1`.
    fn serve(&mut self, name: &str, network: &str, has_route: bool) -> Result<Host> {
        let far = Host::new()?;
        let network = network.trim_end_matches(".0/24");
        self.host.connect(name, &far, "eth0", TUNNEL_MTU)?;
        let route = if has_route { format!("ip route add default via {network}.1") } else { String::new() };
        far.sh(&format!("ip address add {network}.2/24 dev eth0; {route}"))?;
        self.links.push(Link { name: name.into(), address: format!("{network}.1/24"), is_underlay: false });
        Ok(far)
    }

    pub fn give_links_to_kernel(&self) -> Result<()> {
        let add = |link: &Link| format!("ip address add {} dev {}\n", link.address, link.name);
        let addresses: String = self.links.iter().map(add).collect();
        self.host.sh(&format!("{addresses}echo 1 > /proc/sys/net/ipv4/ip_forward")).map(drop)
    }
}

/// The network behind an edge.
pub fn behind(edge: usize) -> String {
    format!("10.{}.0.0/24", edge + 1)
}

/// What an edge reaches through the hub.
pub fn beyond(edge: usize) -> [String; 3] {
    [behind(1 - edge), SITE.into(), OUTSIDE.into()]
}

/// The commands that send an edge's traffic, on the hub or on the edge itself, to `next_hop`.
pub fn routes(edge: usize, is_hub: bool, next_hop: &str) -> String {
    let prefixes = if is_hub { vec![behind(edge)] } else { beyond(edge).to_vec() };
    prefixes.iter().map(|prefix| format!("ip route add {prefix} {next_hop}\n")).collect()
}

/// The hub's address and the edge's, on the link between them.
pub fn underlay(edge: usize) -> [String; 2] {
    [1, 2].map(|end| format!("198.51.100.{}", 4 * edge + end))
}

pub struct Network {
    pub hub: Gateway,
    pub edges: [Gateway; 2],
    pub client: Host,
    /// By scenario.
    pub servers: [Host; 3],
}

impl Network {
    pub fn new() -> Result<Self> {
        let mut hub = Gateway::new()?;
        let mut edges = [Gateway::new()?, Gateway::new()?];
        for (at, edge) in edges.iter_mut().enumerate() {
            let name = format!("edge{at}");
            let [near, far] = underlay(at).map(|address| format!("{address}/30"));
            hub.host.connect(&name, &edge.host, "wan", UNDERLAY_MTU)?;
            hub.links.push(Link { name, address: near, is_underlay: true });
            edge.links.push(Link { name: "wan".into(), address: far, is_underlay: true });
        }
        let client = edges[0].serve("lan", &behind(0), true)?;
        let servers = [
            hub.serve("site", SITE, true)?,
            edges[1].serve("lan", &behind(1), true)?,
            hub.serve("out", OUTSIDE, false)?,
        ];
        Ok(Self { hub, edges, client, servers })
    }

    pub fn gateways(&self) -> [&Gateway; 3] {
        [&self.hub, &self.edges[0], &self.edges[1]]
    }

    /// Sets up addresses, forwarding and NAT, for a VPN that leaves these to the kernel.
    pub fn give_all_to_kernel(&self) -> Result<()> {
        self.gateways().into_iter().try_for_each(Gateway::give_links_to_kernel)?;
        let chain = "add chain ip nat out { type nat hook postrouting priority srcnat; }";
        let rule = "add rule ip nat out oifname out masquerade";
        self.hub.host.sh(&format!("nft 'add table ip nat; {chain}; {rule}'")).map(drop)
    }
}
