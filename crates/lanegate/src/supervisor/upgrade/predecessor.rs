//! The running supervisor's part in an upgrade.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use lanegate_dataplane::channel::{Channel, MAX_DESCRIPTORS, is_hang_up};
use lanegate_dataplane::messages::PortDevice;
use rustix::io::Errno;
use rustix::process::{Pid, kill_process};

use super::state::{HostLink, Link, Listeners, Outgoing, State, Threads, Underlay, Xdp, XdpPort};
use super::{Answer, Commit, Part, failpoint, receive, send};
use crate::config::render::{Secrets, Writer};
use crate::control::Responder;
use crate::gate::Access;
use crate::host::predecessor::Process;
use crate::supervisor::Supervisor;
use crate::supervisor::audit::{Audit, LastChange};
use crate::supervisor::ports::Port;
use crate::wireguard::handover::ModelState;
use crate::{daemon, logging, shim};

/// How long a change by `wg` that has begun may take, and how long a reader of the status may.
const CHANGES_TIMEOUT: Duration = Duration::from_secs(30);
const READS_TIMEOUT: Duration = Duration::from_secs(1);
/// For the steps that may load a million peers or routes, or open NICs.
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// No packet moves while the successor imports the state, so it gets this long, and a second for each 20 MB.
const IMPORT_TIMEOUT: Duration = Duration::from_secs(5);
const IMPORT_BYTES_PER_SECOND: u64 = 20_000_000;
const OUT_OF_TURN: &str = "the new program answers out of turn";

struct Successor {
    child: Child,
    channel: Channel,
    /// Both of its processes, once it has named them.
    processes: Vec<Process>,
}

/// All that is left to do for a supervisor whose successor runs.
pub struct HandedOver {
    successor: Successor,
    program: PathBuf,
    /// The shim's end of its socket, if this process is to become the shim.
    shim_socket: Option<OwnedFd>,
}

enum Failure {
    /// Before the point of no return.
    Harmless(anyhow::Error),
    Fatal(anyhow::Error),
}

impl Successor {
    fn start(program: &Path, name: &crate::link_name::LinkName) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let child = daemon::successor_command(program, name).stdin(OwnedFd::from(theirs)).spawn();
        let child = child.with_context(|| format!("cannot run {}", program.display()))?;
        Ok(Self { child, channel: Channel::new(ours), processes: Vec::new() })
    }

    fn explain(&mut self, error: io::Error) -> anyhow::Error {
        if error.kind() == ErrorKind::TimedOut {
            return anyhow!("the new program does not answer");
        }
        // A program that has refused may have ended before it has read all that we sent.
        self.kill();
        let ended = self.child.wait();
        self.channel.deadline = Some(Instant::now() + READS_TIMEOUT);
        if let Ok((Answer::Failed(cause), _)) = receive(&mut self.channel) {
            return anyhow!(cause);
        }
        match ended {
            Ok(status) if is_hang_up(&error) => anyhow!("the new program has ended ({status})"),
            _ => anyhow!("cannot talk to the new program: {error}"),
        }
    }

    /// Sends a message with `write`, and returns the answer.
    fn ask(
        &mut self,
        timeout: Duration,
        write: impl FnOnce(&mut Channel) -> io::Result<()>,
    ) -> Result<Answer> {
        self.channel.deadline = Some(Instant::now() + timeout);
        match write(&mut self.channel).and_then(|()| receive(&mut self.channel)) {
            Ok((Answer::Failed(cause), _)) => Err(anyhow!(cause)),
            Ok((answer, _)) => Ok(answer),
            Err(error) => Err(self.explain(error)),
        }
    }

    /// A packet process that hangs would outlive its supervisor, with the keys and our sockets.
    fn kill(&mut self) {
        let _ = self.child.kill();
        self.processes.iter().for_each(|process| process.kill());
    }
}

impl Supervisor {
    /// Returns `None` if this supervisor goes on, and an error if the gateway has ended.
    #[inline(never)]
    pub(in crate::supervisor) fn upgrade(
        &mut self,
        program: PathBuf,
        client: Responder,
    ) -> Result<Option<HandedOver>> {
        tracing::info!("upgrading to {}", program.display());
        let (was_repairing, processes) = (self.repair.is_active, self.setup.journal.processes.clone());
        let cause = match self.hand_over(program, &client) {
            Ok(handed_over) => return Ok(Some(handed_over)),
            Err(Failure::Harmless(cause)) => cause,
            Err(Failure::Fatal(cause)) => {
                let outcome = self.fail(&format!("the gateway has ended during its upgrade: {cause:#}"));
                return client.report(Errno::IO, outcome).map(|()| None);
            }
        };
        (self.upgrade_part, self.repair.is_active) = (None, was_repairing);
        self.gate.open();
        self.setup.note_processes(processes).unwrap_or_else(|error| tracing::warn!("{error:#}"));
        let outcome = if self.inbox.must_stop.load(Ordering::SeqCst) { "stops" } else { "runs on unchanged" };
        let said = format!("cannot upgrade: {cause:#}; {} {outcome}", self.name);
        tracing::error!("{said}");
        client.refuse(Errno::IO, &said);
        Ok(None)
    }

    fn hand_over(&mut self, program: PathBuf, client: &Responder) -> Result<HandedOver, Failure> {
        let (mut successor, shim_sockets) = self.begin_handover(&program).map_err(Failure::Harmless)?;
        let (shim_socket, for_successor) = shim_sockets.unzip();
        let shim = for_successor.as_ref().map(AsFd::as_fd).or(shim::socket());
        let offered = self.offer(&mut successor, client, shim);
        let outcome = offered.map_err(Failure::Harmless).and_then(|it| self.commit(&mut successor, it));
        if let Err(failure) = outcome {
            successor.kill();
            let failure = match failure {
                Failure::Harmless(cause) => match self.packet_process.resume() {
                    Ok(()) => Failure::Harmless(cause),
                    Err(_) => Failure::Fatal(cause),
                },
                fatal => fatal,
            };
            let _ = successor.child.wait();
            return Err(failure);
        }
        Ok(HandedOver { successor, program, shim_socket })
    }

    /// From here on the state does not change. Also returns the two ends of a socket for a shim, if one is needed.
    fn begin_handover(&mut self, program: &Path) -> Result<(Successor, Option<(OwnedFd, OwnedFd)>)> {
        let gate = self.gate.clone();
        let has_no_change = self.wait_for(|| Ok(gate.close(Access::Change, CHANGES_TIMEOUT)))?;
        ensure!(has_no_change, "a change by `wg` has not ended within {} s", CHANGES_TIMEOUT.as_secs());
        self.follow_link();
        (self.upgrade_part, self.repair.is_active) = (Some(Part::Predecessor), false);
        lanegate_ports::tcp::raise_descriptor_limit(MAX_DESCRIPTORS)?;
        let needs_shim = !daemon::is_detached() && shim::socket().is_none();
        let shim_sockets = needs_shim.then(shim::socket_pair).transpose()?;
        Ok((Successor::start(program, &self.name)?, shim_sockets))
    }

    /// Gives the successor both states. Returns whether it must open the ports anew.
    fn offer(
        &mut self,
        successor: &mut Successor,
        client: &Responder,
        shim: Option<BorrowedFd>,
    ) -> Result<bool> {
        let (stdin, mut descriptors) = (io::stdin(), Outgoing::default());
        let state = self.export(&mut descriptors, [client.stream.as_fd(), stdin.as_fd()], shim)?;
        let descriptors: Vec<_> =
            descriptors.0.iter().map(BorrowedFd::try_clone_to_owned).collect::<Result<_, _>>()?;
        failpoint("started");
        let answer = self.ask_while_forwarding(successor, move |channel| {
            send(channel, &state, &descriptors.iter().map(AsFd::as_fd).collect::<Vec<_>>())
        })?;
        let Answer::Started(processes) = answer else { bail!(OUT_OF_TURN) };
        successor.processes = processes;
        self.setup.note_processes([&self.setup.journal.processes[..], &successor.processes].concat())?;
        let answer = self.ask_while_forwarding(successor, |_| Ok(()))?;
        let Answer::Ready { reopens_ports } = answer else { bail!(OUT_OF_TURN) };

        // A reader that takes longer than this is cut off.
        let gate = self.gate.clone();
        self.wait_for(|| Ok(gate.close(Access::Read, READS_TIMEOUT)))?;
        self.poll_packet_process();
        // This leaves few mappings to be fetched during the pause.
        self.audit_mappings(&LastChange::default());
        let (state, connections) = self.packet_process.export()?;
        failpoint("exported");
        let timeout = IMPORT_TIMEOUT + Duration::from_secs(state.len() as u64 / IMPORT_BYTES_PER_SECOND);
        let connections: Vec<_> = connections.iter().map(AsFd::as_fd).collect();
        let answer = successor.ask(timeout, |channel| channel.send_bytes(&state, &connections))?;
        ensure!(matches!(answer, Answer::Accepted), OUT_OF_TURN);
        self.audit_mappings(&LastChange::default());
        // Wiping a large state takes long, and would lengthen the pause.
        let _ = std::thread::Builder::new().spawn(move || drop(state));
        failpoint("accepted");
        Ok(reopens_ports)
    }

    /// The answer may take minutes, so SIGINT and SIGTERM end the wait.
    fn ask_while_forwarding(
        &mut self,
        successor: &mut Successor,
        write: impl FnOnce(&mut Channel) -> io::Result<()> + Send,
    ) -> Result<Answer> {
        let socket = successor.channel.socket.try_clone()?;
        self.wait_unless_stopped(socket, || successor.ask(START_TIMEOUT, write))
    }

    fn commit(&mut self, successor: &mut Successor, reopens_ports: bool) -> Result<(), Failure> {
        let missed = |port: &Port| Some(self.xdp_tables.as_ref()?.missed_packets(port.device.xdp()?));
        let commit = Commit {
            uptime: self.started.elapsed(),
            dropped_log_lines: logging::dropped_lines(),
            missed_by_xdp: self.routing.ports.iter().filter_map(missed).collect(),
        };
        if reopens_ports {
            self.packet_process.stop();
        }
        let idle = self.gate.idle_connections();
        let idle: Vec<_> = idle.iter().map(AsFd::as_fd).collect();
        successor.channel.deadline = Some(Instant::now() + IMPORT_TIMEOUT);
        if let Err(error) = send(&mut successor.channel, &commit, &idle) {
            // The successor lacks at least the last byte. If our packet process is gone, resuming it fails.
            return Err(Failure::Harmless(successor.explain(error)));
        }
        failpoint("committed");
        match successor.ask(START_TIMEOUT, |_| Ok(())) {
            Ok(Answer::Running) => Ok(()),
            Ok(_) => Err(Failure::Fatal(anyhow!(OUT_OF_TURN))),
            Err(cause) => Err(Failure::Fatal(cause)),
        }
    }

    fn export<'a>(
        &'a self,
        descriptors: &mut Outgoing<'a>,
        [client, standard_input]: [BorrowedFd<'a>; 2],
        shim: Option<BorrowedFd<'a>>,
    ) -> Result<State> {
        let mut config = Vec::new();
        Writer { out: &mut config, secrets: Secrets::Shown }.config(&self.config)?;
        let names = self.config.peers.iter().map(|peer| peer.noted_name.as_deref().map(str::to_owned));
        let request = &self.packet_process.request;
        let udp = self
            .underlay
            .udp_sets()
            .map(|sets| sets.iter().map(|set| descriptors.add_all(set.0.iter().map(AsFd::as_fd))).collect());
        let export_host_link = |port: &'a Port| {
            let link = port.host_link.as_ref()?;
            Some(HostLink {
                name: link.name.clone(),
                tap: descriptors.add(link.tap.as_fd()),
                fixed_role: port.fixed_role,
            })
        };
        let host_links = self.routing.ports.iter().filter_map(export_host_link).collect();
        Ok(State {
            version: lanegate_handover::VERSION,
            program_version: env!("CARGO_PKG_VERSION").into(),
            name: self.name.to_string(),
            file: self.file.as_os_str().as_bytes().into(),
            config,
            noted_names: names.enumerate().filter_map(|(at, name)| Some((at, name?))).collect(),
            wireguard: ModelState::of(&self.wireguard, &self.tunnels),
            ipsec: self.ipsec.model.export(&self.tunnels),
            is_up: self.is_up,
            automatic_mark: self.automatic_mark,
            nat_addresses_to_add: self.nat_addresses_to_add.clone(),
            failover_addresses: self.failover_addresses.clone(),
            is_drained: self.is_drained(),
            audit: self.audit.as_ref().map(Audit::export),
            original_resolv_conf: self.endpoint_names.original_resolv_conf.as_ref().map(ToString::to_string),
            setup: self.setup.export(),
            threads: Threads {
                architecture: request.plan.architecture(),
                count: request.plan.threads(),
                cpu_sets: request.cpu_sets.clone(),
                numa_node: request.numa_node,
            },
            link: Link {
                queues: descriptors.add_all(self.link.queues()),
                is_inherited: self.link.is_inherited,
                state: self.link_state,
            },
            underlay: Underlay {
                port: self.underlay.port,
                mark: self.underlay.mark,
                udp,
                tcp_listeners: descriptors.add_all(self.underlay.tcp_listeners.iter().map(AsFd::as_fd)),
            },
            xdp: self.xdp_tables.as_ref().map(|tables| Xdp {
                ports: self.routing.ports.iter().filter_map(export_xdp_port).collect(),
                attachments: descriptors.add_all(tables.program.attachments.iter().map(AsFd::as_fd)),
                sockets: descriptors.add_all(self.packet_process.xdp_sockets.iter().map(AsFd::as_fd)),
            }),
            host_links,
            listeners: Listeners {
                control: descriptors.add(self.socket.listener.as_fd()),
                control_inode: self.socket.inode,
                metrics: self.metrics.as_ref().map(|it| (it.address, descriptors.add(it.listener.as_fd()))),
            },
            client: descriptors.add(client),
            standard_input: descriptors.add(standard_input),
            shim: shim.map(|socket| descriptors.add(socket)),
        })
    }

    /// Ends this supervisor without any clean-up, as all that it has is the successor's now.
    pub(in crate::supervisor) fn leave(&mut self, handed_over: HandedOver) -> ! {
        // The successor waits for the channel to close, so it stays open until this process is gone.
        let HandedOver { successor: Successor { child, channel: _channel, .. }, program, shim_socket } =
            handed_over;
        let successor = Pid::from_child(&child);
        lanegate_sys::signal::forward_to(successor.as_raw_nonzero());
        self.packet_process.stop();
        self.saved_state.finish_writing();
        self.audit.take().into_iter().for_each(|audit| audit.log.close());
        self.inbox.close().into_iter().for_each(|signal| _ = kill_process(successor, signal));
        logging::flush();
        let error = shim_socket.map(|socket| shim::become_shim(&socket, successor, &program));
        error.iter().for_each(logging::fatal);
        logging::flush();
        std::process::exit(error.is_some().into())
    }
}

fn export_xdp_port(port: &Port) -> Option<XdpPort> {
    let PortDevice::Xdp(link, mac) = &port.device else { return None };
    Some(XdpPort { link: link.clone(), mac: *mac, fixed_role: port.fixed_role, layout: port.xdp_layout? })
}
