//! A gateway with only IPsec tunnels, for which there is no SA. The test plays the IKE daemon's part with `ip xfrm`.

use crate::support::health::Drops;
use crate::support::lab::{Lab, eventually, while_stopped};
use crate::support::traffic::{receive, stays_silent};
use crate::support::variant::{Driver, Variant};

const TUNNEL: &str = "[IPsec]\nName = partner\nInterfaceId = 42\nAllowedIPs = 10.50.0.0/16\n";
/// The second is fragmented. DPDK's driver for packet sockets lets the kernel reassemble it, into at most 2 KiB.
const LENGTHS: [usize; 2] = [100, 1800];

fn nothing_leaves_and_ike_reaches_the_host(variant: Variant) {
    let lab = Lab::new();
    let ([lan, gateway, far], link) = (["lan", "gateway", "far"].map(|name| lab.host(name)), lab.link("g"));
    let ports = [("wan", "198.51.100.1/24", &far), ("lan", "10.1.0.1/24", &lan)]
        .map(|(name, address, host)| variant.attach_mirrored(&gateway, name, address, host, "eth9"));
    far.add_addresses("eth9", &["198.51.100.2/24", "10.50.0.2/32"]);
    lan.add_addresses("eth9", &["10.1.0.2/24"]);
    lan.sh("ip route add default via 10.1.0.1");
    let base = format!(
        "{}[Interface]\n{}PostUp = ip route add default via 198.51.100.2\n",
        ports.concat(),
        variant.lines()
    );
    lab.up(&gateway, &link, &format!("{base}{TUNNEL}"));
    gateway.forward();
    let status = || gateway.status(&link);
    let await_diagnosis =
        |words: &str| eventually(words, || status()["peers"][0]["diagnosis"].to_string().contains(words));
    assert!(!lab.log().contains("PrivateKey") && status()["healthy"] == true);
    assert!(gateway.sh(&format!("ip link show {link}")).contains("mtu 1400"));
    assert_eq!(gateway.sh(&format!("wg show {link} peers")), "");
    await_diagnosis("has installed nothing with the interface id 42");

    let in_the_clear = far.count_arrivals("eth9", "ip daddr 10.50.0.2");
    let policy = |direction: &str, [from, to]: [&str; 2], [near, far]: [&str; 2]| {
        let template = format!("tmpl src {near} dst {far} proto esp mode tunnel reqid 7");
        gateway.sh(&format!("ip xfrm policy add src {from} dst {to} dir {direction} if_id 42 {template}"));
    };
    policy("out", ["10.1.0.0/16", "10.50.0.0/24"], ["198.51.100.1", "198.51.100.2"]);
    await_diagnosis("only one direction");
    policy("in", ["10.50.0.0/24", "10.1.0.0/16"], ["198.51.100.2", "198.51.100.1"]);
    gateway.sh(&format!("lanegate upgrade {link}"));
    await_diagnosis("it has no SA");
    lab.spawn(&gateway, "stdbuf -oL ip xfrm monitor acquire");
    eventually("the daemon is asked for an SA", || {
        lan.cannot_ping("10.50.0.2");
        lab.log().contains("policy src 10.1.0.0/16 dst 10.50.0.0/24")
    });
    lan.cannot_ping("10.50.1.2");
    Drops(&gateway, &link).await_exactly("outside_selectors", 2);
    let drops = &status()["peers"][0]["drops"];
    assert!(
        drops["no_sa"].as_u64() >= Some(2) && drops["outside_selectors"] == 2 && in_the_clear() == 0,
        "{drops}"
    );

    // IKE and keepalives are the daemon's, also in fragments. ESP is not.
    let (daemon, peer) = (gateway.udp("198.51.100.1:4500"), far.udp("198.51.100.2:4500"));
    let send = |payload: &[u8]| peer.send_to(payload, "198.51.100.1:4500").unwrap();
    for len in LENGTHS {
        send(&vec![0xc1; len]);
        for payload in [vec![0; len], vec![0xff]] {
            send(&payload);
            assert_eq!(receive(&daemon).0, payload);
        }
    }
    far.enter(|| {
        let socket =
            socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::RAW, Some(50.into())).unwrap();
        let to = "198.51.100.1:0".parse::<std::net::SocketAddr>().unwrap().into();
        LENGTHS.into_iter().for_each(|len| _ = socket.send_to(&vec![0xc1; len], &to).unwrap());
    });
    eventually("the unknown SPIs are counted", || status()["drops"]["unknown_session"] == 4);
    assert!(stays_silent(&daemon));

    let reload =
        |config: &str| gateway.sh(&format!("lanegate reload {}", lab.write(&format!("{link}.conf"), config)));
    reload(&base);
    send(&[0xc1; 100]);
    assert_eq!(receive(&daemon).0, [0xc1; 100]);
    assert!(
        status()["peers"][0].is_null() && gateway.sh(&format!("ip link show {link}")).contains("mtu 1420")
    );
    reload(&format!("{base}{TUNNEL}"));
    await_diagnosis("it has no SA");
    gateway.sh("ip xfrm policy delete src 10.50.0.0/24 dst 10.1.0.0/16 dir in if_id 42");
    await_diagnosis("only one direction");
    gateway.sh("ip xfrm policy flush");
    await_diagnosis("has installed nothing");
}

#[test]
fn on_xdp() {
    nothing_leaves_and_ike_reaches_the_host(Variant {
        driver: Driver::Xdp,
        architecture: "workers",
        threads: 3,
    });
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn on_dpdk() {
    nothing_leaves_and_ike_reaches_the_host(Variant {
        driver: Driver::Dpdk,
        architecture: "pipeline",
        threads: 4,
    });
}

#[test]
fn the_policies_of_many_tunnels_are_found_although_their_events_are_lost() {
    const TUNNELS: usize = 2000;
    let lab = Lab::new();
    let ([gateway, far], link) = (["gateway", "far"].map(|name| lab.host(name)), lab.link("g"));
    let port =
        Variant::from(Driver::Xdp).attach(&gateway, "wan", &["198.51.100.1/24"], &["198.51.100.2"], &far);
    let network = |id: usize| format!("10.{}.{}.0/24", 50 + id / 256, id % 256);
    let section = |id| format!("[IPsec]\nInterfaceId = {id}\nAllowedIPs = {}\n", network(id));
    lab.up(&gateway, &link, &(port + &(1..=TUNNELS).map(section).collect::<String>()));

    let policies = |id| {
        let ends = [("10.1.0.0/16".into(), "198.51.100.1"), (network(id), "198.51.100.2")];
        let policy = |direction, (from, near): &(String, _), (to, far): &(String, _)| {
            format!(
                "xfrm policy update src {from} dst {to} dir {direction} if_id {id} \
                 tmpl src {near} dst {far} proto esp mode tunnel reqid {id}\n"
            )
        };
        policy("out", &ends[0], &ends[1]) + &policy("in", &ends[1], &ends[0])
    };
    // The first tunnel's events fill the socket. So those of the others are lost, and so is its own deletion.
    lab.write("storm", policies(1).repeat(5000));
    lab.write("others", (2..=TUNNELS).map(policies).collect::<String>());
    while_stopped(gateway.processes("lanegate up")[0], || {
        const XFRM_SOCKET_HAS_DROPS: &str = "awk '$2 == 6 && $9 > 0' /proc/net/netlink | grep -q .";
        eventually("the socket is full", || {
            gateway.succeeds(&format!("ip -batch storm; {XFRM_SOCKET_HAS_DROPS}"))
        });
        gateway.sh("ip xfrm policy deleteall; ip -batch others");
    });
    eventually("each tunnel has its policies, but for the first", || {
        let status = gateway.status(&link);
        let says = |at: usize, words| status["peers"][at]["diagnosis"].to_string().contains(words);
        says(0, "has installed nothing") && (1..TUNNELS).all(|at| says(at, "it has no SA"))
    });
}
