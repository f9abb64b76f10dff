//! Wherever a reload fails, `wg show`, the packets and the error message agree on whether it was applied.

use std::collections::HashSet;

use rustix::process::{Resource, Rlimit, Signal, kill_process, prlimit};

use crate::support::lab::eventually;
use crate::support::site::{INITIATING, Site};
use crate::support::variant::Driver;

/// Each try leaves the supervisor one more descriptor than the last, so the reload fails at one step after another.
#[test]
fn a_peer_is_served_exactly_if_it_is_listed() {
    let site = Site::before_up(Driver::Kernel, INITIATING);
    let (gateway, link) = (&site.gateway, &site.link);
    let without_peer =
        format!("{}Relay = on\nListenTCP = 443\n", site.config.split("[Peer]").next().unwrap());
    let is_served = |seconds: f32| gateway.succeeds(&format!("ping -n -c 1 -W {seconds} 10.9.0.2"));
    let mut late_failures = 0;
    for spare in 2..40 {
        site.lab.up(gateway, link, &site.config);
        eventually("the peer is served", || is_served(1.0));
        let supervisor = site.supervisor();
        let open = gateway.sh(&format!("ls /proc/{}/fd", supervisor.as_raw_pid()));
        let open: HashSet<u64> = open.lines().map(|number| number.parse().unwrap()).collect();
        let limit = (0..).filter(|number| !open.contains(number)).nth(spare);
        prlimit(Some(supervisor), Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
        let output = gateway
            .run(&format!("lanegate reload {}", site.lab.write(&format!("{link}.conf"), &without_peer)));

        let said = String::from_utf8_lossy(&output.stderr);
        if gateway.sh(&format!("wg show {link} peers")).is_empty() {
            assert!(!is_served(0.2), "{said}");
            if output.status.success() {
                return assert_ne!(late_failures, 0, "no reload has failed after it had removed the peer");
            }
            assert!(said.contains("runs on with the new file"), "{said}");
            late_failures += 1;
        } else {
            assert!(!output.status.success() && !said.contains("with the new file"), "{said}");
            eventually("the peer is still served", || is_served(1.0));
        }
        // A limit that was lowered cannot always be raised again, so each try has a new gateway.
        kill_process(supervisor, Signal::KILL).unwrap();
    }
    panic!("no reload has succeeded");
}
