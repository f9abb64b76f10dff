//! An endpoint's name is looked up again while its peer does not answer, and only then.

use crate::support::lab::{Keys, eventually};
use crate::support::site::{Extra, Site};
use crate::support::variant::Driver;

const REMOTE: &str = "198.51.100.2:51821";

/// The gateway's only resolver is the lab's file `hosts`, through mounts that no one else sees.
fn up_with_hosts(hosts: &str, more_peers: &str) -> Site {
    let peer = format!("Endpoint = remote.test:51821\n{more_peers}");
    let site = Site::before_up(Driver::Kernel, Extra { peer: &peer, ..Extra::default() });
    site.lab.write("hosts", hosts);
    site.lab.write("nsswitch.conf", "hosts: files\n");
    site.gateway.sh(&format!(
        "unshare --mount bash -ec 'for file in hosts nsswitch.conf; do mount --bind $file /etc/$file; done
                                   LOG_LEVEL=debug lanegate up {} >> log 2>&1'",
        site.file
    ));
    site
}

#[test]
fn it_starts_while_the_resolver_is_down() {
    let site = up_with_hosts("", "");
    assert!(site.lab.log().contains("cannot look up remote.test"));
    assert_eq!(site.show("endpoints"), "(none)");
    site.lab.write("hosts", "198.51.100.2 remote.test\n");
    eventually("the name is found", || site.show("endpoints") == REMOTE);
    site.host.ping("10.9.0.2");
}

#[test]
fn a_silent_peer_follows_its_name_and_a_working_one_does_not() {
    let silent = Keys::new().public;
    let site = up_with_hosts(
        "198.51.100.2 remote.test\n",
        &format!("[Peer]\nPublicKey = {silent}\nEndpoint = remote.test:7\nPersistentKeepalive = 1"),
    );
    site.host.ping("10.9.0.2");
    site.lab.write("hosts", "198.51.100.3 remote.test\n");
    let endpoints = || site.gateway.sh(&format!("sleep 0.2; wg show {} endpoints", site.link));
    eventually("the silent peer has the new address", || endpoints().contains("198.51.100.3:7"));
    site.gateway.sh(&format!("lanegate reload {}", site.link));
    assert_eq!(site.show("endpoints"), REMOTE);
    site.host.ping("10.9.0.2");
}

#[test]
fn traffic_flows_once_an_outdated_name_is_corrected() {
    let site = up_with_hosts("198.51.100.3 remote.test\n", "");
    assert_eq!(site.show("endpoints"), "198.51.100.3:51821");
    site.lab.write("hosts", "198.51.100.2 remote.test\n");
    // Ping gives up at the first ICMP error.
    eventually("the peer answers", || site.host.succeeds("ping -n -c 1 -W 1 10.9.0.2"));
    assert_eq!(site.show("endpoints"), REMOTE);
}
