//! The process that keeps the privileges: it owns the link, serves the control socket and starts the
//! packet process. With a file, [`managed`] adds what wg-quick would do.

mod ending;
mod endpoints;
mod failover;
mod host_view;
mod kernel_ports;
mod launch;
pub mod managed;
mod neighbours;
mod observer;
mod reload;
mod save;
mod saved_state;
mod threads;
mod watch;

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::io::Errno;
use rustix::net::sockopt::socket_acceptconn;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use self::kernel_ports::KernelPort;
use self::launch::Launch;
use self::saved_state::SavedState;
use crate::config::Config;
use crate::gateway::{SharedGateway, Steering};
use crate::host::link::Link;
use crate::host::netlink::Netlink;
use crate::link_name::LinkName;
use crate::packet_process::PacketProcess;
use crate::packet_process::protocol::PortDevice;
use crate::process::{Place, inherited};
use crate::resolve::{Answers, Scopes};
use crate::status::Reporter;
use crate::uapi::{Answer, Control, ControlSocket, Task};

/// Following the routes costs time for each peer, so it gets at most this share of ours.
const ROUTE_CHECK_SHARE: u32 = 20;
const ROUTE_CHECK_GAP: Duration = Duration::from_millis(20);
const ROUTE_RETRY_GAP: Duration = Duration::from_secs(1);

pub enum Event {
    Stop,
    Hangup,
    Task(Task, Answer),
    Resolved(Answers),
    /// The link or the socket file was deleted.
    Removed,
    PacketProcessEnded,
    /// The link of this XDP port was deleted, or has left the namespace.
    PortGone(String),
    HostChanged,
}

struct Supervisor {
    link: Arc<Link>,
    gateway: SharedGateway,
    reporter: Reporter,
    scopes: Scopes,
    kernel_ports: Vec<KernelPort>,
    /// What they cannot follow, so that each is named once.
    complaints: BTreeSet<String>,
    socket: ControlSocket,
    sender: Sender<Event>,
    events: Receiver<Event>,
    must_stop: Arc<AtomicBool>,
    pending: watch::Pending,
    are_routes_stale: bool,
    next_route_check: Instant,
}

/// An unconfigured link, as wireguard-go makes one.
pub fn run_bare(name: &LinkName, place: Place) -> Result<()> {
    let socket = match inherited("WG_UAPI_FD")? {
        Some(listener) => {
            ensure!(socket_acceptconn(&listener) == Ok(true), "WG_UAPI_FD names no listening socket");
            ControlSocket::new(listener.into(), name)
        }
        None => ControlSocket::bind(name)?,
    };
    // Without peers it never gets `workers`, so one queue is enough.
    let link = inherited("WG_TUN_FD")?.map_or_else(|| Link::create(name, 1), Link::adopt)?;
    let mut supervisor = Supervisor::start(name, link, socket, Launch::prepare(&Config::default())?, None)?;
    place.report_ready(name)?;
    let ending = loop {
        match supervisor.next_event(None) {
            Some(Event::Stop | Event::Removed) => break Ok(None),
            Some(Event::Task(Task::Down, answer)) => break Ok(Some(answer)),
            Some(Event::Task(_, answer)) => answer.send(&[], Err((Errno::NOTSUP, String::new()))),
            Some(Event::PacketProcessEnded) => break Err(supervisor.gateway.lock().packets.ending()),
            _ => {}
        }
    };
    supervisor.stop();
    drop(supervisor);
    ending.map(|answer| answer.into_iter().for_each(|answer| answer.send(&[], Ok(()))))
}

impl Supervisor {
    fn start(
        name: &LinkName,
        link: Link,
        socket: ControlSocket,
        launch: Launch,
        state: Option<SavedState>,
    ) -> Result<Self> {
        let (link, (sender, events)) = (Arc::new(link), mpsc::channel());
        let must_stop = watch::signals(sender.clone())?;
        let (on_exit, on_task) = (sender.clone(), sender.clone());
        let (wishes, wisher) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let mut descriptors = link.queues();
        if let Some(program) = &launch.program {
            descriptors.extend(program.shared_tables().into_iter().chain([wisher.as_fd()]));
        }
        let on_exit = move || drop(on_exit.send(Event::PacketProcessEnded));
        let (packets, opened) = PacketProcess::start(&launch.start, &descriptors, on_exit)?;
        launch.report(&opened);
        let devices = launch.devices(&opened).into();

        let Launch { start, port_names, program, kernel_ports } = launch;
        let scopes =
            Scopes::new(port_names, start.ports.iter().map(|(it, _)| Some(it.xdp()?.link)).collect());
        let ports = start.ports.iter().map(|(device, config)| match device {
            PortDevice::Xdp(request, mac) => (config.clone(), Some((request.clone(), *mac))),
            PortDevice::Dpdk { .. } => (config.clone(), None),
        });
        let gateway =
            SharedGateway::new(link.clone(), packets, &start, program.map(|it| Steering::new(it, ports)));
        if !kernel_ports.is_empty() {
            neighbours::follow(&kernel_ports, wishes, gateway.clone())?;
        }
        let pending = watch::host(link.clone(), socket.file_name(), sender.clone())?;
        gateway.lock().follow_link()?;
        let on_task = Box::new(move |task, answer| drop(on_task.send(Event::Task(task, answer))));
        let (name, plan, started) = (name.clone(), start.plan, Instant::now());
        let reporter =
            Reporter { name, gateway: gateway.clone(), link: link.clone(), devices, plan, started };
        observer::start(gateway.clone(), state)?;
        socket.serve(Control {
            gateway: gateway.clone(),
            reporter: reporter.clone(),
            scopes: scopes.clone(),
            on_task,
        })?;
        let next_route_check = Instant::now();
        Ok(Self {
            link,
            gateway,
            reporter,
            scopes,
            kernel_ports,
            complaints: BTreeSet::new(),
            socket,
            sender,
            events,
            must_stop,
            pending,
            are_routes_stale: false,
            next_route_check,
        })
    }

    /// Follows the host while it waits. `None` if there is nothing for the caller, at `deadline` or sooner.
    fn next_event(&mut self, deadline: Option<Instant>) -> Option<Event> {
        if self.are_routes_stale && Instant::now() >= self.next_route_check {
            let started = Instant::now();
            let followed = self
                .follow_routes()
                .inspect_err(|error| tracing::debug!("cannot follow the host's routes: {error:#}"));
            self.are_routes_stale = followed.is_err();
            let gap = if self.are_routes_stale { ROUTE_RETRY_GAP } else { ROUTE_CHECK_GAP };
            self.next_route_check = Instant::now() + gap.max(started.elapsed() * ROUTE_CHECK_SHARE);
            return None;
        }
        let event =
            match deadline.into_iter().chain(self.are_routes_stale.then_some(self.next_route_check)).min() {
                Some(deadline) => {
                    self.events.recv_timeout(deadline.saturating_duration_since(Instant::now()))
                }
                None => self.events.recv().map_err(RecvTimeoutError::from),
            };
        match event.ok()? {
            Event::HostChanged => {
                self.are_routes_stale |= self.pending.take();
                if self.link.is_deleted() || self.socket.is_deleted() {
                    return Some(Event::Removed);
                }
                if let Some(port) = self.lost_port() {
                    return Some(Event::PortGone(port));
                }
                // A link that is being deleted goes down first, and then takes the packet process with it.
                if let Err(error) = self.gateway.lock().follow_link()
                    && !self.link.is_deleted()
                {
                    tracing::error!("{error:#}");
                }
                None
            }
            Event::PacketProcessEnded if self.link.is_deleted() => Some(Event::Removed),
            event => Some(event),
        }
    }

    fn lost_port(&self) -> Option<String> {
        let is_gone =
            |port: &&KernelPort| matches!(Netlink::open().and_then(|mut it| it.link_at(port.link)), Ok(None));
        self.kernel_ports.iter().find(is_gone).map(|port| port.name.clone())
    }

    /// The socket goes when the supervisor is dropped, so that no new gateway starts amid our cleaning.
    fn stop(&self) {
        self.gateway.lock().stop();
        self.link.delete();
    }
}
