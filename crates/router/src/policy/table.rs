//! Which policy applies to each peer. Peers with equal settings share one copy, so that it stays in the CPU's cache.

use std::num::NonZeroU64;
use std::sync::Arc;

use ahash::AHashMap;
use lanegate_packet::cache::prefetch;
use lanegate_packet::tunnel::TunnelId;

use super::rules::Rules;
use crate::config::Policy;

/// A peer's own settings, with each empty one taken from the default policy.
pub struct PeerPolicy {
    pub rules: Option<Rules>,
    pub bits_per_second: Option<NonZeroU64>,
    own: Arc<Policy>,
}

impl PeerPolicy {
    fn new(own: Arc<Policy>, default: Option<&Self>) -> Arc<Self> {
        let rules = Rules::new(&own.permit, &own.deny, default.and_then(|it| it.rules.as_ref()));
        let bits_per_second = own.bits_per_second.or(default.and_then(|it| it.bits_per_second));
        Arc::new(Self { rules, bits_per_second, own })
    }
}

#[derive(Default)]
pub struct PolicyTable {
    default: Option<Arc<PeerPolicy>>,
    by_tunnel: Vec<Option<Arc<PeerPolicy>>>,
    by_settings: AHashMap<Arc<Policy>, Arc<PeerPolicy>>,
}

impl PolicyTable {
    #[inline(always)]
    pub fn get(&self, tunnel: TunnelId) -> Option<&PeerPolicy> {
        self.by_tunnel.get(tunnel.index()).and_then(Option::as_deref).or(self.default.as_deref())
    }

    #[inline(always)]
    pub fn prefetch(&self, tunnel: TunnelId) {
        self.by_tunnel.get(tunnel.index()).into_iter().for_each(prefetch);
    }

    pub fn set_default(&mut self, default: Policy) {
        self.default = (!default.is_empty()).then(|| PeerPolicy::new(Arc::new(default), None));
        for (own, policy) in &mut self.by_settings {
            *policy = PeerPolicy::new(own.clone(), self.default.as_deref());
        }
        self.by_tunnel
            .iter_mut()
            .flatten()
            .for_each(|policy| *policy = self.by_settings[&policy.own].clone());
    }

    pub fn set(&mut self, tunnel: TunnelId, own: Policy) {
        if let Some(earlier) = self.by_tunnel.get_mut(tunnel.index()).and_then(Option::take)
            // No other peer has these settings, as the only other reference is in `by_settings`.
            && Arc::strong_count(&earlier) == 2
        {
            self.by_settings.remove(&earlier.own);
        }
        if !own.is_empty() {
            let entry = self.by_settings.entry(Arc::new(own));
            let policy =
                entry.or_insert_with_key(|own| PeerPolicy::new(own.clone(), self.default.as_deref()));
            self.by_tunnel.resize(self.by_tunnel.len().max(tunnel.index() + 1), None);
            self.by_tunnel[tunnel.index()] = Some(policy.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Rule;

    #[test]
    fn equal_settings_share_a_copy_that_follows_the_default_and_ends_with_its_last_peer() {
        let limit = |bits| Policy { bits_per_second: NonZeroU64::new(bits), ..Policy::default() };
        let mut table = PolicyTable::default();
        [5, 5, 7].into_iter().zip(0..).for_each(|(bits, id)| table.set(TunnelId(id), limit(bits)));
        let deny = vec![Rule { prefix: "::/0".parse().unwrap(), protocol: None, ports: Vec::new() }];
        table.set_default(Policy { deny, ..limit(9) });
        for (id, bits) in [(0, 5), (1, 5), (2, 7), (3, 9)] {
            let policy = table.get(TunnelId(id)).unwrap();
            assert!(policy.rules.is_some() && policy.bits_per_second == NonZeroU64::new(bits));
        }
        let copies_left = [0, 1, 2].map(|id| {
            table.set(TunnelId(id), Policy::default());
            table.by_settings.len()
        });
        assert_eq!(copies_left, [2, 1, 0]);
    }
}
