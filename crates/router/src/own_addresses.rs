//! The addresses that stand for the gateway itself: those that no peer may send from, and those by which a peer could
//! reach the gateway without naming it.

use ahash::AHashMap;
use ipnet::IpNet;
use lanegate_packet::Address;

use crate::config::HostView;
use crate::link::Port;

#[derive(Default)]
pub struct OwnAddresses {
    /// Each address, and whether it is only on a link that is neither the TUN link nor a bypass port.
    all: AHashMap<Address, bool>,
    /// Filters that spare most packets a hash lookup: bit N is set if the last six bits of some key of `all`, or of
    /// `of_subnets`, are N.
    address_filter: u64,
    subnet_filter: u64,
    in_tunnel: Vec<Address>,
    /// Each subnet's broadcast address, or for IPv6 its subnet-router anycast address, with our address in it.
    of_subnets: AHashMap<Address, Address>,
}

#[inline(always)]
fn ending(address: Address) -> u64 {
    1 << (address.low_bits() % u64::BITS)
}

impl OwnAddresses {
    pub fn new(host: &HostView, ports: &[Port]) -> Self {
        let addresses =
            |prefixes: &[IpNet]| prefixes.iter().map(|it| Address::from(it.addr())).collect::<Vec<_>>();
        let in_tunnel = addresses(&host.addresses);
        let routers = in_tunnel.iter().copied().chain(ports.iter().flat_map(Port::all_addresses));
        let routers = routers.chain(host.service_addresses.iter().copied().map(Address::from));
        let elsewhere = addresses(&host.other_addresses).into_iter().map(|it| (it, true));
        let mut all: AHashMap<_, _> = elsewhere.chain(routers.map(|it| (it, false))).collect();
        // A link-local address is ours only on its own link.
        all.retain(|address, _| address.is_routable());

        let on_ports = ports.iter().flat_map(|port| &port.config.addresses);
        let subnets = host.other_addresses.iter().chain(on_ports).chain(&host.addresses);
        let of_subnets = subnets.filter(|it| it.prefix_len() < it.max_prefix_len() - 1).map(|subnet| {
            let shared = if subnet.addr().is_ipv4() { subnet.broadcast() } else { subnet.network() };
            (shared.into(), subnet.addr().into())
        });
        let of_subnets: AHashMap<_, _> = of_subnets.collect();
        let address_filter = all.keys().fold(0, |bits, address| bits | ending(*address));
        let subnet_filter = of_subnets.keys().fold(0, |bits, address| bits | ending(*address));
        Self { all, address_filter, subnet_filter, of_subnets, in_tunnel }
    }

    /// Whether a peer's packet from `source` would pass for ours. For a packet that goes to the kernel, addresses on
    /// the host's other links are left to the kernel's own check, as they may belong to another VRF.
    #[inline(always)]
    pub fn is_forged(&self, source: Address, goes_to_kernel: bool) -> bool {
        self.address_filter & ending(source) != 0
            && self.all.get(&source).is_some_and(|is_elsewhere| !(*is_elsewhere && goes_to_kernel))
    }

    pub fn contains(&self, address: Address) -> bool {
        self.address_filter & ending(address) != 0 && self.all.contains_key(&address)
    }

    /// A quick test that is true for every address for which [`Self::reached_by`] finds any.
    #[inline(always)]
    pub fn may_be_reached_by(&self, destination: Address) -> bool {
        !destination.is_routable() || self.subnet_filter & ending(destination) != 0
    }

    /// The gateway's addresses that `destination` is an alias of, if it is a broadcast, multicast, anycast or IPv6
    /// link-local address. The host delivers a packet for any of those to its own programs.
    pub fn reached_by(&self, destination: Address) -> impl Iterator<Item = Address> {
        // The kernel gives a link no IPv4 link-local address by itself.
        let is_alias = !destination.is_unicast() || (destination.is_link_local() && !destination.is_v4());
        let on_link = if is_alias { &self.in_tunnel[..] } else { &[] };
        let of_version = on_link.iter().filter(move |it| it.is_v4() == destination.is_v4());
        of_version.chain(self.of_subnets.get(&destination)).copied()
    }
}
