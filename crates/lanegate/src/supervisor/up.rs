//! Starts a gateway: from a file as wg-quick would, or as a *bare* link, which has no file and is configured by `wg`.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use lanegate_dataplane::channel::MAX_DESCRIPTORS;
use lanegate_dataplane::wireguard::Change;
use rustix::net::sockopt::socket_acceptconn;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use signal_hook::iterator::Signals;

use super::announce::Announcer;
use super::down::REFUSED;
use super::event_log::EventLog;
use super::events::{Event, Inbox};
use super::packet_process::PacketProcess;
use super::ports::{self, PreparedPorts};
use super::reconcile::{Desired, RunState};
use super::routing::{Routing, Settings};
use super::underlay::Underlay;
use super::xdp_tables::XdpTables;
use super::{Supervisor, clients, neighbours, watch};
use crate::config::{Config, Stage, Table, values};
use crate::control::ControlSocket;
use crate::daemon::{StartMode, inherited};
use crate::host::hooks::Hooks;
use crate::host::journal::Journal;
use crate::host::link::Link;
use crate::host::predecessor::{self, Process};
use crate::host::{Setup, plan, remove_hook_rules};
use crate::link_name::LinkName;
use crate::wireguard::file::{FileChange, Load};
use crate::wireguard::model::Update;
use crate::wireguard::saved_state::SavedState;

/// Runs an unconfigured link, as wireguard-go does.
pub fn run_bare(name: &LinkName, mode: StartMode) -> Result<()> {
    let socket = match inherited("WG_UAPI_FD")? {
        Some(listener) => {
            ensure!(socket_acceptconn(&listener) == Ok(true), "WG_UAPI_FD names no listening socket");
            ControlSocket::new(listener.into(), name)
        }
        None => ControlSocket::bind(name)?,
    };
    // A gateway that starts without peers never gets the `workers` architecture, so one queue is enough.
    let link = inherited("WG_TUN_FD")?.map_or_else(|| Link::create(name, 1), Link::adopt)?;
    let (config, setup) = (Config::default(), Setup::new(name, 0, Journal::default())?);
    let prepared = ports::prepare(&config)?;
    let signals = watch::catch_signals()?;
    let supervisor =
        Supervisor::start(name, PathBuf::new(), config, link, socket, setup, prepared)?.watching(signals)?;
    mode.report_ready(name)?;
    supervisor.serve()
}

pub fn run_file(file: &Path, mode: StartMode) -> Result<()> {
    let name = LinkName::of_file(file)?;
    // A restart must not miss a signal, or die of one. A first start can be interrupted until it changes the host.
    let signals = matches!(mode, StartMode::Restarted(_)).then(watch::catch_signals).transpose()?;
    let config = Config::load_and_warn(file)?;
    let mut supervisor = take_over(&name, std::path::absolute(file)?, config, signals)?;
    let was_fail_closed = !supervisor.setup.items.is_empty();
    let outcome = supervisor.bring_up();
    let outcome = outcome.and(supervisor.setup.end_nat_suspension());
    if let Err(error) = outcome.and_then(|()| mode.report_ready(&name)) {
        // If an earlier gateway has left fail-closed routes and rules, they stay, so that nothing leaks.
        if was_fail_closed {
            supervisor.stop(Some(supervisor.setup.fail_closed_items()))?;
            bail!("{error:#}; {REFUSED}");
        }
        return supervisor.stop_and_clean_up().and(Err(error));
    }
    supervisor.is_up = true;
    supervisor.replace_stale_sas();
    tracing::info!("{name} is up");
    supervisor.serve()
}

/// Claims the name, cleans up after any earlier gateway, and starts the packet process.
fn take_over(name: &LinkName, file: PathBuf, config: Config, signals: Option<Signals>) -> Result<Supervisor> {
    predecessor::await_end(name);
    let mut socket = ControlSocket::bind(name)?;
    // With bypass ports the TUN link carries only the host's own traffic, so one queue is enough.
    let without_ports = config.ports.is_empty().then(|| ports::prepare(&config)).transpose()?;
    let link = Link::create(name, without_ports.as_ref().map_or(1, |it| it.request.plan.queues()))?;
    let (mut setup, has_crashed) = Setup::take_over(name, &file, link.index()?)?;
    let earlier_hook_rules = std::mem::take(&mut setup.journal.hook_rules);
    if has_crashed || without_ports.is_none() {
        // No one serves the socket yet, so `wg` in a hook must not find it.
        drop(socket);
        let hooks = Hooks::new(name, &file, &config);
        if has_crashed {
            hooks.run_after_crash();
        }
        remove_hook_rules(&earlier_hook_rules);
        // With ports PreUp runs this early, as it may have to prepare their devices.
        if without_ports.is_none() && hooks.of(Stage::PreUp).next().is_some() {
            let mut before = setup.before_hook()?;
            hooks.run(Stage::PreUp, None)?;
            setup.after_hook(&mut before)?;
        }
        socket = ControlSocket::bind(name)?;
    }
    let prepared = without_ports.map_or_else(|| ports::prepare(&config), Ok)?;
    let signals = signals.map_or_else(watch::catch_signals, Ok)?;
    Supervisor::start(name, file, config, link, socket, setup, prepared)?.watching(signals)
}

impl Supervisor {
    /// Starts the packet process and the helper threads. The gateway has no key or peer yet.
    fn start(
        name: &LinkName,
        file: PathBuf,
        config: Config,
        link: Link,
        socket: ControlSocket,
        setup: Setup,
        prepared: PreparedPorts,
    ) -> Result<Self> {
        let mut supervisor = Self::new(name, file, config, link, socket, setup, prepared)?;
        supervisor.open_ports()?;
        supervisor.raise_host_links()?;
        supervisor.setup.journal.processes = supervisor.processes();
        supervisor.watch_host()?;
        supervisor.reconcile(Desired::default())?;
        supervisor.serve_clients(Vec::new()).map(|()| supervisor)
    }

    /// The packet process does nothing until [`Self::open_ports`].
    pub(super) fn new(
        name: &LinkName,
        file: PathBuf,
        config: Config,
        link: Link,
        socket: ControlSocket,
        setup: Setup,
        PreparedPorts { request, ports, program, xdp_sockets }: PreparedPorts,
    ) -> Result<Self> {
        let (link, inbox) = (Arc::new(link), Inbox::new());
        let (neighbour_requests, far_end) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let mut descriptors = link.queues();
        descriptors.extend(ports.iter().filter_map(|port| Some(port.host_link.as_ref()?.tap.as_fd())));
        if let Some(program) = &program {
            lanegate_ports::tcp::raise_descriptor_limit(MAX_DESCRIPTORS)?;
            descriptors.extend(xdp_sockets.iter().map(AsFd::as_fd).chain(program.shared_maps()));
        }
        if ports.iter().any(|port| port.mirrored_link().is_some()) {
            descriptors.push(far_end.as_fd());
            neighbours::follow(&ports, neighbour_requests, inbox.handle.clone())?;
        }
        let socket_sets = if config.uses_kernel() { request.plan.queues() } else { 0 };
        let handle = inbox.handle.clone();
        let on_exit = move || _ = handle.send(Event::PacketProcessEnded);
        let mut packet_process = PacketProcess::start(request, &descriptors, on_exit)?;
        let shared: Vec<_> = config.interface.service_addresses.iter().copied().map(Into::into).collect();
        if !shared.is_empty() {
            packet_process.apply(vec![Change::ServiceAddresses(shared).into()], &[])?;
        }
        Ok(Self {
            name: name.clone(),
            saved_state: SavedState::new(name)?,
            announcer: Announcer::new(&config.interface),
            file,
            config: Rc::new(config),
            is_up: false,
            is_stopping: false,
            upgrade_part: None,
            automatic_mark: None,
            nat_addresses_to_add: Vec::new(),
            wireguard: Default::default(),
            ipsec: Default::default(),
            tunnels: Default::default(),
            routing: Routing { ports, ..Routing::default() },
            underlay: Underlay::new(socket_sets),
            failover_addresses: None,
            host_watch: Default::default(),
            link,
            link_state: Default::default(),
            setup,
            xdp_tables: program.map(XdpTables::new),
            metrics: None,
            packet_process,
            inbox,
            repair: Default::default(),
            flow_counter: Default::default(),
            endpoint_names: Default::default(),
            event_log: EventLog::default(),
            audit: None,
            is_capturing: false,
            gate: Arc::default(),
            started: Instant::now(),
            socket,
        })
    }

    pub(super) fn open_ports(&mut self) -> Result<()> {
        let opened = self.packet_process.open_ports()?;
        self.routing.ports.iter_mut().zip(&opened).for_each(|(port, opened)| port.on_opened(opened));
        Ok(())
    }

    /// This supervisor and its packet process.
    pub(super) fn processes(&self) -> Vec<Process> {
        [std::process::id(), self.packet_process.id()].into_iter().filter_map(Process::find).collect()
    }

    pub(super) fn watch_host(&self) -> Result<()> {
        let Self { link, socket, inbox, host_watch, .. } = self;
        watch::host(link.clone(), socket.file_name(), inbox.handle.clone(), host_watch.pending.clone())
    }

    /// `inherited` are the connections that the supervisor before us has accepted.
    pub(super) fn serve_clients(&self, inherited: Vec<UnixStream>) -> Result<()> {
        let (handle, scopes) = (self.inbox.handle.clone(), self.routing.scopes());
        let serve = move |stream: &Arc<UnixStream>, permit| clients::serve(stream, permit, &handle, &scopes);
        self.socket.serve(self.gate.clone(), inherited, serve)
    }

    /// Turns the signals into events, also those that have been caught so far.
    pub(super) fn watching(mut self, signals: Signals) -> Result<Self> {
        let thread = watch::SignalThread::start(signals, self.inbox.handle.clone(), &self.inbox.must_stop)?;
        self.inbox.signal_thread = Some(thread);
        Ok(self)
    }

    /// Reconciles in steps, as each needs the one before: peers, the fwmark, the kernel's routes, the host's items.
    #[inline(never)]
    fn bring_up(&mut self) -> Result<()> {
        if self.config.ports.is_empty() {
            self.run_up_hooks(Stage::PreUp)?;
        }
        // A PreUp hook may have given the routing table its name.
        if let Table::Unknown(name) = &self.config.interface.table
            && let Ok(table) = values::table(name)
        {
            Rc::make_mut(&mut self.config).interface.table = table;
        }
        let config = self.config.clone();
        let audit_file = self.open_audit_file(&config)?;
        self.admit_dns_answers()?;
        let mut warnings = Vec::new();
        let no_file = Config::default();
        let mut wireguard = self.file_update(FileChange::new(&no_file, &config, Load::Up), &mut warnings)?;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let endpoints = wireguard.peers.iter().filter_map(|it| Some(it.endpoint?.remote.ip())).collect();
        wireguard.fwmark = (config.interface.fwmark != 0).then_some(config.interface.fwmark);
        self.load_saved_state()?;
        // A gateway of a failover pair starts as the standby.
        let failover_addresses = (!config.interface.failover_addresses.is_empty()).then(Vec::new);
        let settings = Some(Settings::of(&config));
        let ipsec = Some(config.ipsec.clone());
        self.reconcile(Desired { wireguard, ipsec, settings, failover_addresses, ..Desired::default() })?;
        self.endpoint_names.reset(&config);
        self.follow_audit_settings(audit_file, None)?;

        // These include the prefixes of peers that a PreUp hook has added.
        let prefixes: Vec<_> = self.tunnels.all_prefixes().collect();
        if self.underlay.mark == 0 && plan::needs_mark(&config, &prefixes) {
            // Routing rules that an earlier gateway has left exempt only its fwmark, so that one is reused.
            let mark = self.setup.mark().map_or_else(|| self.setup.free_table(), Ok)?;
            self.automatic_mark = Some(mark);
            let wireguard = Update { fwmark: Some(mark), ..Update::default() };
            self.reconcile(Desired { wireguard, ..Desired::default() })?;
        }
        // The XDP program needs the kernel's routes before it can be enabled.
        self.sync_kernel_routes()?;
        let mtu = Some(self.setup.mtu_for(&config, &endpoints, self.underlay.mark)?);
        self.setup.restore_fail_closed_items()?;
        self.nat_addresses_to_add = self.setup.nat_addresses_to_add(&config)?;
        let nat_addresses = self.nat_addresses_to_add.clone();
        let host_items = Some(self.host_items(&config, &prefixes, self.underlay.mark, &nat_addresses)?);
        // The NAT's table must know the host's other uplinks and tunnels from its first moment.
        self.setup.follow_nat_links(&config, self.underlay.mark)?;
        let run_state = Some(RunState::Forwarding);
        self.reconcile(Desired { host_items, mtu, run_state, ..Desired::default() })?;
        self.sync_kernel_routes()?;

        self.run_up_hooks(Stage::PostUp)?;
        self.nat_warning().inspect(|warning| tracing::warn!("{warning}"));
        self.loop_warnings()?.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.follow_failover_addresses()?;
        self.follow_other_nodes()?;
        self.start_repair()
    }

    /// After each hook, what it has done to the host is noted, so that no reload or repair undoes it.
    fn run_up_hooks(&mut self, stage: Stage) -> Result<()> {
        let hooks = Hooks::new(&self.name, &self.file, &self.config);
        let Some(mut before) = hooks.of(stage).next().map(|_| self.setup.before_hook()).transpose()? else {
            return Ok(());
        };
        for hook in hooks.of(stage) {
            let (mtu, outcome) = (self.link_state.mtu, self.wait_for(|| hooks.run_numbered(hook, None)));
            self.follow_link();
            if stage == Stage::PostUp && self.link_state.mtu != mtu {
                self.setup.hook_changes.mtu = Some(self.link_state.mtu);
            }
            outcome.and(self.setup.after_hook(&mut before))?;
            if stage == Stage::PostUp {
                self.setup.note_removals()?;
            }
        }
        self.setup.accept_removals()
    }
}
