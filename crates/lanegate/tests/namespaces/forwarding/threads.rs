//! Several packet threads: where they run, and that traffic spread over them arrives as one thread's would.

use crate::support::hub::Hub;
use crate::support::lab::eventually;
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::traffic::receive;
use crate::support::variant::{Driver, Variant, on_each_variant};

on_each_variant!(every_flow_keeps_its_order, many_flows_find_their_way_back_through_nat);

const FLOWS: usize = 32;

fn every_flow_keeps_its_order(variant: Variant) {
    let site = Site::new(variant, Extra { interface: "RateLimit = 10gbit", ..INITIATING });
    site.host.ping("10.9.0.2");
    for (from, to, address) in
        [(&site.host, &site.remote, "10.9.0.2:7"), (&site.remote, &site.host, "10.1.0.2:7")]
    {
        let (senders, receiver) = ([(); FLOWS].map(|()| from.udp("0.0.0.0:0")), to.udp(address));
        let mut expected = [0; FLOWS];
        for round in 0..60 {
            for (flow, sender) in senders.iter().enumerate() {
                for n in 0..4 {
                    sender.send_to(&[flow as u8, 4 * round + n], address).unwrap();
                }
            }
            for _ in 0..4 * FLOWS {
                let [flow, number] = receive(&receiver).0[..] else { panic!("a datagram has changed") };
                assert_eq!(number, std::mem::replace(&mut expected[usize::from(flow)], number + 1));
            }
        }
    }
}

fn many_flows_find_their_way_back_through_nat(variant: Variant) {
    let hub = Hub::new(variant, "NAT = wan\nNATPorts = 61000-61199", "Deny = 10.0.0.0/8");
    let server = hub.internet.udp("203.0.113.9:7");
    let clients: Vec<_> = [&hub.alice, &hub.bob].repeat(FLOWS).iter().map(|it| it.udp("0.0.0.0:0")).collect();
    for _ in 0..2 {
        for (mark, client) in (0..).zip(&clients) {
            client.send_to(&[mark], "203.0.113.9:7").unwrap();
        }
        for (question, sender) in clients.iter().map(|_| receive(&server)) {
            server.send_to(&question, sender).unwrap();
        }
        assert!((0..).zip(&clients).all(|(mark, client)| receive(client).0 == [mark]));
    }
}

/// Each thread of the packet process, with the CPUs that it may run on.
fn placement(site: &Site) -> Vec<String> {
    let pid = site.gateway.processes("--packet-process")[0].as_raw_pid();
    let listed = site.gateway.sh(&format!(
        "for task in /proc/{pid}/task/*; do echo $(cat $task/comm) $(sed -n 's/^Cpus_allowed_list:/on/p' $task/status); done | sort"
    ));
    listed.lines().map(str::to_owned).collect()
}

#[test]
fn only_packet_threads_are_pinned_and_up_says_what_it_chose() {
    let site = Site::before_up(Driver::Kernel, INITIATING);
    let all = site.gateway.sh("sed -n 's/^Cpus_allowed_list:\\s*//p' /proc/self/status");
    let cpu = all.split([',', '-']).next().unwrap();
    let lines = format!("CPUs = {cpu}\nThreads = 5\n");
    site.lab.up(
        &site.gateway,
        &site.link,
        &site.config.replace(&Variant::from(Driver::Kernel).lines(), &lines),
    );
    site.host.ping("10.9.0.2");
    let said = format!("architecture pipeline (chosen for few peers): 5 packet threads, pinned to CPU {cpu}");
    assert!(site.lab.log().contains(&said));
    let expected = ["cipher 0", "cipher 1", "cipher 2", "control", "entrance", "exit", "lanegate"];
    let is_pinned = |name: &str| !["control", "lanegate"].contains(&name);
    let expected = expected.map(|it| format!("{it} on {}", if is_pinned(it) { cpu } else { &all }));
    eventually(&format!("the threads are {expected:?}"), || placement(&site) == expected);
}

#[test]
fn workers_share_their_port_with_no_other_gateway() {
    let site = Site::new(Variant { driver: Driver::Kernel, architecture: "workers", threads: 3 }, INITIATING);
    assert_eq!(site.gateway.sh("ss -4 -Huan 'sport = 51820' | wc -l"), "3");
    assert!(site.gateway.sh(&format!("ip -details link show {}", site.link)).contains("numqueues 3"));
    let second = site.lab.write(
        &format!("{}.conf", site.lab.link("s")),
        site.config.replace(".9.0.", ".8.0.").replace("fd09", "fd08"),
    );
    assert!(site.gateway.fails(&format!("lanegate up {second}")).contains("cannot listen on UDP port 51820"));
}
