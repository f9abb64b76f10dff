//! Brings the host from one plan to another, all or nothing. What would outlive a crash is written to a
//! journal first, so that the next `up` or `down` can remove it.

mod drift;
mod handover;
mod hook_changes;
mod nat;

use std::collections::HashSet;
use std::fs;
use std::io;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Result, bail};
use lanegate_packet::ip::{V6_HEADER_LEN, V6_MIN_MTU};
use lanegate_packet::transport::UDP_HEADER_LEN;
use lanegate_packet::tunnel::DataPlane;
use lanegate_router::Role;
use lanegate_wireguard::WireGuardData;
use rustix::io::Errno;

pub use self::drift::{Area, Drift, Object};
pub use self::handover::SetupState;
pub use self::hook_changes::remove_hook_rules;
use super::journal::Journal;
use super::netlink::{Action, LOOPBACK_LINK, MAIN_TABLE, Netlink, OwnRoutes, RouteInfo, Rule, RuleInfo};
use super::plan::{self, Item};
use super::{dns, nat_links, nat_ports};
use crate::config::{Config, MIN_MTU};
use crate::link_name::LinkName;

const FIRST_AUTOMATIC_TABLE: u32 = 51_820;
const OVERHEAD: u32 = (V6_HEADER_LEN + UDP_HEADER_LEN + WireGuardData::OVERHEAD) as u32;
/// Gives the usual 1400 on Ethernet, with which every suite fits, also in UDP over IPv6.
const IPSEC_OVERHEAD: u32 = 100;
const ETHERNET_MTU: u32 = 1500;
const VALID_MARKS: &str = "/proc/sys/net/ipv4/conf/all/src_valid_mark";

/// What the gateway has put on the host.
pub struct Setup {
    name: LinkName,
    /// The index that the link has, or last had, in our network namespace.
    pub link: u32,
    is_link_moved: bool,
    pub netlink: Netlink,
    pub items: Vec<Item>,
    /// The journal's other fields. Its `items` is empty here, and is filled only when the journal is written.
    pub journal: Journal,
    /// Rises with each change of `items`, and with each repair by a reload.
    generation: u64,
    /// Each item that is firewall rules, with those rules as the host listed them after we or a hook last wrote them.
    listings: Vec<(Item, String)>,
    pub hook_changes: hook_changes::HookChanges,
    nat: nat::NatState,
    /// See [`Self::suspend_nat`].
    suspended_nat: Option<Item>,
    has_warned_of_ipv6: bool,
    is_valid_marks_read_only: bool,
}

/// A change of plan whose new items are on the host, and whose outdated ones are not removed yet.
#[derive(Default)]
pub struct Transaction {
    plan: Vec<Item>,
    /// Those of the plan's new items that the host did not have already.
    added: Vec<Item>,
    has_new_rule: bool,
}

fn errno(error: &anyhow::Error) -> Option<Errno> {
    error.downcast_ref::<io::Error>().and_then(Errno::from_io_error)
}

/// Returns a test of whether the items reserve a TCP or UDP port.
fn reservations(items: &[Item]) -> impl Fn(u16) -> bool + use<> {
    let range = |item: &Item| if let Item::ReservedPorts(range) = item { Some(range.clone()) } else { None };
    let ranges: Vec<_> = items.iter().filter_map(range).collect();
    move |port| ranges.iter().any(|range| range.contains(&port))
}

fn missing_from(list: &[Item], other: &[Item]) -> Vec<Item> {
    let other: HashSet<_> = other.iter().collect();
    list.iter().filter(|item| !other.contains(item)).cloned().collect()
}

fn is_on(sysctl: impl AsRef<Path>) -> bool {
    fs::read_to_string(sysctl).is_ok_and(|value| value.trim() == "1")
}

/// Removes the items that a crashed gateway has left, and returns its journal.
pub fn undo_leftovers(name: &LinkName) -> Result<Option<Journal>> {
    let Some(journal) = Journal::read(name)? else { return Ok(None) };
    let mut setup = Setup::new(name, 0, journal)?;
    setup.commit(Transaction::default());
    Ok(Some(setup.journal))
}

impl Setup {
    /// Starts from the items that `journal` lists.
    pub fn new(name: &LinkName, link: u32, mut journal: Journal) -> Result<Self> {
        Ok(Self {
            name: name.clone(),
            link,
            is_link_moved: false,
            netlink: Netlink::open()?,
            items: std::mem::take(&mut journal.items),
            journal,
            generation: 0,
            listings: Vec::new(),
            hook_changes: Default::default(),
            nat: Default::default(),
            suspended_nat: None,
            has_warned_of_ipv6: false,
            is_valid_marks_read_only: false,
        })
    }

    /// Removes what an earlier gateway has left, except for its [`Self::fail_closed_items`], which stay until a new
    /// plan replaces them. Its NAT is suspended. Also returns whether that gateway has crashed.
    pub fn take_over(name: &LinkName, file: &Path, link: u32) -> Result<(Self, bool)> {
        let earlier = Journal::read(name)?;
        let has_crashed = earlier.as_ref().is_some_and(|journal| !journal.ran_down_hooks);
        let (file, earlier) = (file.to_str().map(str::to_owned), earlier.unwrap_or_default());
        let mut setup =
            Self::new(name, link, Journal { file, ran_down_hooks: false, processes: Vec::new(), ..earlier })?;
        setup.suspend_nat();
        setup.commit(Transaction { plan: setup.fail_closed_items(), ..Transaction::default() });
        // Someone may have removed an item by hand. Routes are added again now, and rules with the next plan.
        let (listed, known) = (setup.netlink.rules()?, std::mem::take(&mut setup.journal.rules));
        for item in std::mem::take(&mut setup.items) {
            if let Item::Rule { is_v4, rule } = item {
                // The journal of release 0.1.0 has no priorities.
                let known = known.iter().find(|it| it.is(is_v4, rule));
                let is_ours = |it: &&RuleInfo| known.map_or(it.is(is_v4, rule), |known| known == *it);
                let Some(ours) = listed.iter().find(is_ours) else { continue };
                setup.journal.rules.push(*ours);
            } else {
                setup.add_all(std::slice::from_ref(&item), &mut Vec::new())?;
            }
            setup.items.push(item);
        }
        Ok((setup, has_crashed))
    }

    /// Notes the link's index, or with `None` that it is in another network namespace.
    pub fn locate_link(&mut self, index: Option<u32>) {
        (self.link, self.is_link_moved) = (index.unwrap_or(self.link), index.is_none());
    }

    /// The items that keep the tunnel's traffic refused while no gateway runs.
    pub fn fail_closed_items(&self) -> Vec<Item> {
        self.items.iter().filter(|item| item.fails_closed()).cloned().collect()
    }

    pub fn free_table(&mut self) -> Result<u32> {
        let mut used = HashSet::new();
        self.netlink.routes(|route| used.extend([route.table]))?;
        Ok((FIRST_AUTOMATIC_TABLE..u32::MAX).find(|table| !used.contains(table)).unwrap_or(u32::MAX))
    }

    /// The file's MTU, or else the largest whose outer packets fit the routes to all endpoints.
    pub fn mtu_for(&mut self, config: &Config, endpoints: &HashSet<IpAddr>, mark: u32) -> Result<u32> {
        if let Some(mtu) = config.interface.mtu {
            return Ok(mtu.into());
        }
        let port_mtu = |role| plan::dpdk_ports(config, role).map(|port| port.mtu as u32).min();
        let underlay_mtu =
            match port_mtu(Role::Outside).or(port_mtu(Role::Inside).filter(|_| !config.uses_kernel())) {
                Some(mtu) => mtu,
                None => self.route_mtu(endpoints, mark)?.unwrap_or(ETHERNET_MTU),
            };
        // IPv6 needs its minimum even if the underlay must then fragment.
        let least = if config.carries(false) { V6_MIN_MTU as u32 } else { MIN_MTU.into() };
        let overhead = if config.ipsec.is_empty() { OVERHEAD } else { IPSEC_OVERHEAD };
        Ok(underlay_mtu.min(u16::MAX.into()).saturating_sub(overhead).max(least))
    }

    /// The smallest MTU on the host's routes to the endpoints. Without any, that of the first IPv4 default route.
    fn route_mtu(&mut self, endpoints: &HashSet<IpAddr>, mark: u32) -> Result<Option<u32>> {
        let Self { link: own_link, netlink, .. } = self;
        let next_hop = |route: RouteInfo| Some((route.link.filter(|link| link != own_link)?, route.mtu));
        let routes = endpoints.iter().filter_map(|&ip| netlink.route_to(ip, None, mark));
        let mut next_hops: HashSet<_> = routes.filter_map(next_hop).collect();
        if next_hops.is_empty() {
            netlink.routes(|route| {
                let is_default = route.prefix.prefix_len() == 0 && route.prefix.addr().is_ipv4();
                if is_default && route.table == MAIN_TABLE && next_hops.is_empty() {
                    next_hops.extend(next_hop(route));
                }
            })?;
        }
        let mtu = |(link, mtu): (u32, Option<u32>)| mtu.or_else(|| Some(netlink.link_at(link).ok()??.mtu));
        Ok(next_hops.into_iter().filter_map(mtu).min())
    }

    /// The mark that our rules exempt from a default route into the tunnel, if we have such rules.
    pub fn mark(&self) -> Option<u32> {
        self.items_after_routes().find_map(|it| {
            if let Item::Rule { rule: Rule::Unmarked(mark), .. } = it { Some(*mark) } else { None }
        })
    }

    /// Adds the new items of `plan`, except for those that a hook has removed. If that fails, the host is as it was.
    pub fn begin(&mut self, mut plan: Vec<Item>) -> Result<Transaction> {
        plan.retain(|item| !self.hook_changes.has_removed(item));
        let new = missing_from(&plan, &self.items);
        if !new.is_empty() {
            self.write_journal(&new)?;
        }
        let has_new_rule = new.iter().any(|item| matches!(item, Item::Rule { .. }));
        let mut transaction = Transaction { plan, added: Vec::new(), has_new_rule };
        if let Err(error) = self.add_all(&new, &mut transaction.added) {
            self.roll_back(transaction);
            return Err(error);
        }
        Ok(transaction)
    }

    pub fn roll_back(&mut self, transaction: Transaction) {
        let earlier = std::mem::take(&mut self.items);
        self.remove_all(&transaction.added, earlier, true);
    }

    /// Removes the items that the new plan no longer has.
    pub fn commit(&mut self, Transaction { plan, has_new_rule, .. }: Transaction) {
        self.remove_all(&missing_from(&self.items, &plan), plan, false);
        // Without a new rule the order stays, also if a hook has changed it.
        if has_new_rule {
            [true, false].into_iter().for_each(|is_v4| self.reorder_rules(is_v4));
            self.write_journal(&[]).unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
    }

    /// The kernel must look at the plan's last rule first. It puts a new rule ahead of all others, and an earlier
    /// release may have left another order, so the rules from the first misplaced one on are added again.
    fn reorder_rules(&mut self, is_v4: bool) {
        let with_priority = |item: &Item| match *item {
            Item::Rule { is_v4: version, rule } if version == is_v4 => {
                Some((rule, self.rule_priority(is_v4, rule)?))
            }
            _ => None,
        };
        let rules: Vec<_> = self.items.iter().filter_map(with_priority).collect();
        let in_place = 1 + rules.windows(2).take_while(|pair| pair[1].1 < pair[0].1).count();
        // Without the mark's rule, even for a moment, packets would leave in the clear.
        for (rule, _) in rules.into_iter().skip(in_place).filter(|(it, _)| !matches!(it, Rule::Unmarked(_))) {
            let rule = &Item::Rule { is_v4, rule };
            if let Err(error) = self.apply(Action::Remove, rule).and_then(|()| self.apply(Action::Add, rule))
            {
                tracing::warn!("cannot move {rule}: {error:#}");
            }
        }
    }

    /// The plan's last items, which are few: all but the link's addresses and the routes for peers. The last comes
    /// first.
    fn items_after_routes(&self) -> impl Iterator<Item = &Item> {
        self.items
            .iter()
            .rev()
            .take_while(|item| !matches!(item, Item::Route { .. } | Item::Unreachable { .. }))
    }

    /// The service addresses that are ours to add. A node that leaves nothing to the kernel needs none.
    pub fn service_items(&mut self, config: &Config) -> Result<Vec<Item>> {
        if config.interface.service_addresses.is_empty() || !config.uses_kernel() {
            return Ok(Vec::new());
        }
        let on_host = self.netlink.usable_addresses()?;
        let is_ours = |it: IpAddr| self.items_after_routes().any(|item| *item == Item::ServiceAddress(it));
        let addresses = config.interface.service_addresses.iter().copied();
        Ok(addresses.filter(|it| is_ours(*it) || !on_host.contains(it)).map(Item::ServiceAddress).collect())
    }

    fn rule_priority(&self, is_v4: bool, rule: Rule) -> Option<u32> {
        self.journal.rules.iter().find(|it| it.is(is_v4, rule)).map(|it| it.priority)
    }

    fn add_all(&mut self, items: &[Item], added: &mut Vec<Item>) -> Result<()> {
        let mut routed_here: Option<OwnRoutes> = None;
        for item in items {
            let Err(error) = self.apply(Action::Add, item) else {
                added.push(item.clone());
                continue;
            };
            match (errno(&error), item) {
                (Some(Errno::EXIST), Item::Route { prefix, table }) => {
                    let routes = routed_here.take().map_or_else(|| OwnRoutes::read(Some(self.link)), Ok)?;
                    if !routed_here.insert(routes).into_link.contains(&(*prefix, *table)) {
                        bail!(super::plan::route_taken(*prefix));
                    }
                }
                // A route into a link that is down is added by the repair, when the link comes up.
                (Some(Errno::EXIST), _) | (Some(Errno::NETDOWN), Item::Route { .. } | Item::PortRoute(_)) => {
                }
                (Some(Errno::ACCESS | Errno::AFNOSUPPORT | Errno::OPNOTSUPP), _) if item.is_v6() => {
                    if !std::mem::replace(&mut self.has_warned_of_ipv6, true) {
                        tracing::warn!("IPv6 is turned off on this host, so {} carries only IPv4", self.name);
                    }
                }
                _ => {
                    // The NAT's table may be there even though its sysctls could not be set.
                    added.extend(matches!(item, Item::Nat(_)).then(|| item.clone()));
                    return Err(error.context(format!("cannot set up {item}")));
                }
            }
        }
        Ok(())
    }

    fn remove_all(&mut self, items: &[Item], remaining: Vec<Item>, is_rollback: bool) {
        let kept_ports = reservations(&remaining);
        // `ValidMarks` goes last: it stays on while any fwmark rule exists, so ours must be gone by then.
        let (last, first): (Vec<_>, Vec<_>) = items.iter().rev().partition(|item| **item == Item::ValidMarks);
        for item in first.into_iter().chain(last) {
            let is_singular = item.displaces(item);
            let successor = remaining.iter().take_while(|_| is_singular).find(|other| other.displaces(item));
            let removed = match (item, successor) {
                // With iptables the earlier rules are still there, and a rollback must not double them.
                (Item::Firewall(rules), Some(Item::Firewall(earlier))) if is_rollback => {
                    rules.remove(&self.name, true).and(earlier.remove(&self.name, true))
                }
                (Item::Firewall(rules), Some(successor)) => {
                    rules.remove(&self.name, true).map(|()| self.note_listing(successor))
                }
                (Item::ReservedPorts(range), _) => nat_ports::reserve(range, false, &kept_ports),
                (_, Some(_)) => Ok(()),
                (_, None) => self.apply(Action::Remove, item),
            };
            let outcome =
                successor.filter(|_| is_rollback).map_or(removed, |earlier| self.apply(Action::Add, earlier));
            let is_gone = |error: &anyhow::Error| {
                matches!(errno(error), Some(Errno::SRCH | Errno::NOENT | Errno::NODEV | Errno::ADDRNOTAVAIL))
                    || (item.is_v6() && self.has_warned_of_ipv6)
            };
            if let Some(error) = outcome.err().filter(|error| !is_gone(error)) {
                tracing::warn!("cannot remove {item}: {error:#}");
            }
        }
        self.items = remaining;
        // Removing an address also removes the others of its subnet, and removing the last one the link's routes.
        if items.iter().any(|item| matches!(item, Item::Address(_))) {
            let is_lost = |item: &&Item| !item.outlives_link() && **item != Item::LinkUp;
            let on_link: Vec<_> = self.items.iter().filter(is_lost).cloned().collect();
            self.add_all(&on_link, &mut Vec::new()).unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
        if let Err(error) = self.write_journal(&[]) {
            tracing::warn!("{error:#}");
        }
    }

    fn apply(&mut self, action: Action, item: &Item) -> Result<()> {
        let Self { name, link, netlink, journal, .. } = self;
        match (item, action) {
            // Whoever has moved the link to another namespace gives it its addresses and routes there.
            _ if self.is_link_moved && !item.outlives_link() => {}
            (Item::Address(address), _) => netlink.address(action, *link, *address)?,
            (Item::LinkUp, Action::Add) => netlink.set_up(*link)?,
            (Item::LinkUp, Action::Remove) => {}
            (Item::Dns { servers, domains }, Action::Add) => dns::set(name, servers, domains)?,
            (Item::Dns { .. }, Action::Remove) => dns::unset(name)?,
            (Item::Route { prefix, table }, _) => {
                netlink.route(action, *prefix, *table, Some(*link), None)?
            }
            (Item::PortRoute(prefix), _) => netlink.route(
                action,
                *prefix,
                MAIN_TABLE,
                Some(*link),
                Some(plan::PORT_ROUTE_METRIC + *link),
            )?,
            (Item::Unreachable { prefix, table, metric }, _) => {
                netlink.route(action, *prefix, *table, None, Some(*metric))?
            }
            (&Item::Rule { is_v4, rule }, Action::Add) => {
                journal.rules.push(netlink.add_rule(is_v4, rule, None)?)
            }
            (&Item::Rule { is_v4, rule }, Action::Remove) => {
                let priority = self.rule_priority(is_v4, rule);
                self.journal.rules.retain(|it| !it.is(is_v4, rule));
                self.netlink.remove_rule(is_v4, rule, priority)?
            }
            (Item::Firewall(rules), Action::Add) => rules.install(name)?,
            (Item::Firewall(rules), Action::Remove) => rules.remove(name, false)?,
            (Item::Nat(nat), Action::Add) => nat.install(&self.name, self.nat_listing(), &self.nat.links)?,
            (Item::Nat(nat), Action::Remove) => {
                let other_tunnels = nat_links::other_tunnels(netlink, name)?;
                nat.remove(&self.name, self.nat_listing(), &other_tunnels)?
            }
            (Item::ServiceAddress(address), _) => {
                netlink.address(action, LOOPBACK_LINK, (*address).into())?
            }
            (Item::NatAddress { link, address }, _) => netlink.address(action, *link, (*address).into())?,
            (Item::ReservedPorts(range), _) => nat_ports::reserve(range, action == Action::Add, |_| false)?,
            (Item::ValidMarks, Action::Add) => self.turn_on_valid_marks(),
            (Item::ValidMarks, Action::Remove) => {
                if std::mem::take(&mut journal.turned_on_valid_marks)
                    && !netlink.has_ipv4_mark_rule(&journal.hook_rules)?
                {
                    fs::write(VALID_MARKS, "0")?;
                }
            }
        }
        match (item, action) {
            (Item::Firewall(_) | Item::Nat(_), Action::Add) => self.note_listing(item),
            (_, Action::Add) => {}
            (_, Action::Remove) => self.listings.retain(|(listed, _)| !listed.displaces(item)),
        }
        Ok(())
    }

    /// Takes the firewall rules that the host now has of this item as those to keep.
    fn note_listing(&mut self, item: &Item) {
        self.listings.retain(|(listed, _)| !listed.displaces(item));
        self.listings.push((item.clone(), drift::list(item, &self.name)));
    }

    /// In a container the sysctl is read-only, and it matters only under a strict reverse-path filter.
    fn turn_on_valid_marks(&mut self) {
        if is_on(VALID_MARKS) {
            return;
        }
        self.journal.turned_on_valid_marks = fs::write(VALID_MARKS, "1").is_ok();
        self.is_valid_marks_read_only = !self.journal.turned_on_valid_marks;
        let mut links = fs::read_dir("/proc/sys/net/ipv4/conf").into_iter().flatten().flatten();
        if self.is_valid_marks_read_only && links.any(|link| is_on(link.path().join("rp_filter"))) {
            tracing::warn!(
                "{VALID_MARKS} is read-only and rp_filter is strict, so replies from peers may be dropped; \
                 start the container with `--sysctl net.ipv4.conf.all.src_valid_mark=1`"
            );
        }
    }

    /// Every change of `items` must end with a call of this.
    fn write_journal(&mut self, upcoming: &[Item]) -> Result<()> {
        self.generation += 1;
        let table = self.mark();
        self.journal
            .hook_rules
            .extend(self.hook_changes.routing_rules.extract_if(.., |it| Some(it.table) == table));
        if self.items.is_empty() && upcoming.is_empty() && self.suspended_nat.is_none() {
            return Journal::remove(&self.name);
        }
        let lasting =
            self.items.iter().chain(upcoming).chain(&self.suspended_nat).filter(|item| item.outlives_link());
        self.journal.write(&self.name, lasting.cloned().collect())
    }
}
