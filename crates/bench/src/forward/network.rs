//! The addresses and peers around the gateway under test, which reaches no real network.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};

use anyhow::{Result, bail};
use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep};
use ipnet::{IpNet, Ipv4Net};
use lanegate_packet::ethernet::Mac;
use lanegate_wireguard::{PublicKey, SecretKey};

use super::setup::Setup;
use crate::keys;

pub const INSIDE: usize = 0;
pub const OUTSIDE: usize = 1;
/// The gateway's addresses and the load generator's, by side: [`INSIDE`] or [`OUTSIDE`].
pub const GATEWAY_ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 1, 0, 1), Ipv4Addr::new(198, 51, 100, 1)];
pub const LOAD_ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 1, 0, 2), Ipv4Addr::new(198, 51, 100, 2)];
/// The gateway's address in the tunnel. The subnet covers all hosts behind the peers.
pub const TUNNEL_ADDRESS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 3, 255, 254), 15);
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

/// Each IPv6 address here is an IPv4 address after the prefix 2001:db8::/96.
pub fn in_version(address: Ipv4Addr, is_ipv6: bool) -> IpAddr {
    let mapped = Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(address.to_bits()));
    if is_ipv6 { mapped.into() } else { address.into() }
}

/// The reverse of [`in_version`].
pub fn ipv4_part(address: IpAddr) -> Ipv4Addr {
    match address {
        IpAddr::V4(address) => address,
        IpAddr::V6(address) => Ipv4Addr::from_bits(address.to_bits() as u32),
    }
}

/// The prefix in each IP version that the gateway has.
pub fn in_each_version(prefix: impl Into<Ipv4Net>, setup: &Setup) -> Vec<IpNet> {
    let prefix = prefix.into();
    let one = |&is_ipv6| {
        IpNet::new_assert(in_version(prefix.addr(), is_ipv6), prefix.prefix_len() + 96 * u8::from(is_ipv6))
    };
    setup.versions().iter().map(one).collect()
}

/// As [`in_each_version`], as the value of a configuration key.
pub fn list_of_versions(prefix: impl Into<Ipv4Net>, setup: &Setup) -> String {
    in_each_version(prefix, setup).iter().map(IpNet::to_string).collect::<Vec<_>>().join(", ")
}

pub fn port_subnet(side: usize) -> Ipv4Net {
    Ipv4Net::new_assert(GATEWAY_ADDRESSES[side], 24)
}

/// Appends an IP packet with a UDP datagram.
pub fn write_udp(
    from: SocketAddr,
    to: SocketAddr,
    ttl: u8,
    payload: &[u8],
    bytes: &mut Vec<u8>,
) -> Result<()> {
    Ok(ip_builder(from.ip(), to.ip(), ttl)?.udp(from.port(), to.port()).write(bytes, payload)?)
}

pub fn ip_builder(from: IpAddr, to: IpAddr, ttl: u8) -> Result<PacketBuilderStep<IpHeaders>> {
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => Ok(PacketBuilder::ipv4(from.octets(), to.octets(), ttl)),
        (IpAddr::V6(from), IpAddr::V6(to)) => Ok(PacketBuilder::ipv6(from.octets(), to.octets(), ttl)),
        _ => bail!("{from} and {to} are of different IP versions"),
    }
}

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
    /// Appends the Ethernet header of an IP packet for the gateway.
    pub fn write_header(&self, side: usize, vlan: Option<u16>, is_ipv6: bool, frames: &mut Vec<u8>) {
        frames.extend(self.gateway[side].0.into_iter().chain(self.load[side].0));
        frames.extend(vlan.into_iter().flat_map(|id| (0x8100_0000 | u32::from(id)).to_be_bytes()));
        frames.extend(if is_ipv6 { [0x86, 0xdd] } else { [0x08, 0x00] });
    }

    /// Appends the untagged frame that brings `message` to the gateway's listening port.
    pub fn encapsulate(&self, from: SocketAddrV4, message: &[u8], frames: &mut Vec<u8>) -> Result<()> {
        self.write_header(OUTSIDE, None, false, frames);
        write_udp(from.into(), (GATEWAY_ADDRESSES[OUTSIDE], LISTEN_PORT).into(), 64, message, frames)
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

/// All the gateway's peers, with their allowed IPs.
pub fn peers(setup: &Setup) -> Vec<(PublicKey, Vec<IpNet>)> {
    let prefixes = |peer| prefix(peer).map(|prefix| in_each_version(prefix, setup)).unwrap_or_default();
    (0..FIRST_LOADED + setup.peers).map(|peer| (keys::public("peer", peer as u32), prefixes(peer))).collect()
}

/// The start of an `[Interface]` section.
pub fn interface_lines(private: &SecretKey) -> String {
    format!("[Interface]\nPrivateKey = {}\nListenPort = {LISTEN_PORT}\n", *private.expose_base64())
}

/// The gateway's file, which without a policy suits `wg setconf`. `more` goes at the end of its `[Interface]` section.
pub fn wg_config(setup: &Setup, more: &str) -> String {
    let mut text = interface_lines(&keys::gateway_secret()) + more;
    for (peer, (key, prefixes)) in peers(setup).into_iter().enumerate() {
        text += &format!("\n[Peer]\nPublicKey = {key}\n{}", setup.policy_lines(peer));
        text.extend(prefixes.iter().map(|prefix| format!("AllowedIPs = {prefix}\n")));
    }
    text
}
