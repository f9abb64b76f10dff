//! Upgrades in a row lose no ping, break no connection, cause no handshake and leak nothing.

use std::time::{Duration, Instant};

use crate::support::bird::Bird;
use crate::support::hub::{Hub, SERVER};
use crate::support::lab::{eventually, process_status};
use crate::support::variant::{Driver, Variant, on_each_variant};

on_each_variant!(a_few_upgrades);

fn a_few_upgrades(variant: Variant) {
    upgrade_under_load(&Hub::new(variant, "NAT = wan", ""), variant.driver, 3);
}

/// The supervisor's and the packet process's descriptors and memory in KiB.
fn resources(hub: &Hub) -> [[usize; 2]; 2] {
    ["lanegate up ", "--packet-process"].map(|text| {
        let [pid] = hub.gateway.processes(text)[..] else { panic!("`{text}` does not run just once") };
        // Inspections of the host come and go with their sockets.
        let count = |_| {
            std::thread::sleep(Duration::from_millis(50));
            std::fs::read_dir(format!("/proc/{}/fd", pid.as_raw_pid())).unwrap().count()
        };
        let memory = process_status(pid, "RssAnon").trim().trim_end_matches(" kB").parse().unwrap();
        [(0..10).map(count).min().unwrap(), memory]
    })
}

fn upgrade_under_load(hub: &Hub, driver: Driver, count: usize) {
    let Hub { gateway, internet, alice, link, .. } = hub;
    // wireguard-go repeats its initiation after 5 s if the response has overtaken the start of its timer.
    let has_settled =
        format!("wg show {link} latest-handshakes | awk -v now=$(date +%s) 'now - $2 < 7 {{ exit 1 }}'");
    eventually("the first handshakes are over", || {
        std::thread::sleep(Duration::from_millis(500));
        gateway.succeeds(&has_settled)
    });
    let handshakes = internet.count_arrivals("eth0", "udp sport 51820 @th,64,8 { 1, 2 }");
    let (index, started) = (gateway.sh(&format!("cat /sys/class/net/{link}/ifindex")), Instant::now());
    let (mut longest_pause, mut after_first) = (0f64, None);
    let pings = alice.download_during(internet, SERVER[0], || {
        alice.ping_during(SERVER[0], Duration::from_millis(1), || {
            for _ in 0..count {
                let said = gateway.sh(&format!("lanegate upgrade {link} 2>&1"));
                let pause = said.split_once("pause of ").and_then(|(_, rest)| rest.strip_suffix(" ms"));
                longest_pause = longest_pause.max(pause.expect(&said).parse().unwrap());
                after_first.get_or_insert_with(|| resources(hub));
            }
        })
    });
    println!(
        "{} pings lost of {}, with gaps of up to {:?} and pauses of up to {longest_pause} ms",
        pings.lost, pings.sent, pings.longest_gap
    );
    assert!(pings.sent > 100 && (pings.lost == 0 || driver == Driver::Dpdk), "{pings:?}");
    // Each of the two clients renews its session every two minutes.
    assert!(
        handshakes() as u64 <= 2 * ((started.elapsed().as_secs() + 30) / 120),
        "{} handshakes",
        handshakes()
    );
    assert_eq!(gateway.sh(&format!("cat /sys/class/net/{link}/ifindex")), index);
    let first = after_first.unwrap();
    eventually("no descriptor has leaked", || {
        resources(hub).into_iter().zip(first).all(
            |([descriptors, memory], [first_descriptors, first_memory])| {
                println!(
                    "descriptors {first_descriptors} -> {descriptors}, memory {first_memory} -> {memory} KiB"
                );
                assert!(memory < first_memory + 4096);
                descriptors <= first_descriptors
            },
        )
    });
    eventually("no frame is left in use", || gateway.status(link)["frames_in_use"] == 0);
}

fn bird_config(own: &str, other: &str) -> String {
    format!(
        "router id {own};\nlog stderr all;\ndebug protocols {{ states, events }};\nprotocol device {{}}\n\
         protocol bfd {{ interface \"*\" {{ interval 100 ms; multiplier 3; }}; }}\n\
         protocol bgp neighbour {{ local {own} as 65000; neighbor {other} as 65000; direct; bfd on;\n\
           connect delay time 1; ipv4 {{ import none; export none; }}; }}\n"
    )
}

#[test]
#[ignore = "NOT RUN: needs `make test-upgrades`"]
fn a_hundred_upgrades_keep_a_bgp_session_with_bfd() {
    for driver in [Driver::Kernel, Driver::Xdp] {
        for (architecture, threads) in [("single", 1), ("workers", 3), ("pipeline", 4)] {
            println!("{driver:?}, {architecture}");
            let hub = Hub::new(Variant { driver, architecture, threads }, "NAT = wan", "");
            let link = hub.lab.link("b");
            hub.bob.sh(&format!(
                "ip address flush dev {link} to 10.9.0.3; ip address add 10.9.0.3/24 dev {link}"
            ));
            let birds = [(&hub.gateway, "10.9.0.1", "10.9.0.3"), (&hub.bob, "10.9.0.3", "10.9.0.1")]
                .map(|(host, own, other)| Bird::start(&hub.lab, host, &bird_config(own, other)));
            let sessions = || {
                birds.each_ref().map(|it| it.ask("show protocols neighbour") + &it.ask("show bfd sessions"))
            };
            let is_up =
                |it: &String| it.contains("Established") && it.contains(" Up ") && it.contains("0.300");
            eventually("BGP and BFD are up", || sessions().iter().all(is_up));
            let changes = || {
                hub.lab.log().matches("changed state").count()
                    + hub.lab.log().matches("State changed").count()
            };
            let before = changes();
            assert!(before > 0, "BIRD logs its sessions' changes");
            upgrade_under_load(&hub, driver, 100);
            assert!(sessions().iter().all(is_up) && changes() == before);
        }
    }
}
