//! How the workers' routers divide their state. Each worker's part is a *shard*.
//!
//! Every router has all routes and neighbours. State that changes with each packet is sharded by tunnel: one router
//! owns a peer's NAT flows, connections and rate limit, and the others hand it the packets that need them.

use std::sync::Arc;

use lanegate_packet::tunnel::TunnelId;

use crate::config::NatConfig;
use crate::nat::{EchoIds, MappingLog, Nat, PortAllocators};

/// The one router that sends gratuitous ARP and unsolicited NDP for all.
const ANNOUNCER: usize = 0;
/// The one router that checks our own datagrams when they re-enter a tunnel. It must see them all to find a loop.
pub const LOOP_CHECKER: usize = 0;

/// One router's identity among those of all workers.
pub struct Shard {
    pub(crate) index: usize,
    pub(crate) count: usize,
    /// The tunnels are divided among this many routers, counted from the first.
    pub(crate) tunnel_owners: usize,
    /// For each tunnel identifier, how often its peer has been removed or disabled.
    generations: Vec<u16>,
    port_allocators: Arc<PortAllocators>,
    nats_created: u64,
}

impl Shard {
    /// The shards of `count` routers. `tunnel_owners` is at most 255.
    pub fn for_workers(count: usize, tunnel_owners: usize, echo_ids: Option<&'static EchoIds>) -> Vec<Self> {
        let allocators = Arc::new(PortAllocators::new(echo_ids));
        let shard = |index| {
            let port_allocators = allocators.clone();
            Self { index, count, tunnel_owners, generations: Vec::new(), port_allocators, nats_created: 0 }
        };
        (0..count).map(shard).collect()
    }

    /// All shards have the same one.
    pub fn mapping_log(&self) -> &Arc<MappingLog> {
        &self.port_allocators.log
    }

    pub(crate) fn announces_addresses(&self) -> bool {
        self.index == ANNOUNCER
    }

    /// Returns `shard` unless it is this one, in which case no handoff is needed.
    #[inline(always)]
    pub(crate) fn if_other(&self, shard: usize) -> Option<u8> {
        (shard != self.index).then_some(shard as u8)
    }

    /// The shard that owns the tunnel's state, unless it is this one.
    #[inline(always)]
    pub(crate) fn other_owner(&self, tunnel: TunnelId) -> Option<u8> {
        if self.count == 1 { None } else { self.if_other(tunnel.index() % self.tunnel_owners) }
    }

    #[inline]
    pub(crate) fn generation(&self, tunnel: TunnelId) -> u16 {
        self.generations.get(tunnel.index()).copied().unwrap_or(0)
    }

    pub(crate) fn start_next_generation(&mut self, tunnel: TunnelId) {
        self.generations.resize(self.generations.len().max(tunnel.index() + 1), 0);
        self.generations[tunnel.index()] = self.generation(tunnel).wrapping_add(1);
    }

    /// This shard's part of a new NAT. All routers get the same changes in order, so they agree on the NAT's number.
    pub(crate) fn new_nat(&mut self, config: NatConfig) -> Nat {
        self.nats_created += 1;
        let ports = self.port_allocators.get(self.nats_created, config.ports.clone(), self.tunnel_owners);
        Nat::new(config, ports, self.index, self.tunnel_owners)
    }
}
