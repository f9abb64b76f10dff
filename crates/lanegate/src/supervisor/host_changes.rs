//! Updates the gateway after another program has changed the host's links, addresses or routes.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use lanegate_dataplane::wireguard::Change;
use lanegate_packet::Path;
use lanegate_router::{FIRST_UNMIRRORED_LINK, HostView};

use super::Supervisor;
use super::reconcile::Desired;
use super::routing::{KernelRoutes, Settings};
use super::watch::Pending;
use crate::host::plan;

/// Reading the routes is slow with many routes or peers, so the next read waits this many times as long as it took.
const ROUTE_CHECK_SHARE: u32 = 20;
const ROUTE_CHECK_INTERVAL: Duration = Duration::from_millis(20);
const ROUTE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct HostWatch {
    pub pending: Pending,
    are_routes_stale: bool,
    next_route_check: Option<Instant>,
    /// The kernel's routes, rules and link settings that XDP ports cannot mirror, as last logged.
    unsupported: BTreeSet<String>,
    /// The outside addresses for which the host's rules were last updated.
    outside_addresses: Vec<IpAddr>,
}

impl HostWatch {
    pub fn take_notice(&mut self) {
        self.are_routes_stale |= self.pending.take();
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.are_routes_stale.then(|| self.next_route_check.unwrap_or_else(Instant::now))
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

    /// The name of an XDP port's link that was deleted, or has left the namespace.
    pub(super) fn lost_xdp_link(&mut self) -> Option<String> {
        let mut links = self.routing.ports.iter().filter_map(|port| port.device.xdp());
        links.find(|it| matches!(self.setup.netlink.link_at(it.link), Ok(None))).map(|it| it.name.clone())
    }

    /// Reads the kernel's routes if that is due. Then updates the routing rules and the failover state.
    pub(super) fn follow_host(&mut self) {
        if self.host_watch.deadline().is_some_and(|due| Instant::now() >= due) {
            let (started, followed) = (Instant::now(), self.sync_kernel_routes());
            self.host_watch.are_routes_stale = followed.is_err();
            let interval = if followed.is_ok() { ROUTE_CHECK_INTERVAL } else { ROUTE_RETRY_INTERVAL };
            let pause = interval.max(started.elapsed() * ROUTE_CHECK_SHARE);
            self.host_watch.next_route_check = Some(Instant::now() + pause);
            followed.unwrap_or_else(|error| tracing::debug!("cannot follow the host's routes: {error:#}"));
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

    pub(super) fn sync_kernel_routes(&mut self) -> Result<()> {
        self.forget_stale_sources()?;
        let mut routes = KernelRoutes { host: HostView::default(), ports: self.routing.ports.clone() };
        let Settings { relays, has_policies, follows_kernel_routes, .. } = self.routing.settings;
        // Without ports or `Relay` the kernel does all the routing, and policies need only the host's addresses.
        let needs_routes = relays || !routes.ports.is_empty();
        if needs_routes || has_policies {
            routes.host.tun_routes = (needs_routes && follows_kernel_routes).then(Vec::new);
            let (link, mark) = (self.link.index()?, self.underlay.mark);
            let mut warned = self.host_watch.unsupported.clone();
            self.wait_for(|| routes.read(link, mark, needs_routes, &mut warned))?;
            self.host_watch.unsupported = warned;
        }
        self.reconcile(Desired { kernel_routes: Some(routes), ..Desired::default() })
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
            path != path.without_source()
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
        // An XDP port must know the address before it can send from it.
        self.sync_kernel_routes()?;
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
