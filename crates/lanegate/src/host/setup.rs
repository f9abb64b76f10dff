//! Brings the host from one plan to another, all or nothing. What would outlive a crash is written to a
//! journal first, so that the next `up` or `down` can remove it.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use rustix::io::Errno;

use super::journal::Journal;
use super::nat::KernelNat;
use super::netlink::{Action, MAIN_TABLE, Netlink, Rule};
use super::plan::{self, Item};
use super::predecessor::Process;
use super::{dns, nat_ports};
use crate::config::role_values::every_address;
use crate::config::{Config, Interface};
use crate::link_name::LinkName;

const PORT_ROUTE_METRIC: u32 = 1_000_000;
const VALID_MARKS: &str = "/proc/sys/net/ipv4/conf/all/src_valid_mark";

pub struct Setup {
    name: LinkName,
    file: PathBuf,
    link: u32,
    pub netlink: Netlink,
    items: Vec<Item>,
    turned_on_valid_marks: bool,
    pub ran_down_hooks: bool,
    /// The supervisor and the packet process, for whom the next start must wait.
    pub processes: Vec<Process>,
    has_warned_of_ipv6: bool,
}

fn errno(error: &anyhow::Error) -> Option<Errno> {
    error.downcast_ref::<io::Error>().and_then(Errno::from_io_error)
}

/// Tells whether the items reserve a port.
fn reservations(items: &[Item]) -> impl Fn(u16) -> bool + use<> {
    let range = |item: &Item| if let Item::ReservedPorts(range) = item { Some(range.clone()) } else { None };
    let ranges: Vec<_> = items.iter().filter_map(range).collect();
    move |port| ranges.iter().any(|range| range.contains(&port))
}

fn missing_from(list: &[Item], other: &[Item]) -> Vec<Item> {
    let other: HashSet<_> = other.iter().collect();
    list.iter().filter(|item| !other.contains(item)).cloned().collect()
}

/// Removes what a crashed gateway left. If there was one, returns the file that it ran.
pub fn undo_leftovers(name: &LinkName) -> Result<Option<Option<PathBuf>>> {
    let Some(journal) = Journal::read(name)? else { return Ok(None) };
    let file = journal.file.clone().map(PathBuf::from);
    Setup::new(name, PathBuf::new(), 0, Some(journal))?.undo();
    Ok(Some(file))
}

impl Setup {
    fn new(name: &LinkName, file: PathBuf, link: u32, earlier: Option<Journal>) -> Result<Self> {
        let (name, netlink) = (name.clone(), Netlink::open()?);
        let (items, turned_on_valid_marks) =
            earlier.map(|it| (it.items, it.turned_on_valid_marks)).unwrap_or_default();
        Ok(Self {
            name,
            file,
            link,
            netlink,
            items,
            turned_on_valid_marks,
            ran_down_hooks: false,
            processes: Vec::new(),
            has_warned_of_ipv6: false,
        })
    }

    /// Of what an earlier gateway has left, the fences stay until [`Self::change_to`] has put up new ones.
    /// It also returns whether that one has crashed.
    pub fn take_over(name: &LinkName, file: PathBuf, link: u32) -> Result<(Self, bool)> {
        let journal = Journal::read(name)?;
        let has_crashed = journal.as_ref().is_some_and(|journal| !journal.ran_down_hooks);
        let mut setup = Self::new(name, file, link, journal)?;
        setup.undo_all_but_fences();
        // Someone may have removed a part by hand, and it must not count as being there.
        for item in std::mem::take(&mut setup.items) {
            match item {
                Item::Rule { is_v4, rule } if !setup.netlink.has_rule(is_v4, rule)? => continue,
                Item::Rule { .. } => {}
                _ => setup.add_all(vec![item.clone()], &mut Vec::new())?,
            }
            setup.items.push(item);
        }
        Ok((setup, has_crashed))
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// The mark that our rules let past the tunnel, if there are such.
    pub fn mark(&self) -> Option<u32> {
        self.items.iter().find_map(|it| {
            if let Item::Rule { rule: Rule::Unmarked(mark), .. } = it { Some(*mark) } else { None }
        })
    }

    /// Adds what is new, then runs `commit`, then removes what is outdated. If adding or `commit` fails,
    /// the host is as it was.
    pub fn change_to(&mut self, plan: Vec<Item>, commit: impl FnOnce() -> Result<()>) -> Result<()> {
        let (new, outdated) = (missing_from(&plan, &self.items), missing_from(&self.items, &plan));
        if new.is_empty() && outdated.is_empty() {
            return commit();
        }
        self.write_journal(&new)?;
        let mut added = Vec::new();
        if let Err(error) = self.add_all(new.clone(), &mut added).and_then(|()| commit()) {
            let earlier = std::mem::take(&mut self.items);
            self.remove_all(&added, earlier, true);
            return Err(error);
        }
        self.remove_all(&outdated, plan, false);
        self.reorder_rules(&new);
        Ok(())
    }

    /// The kernel looks at the newest rule first, so the plan's later rules must be added after a new one.
    fn reorder_rules(&mut self, new: &[Item]) {
        let rules = self.items.iter().filter(|item| matches!(item, Item::Rule { .. }));
        let displaced: Vec<_> = rules.skip_while(|rule| !new.contains(rule)).cloned().collect();
        if displaced.iter().all(|rule| new.contains(rule)) {
            return;
        }
        for rule in &displaced {
            // Without the mark's rule, even for a moment, packets would leave in the clear.
            let is_mark_s = matches!(rule, Item::Rule { rule: Rule::Unmarked(_), .. });
            if !is_mark_s
                && let Err(error) =
                    self.apply(Action::Remove, rule).and_then(|()| self.apply(Action::Add, rule))
            {
                tracing::warn!("cannot move {rule}: {error:#}");
            }
        }
    }

    pub fn follow_outside_addresses(&mut self, addresses: &[IpAddr]) -> Result<()> {
        self.change_to(plan::with_direct_answers(self.items.clone(), addresses), || Ok(()))
    }

    /// Puts back the link's addresses and routes that someone has removed.
    pub fn restore_link(&mut self) -> Result<()> {
        let on_link = self.items.iter().filter(|item| !item.outlives_link()).cloned().collect();
        self.add_all(on_link, &mut Vec::new())
    }

    /// The part of the plan that NAT on one of the kernel's links needs. Addresses that the host has are not ours.
    pub fn nat_items(&mut self, config: &Config) -> Result<Vec<Item>> {
        let Interface { nat, addresses: own, .. } = &config.interface;
        let exit = config.nat_port().map_or(nat.exit.as_deref(), |(_, port)| port.kernel_link());
        let Some(exit) = exit.map(str::to_owned) else { return Ok(Vec::new()) };
        let link = self
            .netlink
            .link(&exit)?
            .with_context(|| format!("NAT names the link {exit}, which this host does not have"))?
            .index;
        let (addresses, present) = (every_address(&nat.addresses), self.netlink.addresses()?);
        let is_ours = |address: IpAddr| {
            let item = Item::NatAddress { link, address };
            (self.items.contains(&item) || present.iter().all(|(_, it)| it.addr() != address)).then_some(item)
        };
        // In a failover pair they must move with the shared address.
        let claimed = addresses.iter().copied().filter(|_| config.interface.failover_addresses.is_empty());
        let mut items: Vec<_> = claimed.filter_map(is_ours).collect();
        if !config.ports.is_empty() {
            let ranges = nat_ports::to_reserve(nat, reservations(&self.items))?;
            return Ok(items.into_iter().chain(ranges.into_iter().map(Item::ReservedPorts)).collect());
        }
        let has =
            |is_v4: bool| own.iter().copied().chain(config.prefixes()).any(|it| it.addr().is_ipv4() == is_v4);
        items.push(Item::Nat(Box::new(KernelNat {
            exit,
            addresses,
            ports: nat.ports.clone(),
            forwards: nat.forwards.clone(),
            tunnel_addresses: own.iter().map(IpNet::addr).collect(),
            has_v4: has(true),
            has_v6: has(false),
        })));
        Ok(items)
    }

    /// Removes what does not go with the link by itself.
    pub fn undo(&mut self) {
        let mut items = std::mem::take(&mut self.items);
        items.retain(Item::outlives_link);
        self.remove_all(&items, Vec::new(), false);
    }

    /// As [`Self::undo`], but traffic for the tunnel is still refused afterwards.
    pub fn undo_all_but_fences(&mut self) {
        let lasting = std::mem::take(&mut self.items).into_iter().filter(Item::outlives_link);
        let (kept, others): (Vec<_>, Vec<_>) = lasting.partition(Item::fails_closed);
        self.remove_all(&others, kept, false);
    }

    fn add_all(&mut self, items: Vec<Item>, added: &mut Vec<Item>) -> Result<()> {
        let mut routed_here: Option<HashSet<(IpNet, u32)>> = None;
        for item in items {
            let Err(error) = self.apply(Action::Add, &item) else {
                added.push(item);
                continue;
            };
            match (errno(&error), &item) {
                (Some(Errno::EXIST), Item::Route { prefix, table }) => {
                    if routed_here.is_none() {
                        let (routes, link) = (routed_here.insert(HashSet::new()), Some(self.link));
                        self.netlink
                            .routes(|it| routes.extend((it.link == link).then_some((it.prefix, it.table))))?;
                    }
                    if !routed_here.as_ref().is_some_and(|routes| routes.contains(&(*prefix, *table))) {
                        bail!(
                            "the host has a route to {prefix} on another link; remove it, change AllowedIPs, or set `Table = off`"
                        );
                    }
                }
                (Some(Errno::EXIST), _) => {}
                (Some(Errno::ACCESS | Errno::AFNOSUPPORT | Errno::OPNOTSUPP), _) if item.is_v6() => {
                    if !std::mem::replace(&mut self.has_warned_of_ipv6, true) {
                        tracing::warn!("IPv6 is turned off on this host, so {} carries only IPv4", self.name);
                    }
                }
                _ => return Err(error.context(format!("cannot set up {item}"))),
            }
        }
        Ok(())
    }

    fn remove_all(&mut self, items: &[Item], remaining: Vec<Item>, is_rollback: bool) {
        let kept_ports = reservations(&remaining);
        // A mark rule of ours must be gone before we look for those of others.
        let (last, first): (Vec<_>, Vec<_>) = items.iter().rev().partition(|item| **item == Item::ValidMarks);
        for item in first.into_iter().chain(last) {
            let is_singular = item.displaces(item);
            let successor = remaining.iter().take_while(|_| is_singular).find(|other| other.displaces(item));
            let removed = match (item, successor) {
                // With iptables the earlier rules are still there, and a rollback must not double them.
                (Item::Firewall(guard), Some(Item::Firewall(earlier))) if is_rollback => {
                    guard.remove(&self.name, true).and(earlier.remove(&self.name, true))
                }
                (Item::Firewall(guard), Some(_)) => guard.remove(&self.name, true),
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
        // With an address the kernel removes others of its subnet, and with the last one the link's routes.
        if items.iter().any(|item| matches!(item, Item::Address(_)))
            && let Err(error) = self.restore_link()
        {
            tracing::warn!("{error:#}");
        }
        if let Err(error) = self.write_journal(&[]) {
            tracing::warn!("{error:#}");
        }
    }

    fn apply(&mut self, action: Action, item: &Item) -> Result<()> {
        let Self { name, link, netlink, .. } = self;
        match (item, action) {
            (Item::Address(address), _) => netlink.address(action, *link, *address)?,
            (Item::LinkUp, Action::Add) => netlink.set_up(*link)?,
            (Item::LinkUp, Action::Remove) => {}
            (Item::Dns { servers, domains }, Action::Add) => dns::set(name, servers, domains)?,
            (Item::Dns { .. }, Action::Remove) => dns::unset(name)?,
            (Item::Route { prefix, table }, _) => netlink.route(action, *prefix, *table, *link, None)?,
            (Item::PortRoute(prefix), _) => {
                netlink.route(action, *prefix, MAIN_TABLE, *link, Some(PORT_ROUTE_METRIC + *link))?
            }
            (Item::Fence { prefix, table, metric }, _) => {
                netlink.unreachable_route(action, *prefix, *table, *metric)?
            }
            (Item::Rule { is_v4, rule }, _) => netlink.rule(action, *is_v4, *rule)?,
            (Item::Firewall(guard), Action::Add) => guard.install(name)?,
            (Item::Firewall(guard), Action::Remove) => guard.remove(name, false)?,
            (Item::Nat(nat), Action::Add) => nat.install(name)?,
            (Item::Nat(nat), Action::Remove) => nat.remove(name)?,
            (Item::NatAddress { link, address }, _) => netlink.address(action, *link, (*address).into())?,
            (Item::ReservedPorts(range), _) => nat_ports::reserve(range, action == Action::Add, |_| false)?,
            (Item::ValidMarks, Action::Add) => self.turn_on_valid_marks(),
            (Item::ValidMarks, Action::Remove) => {
                if std::mem::take(&mut self.turned_on_valid_marks) && !netlink.has_ipv4_mark_rule()? {
                    fs::write(VALID_MARKS, "0")?;
                }
            }
        }
        Ok(())
    }

    /// In a container the setting is read-only, and it matters only under a strict reverse-path filter.
    fn turn_on_valid_marks(&mut self) {
        let is_on = |path: PathBuf| fs::read_to_string(path).is_ok_and(|value| value.trim() == "1");
        if is_on(VALID_MARKS.into()) {
            return;
        }
        self.turned_on_valid_marks = fs::write(VALID_MARKS, "1").is_ok();
        let mut links = fs::read_dir("/proc/sys/net/ipv4/conf").into_iter().flatten().flatten();
        if !self.turned_on_valid_marks && links.any(|link| is_on(link.path().join("rp_filter"))) {
            tracing::warn!(
                "{VALID_MARKS} is read-only and rp_filter is strict, so replies from peers may be dropped; \
                 start the container with `--sysctl net.ipv4.conf.all.src_valid_mark=1`"
            );
        }
    }

    fn write_journal(&self, upcoming: &[Item]) -> Result<()> {
        if self.items.is_empty() && upcoming.is_empty() {
            return Journal::remove(&self.name);
        }
        let items = self.items.iter().chain(upcoming).filter(|item| item.outlives_link()).cloned().collect();
        Journal::new(
            &self.file,
            self.turned_on_valid_marks,
            self.ran_down_hooks,
            items,
            self.processes.clone(),
        )
        .write(&self.name)
    }
}
