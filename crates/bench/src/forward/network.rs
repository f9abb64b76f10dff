//! The addresses and peers around the gateway under test, which reaches no real network.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::Result;
use etherparse::PacketBuilder;
use ipnet::Ipv4Net;
use lanegate_packet::ethernet::Mac;
use lanegate_wireguard::{PublicKey, SecretKey};

use crate::keys;

pub const INSIDE: usize = 0;
pub const OUTSIDE: usize = 1;
/// The gateway's addresses and the load generator's, by side: [`INSIDE`] or [`OUTSIDE`].
pub const GATEWAY_ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 1, 0, 1), Ipv4Addr::new(198, 51, 100, 1)];
pub const LOAD_ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 1, 0, 2), Ipv4Addr::new(198, 51, 100, 2)];
/// The gateway's address in the tunnel. The subnet covers all hosts behind the peers.
pub const TUNNEL_ADDRESS: &str = "10.3.255.254/15";
pub const SERVER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 9);
pub const NAT_ADDRESSES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 51, 100, 64), 27);
pub const ENDPOINTS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 16);
pub const FLOOD_SOURCES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);
pub const NEW_PEER_ADDRESSES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(192, 0, 2, 0), 24);
pub const LISTEN_PORT: u16 = 51_820;

/// Peers are numbered. First come the probes, which only test handshakes under load, then the peer that relayed packets
/// go to, and then the peers that carry the load.
pub const PROBE_PEERS: usize = 16;
pub const RELAY_TARGET: usize = PROBE_PEERS;
pub const FIRST_LOADED: usize = RELAY_TARGET + 1;

/// The MAC addresses of the gateway and of the load generator, by side.
#[derive(Clone, Copy)]
pub struct Macs {
    pub gateway: [Mac; 2],
    pub load: [Mac; 2],
}

impl Default for Macs {
    fn default() -> Self {
        let [gateway, load] = [1, 2].map(|end| [0, 1].map(|side| Mac([2, 0, 0, 0, side, end])));
        Self { gateway, load }
    }
}

impl Macs {
    /// Appends the frame that brings `message` to the gateway's listening port.
    pub fn encapsulate(&self, from: SocketAddrV4, message: &[u8], frames: &mut Vec<u8>) -> Result<()> {
        let ethernet = PacketBuilder::ethernet2(self.load[OUTSIDE].0, self.gateway[OUTSIDE].0);
        let ip = ethernet.ipv4(from.ip().octets(), GATEWAY_ADDRESSES[OUTSIDE].octets(), 64);
        Ok(ip.udp(from.port(), LISTEN_PORT).write(frames, message)?)
    }
}

/// The loaded peers after the first each have an endpoint address of their own, as clients on the internet do.
pub fn endpoint(peer: usize) -> Ipv4Addr {
    let own = Ipv4Addr::from_bits(ENDPOINTS.addr().to_bits() + peer as u32);
    if peer > FIRST_LOADED { own } else { LOAD_ADDRESSES[OUTSIDE] }
}

/// The first loaded peer has many hosts behind it, and each further one has one.
pub fn prefix(peer: usize) -> Option<Ipv4Net> {
    let own = Ipv4Addr::from_bits(Ipv4Addr::new(10, 3, 0, 0).to_bits() + peer as u32);
    match peer {
        _ if peer < PROBE_PEERS => None,
        FIRST_LOADED => Some(Ipv4Net::new_assert(Ipv4Addr::new(10, 2, 0, 0), 16)),
        _ => Some(own.into()),
    }
}

/// All the peers of a gateway with this many loaded ones.
pub fn peers(loaded: usize) -> Vec<(PublicKey, Option<Ipv4Net>)> {
    (0..FIRST_LOADED + loaded).map(|peer| (keys::public("peer", peer as u32), prefix(peer))).collect()
}

/// The start of an `[Interface]` section.
pub fn interface_lines(private: &SecretKey) -> String {
    format!("[Interface]\nPrivateKey = {}\nListenPort = {LISTEN_PORT}\n", *private.expose_base64())
}

/// The gateway's file for `wg setconf`. `more` goes at the end of its `[Interface]` section.
pub fn wg_config(loaded: usize, more: &str) -> String {
    let mut text = interface_lines(&keys::gateway_secret()) + more;
    for (key, prefix) in peers(loaded) {
        text += &format!("\n[Peer]\nPublicKey = {key}\n");
        text.extend(prefix.map(|prefix| format!("AllowedIPs = {prefix}\n")));
    }
    text
}
