//! Who has which prefix, in the file or on the running gateway, and which addresses are free.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_wireguard::PublicKey;

use crate::commands::failure::ErrorWord;
use crate::config::Config;
use crate::tunnels::covering_prefixes;

#[derive(Clone, Copy, PartialEq)]
pub enum Holder {
    Gateway,
    IPsec,
    /// The position of a peer of the file.
    Peer(usize),
    /// A peer that only the running gateway has.
    Running(PublicKey),
}

pub struct Addresses {
    pub holders: HashMap<IpNet, Holder>,
    /// No new address is picked from these, also once their holder is gone.
    avoided: HashSet<IpNet>,
    /// Each subnet to pick from, and the lowest address in it that may be free.
    subnets: Vec<(IpNet, u128)>,
}

fn bits(ip: IpAddr) -> u128 {
    Address::from(ip).bits()
}

impl Addresses {
    /// `running` has the running peers' prefixes.
    pub fn new(config: &Config, running: impl Iterator<Item = (IpNet, Holder)>) -> Self {
        let own = &config.interface.addresses;
        let of_peers = config.peers.iter().enumerate();
        let of_peers =
            of_peers.flat_map(|(at, peer)| peer.allowed_ips.iter().map(move |it| (*it, Holder::Peer(at))));
        let of_gateway = own.iter().map(|address| (address.addr().into(), Holder::Gateway));
        let of_ipsec = config.ipsec.iter().flat_map(|it| &it.allowed_ips).map(|it| (*it, Holder::IPsec));
        let holders: HashMap<_, _> = of_peers.chain(running).chain(of_ipsec).chain(of_gateway).collect();
        let is_usable =
            |it: &&IpNet| it.prefix_len() < it.max_prefix_len() && Address::from(it.addr()).is_routable();
        let with_first_host = |it: &IpNet| {
            (it.trunc(), bits(it.network()) + u128::from(it.max_prefix_len() - it.prefix_len() > 1))
        };
        Self {
            avoided: holders.keys().copied().chain(config.routed_prefixes()).collect(),
            holders,
            subnets: own.iter().filter(is_usable).map(with_first_host).collect(),
        }
    }

    pub fn claim(&mut self, prefix: IpNet, peer: usize) {
        self.holders.insert(prefix, Holder::Peer(peer));
        self.avoided.insert(prefix);
    }

    /// The lowest free address of each IP version, from the first subnet that has one left.
    pub fn pick(&mut self) -> Result<Vec<IpAddr>> {
        let mut addresses = Vec::new();
        for is_v4 in [true, false] {
            let mut subnets =
                self.subnets.iter_mut().filter(|(it, _)| it.addr().is_ipv4() == is_v4).peekable();
            let Some((first, _)) = subnets.peek() else { continue };
            let full = format!("{first} has no free address left; widen the subnet in Address");
            let free = subnets.find_map(|(subnet, next)| first_free(subnet, next, &self.avoided));
            addresses.push(free.ok_or_else(|| ErrorWord::NoFreeAddress.because(full))?);
        }
        let no_subnet = "Address has no subnet to pick from; give it one, like 10.9.0.1/24, or use --address";
        ErrorWord::NoFreeAddress.unless(!addresses.is_empty(), || no_subnet.into()).map(|()| addresses)
    }
}

/// Moves `next` up to a free address. A prefix that covers the whole subnet, such as a default route, takes none.
fn first_free(subnet: &IpNet, next: &mut u128, avoided: &HashSet<IpNet>) -> Option<IpAddr> {
    let has_broadcast = subnet.addr().is_ipv4() && subnet.prefix_len() < 31;
    while *next <= bits(subnet.broadcast()) - u128::from(has_broadcast) {
        let candidate = Address::v6(*next).ip();
        let mut within = covering_prefixes(candidate).take_while(|it| it.prefix_len() > subnet.prefix_len());
        let Some(taken) = within.find(|prefix| avoided.contains(prefix)) else { return Some(candidate) };
        *next = bits(taken.broadcast()).checked_add(1)?;
    }
    None
}
