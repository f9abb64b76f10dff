//! The running device, as the supervisor holds it: its model, its sockets and its packet process.

mod inspect;
mod model;
mod roles;
mod steering;
mod update;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Address, Path};
use lanegate_ports::tcp::{self, SocketSupply};
use lanegate_ports::udp::Sockets;
use lanegate_router::{FIRST_LINK_BESIDE_KERNEL, HostView, NatConfig, PortConfig, RouterChange};
use lanegate_wireguard::SavedPeer;

pub use self::inspect::Snapshot;
pub use self::model::{Model, Peer};
pub use self::roles::Roles;
pub use self::steering::Steering;
pub use self::update::{PeerUpdate, PrefixUpdate, Update};
use crate::config::{MAX_PEERS, MAX_PREFIXES};
use crate::host::link::{Link, LinkState};
use crate::packet_process::PacketProcess;
use crate::packet_process::protocol::{Change, Start};

#[derive(Debug, thiserror::Error)]
pub enum UpdateError {
    #[error("the limits are {MAX_PEERS} peers and {MAX_PREFIXES} prefixes")]
    TooLarge,
    #[error("cannot listen on UDP port {port}: {cause}; stop what uses it, or choose another ListenPort")]
    Listen { port: u16, cause: io::Error },
    #[error("cannot listen on TCP port {port}: {cause}; stop what uses it, or choose another ListenTCP")]
    ListenTcp { port: u16, cause: io::Error },
    #[error("cannot mark packets with {mark:#x}: {cause}")]
    Mark { mark: u32, cause: io::Error },
    #[error(transparent)]
    Lost(#[from] anyhow::Error),
}

pub struct Gateway {
    pub model: Model,
    pub listen_port: u16,
    pub fwmark: u32,
    pub roles: Roles,
    /// It answers nothing and sends nothing, while the other gateway of a pair is active.
    pub is_standby: bool,
    pub is_capturing: bool,
    host_view: HostView,
    tcp_listeners: Vec<OwnedFd>,
    /// The port and the mark with which the packet process has the kernel's TCP carrier, if it has.
    tcp_carrier: Option<(Option<u16>, u32)>,
    link: Arc<Link>,
    link_state: LinkState,
    /// As the router has them. A port's link address counts only with XDP.
    ports: Vec<PortConfig>,
    macs: Vec<Option<Mac>>,
    nat: Option<NatConfig>,
    steering: Option<Steering>,
    /// With only DPDK ports there are none: the carrier is the router's alone. Beside XDP ports they get what
    /// the kernel has put together from fragments, or has received on other links.
    socket_sets: usize,
    sockets: Vec<Sockets>,
    pub packets: PacketProcess,
}

#[derive(Clone)]
pub struct SharedGateway(Arc<Mutex<Gateway>>);

impl SharedGateway {
    pub fn new(link: Arc<Link>, packets: PacketProcess, start: &Start, steering: Option<Steering>) -> Self {
        let has_sockets = start.ports.is_empty() || steering.is_some();
        let (model, link_state, roles, host_view, tcp_listeners) = Default::default();
        Self(Arc::new(Mutex::new(Gateway {
            model,
            roles,
            host_view,
            tcp_listeners,
            tcp_carrier: None,
            is_standby: false,
            is_capturing: false,
            listen_port: 0,
            fwmark: 0,
            link,
            link_state,
            ports: start.ports.iter().map(|(_, config)| config.clone()).collect(),
            macs: vec![None; start.ports.len()],
            nat: None,
            steering,
            socket_sets: if has_sockets { start.plan.queues() } else { 0 },
            sockets: Vec::new(),
            packets,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Gateway> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A port chosen, and its sockets if it needs any.
struct Listener {
    port: u16,
    sockets: Vec<Sockets>,
}

impl Gateway {
    /// Does all of the update, or none of it.
    pub fn update(&mut self, mut update: Update) -> Result<(), UpdateError> {
        if !self.model.has_room_for(&update) {
            return Err(UpdateError::TooLarge);
        }
        let (port, mark) =
            (update.listen_port.unwrap_or(self.listen_port), update.fwmark.unwrap_or(self.fwmark));
        let must_listen = self.link_state.is_up && port != self.listen_port;
        let listener = must_listen.then(|| self.listen(port, mark)).transpose()?;
        let roles = update.roles.take();
        let tcp_port = roles
            .as_ref()
            .map(|roles| roles.listen_tcp)
            .filter(|port| *port != self.roles.listen_tcp && self.has_sockets());
        let listen_tcp =
            |port: u16| tcp::listen(port).map_err(|cause| UpdateError::ListenTcp { port, cause });
        let tcp_listeners = tcp_port.map(|port| port.map_or(Ok(Vec::new()), listen_tcp)).transpose()?;
        for sockets in self.sockets.iter().filter(|_| mark != self.fwmark && !must_listen) {
            sockets.set_mark(mark).map_err(|cause| UpdateError::Mark { mark, cause })?;
        }

        let mut changes = Vec::new();
        if (port, mark) != (self.listen_port, self.fwmark) {
            changes.extend(self.model.peers().iter().map(|peer| Change::ForgetSource(peer.tunnel)));
        }
        (self.listen_port, self.fwmark) = (port, mark);
        let from_model = self.model.apply(update);
        if changes.is_empty() {
            changes = from_model
        } else {
            changes.extend(from_model)
        }
        self.roles.follow(roles, &self.model, &mut changes);
        changes.extend(self.nat_change());
        if let Some(listeners) = tcp_listeners {
            self.tcp_listeners = listeners;
        }
        Ok(self.send(changes, listener)?)
    }

    fn nat_change(&mut self) -> Option<Change> {
        let nat = self.roles.nat(&self.ports);
        (std::mem::replace(&mut self.nat, nat.clone()) != nat)
            .then(|| Change::Router(RouterChange::Nat(nat.map(Box::new))))
    }

    /// The XDP program hears of the changes once the router is ready for their packets.
    fn apply(&mut self, changes: Vec<Change>, with_sockets: bool) -> Result<()> {
        let sockets = self.sockets.iter().filter(|_| with_sockets).flat_map(|sockets| &sockets.0);
        let descriptors: Vec<_> = sockets.map(AsFd::as_fd).collect();
        self.packets.apply(&changes, &descriptors)?;
        let for_router =
            changes.iter().filter_map(|it| if let Change::Router(it) = it { Some(it) } else { None });
        self.steering
            .as_mut()
            .map_or(Ok(()), |it| it.follow(for_router))
            .context("cannot fill the XDP tables")
    }

    pub fn open_steering(&mut self) -> Result<()> {
        self.steering.as_mut().map_or(Ok(()), Steering::open).context("cannot fill the XDP tables")
    }

    fn sync_tcp_carrier(&mut self) -> Result<()> {
        let is_wanted = self.link_state.is_up && self.roles.uses_tcp && self.has_sockets();
        let wanted = is_wanted.then_some((self.roles.listen_tcp, self.fwmark));
        if std::mem::replace(&mut self.tcp_carrier, wanted) == wanted {
            return Ok(());
        }
        if !is_wanted {
            return self.packets.apply(&[Change::Streams], &[]);
        }
        self.tcp_listeners.iter().try_for_each(|listener| tcp::set_mark(listener, self.fwmark))?;
        let stock = SocketSupply::supply(self.fwmark).context("cannot open TCP sockets")?;
        let descriptors: Vec<_> = self.tcp_listeners.iter().chain(&stock.0).map(AsFd::as_fd).collect();
        self.packets.apply(&[Change::Streams], &descriptors)
    }

    /// As [`Self::update`], for a link that is up but could not listen. It gets another chance afterwards.
    pub fn update_stuck(&mut self, update: Update) -> Result<(), UpdateError> {
        if let Some(port) = update.listen_port {
            self.listen(port, update.fwmark.unwrap_or(self.fwmark))?;
        }
        self.update(update)?;
        // The update stands even if the old port is still in use.
        let _ = self.follow_link().inspect_err(|error| tracing::error!("{error:#}"));
        Ok(())
    }

    fn listen(&self, port: u16, mark: u32) -> Result<Listener, UpdateError> {
        const EPHEMERAL_PORTS: u16 = 0xc000;
        let listen = || {
            let sockets =
                if self.has_sockets() { Sockets::bind(port, mark, self.socket_sets)? } else { Vec::new() };
            let port = match (sockets.first(), port) {
                (Some(sockets), _) => sockets.port()?,
                (None, 0) => getrandom::u32().map_err(io::Error::other)? as u16 | EPHEMERAL_PORTS,
                (None, _) => port,
            };
            Ok(Listener { port, sockets })
        };
        listen().map_err(|cause| UpdateError::Listen { port, cause })
    }

    fn send(&mut self, mut changes: Vec<Change>, listener: Option<Listener>) -> Result<()> {
        // First, as the changes may start a handshake over TCP.
        self.sync_tcp_carrier()?;
        let Some(Listener { port, sockets }) = listener else { return self.apply(changes, false) };
        changes.extend([
            Change::Sockets { sets: sockets.len() },
            Change::Router(RouterChange::ListenPort(port)),
        ]);
        (self.listen_port, self.sockets) = (port, sockets);
        self.apply(changes, true)
    }

    /// Catches up with the link's MTU, and with whether it is up. If it cannot listen, it counts as down.
    pub fn follow_link(&mut self) -> Result<(), UpdateError> {
        let Some(state) = self.link.state()? else { return Ok(()) };
        if state.mtu != self.link_state.mtu {
            self.link_state.mtu = state.mtu;
            self.tell_router(vec![RouterChange::TunnelMtu(state.mtu as usize)])?;
        }
        if state.is_up != self.link_state.is_up {
            let closed = Listener { port: self.listen_port, sockets: Vec::new() };
            let listener = if state.is_up { self.listen(self.listen_port, self.fwmark)? } else { closed };
            self.link_state.is_up = state.is_up;
            self.send(vec![Change::LinkUp(state.is_up && !self.is_standby)], Some(listener))?;
        }
        Ok(())
    }

    /// `addresses` are those of a failover pair that this host has. With none, it is the standby.
    pub fn set_failover_addresses(&mut self, addresses: Vec<Address>) -> Result<()> {
        self.is_standby = addresses.is_empty();
        let is_up = self.link_state.is_up && !self.is_standby;
        self.apply(vec![Change::Sources(addresses), Change::LinkUp(is_up)], false)
    }

    pub fn recall(&mut self, memories: Vec<(TunnelId, SavedPeer)>) -> Result<()> {
        self.apply(
            memories.into_iter().map(|(tunnel, it)| Change::Recall(tunnel, it.into())).collect(),
            false,
        )
    }

    /// `ports` are the XDP ports as the kernel has them, each with its position.
    pub fn set_host_view(&mut self, view: HostView, ports: Vec<(u16, PortConfig, Mac)>) -> Result<()> {
        let mut changes = Vec::new();
        for (position, config, mac) in ports {
            let (known, known_mac) =
                (&mut self.ports[usize::from(position)], &mut self.macs[usize::from(position)]);
            if known_mac.replace(mac) != Some(mac) || *known != config {
                known.clone_from(&config);
                changes.push(Change::Router(RouterChange::Port(position, config.into(), mac)));
            }
        }
        if view != self.host_view {
            self.host_view = view.clone();
            changes.push(Change::Router(RouterChange::Host(view.into())));
        }
        changes.extend(self.nat_change());
        self.apply(changes, false)
    }

    pub fn tell_router(&mut self, changes: Vec<RouterChange>) -> Result<()> {
        self.apply(changes.into_iter().map(Change::Router).collect(), false)
    }

    /// Lets the kernel choose the source address again on the paths that `is_outdated` picks.
    pub fn forget_sources(&mut self, mut is_outdated: impl FnMut(&Path) -> bool) -> Result<()> {
        if !self.has_sockets() {
            return Ok(());
        }
        let tunnels: Vec<_> = self.model.peers().iter().map(|peer| peer.tunnel).collect();
        let paths = self.packets.status(tunnels.clone())?.into_iter().map(|status| status.endpoint);
        let outdated = tunnels.into_iter().zip(paths).filter(|(_, path)| {
            path.is_some_and(|it| {
                it != it.without_source() && it.link < FIRST_LINK_BESIDE_KERNEL && is_outdated(&it)
            })
        });
        self.apply(outdated.map(|(tunnel, _)| Change::ForgetSource(tunnel)).collect(), false)
    }

    pub fn stop(&mut self) {
        self.steering = None;
        self.packets.stop();
        (self.sockets, self.tcp_listeners) = Default::default();
    }
}
