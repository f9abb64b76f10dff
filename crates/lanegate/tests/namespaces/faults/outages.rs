//! Something around the gateway goes away or hangs, and comes back.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use rustix::process::{Signal, kill_process};

use super::Drops;
use super::wiretap::{GATEWAY, Wiretap};
use crate::support::bare::socket_path;
use crate::support::hub::Hub;
use crate::support::lab::{PATIENCE, eventually};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::variant::{Driver, Variant, on_each_driver};

on_each_driver!(traffic_resumes_when_the_outside_link_is_back);

const FILE_LEN: usize = 1 << 18;

/// After the script `outage` the gateway must count failed sends, and after `repair` traffic must flow again.
fn assert_resumes(site: &Site, outage: &str, repair: &str) {
    site.host.ping("10.9.0.2");
    site.gateway.sh(outage);
    let sender = site.host.udp("10.1.0.2:0");
    // A device may accept packets until its transmit ring is full.
    let burst = || (0..300).for_each(|_| drop(sender.send_to(b"?", "10.9.0.2:9")));
    Drops(&site.gateway, &site.link).provoke("send_failed", burst);
    site.gateway.sh(repair);
    site.host.ping("10.9.0.2");
    site.remote.exchange_file(&site.host, "10.1.0.2", FILE_LEN);
}

fn traffic_resumes_when_the_outside_link_is_back(variant: Variant) {
    assert_resumes(&Site::new(variant, INITIATING), "ip link set wan down", "ip link set wan up");
}

/// A DPDK port's address is fixed, so only the other two drivers can lose theirs.
#[test]
fn traffic_resumes_when_a_lost_address_is_followed_by_another_and_the_peer_moves_too() {
    for driver in [Driver::Kernel, Driver::Xdp] {
        let site = Site::new(driver, INITIATING);
        assert_resumes(&site, "ip -4 address flush dev wan", "ip address add 198.51.100.77/24 dev wan");
        site.remote.sh("ip -4 address flush dev eth0; ip address add 198.51.100.88/24 dev eth0");
        site.remote.ping("10.1.0.2");
        assert_eq!(site.show("endpoints"), "198.51.100.88:51821");
    }
}

/// The remote loses all its state, and starts a new handshake.
fn restart_remote(site: &Site) {
    let (remote, link) = (&site.remote, &site.remote_link);
    let config = remote.sh(&format!("wg showconf {link} | sed 's/^Endpoint.*/Endpoint = {GATEWAY}/'"));
    let [process] = remote.processes("wireguard-go")[..] else { panic!("the remote has one link") };
    kill_process(process, Signal::KILL).unwrap();
    site.lab.wait(process);
    site.lab.wireguard_go(remote, link, &config, &["10.9.0.2/24"]);
    remote.sh(&format!("ip route add 10.1.0.0/24 dev {link}"));
}

#[test]
fn a_peer_that_restarts_is_served_at_once_and_its_old_sessions_go() {
    let site = Site::new(Driver::Kernel, Extra::default());
    let wiretap = Wiretap::new(&site);
    wiretap.assert_carries(b"first life");
    let late = wiretap.intercept(b"late");
    // The gateway keeps one earlier session.
    for _ in 0..2 {
        restart_remote(&site);
        site.remote.ping("10.1.0.2");
        site.host.exchange_file(&site.remote, "10.9.0.2", FILE_LEN);
    }
    wiretap.pass_on(&late);
    Drops(&site.gateway, &site.link).await_exactly("unknown_session", 1);
    assert_eq!(site.show("endpoints"), "198.51.100.2:51821");
}

#[test]
fn stalled_control_clients_stop_no_traffic_even_when_they_take_every_connection() {
    const MAX_CONNECTIONS: usize = 256;
    // The reply to `get` must be more than a socket's buffer holds.
    let many: String = (0..20_000).map(|number| format!("AllowedIPs = fd09::1:{number:x}/128\n")).collect();
    let hub = Hub::before_up(Driver::Kernel, "Relay = on\nTable = off", &many);
    hub.lab.up(&hub.gateway, &hub.link, &hub.config);
    let stall = |request: &str| {
        let mut stream = UnixStream::connect(socket_path(&hub.link)).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        // A connection beyond the limit may be closed already.
        let _ = stream.write_all(request.as_bytes());
        stream
    };
    let mut stalled = Vec::from(["get=1\n\n", "set=1\nreplace_peers=true\n", "reload=1\n"].map(stall));
    stalled[0].read_exact(&mut [0]).unwrap();
    hub.alice.ping("10.9.0.1");
    hub.reload(&hub.config);

    stalled.extend((0..MAX_CONNECTIONS).map(|_| stall("")));
    assert_eq!(stall("").read_to_end(&mut Vec::new()).unwrap(), 0, "one more is closed at once");
    hub.bob.ping("10.9.0.1");
    hub.alice.exchange_file(&hub.bob, "10.9.0.3", FILE_LEN);

    drop(stalled);
    eventually("the socket serves again", || hub.gateway.succeeds(&format!("wg show {} peers", hub.link)));
    let drops = Drops(&hub.gateway, &hub.link);
    assert_eq!(["overload", "handshake_queue_full", "no_session"].map(|reason| drops.of(reason)), [0; 3]);
}
