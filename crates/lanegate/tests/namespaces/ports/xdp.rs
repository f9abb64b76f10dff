//! XDP ports: what goes to Lanegate and what to the kernel, and that the ports follow the kernel.

use std::net::SocketAddrV4;

use lanegate_packet::ethernet::Mac;
use rustix::process::{Signal, kill_process};

use crate::support::hub::{Hub, SERVER};
use crate::support::lab::{Host, eventually};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::traffic::{self, is_refused, receive, stays_silent};
use crate::support::variant::{Driver::Xdp, Variant};

const FILE_LEN: usize = 1 << 20;
const EVERYTHING: Extra =
    Extra { peer: "Endpoint = 198.51.100.2:51821\nAllowedIPs = 0.0.0.0/0, ::/0", ..INITIATING };

#[test]
fn the_kernel_keeps_its_services_beside_a_peer_that_owns_every_address() {
    let site = Site::new(Xdp, EVERYTHING);
    assert!(site.lab.log().contains("port wan: native XDP on wan, copy mode, 4 queues"));
    site.remote.add_addresses("lo", &["192.0.2.1/32", "2001:db8:7::1/128"]);
    site.host.ping("192.0.2.1");
    let seen = [
        site.gateway.count_arrivals("wan", "udp dport 51820"),
        site.gateway.count_arrivals("lan", "meta l4proto tcp"),
    ];
    for far in ["192.0.2.1", "2001:db8:7::1"] {
        site.host.exchange_file(&site.remote, far, FILE_LEN);
    }
    assert_eq!(seen.map(|count| count()), [0, 0]);

    for (client, addresses) in
        [(&site.host, ["10.1.0.1", "fd01::1"]), (&site.remote, ["198.51.100.1", "2001:db8::1"])]
    {
        for address in addresses {
            client.exchange_file(&site.gateway, address, FILE_LEN);
        }
    }
    site.gateway.exchange_file(&site.host, "10.1.0.2", FILE_LEN);
    // Through the tunnel, to the address of a port.
    assert_eq!(site.remote.exchange_file(&site.gateway, "10.1.0.1", FILE_LEN).to_string(), "10.9.0.2");
    // Between its links the kernel routes, if it is told to.
    site.gateway.forward();
    site.host.sh("ip address add 10.5.0.2/32 dev eth0");
    site.gateway.sh("ip route add 10.5.0.2 dev lan");
    site.remote.sh("ip route add 10.5.0.2 via 198.51.100.1");
    site.host.ping("-I 10.5.0.2 198.51.100.2");
}

#[test]
fn an_unknown_host_gets_into_no_tunnel_even_if_the_kernel_forwards() {
    let site = Site::new(Xdp, INITIATING);
    site.gateway.forward();
    site.host.ping("10.9.0.2");
    let unknown_host = site.lab.host("unknown");
    site.remote
        .sh(&format!("ip link add eth1 link eth0 netns {} type macvlan mode bridge", unknown_host.namespace));
    unknown_host.add_addresses("eth1", &["198.51.100.66/24", "10.1.0.2/32"]);
    unknown_host.sh("ip route add default via 198.51.100.1");
    // The port stays an outside one when its default routes go.
    site.gateway.sh("ip route del default; ip -6 route del default");
    unknown_host.ping("198.51.100.1");
    let (listener, sent_before) = (site.remote.udp("10.9.0.2:7000"), site.show("transfer"));
    for _ in 0..2 {
        for source in ["198.51.100.66:0", "10.1.0.2:0"] {
            unknown_host.udp(source).send_to(b"unknown", "10.9.0.2:7000").unwrap();
        }
        assert!(stays_silent(&listener));
    }
    assert_eq!(site.show("transfer"), sent_before);
}

#[test]
fn tunnel_and_nat_on_one_link_follow_its_address() {
    let hub = Hub::new(Variant { driver: Xdp, architecture: "workers", threads: 2 }, "NAT = wan", "");
    assert_eq!(hub.alice.exchange_file(&hub.internet, SERVER[0], FILE_LEN).to_string(), "198.51.100.1");
    hub.gateway.sh("ip -4 address flush dev wan; ip address add 198.51.100.77/24 dev wan; ip route add default via 198.51.100.2");
    // The gateway sends first, so Alice learns its new address. The port may follow a moment later than the kernel.
    eventually("Alice has the new address", || {
        hub.gateway.ping("10.9.0.2");
        hub.alice.sh(&format!("wg show {} endpoints", hub.lab.link("a"))).ends_with("198.51.100.77:51820")
    });
    hub.alice.time_to_resume(SERVER[0], std::time::Instant::now());
    let seen = hub.gateway.count_arrivals("wan", "meta l4proto { tcp, udp }");
    assert_eq!(hub.alice.exchange_file(&hub.internet, SERVER[0], FILE_LEN).to_string(), "198.51.100.77");
    assert_eq!(seen(), 0);
}

#[test]
fn nat_and_the_host_share_an_address() {
    let hub = Hub::before_up(Xdp, "NAT = wan\nForward = tcp 8080 10.9.0.2:80", "");
    let reserved = || hub.gateway.sh("cat /proc/sys/net/ipv4/ip_local_reserved_ports");
    hub.gateway
        .sh("echo 7,1111,2222,3333,4444,5555,6666,62000-62001 > /proc/sys/net/ipv4/ip_local_reserved_ports");
    let _in_the_way = hub.gateway.udp("0.0.0.0:63000");
    hub.up();
    assert_eq!(reserved(), "7,1111,2222,3333,4444,5555,6666,8080,61000-65535");
    assert!(hub.lab.log().contains("the host uses port 63000"));
    for server in SERVER {
        hub.alice.ping(&format!("-e 61001 {server}"));
        // Replies, their fragments and errors go to whoever asked.
        hub.gateway.ping(&format!("-e 61002 -s 3000 {server}"));
        hub.gateway.exchange_file(&hub.internet, server, FILE_LEN);
        let client = hub.gateway.udp("[::]:0");
        client.connect((server, 9)).and_then(|()| client.send(b"?")).unwrap();
        assert!(is_refused(&client));
    }
    let ssh = hub.gateway.listen("198.51.100.1:22");
    hub.internet.exchange_file_at(ssh.local_addr().unwrap(), &ssh, FILE_LEN);

    hub.reload(&hub.config.replace("NAT = wan", "NAT = wan\nNATPorts = 61500-64000"));
    assert_eq!(reserved(), "7,1111,2222,3333,4444,5555,6666,8080,61500-64000");
    hub.lab.write(
        &format!("{}.conf", hub.link),
        hub.config.replace("NAT = wan", "NAT = wan\nNATPorts = 1024-65535"),
    );
    assert!(hub.gateway.fails(&format!("lanegate reload {}", hub.link)).contains("leaves the host none"));
    hub.gateway.sh(&format!("lanegate down {}", hub.link));
    assert_eq!(reserved(), "7,1111,2222,3333,4444,5555,6666,62000-62001");
}

#[test]
fn the_kernel_reassembles_underlay_fragments() {
    crate::ports::bypass::assert_a_fragmented_underlay_works(Xdp);
}

#[test]
fn a_lower_path_mtu_reaches_every_thread() {
    let site =
        Site::before_up(Variant { driver: Xdp, architecture: "pipeline", threads: 4 }, Extra::default());
    // The remote is only a router here. Its keys move to a host behind a narrow link.
    let far = site.lab.host("far");
    site.remote.connect("eth1", &far, "eth0");
    site.remote.sh("ip link set eth1 mtu 1280; ip address add 2001:db8:5::1/64 dev eth1");
    site.remote.forward();
    far.add_addresses("eth0", &["2001:db8:5::2/64"]);
    far.sh("ip link set eth0 mtu 1280; ip route add default via 2001:db8:5::1");
    let config = std::fs::read_to_string(site.lab.path(&format!("{}.wg", site.remote_link))).unwrap();
    site.lab.wireguard_go(&far, &site.lab.link("f"), &config, &["10.9.0.2/24"]);
    far.sh(&format!("ip route add 10.1.0.0/24 dev {}", site.lab.link("f")));
    site.lab.up(&site.gateway, &site.link, &format!("{}Endpoint = [2001:db8:5::2]:51821", site.config));
    site.host.ping("10.9.0.2");
    site.host.ping("-M do -s 1392 10.9.0.2");
}

/// Sends UDP datagrams from `eth0` to the gateway's `link`. Each has VLAN tags, source and destination, and data.
fn send_frames(site: &Site, from: &Host, link: &str, frames: &[(&[u8], [&str; 2], &[u8])]) {
    let mac = mac_of(&site.gateway, link);
    let build = |(tags, addresses, data): &(&[u8], [&str; 2], &[u8])| {
        let [source, target] = addresses.map(|address| address.parse::<SocketAddrV4>().unwrap());
        let mut frame = [&mac[..], &[2, 0, 0, 0, 0, 2], tags, &[8, 0]].concat();
        let ip = etherparse::PacketBuilder::ipv4(source.ip().octets(), target.ip().octets(), 64);
        ip.udp(source.port(), target.port()).write(&mut frame, data).unwrap();
        frame
    };
    traffic::send_frames(from, "eth0", &frames.iter().map(build).collect::<Vec<_>>());
}

fn mac_of(host: &Host, link: &str) -> [u8; 6] {
    host.sh(&format!("cat /sys/class/net/{link}/address")).parse::<Mac>().unwrap().0
}

const NO_VLAN: &[u8] = &[0x81, 0, 0xa0, 0];

#[test]
fn a_vlan_frame_goes_to_the_kernel_and_a_priority_tag_is_no_vlan() {
    let site = Site::new(Xdp, INITIATING);
    site.host.ping("10.9.0.2");
    let (listener, tagged) =
        (site.remote.udp("10.9.0.2:7000"), site.gateway.count_arrivals("lan", "vlan id 100"));
    let addresses = ["10.1.0.2:1", "10.9.0.2:7000"];
    send_frames(
        &site,
        &site.host,
        "lan",
        &[(&[0x81, 0, 0, 100], addresses, b"tagged"), (NO_VLAN, addresses, b"urgent")],
    );
    assert_eq!((receive(&listener).0, tagged()), (b"urgent".to_vec(), 1));
    assert!(stays_silent(&listener));
}

#[test]
fn a_dhcp_lease_reaches_the_host_and_no_lookalike_reaches_a_tunnel() {
    let site = Site::new(Xdp, EVERYTHING);
    site.gateway.forward();
    site.host.ping("10.9.0.2");
    let (listener, leases) =
        (site.remote.udp("10.9.0.2:68"), site.gateway.count_arrivals("wan", "udp dport 68"));
    let lease = [&[2; 28][..], &mac_of(&site.gateway, "wan"), &[0; 220]].concat();
    let (addresses, twice) = (["10.1.0.2:67", "10.9.0.2:68"], NO_VLAN.repeat(2));
    send_frames(
        &site,
        &site.remote,
        "wan",
        &[(NO_VLAN, addresses, b"1"), (&twice, addresses, b"2"), (&[], addresses, &lease)],
    );
    assert!(stays_silent(&listener));
    assert_eq!(
        (leases(), site.gateway.sh("nstat -asz IpExtInCsumErrors | grep -o ' [0-9]* '")),
        (1, "0".into())
    );
}

#[test]
fn a_remote_operator_is_not_locked_out_by_a_default_route() {
    let site = Site::new(Xdp, EVERYTHING);
    site.remote.add_addresses("lo", &["192.0.2.7/32"]);
    site.gateway.sh("ip address add 198.51.100.77/24 dev wan");
    for address in ["198.51.100.1", "198.51.100.77"] {
        site.remote.ping(&format!("-I 192.0.2.7 {address}"));
    }
    assert_eq!(site.gateway.exchange_file(&site.remote, "192.0.2.7", FILE_LEN).to_string(), "10.9.0.1");
    site.lab
        .write(&format!("{}.conf", site.link), site.config.replace("ListenPort", "FwMark = 9\nListenPort"));
    site.gateway.sh(&format!("lanegate reload {}", site.link));
    site.remote.ping("-I 192.0.2.7 198.51.100.1");
}

#[test]
fn any_default_route_makes_a_port_an_outside_one() {
    let site = Site::before_up(Xdp, INITIATING);
    site.gateway.sh("ip route add default table 7 nexthop via 10.1.0.2 nexthop via 198.51.100.2");
    site.lab.up(&site.gateway, &site.link, &site.config);
    assert!(site.lab.log().contains("lan is an outside port"));
    site.gateway.ping("10.9.0.2");
    site.host.cannot_ping("10.9.0.2");
}

#[test]
fn routes_and_neighbours_are_the_kernel_s() {
    let site = Site::new(Xdp, INITIATING);
    site.remote.sh(&format!(
        "wg set {0} peer {1} allowed-ips 10.0.0.0/8; ip route add 10.7.0.0/16 dev {0}",
        site.remote_link, site.gateway_keys.public
    ));
    site.host.add_addresses("lo", &["10.7.0.1/32"]);
    site.host.ping("10.9.0.2");
    site.remote.cannot_ping("10.7.0.1");
    site.gateway.sh(
        "ip route add 10.7.0.0/16 via 10.1.0.99 metric 9; ip route add 10.7.0.0/16 via 10.1.0.2 metric 8",
    );
    eventually("the route counts", || site.remote.succeeds("ping -c 1 -W 0.3 10.7.0.1"));

    // The host sends no ARP request itself, so only Lanegate's use of the entry makes the kernel resolve it again.
    let mac = site.gateway.sh("cat /sys/class/net/lan/address");
    site.host.sh(&format!(
        "ip link set eth0 address 02:00:00:00:00:77; ip neighbour replace 10.1.0.1 lladdr {mac} dev eth0"
    ));
    site.gateway.sh("ip neighbour flush dev lan");
    site.remote.ping("10.7.0.1");
    assert!(site.gateway.sh("ip neighbour show 10.1.0.2").contains("02:00:00:00:00:77"));

    let to_fixed_neighbour = site.host.count_arrivals("eth0", "ether daddr 02:00:00:00:00:78");
    site.gateway.sh("ip neighbour replace 10.1.0.2 lladdr 02:00:00:00:00:78 dev lan");
    eventually("the fixed neighbour counts", || {
        !site.remote.succeeds("ping -c 1 -W 0.3 10.7.0.1") && to_fixed_neighbour() > 0
    });
    site.gateway.sh("ip neighbour del 10.1.0.2 dev lan; ip route add prohibit 10.7.0.1");
    site.remote.ping("10.1.0.2");
    eventually("the prohibition counts", || site.remote.is_ping_filtered("10.7.0.1"));
}

/// The test must outlast the time for which the router trusts a neighbour entry, plus the kernel's probe delay.
#[test]
fn a_neighbour_in_use_is_kept_fresh_without_a_loss() {
    let site = Site::new(Xdp, INITIATING);
    let mac = site.gateway.sh("cat /sys/class/net/lan/address");
    site.host.sh(&format!("ip neighbour replace 10.1.0.1 lladdr {mac} dev eth0"));
    site.gateway.sh("cd /proc/sys/net/ipv4/neigh/lan; echo 1 > delay_first_probe_time; echo 1000 > base_reachable_time_ms");
    site.host.ping("10.9.0.2");
    let probes = site.host.count_arrivals("eth0", "arp operation request");
    // One `ping` with a count would wait for its last reply only as long as its interval.
    site.host.sh("for _ in {1..84}; do ping -n -q -c 1 -W 10 10.9.0.2; sleep 0.5; done");
    assert!(probes() > 0);
}

#[test]
fn up_names_what_it_cannot_follow() {
    let site = Site::before_up(Xdp, EVERYTHING);
    site.gateway
        .sh("ip rule add tos 0x10 prohibit priority 77; ip route add 10.6.0.0/16 via 10.1.0.2 mtu 1300
         ip route add 10.7.0.0/16 tos 0x10 via 10.1.0.2");
    site.lab.up(&site.gateway, &site.link, &site.config);
    let log = site.lab.log();
    let said: Vec<_> =
        log.lines().filter_map(|line| line.split_once("cannot follow ")).map(|it| it.1).collect();
    let routes = ["the MTU of the route to 10.6.0.0/16", "the route to 10.7.0.0/16, which has a TOS"];
    assert_eq!(said, [&["rule 77 of `ip -4 rule`"], &routes[..]].concat());
}

#[test]
fn up_prints_the_fix_and_changes_no_link() {
    let site = Site::before_up(Xdp, INITIATING);
    let (up, links) = (format!("lanegate up {}", site.file), || site.gateway.sh("ip -details link"));
    site.gateway.sh("ip link set wan mtu 9001");
    let (before, said) = (links(), site.gateway.fails(&up));
    assert_eq!(links(), before);
    site.gateway.sh(said.split('`').nth(1).unwrap());
    site.remote.sh("ip link set eth0 mtu 9000");
    assert!(site.gateway.fails(&up).contains("on the far end, an MTU"));
    site.remote.sh(&format!("ip link set eth0 mtu 3498; ip link set {} mtu 3418", site.remote_link));
    site.gateway.sh(&up);
    site.gateway.ping("-M do -s 3390 10.9.0.2");

    let second = site.lab.write(&format!("{}.conf", site.lab.link("s")), &site.config);
    assert!(site.gateway.fails(&format!("lanegate up {second}")).contains("lan has an XDP program already"));
    site.host.ping("10.9.0.2");
}

#[test]
fn the_xdp_program_goes_with_either_process_and_the_gateway_with_its_link() {
    let site = Site::before_up(Xdp, INITIATING);
    let is_over =
        || site.gateway.processes("lanegate").is_empty() && !site.gateway.sh("ip link").contains("xdp");
    for victim in ["--packet-process", "lanegate up"] {
        site.lab.up(&site.gateway, &site.link, &site.config);
        site.host.ping("10.9.0.2");
        kill_process(site.gateway.processes(victim)[0], Signal::KILL).unwrap();
        eventually("the program is gone", is_over);
    }
    site.lab.up(&site.gateway, &site.link, &site.config);
    site.gateway.sh("ip link set lan down; ip link set lan up");
    site.host.ping("10.9.0.2");
    site.gateway.sh("ip link del lan");
    eventually("the gateway has ended", is_over);
    assert!(site.lab.log().contains("link lan is gone"));
}

#[test]
fn a_driver_without_xdp_runs_it_generically() {
    let site = Site::before_up(Xdp, INITIATING);
    site.gateway.sh("ip address flush dev lan; ip link add br0 up type bridge; ip link set lan master br0");
    site.gateway.add_addresses("br0", &["10.1.0.1/24"]);
    site.lab.up(&site.gateway, &site.link, &site.config.replace("Device = lan", "Device = br0"));
    let log = site.lab.log();
    assert!(
        log.contains("generic XDP on br0, copy mode") && log.contains("`ethtool -K LINK tso off gso off`")
    );
    site.host.sh("ethtool -K eth0 tso off gso off");
    site.host.exchange_file(&site.remote, "10.9.0.2", FILE_LEN);
}

#[test]
fn a_bridge_member_does_not_bypass_the_checks() {
    let site = Site::before_up(Xdp, INITIATING);
    site.gateway.sh("ip address flush dev lan; ip link set lan address 02:00:00:00:00:77
         ip link add br0 address 02:00:00:00:00:78 up type bridge; ip link set lan master br0");
    site.gateway.add_addresses("br0", &["10.1.0.1/24"]);
    site.gateway.forward();
    let config = site.config.replace("Device = lan", "Device = br0\nRole = outside");
    site.lab.up(&site.gateway, &site.link, &config);
    site.gateway.ping("10.9.0.2");
    site.host.sh("ip neighbour replace 10.1.0.1 lladdr 02:00:00:00:00:77 dev eth0");
    site.host.ping("10.1.0.1");
    let listener = site.remote.udp("10.9.0.2:7000");
    site.host.udp("10.1.0.2:0").send_to(b"unknown", "10.9.0.2:7000").unwrap();
    assert!(stays_silent(&listener));
}

#[test]
fn a_peer_behind_another_link_is_reached_through_the_kernel() {
    let site = Site::before_up(Xdp, INITIATING);
    site.lab.up(&site.gateway, &site.link, &site.config.replace("[Port]\nDriver = xdp\nDevice = wan\n", ""));
    site.host.exchange_file(&site.remote, "10.9.0.2", FILE_LEN);
    assert!(!site.gateway.sh("ip link show wan").contains("xdp"));
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn xdp_and_dpdk_ports_work_together() {
    let site = Site::before_up(crate::support::variant::Driver::Dpdk, INITIATING);
    site.gateway.sh("nft delete table netdev lan; ip address add 10.1.0.1/24 dev lan");
    let (start, end) = (site.config.find("[Port]").unwrap(), site.config.rfind("[Port]").unwrap());
    let config =
        format!("{}[Port]\nDriver = xdp\nDevice = lan\n{}", &site.config[..start], &site.config[end..]);
    site.lab.up(&site.gateway, &site.link, &config);
    site.host.exchange_file(&site.remote, "10.9.0.2", FILE_LEN);
}

#[test]
fn an_automatic_listen_port_is_not_one_of_the_nat_s() {
    let site = Site::before_up(Xdp, Extra { interface: "NAT = wan\nNATPorts = 40000-40999", ..INITIATING });
    site.gateway.sh("echo 40000 41000 > /proc/sys/net/ipv4/ip_local_port_range");
    site.lab.up(&site.gateway, &site.link, &site.config.replace("ListenPort = 51820\n", ""));
    assert_eq!(site.status()["listen_port"], 41000);
}
