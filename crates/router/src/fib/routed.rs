//! Which tunnel an address belongs to. Allowed IPs have one owner. *Routed IPs* may overlap among peers, and the next
//! hop of the kernel's route chooses among those. Allowed IPs win where they are at least as narrow.

use ahash::AHashMap;
use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_packet::tunnel::TunnelId;

use super::multipath::{choose, flow_hash};
use super::{Fib, Target};
use crate::prefix::{Match, PrefixTable};

#[derive(Default)]
pub struct RoutedIps(AHashMap<TunnelId, PrefixTable<()>>);

impl RoutedIps {
    pub fn set(&mut self, tunnel: TunnelId, prefixes: &[IpNet]) {
        self.remove(tunnel);
        prefixes.iter().for_each(|prefix| self.0.entry(tunnel).or_default().insert(*prefix, ()));
    }

    /// Returns whether the tunnel had any.
    pub fn remove(&mut self, tunnel: TunnelId) -> bool {
        self.0.remove(&tunnel).is_some()
    }
}

impl Fib {
    /// Whether the tunnel's peer may send from this address.
    #[inline(always)]
    pub fn may_use(&self, tunnel: TunnelId, address: Address) -> bool {
        let allowed = self.tunnels.lookup(address);
        allowed.is_some_and(|it| it.value == tunnel) || self.is_routed_to(tunnel, address, allowed)
    }

    fn is_routed_to(&self, tunnel: TunnelId, address: Address, allowed: Option<Match<TunnelId>>) -> bool {
        let routed = self.routed.0.get(&tunnel).and_then(|prefixes| prefixes.lookup(address));
        routed.is_some_and(|routed| allowed.is_none_or(|allowed| routed.len > allowed.len))
    }

    /// The tunnel for a packet that the kernel routes into the TUN link.
    #[inline(always)]
    pub fn tunnel_towards(&self, destination: Address) -> Option<TunnelId> {
        let by_next_hop = if self.routed.0.is_empty() { None } else { self.tunnel_by_next_hop(destination) };
        by_next_hop.or_else(|| Some(self.tunnels.lookup(destination)?.value))
    }

    /// As [`Self::tunnel_by_next_hop`], if no other route of the main table, or of our `own`, is longer.
    #[inline(always)]
    pub(super) fn routed_in_main_table(
        &self,
        own: Option<Match<Target>>,
        destination: Address,
    ) -> Option<TunnelId> {
        if self.routed.0.is_empty() {
            return None;
        }
        let (len, None) = self.mirror.main_or_tun(destination)? else { return None };
        own.is_none_or(|own| own.len <= len).then(|| self.tunnel_by_next_hop(destination))?
    }

    /// Of several next hops, each destination takes one, so that the route cache can hold it.
    #[inline(never)]
    fn tunnel_by_next_hop(&self, destination: Address) -> Option<TunnelId> {
        let allowed = self.tunnels.lookup(destination);
        let tunnel_of = |gateway: &Address| {
            let tunnel = self.tunnels.lookup(*gateway)?.value;
            self.is_routed_to(tunnel, destination, allowed).then_some(tunnel)
        };
        let hash = flow_hash(Address::UNSPECIFIED, destination, [0; 2]);
        choose(self.mirror.tun_gateways(destination)?, hash, tunnel_of)
    }
}
