//! Drop counts for each tunnel. A tunnel that has dropped nothing takes no memory and no time.
//!
//! Each thread counts in a table of its own, which is taken from it at least once a second and merged into the totals.
//! So reading the totals never holds up a worker, however many tunnels they cover.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::tunnel::TunnelId;
use crate::{Address, DropReason, Time};

/// The most pairs of a tunnel and a reason in one thread's table. Further ones count only for the gateway as a whole.
const MAX_UNMERGED: usize = 1 << 18;

#[derive(Clone, Debug, Default)]
pub struct TunnelDrops {
    /// The number of packets, and when it last grew. Only [`TunnelDrops::merge`] sets the times in these two tables.
    counts: BTreeMap<(TunnelId, DropReason), (u64, Time)>,
    /// The source address of each tunnel's latest packet that failed the check against its allowed IPs.
    refused_sources: BTreeMap<TunnelId, (Address, Time)>,
}

/// What one tunnel has dropped. Each duration is the time since that last happened, to within a second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DropReport {
    pub counts: Vec<(DropReason, u64, Duration)>,
    pub refused_source: Option<(Address, Duration)>,
}

impl TunnelDrops {
    pub fn add(&mut self, tunnel: TunnelId, reason: DropReason, packets: usize) {
        let key = (tunnel, reason);
        if packets > 0 && (self.counts.len() < MAX_UNMERGED || self.counts.contains_key(&key)) {
            self.counts.entry(key).or_default().0 += packets as u64;
        }
    }

    pub fn note_refused_source(&mut self, tunnel: TunnelId, source: Address) {
        if self.refused_sources.len() < MAX_UNMERGED {
            self.refused_sources.insert(tunnel, (source, Time::default()));
        }
    }

    pub fn merge(&mut self, newer: Self, now: Time) {
        for (key, (packets, _)) in newer.counts {
            let total = self.counts.entry(key).or_default();
            *total = (total.0.saturating_add(packets), now);
        }
        let sources = newer.refused_sources.into_iter();
        self.refused_sources.extend(sources.map(|(tunnel, (source, _))| (tunnel, (source, now))));
    }

    /// Each tunnel and reason, with the number of packets and when it last grew.
    pub fn iter(&self) -> impl Iterator<Item = (TunnelId, DropReason, u64, Time)> {
        self.counts.iter().map(|(&(tunnel, reason), &(packets, at))| (tunnel, reason, packets, at))
    }

    pub fn set(&mut self, tunnel: TunnelId, reason: DropReason, packets: u64, at: Time) {
        self.counts.insert((tunnel, reason), (packets, at));
    }

    /// Call this when a tunnel is removed, as the next one may get its identifier.
    pub fn forget(&mut self, tunnel: TunnelId) {
        self.counts.extract_if(keys_of(tunnel), |_, _| true).for_each(drop);
        self.refused_sources.remove(&tunnel);
    }

    /// `None` if the tunnel has dropped nothing.
    pub fn report(&self, tunnel: TunnelId, now: Time) -> Option<DropReport> {
        let counts = self.counts.range(keys_of(tunnel));
        let counts: Vec<_> =
            counts.map(|(&(_, reason), &(packets, at))| (reason, packets, now.since(at))).collect();
        let refused_source = self.refused_sources.get(&tunnel).map(|&(source, at)| (source, now.since(at)));
        (!counts.is_empty()).then_some(DropReport { counts, refused_source })
    }
}

fn keys_of(tunnel: TunnelId) -> std::ops::RangeInclusive<(TunnelId, DropReason)> {
    (tunnel, DropReason::ALL[0])..=(tunnel, DropReason::ALL[DropReason::ALL.len() - 1])
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn totals_add_up_for_each_tunnel_until_it_is_forgotten() {
        let (mut totals, source) = (TunnelDrops::default(), Address::v4(7));
        for second in [1, 2] {
            let mut thread = TunnelDrops::default();
            for tunnel in (0..3).map(TunnelId) {
                DropReason::ALL.iter().for_each(|reason| thread.add(tunnel, *reason, 2));
                thread.note_refused_source(tunnel, source);
            }
            thread.add(TunnelId(3), DropReason::Denied, 0);
            totals.merge(thread, Time::default() + second * SECOND);
        }
        totals.forget(TunnelId(1));
        totals.add(TunnelId(1), DropReason::Denied, 1);
        let report = |tunnel| totals.report(TunnelId(tunnel), Time::default() + 3 * SECOND);
        let counts = DropReason::ALL.iter().map(|reason| (*reason, 4, SECOND)).collect();
        let whole = Some(DropReport { counts, refused_source: Some((source, SECOND)) });
        let anew = DropReport { counts: vec![(DropReason::Denied, 1, 3 * SECOND)], refused_source: None };
        assert_eq!([0, 1, 2, 3].map(report), [whole.clone(), Some(anew), whole, None]);
    }

    #[test]
    fn a_full_table_takes_no_new_tunnel_and_still_counts_for_the_others() {
        let mut drops = TunnelDrops::default();
        (0..=MAX_UNMERGED as u32).chain([0]).for_each(|it| drops.add(TunnelId(it), DropReason::Denied, 1));
        let packets = |tunnel| drops.report(TunnelId(tunnel), Time::default()).map(|it| it.counts[0].1);
        assert_eq!([0, 1, MAX_UNMERGED as u32].map(packets), [Some(2), Some(1), None]);
    }
}
