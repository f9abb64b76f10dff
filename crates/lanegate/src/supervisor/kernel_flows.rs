//! The flows that the kernel translates for peers, whether for our NAT or for a hook's masquerade rule.

use std::collections::HashMap;
use std::net::IpAddr;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::Supervisor;
use crate::host::netlink::conntrack::{self, Flow};
use crate::tunnels::{Edits, covering_prefixes};

/// With up to this many connections on the host, each status counts the flows anew.
const SMALL_TABLE: u64 = 4096;
/// With more, a thread counts them, and its result is used for this many times as long as that took.
const PAUSE_FACTOR: u32 = 20;

/// The number of translated flows of each inside address, and how long it took to count them.
type Count = (HashMap<IpAddr, u64>, Duration);

#[derive(Default)]
pub struct FlowCounter {
    total: u64,
    next_count: Option<Instant>,
    counting: Option<JoinHandle<Count>>,
}

fn visit(keep: impl FnMut(&Flow) -> bool) {
    conntrack::retain(keep)
        .unwrap_or_else(|error| tracing::warn!("cannot reach the kernel's NAT flows: {error}"));
}

fn count() -> Count {
    let (started, mut flows) = (Instant::now(), HashMap::new());
    visit(|flow| {
        if flow.is_translated {
            *flows.entry(flow.addresses[usize::from(!flow.is_source_nat)]).or_default() += 1;
        }
        true
    });
    (flows, started.elapsed())
}

impl Supervisor {
    /// A peer with a default route does not count, as the host's other flows would all seem to be that peer's.
    fn is_peers(&self, address: IpAddr) -> bool {
        covering_prefixes(address).any(|it| it.prefix_len() > 0 && self.tunnels.owner(&it).is_some())
    }

    pub(super) fn kernel_nat_flows(&mut self) -> u64 {
        if !self.setup.has_kernel_nat() {
            return 0;
        }
        let counter = &mut self.flow_counter;
        let finished = counter.counting.take_if(|it| it.is_finished()).and_then(|it| it.join().ok());
        if let Some((flows, took)) =
            if conntrack::entries() <= SMALL_TABLE { Some(count()) } else { finished }
        {
            let total =
                flows.iter().filter(|(address, _)| self.is_peers(**address)).map(|(_, flows)| flows).sum();
            (self.flow_counter.total, self.flow_counter.next_count) =
                (total, Some(Instant::now() + took * PAUSE_FACTOR));
        } else if counter.counting.is_none() && counter.next_count.is_none_or(|it| it <= Instant::now()) {
            counter.counting = std::thread::Builder::new().name("flows".into()).spawn(count).ok();
        }
        self.flow_counter.total
    }

    /// Ends the flows of each address that `edits` have taken from its peer, so that no other peer gets their packets.
    /// The host must still have the routes from before the edits.
    pub(super) fn end_flows_of_former_owners(&mut self, edits: &Edits) {
        // At `up` every address is new, and the flows from before a restart go on.
        if !self.is_up || !self.tunnels.may_have_moved_addresses(edits) {
            return;
        }
        let mut verdicts = HashMap::new();
        let mut has_moved = |address: &IpAddr| {
            self.tunnels.lost_prefix(*address, edits).is_some_and(|prefix| prefix.prefix_len() > 0)
                && *verdicts.entry(*address).or_insert_with(|| !self.setup.is_routed_elsewhere(*address))
        };
        visit(|flow| !flow.is_translated || !flow.addresses.iter().any(&mut has_moved));
    }

    /// Ends the flows that peers have begun while the NAT's table was missing. The kernel would never translate them.
    pub(super) fn end_untranslated_flows(&self) {
        visit(|flow| flow.is_source_nat || flow.has_reply || !self.is_peers(flow.addresses[0]));
    }
}
