//! The part of the plan that NAT needs. It follows the host's links: the NAT's own may appear late, or be made anew.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use lanegate_packet::Address;
use serde::{Deserialize, Serialize};

use super::{Object, Setup, reservations};
use crate::config::nat_and_policy::every_address;
use crate::config::{Config, Interface};
use crate::host::nat::KernelNat;
use crate::host::nat_links::{self, NatLinks};
use crate::host::netlink::Action;
use crate::host::plan::Item;
use crate::host::{nat_ports, tool};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct NatState {
    pub(super) links: NatLinks,
    /// Writing `links` into the NAT's table has failed.
    are_links_unwritten: bool,
    /// The names of the NAT's links, to which the next three fields refer.
    names: Vec<String>,
    has_worked: bool,
    /// The IP versions for which the route to the internet has led out of one of the links: true for IPv4. Empty if
    /// they lead only to a LAN.
    uplink_versions: Vec<bool>,
    /// For each link, the IP versions of which it has had an address that is not our doing.
    address_versions: BTreeMap<String, Vec<bool>>,
    /// The faults of single links, while another link works.
    warnings: Vec<String>,
}

/// The names of the kernel's links on which the NAT translates.
fn nat_link_names(config: &Config) -> Vec<&str> {
    match config.ports.is_empty() {
        true => config.nat_names(),
        false => config.nat_ports().into_iter().filter_map(|(_, port)| port.mirrored_link()).collect(),
    }
}

/// Notes in `versions` that the link has something for this IP version. Returns whether the link has lost that.
fn has_lost(versions: &mut Vec<bool>, is_v4: bool, has_it: bool) -> bool {
    let had_it = versions.contains(&is_v4);
    versions.extend((has_it && !had_it).then_some(is_v4));
    had_it && !has_it
}

/// An address from which a peer may send.
fn peer_address(config: &Config, is_v4: bool) -> Option<IpAddr> {
    let prefixes = config.prefixes().filter(|it| it.addr().is_ipv4() == is_v4 && it.prefix_len() > 0);
    prefixes.filter_map(|it| it.hosts().next_back()).find(|address| Address::from(*address).is_routable())
}

impl Setup {
    /// The NAT's addresses that are ours to add: those that the host lacks, or has only because we have added them.
    pub fn nat_addresses_to_add(&mut self, config: &Config) -> Result<Vec<IpAddr>> {
        // In a failover pair the NAT addresses move with the shared address, so we do not add them.
        if nat_link_names(config).is_empty() || !config.interface.failover_addresses.is_empty() {
            return Ok(Vec::new());
        }
        let mut others = self.netlink.addresses()?;
        let ours: Vec<_> = self.items_after_routes().collect();
        others.retain(|&(link, it)| !ours.contains(&&Item::NatAddress { link, address: it.addr() }));
        let mut addresses = every_address(&config.interface.nat.addresses);
        addresses.retain(|address| others.iter().all(|(_, it)| it.addr() != *address));
        Ok(addresses)
    }

    /// `to_add` are the addresses for the NAT's link. They wait while the host has no such link.
    pub fn nat_items(&mut self, config: &Config, to_add: &[IpAddr]) -> Result<Vec<Item>> {
        let Interface { nat, addresses: own, .. } = &config.interface;
        let names = nat_link_names(config);
        let Some((&exit, further_exits)) = names.split_first() else { return Ok(Vec::new()) };
        let link = self.netlink.link(exit)?.map(|it| it.index);
        let mut items: Vec<_> =
            to_add.iter().filter_map(|&address| Some(Item::NatAddress { link: link?, address })).collect();
        if !config.ports.is_empty() {
            let ranges = nat_ports::to_reserve(nat, reservations(&self.items))?;
            return Ok(items.into_iter().chain(ranges.into_iter().map(Item::ReservedPorts)).collect());
        }
        items.push(Item::Nat(Box::new(KernelNat {
            exit: exit.into(),
            further_exits: further_exits.iter().map(|name| name.to_string()).collect(),
            addresses: every_address(&nat.addresses),
            ports: nat.ports.clone(),
            forwards: nat.forwards.clone(),
            tunnel_addresses: own.iter().map(IpNet::addr).collect(),
            has_v4: config.carries(true),
            has_v6: config.carries(false),
        })));
        Ok(items)
    }

    /// The present plan with these NAT items, or `None` if it has just these.
    pub fn with_nat_items(&self, mut items: Vec<Item>) -> Option<Vec<Item>> {
        items.retain(|item| !self.hook_changes.has_removed(item));
        let present: Vec<_> = self.items_after_routes().filter(|item| item.is_nat()).collect();
        let is_same = present.len() == items.len() && items.iter().all(|item| present.contains(&item));
        (!is_same).then(|| self.items.iter().filter(|item| !item.is_nat()).cloned().chain(items).collect())
    }

    /// Whether the host reaches the address by another link than ours, as it may a part of a peer's wide prefix.
    pub fn is_routed_elsewhere(&mut self, address: IpAddr) -> bool {
        let link = self.netlink.route_to(address, None, 0).and_then(|route| route.link);
        link.is_some_and(|link| link != self.link)
    }

    pub fn kernel_nat(&self) -> Option<&Item> {
        self.items_after_routes().find(|item| matches!(item, Item::Nat(_)))
    }

    /// For the time between two gateways: removes the NAT on the kernel path, but leaves a table that keeps the kernel
    /// translating its connections. Otherwise the host would answer their packets with resets. Call this only while
    /// the gateway does not forward.
    pub fn suspend_nat(&mut self) {
        let Some(item @ Item::Nat(nat)) = &self.kernel_nat().cloned() else { return };
        let other_tunnels = nat_links::other_tunnels(&mut self.netlink, &self.name).map_err(Into::into);
        match other_tunnels.and_then(|others| nat.suspend(&self.name, self.nat_listing(), &others)) {
            Ok(()) => self.suspended_nat = Some(item.clone()),
            Err(error) => return tracing::warn!("cannot remove {item}: {error:#}"),
        }
        self.items.retain(|other| other != item);
    }

    /// Removes the table of a suspended NAT, unless a new NAT has replaced it.
    pub fn end_nat_suspension(&mut self) -> Result<()> {
        let Some(item) = self.suspended_nat.take() else { return Ok(()) };
        if !self.has_kernel_nat() {
            self.apply(Action::Remove, &item)?;
        }
        self.write_journal(&[])
    }

    pub fn has_kernel_nat(&self) -> bool {
        self.kernel_nat().is_some()
    }

    /// The index of one of the NAT's links, and what keeps it from working.
    fn check_nat_link(
        &mut self,
        config: &Config,
        name: &str,
        on_host: &[(u32, IpNet)],
    ) -> Result<(Option<u32>, Option<String>)> {
        let link = self.netlink.link(name)?;
        let index = link.as_ref().map(|it| it.index);
        let is_usable =
            |&(on, it): &(u32, IpNet)| Some(on) == index && Address::from(it.addr()).is_routable();
        let addresses: Vec<_> = on_host.iter().copied().filter(is_usable).collect();
        let mut fault = match link {
            None => Some("does not exist; create it, or correct the NAT line".to_owned()),
            Some(link) if !link.is_up || !link.has_carrier => {
                Some("is down; set it up, or check its cable".into())
            }
            _ if addresses.is_empty() => Some("has no address; give it one".into()),
            _ => None,
        };
        self.nat.has_worked |= fault.is_none();
        for is_v4 in [true, false].into_iter().filter(|is_v4| config.carries(*is_v4)) {
            let is_hosts_own = |&(link, it): &(u32, IpNet)| {
                let added = Item::NatAddress { link, address: it.addr() };
                it.addr().is_ipv4() == is_v4 && self.items_after_routes().all(|item| *item != added)
            };
            let (has_address, version) = (addresses.iter().any(is_hosts_own), if is_v4 { 4 } else { 6 });
            if has_lost(self.nat.address_versions.entry(name.into()).or_default(), is_v4, has_address) {
                fault.get_or_insert(format!("has lost its IPv{version} address; give it one again"));
            }
        }
        Ok((index, fault))
    }

    pub fn nat_warnings(&self) -> &[String] {
        &self.nat.warnings
    }

    /// Tells the NAT's table of the host's other uplinks and tunnels. Returns a problem if none of the NAT's own links
    /// works.
    pub fn follow_nat_links(&mut self, config: &Config, mark: u32) -> Result<Option<String>> {
        let names: Vec<_> = nat_link_names(config).into_iter().map(String::from).collect();
        if self.nat.names != names {
            self.nat =
                NatState { names: names.clone(), links: self.nat.links.clone(), ..NatState::default() };
        }
        if names.is_empty() {
            return Ok(None);
        }
        let on_host = self.netlink.addresses()?;
        let checked = names.iter().map(|name| self.check_nat_link(config, name, &on_host));
        let (indices, mut faults): (Vec<_>, Vec<_>) = checked.collect::<Result<_>>()?;
        let mut other_uplinks = BTreeSet::new();
        for is_v4 in [true, false].into_iter().filter(|is_v4| config.carries(*is_v4)) {
            // Routing rules may route peers' packets differently from the host's, so ask for a peer's route. The kernel
            // answers that only while it would forward the packet.
            let peer = peer_address(config, is_v4).filter(|_| config.ports.is_empty());
            let forwarded =
                |peer| nat_links::uplinks(is_v4, |to| self.netlink.route_from(self.link, peer, to));
            let mut uplinks = match peer.map(forwarded).filter(|links| !links.is_empty()) {
                Some(links) => links,
                None => nat_links::uplinks(is_v4, |to| self.netlink.route_to(to, None, mark)),
            };
            let is_uplink = indices.iter().flatten().filter(|index| uplinks.remove(index)).count() > 0;
            if has_lost(&mut self.nat.uplink_versions, is_v4, is_uplink) {
                let version = if is_v4 { 4 } else { 6 };
                let lost = format!("has lost its IPv{version} default route; check `ip route` and `ip rule`");
                faults.iter_mut().for_each(|fault| _ = fault.get_or_insert(lost.clone()));
            }
            // Other uplinks count only if the NAT's link is an uplink too, or has never worked and may yet be one.
            uplinks.retain(|it| {
                *it != self.link && (self.nat.uplink_versions.contains(&is_v4) || !self.nat.has_worked)
            });
            let named = |index| Some((self.netlink.link_at(index).ok()??.name, is_v4));
            other_uplinks.extend(uplinks.into_iter().filter_map(named));
        }
        if config.ports.is_empty() {
            let other_tunnels = nat_links::other_tunnels(&mut self.netlink, &self.name)?;
            other_uplinks.retain(|(name, _)| !other_tunnels.contains(name));
            let links = NatLinks { other_uplinks, other_tunnels };
            self.nat.are_links_unwritten |= std::mem::replace(&mut self.nat.links, links) != self.nat.links;
            if self.nat.are_links_unwritten && self.has_kernel_nat() {
                tool::nft(&self.nat.links.script(&self.name))?;
            }
            self.nat.are_links_unwritten = false;
            if !self.has_kernel_nat() && self.hook_changes.removed.iter().any(Object::is_nat_table) {
                return Ok(Some(
                    "a PostUp hook has removed the NAT's firewall table; change the hook, and restart".into(),
                ));
            }
        }
        let describe =
            |(name, fault): (&String, Option<String>)| Some(format!("the NAT's link {name} {}", fault?));
        let faults: Vec<_> = names.iter().zip(faults).filter_map(describe).collect();
        let (problems, warnings) =
            if faults.len() == names.len() { (faults, Vec::new()) } else { (Vec::new(), faults) };
        warnings
            .iter()
            .filter(|it| !self.nat.warnings.contains(it))
            .for_each(|warning| tracing::warn!("{warning}"));
        self.nat.warnings = warnings;
        Ok((!problems.is_empty()).then(|| problems.join("; ")))
    }

    /// Starts the counts behind [`Self::untranslated_uplinks`] at 0 again.
    pub fn forget_untranslated(&self) -> Result<()> {
        let is_counting = !self.nat.links.other_uplinks.is_empty() && self.has_kernel_nat();
        if is_counting { tool::nft(&self.nat.links.script(&self.name)).map(drop) } else { Ok(()) }
    }

    /// A problem for each link by which the host tries to send peers' packets to the internet without NAT.
    pub fn untranslated_uplinks(&self) -> Vec<String> {
        let describe = |name| {
            format!(
                "the host routes peers' packets out of {name}, which NAT does not name, so they are dropped; \
                 route them out of the NAT's link, or add a masquerade rule for {name}, and reload"
            )
        };
        self.nat.links.uplinks_with_drops(&self.name).unwrap_or_default().into_iter().map(describe).collect()
    }
}
