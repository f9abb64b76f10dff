//! The two threads that learn of changes to the host and inspect it: one for routing, and one for the firewall.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::host::netlink::{
    Notification, Notifications, RouteInfo, V6_BEST_METRIC, V6_DEFAULT_METRIC, V6_SUBNET_METRIC,
};
use crate::host::plan::{PORT_ROUTE_METRIC, UNREACHABLE_METRIC};
use crate::host::{Area, firewall, ruleset};
use crate::link_name::LinkName;
use crate::supervisor::Supervisor;
use crate::supervisor::events::Handle;
use crate::supervisor::pacing::Pacer;

/// After a check, the next of its kind waits this many times as long as it usually takes. So a storm of changes on a
/// host with many routes or rules cannot keep a core busy.
const PAUSE_FACTOR: u32 = 4;
/// Listing the whole firewall leads only to warnings, so it pauses longer.
const FIREWALL_PAUSE_FACTOR: u32 = 20;
/// How soon a check is repeated that has left something to do.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
enum Check {
    Objects(Area),
    NatLinks,
    /// The firewall rules of hooks and of other programs.
    Firewall,
}

const ROUTING_CHECKS: [Check; 5] = [
    Check::Objects(Area::Rules),
    Check::Objects(Area::Addresses),
    Check::Objects(Area::Routes),
    Check::Objects(Area::Sysctls),
    Check::NatLinks,
];
const FIREWALL_CHECKS: [Check; 2] = [Check::Objects(Area::Tables), Check::Firewall];

impl Check {
    /// How often the check runs without a notification, if the kernel sends none for some of what it checks.
    fn poll_interval(self) -> Option<Duration> {
        match self {
            Self::Objects(Area::Sysctls) => Some(Duration::from_millis(500)),
            Self::NatLinks => Some(Duration::from_secs(10)),
            Self::Objects(Area::Tables) | Self::Firewall => {
                ruleset::uses_legacy_iptables().then_some(Duration::from_secs(5))
            }
            Self::Objects(_) => None,
        }
    }
}

struct Schedule {
    check: Check,
    earliest: Instant,
    due: Option<Instant>,
    pacer: Pacer,
}

struct Watcher {
    notifications: Notifications,
    schedules: Vec<Schedule>,
    handle: Handle,
    /// The tunnel link's index, and the name of our firewall tables.
    link: u32,
    table: String,
}

pub fn start(handle: &Handle, name: &LinkName, link: u32) -> Result<()> {
    let spawn = |thread: &str, notifications: Notifications, checks: &[Check]| {
        let now = Instant::now();
        let schedules = checks
            .iter()
            .map(|&check| Schedule { check, earliest: now, due: Some(now), pacer: Pacer::default() })
            .collect();
        let watcher = Watcher {
            notifications,
            schedules,
            handle: handle.clone(),
            link,
            table: firewall::table_name(name),
        };
        std::thread::Builder::new().name(thread.into()).spawn(move || watcher.run()).map(drop)
    };
    spawn("repair-routing", Notifications::of_routing().context("cannot watch the host")?, &ROUTING_CHECKS)?;
    match Notifications::of_firewall() {
        Ok(notifications) => spawn("repair-firewall", notifications, &FIREWALL_CHECKS)?,
        Err(error) => {
            tracing::warn!("cannot watch the firewall, so only a reload restores our rules: {error}")
        }
    }
    Ok(())
}

/// Whether a route that has replaced another may have replaced one of ours. Routing daemons use other metrics.
fn has_our_metric(route: &RouteInfo) -> bool {
    matches!(route.metric, 0 | V6_BEST_METRIC | V6_SUBNET_METRIC | V6_DEFAULT_METRIC | PORT_ROUTE_METRIC..)
}

fn concerns(check: Check, notification: &Notification, link: u32, table: &str) -> bool {
    use Check::{Firewall, NatLinks, Objects};
    match (check, notification) {
        (Objects(Area::Routes), Notification::Link(index)) => *index == link,
        (Objects(Area::Routes), Notification::RouteDeleted(route)) => {
            route.link == Some(link) || route.metric >= UNREACHABLE_METRIC
        }
        (Objects(Area::Routes), Notification::RouteReplaced(route)) => has_our_metric(route),
        (Objects(Area::Tables), Notification::Firewall(bytes)) => {
            bytes.windows(table.len()).any(|it| it == table.as_bytes())
        }
        (_, Notification::Lost)
        | (Objects(Area::Rules) | NatLinks, Notification::Rule)
        | (Objects(Area::Addresses) | NatLinks, Notification::Link(_))
        | (Objects(Area::Sysctls) | NatLinks, Notification::Sysctl)
        | (NatLinks, Notification::Uplinks)
        | (Firewall, Notification::Firewall(_)) => true,
        _ => false,
    }
}

impl Watcher {
    /// Returns when the supervisor has stopped.
    fn run(mut self) -> Result<()> {
        loop {
            self.notifications.read(|notification| {
                let concerned = self
                    .schedules
                    .iter_mut()
                    .filter(|it| concerns(it.check, &notification, self.link, &self.table));
                concerned.for_each(|it| it.due = Some(it.earliest));
            });
            let started = Instant::now();
            let Some(at) = self.schedules.iter().position(|it| it.due.is_some_and(|due| due <= started))
            else {
                let next = self.schedules.iter().filter_map(|it| it.due).min();
                let timeout = next.map(|next| Timespec::try_from(next - started)).transpose()?;
                let mut sources = [PollFd::from_borrowed_fd(self.notifications.descriptor(), PollFlags::IN)];
                let _ = poll(&mut sources, timeout.as_ref());
                continue;
            };
            let check = self.schedules[at].check;
            let (must_repeat, work) = self.carry_out(check)?;
            let (now, interval) =
                (Instant::now(), if must_repeat { Some(RETRY_INTERVAL) } else { check.poll_interval() });
            let factor = if check == Check::Firewall { FIREWALL_PAUSE_FACTOR } else { PAUSE_FACTOR };
            let schedule = &mut self.schedules[at];
            schedule.earliest = now + schedule.pacer.pause_after(work, factor);
            schedule.due = interval.map(|it| schedule.earliest.max(now + it));
        }
    }

    /// Runs `call` on the supervisor's thread. `None` while the repair is paused.
    fn if_active<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Supervisor) -> T + Send + 'static,
    ) -> Result<Option<T>> {
        self.handle.call(|it| Ok((it.repair.is_active && !it.link.is_deleted()).then(|| call(it))))
    }

    /// Returns whether the check must be repeated, and how long its work took.
    fn carry_out(&mut self, check: Check) -> Result<(bool, Duration)> {
        const PAUSED: (bool, Duration) = (true, Duration::ZERO);
        match check {
            Check::Objects(area) => {
                let prepare = move |it: &mut Supervisor| {
                    if matches!(area, Area::Addresses | Area::Routes) {
                        it.follow_link();
                    }
                    (
                        it.setup.inspection(area),
                        it.setup.link,
                        it.repair.problems.get(&area).is_some_and(|it| !it.is_empty()),
                    )
                };
                let Some((inspection, link, had_problems)) = self.if_active(prepare)? else {
                    return Ok(PAUSED);
                };
                self.link = link;
                if inspection.is_empty() && !had_problems {
                    return Ok((false, Duration::ZERO));
                }
                let (drift, work) = timed(|| inspection.run());
                let restore = move |it: &mut Supervisor| match drift {
                    Ok(drift) => it.restore_missing(drift, false),
                    Err(error) => it.set_problems(area, vec![format!("cannot inspect the host: {error:#}")]),
                };
                Ok((self.if_active(restore)?.unwrap_or(true), work))
            }
            Check::NatLinks => Ok(self.if_active(|it| timed(|| it.follow_nat_links()))?.unwrap_or(PAUSED)),
            Check::Firewall => {
                let Some(check) = self.if_active(|it| it.firewall_check())? else { return Ok(PAUSED) };
                let (faults, work) = timed(check);
                Ok((self.if_active(|it| it.set_firewall_faults(faults))?.is_none(), work))
            }
        }
    }
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let started = Instant::now();
    (work(), started.elapsed())
}
