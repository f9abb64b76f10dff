//! The mirror: a copy of the kernel's routes and rules, which all workers share and none changes.
//!
//! One trie serves all of the kernel's tables. It maps a prefix to a [`RouteSet`], which prefixes with equal routes
//! share, so a full Internet table takes a few bytes for each prefix, and a next hop changes for all prefixes at once.

use std::sync::Arc;

use ipnet::IpNet;
use lanegate_packet::Address;
use serde::{Deserialize, Serialize};

use super::rules::{Flow, RoutingRule, RoutingRules, RuleAction};
use crate::prefix::PrefixTable;

pub const MAIN_TABLE: u32 = 254;
/// Up to this many changed prefixes are named to the workers. With more, they clear their route caches.
const MAX_NAMED_PREFIXES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Rejection {
    Blackhole,
    Unreachable,
    Prohibit,
    /// The mirror cannot tell where the kernel would send the packet.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NextHop {
    pub port: u16,
    /// The gateway, of either IP version, or `None` if the destination is on the link.
    pub via: Option<Address>,
}

/// What the best route of one table does with a packet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RouteAction {
    /// Sends it to one of these next hops, each of which has a weight above zero. `has_other_links` says that the
    /// route also has next hops on links that are not ports.
    Ports {
        hops: Vec<(NextHop, u16)>,
        has_other_links: bool,
    },
    /// The route leads out of these ports, but does something that only the kernel can, such as encapsulating.
    LeftToKernel(Vec<u16>),
    /// The route leads to the host itself, or out of links that are not ports.
    Host,
    Reject(Rejection),
    /// The lookup goes on with the next rule.
    Throw,
    /// The route leads into the TUN link. Only a lookup by rules gives this; a [`RouteSet`] lists such routes apart.
    TunLink,
}

impl RouteAction {
    #[inline]
    pub(crate) fn leads_out_of(&self, port: u16) -> bool {
        match self {
            Self::Ports { hops, .. } => hops.iter().any(|(hop, _)| hop.port == port),
            Self::LeftToKernel(ports) => ports.contains(&port),
            _ => false,
        }
    }
}

/// The kernel's routes for one prefix.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RouteSet {
    /// Whether the kernel prefers a route into the TUN link.
    pub is_to_tun: bool,
    /// The tables whose best route leads into the TUN link.
    pub tun_tables: Vec<u32>,
    /// The gateways of the route into the TUN link, with their weights. Of several tables, the main one counts.
    pub tun_gateways: Vec<(Address, u16)>,
    /// For each table, its best route that does not lead into the TUN link. The underlay never takes one that does.
    pub actions: Vec<(u32, RouteAction)>,
}

impl RouteSet {
    #[inline]
    pub fn action(&self, table: u32) -> Option<&RouteAction> {
        self.actions.iter().find(|(id, _)| *id == table).map(|(_, action)| action)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RouteSetId(pub u32);

/// Changes to the mirror, which take effect together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MirrorChanges {
    /// New and changed sets. Identifiers are small, as those of unused sets are used again.
    pub sets: Vec<(RouteSetId, RouteSet)>,
    pub prefixes: Vec<(IpNet, Option<RouteSetId>)>,
    pub rules: Option<RoutingRules>,
    /// Whether the kernel may have routes that the mirror lacks. No packet is routed by the mirror meanwhile.
    pub is_incomplete: Option<bool>,
}

/// A route that a lookup has found.
#[derive(Clone, Copy)]
pub(crate) struct KernelRoute<'a> {
    pub len: u8,
    pub action: &'a RouteAction,
    /// The route's set, if the route is in the main table.
    pub main_set: Option<RouteSetId>,
}

impl KernelRoute<'_> {
    fn rejection(rejection: Rejection) -> Self {
        let action = match rejection {
            Rejection::Blackhole => &RouteAction::Reject(Rejection::Blackhole),
            Rejection::Unreachable => &RouteAction::Reject(Rejection::Unreachable),
            Rejection::Prohibit => &RouteAction::Reject(Rejection::Prohibit),
            Rejection::Unknown => &RouteAction::Reject(Rejection::Unknown),
        };
        Self { len: 0, action, main_set: None }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Mirror {
    prefixes: PrefixTable<RouteSetId>,
    sets: Vec<RouteSet>,
    pub rules: RoutingRules,
    pub is_incomplete: bool,
}

impl Mirror {
    fn apply(&mut self, changes: &MirrorChanges) {
        for (RouteSetId(id), set) in &changes.sets {
            self.sets.resize_with(self.sets.len().max(*id as usize + 1), RouteSet::default);
            self.sets[*id as usize].clone_from(set);
        }
        changes.prefixes.iter().for_each(|&(prefix, set)| self.prefixes.set(prefix, set));
        changes.rules.iter().for_each(|rules| self.rules.clone_from(rules));
        self.is_incomplete = changes.is_incomplete.unwrap_or(self.is_incomplete);
    }

    #[inline(always)]
    pub fn set(&self, id: RouteSetId) -> Option<&RouteSet> {
        self.sets.get(id.0 as usize)
    }

    /// The longest prefix with a route into the TUN link or in the main table. A route into the TUN link is given as `None`.
    #[inline(always)]
    pub fn main_or_tun(&self, address: Address) -> Option<(u8, Option<KernelRoute<'_>>)> {
        self.prefixes.find_longest(address, |found| {
            let set = self.set(found.value)?;
            let route = |action| KernelRoute { len: found.len, action, main_set: Some(found.value) };
            Some((found.len, if set.is_to_tun { None } else { Some(route(set.action(MAIN_TABLE)?)) }))
        })
    }

    /// The gateways of the longest route into the TUN link. Even an incomplete mirror's are safe to use, as a packet
    /// goes only to a peer that may have its destination.
    pub fn tun_gateways(&self, address: Address) -> Option<&[(Address, u16)]> {
        let into_tun = |set: &&RouteSet| !set.tun_tables.is_empty();
        self.prefixes
            .find_longest(address, |found| Some(&self.set(found.value).filter(into_tun)?.tun_gateways[..]))
    }

    pub fn route_in(&self, table: u32, address: Address) -> Option<KernelRoute<'_>> {
        self.prefixes.find_longest(address, |found| {
            let main_set = (table == MAIN_TABLE).then_some(found.value);
            Some(KernelRoute { len: found.len, action: self.set(found.value)?.action(table)?, main_set })
        })
    }

    /// As [`Self::route_in`], but a route into the TUN link counts too.
    pub fn route_or_tun_in(&self, table: u32, address: Address) -> Option<KernelRoute<'_>> {
        let into_tun = self.prefixes.find_longest(address, |found| {
            let route = KernelRoute { len: found.len, action: &RouteAction::TunLink, main_set: None };
            self.set(found.value)?.tun_tables.contains(&table).then_some(route)
        });
        // Of two routes for one prefix, the one into the TUN link wins.
        self.route_in(table, address).into_iter().chain(into_tun).max_by_key(|route| route.len)
    }

    /// `look_up` finds a table's route for an address.
    pub fn route_by_rules<'a>(
        &'a self,
        rules: &[RoutingRule],
        flow: &Flow,
        look_up: fn(&'a Self, u32, Address) -> Option<KernelRoute<'a>>,
    ) -> Option<KernelRoute<'a>> {
        rules.iter().find_map(|rule| {
            let is_match = rule.matches(flow);
            let route = match rule.action {
                _ if is_match == Some(false) => return None,
                RuleAction::Lookup { table, min_len } => {
                    look_up(self, table, flow.destination).filter(|route| match route.action {
                        RouteAction::Throw => false,
                        // Such a route ends the kernel's lookup before its length is compared.
                        RouteAction::Reject(_) => true,
                        _ => route.len >= min_len,
                    })?
                }
                RuleAction::Reject(rejection) => KernelRoute::rejection(rejection),
            };
            Some(is_match.map_or(KernelRoute::rejection(Rejection::Unknown), |_| route))
        })
    }
}

/// A new state of the mirror, for [`crate::Router::set_mirror`].
#[derive(Clone)]
pub struct MirrorVersion {
    pub(crate) mirror: Arc<Mirror>,
    /// The only prefixes whose addresses may now be routed differently, or `None` for all.
    pub(crate) changed: Option<Vec<IpNet>>,
}

/// Changes the mirror while the workers read it. It keeps two copies, and only ever changes the one that is not in
/// use, so a worker neither waits nor copies, however large the table or the change.
#[derive(Default)]
pub struct MirrorWriter {
    in_use: Arc<Mirror>,
    spare: Arc<Mirror>,
}

impl MirrorWriter {
    /// `publish` must give the version to every router, and wait until they have taken it.
    pub fn apply(&mut self, changes: &MirrorChanges, publish: impl FnOnce(MirrorVersion)) {
        let MirrorChanges { sets, prefixes, rules, is_incomplete } = changes;
        let is_small = sets.is_empty()
            && rules.is_none()
            && is_incomplete.is_none()
            && prefixes.len() <= MAX_NAMED_PREFIXES;
        let changed = is_small.then(|| prefixes.iter().map(|(prefix, _)| *prefix).collect());
        Arc::make_mut(&mut self.spare).apply(changes);
        std::mem::swap(&mut self.in_use, &mut self.spare);
        publish(MirrorVersion { mirror: self.in_use.clone(), changed });
        Arc::make_mut(&mut self.spare).apply(changes);
    }
}
