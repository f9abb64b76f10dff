//! The port keys that change only how a device is driven, and the count of a driver's frames.

use lanegate_packet::Pool;
use lanegate_packet::tunnel::Context;
use lanegate_ports::xdp;

use crate::support::lab::{Lab, eventually, while_stopped};
use crate::support::site::{INITIATING, Site};
use crate::support::traffic::{SILENCE, open_xdp};
use crate::support::variant::{Driver, Variant};

fn with_port_line(driver: Driver, line: &str) -> Site {
    let site = Site::before_up(Variant { driver, architecture: "single", threads: 1 }, INITIATING);
    site.lab.up(&site.gateway, &site.link, &site.config.replace("[Port]", &format!("[Port]\n{line}")));
    site.host.ping("10.9.0.2");
    site
}

#[test]
fn a_thread_that_always_polls_never_sleeps() {
    for driver in [Driver::Xdp, Driver::Dpdk].into_iter().take(if cfg!(feature = "dpdk") { 2 } else { 1 }) {
        for (line, expected) in [("Poll = always", false), ("Poll = adaptive", true)] {
            let site = with_port_line(driver, line);
            let comm = format!("grep -l packets /proc/{}/task/*/comm", site.packet_process().as_raw_pid());
            let state = format!("grep State $(dirname $({comm}))/status");
            std::thread::sleep(SILENCE);
            // A thread that always polls may still wait for a lock, but only for a moment.
            let often_sleeps =
                || (0..20).filter(|_| site.gateway.sh(&state).contains("sleeping")).count() > 5;
            match expected {
                // A thread that waits for a CPU between two naps counts as running.
                true => eventually("the thread sleeps", often_sleeps),
                false => assert!(!often_sleeps(), "{driver:?}"),
            }
        }
    }
}

#[test]
fn an_xdp_ports_ring_holds_as_many_packets_as_it_has_descriptors() {
    let site = with_port_line(Driver::Xdp, "Descriptors = 64");
    let socket = site.host.udp("0.0.0.0:0");
    while_stopped(site.packet_process(), || {
        (0..100).for_each(|_| _ = socket.send_to(b"", "10.9.0.2:9").unwrap())
    });
    eventually("the rest is counted as missed", || site.status()["ports"][0]["missed_packets"] == 100 - 64);
}

#[test]
fn the_frames_of_an_xdp_port_count_for_as_long_as_they_are_held() {
    let lab = Lab::new();
    let [host, far] = ["host", "far"].map(|name| lab.host(name));
    host.connect("eth0", &far, "eth0");
    let xdp::Opened { mut queues, mut control, .. } = open_xdp(&host, "eth0");
    let (sender, context) = (&mut queues[0].sender, &mut Context::new(Pool::new().allocator()));
    assert_eq!(control.stats().frame_balance, 0);
    let mut frames: Vec<_> = (0..100).map(|_| sender.frame(60, context).unwrap()).collect();
    assert_eq!(control.stats().frame_balance, 100);
    frames.truncate(70);
    assert_eq!(control.stats().frame_balance, 70);
    sender.send(&mut frames, context);
    context.sink.flush();
    assert_eq!(control.stats().frame_balance, 0);
}
