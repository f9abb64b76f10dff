//! The new program's part in an upgrade. Until its packet process runs, it changes nothing that the predecessor or the
//! host could notice, so it may fail at any step.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lanegate_dataplane::channel::{Bytes, Channel, MAX_DESCRIPTORS};
use lanegate_dataplane::messages::Change;
use lanegate_engine::clock;
use lanegate_handover::PacketState;
use lanegate_packet::Time;
use lanegate_ports::udp::Sockets;
use lanegate_ports::xdp;
use lanegate_router::RouterChange;
use rustix::io::Errno;

use super::state::{self, Incoming, State, Threads, Xdp};
use super::{Answer, Commit, Part, failpoint, receive, send};
use crate::config::Config;
use crate::control::{ControlSocket, Responder};
use crate::host::link::Link;
use crate::host::{self, Setup};
use crate::link_name::LinkName;
use crate::supervisor::events::Event;
use crate::supervisor::host_links::HostLink;
use crate::supervisor::ports::PreparedPorts;
use crate::supervisor::reconcile::Desired;
use crate::supervisor::routing::Settings;
use crate::supervisor::{Supervisor, watch};
use crate::wireguard::handover::ModelState;
use crate::wireguard::saved_state::SavedPeers;
use crate::{ipsec, logging, shim};

/// How long to wait for the predecessor's end, before the command is told of success anyway.
const PREDECESSOR_TIMEOUT: Duration = Duration::from_secs(30);

/// What the successor has received, and uses only once its packet process runs.
struct Inheritance {
    earlier_version: String,
    is_up: bool,
    reopens_ports: bool,
    client: Responder,
    control_inode: Option<u64>,
    metrics: Option<(SocketAddr, OwnedFd)>,
    shim: Option<OwnedFd>,
}

/// Takes over from the supervisor at the other end of standard input, and runs the gateway.
pub fn run_successor() -> Result<()> {
    let signals = watch::catch_signals()?;
    let mut channel = Channel::new(std::io::stdin().as_fd().try_clone_to_owned()?.into());
    let prepared = Supervisor::prepare(&mut channel).and_then(|(it, rest)| Ok((it.watching(signals)?, rest)));
    let (mut supervisor, inheritance) = match prepared {
        Ok(prepared) => prepared,
        Err(error) => return refuse(&mut channel, error),
    };
    let (pause, idle) = match supervisor.take_over(&mut channel, &inheritance) {
        Ok(taken_over) => taken_over,
        Err(error) => return refuse(&mut channel, error),
    };
    match supervisor.settle_in(channel, inheritance, pause, idle) {
        Ok(()) => supervisor.serve(),
        Err(error) => supervisor.fail(&format!("{error:#}")),
    }
}

/// The predecessor logs the cause, unless it is gone.
fn refuse(channel: &mut Channel, error: anyhow::Error) -> Result<()> {
    send(channel, &Answer::Failed(format!("{error:#}")), &[])
        .map_err(|_| error.context("the upgrade has failed, and the old supervisor has ended"))
}

/// The ports as the predecessor has them, with an XDP program that is not attached yet.
fn adopt_ports(
    config: &Config,
    threads: &Threads,
    xdp: Option<Xdp>,
    host_links: &[state::HostLink],
    descriptors: &mut Incoming,
) -> Result<PreparedPorts> {
    let has_dpdk = config.ports.iter().any(|port| port.xdp_link().is_none());
    ensure!(cfg!(feature = "dpdk") || !has_dpdk, lanegate_dataplane::NO_DPDK);
    let links: Vec<_> =
        xdp.iter().flat_map(|it| &it.ports).map(|port| (port.link.clone(), port.mac)).collect();
    let adopt = |link: &state::HostLink| HostLink::adopt(&link.name, descriptors.take(link.tap)?);
    let adopted = host_links.iter().map(adopt).collect::<Result<Vec<_>>>()?;
    let mut prepared = PreparedPorts::new(
        config,
        &links,
        &adopted,
        threads.plan(),
        threads.cpu_sets.clone(),
        threads.numa_node,
    )?;
    prepared.request.is_paused = true;
    for (port, earlier) in prepared.ports.iter_mut().filter(|port| port.host_link.is_some()).zip(host_links) {
        (port.fixed_role, port.logged_role) = (earlier.fixed_role, earlier.fixed_role);
    }
    let Some(Xdp { ports, attachments, sockets }) = xdp else { return Ok(prepared) };
    for (port, earlier) in prepared.ports.iter_mut().filter(|port| port.xdp_link().is_some()).zip(&ports) {
        (port.fixed_role, port.logged_role) = (earlier.fixed_role, earlier.fixed_role);
    }
    prepared.program.insert(host::xdp::load()?).attachments = descriptors.take_all(&attachments)?;
    let sockets = descriptors.take_all(&sockets)?;
    if sockets.last().is_some_and(|socket| xdp::can_map_again(socket.as_fd())) {
        prepared.request.adopted_xdp = ports.iter().map(|port| port.layout).collect();
        prepared.xdp_sockets = sockets;
    }
    Ok(prepared)
}

impl Supervisor {
    /// Builds a supervisor from the predecessor's state.
    #[inline(never)]
    fn prepare(channel: &mut Channel) -> Result<(Self, Inheritance)> {
        lanegate_ports::tcp::raise_descriptor_limit(MAX_DESCRIPTORS)?;
        let (bytes, descriptors) = channel.receive_bytes()?;
        let (state, mut descriptors) = (State::decode(&bytes)?, Incoming::new(descriptors));
        drop(bytes);
        rustix::stdio::dup2_stdin(descriptors.take(state.standard_input)?)?;
        let (name, file, config) = (state.name.parse::<LinkName>()?, state.file(), state.config()?);
        let State { link, underlay, listeners, .. } = state;

        let prepared = adopt_ports(&config, &state.threads, state.xdp, &state.host_links, &mut descriptors)?;
        let reopens_ports = prepared.request.adopted_xdp.len() < prepared.ports.len();
        let tun = Link::with_queues(descriptors.take_all(&link.queues)?, link.is_inherited)?;
        let socket = ControlSocket::without_file(descriptors.take(listeners.control)?.into(), &name);
        let mut this =
            Self::new(&name, file, config, tun, socket, Setup::import(&name, state.setup)?, prepared)?;
        send(channel, &Answer::Started(this.processes()), &[])?;
        (this.upgrade_part, this.link_state) = (Some(Part::Successor), link.state);
        (this.automatic_mark, this.nat_addresses_to_add) = (state.automatic_mark, state.nat_addresses_to_add);
        this.announcer.iter_mut().for_each(|announcer| announcer.is_drained = state.is_drained);
        this.endpoint_names.original_resolv_conf =
            state.original_resolv_conf.map(|text| text.as_bytes().into());
        if !reopens_ports {
            this.open_ports()?;
        }
        let take_set = |set: &Vec<_>| descriptors.take_all(set).map(Sockets);
        let udp = underlay.udp.map(|sets| sets.iter().map(take_set).collect()).transpose()?;
        this.underlay.inherit(
            underlay.port,
            underlay.mark,
            udp,
            descriptors.take_all(&underlay.tcp_listeners)?,
        );
        this.configure(&state.wireguard, &state.ipsec, state.failover_addresses)?;
        this.import_audit(state.audit)?;
        if state.is_up {
            this.keep_saved_peers_for_later();
        }
        let take_metrics = |(address, listener)| descriptors.take(listener).map(|it| (address, it));
        let inheritance = Inheritance {
            earlier_version: state.program_version,
            is_up: state.is_up,
            reopens_ports,
            control_inode: listeners.control_inode,
            metrics: listeners.metrics.map(take_metrics).transpose()?,
            client: Responder::new(descriptors.take(state.client)?),
            shim: state.shim.map(|socket| descriptors.take(socket)).transpose()?,
        };
        Ok((this, inheritance))
    }

    /// Gives the packet process and the XDP program's tables all that the predecessor has given its own.
    fn configure(
        &mut self,
        model: &ModelState,
        ipsec: &ipsec::model::ModelState,
        failover_addresses: Option<Vec<std::net::IpAddr>>,
    ) -> Result<()> {
        let sets = self.underlay.udp_sets().map_or(0, <[_]>::len);
        let changes =
            vec![Change::UdpSockets(sets), Change::Router(RouterChange::ListenPort(self.underlay.port))];
        self.packet_process.apply(changes, &self.underlay.udp_descriptors())?;

        let wireguard;
        (self.tunnels, wireguard) = model.update(&self.config, ipsec.tunnel_ids())?;
        self.ipsec.model.follower.import_keys(&ipsec.keys, clock::time());
        // The listeners are inherited, so `reconcile` must find none missing.
        let mut settings = Settings::of(&self.config);
        (settings.metrics, self.routing.settings.listen_tcp) = (None, settings.listen_tcp);
        self.reconcile(Desired {
            wireguard,
            ipsec: Some(ipsec.sections(&self.config)?),
            settings: Some(settings),
            failover_addresses,
            ..Desired::default()
        })?;
        model.complete(&mut self.wireguard)?;
        self.sync_mirror()?;
        self.follow_addresses()?;
        let Some(tables) = &mut self.xdp_tables else { return Ok(()) };
        tables.enable(&self.routing, self.underlay.port, &self.tunnels).context("cannot fill the XDP tables")
    }

    /// The saved state may know peers that are not running. Those that are must not get their entries once more.
    fn keep_saved_peers_for_later(&mut self) {
        self.saved_state.load(SavedPeers::read(&self.saved_state.path, false));
        self.restore_peers(&mut Vec::new());
    }

    /// Returns for how long no packet has been forwarded, and the control socket's idle connections.
    #[inline(never)]
    fn take_over(
        &mut self,
        channel: &mut Channel,
        inheritance: &Inheritance,
    ) -> Result<(Duration, Vec<OwnedFd>)> {
        let reopens_ports = inheritance.reopens_ports;
        failpoint("prepared");
        send(channel, &Answer::Ready { reopens_ports }, &[])?;
        // Meanwhile the kernel's routes and neighbours are followed.
        let (state, connections) = self.wait_for(|| Ok(channel.receive_bytes()?))?;
        // A packet process that has yet to open its ports is not confined, so it must not get the state.
        let (paused_at, unimported) = match reopens_ports {
            true => (PacketState::decode_paused_at(&state)?.into(), connections),
            false => (self.import(&state, connections)?, Vec::new()),
        };
        failpoint("imported");
        send(channel, &Answer::Accepted, &[])?;
        let (commit, idle): (Commit, _) = receive(channel)?;
        inheritance.shim.as_ref().inspect(|socket| shim::register(socket.as_fd()));

        failpoint("told");
        if reopens_ports {
            self.open_ports()?;
            self.import(&state, unimported)?;
            self.replace_xdp_program(&commit)?;
        }
        self.packet_process.resume()?;
        let pause = clock::time().since(paused_at);
        // This takes tens of milliseconds, in which the old program steers to the sockets that we have adopted.
        if !reopens_ports {
            self.replace_xdp_program(&commit)?;
        }
        self.started = Instant::now().checked_sub(commit.uptime).unwrap_or(self.started);
        logging::count_dropped_lines(commit.dropped_log_lines);
        failpoint("resumed");
        Ok((pause, idle))
    }

    fn replace_xdp_program(&mut self, commit: &Commit) -> Result<()> {
        let Some(tables) = &mut self.xdp_tables else { return Ok(()) };
        let links = self.routing.ports.iter().filter_map(|port| port.device.xdp());
        links
            .zip(&commit.missed_by_xdp)
            .for_each(|(link, count)| tables.program.set_missed(link.first_socket, *count));
        tables.program.replace_attached().context("cannot replace the XDP program")
    }

    /// Returns when the predecessor's packet process has paused.
    fn import(&mut self, state: &Bytes, connections: Vec<OwnedFd>) -> Result<Time> {
        self.take_over_mappings()?;
        let connections: Vec<_> = connections.iter().map(AsFd::as_fd).collect();
        self.packet_process.import(state, &connections, self.wants_tunnels_up())
    }

    /// Starts all that a running supervisor does, and answers the command.
    fn settle_in(
        &mut self,
        mut channel: Channel,
        inheritance: Inheritance,
        pause: Duration,
        idle: Vec<OwnedFd>,
    ) -> Result<()> {
        let Inheritance { earlier_version, is_up, mut client, control_inode, metrics, shim, .. } =
            inheritance;
        // If the predecessor has been killed, we go on all the same.
        let _ = send(&mut channel, &Answer::Running, &[]);
        (self.upgrade_part, self.socket.inode) = (None, control_inode);
        shim.map(shim::attach).transpose()?;
        self.setup.note_processes(self.processes()).unwrap_or_else(|error| tracing::warn!("{error:#}"));
        let statuses = self.packet_process.statuses(self.tunnels.ids())?;
        self.note_logged_states(&statuses);
        self.watch_host()?;
        self.serve_clients(idle.into_iter().map(Into::into).collect())?;
        self.metrics = metrics.map(|(address, it)| self.serve_metrics(address, it.into())).transpose()?;

        // The predecessor holds our sockets and our link until it ends, which would be in the way of a restart.
        channel.deadline = Some(Instant::now() + PREDECESSOR_TIMEOUT);
        self.wait_for(|| Ok(channel.receive_bytes().is_ok()))?;
        self.resume_audit()?;
        self.is_up = is_up;
        self.saved_state.mark_outdated();
        self.endpoint_names.reset(&self.config);
        self.host_watch.check_all();
        // The predecessor has put off such events, as for a control socket that was deleted.
        self.inbox.handle.send(Event::HostChanged);
        self.follow_link();
        if is_up {
            self.follow_other_nodes()?;
            self.start_repair()?;
        }
        let (version, millis) = (env!("CARGO_PKG_VERSION"), pause.as_secs_f64() * 1e3);
        let said = format!(
            "{} is upgraded from {earlier_version} to {version}, with a pause of {millis:.1} ms",
            self.name
        );
        tracing::info!("{said}");
        logging::flush();
        client.notes.push(format!("lanegate: {said}"));
        client.report(Errno::IO, Ok(()))
    }
}
