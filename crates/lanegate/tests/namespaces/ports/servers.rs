//! Guests that are built like servers: eight CPUs on two NUMA nodes, NICs with several queues, bonds and VLANs.

use crate::support::guest::{Guest, Kernel, Machine, Model, Nic};
use crate::support::guest_site::{GuestSite, UP};
use crate::support::lab::Lab;

const CHECK: &str = "lanegate check --host /wg0.conf";
const OUTSIDE: &str = "198.51.100.1";

/// The ports' NICs are on node 1, and have four queues.
fn server(kernel: Kernel) -> GuestSite {
    let on_node_1 = |link, bus| Nic { bus, queues: 4, ..Nic::new(link, Model::Virtio, "00.0") };
    let nics = [on_node_1("lan", 129), on_node_1("wan", 130), Nic::new("spare", Model::Virtio, "10.0")];
    let site = GuestSite::boot(nics, Machine { cpus: 8, has_two_nodes: true, kernel, ..Machine::default() });
    let release = site.guest.sh("uname -r");
    assert!(release.starts_with(if kernel == Kernel::Usual { "6.1." } else { "6.12." }), "{release}");
    site
}

/// Runs the gateway with these lines in `[Interface]`. Returns what `up` has printed, and each thread's CPUs.
fn carry_traffic(site: &GuestSite, lines: &str) -> (String, String) {
    let guest = &site.guest;
    guest.sh(&format!("cp wg0.conf plain; printf '[Interface]\\n{lines}\\n' >> wg0.conf"));
    let said = guest.sh(UP);
    site.assert_carries_traffic(OUTSIDE);
    let cpus =
        guest.sh("for name in $(grep -lE '^(packets|cipher|entrance|exit)' /proc/[0-9]*/task/*/comm); do
           awk '/Cpus_allowed_list/ { print $2 }' ${name%comm}status
         done | sort | xargs");
    guest.sh("lanegate status wg0; lanegate down wg0; mv plain wg0.conf");
    (said, cpus)
}

fn run_workers_and_a_pipeline(site: &GuestSite) {
    let (said, cpus) = carry_traffic(site, "Architecture = workers\\nThreads = 4");
    assert_eq!((said.matches(", 4 queues").count(), &*cpus), (2, "4-7 4-7 4-7 4-7"), "{said}");
    let (said, cpus) = carry_traffic(site, "Architecture = pipeline\\nCPUs = 0-7");
    assert!(said.contains("the near ones are 4,5,6,7"), "{said}");
    assert_eq!(cpus, "0 1 2 3 4 5 6 7");
}

fn dpdk_on_node_1(kernel: Kernel) {
    let site = server(kernel);
    // These threads need the most memory.
    let advice = site.guest.fails(&format!(
        "cp wg0.conf plain; printf '[Interface]\\nArchitecture = workers\\nThreads = 4\\n' >> wg0.conf
         trap 'mv plain wg0.conf' EXIT; {CHECK}"
    ));
    assert!(advice.contains("on NUMA node 1") && !advice.contains("node 0"), "{advice}");
    assert!(advice.contains("add `CPUs = 4,5,6,7`"), "{advice}");
    site.follow(&advice);
    run_workers_and_a_pipeline(&site);
}

fn xdp_on_node_1_and_on_a_bond_and_a_vlan(kernel: Kernel) {
    let site = server(kernel);
    let guest = &site.guest;
    let [lan, wan] = [0, 1].map(|at| guest.link_of(&site.nics[at]));
    site.use_xdp(&lan, &wan);
    run_workers_and_a_pipeline(&site);

    // The hosts around the guest send no tags, so a bridge in the guest plays the switch that adds them.
    guest.sh(&format!(
        "modprobe --all bonding 8021q bridge veth
         for link in {lan} {wan}; do ip address flush dev $link; ip link set $link down; done
         ip link add inside type bond mode active-backup; ip link set {lan} master inside
         ip link add switch up type bridge; ip link set {wan} master switch up
         ip link add downlink up type veth peer name trunk; ip link set trunk up
         ip link add tagged up link downlink master switch type vlan id 100
         ip link add outside link trunk type vlan id 100; ethtool -K downlink txvlan off
         ethtool -K trunk gro on; sed -i '/^.Port/,/^Device/d' wg0.conf"
    ));
    site.use_xdp("inside", "outside");
    let obstacles = guest.fails(CHECK);
    for link in [&lan, "trunk"] {
        let cure = format!("ethtool -K {link} gro off");
        assert!(obstacles.contains(&cure), "{obstacles}");
        guest.sh(&cure);
    }
    // The link beneath the VLAN is a port too, and comes later in the file.
    guest.sh("printf '[Port]\\nDriver = xdp\\nDevice = trunk\\n' >> wg0.conf; ethtool -K trunk rxvlan off");
    site.host.sh("ip neighbour flush all");
    site.remote.sh("ip neighbour flush all");
    let (said, _) = carry_traffic(&site, "Architecture = workers\\nThreads = 4");
    for port in ["generic XDP on inside, copy mode, 16 queues", "generic XDP on outside, copy mode, 1 queue"]
    {
        assert!(said.contains(port), "{said}");
    }
}

macro_rules! on_each_kernel {
    ($($test:ident),*) => {$(
        mod $test {
            #[test]
            #[ignore = "NOT RUN: needs `make test-servers`"]
            fn linux_6_1() {
                super::$test(super::Kernel::Usual);
            }

            #[test]
            #[ignore = "NOT RUN: needs `make test-servers`"]
            fn linux_6_12() {
                super::$test(super::Kernel::Linux6_12);
            }
        }
    )*};
}

on_each_kernel!(dpdk_on_node_1, xdp_on_node_1_and_on_a_bond_and_a_vlan);

#[test]
#[ignore = "NOT RUN: needs `make test-servers`"]
fn the_how_to_measures_one_guest_from_another() {
    let page = include_str!("../../../../../docs/how-to/measure.md");
    let scripts: Vec<_> =
        page.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
    let lab = Lab::new();
    let hosts = ["gateway", "load"].map(|name| lab.host(name));
    let nics = [Nic::new("inside", Model::Virtio, "10.0"), Nic::new("outside", Model::Virtio, "11.0")];
    nics.iter().for_each(|nic| hosts[0].connect(nic.link, &hosts[1], nic.link));
    let machine = Machine { nics: &nics, has_lanegate: true, has_bench: true, ..Machine::default() };
    let [gateway, load] = hosts.each_ref().map(|host| Guest::boot(&lab, host, &machine));
    let links =
        |guest: &Guest| format!("INSIDE={} OUTSIDE={}", guest.link_of(&nics[0]), guest.link_of(&nics[1]));
    // QEMU gives every guest the same MAC addresses.
    load.sh(&format!(
        "{}; ip link set $INSIDE address 02:00:00:00:00:01; ip link set $OUTSIDE address 02:00:00:00:00:02",
        links(&load)
    ));

    let said = gateway.sh(&format!("{}\n{}", links(&gateway), scripts[0]));
    let macs: Vec<_> = said.lines().skip(said.lines().count() - 2).collect();
    let table = load.sh(&format!("{} MACS='{}'\n{}", links(&load), macs.join(" "), scripts[1]));
    println!("{table}");
    assert_eq!(table.lines().filter(|line| line.trim_start().starts_with("external")).count(), 2, "{table}");
    load.sh("grep -q 'The external gateway carried' report.html");
}
