//! `lanegate check --host`.

use crate::support::site::{Extra, INITIATING, Site};
use crate::support::variant::{Driver, Variant, on_each_driver};

on_each_driver!(a_host_that_is_ready_passes_before_and_after_up);

fn a_host_that_is_ready_passes_before_and_after_up(variant: Variant) {
    let site = Site::before_up(variant, INITIATING);
    let (check, before) = (format!("lanegate check --host {}", site.file), site.gateway.state());
    let said = site.gateway.sh(&check);
    assert!(said.starts_with("No obstacle") && said.contains(variant.architecture), "{said}");
    assert_eq!(site.gateway.state(), before);
    site.lab.up(&site.gateway, &site.link, &site.config);
    let said = site.gateway.sh(&check);
    assert!(said.starts_with("No obstacle") && said.contains("is running"), "{said}");
}

#[test]
fn every_obstacle_is_listed_at_once_and_the_cures_work() {
    let interface = "ListenTCP = 443\nMetrics = 127.0.0.1:9586\nCPUs = 1000";
    let site =
        Site::before_up(Driver::Xdp, Extra { interface, peer: "AllowedIPs = 10.7.0.0/16", ..INITIATING });
    let Site { gateway, link, lab, .. } = &site;
    let taken =
        (gateway.udp("0.0.0.0:51820"), gateway.listen("0.0.0.0:443"), gateway.listen("127.0.0.1:9586"));
    gateway.sh(&format!(
        "ip link add {link} type bridge; ip route add 10.7.0.0/16 dev lan; ip link set lan mtu 9000
         ip link add br0 up type bridge; ip link add member up master br0 type veth peer name far
         ethtool -K member gro on"
    ));
    let ports = "[Port]\nDriver = xdp\nDevice = br0\n[Port]\nDriver = xdp\nDevice = missing
                 [Port]\nDriver = dpdk\nDevice = ffff:ff:1f.7\nAddress = 10.6.0.1/24\n";
    let file = lab.write(&format!("{link}.conf"), site.config.clone() + ports);
    let before = gateway.state();
    let said = gateway.fails(&format!("lanegate check --host {file}"));
    assert_eq!(gateway.state(), before);
    let (obstacles, advice) = said.split_once("Advice:").unwrap();
    for expected in [
        &format!("a link called {link} exists"),
        "UDP port 51820",
        "TCP port 443",
        "Metrics on 127.0.0.1:9586",
        "a route to 10.7.0.0/16 on another link",
        "lan has an MTU of 9000",
        "run `ethtool -K member gro off`",
        "there is no link missing",
        "CPUs names CPU 1000",
        "ffff:ff:1f.7 is no PCI device",
    ] {
        assert!(obstacles.contains(expected), "{expected}\n{said}");
    }
    assert!(advice.contains("br0 uses generic XDP"), "{said}");

    drop(taken);
    let commands = obstacles.split("; run `").skip(1).map(|rest| rest.split('`').next().unwrap());
    commands.for_each(|command| drop(gateway.sh(command)));
    gateway.sh(&format!("ip link delete {link}; ip route delete 10.7.0.0/16; ip link set lan mtu 1500"));
    let cured = site.config.replace("CPUs = 1000", "") + "[Port]\nDriver = xdp\nDevice = br0\n";
    lab.write(&format!("{link}.conf"), &cured);
    crate::support::lab::eventually("the check passes", || {
        gateway.succeeds(&format!("lanegate check --host {file}"))
    });
    lab.up(gateway, link, &cured);

    // What the check has found also makes a running gateway unhealthy.
    gateway.sh("ethtool -K member gro on");
    gateway.await_problem(link, "run `ethtool -K member gro off`");
}

#[test]
fn a_user_without_privileges_is_told_so_among_the_rest() {
    let site = Site::before_up(Driver::Kernel, Extra { interface: "NAT = ppp0", ..INITIATING });
    let check = format!("setpriv --bounding-set=-net_admin lanegate check --host {}", site.file);
    let said = site.gateway.fails(&check);
    assert!(said.contains("NET_ADMIN") && said.contains("ppp0 does not exist"), "{said}");
    assert!(said.contains("the kernel path suits the uplink wan"), "{said}");
}
