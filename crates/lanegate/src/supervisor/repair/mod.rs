//! Self-repair: restores what other programs remove of our setup on the host. The status reports what it cannot
//! restore.
//!
//! The threads in [`watch`] learn of changes and inspect the host. The supervisor's own thread decides and restores.

mod backoff;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use anyhow::Result;

use self::backoff::Backoff;
use super::Supervisor;
use super::mirror::Mirror;
use super::reconcile::Desired;
use crate::host::ruleset::{self, FirewallRule};
use crate::host::{Area, Drift, Object};
use crate::link_name::LinkName;

#[derive(Default)]
pub struct Repair {
    /// False until `up` has run its hooks, and again from the first down hook on. Nothing is restored meanwhile.
    pub is_active: bool,
    backoffs: BTreeMap<Area, Backoff>,
    /// What is missing in each area and stays so, with the cause and the cure.
    problems: BTreeMap<Area, Vec<String>>,
    nat_problem: Option<String>,
    firewall: FirewallFaults,
}

/// What the host's other firewall rules may break. We cannot be sure, so the gateway stays healthy.
#[derive(Default)]
struct FirewallFaults {
    lost_hook_rules: Option<String>,
    /// Many gateways need not forward, so this is a warning only with NAT, and otherwise a finding about a peer.
    forward_policy: Option<String>,
}

/// Compares the host's firewall with what the gateway depends on. On a host with many rules this takes seconds.
fn check_firewall(name: &LinkName, hook_rules: &BTreeSet<FirewallRule>) -> FirewallFaults {
    let listing = ruleset::list_all();
    let lost_hook_rules = hook_rules.difference(&ruleset::parse(&listing)).next().map(|FirewallRule { table, chain, .. }| {
        format!(
            "firewall rules that hooks have added are gone, such as one in the chain {chain:?} of the table {table:?}; \
             Lanegate does not restore those, so add them again, or run `lanegate restart {name}`"
        )
    });
    FirewallFaults { lost_hook_rules, forward_policy: ruleset::forward_policy_warning(name, &listing) }
}

impl Supervisor {
    /// Restores what an inspection has found missing, unless `Repair = off` or the backoff forbids it. A reload sets
    /// `is_reload`, which overrides both. Returns whether the area must be inspected again.
    fn restore_missing(&mut self, drift: Drift, is_reload: bool) -> bool {
        if self.setup.is_stale(&drift) {
            return true;
        }
        let (area, now) = (drift.area, Instant::now());
        let backoff = self.repair.backoffs.entry(area).or_default();
        // What the kernel removes when the link goes down is no other program's doing.
        if is_reload || drift.is_link_down {
            *backoff = Backoff::default();
        }
        let is_allowed = is_reload || !self.config.interface.only_reports_drift;
        let (due, held) =
            if is_allowed { backoff.split(drift.missing, now) } else { (Vec::new(), drift.missing) };
        let (mut restored, mut failed, mut cause) = (Vec::new(), Vec::new(), String::new());
        for object in due {
            match self.setup.restore(&object) {
                Ok(true) => restored.push(object),
                Ok(false) => {}
                Err(error) => {
                    cause = if failed.is_empty() { format!("{error:#}") } else { cause };
                    failed.push(object);
                }
            }
        }
        Object::summary(&restored).inspect(|list| tracing::warn!("restored {list}, which the host had lost"));
        if restored.iter().any(Object::is_nat_table) {
            self.end_untranslated_flows();
        }
        self.repair.backoffs.entry(area).or_default().on_restored(restored, now);

        let reload = format!("run `lanegate reload {}`", self.name);
        let held = Object::summary(&held).map(|list| match is_allowed {
            true => format!(
                "another program keeps removing {list}, so repairs now wait; stop that program, and {reload}"
            ),
            false => format!("the host has lost {list}, and Repair is off; {reload}"),
        });
        let failed = Object::summary(&failed)
            .map(|list| format!("cannot restore {list}: {cause}; mend that, or change the file"));
        self.set_problems(area, held.into_iter().chain(failed).collect())
    }

    /// Replaces the area's problems, and logs the new ones. Returns whether the area has any problem.
    fn set_problems(&mut self, area: Area, problems: Vec<String>) -> bool {
        let known = self.repair.problems.entry(area).or_default();
        problems.iter().filter(|it| !known.contains(it)).for_each(|problem| tracing::error!("{problem}"));
        *known = problems;
        !known.is_empty()
    }

    /// Adapts the NAT to the host's links. The NAT's link may have appeared or been created again, and others may be
    /// uplinks now. Returns whether that must be tried again.
    fn follow_nat_links(&mut self) -> bool {
        let config = self.config.clone();
        let replanned = self.setup.nat_items(&config, &self.nat_addresses_to_add).and_then(|items| {
            let host_items = self.setup.with_nat_items(items);
            host_items
                .map_or(Ok(()), |it| self.reconcile(Desired { host_items: Some(it), ..Desired::default() }))
        });
        let followed = self.setup.follow_nat_links(&config, self.underlay.mark);
        let outcome =
            replanned.and(followed).map_err(|error| format!("cannot adapt the NAT to the host: {error:#}"));
        let (has_failed, problem) = (outcome.is_err(), outcome.unwrap_or_else(Some));
        if problem != self.repair.nat_problem {
            problem.iter().for_each(|problem| tracing::warn!("{problem}"));
        }
        self.repair.nat_problem = problem;
        has_failed
    }

    /// Returns the work of [`check_firewall`], to be done on another thread.
    fn firewall_check(&self) -> impl FnOnce() -> FirewallFaults + use<> {
        let (name, hook_rules) = (self.name.clone(), self.setup.hook_changes.firewall_rules.clone());
        move || check_firewall(&name, &hook_rules)
    }

    fn set_firewall_faults(&mut self, faults: FirewallFaults) {
        let known = self.firewall_warnings();
        self.repair.firewall = faults;
        self.firewall_warnings()
            .iter()
            .filter(|it| !known.contains(it))
            .for_each(|warning| tracing::warn!("{warning}"));
    }

    pub(super) fn firewall_warnings(&self) -> Vec<String> {
        let FirewallFaults { lost_hook_rules, forward_policy } = &self.repair.firewall;
        lost_hook_rules
            .iter()
            .chain(forward_policy.iter().filter(|_| self.setup.has_kernel_nat()))
            .cloned()
            .collect()
    }

    /// What keeps the kernel from forwarding a peer's packets, unless a warning says so already.
    pub(super) fn forward_policy_finding(&self) -> Option<String> {
        self.repair.firewall.forward_policy.clone().filter(|_| !self.setup.has_kernel_nat())
    }

    /// For `up` and `reload`, which wait for the firewall's listing only if it could lead to a warning.
    fn check_links_and_firewall(&mut self) -> Result<()> {
        self.follow_nat_links();
        if self.setup.has_kernel_nat() || !self.setup.hook_changes.firewall_rules.is_empty() {
            let check = self.firewall_check();
            let faults = self.wait_for(|| Ok(check()))?;
            // A reload may have turned NAT on, so that what was known is a new warning.
            self.repair.firewall.forward_policy = None;
            self.set_firewall_faults(faults);
        }
        Ok(())
    }

    /// The last step of `up`. From here on, the host is kept as it is now.
    pub(super) fn start_repair(&mut self) -> Result<()> {
        self.check_links_and_firewall()?;
        self.repair.is_active = true;
        watch::start(&self.inbox.handle, &self.name, self.setup.link)
    }

    /// For a reload: restores all that is missing, at once. Returns what is still wrong.
    pub(super) fn repair_now(&mut self) -> Result<Vec<String>> {
        for area in Area::ALL {
            let inspection = self.setup.inspection(area);
            let drift = self.wait_for(|| inspection.run())?;
            self.restore_missing(drift, true);
            self.setup.invalidate_inspections();
        }
        self.host_watch.mirror.iter_mut().try_for_each(Mirror::read_again)?;
        self.setup.forget_untranslated()?;
        self.check_links_and_firewall()?;
        Ok([self.host_problems(), self.firewall_warnings()].concat())
    }

    /// The faults of the host that keep the gateway from working, each with its cause and cure.
    pub(super) fn host_problems(&self) -> Vec<String> {
        // A standby may get its uplink's address and routes only when it takes over, which it must be healthy to do.
        let nat_problem = self.repair.nat_problem.iter().filter(|_| !self.is_standby());
        let problems = self.repair.problems.values().flatten().chain(nat_problem).cloned();
        problems.chain(self.setup.untranslated_uplinks()).collect()
    }
}
