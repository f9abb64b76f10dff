//! The routing information base: every route of the kernel, with the links and nexthop objects that they depend on.

use std::net::IpAddr;
use std::sync::Arc;

use ahash::AHashMap;
use ipnet::IpNet;
use lanegate_router::RouteSetId;
use prefix_trie::joint::JointPrefixMap;

use super::route_list;
use crate::host::netlink::routing_messages::{Edit, Hop, LinkFlags, NextHopObject, Notice, Route, Target};
use crate::supervisor::kernel_routes::is_routable;

/// With every peer's prefix, this many still fit the XDP program's table.
pub const MAX_PREFIXES: usize = 4_000_000;

/// The routes of a prefix, stored once for all prefixes that have equal ones.
pub struct SharedList {
    pub routes: Arc<[Route]>,
    /// One of the prefixes, for messages.
    pub example: IpNet,
    users: usize,
}

#[derive(Clone, Copy)]
struct Link {
    flags: LinkFlags,
    /// The link has come up since its routes were dumped, so the kernel may have revived their dead next hops.
    has_come_up: bool,
}

/// What has changed in a [`Rib`] since its owner last took this.
#[derive(Default)]
pub struct Changed {
    pub prefixes: Vec<IpNet>,
    /// The lists that were created or removed.
    pub lists: Vec<RouteSetId>,
    /// Whether any list may now lead elsewhere, because a link or a nexthop object has changed.
    pub next_hops: bool,
}

pub struct Rib {
    prefixes: JointPrefixMap<IpNet, RouteSetId>,
    lists: Vec<Option<SharedList>>,
    ids: AHashMap<Arc<[Route]>, RouteSetId>,
    free_ids: Vec<RouteSetId>,
    links: AHashMap<u32, Link>,
    objects: AHashMap<u32, NextHopObject>,
    capacity: usize,
    /// Whether a prefix was left out for lack of room.
    pub is_overfull: bool,
    pub changed: Changed,
}

impl Rib {
    pub fn new(capacity: usize) -> Self {
        Self {
            prefixes: JointPrefixMap::new(),
            lists: Vec::new(),
            ids: AHashMap::new(),
            free_ids: Vec::new(),
            links: AHashMap::new(),
            objects: AHashMap::new(),
            capacity,
            is_overfull: false,
            changed: Changed::default(),
        }
    }

    pub fn id_of(&self, prefix: &IpNet) -> Option<RouteSetId> {
        self.prefixes.get(prefix).copied()
    }

    pub fn prefixes(&self) -> impl Iterator<Item = (IpNet, RouteSetId)> {
        self.prefixes.iter().map(|(prefix, id)| (prefix, *id))
    }

    pub fn list(&self, id: RouteSetId) -> Option<&SharedList> {
        self.lists.get(id.0 as usize)?.as_ref()
    }

    pub fn list_ids(&self) -> impl Iterator<Item = RouteSetId> {
        self.ids.values().copied()
    }

    fn routes_in(&self, id: Option<RouteSetId>) -> &[Route] {
        id.and_then(|id| self.list(id)).map_or(&[], |list| &list.routes)
    }

    pub fn routes(&self, prefix: &IpNet) -> &[Route] {
        self.routes_in(self.id_of(prefix))
    }

    pub fn apply(&mut self, notice: &Notice) {
        match notice {
            Notice::Route(prefix, edit, route) if is_routable(prefix) => {
                let mut routes = self.routes(prefix).to_vec();
                route_list::apply(&mut routes, *edit, route, prefix.addr().is_ipv4());
                self.set(*prefix, &routes);
            }
            Notice::NextHop(id, object) => {
                let earlier = match object {
                    Some(object) => self.objects.insert(*id, object.clone()),
                    None => self.objects.remove(id),
                };
                self.changed.next_hops |= earlier != *object;
            }
            &Notice::Link(index, flags) => {
                let earlier = self.links.get(&index).map(|link| link.flags);
                if earlier != Some(flags) {
                    let has_come_up = earlier.is_some() && flags.is_up && flags.has_carrier;
                    self.links.insert(index, Link { flags, has_come_up });
                    // The kernel removes the nexthop objects of such a link without a notification.
                    if !flags.has_carrier {
                        self.objects
                            .retain(|_, it| !matches!(it, NextHopObject::Single(hop) if hop.link == index));
                    }
                    self.changed.next_hops = true;
                }
            }
            _ => {}
        }
    }

    /// Whether the change may have removed or altered routes without a notification for each, so that only a dump can
    /// tell what is left. Call it before [`Rib::apply`].
    pub fn needs_dump_after(&self, notice: &Notice) -> bool {
        let has_hop = |is_wanted: &dyn Fn(&Hop) -> bool| {
            self.any_route(|route| matches!(&route.target, Target::Hops(hops) if hops.iter().any(is_wanted)))
                || self.objects.values().any(|it| matches!(it, NextHopObject::Single(hop) if is_wanted(hop)))
        };
        let uses_link = |link: u32| has_hop(&|hop| hop.link == link);
        let uses_source = |source: IpAddr| self.any_route(|route| route.preferred_source == Some(source));
        match *notice {
            Notice::Link(link, flags) => {
                self.links.get(&link).is_none_or(|it| it.flags != flags) && uses_link(link)
            }
            Notice::Address { link, v4, is_removed: true } => uses_link(link) || v4.is_some_and(uses_source),
            Notice::Address { link, .. } => has_hop(&|hop| hop.link == link && hop.is_dead),
            Notice::LinkDownPolicy(link) => link.is_none_or(uses_link),
            Notice::NextHop(id, None) => self.any_route(|route| route.target == Target::Object(id)),
            // The notification does not tell whether IPv6 routes of the protocol `ra` were siblings, and so have all
            // gone.
            Notice::Route(prefix @ IpNet::V6(_), Edit::Replace, ref route) => {
                self.routes(&prefix).iter().filter(|it| it.key == route.key && !it.can_have_siblings).count()
                    > 1
            }
            Notice::NextHop(..) | Notice::Route(..) | Notice::Rule => false,
        }
    }

    fn any_route(&self, is_wanted: impl Fn(&Route) -> bool) -> bool {
        self.ids.keys().any(|routes| routes.iter().any(&is_wanted))
    }

    /// The route's next hops, dead or alive, with nexthop objects looked up.
    pub fn hops(&self, route: &Route) -> Vec<Hop> {
        let single = |&(id, weight): &(u32, u16)| match self.objects.get(&id)? {
            NextHopObject::Single(hop) => Some(Hop { weight, ..*hop }),
            _ => None,
        };
        match &route.target {
            Target::Hops(hops) => hops.clone(),
            Target::Object(id) => self.members(*id).iter().filter_map(single).collect(),
            _ => Vec::new(),
        }
    }

    pub fn has_blackhole_object(&self, route: &Route) -> bool {
        let is_blackhole = |(id, _): &(u32, u16)| self.objects.get(id) == Some(&NextHopObject::Blackhole);
        matches!(route.target, Target::Object(id) if self.members(id).iter().any(is_blackhole))
    }

    /// An object that is no group counts as its own only member.
    fn members(&self, id: u32) -> Vec<(u32, u16)> {
        match self.objects.get(&id) {
            Some(NextHopObject::Group(members)) => members.clone(),
            _ => vec![(id, 1)],
        }
    }

    pub fn is_alive(&self, hop: &Hop) -> bool {
        let link = self.links.get(&hop.link);
        link.map_or(!hop.is_dead, |link| link.flags.is_up && (link.has_come_up || !hop.is_dead))
    }

    pub fn has_carrier(&self, hop: &Hop) -> bool {
        self.links.get(&hop.link).is_none_or(|link| link.flags.has_carrier)
    }

    /// Takes over what a dump has found. If the dump lacks a prefix in a table, its routes there stay if they
    /// `may_be_missed`; those prefixes and tables are returned.
    pub fn adopt(
        &mut self,
        mut dumped: Self,
        may_be_missed: impl Fn(&(IpNet, u32)) -> bool,
    ) -> Vec<(IpNet, u32)> {
        let mut kept = Vec::new();
        for (prefix, id) in self.prefixes() {
            let is_kept = |route: &&Route| {
                let table = route.key.table;
                may_be_missed(&(prefix, table))
                    && dumped.routes(&prefix).iter().all(|it| it.key.table != table)
            };
            let mut routes: Vec<_> = self.routes_in(Some(id)).iter().filter(is_kept).cloned().collect();
            if !routes.is_empty() {
                kept.extend(routes.iter().map(|route| (prefix, route.key.table)));
                routes.extend_from_slice(dumped.routes(&prefix));
                routes.sort_by_key(|route| route.key);
                dumped.set(prefix, &routes);
            }
        }
        let gone: Vec<_> =
            self.prefixes.keys().filter(|prefix| !dumped.prefixes.contains_key(prefix)).collect();
        gone.into_iter().for_each(|prefix| self.set(prefix, &[]));
        self.is_overfull = dumped.is_overfull;
        dumped.prefixes().for_each(|(prefix, id)| self.set(prefix, dumped.routes_in(Some(id))));
        (self.links, self.objects) = (dumped.links, dumped.objects);
        self.changed.next_hops = true;
        kept
    }

    fn set(&mut self, prefix: IpNet, routes: &[Route]) {
        let earlier = self.id_of(&prefix);
        if self.routes_in(earlier) == routes {
            return;
        }
        if earlier.is_none() && self.prefixes.len() >= self.capacity {
            self.is_overfull = true;
            return;
        }
        if routes.is_empty() {
            self.prefixes.remove(&prefix);
        } else {
            let id = self.acquire(prefix, routes);
            self.prefixes.insert(prefix, id);
        }
        earlier.into_iter().for_each(|id| self.release(id));
        self.changed.prefixes.push(prefix);
    }

    fn acquire(&mut self, example: IpNet, routes: &[Route]) -> RouteSetId {
        if let Some(&id) = self.ids.get(routes)
            && let Some(list) = &mut self.lists[id.0 as usize]
        {
            list.users += 1;
            return id;
        }
        let id = self.free_ids.pop().unwrap_or_else(|| {
            self.lists.push(None);
            RouteSetId(self.lists.len() as u32 - 1)
        });
        let routes = Arc::<[Route]>::from(routes);
        self.ids.insert(routes.clone(), id);
        self.lists[id.0 as usize] = Some(SharedList { routes, example, users: 1 });
        self.changed.lists.push(id);
        id
    }

    fn release(&mut self, id: RouteSetId) {
        let is_unused = |list: &mut SharedList| {
            list.users -= 1;
            list.users == 0
        };
        if let Some(list) = self.lists[id.0 as usize].take_if(is_unused) {
            self.ids.remove(&list.routes);
            self.free_ids.push(id);
            self.changed.lists.push(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use lanegate_router::{MAIN_TABLE, Rejection};

    use super::*;
    use crate::host::netlink::routing_messages::RouteKey;

    fn blackhole(prefix: &str, edit: Edit) -> Notice {
        let route = Route {
            key: RouteKey { table: MAIN_TABLE, ..RouteKey::default() },
            target: Target::Reject(Rejection::Blackhole),
            preference: 0,
            can_have_siblings: false,
            preferred_source: None,
            has_mtu: false,
            details: 0,
        };
        Notice::Route(prefix.parse().unwrap(), edit, route)
    }

    fn with_room_for_two(prefixes: &[&str]) -> Rib {
        let mut rib = Rib::new(2);
        prefixes.iter().for_each(|prefix| rib.apply(&blackhole(prefix, Edit::Create)));
        rib
    }

    #[test]
    fn a_table_stays_overfull_until_a_dump_fits() {
        let mut rib = with_room_for_two(&["10.1.0.0/16", "10.2.0.0/16", "10.3.0.0/16"]);
        rib.apply(&blackhole("10.1.0.0/16", Edit::Remove));
        assert!(rib.is_overfull);
        rib.adopt(with_room_for_two(&["10.2.0.0/16", "10.3.0.0/16"]), |_| false);
        assert!(!rib.is_overfull && rib.prefixes().count() == 2);
    }

    #[test]
    fn a_dump_that_may_have_skipped_one_table_keeps_that_tables_route() {
        let in_table_7 = || {
            let Notice::Route(prefix, edit, mut route) = blackhole("fd01::/64", Edit::Create) else {
                unreachable!()
            };
            route.key.table = 7;
            Notice::Route(prefix, edit, route)
        };
        let (mut rib, mut dump) = (with_room_for_two(&["fd01::/64"]), Rib::new(2));
        [&mut rib, &mut dump].into_iter().for_each(|it| it.apply(&in_table_7()));
        rib.changed = Changed::default();
        assert_eq!(rib.adopt(dump, |_| true), [("fd01::/64".parse().unwrap(), MAIN_TABLE)]);
        assert!(rib.changed.prefixes.is_empty());
    }

    #[test]
    fn a_dump_changes_only_what_differs_and_keeps_what_it_may_have_skipped() {
        let mut rib = with_room_for_two(&["10.1.0.0/16", "fd01::/64"]);
        let (dump, skipped) = (|| with_room_for_two(&["10.1.0.0/16"]), "fd01::/64".parse::<IpNet>().unwrap());
        rib.changed = Changed::default();
        assert_eq!(rib.adopt(dump(), |_| true), [(skipped, MAIN_TABLE)]);
        assert!(rib.changed.prefixes.is_empty());
        rib.adopt(dump(), |_| false);
        assert_eq!(rib.changed.prefixes, [skipped]);
    }
}
