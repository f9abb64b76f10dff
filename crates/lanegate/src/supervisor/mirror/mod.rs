//! Keeps the packet process's mirror (its copy of the kernel's routes) up to date. A thread of its own follows the
//! kernel, so a large table holds up neither the supervisor nor the workers, and the supervisor passes its changes on.

mod follower;
mod publisher;
mod rib;
mod route_list;
mod rules;
mod select;

use std::collections::BTreeSet;
use std::io::{PipeWriter, Write};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lanegate_router::MirrorChanges;

use self::follower::Follower;
use super::Supervisor;
use super::events::{Event, Handle};
use super::routing::Settings;

/// If the routes keep changing faster than they can be read, `up` and `reload` go on after this long.
const SYNC_TIMEOUT: Duration = Duration::from_secs(60);

/// The facts about this gateway that are needed to interpret the kernel's routes.
#[derive(Clone, PartialEq)]
struct Scope {
    /// The TUN link's index, unless the link is in another namespace.
    own_link: Option<u32>,
    own_name: String,
    /// Each mirrored port's index among the ports, and its link's index.
    ports: Vec<(u16, u32)>,
    mark: u32,
    follows_kernel_routes: bool,
}

/// Asks the thread to pass on all that the kernel has announced so far, and then to report this serial number.
#[derive(Clone)]
struct Request {
    scope: Scope,
    serial: u64,
    /// Also read all routes again, in the background.
    wants_dump: bool,
}

/// What the thread tells the supervisor along with each change.
#[derive(Clone, Default, PartialEq)]
struct Report {
    /// The last request that has been met.
    serial: u64,
    /// The links that any default route of any table names.
    uplinks: BTreeSet<u32>,
    problems: Vec<String>,
}

/// The supervisor's end of the thread, which ends when this is dropped.
pub struct Mirror {
    requests: Sender<Request>,
    doorbell: PipeWriter,
    last_request: Request,
    report: Report,
}

impl Mirror {
    fn start(scope: Scope, handle: Handle) -> Result<Self> {
        let ((requests, received), (rung, doorbell)) = (mpsc::channel(), std::io::pipe()?);
        let last_request = Request { scope: scope.clone(), serial: 0, wants_dump: false };
        let follow = move || Follower::new(scope).run(&received, &rung, &handle);
        std::thread::Builder::new().name("routes".into()).spawn(follow)?;
        Ok(Self { requests, doorbell, last_request, report: Report::default() })
    }

    fn request(&mut self, scope: Scope, wants_dump: bool) -> Result<()> {
        self.last_request = Request { scope, serial: self.last_request.serial + 1, wants_dump };
        self.requests
            .send(self.last_request.clone())
            .ok()
            .context("the kernel's routes are no longer followed")?;
        Ok(self.doorbell.write_all(&[0])?)
    }

    /// Rules may select the underlay's packets by their mark, which `wg set` can change at any time.
    pub fn set_mark(&mut self, mark: u32) {
        if mark != self.last_request.scope.mark {
            // The thread ends only with the packet process, and an event tells of that.
            let _ = self.request(Scope { mark, ..self.last_request.scope.clone() }, false);
        }
    }

    /// Starts a new dump of all routes, so that a reload corrects the mirror even if it has missed a change unnoticed.
    pub fn read_again(&mut self) -> Result<()> {
        self.request(self.last_request.scope.clone(), true)
    }

    pub fn is_uplink(&self, link: u32) -> bool {
        self.report.uplinks.contains(&link)
    }

    pub fn problems(&self) -> &[String] {
        &self.report.problems
    }
}

impl Supervisor {
    /// Starts the mirror if the gateway needs one, and waits until it has every change that the kernel has announced.
    pub(super) fn sync_mirror(&mut self) -> Result<()> {
        // Without these, the kernel does all the routing. A TUN device does not tell a packet's next hop.
        let Settings { relays, has_routed_ips, .. } = self.routing.settings;
        if self.routing.ports.is_empty() && !relays && !has_routed_ips {
            return Ok(());
        }
        let mirrored =
            (0..).zip(&self.routing.ports).filter_map(|(at, port)| Some((at, port.mirrored_link()?)));
        let scope = Scope {
            own_link: (!self.link.is_moved()).then(|| self.link.index()).transpose()?,
            own_name: self.name.to_string(),
            ports: mirrored.collect(),
            mark: self.underlay.mark,
            follows_kernel_routes: self.routing.settings.follows_kernel_routes,
        };
        let mirror = match &mut self.host_watch.mirror {
            Some(mirror) => mirror,
            none => none.insert(Mirror::start(scope.clone(), self.inbox.handle.clone())?),
        };
        mirror.request(scope, false)?;
        let (serial, deadline) = (mirror.last_request.serial, Instant::now() + SYNC_TIMEOUT);
        self.serve_calls_until(deadline, |it| {
            it.host_watch.mirror.as_ref().is_none_or(|mirror| mirror.report.serial >= serial)
        });
        Ok(())
    }

    /// Fails only if the packet process has ended.
    fn apply_mirror_changes(&mut self, changes: MirrorChanges, report: Report) -> Result<()> {
        let Some(mirror) = &mut self.host_watch.mirror else { return Ok(()) };
        mirror.report = report;
        // A port must be an outside one before its default route lets every source pass the reverse-path check.
        let is_new_uplink = |link: u32| mirror.is_uplink(link);
        if self
            .routing
            .ports
            .iter()
            .any(|it| it.fixed_role.is_none() && it.mirrored_link().is_some_and(is_new_uplink))
        {
            self.follow_addresses().unwrap_or_else(|error| tracing::error!("{error:#}"));
            // The rules for replies from outside addresses are updated after an event.
            self.inbox.handle.send(Event::HostChanged);
        }
        if changes == MirrorChanges::default() {
            return Ok(());
        }
        self.xdp_tables.iter_mut().for_each(|tables| tables.note_kernel_routes(&changes));
        let applied = self.packet_process.change_mirror(changes);
        self.xdp_tables.iter_mut().for_each(|tables| tables.flush(&self.tunnels));
        // A request must not wait for a thread that is about to end.
        applied.inspect_err(|_| self.host_watch.mirror = None)
    }
}
