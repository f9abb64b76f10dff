//! Traffic for one peer, in any amount, must not cost another peer its packets.

use std::io::IoSlice;
use std::net::UdpSocket;
use std::os::fd::AsFd;

use lanegate_sys::mmsg::{self, Metadata};
use lanegate_sys::socket::set_buffers;

use super::Drops;
use crate::support::hub::Hub;
use crate::support::lab::{eventually, while_stopped};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::traffic::receive;
use crate::support::variant::{Driver, Variant, on_each_driver};

on_each_driver!(what_exceeds_a_rate_limit_a_little_is_delayed_and_not_dropped);

const ALICE: &str = "10.9.0.2:7000";
const BOB: &str = "10.9.0.3:7000";

#[track_caller]
fn assert_arrive_in_order(receiver: &UdpSocket, count: u8) {
    (0..count).for_each(|number| assert_eq!(receive(receiver).0[0], number));
}

/// The gateway is stopped meanwhile, so the flood comes faster than it is forwarded on any machine.
#[test]
fn a_flood_towards_one_peer_is_shed_and_another_peer_loses_nothing() {
    for (architecture, segments) in [("single", 1), ("pipeline", 10)] {
        let hub = Hub::new(Variant { driver: Driver::Kernel, architecture, threads: 1 }, "", "");
        let (sender, _sink, bob) = (hub.gateway.udp("10.9.0.1:0"), hub.alice.udp(ALICE), hub.bob.udp(BOB));
        let flood =
            Metadata { remote: ALICE.parse().unwrap(), local: None, link: 0, class: 0, segment_len: 5 };
        let payload = b"flood".repeat(segments);
        let parts = [IoSlice::new(&payload)];
        while_stopped(hub.gateway.processes("--packet-process")[0], || {
            for number in 0..100 {
                assert_eq!(mmsg::send(sender.as_fd(), [(flood, &parts[..]); 35].into_iter()).unwrap(), 35);
                sender.send_to(&[number], BOB).unwrap();
            }
        });
        assert_arrive_in_order(&bob, 100);
        Drops(&hub.gateway, &hub.link).await_some("overload");
        eventually("each packet of the flood is sent or counted as dropped", || {
            let status = hub.gateway.status(&hub.link);
            let sent = status["ports"][1]["tx_packets"].as_u64().unwrap() as usize;
            let counted = sent + status["drops"]["overload"].as_u64().unwrap() as usize;
            (0..50).contains(&counted.wrapping_sub(100 * (35 * segments + 1)))
        });
    }
}

#[test]
fn a_long_queue_in_front_of_one_peer_s_slow_link_costs_another_peer_nothing() {
    let hub = Hub::new(Driver::Kernel, "", "");
    hub.gateway.sh("tc qdisc add dev wan root handle 1: htb
                    tc class add dev wan parent 1: classid 1:1 htb rate 8kbit quantum 1500
                    tc qdisc add dev wan parent 1:1 handle 2: bfifo limit 16mb
                    nft 'add table ip slow; add chain ip slow out { type filter hook postrouting priority 0; }
                         add rule ip slow out ip daddr 192.0.2.2 meta priority set 1:1'");
    let (sender, bob) = (hub.gateway.udp("10.9.0.1:0"), hub.bob.udp(BOB));
    let drops = Drops(&hub.gateway, &hub.link);
    eventually("the queue or the socket is full", || {
        (0..2000).for_each(|_| _ = sender.send_to(&[0; 1300], ALICE).unwrap());
        drops.of("send_failed") > 0
            || !hub.gateway.sh("tc -s qdisc show dev wan parent 1:1").contains("dropped 0,")
    });
    hub.bob.ping("10.9.0.1");
    for number in 0..100 {
        sender.send_to(&[0; 1300], ALICE).and_then(|_| sender.send_to(&[number], BOB)).unwrap();
    }
    assert_arrive_in_order(&bob, 100);
}

/// The burst allowance is 128 KiB, and the queue holds 24 KiB.
fn what_exceeds_a_rate_limit_a_little_is_delayed_and_not_dropped(variant: Variant) {
    let site = Site::new(variant, Extra { interface: "RateLimit = 1mbit", ..INITIATING });
    site.host.ping("10.9.0.2");
    for (from, to, address) in
        [(&site.host, &site.remote, ALICE), (&site.remote, &site.host, "10.1.0.2:7000")]
    {
        let (sender, receiver) = (from.udp("0.0.0.0:0"), to.udp(address));
        set_buffers(&receiver, 1 << 20).unwrap();
        (0..148).for_each(|number| _ = sender.send_to(&[number; 996], address).unwrap());
        assert_arrive_in_order(&receiver, 148);
    }
}
