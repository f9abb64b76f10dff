//! A direct-mapped cache of route lookups, which spares the fast path the longest-prefix match.

use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_packet::cache::prefetch;
use lanegate_packet::tunnel::TunnelId;

use super::multipath::{choose_hop, mix};
use super::{Fib, Flow, Found, KernelRoute, MAIN_TABLE, NextHop, RouteAction, RouteSetId, Target};

/// The cache holds this many distinct next hops. Routes by any other take the slow path.
const MAX_NEXT_HOPS: usize = 64;
/// For a changed IPv4 prefix that is shorter than this, clearing the whole cache is as fast as visiting each address.
const MIN_FORGOTTEN_LEN: u8 = 20;

const SLOTS: usize = 1 << 16;

/// A table that [`slot`] can index without a bounds check.
pub type AddressTable = Box<[u64; SLOTS]>;

/// A new table's zeroed pages take no memory until they are written.
pub fn address_table() -> AddressTable {
    vec![0; SLOTS].try_into().expect("it has that length")
}

/// Adjacent addresses get adjacent slots, so a subnet in use takes few cache lines.
#[inline(always)]
pub fn slot(address: Address, salt: u16) -> usize {
    let network = if address.is_v4() {
        ((address.low_bits() >> 16) as u16).wrapping_mul(0x9e37)
    } else {
        (mix((address.bits() >> 64) as u64, address.bits() as u64 >> 16) >> 16) as u16
    };
    usize::from((address.low_bits() as u16).wrapping_add(network).wrapping_add(salt))
}

/// A [`Target`] packed into 32 bits, so that it fits one word together with its address.
#[derive(Clone, Copy, PartialEq)]
pub struct CachedRoute(u32);

impl CachedRoute {
    pub const LOCAL: Self = Self(u32::MAX - 1);
    const SLOW_PATH: Self = Self(u32::MAX);
    const FIRST_NEXT_HOP: u32 = 1 << 30;
    const FIRST_MULTIPATH: u32 = 1 << 31;

    #[inline(always)]
    pub fn to_tunnel(tunnel: TunnelId) -> Self {
        Self(tunnel.0)
    }

    fn to_next_hop(index: usize) -> Self {
        Self(Self::FIRST_NEXT_HOP + index as u32)
    }

    #[inline(always)]
    pub fn tunnel(self) -> Option<TunnelId> {
        (self.0 < Self::FIRST_NEXT_HOP).then_some(TunnelId(self.0))
    }

    /// `None` unless the route has several next hops.
    #[inline]
    pub fn multipath(self, fib: &Fib) -> Option<&RouteAction> {
        fib.mirror.set(RouteSetId(self.0.checked_sub(Self::FIRST_MULTIPATH)?))?.action(MAIN_TABLE)
    }
}

pub struct RouteCache {
    /// Each slot is zero, or has an address in its high half and that address's [`CachedRoute`] in its low half.
    ipv4: AddressTable,
    /// Empty until it is first needed. Each slot has an address's two halves, and then a word with `ipv6_generation` in
    /// its high half and the route in its low half.
    ipv6: Vec<[u64; 3]>,
    /// Counts the changes to IPv6 routes, from one. An entry of an earlier generation is void.
    ipv6_generation: u32,
    next_hops: Vec<NextHop>,
    /// For each route set with several next hops that is in use, the route for each flow hash.
    by_flow_hash: Vec<Option<Box<[CachedRoute; 256]>>>,
    is_stale: bool,
}

impl Default for RouteCache {
    fn default() -> Self {
        Self {
            ipv4: address_table(),
            ipv6: Vec::new(),
            ipv6_generation: 1,
            next_hops: Vec::new(),
            by_flow_hash: Vec::new(),
            is_stale: false,
        }
    }
}

impl RouteCache {
    /// Only marks the cache, so that a reload of many routes clears it once and not once for each.
    pub fn invalidate(&mut self) {
        self.is_stale = true;
    }

    /// Removes the routes of the prefix's addresses.
    pub fn forget(&mut self, prefix: IpNet) {
        let IpNet::V4(prefix) = prefix else {
            self.ipv6_generation = self.ipv6_generation.wrapping_add(1);
            return self.is_stale |= self.ipv6_generation == 0;
        };
        if prefix.prefix_len() < MIN_FORGOTTEN_LEN {
            return self.invalidate();
        }
        for address in prefix.network().to_bits()..=prefix.broadcast().to_bits() {
            let entry = &mut self.ipv4[slot(Address::v4(address), 0)];
            if (*entry >> 32) as u32 == address {
                *entry = 0;
            }
        }
    }

    /// Must be called before the first lookup of each batch.
    #[inline]
    pub fn clear_if_stale(&mut self) {
        if self.is_stale {
            *self = Self::default();
        }
    }

    #[inline(always)]
    pub fn prefetch(&self, address: Address) {
        let at = slot(address, 0);
        if address.is_v4() {
            prefetch(&self.ipv4[at])
        } else {
            self.ipv6.get(at).into_iter().for_each(prefetch)
        }
    }

    #[inline(always)]
    pub fn lookup(&mut self, address: Address, fib: &Fib) -> CachedRoute {
        let at = slot(address, 0);
        if address.is_v4() {
            let (entry, bits) = (self.ipv4[at], address.low_bits());
            if (entry >> 32) as u32 == bits && bits != 0 {
                return CachedRoute(entry as u32);
            }
        } else if let Some(&[high, low, entry]) = self.ipv6.get(at)
            && u128::from(high) << 64 | u128::from(low) == address.bits()
            && (entry >> 32) as u32 == self.ipv6_generation
        {
            return CachedRoute(entry as u32);
        }
        self.fill(address, fib)
    }

    #[cold]
    fn fill(&mut self, address: Address, fib: &Fib) -> CachedRoute {
        let (route, at, bits) = (self.find(address, fib), slot(address, 0), address.bits());
        let tagged = |tag: u32| u64::from(tag) << 32 | u64::from(route.0);
        if address.is_v4() {
            self.ipv4[at] = tagged(address.low_bits());
        } else {
            if self.ipv6.is_empty() {
                self.ipv6 = vec![[0; 3]; SLOTS];
            }
            self.ipv6[at] = [(bits >> 64) as u64, bits as u64, tagged(self.ipv6_generation)];
        }
        route
    }

    fn find(&mut self, address: Address, fib: &Fib) -> CachedRoute {
        let found =
            fib.find_for_peer(address, || Flow { source: None, destination: address, transport: None });
        match found.target() {
            _ if !address.is_routable() => CachedRoute::SLOW_PATH,
            // The cache holds one route for each destination, which does not apply to packets from this address.
            Target::Tunnel(_) if fib.has_rule_for_source(address) => CachedRoute::SLOW_PATH,
            // No peer may send from an address of the host, even one in its allowed IPs.
            Target::Tunnel(_) if fib.is_on_another_link(address) => CachedRoute::SLOW_PATH,
            // A rule for peers' packets has chosen the tunnel, and the cache also serves packets from ports.
            target @ Target::Tunnel(_) if fib.lookup(address) != target => CachedRoute::SLOW_PATH,
            Target::Tunnel(tunnel) if tunnel.0 < CachedRoute::FIRST_NEXT_HOP => {
                CachedRoute::to_tunnel(tunnel)
            }
            Target::Local => CachedRoute::LOCAL,
            Target::Port { port, via, .. } => match found {
                Found::Kernel(Some(KernelRoute {
                    action: RouteAction::Ports { hops, .. },
                    main_set,
                    ..
                })) if hops.len() > 1 => main_set
                    .map_or(CachedRoute::SLOW_PATH, |set| CachedRoute(CachedRoute::FIRST_MULTIPATH + set.0)),
                _ => self.route_by(NextHop { port, via }),
            },
            _ => CachedRoute::SLOW_PATH,
        }
    }

    fn route_by(&mut self, next_hop: NextHop) -> CachedRoute {
        if !self.next_hops.contains(&next_hop) && self.next_hops.len() < MAX_NEXT_HOPS {
            self.next_hops.push(next_hop);
        }
        let index = self.next_hops.iter().position(|known| *known == next_hop);
        index.map_or(CachedRoute::SLOW_PATH, CachedRoute::to_next_hop)
    }

    /// `None` unless the route leads out of a port, by a single next hop.
    #[inline(always)]
    pub fn next_hop(&self, route: CachedRoute) -> Option<&NextHop> {
        self.next_hops.get(route.0.wrapping_sub(CachedRoute::FIRST_NEXT_HOP) as usize)
    }

    /// `None` unless the route has several next hops. `is_usable` must not change until the cache is invalidated.
    #[inline(always)]
    pub fn next_hop_for_flow(
        &mut self,
        route: CachedRoute,
        hash: impl FnOnce() -> Option<u8>,
        fib: &Fib,
        is_usable: impl Fn(u16) -> bool,
    ) -> Option<NextHop> {
        let set = route.0.checked_sub(CachedRoute::FIRST_MULTIPATH)? as usize;
        let routes = match self.by_flow_hash.get(set) {
            Some(Some(routes)) => &**routes,
            _ => self.spread(set, route.multipath(fib)?, is_usable)?,
        };
        let chosen = routes[usize::from(hash()?)];
        self.next_hop(chosen).copied()
    }

    #[cold]
    fn spread(
        &mut self,
        set: usize,
        action: &RouteAction,
        is_usable: impl Fn(u16) -> bool,
    ) -> Option<&[CachedRoute; 256]> {
        let RouteAction::Ports { hops, .. } = action else { return None };
        let route = |hash| {
            choose_hop(hops, hash as u8, &is_usable).map_or(CachedRoute::SLOW_PATH, |hop| self.route_by(hop))
        };
        let routes = Box::new(std::array::from_fn(route));
        self.by_flow_hash.resize(self.by_flow_hash.len().max(set + 1), None);
        Some(self.by_flow_hash[set].insert(routes))
    }

    /// The reverse-path check: whether the route back to `source` leads out of `port`.
    #[inline(always)]
    pub fn is_behind_port(&mut self, source: Address, port: u16, fib: &Fib) -> bool {
        let route = self.lookup(source, fib);
        match self.next_hop(route) {
            Some(next_hop) => next_hop.port == port,
            None => route.multipath(fib).is_some_and(|action| action.leads_out_of(port)),
        }
    }
}
