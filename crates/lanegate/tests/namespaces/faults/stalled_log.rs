//! A gateway in the foreground, whose standard error is a pipe that no one reads.

use std::fs::File;
use std::io::{Read, Write};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::lab::{await_socket, eventually};
use crate::support::site::{INITIATING, Site};
use crate::support::variant::Driver;

/// Returns the site, its supervisor, and the full pipe, which is open for reading and writing and never blocks.
fn start_and_fill_the_log() -> (Site, Pid, File) {
    let site = Site::before_up(Driver::Kernel, INITIATING);
    site.gateway.sh("mkfifo pipe");
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut pipe = File::from(rustix::fs::open(site.lab.path("pipe"), flags, Mode::empty()).unwrap());
    let supervisor = site.lab.spawn(&site.gateway, &format!("lanegate up -f {} 2> pipe", site.file));
    await_socket(&site.link);
    site.host.time_to_resume("10.9.0.2", std::time::Instant::now());
    while pipe.write(b"\n").is_ok() {}
    (site, supervisor, pipe)
}

fn command(site: &Site, name: &str) -> String {
    format!("timeout 30 lanegate {name} {}", site.link)
}

#[test]
fn lines_are_dropped_and_counted_and_the_newest_come_when_the_reader_returns() {
    let (site, _, mut pipe) = start_and_fill_the_log();
    // Each reload of this file logs a hundred errors.
    std::fs::write(&site.file, site.config.clone() + &"Endpoint = :\n".repeat(100)).unwrap();
    eventually("lines are dropped", || {
        assert!(site.gateway.fails(&command(&site, "reload")).contains("runs on unchanged"));
        site.status()["dropped_log_lines"].as_u64() > Some(0)
    });
    std::fs::write(&site.file, &site.config).unwrap();
    site.gateway.sh(&command(&site, "reload"));

    let mut log = String::new();
    eventually("the last line has come", || {
        pipe.read_to_string(&mut log).is_err() && log.contains("reloaded")
    });
    let dropped = &site.status()["dropped_log_lines"];
    assert!(log.contains(&format!("warning: {dropped} lines are missing here")), "{dropped}");
}

#[test]
fn reload_restart_and_down_do_not_hang() {
    let (site, supervisor, _pipe) = start_and_fill_the_log();
    for name in ["reload", "restart"] {
        site.gateway.sh(&command(&site, name));
        site.host.ping("10.9.0.2");
    }
    site.gateway.sh(&command(&site, "down"));
    assert_eq!(site.lab.wait(supervisor), Some(0));
}

#[test]
fn signals_still_reload_and_stop_the_gateway() {
    let (site, supervisor, _pipe) = start_and_fill_the_log();
    std::fs::write(&site.file, site.config.clone() + "PersistentKeepalive = 77\n").unwrap();
    kill_process(supervisor, Signal::HUP).unwrap();
    eventually("it has reloaded", || site.show("persistent-keepalive") == "77");
    kill_process(supervisor, Signal::TERM).unwrap();
    assert_eq!(site.lab.wait(supervisor), Some(0));
}
