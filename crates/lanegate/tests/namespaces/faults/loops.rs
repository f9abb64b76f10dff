//! A routing loop through two tunnel links of one host.

use std::time::Duration;

use super::Drops;
use crate::support::bare::{Bare, pair};
use crate::support::lab::{Host, Keys, Lab, eventually};
use crate::support::traffic::receive;

/// Starts a tunnel from `a` to `b`, between 10.8.0.1 and 10.8.0.2, that runs inside theirs. Returns its link on `a`.
fn nest(lab: &Lab, a: &Bare, b: &Bare, port: u16, is_lanegate: bool) -> String {
    let keys = [Keys::new(), Keys::new()];
    for (host, own, suffix) in [(&b.host, 1, "d"), (&a.host, 0, "c")] {
        let (link, address, other) = (lab.link(suffix), format!("10.8.0.{}/24", own + 1), 2 - own);
        let config = format!(
            "[Interface]\nPrivateKey = {}\nListenPort = {port}\n\
             [Peer]\nPublicKey = {}\nAllowedIPs = 10.8.0.{other}\nEndpoint = 10.9.0.{other}:{port}\n",
            keys[own].private,
            keys[1 - own].public
        );
        if is_lanegate {
            lab.up(
                host,
                &link,
                &format!("{config}[Interface]\nAddress = {address}\nMTU = 1420\nThreads = 2\n"),
            );
        } else {
            lab.wireguard_go(host, &link, &config, &[&address]);
        }
    }
    a.host.ping("10.8.0.2");
    lab.link("c")
}

fn packets_sent(host: &Host, link: &str) -> String {
    host.sh(&format!("cat /sys/class/net/{link}/statistics/tx_packets"))
}

#[test]
fn a_loop_through_a_second_link_ends_by_itself_and_the_tunnels_work_once_it_is_removed() {
    for (port, is_lanegate) in [(5000, true), (5000, false), (60_000, false)] {
        let (lab, a, b) = pair();
        let second = nest(&lab, &a, &b, port, is_lanegate);
        a.set_peer(&b, "endpoint 10.8.0.2:51822");
        let links = if is_lanegate { vec![&a.link, &second] } else { vec![&a.link] };
        let socket = a.host.udp("10.8.0.1:0");
        eventually("the loop is found", || {
            socket.send_to(b"?", "10.8.0.2:9").unwrap();
            links.iter().any(|link| Drops(&a.host, link).of("routing_loop") > 0)
        });
        eventually("nothing goes round any more", || {
            let before = packets_sent(&a.host, &a.link);
            std::thread::sleep(Duration::from_millis(300));
            // The packet threads answer this, so they have not merely stalled.
            a.host.status(&a.link);
            packets_sent(&a.host, &a.link) == before
        });
        a.set_peer(&b, "endpoint 198.51.100.2:51822");
        a.host.ping("10.8.0.2");
    }
}

#[test]
fn a_tunnel_inside_ours_carries_packets_of_every_length_unchanged() {
    let (lab, a, b) = pair();
    nest(&lab, &a, &b, 5000, false);
    let (sender, receiver) = (a.host.udp("10.8.0.1:0"), b.host.udp("10.8.0.2:7000"));
    // These lengths rise as those of a packet in a loop do.
    for len in (0..16).flat_map(|start| (8 * start..1400).step_by(128)).cycle().take(1000) {
        let datagram = vec![len as u8; len];
        sender.send_to(&datagram, "10.8.0.2:7000").unwrap();
        assert_eq!(receive(&receiver).0, datagram);
    }
    assert_eq!(Drops(&a.host, &a.link).of("routing_loop"), 0);
}
