//! `Permit`, `Deny` and `RateLimit` hold for an IPsec tunnel as for a peer.

use super::network::{Network, REMOTE, mirrored, near_connection};
use crate::support::traffic::{receive, stays_silent};
use crate::support::variant::{Driver, Variant};

#[test]
#[ignore = "NOT RUN: needs `make test-ipsec`"]
fn the_far_end_reaches_only_what_it_may_and_only_so_fast() {
    let variant = Variant { driver: Driver::Xdp, architecture: "workers", threads: 2 };
    let network @ Network { gateway, lan, remote, .. } = &Network::boot(variant);
    network.configure("ipsec-site-to-site", "Permit = 10.1.0.0/24 udp 7000-7001\nDeny = 10.1.0.2 udp 7001");
    network.start(&near_connection(), &mirrored(&near_connection()));
    // The far end may answer anything.
    REMOTE.iter().for_each(|address| lan.ping(address));
    lan.exchange_file(remote, REMOTE[0], 20_000);
    let (sender, [permitted, denied]) =
        (remote.udp("0.0.0.0:0"), ["10.1.0.2:7000", "10.1.0.2:7001"].map(|address| lan.udp(address)));
    for server in [&denied, &permitted] {
        sender.send_to(b"hello", server.local_addr().unwrap()).unwrap();
    }
    assert_eq!(receive(&permitted).0, b"hello");
    assert!(stays_silent(&denied));
    assert!(remote.ping_error("10.1.0.2").contains("Packet filtered"));
    assert!(remote.ping_error("fd01::2").contains("prohibited"));

    network.configure("ipsec-site-to-site", "RateLimit = 1kbit");
    gateway.sh("lanegate reload /wg0.conf");
    remote.ping("10.1.0.2");
    remote.assert_only_a_burst_reaches(lan, "10.1.0.2:7002");
    lan.assert_only_a_burst_reaches(remote, "10.50.0.2:7002");
}
