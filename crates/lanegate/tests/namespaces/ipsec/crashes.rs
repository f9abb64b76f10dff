//! Each process is killed at random moments, also in the middle of a rekey.

use std::time::Duration;

use super::network::{Network, REMOTE, START_CHARON, mirrored, near_connection};
use super::wiretap::Wiretap;
use crate::support::variant::{Driver, Variant};

const ROUNDS: usize = 15;

#[test]
#[ignore = "NOT RUN: needs `make test-ipsec`"]
fn the_tunnel_returns_by_itself_and_no_iv_comes_twice() {
    let network @ Network { gateway, far, lan, remote, lab, .. } =
        &Network::boot(Variant { driver: Driver::Xdp, architecture: "single", threads: 1 });
    let wiretap = Wiretap::start(network);
    network.configure("ipsec-site-to-site", "");
    network.start(&near_connection(), &mirrored(&near_connection()));
    for address in REMOTE {
        lab.spawn(lan, &format!("ping -n -q -i 0.02 -w 600 {address}"));
    }
    lan.ping(REMOTE[0]);
    // The brackets keep a pattern from matching the script that has it.
    let find = |pattern: &str| {
        gateway.sh(&format!("grep -ls '{pattern}' /proc/[0-9]*/cmdline | cut -d / -f 3 | xargs || true"))
    };
    for round in 0..ROUNDS {
        let (supervisor, packets) = (find("wg0[.]conf"), find("packet-[p]rocess"));
        let rekey = "swanctl --rekey --child net >/dev/null 2>&1 &";
        fastrand::choice([Some(gateway), Some(far), None]).flatten().inspect(|guest| drop(guest.sh(rekey)));
        std::thread::sleep(Duration::from_millis(fastrand::u64(..600)));
        // The gateway's kernel forwards, and has a default route, so it would leak what is not refused meanwhile.
        let up = "sleep 1; until lanegate up /wg0.conf 2>> lanegate.log; do sleep 0.5; done";
        gateway.sh(&match round % 3 {
            0 => format!("kill -9 {supervisor}; {up}"),
            1 => format!("kill -9 {packets}; {up}"),
            _ => format!("kill -9 $(cat /var/run/charon.pid); sleep 1; {START_CHARON}"),
        });
        REMOTE.iter().for_each(|address| lan.ping(address));
        lan.exchange_file(remote, REMOTE[0], 50_000);
    }
    assert!(wiretap.finish() > ROUNDS / 2);
}
