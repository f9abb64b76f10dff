//! Faults that users of other implementations have met, on the kernel path.

use std::net::UdpSocket;
use std::time::Duration;

use rustix::process::Pid;

use crate::support::bare::{Bare, Counter, pair};
use crate::support::lab::{eventually, process_status, while_stopped};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::traffic::{receive, stays_silent};
use crate::support::variant::Driver;

const NARROW: Extra = Extra { interface: "MTU = 1280", ..INITIATING };

#[test]
fn tcp_passes_an_mtu_black_hole() {
    let site = Site::new(Driver::Kernel, NARROW);
    site.remote.sh(&format!("ip link set {} mtu 1500", site.remote_link));
    site.host.sh("nft 'add table inet hole; add chain inet hole in { type filter hook input priority 0; }
                       add rule inet hole in icmp type destination-unreachable drop
                       add rule inet hole in icmpv6 type packet-too-big drop'");
    for (remote, host, mss) in [("10.9.0.2", "10.1.0.2", 1240), ("fd09::2", "fd01::2", 1220)] {
        let clamped = format!("tcp flags & syn == syn tcp option maxseg size {mss}");
        let counters = [&site.host, &site.remote].map(|host| Counter::new(host, &clamped));
        site.host.exchange_file(&site.remote, remote, 1 << 20);
        site.remote.exchange_file(&site.host, host, 1 << 20);
        assert!(counters.iter().all(|counter| counter.packets() >= 2));
    }
}

#[test]
fn icmp_too_big_arrives_without_a_filter() {
    let site = Site::new(Driver::Kernel, NARROW);
    for remote in ["10.9.0.2", "fd09::2"] {
        site.host.ping(remote);
        site.host.cannot_ping(&format!("-M do -s 1300 {remote}"));
        assert!(site.host.sh(&format!("ip route get {remote}")).contains("mtu 1280"));
        site.host.ping(&format!("-s 1300 {remote}"));
    }
}

/// Sends one batch of numbered datagrams from `a`, and expects them whole and in order at `b`.
fn assert_batch_arrives(a: &Bare, b: &Bare, address: &str, lens: &[usize]) {
    let (from, to) = (a.host.udp("[::]:0"), b.host.udp(address));
    lanegate_sys::socket::set_buffers(&to, 4 << 20).unwrap();
    let datagrams: Vec<_> = (0..=u8::MAX).zip(lens).map(|(number, len)| vec![number; *len]).collect();
    while_stopped(a.packet_process(), || {
        for datagram in &datagrams {
            from.send_to(datagram, to.local_addr().unwrap()).unwrap();
        }
    });
    for (number, datagram) in datagrams.iter().enumerate() {
        assert!(receive(&to).0 == *datagram, "datagram {number} of {lens:?}");
    }
}

#[test]
fn a_path_that_refuses_segmentation_is_served_singly_and_logged_once() {
    for endpoint in ["198.51.100.2:51822", "[2001:db8::2]:51822"] {
        let (lab, a, b) = pair();
        a.set_peer(&b, &format!("endpoint {endpoint}"));
        a.sh("ip link set eth0 mtu 1280");
        a.host.ping("10.9.0.2");
        for _ in 0..3 {
            assert_batch_arrives(&a, &b, "10.9.0.2:0", &[1392; 40]);
        }
        let warnings = || lab.log().matches(&format!("{endpoint} refuses UDP segmentation")).count();
        eventually("the refusal is logged", || warnings() > 0);
        b.sh("ip link set eth0 mtu 1280");
        a.host.exchange_file(&b.host, "10.9.0.2", 2 << 20);
        assert_eq!(warnings(), 1);
    }
}

#[test]
fn a_flow_of_mixed_sizes_keeps_its_order() {
    let (_lab, a, b) = pair();
    a.host.ping("10.9.0.2");
    let mut random = fastrand::Rng::with_seed(1);
    for address in ["10.9.0.2:0", "[fd09::2]:0"].repeat(3) {
        let runs = std::iter::repeat_with(|| {
            vec![[1, 10, 600, 1200, 1201, 1372][random.usize(..6)]; random.usize(1..6)]
        });
        assert_batch_arrives(&a, &b, address, &runs.flatten().take(200).collect::<Vec<_>>());
    }
}

#[test]
fn a_host_without_ipv6_runs_on_ipv4() {
    let site = Site::before_up(
        Driver::Kernel,
        Extra { peer: &format!("{}\nAllowedIPs = ::/0", INITIATING.peer), ..INITIATING },
    );
    site.gateway.sh("echo 1 | tee /proc/sys/net/ipv6/conf/{all,default}/disable_ipv6");
    let before = site.gateway.state();
    site.lab.up(&site.gateway, &site.link, &site.config);
    site.host.exchange_file(&site.remote, "10.9.0.2", 1 << 20);
    site.gateway.sh(&format!("lanegate down {}", site.link));
    assert_eq!(site.lab.log().matches("IPv6 is turned off").count(), 1);
    assert_eq!(site.gateway.state(), before);
}

fn resident_kib(pid: Pid) -> u64 {
    process_status(pid, "VmRSS").split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn memory_stays_flat_under_overload() {
    let (_lab, a, b) = pair();
    a.host.ping("10.9.0.2");
    let (sender, _sink) = (a.host.udp("10.9.0.1:0"), b.host.udp("10.9.0.2:7000"));
    let processes = [a.packet_process(), b.packet_process()];
    // Each datagram becomes 43 packets. The pauses make sure of an overload, however fast the cipher is.
    let flood = |megabytes: usize| {
        let send = || (0..120).for_each(|_| drop(sender.send_to(&[0; 60_000], "10.9.0.2:7000")));
        for round in 0..megabytes / 15 {
            while_stopped(processes[round % 2], send);
            send();
        }
        a.host.ping("10.9.0.2");
        processes.map(resident_kib)
    };
    let (early, later) = (flood(200), flood(1000));
    assert_ne!(a.sh("cat /sys/class/net/$link/statistics/tx_dropped"), "0");
    assert!((0..2).all(|side| later[side] < early[side] + (8 << 10)), "{early:?} KiB became {later:?}");
}

#[test]
fn a_stale_timestamp_is_refused() {
    let (_lab, a, b) = pair();
    let relay = b.host.udp("198.51.100.2:7000");
    a.set_peer(&b, "endpoint 198.51.100.2:7000 persistent-keepalive 3600");
    let [oldest, middle, newest] = [(); 3].map(|()| {
        let initiation = receive(&relay).0;
        a.sh("ip link set $link down; wg show $link; ip link set $link up");
        initiation
    });
    let deliver =
        |socket: &UdpSocket, initiation: &[u8]| socket.send_to(initiation, "198.51.100.2:51822").unwrap();
    let [first, second] = ["198.51.100.1:7001", "198.51.100.1:7002"].map(|address| a.host.udp(address));
    deliver(&first, &middle);
    assert_eq!(receive(&first).0.len(), 92);
    // Waits out the shortest gap that a peer must leave between initiations.
    std::thread::sleep(Duration::from_millis(100));
    deliver(&second, &oldest);
    deliver(&second, &middle);
    assert!(stays_silent(&second));
    assert_eq!(b.show_peer(&a, "endpoints"), "198.51.100.1:7001");
    deliver(&second, &newest);
    assert_eq!(receive(&second).0.len(), 92);
}
