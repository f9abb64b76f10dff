//! Works out the changes that bring the packet process's mirror up to date with the [`Rib`].

use std::collections::BTreeSet;

use ipnet::IpNet;
use lanegate_router::{MAIN_TABLE, MirrorChanges, RouteSet, RouteSetId, RoutingRules};

use super::Scope;
use super::rib::{Changed, Rib};
use super::rules::PacketKind;
use super::select::Selector;
use crate::host::netlink::routing_messages::KernelRule;

const MAX_WARNINGS: usize = 32;

/// What the packet process has been told.
#[derive(Default)]
pub struct Publisher {
    sets: Vec<RouteSet>,
    rules: RoutingRules,
    is_incomplete: bool,
    /// The rules that may apply to the peers' packets, and that the router cannot follow.
    pub unknown_rules: Vec<String>,
    warned: BTreeSet<String>,
}

/// The properties of a route set that the XDP program's table depends on.
fn xdp_view(set: &RouteSet) -> (bool, bool, bool) {
    (set.is_to_tun, set.tun_gateways.is_empty(), set.action(MAIN_TABLE).is_some())
}

impl Publisher {
    /// The changes to sets and prefixes.
    pub fn route_changes(&mut self, rib: &Rib, scope: &Scope, changed: Changed) -> MirrorChanges {
        let Changed { mut prefixes, mut lists, next_hops } = changed;
        lists.sort_unstable();
        lists.dedup();
        let older = next_hops.then(|| rib.list_ids().filter(|id| lists.binary_search(id).is_err()));
        let (selector, mut sets, mut reclassified) = (Selector { rib, scope }, Vec::new(), BTreeSet::new());
        for id in lists.iter().copied().chain(older.into_iter().flatten()) {
            self.sets.resize_with(self.sets.len().max(id.0 as usize + 1), RouteSet::default);
            let set = rib.list(id).map(|list| selector.route_set(&list.routes)).unwrap_or_default();
            rib.list(id).into_iter().flat_map(|list| selector.unsupported(list)).for_each(|it| self.warn(it));
            let earlier = std::mem::replace(&mut self.sets[id.0 as usize], set.clone());
            if xdp_view(&earlier) != xdp_view(&set) && lists.binary_search(&id).is_err() {
                reclassified.insert(id);
            }
            sets.extend((earlier != set).then_some((id, set)));
        }
        // The XDP program's table has no sets, so it must hear of each prefix whose set has changed for it.
        if !reclassified.is_empty() {
            prefixes
                .extend(rib.prefixes().filter(|(_, id)| reclassified.contains(id)).map(|(prefix, _)| prefix));
        }
        let with_set = |prefix: IpNet| -> (IpNet, Option<RouteSetId>) { (prefix, rib.id_of(&prefix)) };
        MirrorChanges {
            sets,
            prefixes: prefixes.into_iter().map(with_set).collect(),
            ..MirrorChanges::default()
        }
    }

    /// The rules for the router, if they have changed. They depend on which tables have routes.
    pub fn rule_changes(&mut self, all: &[KernelRule], scope: &Scope) -> Option<RoutingRules> {
        let tables: BTreeSet<_> =
            self.sets.iter().flat_map(|set| &set.actions).map(|(table, _)| *table).collect();
        // Our own rule for a full tunnel adds nothing, as the router puts the peers' prefixes before any rule.
        let tun_tables =
            self.sets.iter().flat_map(|set| &set.tun_tables).filter(|table| **table != scope.mark);
        let peers_tables = tun_tables.chain(&tables).copied().collect();
        let mut unknown = Vec::new();
        let rules = RoutingRules {
            from_peers: PacketKind { input_link: &scope.own_name, mark: 0 }.rules(
                all,
                &peers_tables,
                &mut unknown,
            ),
            // The kernel's sockets take a datagram whose route the router cannot tell, so none is lost.
            underlay: PacketKind { input_link: "lo", mark: scope.mark }.rules(all, &tables, &mut Vec::new()),
        };
        let describe = |rule: &&KernelRule| {
            format!(
                "rule {} of `ip -{} rule`",
                rule.priority,
                if rule.by_headers.selectors.is_v4() { 4 } else { 6 }
            )
        };
        self.unknown_rules = unknown.iter().filter(|_| !scope.ports.is_empty()).map(describe).collect();
        self.unknown_rules.clone().into_iter().for_each(|rule| self.warn(rule));
        (rules != std::mem::replace(&mut self.rules, rules.clone())).then_some(rules)
    }

    pub fn completeness_change(&mut self, is_incomplete: bool) -> Option<bool> {
        (std::mem::replace(&mut self.is_incomplete, is_incomplete) != is_incomplete).then_some(is_incomplete)
    }

    fn warn(&mut self, what: String) {
        if self.warned.len() < MAX_WARNINGS && !self.warned.contains(&what) {
            tracing::warn!("XDP ports cannot follow {what}");
            self.warned.insert(what);
        }
    }
}
