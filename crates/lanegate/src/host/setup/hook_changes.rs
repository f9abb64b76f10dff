//! What the up hooks have done to the host. The host as they leave it is what reloads and repairs keep.

use std::collections::{BTreeSet, HashSet};

use anyhow::Result;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Setup;
use super::drift::{Area, Object, list};
use crate::host::netlink::{Action, MAIN_TABLE, Netlink, RuleInfo};
use crate::host::plan::Item;
use crate::host::ruleset::{self, FirewallRule};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HookChanges {
    /// The objects of ours that a hook has removed.
    pub(super) removed: HashSet<Object>,
    /// The unreachable routes that we have removed ourselves, as a hook has removed the routes in front of them.
    withdrawn: HashSet<Item>,
    /// A hook has moved the link to another network namespace, and so is responsible for its addresses and routes.
    has_moved_link: bool,
    /// The MTU that a hook has given the link.
    pub mtu: Option<u32>,
    pub firewall_rules: BTreeSet<FirewallRule>,
    /// The routing rules that hooks have added. Those that lead into our table are also recorded in the journal.
    pub(super) routing_rules: Vec<RuleInfo>,
}

/// The host's rules before a hook runs.
pub struct RulesBeforeHook {
    routing: Vec<RuleInfo>,
    firewall: BTreeSet<FirewallRule>,
}

impl HookChanges {
    /// The prefixes whose routes of ours a hook has removed, or has replaced with its own.
    pub fn removed_routes(&self) -> impl Iterator<Item = IpNet> {
        let prefix = |it: &Object| {
            if let Object::Item(Item::Route { prefix, .. }) = it { Some(*prefix) } else { None }
        };
        self.removed.iter().filter_map(prefix)
    }

    /// Whether a plan must leave the item out.
    pub(super) fn has_removed(&self, item: &Item) -> bool {
        let needs_link = !item.outlives_link() || matches!(item, Item::Unreachable { .. });
        (self.has_moved_link && needs_link)
            || (!self.removed.is_empty() && self.removed.contains(&Object::Item(item.clone())))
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

    /// Takes the rules that are new since `before` as the hook's work. Updates `before` for the next hook.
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
        self.write_journal(&[])
    }

    /// After each PostUp hook: finds our objects that the hooks have removed so far. A later hook may still add one
    /// again.
    pub fn note_removals(&mut self) -> Result<()> {
        self.hook_changes.removed.clear();
        let mut removed = HashSet::new();
        for area in [Area::Rules, Area::Addresses, Area::Routes, Area::Sysctls] {
            removed.extend(self.inspection(area).run()?.missing);
        }
        for (item, listing) in &mut self.listings {
            *listing = list(item, &self.name);
            removed.extend(listing.is_empty().then(|| Object::Item(item.clone())));
        }
        let route = |object: &Object| match *object {
            Object::Item(Item::Route { prefix, table }) => Some((prefix, table)),
            Object::SubnetRoute(address) => Some((address.trunc(), MAIN_TABLE)),
            _ => None,
        };
        let routes: HashSet<_> = removed.iter().filter_map(route).collect();
        // An unreachable route without the route that it backs up would cut the host off from the prefix.
        for item in self.items.clone() {
            let Item::Unreachable { prefix, table, .. } = item else { continue };
            let object = Object::Item(item.clone());
            if self.is_link_moved || routes.contains(&(prefix, table)) {
                if removed.insert(object) {
                    self.apply(Action::Remove, &item)?;
                    self.hook_changes.withdrawn.insert(item);
                }
            } else if self.hook_changes.withdrawn.remove(&item) && removed.remove(&object) {
                self.apply(Action::Add, &item)?;
            }
        }
        self.hook_changes.removed = removed;
        Ok(())
    }

    /// After the last PostUp hook: what the hooks have removed is no longer part of any plan.
    pub fn accept_removals(&mut self) -> Result<()> {
        let Self { hook_changes: changes, items, listings, journal, .. } = self;
        changes.has_moved_link = self.is_link_moved;
        if let Some(list) = Object::summary(&changes.removed) {
            tracing::info!("the hooks have removed {list}, which Lanegate will not restore");
        }
        items.retain(|item| !changes.has_removed(item));
        listings.retain(|(item, _)| !changes.has_removed(item));
        let is_kept = |is_v4, rule| !changes.has_removed(&Item::Rule { is_v4, rule });
        journal.rules.retain(|it| it.form.is_some_and(|rule| is_kept(it.is_v4, rule)));
        self.write_journal(&[])
    }

    /// Restores the rules and routes that an earlier gateway has left, if a hook has removed them before we set the
    /// link up. Such a hook only means to clean up.
    pub fn restore_fail_closed_items(&mut self) -> Result<()> {
        if self.items.is_empty() {
            return Ok(());
        }
        for area in Area::ALL {
            self.inspection(area)
                .run()?
                .missing
                .iter()
                .try_for_each(|object| self.restore(object).map(drop))?;
        }
        Ok(())
    }
}
