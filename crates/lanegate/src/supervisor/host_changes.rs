//! Updates the gateway after another program has changed the host's links, addresses or routes.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use lanegate_dataplane::wireguard::Change;
use lanegate_packet::{Path, Via};
use lanegate_router::FIRST_UNMIRRORED_LINK;

use super::Supervisor;
use super::mirror::Mirror;
use super::pacing::Pacer;
use super::reconcile::Desired;
use super::watch::{Changes, Pending};
use super::xdp_tables::XdpTables;
use crate::host::plan;

/// A check is slow with many addresses or peers, so the next one waits this many times as long as it usually takes.
const PAUSE_FACTOR: u32 = 20;
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Work that the kernel's notifications ask for, and that must not take all of the supervisor's time.
#[derive(Clone, Copy, Default)]
struct Check {
    is_wanted: bool,
    earliest: Option<Instant>,
    pacer: Pacer,
}

impl Check {
    fn deadline(&self) -> Option<Instant> {
        self.is_wanted.then(|| self.earliest.unwrap_or_else(Instant::now))
    }

    fn is_due(&self) -> bool {
        self.deadline().is_some_and(|due| Instant::now() >= due)
    }

    /// Does the work, and returns the check's next state.
    fn run(mut self, work: impl FnOnce() -> Result<()>) -> Self {
        let (started, outcome) = (Instant::now(), work());
        let interval = if outcome.is_ok() { CHECK_INTERVAL } else { RETRY_INTERVAL };
        let earliest =
            Some(Instant::now() + interval.max(self.pacer.pause_after(started.elapsed(), PAUSE_FACTOR)));
        let outcome = outcome.inspect_err(|error| tracing::debug!("cannot follow the host: {error:#}"));
        Self { is_wanted: outcome.is_err(), earliest, ..self }
    }
}

#[derive(Default)]
pub struct HostWatch {
    pub pending: Pending,
    /// The mirror of the kernel's routes. `None` until the gateway has bypass ports, `Relay = on` or `RoutedIPs`.
    pub mirror: Option<Mirror>,
    addresses: Check,
    sources: Check,
    /// The problems of the XDP ports' links, as last logged.
    link_problems: Vec<String>,
    /// The outside addresses for which the host's rules were last updated.
    outside_addresses: Vec<IpAddr>,
}

impl HostWatch {
    pub fn take_notice(&mut self) {
        let Changes { links, routes } = self.pending.take();
        self.addresses.is_wanted |= links;
        self.sources.is_wanted |= links || routes;
    }

    /// For a supervisor that has not watched the host so far.
    pub fn check_all(&mut self) {
        (self.addresses.is_wanted, self.sources.is_wanted) = (true, true);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.addresses.deadline().into_iter().chain(self.sources.deadline()).min()
    }
}

impl Supervisor {
    /// Applies any change to the TUN link's MTU, or to whether it is up.
    pub(super) fn follow_link(&mut self) {
        // Errors are expected while the link is being deleted, as that also ends the packet process.
        if let Err(error) = self.reconcile(Desired::default())
            && !self.link.is_deleted()
        {
            tracing::error!("{error:#}");
        }
    }

    /// Names a mirrored port's link that was deleted, or has left the namespace.
    pub(super) fn lost_port_link(&mut self) -> Option<String> {
        let mut is_lost = |link| matches!(self.setup.netlink.link_at(link), Ok(None));
        let port = self.routing.ports.iter().find(|port| port.mirrored_link().is_some_and(&mut is_lost))?;
        let of_xdp = port.device.xdp().map(|spec| format!("the XDP port's link {}", spec.name));
        of_xdp.or(port.host_link.as_ref().map(|link| format!("the HostLink {}", link.name)))
    }

    /// Makes the checks that are due. Then updates the routing rules and the failover state.
    pub(super) fn follow_host(&mut self) {
        if self.host_watch.sources.is_due() {
            self.host_watch.pending.watch_routes_again();
            self.host_watch.sources = self.host_watch.sources.run(|| self.forget_stale_sources());
        }
        if self.host_watch.addresses.is_due() {
            self.host_watch.addresses = self.host_watch.addresses.run(|| self.follow_addresses());
        }
        let addresses = self.routing.outside_addresses();
        if addresses != self.host_watch.outside_addresses {
            let host_items = Some(plan::with_reply_rules(self.setup.items.clone(), &addresses));
            self.host_watch.outside_addresses = addresses;
            let reconciled = self.reconcile(Desired { host_items, ..Desired::default() });
            reconciled.unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
        if let Err(error) = self.follow_failover_addresses() {
            tracing::error!("cannot follow the FailoverAddress: {error:#}");
        }
    }

    /// Returns once the packet process has the host's present routes and addresses.
    pub(super) fn sync_kernel_routes(&mut self) -> Result<()> {
        self.forget_stale_sources()?;
        self.sync_mirror()?;
        self.follow_addresses()
    }

    pub(super) fn follow_addresses(&mut self) -> Result<()> {
        self.follow_xfrm_links()?;
        self.copy_macs_to_host_links()?;
        let kernel_routes = Some(self.read_addresses()?);
        let problems = self.xdp_link_problems();
        let earlier = std::mem::replace(&mut self.host_watch.link_problems, problems.clone());
        problems.iter().filter(|it| !earlier.contains(it)).for_each(|problem| tracing::warn!("{problem}"));
        self.reconcile(Desired { kernel_routes, ..Desired::default() })
    }

    /// Runs once a second, for the routing work that no notification triggers.
    pub(super) fn poll_routing(&mut self) {
        self.xdp_tables.iter_mut().for_each(|tables| tables.flush(&self.tunnels));
        self.host_watch.mirror.iter_mut().for_each(|mirror| mirror.set_mark(self.underlay.mark));
        // If the packet process has ended or a link is gone, an event says so.
        let _ = self.copy_carriers_to_host_links();
    }

    /// What keeps the router or the XDP program from doing as the kernel's routes and links say.
    pub(super) fn routing_problems(&mut self) -> Vec<String> {
        let mut problems = self.xdp_link_problems();
        problems.extend(self.xdp_tables.as_ref().and_then(XdpTables::problem));
        problems.extend(self.host_watch.mirror.iter().flat_map(Mirror::problems).cloned());
        problems
    }

    /// Our source address towards a peer stays while the host has it, and while its route leads out by the link that
    /// the peer's packets came in on. Otherwise the kernel chooses again.
    fn forget_stale_sources(&mut self) -> Result<()> {
        if !self.underlay.uses_kernel() {
            return Ok(());
        }
        let (netlink, mark, mut links) = (&mut self.setup.netlink, self.underlay.mark, HashMap::new());
        let mut is_stale = |path: Path| {
            let find =
                || netlink.route_to(path.remote.ip(), Some(path.local.ip()), mark).and_then(|it| it.link);
            let is_other = |link: u32| path.link != 0 && link != path.link;
            !matches!(path.via, Via::Listener(_))
                && path != path.without_source()
                && path.link < FIRST_UNMIRRORED_LINK
                && !path.remote.is_link_local()
                && links.entry((path.remote, path.local)).or_insert_with(find).is_none_or(is_other)
        };
        let statuses = self.packet_process.statuses(self.tunnels.ids())?;
        let stale = statuses.into_iter().filter(|(_, status)| status.endpoint.is_some_and(&mut is_stale));
        self.packet_process.apply(stale.map(|(tunnel, _)| Change::ForgetSource(tunnel).into()).collect(), &[])
    }

    /// Of two gateways that share a key, the one whose host has a shared address is active. Another program, such as
    /// keepalived, moves the address.
    pub(super) fn follow_failover_addresses(&mut self) -> Result<()> {
        let shared = &self.config.interface.failover_addresses;
        if shared.is_empty() {
            return Ok(());
        }
        let on_host = self.setup.netlink.usable_addresses()?;
        let held: Vec<IpAddr> = shared.iter().copied().filter(|address| on_host.contains(address)).collect();
        if self.is_up && self.failover_addresses.as_ref() == Some(&held) {
            return Ok(());
        }
        // An XDP port must know the address before it can send from it. The mirror may be busy for long, so it is not
        // awaited.
        self.forget_stale_sources()?;
        self.follow_addresses()?;
        if !held.is_empty() && self.is_standby() {
            // The saved state may be a copy of the other gateway's, and newer than the running state.
            self.take_over_peers()?;
        }
        self.reconcile(Desired { failover_addresses: Some(held.clone()), ..Desired::default() })?;
        match held.first() {
            Some(address) => tracing::info!("{} is active, as this host has {address}", self.name),
            None => tracing::info!("{} is the standby, until this host has a FailoverAddress", self.name),
        }
        Ok(())
    }
}
