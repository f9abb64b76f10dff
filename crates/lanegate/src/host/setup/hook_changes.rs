//! What the up hooks have done to the host. The host as they leave it is what reloads and repairs keep.

use std::collections::{BTreeSet, HashSet};

use anyhow::Result;

use super::Setup;
use super::drift::{Area, Object, list};
use crate::host::netlink::{Action, MAIN_TABLE, Netlink, RuleInfo};
use crate::host::plan::Item;
use crate::host::ruleset::{self, FirewallRule};

#[derive(Default)]
pub struct HookChanges {
    /// The objects of ours that a hook has removed.
    pub(super) removed: HashSet<Object>,
    /// A hook has moved the link to another network namespace, and so answers for its addresses and routes.
    has_moved_link: bool,
    /// The MTU that a hook has given the link.
    pub mtu: Option<u32>,
    pub firewall_rules: BTreeSet<FirewallRule>,
    /// The routing rules that hooks have added. Those that lead into our table go on into the journal.
    pub(super) routing_rules: Vec<RuleInfo>,
}

/// The host's rules before a hook runs.
pub struct RulesBeforeHook {
    routing: Vec<RuleInfo>,
    firewall: BTreeSet<FirewallRule>,
}

impl HookChanges {
    /// Whether a plan must leave the item out.
    pub(super) fn has_removed(&self, item: &Item) -> bool {
        match item {
            _ if self.has_moved_link
                && (!item.outlives_link() || matches!(item, Item::Unreachable { .. })) =>
            {
                true
            }
            _ if self.removed.is_empty() => false,
            Item::Firewall(_) | Item::Nat(_) => {
                self.removed.iter().any(|it| matches!(it, Object::Item(removed) if removed.displaces(item)))
            }
            _ => self.removed.contains(&Object::Item(item.clone())),
        }
    }
}

/// Removes the rules that hooks have added into our table, as `wg-quick down` does. Otherwise they would pile up.
pub fn remove_hook_rules(rules: &[RuleInfo]) {
    if !rules.is_empty()
        && let Err(error) = Netlink::open().and_then(|mut netlink| netlink.remove_rules(rules))
    {
        tracing::warn!("cannot remove the routing rules that hooks have added: {error}");
    }
}

impl Setup {
    pub fn before_hook(&mut self) -> Result<RulesBeforeHook> {
        Ok(RulesBeforeHook { routing: self.netlink.rules()?, firewall: ruleset::parse(&ruleset::list_all()) })
    }

    /// Takes what has changed since `before` as the hook's work. Updates `before` for the next hook.
    pub fn after_hook(&mut self, before: &mut RulesBeforeHook) -> Result<()> {
        let after = self.before_hook()?;
        let firewall_rules = &mut self.hook_changes.firewall_rules;
        firewall_rules.extend(after.firewall.difference(&before.firewall).cloned());
        firewall_rules.retain(|rule| after.firewall.contains(rule));
        for added in after.routing.iter().filter(|rule| !before.routing.contains(rule)) {
            // A hook that has moved one of our rules has added it again, with another priority.
            let is_moved = |it: &&mut RuleInfo| {
                (it.is_v4, it.form) == (added.is_v4, added.form) && !after.routing.contains(it)
            };
            match self.journal.rules.iter_mut().find(is_moved) {
                Some(ours) => *ours = *added,
                None => self.hook_changes.routing_rules.push(*added),
            }
        }
        *before = after;
        self.listings.iter_mut().for_each(|(item, listing)| *listing = list(item, &self.name));
        self.accept_removals()
    }

    fn accept_removals(&mut self) -> Result<()> {
        let mut removed = HashSet::new();
        for area in [Area::Rules, Area::Addresses, Area::Routes, Area::Sysctls] {
            removed.extend(self.inspection(area).run()?.missing);
        }
        let tables = self.listings.extract_if(.., |(_, listing)| listing.is_empty());
        removed.extend(tables.map(|(item, _)| Object::Item(item)));
        removed.iter().for_each(|object| tracing::debug!("a hook has removed {object}, so it stays away"));
        let route = |object: &Object| match *object {
            Object::Item(Item::Route { prefix, table }) => Some((prefix, table)),
            Object::SubnetRoute(address) => Some((address.trunc(), MAIN_TABLE)),
            _ => None,
        };
        let routes: HashSet<_> = removed.iter().filter_map(route).collect();
        self.hook_changes.has_moved_link |= self.is_link_moved;
        // An unreachable route without the route that it backs up would cut the host off from the prefix.
        for item in self.items.clone() {
            if let Item::Unreachable { prefix, table, .. } = item
                && (self.is_link_moved || routes.contains(&(prefix, table)))
                && removed.insert(Object::Item(item.clone()))
            {
                self.apply(Action::Remove, &item)?;
            }
        }
        self.hook_changes.removed.extend(removed);
        self.items.retain(|item| !self.hook_changes.has_removed(item));
        self.write_journal(&[])
    }
}
