//! A gateway on the kernel path, with a server behind it and two clients that also run Lanegate.
//!
//! ```text
//! server ───────── lan  gateway  wan0 ═══ client 0   198.51.100.2, and 10.9.0.2 in the tunnel
//! 192.168.0.2                    wan1 ═══ client 1   198.51.100.6, and 10.9.0.3
//! ```

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::forward::network::{LISTEN_PORT, interface_lines};
use crate::host::Host;
use crate::{keys, wireguard};

pub const SERVER: Ipv4Addr = Ipv4Addr::new(192, 168, 0, 2);
/// The gateway routes these addresses to client 0, which drops all that is sent to them.
pub const NOWHERE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
const TIMEOUT: Duration = Duration::from_secs(30);

pub fn in_tunnel(client: usize) -> Ipv4Addr {
    Ipv4Addr::new(10, 9, 0, 2 + client as u8)
}

/// The gateway's endpoint and the client's, on the link between them.
pub fn endpoints(client: usize) -> [SocketAddr; 2] {
    [1, 2].map(|end| ([198, 51, 100, 4 * client as u8 + end], LISTEN_PORT).into())
}

pub struct Network {
    pub gateway: Host,
    pub server: Host,
    pub clients: [Host; 2],
}

impl Network {
    /// The clients run, and wait for the gateway to start a handshake.
    pub fn new() -> Result<Self> {
        let (gateway, server, mut clients) = (Host::new()?, Host::new()?, [Host::new()?, Host::new()?]);
        gateway.connect("lan", &server, "eth0", 1500)?;
        gateway.sh("ip address add 192.168.0.1/24 dev lan; echo 1 > /proc/sys/net/ipv4/ip_forward")?;
        server.sh(&format!("ip address add {SERVER}/24 dev eth0; ip route add default via 192.168.0.1"))?;
        for (number, client) in clients.iter_mut().enumerate() {
            let [near, far] = endpoints(number).map(|endpoint| endpoint.ip());
            gateway.connect(&format!("wan{number}"), client, "eth0", 1500)?;
            gateway.sh(&format!("ip address add {near}/30 dev wan{number}"))?;
            client.sh(&format!("ip address add {far}/30 dev eth0"))?;
            let config = format!(
                "{}Address = {}/32\nMTU = 1420\n[Peer]\nPublicKey = {}\nAllowedIPs = {SERVER}/32\n",
                interface_lines(&keys::secret("client", number as u32)),
                in_tunnel(number),
                *keys::GATEWAY
            );
            wireguard::start_lanegate(client, &config)?;
        }
        gateway.sh(&format!("ip route add {NOWHERE}/15 via {}", endpoints(0)[1].ip()))?;
        Ok(Self { gateway, server, clients })
    }

    /// `more` follows the gateway's `[Interface]` lines. It reaches client 0 at this UDP port. Returns the link.
    pub fn start_gateway(&mut self, more: &str, first_port: u16) -> Result<String> {
        let interface = interface_lines(&keys::gateway_secret());
        let mut config = format!("{interface}Address = 10.9.0.1/8\nMTU = 1420\n{more}");
        for (client, port) in [first_port, LISTEN_PORT].into_iter().enumerate() {
            config += &format!(
                "[Peer]\nPublicKey = {}\nAllowedIPs = {}/32\nEndpoint = {}:{port}\n",
                keys::public("client", client as u32),
                in_tunnel(client),
                endpoints(client)[1].ip()
            );
        }
        wireguard::start_lanegate(&mut self.gateway, &config)
    }

    /// A UDP socket of the server, connected to the one of this client.
    pub fn udp_to(&self, client: usize) -> Result<[UdpSocket; 2]> {
        let sender = self.server.enter(|| Ok(UdpSocket::bind((SERVER, 0))?))?;
        let receiver = self.clients[client].enter(|| Ok(UdpSocket::bind((in_tunnel(client), 0))?))?;
        sender.connect(receiver.local_addr()?)?;
        Ok([sender, receiver])
    }

    /// How long one packet takes from the server to the client, with any handshake that it must wait for.
    pub fn reach(&self, client: usize) -> Result<Duration> {
        let [sender, receiver] = self.udp_to(client)?;
        receiver.set_read_timeout(Some(TIMEOUT))?;
        let start = Instant::now();
        sender.send(b"?")?;
        let arrived = receiver.recv(&mut [0]).map(|_| start.elapsed());
        arrived.with_context(|| format!("no packet has reached a client in {} s", TIMEOUT.as_secs()))
    }
}
