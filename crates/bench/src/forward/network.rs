//! The addresses and keys around the gateway under test. The keys are public: it reaches no network.

use std::fmt::Write;
use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::Result;
use etherparse::PacketBuilder;
use ipnet::Ipv4Net;
use lanegate_packet::ethernet::Mac;
use lanegate_wireguard::{PublicKey, SecretKey};

use crate::peers::{key, public};

pub const INSIDE: usize = 0;
pub const OUTSIDE: usize = 1;
/// These two are by side.
pub const GATEWAY_ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 1, 0, 1), Ipv4Addr::new(198, 51, 100, 1)];
pub const LOAD_ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 1, 0, 2), Ipv4Addr::new(198, 51, 100, 2)];
/// Its subnet covers all that is behind the peers.
pub const TUNNEL_ADDRESS: &str = "10.3.255.254/15";
pub const SERVER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 9);
pub const NAT_ADDRESSES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 51, 100, 64), 27);
pub const ENDPOINTS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 16);
/// Where a flood comes from.
pub const STRANGERS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);
/// Where the peers are that call during a flood.
pub const CALLERS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(192, 0, 2, 0), 24);
pub const LISTEN_PORT: u16 = 51_820;

/// Peers are numbered: first those that only shake hands under load, then the one that relayed packets go to,
/// then those that carry the load.
pub const VISITORS: usize = 16;
pub const RELAY_TARGET: usize = VISITORS;
pub const FIRST_LOADED: usize = RELAY_TARGET + 1;

/// By side.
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
    pub fn carry(&self, from: SocketAddrV4, message: &[u8], frames: &mut Vec<u8>) -> Result<()> {
        let ethernet = PacketBuilder::ethernet2(self.load[OUTSIDE].0, self.gateway[OUTSIDE].0);
        let ip = ethernet.ipv4(from.ip().octets(), GATEWAY_ADDRESSES[OUTSIDE].octets(), 64);
        Ok(ip.udp(from.port(), LISTEN_PORT).write(frames, message)?)
    }
}

pub fn gateway_key() -> SecretKey {
    key("gateway", 0)
}

pub fn peer_key(peer: usize) -> SecretKey {
    key("peer", peer as u32)
}

/// The further peers are each at an address of their own behind the load, as clients on the internet are.
pub fn endpoint(peer: usize) -> Ipv4Addr {
    let own = Ipv4Addr::from_bits(ENDPOINTS.addr().to_bits() + peer as u32);
    if peer > FIRST_LOADED { own } else { LOAD_ADDRESSES[OUTSIDE] }
}

/// The first loaded peer has many hosts behind it, and each further one has one.
pub fn prefix(peer: usize) -> Option<Ipv4Net> {
    let own = Ipv4Addr::from_bits(Ipv4Addr::new(10, 3, 0, 0).to_bits() + peer as u32);
    match peer {
        _ if peer < VISITORS => None,
        FIRST_LOADED => Some(Ipv4Net::new_assert(Ipv4Addr::new(10, 2, 0, 0), 16)),
        _ => Some(own.into()),
    }
}

/// All the peers of a gateway with this many loaded ones.
pub fn peers(loaded: usize) -> Result<Vec<(PublicKey, Option<Ipv4Net>)>> {
    (0..FIRST_LOADED + loaded).map(|peer| Ok((public(&peer_key(peer))?, prefix(peer)))).collect()
}

/// For `wg setconf`, with `more` in its `[Interface]` section and after it.
pub fn wg_config(loaded: usize, more: &str) -> Result<String> {
    let private = gateway_key().expose_base64();
    let mut text = format!("[Interface]\nPrivateKey = {}\nListenPort = {LISTEN_PORT}\n{more}", *private);
    for (key, prefix) in peers(loaded)? {
        writeln!(text, "\n[Peer]\nPublicKey = {key}")?;
        text.extend(prefix.map(|prefix| format!("AllowedIPs = {prefix}\n")));
    }
    Ok(text)
}
