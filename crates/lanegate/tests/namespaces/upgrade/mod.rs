//! `lanegate upgrade` loses nothing, and is safe whatever happens in the middle of it.

mod interrupted;
mod killed;
mod state;
mod under_load;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::lab::{Host, Lab, eventually, process_status};

/// The environment of a gateway whose upgrades stop at the step that [`hold_at`] names.
fn failpoints(lab: &Lab) -> String {
    format!("LANEGATE_FAILPOINT_FILE={} LOG_LEVEL=debug", lab.path("failpoint").display())
}

fn up_with_failpoints(lab: &Lab, gateway: &Host, file: &str) {
    gateway.sh(&format!("{} lanegate up {file} >> log 2>&1", failpoints(lab)));
}

/// An upgrade in which one of the supervisors has stopped itself.
struct Held {
    command: Pid,
    stopped: Pid,
}

fn hold_at(step: &str, lab: &Lab, gateway: &Host, link: &str) -> Held {
    if !cfg!(debug_assertions) {
        panic!("CANNOT RUN: only a debug build has failpoints");
    }
    lab.write("failpoint", step);
    let (command, mut stopped) = (lab.spawn(gateway, &format!("lanegate upgrade {link}")), None);
    eventually(&format!("a supervisor stops at `{step}`"), || {
        stopped = supervisors(gateway).into_iter().find(|pid| process_status(*pid, "State").starts_with('T'));
        stopped.is_some()
    });
    lab.write("failpoint", "");
    Held { command, stopped: stopped.unwrap() }
}

impl Held {
    /// Returns the command's exit code.
    fn release(self, lab: &Lab) -> Option<i32> {
        let _ = kill_process(self.stopped, Signal::CONT);
        lab.wait(self.command)
    }
}

fn supervisors(gateway: &Host) -> Vec<Pid> {
    gateway.processes("lanegate up ")
}

/// The children of `parent` whose command line contains `text`.
fn child(gateway: &Host, parent: Pid, text: &str) -> Option<Pid> {
    let children = gateway.sh(&format!("pgrep -P {} -f -- '{text}' || true", parent.as_raw_pid()));
    children.lines().next().and_then(|line| Pid::from_raw(line.parse().unwrap()))
}
