//! Two gateways under keepalived, with the configuration that we ship. `--nocapture` shows how long traffic stops.
//!
//! ```text
//! host ── lan ──┬─ eth1  a  eth0 ─┬── wan ── three peers, 198.51.100.20 and up
//! 10.1.0.2      └─ eth1  b  eth0 ─┘          10.9.0.2 and up in the tunnel
//!          both: 10.1.0.1      198.51.100.1
//! ```

use std::time::Instant;

use rustix::process::{Signal, kill_process};

use crate::support::lab::{Host, Keys, LANEGATE, Lab, eventually};
use crate::support::traffic::BEFORE_THE_PEER_NOTICES;

fn plug(switch: &Host, bridge: &str, host: &Host, link: &str, address: &str) {
    let port = format!("p{}", address.replace('.', "").split('/').next().unwrap());
    switch.connect(&port, host, link);
    switch.sh(&format!("ip link set {port} master {bridge}"));
    host.add_addresses(link, &[address]);
    // Without checksum offload, the bridge delivers packets as a wire would.
    host.sh(&format!("ethtool -K {link} tx off"));
}

/// Renames `ethN` to `nicN`, which the kernel ignores, and gives its name and address to a persistent TAP device.
fn put_behind_host_link(host: &Host, n: u8) {
    host.sh(&format!(
        "address=$(ip -4 -brief address show eth{n} | awk '{{ print $3 }}'); ip address flush eth{n}
         echo 1 > /proc/sys/net/ipv6/conf/eth{n}/disable_ipv6; ip link set eth{n} down; ip link set eth{n} name nic{n} up
         nft 'add table netdev nic{n}; add chain netdev nic{n} c {{ type filter hook ingress device nic{n} priority 0; policy drop; }}'
         ip tuntap add eth{n} mode tap; ip address add $address dev eth{n}; ip link set eth{n} up"
    ));
}

fn start_keepalived(lab: &Lab, host: &Host, link: &str) {
    // The program under test may lie in a folder that others can write to.
    let config = include_str!("../../../../../packaging/keepalived.conf")
        .replace("/usr/bin/lanegate status wg0", &format!("{LANEGATE} status {link}"))
        .replace("enable_script_security", "");
    let (file, pid) =
        (lab.write(&format!("{link}.keepalived"), config), lab.path(link).display().to_string());
    lab.spawn(
        host,
        &format!("keepalived --dont-fork --log-console --no-syslog --vrrp -f {file} -p {pid}.1 -r {pid}.2"),
    );
}

/// `ports` go into both gateways' files, and `fail` ends the active one.
fn fail_over(ports: &str, fail: impl FnOnce(&Host)) {
    let (lab, shared) = (Lab::new(), Keys::new());
    let [switch, host, active, standby] = ["switch", "host", "a", "b"].map(|name| lab.host(name));
    switch.sh("ip link add wan up type bridge; ip link add lan up type bridge");
    plug(&switch, "lan", &host, "eth0", "10.1.0.2/24");
    host.sh("ip route add default via 10.1.0.1");
    let mut config = format!(
        "[Interface]\nPrivateKey = {}\nListenPort = 51820\nAddress = 10.9.0.1/24\nFailoverAddress = 198.51.100.1\n\
         NAT = eth0\nNATAddress = 198.51.100.1\n{ports}",
        shared.private
    );
    let [in_file, in_state, unknown] = [2, 3, 4].map(|number| {
        let (peer, keys, link) =
            (lab.host(&format!("p{number}")), Keys::new(), lab.link(&number.to_string()));
        plug(&switch, "wan", &peer, "eth0", &format!("198.51.100.2{number}/24"));
        let own = format!(
            "[Interface]\nPrivateKey = {}\nListenPort = 51821\n\
             [Peer]\nPublicKey = {}\nAllowedIPs = 10.1.0.0/24\nEndpoint = 198.51.100.1:51820\n",
            keys.private, shared.public
        );
        lab.wireguard_go(&peer, &link, &own, &[&format!("10.9.0.{number}/24")]);
        peer.sh(&format!("ip route add 10.1.0.0/24 dev {link}"));
        config += &format!("[Peer]\nPublicKey = {}\nAllowedIPs = 10.9.0.{number}\n", keys.public);
        // A standby that sent anything would take this peer away from the active gateway.
        config += if number == 2 { "Endpoint = 198.51.100.22:51821\nPersistentKeepalive = 1\n" } else { "" };
        peer
    });
    let links = [lab.link("a"), lab.link("b")];
    for ((gateway, link), number) in [&active, &standby].into_iter().zip(&links).zip([11, 12]) {
        plug(&switch, "wan", gateway, "eth0", &format!("198.51.100.{number}/24"));
        plug(&switch, "lan", gateway, "eth1", &format!("10.1.0.{number}/24"));
        if ports.contains("HostLink") {
            (0..2).for_each(|link| put_behind_host_link(gateway, link));
        }
        gateway.sh("ip route add default via 198.51.100.254 dev eth0 onlink");
        if ports.is_empty() {
            gateway.forward();
        }
        lab.up(gateway, link, &config);
        assert_eq!(gateway.status(link)["standby"], true);
        start_keepalived(&lab, gateway, link);
        eventually("the first is active", || active.status(&links[0])["standby"] == false);
    }
    [&in_file, &in_state].iter().for_each(|peer| peer.ping("10.1.0.2"));
    let saved = active.state_folder().join(format!("{}.json", links[0]));
    eventually("it is saved", || {
        std::fs::read_to_string(&saved).is_ok_and(|it| it.contains("198.51.100.23"))
    });
    std::fs::create_dir_all(standby.state_folder()).unwrap();
    std::fs::copy(saved, standby.state_folder().join(format!("{}.json", links[1]))).unwrap();
    unknown.ping("10.1.0.2");
    eventually("keepalived trusts the standby", || lab.log().matches("Entering BACKUP STATE").count() >= 2);
    let status = standby.status(&links[1]);
    assert_eq!((&status["standby"], &status["peers"][0]["tx_bytes"]), (&true.into(), &0.into()));

    let start = Instant::now();
    fail(&active);
    let gaps = std::thread::scope(|scope| {
        let waiting = [&in_file, &in_state, &unknown]
            .map(|peer| scope.spawn(move || peer.time_to_resume("10.1.0.2", start)));
        waiting.map(|thread| thread.join().unwrap())
    });
    println!("resumed after {gaps:.2?}: with the endpoint in the file, in the copied state, and unknown");
    assert!(gaps[0].max(gaps[1]) < BEFORE_THE_PEER_NOTICES);
    // A peer that had moved to the standby's own address would miss the next failover.
    for peer in [&in_file, &in_state, &unknown] {
        assert_eq!(
            peer.sh("wg show $(ip -brief link show type tun | cut -d' ' -f1) endpoints | cut -f2"),
            "198.51.100.1:51820"
        );
    }
}

#[test]
fn the_standby_takes_over_from_a_machine_that_dies() {
    fail_over("", |active| {
        active.sh("nft 'add table inet dead; add chain inet dead out { type filter hook postrouting priority 0; policy drop; }'
                   ip link set eth0 down; ip link set eth1 down");
        active.processes("").into_iter().for_each(|pid| _ = kill_process(pid, Signal::KILL));
    });
}

#[test]
fn the_standby_takes_over_from_a_killed_gateway_on_xdp() {
    let ports = "[Port]\nDriver = xdp\nDevice = eth0\n[Port]\nDriver = xdp\nDevice = eth1\n";
    fail_over(ports, |active| kill_process(active.processes("lanegate up")[0], Signal::KILL).unwrap());
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn the_standby_takes_over_from_a_killed_gateway_on_dpdk() {
    let port =
        |n| format!("[Port]\nDriver = dpdk\nDevice = net_af_packet{n},iface=nic{n}\nHostLink = eth{n}\n");
    fail_over(&(port(0) + &port(1)), |active| {
        kill_process(active.processes("lanegate up")[0], Signal::KILL).unwrap()
    });
}
