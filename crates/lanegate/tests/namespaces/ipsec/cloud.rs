//! The how-to for a cloud's pair of tunnels, with Linux and BIRD in the place of the cloud.

use super::network::{Network, REMOTE, mirrored, write};
use crate::support::how_to::blocks;
use crate::support::lab::eventually;
use crate::support::variant::{Driver, Variant};

const CLOUD_BIRD: &str = "router id 10.50.0.1;
    protocol device {}
    protocol static { ipv4; route 10.50.0.0/16 unreachable; }
    protocol kernel { ipv4 { export where source = RTS_BGP; }; }
    template bgp site { local as 64512; hold time 6; connect delay time 1; ipv4 { import all; export where source = RTS_STATIC; }; }
    protocol bgp from site { neighbor 169.254.10.2 as 65000; }
    protocol bgp from site { neighbor 169.254.11.2 as 65000; }";

#[test]
#[ignore = "NOT RUN: needs `make test-ipsec`"]
fn bgp_moves_the_traffic_to_the_second_tunnel() {
    let network @ Network { gateway, far, lan, remote, internet, .. } =
        &Network::boot(Variant { driver: Driver::Xdp, architecture: "pipeline", threads: 2 });
    network.configure("ipsec-cloud", "");
    far.sh("ip address add 192.0.2.3/24 dev eth0
            for id in 1 2; do ip link add x$id up type xfrm if_id $id; ip address add 169.254.$((9 + id)).1/30 dev x$id; done");
    let near = blocks("ipsec-cloud", "swanctl").concat();
    let cloud =
        mirrored(&near.replace("if_id", "IF_ID")).replace("IF_ID", "if_id").replace("= trap", "= none");
    network.start(&near, &cloud);
    for (guest, config) in [(gateway, &*blocks("ipsec-cloud", "bird").concat()), (far, CLOUD_BIRD)] {
        write(guest, "bird.conf", config);
        guest.sh("bird -c /bird.conf -s /bird.ctl");
    }
    eventually("both sessions are up", || {
        gateway.sh("birdc -s /bird.ctl show protocols").matches("Established").count() == 2
    });
    let sent = || [0, 1].map(|at| network.status()["peers"][at]["tx_bytes"].as_u64().unwrap());
    let carries_file = |tunnel: usize| {
        lan.ping(REMOTE[0]);
        let before = sent();
        lan.exchange_file(remote, REMOTE[0], 100_000);
        assert!(sent()[tunnel] > before[tunnel] + 100_000);
    };
    carries_file(0);
    internet.sh("ip route add blackhole 192.0.2.2");
    carries_file(1);
}
