//! Takes the gateway from its present state to a desired one. `up`, `reload`, `restart`, `down`, `wg set` and a change
//! on the host each build a [`Desired`] state, and pass it to [`Supervisor::reconcile`].

use std::net::{IpAddr, SocketAddr, TcpListener};

use anyhow::{Context, Result, anyhow, ensure};
use lanegate_dataplane::messages::Change;
use lanegate_dataplane::wireguard;
use lanegate_router::RouterChange;

use super::Supervisor;
use super::audit::LastChange;
use super::routing::{KernelRoutes, Settings};
use super::underlay::NewSockets;
use super::upgrade::Part;
use crate::audit::Actor;
use crate::config::{IPsec, MAX_PEERS, MAX_PREFIXES};
use crate::host::plan::Item;
use crate::metrics;
use crate::wireguard::model::Update;

/// The desired state. A field that is left at its default keeps its present value.
#[derive(Default)]
pub struct Desired {
    /// Keys, peers and prefixes, with the underlay's UDP port and mark.
    pub wireguard: Update,
    pub ipsec: Option<Vec<IPsec>>,
    pub settings: Option<Settings>,
    pub kernel_routes: Option<KernelRoutes>,
    /// The failover addresses that this host has. With none, the gateway is the standby.
    pub failover_addresses: Option<Vec<IpAddr>>,
    /// Every item that the gateway should have on the host: addresses, routes, rules and so on.
    pub host_items: Option<Vec<Item>>,
    pub mtu: Option<u32>,
    /// With `None`, the gateway forwards for as long as its link is up.
    pub run_state: Option<RunState>,
    /// Who asks for the change, for the audit log.
    pub by: Option<Actor>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum RunState {
    Forwarding,
    /// The packet process has ended and the link is deleted, for good.
    Stopped,
}

#[derive(Debug, thiserror::Error)]
#[error("the limits are {MAX_PEERS} peers and {MAX_PREFIXES} prefixes")]
pub struct TooLarge;

/// Marks an error that came too late for a rollback. The rest of the change holds.
#[derive(Debug, thiserror::Error)]
#[error("a part of the change has failed")]
pub struct Incomplete;

/// The values that are set before the rest of a change, and set back if it fails.
#[derive(Clone, Copy)]
struct Prerequisites {
    metrics: Option<SocketAddr>,
    mark: u32,
    mtu: u32,
}

impl Supervisor {
    /// Applies `desired`. A failure rolls back the host's items and the [`Prerequisites`], unless it is [`Incomplete`].
    pub(super) fn reconcile(&mut self, mut desired: Desired) -> Result<()> {
        // Compare. Others may change the link at any time, so it is read anew.
        let was_link_up = self.link_state.is_up;
        self.read_link_state();
        let metrics = self.metrics.as_ref().map(|server| server.address);
        let earlier = Prerequisites { metrics, mark: self.underlay.mark, mtu: self.link_state.mtu };
        let target = Prerequisites {
            metrics: desired.settings.as_ref().map_or(earlier.metrics, |settings| settings.metrics),
            mark: desired.wireguard.fwmark.unwrap_or(earlier.mark),
            mtu: desired.mtu.unwrap_or(earlier.mtu),
        };
        // While the host has both the old items and the new, the underlay must carry a mark if any rule asks for one,
        // and the link's MTU must suit the IPv6 addresses of either.
        let interim = Prerequisites {
            mark: if target.mark == 0 { earlier.mark } else { target.mark },
            mtu: if self.link_state.is_up { target.mtu.max(earlier.mtu) } else { target.mtu },
            ..target
        };

        // Check, without changing anything.
        ensure!(self.wireguard.has_room_for(&desired.wireguard, &self.tunnels), TooLarge);
        self.prepare_ipsec(desired.ipsec.as_deref().unwrap_or_default())?;
        if let Some(port) = desired.wireguard.listen_port {
            self.underlay.bind_udp(Some(port), interim.mark, self.link_state.is_up)?;
        }

        // Apply: add to the host, switch the packet process over, and only then remove from the host.
        let (mut transaction, mut forwarding) = (None, Ok(()));
        let apply = || {
            self.set_prerequisites(interim)?;
            // The XDP program must filter before the kernel has a route into the tunnel, by which it could forward an
            // unknown host's packets.
            if let (Some(RunState::Forwarding), Some(tables)) = (desired.run_state, &mut self.xdp_tables) {
                tables
                    .enable(&self.routing, self.underlay.port, &self.tunnels)
                    .context("cannot fill the XDP tables")?;
            }
            transaction = desired.host_items.take().map(|items| self.setup.begin(items)).transpose()?;
            if desired.run_state == Some(RunState::Stopped) {
                self.stop_forwarding();
                return Ok(());
            }
            // Bind only now: the metrics server has freed its old TCP port, and the NAT's ports are reserved.
            let sockets = self.bind_sockets(&desired, interim.mark, was_link_up)?;
            forwarding = self.update_forwarding(desired, sockets, target.mtu);
            anyhow::Ok(())
        };
        if let Err(error) = apply() {
            transaction.into_iter().for_each(|it| self.setup.roll_back(it));
            self.set_prerequisites(earlier).map_err(|later| anyhow!("{error:#}; then {later:#}"))?;
            return Err(error);
        }
        transaction.into_iter().for_each(|it| self.setup.commit(it));
        forwarding.and(self.set_prerequisites(target)).context(Incomplete)
    }

    fn read_link_state(&mut self) {
        if self.upgrade_part.is_some() {
            return;
        }
        match self.link.state() {
            Ok(state) => self.link_state = state.unwrap_or(self.link_state),
            Err(error) if !self.link.is_deleted() => tracing::error!("{error:#}"),
            Err(_) => {}
        }
        self.setup.locate_link(self.link_state.index);
    }

    /// Opens the sockets that `desired` needs and the underlay lacks. Nothing uses them yet.
    fn bind_sockets(&self, desired: &Desired, mark: u32, was_link_up: bool) -> Result<NewSockets> {
        let named_port = desired.wireguard.listen_port;
        let should_listen = desired.run_state.map_or(self.link_state.is_up, |it| it == RunState::Forwarding);
        let mut sockets = match self.underlay.bind_udp(named_port, mark, should_listen) {
            // Someone has raised the link while its UDP port is taken. It counts as down, and other changes go on.
            Err(error) if named_port.is_none() && desired.run_state.is_none() => {
                if !was_link_up {
                    tracing::error!("{error}");
                }
                self.underlay.bind_udp(None, mark, false)?
            }
            sockets => sockets?,
        };
        if let Some(settings) =
            desired.settings.as_ref().filter(|it| it.listen_tcp != self.routing.settings.listen_tcp)
        {
            sockets.tcp_listeners = Some(self.underlay.bind_tcp(settings.listen_tcp)?);
        }
        Ok(sockets)
    }

    fn set_prerequisites(&mut self, Prerequisites { metrics, mark, mtu }: Prerequisites) -> Result<()> {
        if mark != self.underlay.mark {
            self.underlay.set_mark(mark)?;
            self.underlay.sync_tcp(&self.routing.settings, &mut self.packet_process)?;
            self.packet_process.apply(self.forget_all_sources(), &[])?;
        }
        if mtu != self.link_state.mtu {
            self.link.set_mtu(mtu)?;
            self.link_state.mtu = mtu;
        }
        // Metrics come last, so that a rollback which cannot get the old TCP port back still restores the forwarding.
        if metrics != self.metrics.as_ref().map(|server| server.address) {
            // The old listener closes first, as the new one may need its TCP port.
            self.metrics = None;
            self.metrics = metrics.map(|it| self.serve_metrics(it, metrics::listen(it)?)).transpose()?;
        }
        Ok(())
    }

    pub(super) fn serve_metrics(
        &self,
        address: SocketAddr,
        listener: TcpListener,
    ) -> Result<metrics::Server> {
        let handle = self.inbox.handle.clone();
        let status = move || handle.call(|supervisor| supervisor.status(None));
        metrics::Server::start(address, listener, self.gate.clone(), status)
    }

    /// With another mark or UDP port, the routes may choose another source address towards each peer.
    fn forget_all_sources(&self) -> Vec<Change> {
        self.tunnels.ids().into_iter().map(|it| wireguard::Change::ForgetSource(it).into()).collect()
    }

    /// Takes `desired` into our own state, and sends the difference to the packet process in one request.
    fn update_forwarding(&mut self, desired: Desired, sockets: NewSockets, mtu: u32) -> Result<()> {
        // A successor's tunnels come up with the state that it imports.
        let are_tunnels_up =
            |this: &Self| this.wants_tunnels_up() && this.upgrade_part != Some(Part::Successor);
        let (were_tunnels_up, old_port) = (are_tunnels_up(self), self.underlay.port);
        let has_new_listen_port = desired.wireguard.listen_port.is_some_and(|port| port != old_port);
        let mut changes = if has_new_listen_port { self.forget_all_sources() } else { Vec::new() };
        if let Some(addresses) = desired.failover_addresses {
            let sources = addresses.iter().copied().map(Into::into).collect();
            changes.push(wireguard::Change::Sources(sources).into());
            self.failover_addresses = Some(addresses);
        }
        let socket_change = self.underlay.adopt(sockets);
        if are_tunnels_up(self) != were_tunnels_up {
            changes.push(Change::TunnelsUp(!were_tunnels_up));
        }
        // Each protocol removes its tunnels before either adds any, so that no identifier exceeds the limit.
        let (ipsec, is_upgrade) = (&mut self.ipsec.model, self.upgrade_part == Some(Part::Successor));
        desired.ipsec.iter().for_each(|wanted| ipsec.remove_all_but(wanted, &mut self.tunnels, &mut changes));
        self.wireguard.apply(desired.wireguard, &mut self.tunnels, &mut changes);
        ipsec.apply(desired.ipsec.unwrap_or_default(), is_upgrade, &mut self.tunnels, &mut changes);
        self.restore_peers(&mut changes);
        let edits = std::mem::take(&mut self.tunnels.edits);
        let mut for_router = self.routing.update(desired.settings, desired.kernel_routes, mtu);
        let former_peers = self.audit_changes(&changes, &edits, desired.by.as_ref());
        let port = self.underlay.port;
        for_router.extend((port != old_port).then_some(RouterChange::ListenPort(port)));
        let has_routing_changed = !for_router.is_empty();
        changes.extend(self.tunnels.router_changes(&edits).chain(for_router).map(Change::Router));

        // The TCP underlay comes first, as the changes may start a handshake over it. Even if that fails, the packet
        // process must get the changes, or it would go on serving a peer that our own state no longer has.
        let tcp = self.underlay.sync_tcp(&self.routing.settings, &mut self.packet_process);
        let descriptors = if socket_change.is_some() { self.underlay.udp_descriptors() } else { Vec::new() };
        changes.extend(socket_change);
        self.packet_process.apply(changes, &descriptors)?;
        if !former_peers.is_empty() || !edits.earlier_owners.is_empty() {
            self.audit_mappings(&LastChange { former_peers, edits: Some(&edits) });
        }
        // The XDP program comes last, so that the router is ready for each packet that the program sends it.
        if let Some(tables) = &mut self.xdp_tables {
            tables.update(has_routing_changed.then_some(&self.routing), port, &self.tunnels, &edits);
        }
        self.announcer.iter_mut().for_each(|announcer| announcer.note_edits(&edits));
        self.end_flows_of_former_owners(&edits);
        self.ipsec.model.follower.needs_dump.then(|| self.follow_xfrm());
        tcp
    }

    fn stop_forwarding(&mut self) {
        self.xdp_tables = None;
        self.packet_process.stop();
        self.underlay.close();
        self.link.delete();
        // The kernel has deleted the link's addresses and routes with the link.
        self.setup.items.retain(Item::outlives_link);
    }
}
