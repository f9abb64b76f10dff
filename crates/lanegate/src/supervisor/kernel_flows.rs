//! The flows that the kernel translates for peers, whether for our NAT or for a hook's masquerade rule.

use std::net::{IpAddr, SocketAddr};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ahash::{HashMap, HashMapExt};
use anyhow::{Context, Result};
use lanegate_packet::tunnel::TunnelId;
use lanegate_router::Mapping;

use super::Supervisor;
use super::pacing::Pacer;
use crate::host::netlink::conntrack::{self, Flow};
use crate::tunnels::{Edits, covering_prefixes};

/// With up to this many connections on the host, each status counts the flows anew.
const SMALL_TABLE: u64 = 4096;
/// With more, a thread counts them, and its result is used for this many times as long as that usually takes.
const PAUSE_FACTOR: u32 = 20;

#[derive(Default)]
struct Count {
    /// The number of translated flows of each inside address.
    by_address: HashMap<IpAddr, u64>,
    /// The most flows from one outside address to one remote address and port. Only those compete for outside ports.
    most_to_one_remote: u64,
    took: Duration,
}

#[derive(Clone, Copy, Default)]
pub struct KernelNatUsage {
    pub flows: u64,
    pub ports: u64,
}

#[derive(Default)]
pub struct FlowCounter {
    usage: KernelNatUsage,
    next_count: Option<Instant>,
    pacer: Pacer,
    counting: Option<JoinHandle<Count>>,
}

fn visit(keep: impl FnMut(&Flow) -> bool) {
    conntrack::retain(keep)
        .unwrap_or_else(|error| tracing::warn!("cannot reach the kernel's NAT flows: {error}"));
}

fn count() -> Count {
    let (started, mut by_address, mut by_remote) = (Instant::now(), HashMap::new(), HashMap::new());
    visit(|flow| {
        if flow.is_translated {
            *by_address.entry(flow.addresses()[usize::from(!flow.is_source_nat)]).or_default() += 1;
        }
        if let Some((Mapping { protocol, outside, .. }, remote)) = flow.source_nat() {
            *by_remote.entry((protocol, outside.ip(), remote)).or_default() += 1;
        }
        true
    });
    Count {
        by_address,
        most_to_one_remote: by_remote.into_values().max().unwrap_or(0),
        took: started.elapsed(),
    }
}

/// Caches `look_up` by address, as a longest-prefix match costs more than all other work on a flow.
pub fn once_for_each_address<T: Copy>(mut look_up: impl FnMut(IpAddr) -> T) -> impl FnMut(IpAddr) -> T {
    let mut known = HashMap::new();
    move |address| *known.entry(address).or_insert_with(|| look_up(address))
}

/// The mapping and the remote end of each flow of the host whose source is translated.
pub fn source_nat_flows() -> Result<Vec<(Mapping, SocketAddr)>> {
    let mut flows = Vec::new();
    let visited = conntrack::retain(|flow| {
        flows.extend(flow.source_nat());
        true
    });
    visited.context("cannot reach the kernel's NAT flows").map(|()| flows)
}

impl Supervisor {
    /// A peer with a default route does not count, as the host's other flows would all seem to be that peer's.
    fn is_peers(&self, address: IpAddr) -> bool {
        covering_prefixes(address).any(|it| it.prefix_len() > 0 && self.tunnels.owner(&it).is_some())
    }

    /// `None` if a flow from this address is no peer's, and `Some(None)` if it may be that of several, or of none.
    /// With `before`, it goes by who had the allowed IPs until those edits.
    pub(super) fn owner_of_kernel_flow(
        &self,
        address: IpAddr,
        before: Option<&Edits>,
    ) -> Option<Option<TunnelId>> {
        // With a default route or routed IPs, the kernel does not tell from which tunnel the flow has come.
        for prefix in covering_prefixes(address) {
            let earlier = before.and_then(|edits| edits.earlier_owners.get(&prefix).copied());
            let mut routed = self.tunnels.routed_to(&prefix);
            match (earlier.unwrap_or_else(|| self.tunnels.owner(&prefix)), routed.next(), routed.next()) {
                (None, None, _) => {}
                _ if prefix.prefix_len() == 0 => return Some(None),
                (Some(tunnel), ..) | (None, Some(tunnel), None) => return Some(Some(tunnel)),
                (None, ..) => return Some(None),
            }
        }
        None
    }

    pub(super) fn kernel_nat_usage(&mut self) -> KernelNatUsage {
        if !self.setup.has_kernel_nat() {
            return KernelNatUsage::default();
        }
        let counter = &mut self.flow_counter;
        let finished = counter.counting.take_if(|it| it.is_finished()).and_then(|it| it.join().ok());
        if let Some(count) = if conntrack::entries() <= SMALL_TABLE { Some(count()) } else { finished } {
            let of_peers = count.by_address.iter().filter(|(address, _)| self.is_peers(**address));
            let usage = KernelNatUsage {
                flows: of_peers.map(|(_, flows)| flows).sum(),
                ports: count.most_to_one_remote,
            };
            let pause = self.flow_counter.pacer.pause_after(count.took, PAUSE_FACTOR);
            (self.flow_counter.usage, self.flow_counter.next_count) = (usage, Some(Instant::now() + pause));
        } else if counter.counting.is_none() && counter.next_count.is_none_or(|it| it <= Instant::now()) {
            counter.counting = std::thread::Builder::new().name("flows".into()).spawn(count).ok();
        }
        self.flow_counter.usage
    }

    /// Ends the flows of each address that `edits` have taken from its peer, so that no other peer gets their packets.
    /// The host must still have the routes from before the edits.
    pub(super) fn end_flows_of_former_owners(&mut self, edits: &Edits) {
        // At `up` every address is new, and the flows from before a restart go on.
        if !self.is_up || !self.tunnels.may_have_moved_addresses(edits) {
            return;
        }
        let mut has_moved = once_for_each_address(|address| {
            self.tunnels.lost_prefix(address, edits).is_some_and(|prefix| prefix.prefix_len() > 0)
                && !self.setup.is_routed_elsewhere(address)
        });
        let mut ended = Vec::new();
        visit(|flow| {
            let must_end = flow.is_translated && flow.addresses().into_iter().any(&mut has_moved);
            ended.extend(flow.source_nat().filter(|_| must_end));
            !must_end
        });
        drop(has_moved);
        self.audit_ended_flows(ended);
    }

    /// Ends the flows that peers have begun while the NAT's table was missing. The kernel would never translate them.
    pub(super) fn end_untranslated_flows(&self) {
        visit(|flow| flow.is_source_nat || flow.has_reply || !self.is_peers(flow.addresses()[0]));
    }
}
