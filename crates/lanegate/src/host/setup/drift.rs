//! Finds the addresses, routes, rules, firewall tables and sysctls of ours that other programs have removed from the
//! host, and restores them.

use std::collections::HashSet;
use std::{fmt, io};

use anyhow::Result;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Setup, VALID_MARKS, is_on};
use crate::host::nat_links::NatLinks;
use crate::host::netlink::{Action, LOOPBACK_LINK, MAIN_TABLE, Netlink, OwnRoutes, RuleInfo};
use crate::host::plan::{self, Item};
use crate::host::ruleset;
use crate::host::sysctl::Sysctl;
use crate::host::{firewall, nat_links, nat_ports};
use crate::link_name::LinkName;

/// The flag with which nftables lists a table that is switched off.
const DORMANT: &str = "flags dormant";

/// The parts of the host that are inspected one by one, as each has its own notifications and its own cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Area {
    Rules,
    Addresses,
    Routes,
    /// Our own firewall tables.
    Tables,
    Sysctls,
}

impl Area {
    /// In the order of repair: rules first, as traffic may leak without them, and a route needs its address.
    pub const ALL: [Self; 5] = [Self::Rules, Self::Addresses, Self::Routes, Self::Tables, Self::Sysctls];
}

/// Something of ours that another program can take away: an item of the plan, or what comes with one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Object {
    Item(Item),
    /// The route that the kernel makes for the subnet of this address.
    SubnetRoute(IpNet),
    Sysctl(Sysctl),
}

impl Object {
    /// Names the first of the objects, and counts the rest.
    pub fn summary<'a>(objects: impl IntoIterator<Item = &'a Self>) -> Option<String> {
        match objects.into_iter().collect::<Vec<_>>()[..] {
            [] => None,
            [only] => Some(only.to_string()),
            [first, second] => Some(format!("{first} and {second}")),
            [first, ref rest @ ..] => Some(format!("{first} and {} more", rest.len())),
        }
    }

    pub fn is_nat_table(&self) -> bool {
        matches!(self, Self::Item(Item::Nat(_)))
    }
}

impl fmt::Display for Object {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Item(item) => item.fmt(out),
            Self::SubnetRoute(address) => write!(out, "the route to {}", address.trunc()),
            Self::Sysctl(sysctl) => sysctl.fmt(out),
        }
    }
}

/// What the host should have in one area, copied so that another thread can compare the host with it.
pub struct Inspection {
    area: Area,
    name: LinkName,
    /// The tunnel's link, unless it is in another network namespace.
    link: Option<u32>,
    objects: Vec<Object>,
    rules: Vec<RuleInfo>,
    listings: Vec<(Item, String)>,
    nat_links: NatLinks,
    generation: u64,
}

pub struct Drift {
    pub area: Area,
    pub missing: Vec<Object>,
    /// The link's addresses and routes do not count as missing while it is down.
    pub is_link_down: bool,
    generation: u64,
}

impl Inspection {
    pub fn is_empty(&self) -> bool {
        self.objects.is_empty()
    }

    pub fn run(self) -> Result<Drift> {
        let Self { area, name, mut link, objects: mut missing, rules, listings, nat_links, generation } =
            self;
        let mut is_link_down = false;
        if let (Some(index), Area::Addresses | Area::Routes) = (link, area) {
            is_link_down = !Netlink::open()?.link_at(index)?.is_some_and(|it| it.is_up);
            link = link.filter(|_| !is_link_down);
        }
        match area {
            _ if missing.is_empty() => {}
            Area::Rules => {
                let listed = Netlink::open()?.rules()?;
                let is_there = |is_v4, rule| rules.iter().any(|it| it.is(is_v4, rule) && listed.contains(it));
                missing.retain(
                    |it| matches!(it, &Object::Item(Item::Rule { is_v4, rule }) if !is_there(is_v4, rule)),
                );
            }
            Area::Addresses => {
                let listed: HashSet<_> = Netlink::open()?.addresses()?.into_iter().collect();
                missing.retain(|object| match *object {
                    Object::Item(Item::Address(it)) => link.is_some_and(|link| !listed.contains(&(link, it))),
                    Object::Item(Item::ServiceAddress(address)) => {
                        !listed.contains(&(LOOPBACK_LINK, address.into()))
                    }
                    Object::Item(Item::NatAddress { link, address }) => {
                        !listed.contains(&(link, address.into()))
                    }
                    _ => false,
                });
            }
            Area::Routes => {
                let routes = OwnRoutes::read(link)?;
                let lacks = |prefix, table| link.is_some() && !routes.into_link.contains(&(prefix, table));
                missing.retain(|object| match *object {
                    Object::Item(Item::Route { prefix, table }) => lacks(prefix, table),
                    Object::Item(Item::PortRoute(prefix)) => lacks(prefix, MAIN_TABLE),
                    Object::SubnetRoute(address) => lacks(address.trunc(), MAIN_TABLE),
                    Object::Item(Item::Unreachable { prefix, table, metric }) => {
                        !routes.unreachable.contains(&(prefix, table, metric))
                    }
                    _ => false,
                });
            }
            Area::Tables => {
                let is_damaged = |(item, listing): &&(Item, String)| {
                    let now = list(item, &name);
                    let (mut wanted, rules) = (ruleset::parse(listing), ruleset::parse(&now));
                    wanted.retain(|rule| !nat_links::CHAINS.contains(&rule.chain.as_str()));
                    now.is_empty()
                        || now.contains(DORMANT) != listing.contains(DORMANT)
                        || !wanted.is_subset(&rules)
                        || (matches!(item, Item::Nat(_)) && !nat_links.are_in(&rules))
                };
                missing =
                    listings.iter().filter(is_damaged).map(|(item, _)| Object::Item(item.clone())).collect();
            }
            Area::Sysctls => {
                let is_forwarding_off = Sysctl::Forwarding { is_v4: true }.is_set_to(false);
                missing.retain(|object| match object {
                    Object::Sysctl(Sysctl::LinkForwarding { .. }) if is_forwarding_off => false,
                    Object::Sysctl(sysctl) => sysctl.is_set_to(false),
                    Object::Item(Item::ReservedPorts(range)) => !nat_ports::is_reserved(range),
                    _ => !is_on(VALID_MARKS),
                });
            }
        }
        Ok(Drift { area, missing, is_link_down, generation })
    }
}

/// The firewall rules that the host has of this item. The text is empty if they are gone.
pub(super) fn list(item: &Item, name: &LinkName) -> String {
    match item {
        Item::Firewall(rules) => rules.list(name),
        _ => ruleset::list_table("inet", &firewall::table_name(name)).unwrap_or_default(),
    }
}

impl Setup {
    pub fn inspection(&self, area: Area) -> Inspection {
        let mut objects = Vec::new();
        match area {
            Area::Addresses | Area::Routes => {
                self.items.iter().for_each(|it| self.add_objects(it, area, &mut objects))
            }
            _ => self.items_after_routes().for_each(|it| self.add_objects(it, area, &mut objects)),
        }
        objects.retain(|object| !self.hook_changes.removed.contains(object));
        Inspection {
            area,
            name: self.name.clone(),
            link: (!self.is_link_moved).then_some(self.link),
            objects,
            rules: self.journal.rules.clone(),
            listings: if area == Area::Tables { self.listings.clone() } else { Vec::new() },
            nat_links: self.nat.links.clone(),
            generation: self.generation,
        }
    }

    fn add_objects(&self, item: &Item, area: Area, objects: &mut Vec<Object>) {
        match (area, item) {
            // IPv6 items that the host has refused from the start do not count as missing.
            _ if item.is_v6() && self.has_warned_of_ipv6 => {}
            (Area::Sysctls, Item::ValidMarks) if self.is_valid_marks_read_only => {}
            (Area::Routes, Item::Address(address)) => {
                let is_same = |it: &Object| matches!(it, Object::SubnetRoute(other) if other.trunc() == address.trunc());
                let is_first = plan::has_subnet(address) && !objects.iter().any(is_same);
                objects.extend(is_first.then_some(Object::SubnetRoute(*address)))
            }
            (Area::Sysctls, Item::Nat(nat)) => objects
                .extend(nat.needed_sysctls(&self.name, self.nat_listing()).into_iter().map(Object::Sysctl)),
            (Area::Rules, Item::Rule { .. })
            | (Area::Addresses, Item::Address(_) | Item::NatAddress { .. } | Item::ServiceAddress(_))
            | (Area::Routes, Item::Route { .. } | Item::PortRoute(_) | Item::Unreachable { .. })
            | (Area::Tables, Item::Firewall(_) | Item::Nat(_))
            | (Area::Sysctls, Item::ValidMarks | Item::ReservedPorts(_)) => {
                objects.push(Object::Item(item.clone()))
            }
            _ => {}
        }
    }

    /// Makes every running inspection stale.
    pub fn invalidate_inspections(&mut self) {
        self.generation += 1;
    }

    /// Whether the plan has changed since the inspection began, or a reload has repaired the host. Its result then
    /// means nothing.
    pub fn is_stale(&self, drift: &Drift) -> bool {
        drift.generation != self.generation
    }

    /// Puts the object back as it was after the hooks. Returns false if it was there after all.
    pub fn restore(&mut self, object: &Object) -> Result<bool> {
        // Firewall rules that were gone before they could be listed are installed anew.
        let listing = self
            .listings
            .iter()
            .find(|(item, text)| matches!(object, Object::Item(it) if it == item) && !text.is_empty());
        let restored = match object {
            Object::SubnetRoute(address) => {
                self.netlink.restore_subnet_route(*address, self.link).map_err(Into::into)
            }
            Object::Sysctl(sysctl) => sysctl.set_to(true),
            &Object::Item(Item::Route { prefix, table }) if Some(table) == self.mark() => {
                self.netlink.replace_route(prefix, table, self.link).map_err(Into::into)
            }
            &Object::Item(Item::Route { prefix, table }) => {
                self.netlink.restore_route(prefix, table, self.link).map_err(Into::into)
            }
            // The rule keeps its priority, and so its place among the rules of hooks and of other gateways.
            &Object::Item(Item::Rule { is_v4, rule }) => {
                let priority = self.rule_priority(is_v4, rule);
                self.netlink.add_rule(is_v4, rule, priority).map(drop).map_err(Into::into)
            }
            Object::Item(Item::Firewall(rules)) if let Some((_, text)) = listing => {
                rules.restore(&self.name, text)
            }
            Object::Item(Item::Nat(nat)) if let Some((_, text)) = listing => {
                nat.restore(&self.name, text, &self.nat.links)
            }
            Object::Item(Item::ValidMarks) => std::fs::write(VALID_MARKS, "1").map_err(Into::into),
            Object::Item(item) => self.apply(Action::Add, item),
        };
        match restored {
            Err(error)
                if error
                    .downcast_ref()
                    .is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::AlreadyExists) =>
            {
                Ok(false)
            }
            restored => restored.map(|()| true),
        }
    }

    /// The NAT's table as it should be.
    pub(super) fn nat_listing(&self) -> &str {
        self.listings.iter().find(|(item, _)| matches!(item, Item::Nat(_))).map_or("", |(_, text)| text)
    }
}
