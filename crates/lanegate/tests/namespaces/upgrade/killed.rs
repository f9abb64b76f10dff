//! Any of the four processes may be killed at any step of an upgrade.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::process::{Signal, kill_process};

use super::{child, hold_at, supervisors, up_with_failpoints};
use crate::support::lab::{Host, eventually};
use crate::support::site::{Extra, Site};
use crate::support::steady::SetOnDrop;
use crate::support::traffic::{SILENCE, uninterrupted};
use crate::support::variant::{Driver, Variant};

/// In their order. The point of no return is between `accepted` and `told`.
const STEPS: [&str; 8] =
    ["started", "prepared", "exported", "imported", "accepted", "told", "resumed", "committed"];
const GATEWAY: &str = "198.51.100.1:51820";
const REMOTE: &str = "198.51.100.2:51821";
const TAP: &str = "198.51.100.2:7001";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Victim {
    OldSupervisor,
    OldPacketProcess,
    NewSupervisor,
    NewPacketProcess,
}

/// Stands between the gateway and the remote. It sends the gateway each of the remote's data messages again and again.
/// Returns how many data messages the gateway has sent.
fn wiretap(remote: &Host, is_over: &AtomicBool) -> usize {
    let (tap, mut message) = (remote.udp(TAP), [0; 2000]);
    tap.set_read_timeout(Some(SILENCE / 7)).unwrap();
    let (mut indices_and_counters, mut recorded) = (HashSet::new(), Vec::new());
    while !is_over.load(SeqCst) {
        let Ok((len, sender)) = uninterrupted(|| tap.recv_from(&mut message)) else { continue };
        let (message, is_gateways) = (&message[..len], sender.to_string() == GATEWAY);
        let _ = tap.send_to(message, if is_gateways { REMOTE } else { GATEWAY });
        if message[0] == 4 && is_gateways {
            assert!(
                indices_and_counters.insert(message[4..16].to_vec()),
                "the gateway has used a counter twice"
            );
        } else if message[0] == 4 {
            recorded.push(message.to_vec());
            for age in [1, 10, 100] {
                recorded.iter().rev().nth(age).map(|replay| tap.send_to(replay, GATEWAY));
            }
        }
    }
    indices_and_counters.len()
}

/// Sends numbered datagrams both ways. Returns how many have arrived from the remote.
fn exchange_datagrams(host: &Host, remote: &Host, is_over: &AtomicBool) -> usize {
    let (near, far) = (host.udp("10.1.0.2:7000"), remote.udp("10.9.0.2:7000"));
    near.set_nonblocking(true).unwrap();
    let (mut arrived, mut received) = (HashSet::new(), [0; 4]);
    for number in (0u32..).take_while(|_| !is_over.load(SeqCst)) {
        let _ =
            (near.send_to(b"secret", "10.9.0.2:7000"), far.send_to(&number.to_be_bytes(), "10.1.0.2:7000"));
        while near.recv(&mut received).is_ok() {
            assert!(arrived.insert(received), "the gateway has accepted a replay");
        }
        std::thread::sleep(Duration::from_millis(4));
    }
    arrived.len()
}

fn kill_at(step: &str, victim: Victim, site: &Site, driver: Driver) {
    let Site { gateway, lab, link, .. } = site;
    let [old] = supervisors(gateway)[..] else { panic!("there is not just one supervisor") };
    let held = hold_at(step, lab, gateway, link);
    let new = child(gateway, old, "lanegate up ");
    let pid = match victim {
        Victim::OldSupervisor => Some(old),
        Victim::OldPacketProcess => child(gateway, old, "--packet-process"),
        Victim::NewSupervisor => new,
        Victim::NewPacketProcess => new.and_then(|new| child(gateway, new, "--packet-process")),
    };
    // At the first step the new packet process does not exist yet, and on DPDK the old one ends early.
    pid.inspect(|pid| kill_process(*pid, Signal::KILL).unwrap());
    let code = held.release(lab);
    let is_running = gateway.succeeds(&format!("lanegate status {link}"));
    println!("{victim:?} killed at {step}: exit code {code:?}, and the gateway runs: {is_running}");

    let is_before =
        |other| STEPS.iter().position(|it| *it == step) < STEPS.iter().position(|it| *it == other);
    let is_new = matches!(victim, Victim::NewSupervisor | Victim::NewPacketProcess) && pid.is_some();
    // The new packet process is needed first to import the state, which on DPDK comes after the point of no return.
    let is_noticed_in_time = victim == Victim::NewSupervisor || driver != Driver::Dpdk;
    if is_new && is_noticed_in_time && is_before("imported") {
        assert!(code == Some(1) && is_running && supervisors(gateway).contains(&old), "the old one goes on");
    }
    if victim == Victim::OldPacketProcess && !is_before("exported") {
        assert!(code == Some(0) && is_running, "the new one has all that it needs");
    }
    if victim == Victim::OldSupervisor && matches!(step, "told" | "resumed" | "committed") {
        assert!(code == Some(0) && is_running, "the new one goes on");
    }
    if !is_running {
        // The gateway is down for a while, in which nothing may leave in the clear.
        std::thread::sleep(SILENCE / 7);
        eventually("all of its processes have ended", || gateway.processes("lanegate").is_empty());
        up_with_failpoints(lab, gateway, &site.file);
    }
    site.host.ping("10.9.0.2");
    eventually("two processes are left", || gateway.processes("lanegate").len() == 2);
}

fn kill_at_each_step(variant: Variant, victims: [Victim; 2]) {
    let (peer, remotes_peer) = (&format!("Endpoint = {TAP}"), &format!("Endpoint = {TAP}"));
    let site = Site::before_up(variant, Extra { interface: "", peer, remotes_peer });
    // So the kernel would send a packet for the tunnel by its default route, if it could.
    site.gateway.forward();
    let (in_the_clear, is_over) =
        (site.remote.count_arrivals("eth0", "ip saddr 10.1.0.2"), AtomicBool::new(false));
    up_with_failpoints(&site.lab, &site.gateway, &site.file);
    let counts = std::thread::scope(|scope| {
        let stopper = SetOnDrop(&is_over);
        let Site { host, remote, .. } = &site;
        let threads = [
            scope.spawn(|| wiretap(remote, &is_over)),
            scope.spawn(|| exchange_datagrams(host, remote, &is_over)),
        ];
        site.host.ping("10.9.0.2");
        for (step, victim) in STEPS.into_iter().flat_map(|step| victims.map(|victim| (step, victim))) {
            kill_at(step, victim, &site, variant.driver);
        }
        eventually("a replay is refused", || site.status()["drops"]["replayed"].as_u64() > Some(0));
        drop(stopper);
        threads.map(|thread| thread.join().unwrap())
    });
    assert!(counts.iter().all(|count| *count > 100), "{counts:?}");
    assert_eq!(in_the_clear(), 0);
}

fn the_old_processes(variant: Variant) {
    kill_at_each_step(variant, [Victim::OldSupervisor, Victim::OldPacketProcess]);
}

fn the_new_processes(variant: Variant) {
    kill_at_each_step(variant, [Victim::NewSupervisor, Victim::NewPacketProcess]);
}

crate::support::variant::on_each_driver!(the_old_processes, the_new_processes);
