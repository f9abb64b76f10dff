//! Commands and signals in the middle of an upgrade, and upgrades that cannot work.

use std::io::Write;
use std::os::unix::net::UnixStream;

use rustix::process::{Signal, kill_process};

use super::{child, failpoints, hold_at, supervisors, up_with_failpoints};
use crate::support::bare::{reply, socket_path};
use crate::support::lab::{Keys, LANEGATE, PATIENCE, eventually};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::traffic::SILENCE;
use crate::support::variant::Driver;

fn site_with_failpoints(interface: &str) -> Site {
    let site = Site::before_up(Driver::Kernel, Extra { interface, ..INITIATING });
    up_with_failpoints(&site.lab, &site.gateway, &site.file);
    site.host.ping("10.9.0.2");
    site
}

fn connect(link: &str) -> UnixStream {
    let stream = UnixStream::connect(socket_path(link)).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

#[test]
fn changes_wait_and_are_not_lost_while_the_status_is_answered() {
    let site = site_with_failpoints("");
    let Site { gateway, lab, link, file, .. } = &site;
    let (mut idle, keys) = (connect(link), [(); 3].map(|()| Keys::new().public));
    idle.write_all(b"get=1\n\n").unwrap();
    assert!(reply(&idle).ends_with("errno=0"));

    for (step, key) in ["prepared", "imported"].into_iter().zip(&keys) {
        let held = hold_at(step, lab, gateway, link);
        let add = format!(
            "lanegate peer add {file} {step} --public-key {} --endpoint 198.51.100.1",
            Keys::new().public
        );
        let commands = [format!("wg set {link} peer {key}"), add].map(|command| lab.spawn(gateway, &command));
        std::thread::sleep(SILENCE);
        if step == "prepared" {
            assert_eq!(site.status()["peers"].as_array().unwrap().len(), 1);
            site.host.ping("10.9.0.2");
        }
        assert_eq!((held.release(lab), commands.map(|it| lab.wait(it))), (Some(0), [Some(0); 2]));
        assert!(gateway.sh(&format!("wg show {link} peers")).contains(key));
        assert_eq!(gateway.status(&format!("{link} --peer {step}"))["peers"][0]["name"], step);
    }
    // The connection has passed through two upgrades.
    idle.write_all(b"set=1\nfwmark=7\n\n").unwrap();
    assert_eq!((reply(&idle), site.show("fwmark")), ("errno=0".into(), "0x7".into()));
}

#[test]
fn a_signal_to_the_old_supervisor_reaches_the_new_one() {
    let site = site_with_failpoints("PostDown = touch $CONFIG_FILE.down");
    let Site { gateway, lab, link, file, .. } = &site;
    for step in ["started", "accepted", "resumed"] {
        let (old, key) = (site.supervisor(), Keys::new().public);
        let held = hold_at(step, lab, gateway, link);
        lab.write(&format!("{link}.conf"), format!("{}[Peer]\nPublicKey = {key}\n", site.config));
        kill_process(old, Signal::HUP).unwrap();
        assert_eq!(held.release(lab), Some(0));
        eventually("the file is reloaded", || gateway.sh(&format!("wg show {link} peers")).contains(&key));
    }
    let old = site.supervisor();
    let held = hold_at("imported", lab, gateway, link);
    kill_process(old, Signal::TERM).unwrap();
    assert_eq!(held.release(lab), Some(0));
    eventually("the gateway has stopped", || gateway.processes("lanegate").is_empty());
    gateway.sh(&format!("test -e {file}.down"));
}

#[test]
fn a_program_that_fails_or_hangs_leaves_the_old_one_running() {
    let site = site_with_failpoints("");
    let Site { gateway, lab, link, .. } = &site;
    let (processes, handshake) = ((site.supervisor(), site.packet_process()), site.show("latest-handshakes"));
    let starved = format!("#!/bin/sh\nulimit -n 8\nexec {LANEGATE} \"$@\"\n");
    for (program, cause) in [
        ("/nonexistent".into(), "cannot run /nonexistent"),
        (lab.script("crashes", "#!/bin/sh\nkill -SEGV $$\n"), "SIGSEGV"),
        (
            lab.script("babbles", "#!/bin/sh\nprintf '\\1\\0\\0\\0\\0\\0\\0\\0?' >&0; exec sleep 60\n"),
            "cannot talk",
        ),
        (lab.script("starved", &starved), "Too many open files"),
    ] {
        let mut stream = connect(link);
        write!(stream, "upgrade=1\nprogram={}\n\n", hex::encode(program)).unwrap();
        let said = reply(&stream);
        assert!(said.contains(cause) && said.contains("runs on unchanged"), "{said}");
    }
    // The old packet process is paused here, and must not stay so.
    let held = hold_at("imported", lab, gateway, link);
    assert_eq!(lab.wait(held.command), Some(1));
    assert!(lab.log().contains("the new program does not answer"));

    site.host.exchange_file(&site.remote, "10.9.0.2", 1 << 20);
    eventually("the new processes are gone", || gateway.processes("lanegate").len() == 2);
    assert_eq!(
        ((site.supervisor(), site.packet_process()), site.show("latest-handshakes")),
        (processes, handshake)
    );
    gateway.sh(&format!("wg set {link} fwmark 9; ip address flush dev {link}"));
    eventually("the repair works again", || {
        site.gateway.succeeds(&format!("ip address show {link} | grep 10.9.0.1"))
    });
}

#[test]
fn a_gateway_in_the_foreground_keeps_its_process_id() {
    for (signal, code) in [(Signal::TERM, Some(0)), (Signal::KILL, None)] {
        let site = Site::before_up(Driver::Kernel, INITIATING);
        let Site { gateway, lab, link, file, .. } = &site;
        let first = lab.spawn(gateway, &format!("lanegate up --foreground {file}"));
        eventually("it is up", || lab.log().contains(" is up"));
        for command in ["upgrade", "upgrade", "restart", "upgrade"] {
            gateway.sh(&format!("lanegate {command} {link}"));
            site.host.ping("10.9.0.2");
        }
        eventually("there is one shim", || {
            gateway.processes("--shim") == [first] && supervisors(gateway).len() == 1
        });
        kill_process(first, Signal::HUP).unwrap();
        eventually("it has reloaded", || lab.log().contains("reloaded"));
        kill_process(first, signal).unwrap();
        assert_eq!(lab.wait(first), code);
        eventually("the gateway has ended", || gateway.processes("lanegate").is_empty());
    }
}

#[test]
fn a_shim_follows_whichever_supervisor_survives_the_point_of_no_return() {
    let site = Site::before_up(Driver::Kernel, INITIATING);
    let Site { gateway, lab, link, file, .. } = &site;
    let first = lab.spawn(gateway, &format!("env {} lanegate up --foreground {file}", failpoints(lab)));
    eventually("it is up", || lab.log().contains(" is up"));
    gateway.sh(&format!("lanegate upgrade {link}"));
    for kills_old in [true, false] {
        let old = supervisors(gateway)[0];
        let held = hold_at("told", lab, gateway, link);
        let new = child(gateway, old, "lanegate up ").unwrap();
        kill_process(if kills_old { old } else { new }, Signal::KILL).unwrap();
        assert_eq!(held.release(lab), Some(if kills_old { 0 } else { 1 }));
        if kills_old {
            site.host.ping("10.9.0.2");
            assert_eq!(supervisors(gateway), [new]);
        }
    }
    assert_eq!(lab.wait(first), Some(1));
}

#[test]
fn a_new_packet_process_that_hangs_is_killed() {
    let site = site_with_failpoints("");
    let Site { gateway, lab, link, .. } = &site;
    let old = site.supervisor();
    let held = hold_at("exported", lab, gateway, link);
    let new = child(gateway, old, "lanegate up ").unwrap();
    kill_process(child(gateway, new, "--packet-process").unwrap(), Signal::STOP).unwrap();
    assert_eq!(held.release(lab), Some(1));
    eventually("the new processes are gone", || gateway.processes("lanegate").len() == 2);
    site.host.ping("10.9.0.2");
}

#[test]
fn a_dpdk_process_that_is_slow_to_end_only_lengthens_the_pause() {
    let site = Site::before_up(Driver::Dpdk, INITIATING);
    let Site { gateway, lab, link, file, .. } = &site;
    up_with_failpoints(lab, gateway, file);
    site.host.ping("10.9.0.2");
    let old = site.packet_process();
    let held = hold_at("accepted", lab, gateway, link);
    kill_process(old, Signal::STOP).unwrap();
    assert_eq!(held.release(lab), Some(0));
    site.host.ping("10.9.0.2");
}

#[test]
fn a_new_program_that_hangs_does_not_hold_up_a_stop() {
    let site = site_with_failpoints("PostDown = touch $CONFIG_FILE.down");
    let Site { gateway, lab, link, file, .. } = &site;
    let old = site.supervisor();
    let held = hold_at("prepared", lab, gateway, link);
    kill_process(old, Signal::TERM).unwrap();
    assert_eq!(lab.wait(held.command), Some(1));
    eventually("the gateway has stopped", || gateway.processes("lanegate").is_empty());
    gateway.sh(&format!("test -e {file}.down"));
}

#[test]
fn a_control_socket_that_is_deleted_meanwhile_stops_the_new_gateway() {
    let site = site_with_failpoints("");
    let Site { gateway, lab, link, .. } = &site;
    let held = hold_at("prepared", lab, gateway, link);
    std::fs::remove_file(socket_path(link)).unwrap();
    held.release(lab);
    eventually("the gateway has stopped", || gateway.processes("lanegate").is_empty());
}

#[test]
fn a_gateway_that_is_not_running_is_not_started() {
    let site = Site::before_up(Driver::Kernel, INITIATING);
    assert!(site.gateway.fails(&format!("lanegate upgrade {}", site.file)).contains("is not running"));
}
