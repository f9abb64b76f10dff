//! Gateways on one host do not harm each other.

use crate::host::wg_quick::{EVERYTHING, LoneHost};
use crate::support::lab::{Keys, eventually};
use crate::support::site::{INITIATING, Site};
use crate::support::variant::Driver;

#[test]
fn one_gateways_nat_leaves_anothers_forwarding_alone() {
    for is_nat_first in [true, false] {
        let site @ Site { host, gateway, lab, .. } = &Site::before_up(Driver::Kernel, INITIATING);
        let nat =
            format!("[Interface]\nPrivateKey = {}\nAddress = 10.8.0.1/24\nNAT = lan", Keys::new().private);
        let mut gateways = [(&site.link, &site.config), (&lab.link("n"), &nat)];
        gateways.rotate_left(usize::from(is_nat_first));
        gateway.sh("sysctl net.ipv4.ip_forward=0");
        gateways.iter().for_each(|(link, config)| drop(lab.up(gateway, link, config)));
        gateway.sh("sysctl net.ipv4.ip_forward=1");
        host.ping("10.9.0.2");
        // The host still is no router between its other links.
        site.remote.sh("ip route replace 10.1.0.0/24 via 198.51.100.1");
        host.cannot_ping("198.51.100.2");
        site.remote.sh(&format!("ip route replace 10.1.0.0/24 dev {}", site.remote_link));

        gateway.sh(&format!("lanegate down {}", lab.link("n")));
        host.ping("10.9.0.2");
    }
}

#[test]
fn each_of_two_full_tunnels_keeps_its_own_rules() {
    let lone @ LoneHost { host, lab, .. } = &LoneHost::new();
    let (rules, second) = (|| host.sh("ip rule"), lab.link("b"));
    lone.up("", EVERYTHING);
    lab.up(
        host,
        &second,
        &format!(
            "[Interface]\nPrivateKey = {}\n[Peer]\nPublicKey = {}\n{EVERYTHING}",
            Keys::new().private,
            Keys::new().public
        ),
    );
    let both = rules();
    host.sh("ip rule delete priority 32764; ip rule delete priority 32763");
    eventually("both are back in their places", || rules() == both);

    lone.down();
    let is_kept = |rule: &&str| !rule.starts_with("32764") && !rule.starts_with("32765");
    assert_eq!(rules().lines().collect::<Vec<_>>(), both.lines().filter(is_kept).collect::<Vec<_>>());
    host.sh(&format!("lanegate status {second}"));
}
