//! What the status says of a peer beyond its handshake: its drops, and why its traffic does not flow.

use serde_json::{Value, json};

use super::metrics::{SCRAPE, ask};
use crate::support::lab::{Keys, Lab, eventually};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::variant::{Driver, Variant, on_each_driver};

on_each_driver!(drops_are_told_for_each_peer, packets_that_get_no_reply_are_named);

const BERLIN: Extra = Extra { peer: "Endpoint = 198.51.100.2:51821\nName = berlin", ..INITIATING };

/// The text of `status --peer berlin`, which must exit with 0.
fn about_berlin(site: &Site) -> String {
    site.gateway.sh(&format!("lanegate status {} --peer berlin", site.link))
}

fn drops_are_told_for_each_peer(variant: Variant) {
    let site = Site::before_up(variant, Extra { interface: "Metrics = 127.0.0.1:9586", ..BERLIN });
    let Site { host, gateway, remote, link, .. } = &site;
    let paris = Keys::new().public;
    let other = format!("[Peer]\nName = paris\nPublicKey = {paris}\nAllowedIPs = 10.9.0.3\n");
    site.lab.up(gateway, link, &(site.config.clone() + &other));
    host.ping("10.9.0.2");
    remote.add_addresses(&site.remote_link, &["10.9.0.77/32"]);
    for (from, address, to, count) in
        [(remote, "10.9.0.77:0", "10.1.0.2:9", 5), (host, "10.1.0.2:0", "10.9.0.3:9", 3)]
    {
        (0..count).for_each(|_| _ = from.udp(address).send_to(b"lost", to).unwrap());
    }
    let drops = || -> Value {
        site.status()["peers"].as_array().unwrap().iter().map(|it| it["drops"].clone()).collect()
    };
    eventually("each peer has its own", || drops() == json!([{"source_not_allowed": 5}, {"no_endpoint": 3}]));

    let text = about_berlin(&site);
    assert!(text.contains("it sends from 10.9.0.77, which is not in its AllowedIPs"), "{text}");
    assert!(text.contains("berlin  source_not_allowed  5") && !text.contains("paris"), "{text}");
    let page = ask(gateway, "127.0.0.1:9586", SCRAPE);
    let series: Vec<_> =
        page.lines().filter_map(|it| it.strip_prefix("lanegate_peer_dropped_packets_total")).collect();
    let expected = [
        format!(
            r#"{{peer="berlin",public_key="{}",reason="source_not_allowed"}} 5"#,
            site.remote_keys.public
        ),
        format!(r#"{{peer="paris",public_key="{paris}",reason="no_endpoint"}} 3"#),
    ];
    assert_eq!(series, expected);

    gateway.sh(&format!("wg set {link} peer {} allowed-ips 10.9.0.2,10.9.0.77", site.remote_keys.public));
    assert!(!about_berlin(&site).contains("it sends from"));
    // The new peer gets the tunnel identifier of the old one, whose last drop may not have been collected yet.
    host.udp("10.1.0.2:0").send_to(b"lost", "10.9.0.3:9").unwrap();
    gateway.sh(&format!("wg set {link} peer {paris} remove peer {}", Keys::new().public));
    assert_eq!(drops(), json!([{"source_not_allowed": 5}, {}]));
}

fn packets_that_get_no_reply_are_named(variant: Variant) {
    let site = Site::new(variant, BERLIN);
    let Site { host, remote, lab, .. } = &site;
    host.ping("10.9.0.2");
    assert_eq!(
        site.gateway.status(&format!("{} --peer berlin", site.link))["peers"][0]["findings"],
        json!([])
    );

    host.sh("ip -4 route delete default");
    lab.spawn(remote, "ping -q -i 0.1 -w 90 10.1.0.2");
    eventually("it is named", || about_berlin(&site).contains("its packets go out, but none return"));
    assert_eq!(site.status()["healthy"], true);
    host.sh("ip route add default via 10.1.0.1");
    eventually("it is cured", || site.status()["peers"][0]["findings"] == json!([]));
}

#[test]
fn a_peer_that_returns_no_packet_is_named() {
    let site = Site::new(Driver::Kernel, BERLIN);
    site.host.ping("10.9.0.2");
    site.remote.sh("echo 1 > /proc/sys/net/ipv4/icmp_echo_ignore_all");
    site.lab.spawn(&site.host, "ping -q -i 0.1 -w 60 10.9.0.2");
    eventually("it is named", || about_berlin(&site).contains("our packets go to it, but none return"));
}

#[test]
fn forwarding_that_is_off_is_named() {
    let site = Site::new(Driver::Kernel, BERLIN);
    site.host.ping("10.9.0.2");
    for (file, named, other) in
        [("ipv4/ip_forward", "IPv4", "IPv6"), ("ipv6/conf/all/forwarding", "IPv6", "IPv4")]
    {
        site.gateway.sh(&format!("echo 0 > /proc/sys/net/{file}"));
        let text = about_berlin(&site);
        assert!(text.contains(&format!("{named} forwarding is off")) && !text.contains(other), "{text}");
        site.gateway.forward();
    }

    // The whole gateway's status names it only for a peer whose packets get no reply.
    site.gateway.sh("echo 0 > /proc/sys/net/ipv4/ip_forward");
    assert_eq!(site.status()["peers"][0]["findings"], json!([]));
    site.lab.spawn(&site.remote, "ping -q -i 0.1 -w 60 10.1.0.2");
    let command = format!("lanegate status {}", site.link);
    eventually("it is named", || site.gateway.sh(&command).contains("IPv4 forwarding is off"));
}

#[test]
fn allowed_ips_that_cover_the_endpoint_are_named_as_a_loop() {
    let lab = Lab::new();
    let (host, router, link) = (lab.host("a"), lab.host("b"), lab.link("g"));
    host.connect("eth0", &router, "eth0");
    host.add_addresses("eth0", &["192.0.2.2/24"]);
    host.sh("ip route add default via 192.0.2.1");
    let config = format!(
        "[Interface]\nPrivateKey = {}\nAddress = 10.9.0.2/24\n[Peer]\nName = server\nPublicKey = {}\n\
         Endpoint = 203.0.113.9:51820\nAllowedIPs = 0.0.0.0/1, 128.0.0.0/1\nPersistentKeepalive = 1\n",
        Keys::new().private,
        Keys::new().public
    );
    const LOOP: &str = "a routing loop: its AllowedIPs cover its endpoint 203.0.113.9";
    lab.up(&host, &link, &config);
    assert!(lab.log().contains(LOOP));
    assert!(host.fails(&format!("lanegate status {link} --peer server")).contains(LOOP));
    assert!(host.sh(&format!("lanegate reload {link} 2>&1")).contains(LOOP));
    eventually("the failing handshakes are logged", || lab.log().matches(LOOP).count() == 2);
    assert!(!lab.log().contains("PublicKey"));
    let status = host.status(&link);
    assert!(
        status["healthy"] == true && status["peers"][0]["drops"]["routing_loop"].as_u64() > Some(0),
        "{status}"
    );

    // The loop's recent drops must not hide the fault that follows it.
    host.sh("ip route add unreachable 203.0.113.9");
    assert!(
        host.fails(&format!("lanegate status {link} --peer server")).contains("no route to its endpoint")
    );

    host.sh("ip route replace 203.0.113.9 via 192.0.2.1");
    assert_eq!(host.sh(&format!("lanegate reload {link} 2>&1")), "");
}

#[test]
fn a_peer_that_leaves_is_not_suspected_of_a_wrong_key() {
    let site = Site::new(
        Driver::Kernel,
        Extra { peer: &format!("{}\nPersistentKeepalive = 1", BERLIN.peer), ..BERLIN },
    );
    let Site { gateway, link, lab, .. } = &site;
    site.host.ping("10.9.0.2");
    site.remote.sh(&format!("ip link delete {}", site.remote_link));
    eventually("the remote has ended", || site.remote.processes("wireguard-go").is_empty());
    // This ends the session, which spares the test the 15 s that the gateway would wait for a reply.
    gateway.sh(&format!("ip link set {link} down; wg show {link}; ip link set {link} up"));
    const SILENT: &str = "it went silent at 198.51.100.2:51821";
    eventually("it is logged", || lab.log().contains(SILENT));
    assert!(!lab.log().lines().any(|line| line.contains("warning") && line.contains("berlin")));
    let text = gateway.fails(&format!("lanegate status {link} --peer berlin"));
    assert!(text.contains(SILENT) && !text.contains("PublicKey"), "{text}");

    // Once our own key has changed, a wrong key is the likely cause again.
    gateway.sh(&format!("wg set {link} private-key <(echo {})", Keys::new().private));
    assert!(gateway.fails(&format!("lanegate status {link} --peer berlin")).contains("wrong PublicKey"));
}
