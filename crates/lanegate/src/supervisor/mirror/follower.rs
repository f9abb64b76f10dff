//! The thread that follows the kernel's routes.
//!
//! It applies each notification to the [`Rib`]. Some changes remove routes without one, and notifications can be lost.
//! Then it dumps all routes into a second `Rib`, while it goes on applying notifications to the first. At the end it
//! applies those to the second too, and passes on only the difference between the two.

use std::collections::BTreeSet;
use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use ipnet::IpNet;
use lanegate_router::MirrorChanges;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::publisher::Publisher;
use super::rib::{MAX_PREFIXES, Rib};
use super::{Report, Request, Scope};
use crate::host::netlink::routing_feed::{RoutingDump, RoutingNotifications, routing_rules};
use crate::host::netlink::routing_messages::{Edit, KernelRule, Notice};
use crate::supervisor::events::Handle;

/// How many notifications are read before their changes are passed on.
const BATCH: usize = 16_384;
/// If more notifications than this arrive during one dump, it starts again.
const MAX_BACKLOG: usize = 1 << 20;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Change,
    /// Routes were removed during the last dump. The kernel then skips as many other IPv6 routes, as it finds its place
    /// in the table again by counting.
    Confirmation,
}

#[derive(Clone, Copy, PartialEq)]
enum Completeness {
    /// No dump has ended since the start, or since notifications were lost, so any route may be missing.
    Unknown,
    /// One dump has ended, but it may have skipped routes.
    Unconfirmed,
    Complete,
}

struct Dump {
    source: RoutingDump,
    purpose: Purpose,
    rib: Rib,
    /// The notifications that have arrived since the dump began.
    backlog: Vec<Notice>,
    started: Instant,
}

pub struct Follower {
    request: Request,
    /// `None` after an error, until the next dump begins.
    notifications: Option<RoutingNotifications>,
    has_read_all_notifications: bool,
    rib: Rib,
    rules: Vec<KernelRule>,
    have_rules_changed: bool,
    completeness: Completeness,
    /// Why the kernel cannot be read, unless notifications were merely lost.
    error: Option<io::Error>,
    dump: Option<Dump>,
    wanted_dump: Option<Purpose>,
    earliest_dump: Instant,
    /// The prefixes, each with its table, that the last dump lacked and may have skipped.
    suspects: BTreeSet<(IpNet, u32)>,
    publisher: Publisher,
    report: Report,
}

fn is_removal(notice: &Notice) -> bool {
    matches!(notice, Notice::Route(_, Edit::Remove, _))
}

impl Follower {
    pub fn new(scope: Scope) -> Self {
        Self {
            request: Request { scope, serial: 0, wants_dump: false },
            notifications: None,
            has_read_all_notifications: false,
            rib: Rib::new(MAX_PREFIXES),
            rules: Vec::new(),
            have_rules_changed: false,
            completeness: Completeness::Unknown,
            error: None,
            dump: None,
            wanted_dump: Some(Purpose::Change),
            earliest_dump: Instant::now(),
            suspects: BTreeSet::new(),
            publisher: Publisher::default(),
            report: Report::default(),
        }
    }

    /// Runs until the supervisor is gone. It writes a byte to `doorbell` after each of its `requests`.
    pub fn run(mut self, requests: &Receiver<Request>, mut doorbell: &PipeReader, handle: &Handle) {
        loop {
            if self.wait(doorbell) {
                let _ = doorbell.read(&mut [0]);
            }
            match requests.try_recv() {
                Ok(request) => self.take_request(request),
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => return,
            }
            if let Err(error) = self.read_notifications().and_then(|()| self.advance_dump()) {
                self.start_over(error);
            }
            if let Some((changes, report)) = self.pending_changes()
                && handle.call(move |supervisor| supervisor.apply_mirror_changes(changes, report)).is_err()
            {
                return;
            }
        }
    }

    /// Sleeps until there is work, and returns whether the doorbell has rung.
    fn wait(&self, doorbell: &PipeReader) -> bool {
        let timeout = match (&self.dump, self.wanted_dump) {
            (None, _) if self.notifications.is_some() && !self.has_read_all_notifications => {
                Some(Duration::ZERO)
            }
            (None, wanted) => wanted.map(|_| self.earliest_dump.saturating_duration_since(Instant::now())),
            (Some(_), _) => Some(Duration::ZERO),
        };
        let sources =
            [doorbell.as_fd()].into_iter().chain(self.notifications.as_ref().map(|it| it.descriptor()));
        let mut sources: Vec<_> = sources.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
        let _ = poll(&mut sources, timeout.and_then(|it| Timespec::try_from(it).ok()).as_ref());
        !sources[0].revents().is_empty()
    }

    fn take_request(&mut self, request: Request) {
        if request.scope != self.request.scope {
            (self.rib.changed.next_hops, self.have_rules_changed) = (true, true);
        }
        if request.wants_dump {
            self.wanted_dump = Some(Purpose::Change);
        }
        self.request = request;
    }

    fn read_notifications(&mut self) -> io::Result<()> {
        let Some(notifications) = &mut self.notifications else { return Ok(()) };
        let mut notices = Vec::new();
        self.has_read_all_notifications = notifications.read(BATCH, &mut notices)?;
        for notice in &notices {
            let has_made_room = self.rib.is_overfull && is_removal(notice);
            if self.wanted_dump != Some(Purpose::Change)
                && (has_made_room || self.rib.needs_dump_after(notice))
            {
                self.wanted_dump = Some(Purpose::Change);
            }
            self.rib.apply(notice);
        }
        if notices.iter().any(|notice| matches!(notice, Notice::Rule)) {
            self.read_rules()?;
        }
        match &mut self.dump {
            Some(dump) if dump.backlog.len() > MAX_BACKLOG => return Err(Errno::NOBUFS.into()),
            Some(dump) => dump.backlog.append(&mut notices),
            None => {}
        }
        Ok(())
    }

    fn read_rules(&mut self) -> io::Result<()> {
        (self.rules, self.have_rules_changed) = (routing_rules()?, true);
        Ok(())
    }

    /// Begins a dump if one is due, or reads the next part of the present one.
    fn advance_dump(&mut self) -> io::Result<()> {
        let Some(mut dump) = self.dump.take() else { return self.begin_dump_if_due() };
        let is_done = dump.source.read(|notice| dump.rib.apply(&notice))?;
        dump.rib.changed = Default::default();
        self.dump = Some(dump);
        if is_done {
            // Whether routes were removed during the dump shows only in the notifications up to its very end.
            self.read_notifications()?;
            self.dump.take().into_iter().for_each(|dump| self.finish_dump(dump));
        }
        Ok(())
    }

    fn begin_dump_if_due(&mut self) -> io::Result<()> {
        let started = Instant::now();
        let Some(purpose) = self.wanted_dump.take_if(|_| started >= self.earliest_dump) else {
            return Ok(());
        };
        if self.notifications.is_none() {
            self.notifications = Some(RoutingNotifications::open()?);
            self.read_rules()?;
        }
        let (source, rib) = (RoutingDump::start()?, Rib::new(MAX_PREFIXES));
        self.dump = Some(Dump { source, purpose, rib, backlog: Vec::new(), started });
        Ok(())
    }

    fn finish_dump(&mut self, Dump { purpose, mut rib, backlog, started, .. }: Dump) {
        for notice in &backlog {
            // The present `Rib` may have lacked the routes that this notification is about.
            if self.wanted_dump.is_none() && self.completeness != Completeness::Complete {
                self.wanted_dump = rib.needs_dump_after(notice).then_some(Purpose::Change);
            }
            rib.apply(notice);
        }
        let may_have_skipped = backlog.iter().any(is_removal) || !self.has_read_all_notifications;
        let may_be_skipped =
            |it: &(IpNet, u32)| may_have_skipped && it.0.addr().is_ipv6() && !self.suspects.contains(it);
        self.suspects = self.rib.adopt(rib, may_be_skipped).into_iter().collect();
        self.completeness = match self.completeness {
            Completeness::Unknown if may_have_skipped => Completeness::Unconfirmed,
            _ => Completeness::Complete,
        };
        if may_have_skipped && purpose == Purpose::Change {
            self.wanted_dump.get_or_insert(Purpose::Confirmation);
        }
        // A link that flaps must not keep a CPU busy with dumps, so each is followed by a pause as long as itself.
        let pause =
            if self.completeness == Completeness::Complete { started.elapsed() } else { Duration::ZERO };
        (self.earliest_dump, self.error) = (Instant::now() + pause, None);
    }

    /// Closing the socket discards the notifications that still wait, which the next dump makes needless.
    fn start_over(&mut self, error: io::Error) {
        (self.notifications, self.dump) = (None, None);
        (self.completeness, self.wanted_dump) = (Completeness::Unknown, Some(Purpose::Change));
        if Errno::from_io_error(&error) == Some(Errno::NOBUFS) {
            tracing::warn!(
                "the kernel's routes changed faster than their notifications were read, so all are read again"
            );
            self.earliest_dump = Instant::now();
        } else {
            (self.earliest_dump, self.error) = (Instant::now() + RETRY_INTERVAL, Some(error));
        }
    }

    /// Why the mirror may lack routes, and what can be done.
    fn fault(&self) -> Option<String> {
        match &self.error {
            Some(error) => {
                Some(format!("the kernel's routes cannot be read ({error}); this is tried every second"))
            }
            None if self.rib.is_overfull => {
                Some(format!("the kernel has routes for more than {MAX_PREFIXES} prefixes; remove some"))
            }
            None if self.completeness == Completeness::Complete => None,
            None => {
                Some("the kernel's routes are being read anew, which ends once they change less fast".into())
            }
        }
    }

    /// What the supervisor has not been told yet, if anything.
    fn pending_changes(&mut self) -> Option<(MirrorChanges, Report)> {
        let (changed, fault) = (std::mem::take(&mut self.rib.changed), self.fault());
        let scope = &self.request.scope;
        let mut changes = self.publisher.route_changes(&self.rib, scope, changed);
        if std::mem::take(&mut self.have_rules_changed) || !changes.sets.is_empty() {
            changes.rules = self.publisher.rule_changes(&self.rules, scope);
        }
        changes.is_incomplete = self.publisher.completeness_change(fault.is_some());

        let defaults = [IpNet::V4(Default::default()), IpNet::V6(Default::default())];
        let default_routes = defaults.iter().flat_map(|default| self.rib.routes(default));
        let is_current = self.completeness == Completeness::Complete && self.has_read_all_notifications;
        let dropping = fault.map(|fault| format!("packets that need a route are dropped, because {fault}"));
        let rules = self.publisher.unknown_rules.iter().map(|rule| {
            format!(
                "XDP ports cannot follow {rule}, and drop the peers' packets that it may apply to; \
                 remove it, or write it without `tos`, `goto` and the like"
            )
        });
        let report = Report {
            serial: if is_current || self.error.is_some() { self.request.serial } else { self.report.serial },
            uplinks: default_routes.flat_map(|route| self.rib.hops(route)).map(|hop| hop.link).collect(),
            problems: dropping.into_iter().chain(rules).collect(),
        };
        let is_news = changes != MirrorChanges::default() || report != self.report;
        self.report.clone_from(&report);
        is_news.then_some((changes, report))
    }
}
