//! The keys for relay, NAT, policy, VLANs, TCP, metrics and failover.

use super::*;

const PORT: &str =
    "[Port]\nName = wan\nDriver = dpdk\nDevice = 03:00.0\nAddress = 198.51.100.2/24\nGateway = 198.51.100.1";

#[test]
fn every_key_has_one_canonical_form_and_is_stripped() {
    let own = "relay=ON\nnat = wan\nNATAddress = 198.51.100.8/29, 2001:db8::8\nNATPorts = 61000 - 65535\n\
               Forward = TCP 8080 10.9.0.2:80\nForward = udp 53 [fd09::2]:53\nDeny = 10.0.0.0/8, fd00::/8 icmp\n\
               RateLimit = 2.5 Gbit/s\nListenTCP = 443";
    let lines = "Endpoint = TCP://Vpn.example:443\nPermit = 10.1.0.0/24 tcp 22, 8000-8099\nPermit = 10.1.1.1";
    let file = format!("{}{PORT}\nVLAN = 100\n{}", interface(own), peer(lines));
    let canonical = render(&read(&file), Secrets::Shown);
    for expected in [
        "Relay = on\nNAT = wan\nNATAddress = 198.51.100.8/29, 2001:db8::8/128\nNATPorts = 61000-65535\n\
         Forward = tcp 8080 10.9.0.2:80\nForward = udp 53 [fd09::2]:53\nDeny = 10.0.0.0/8 icmp\nDeny = fd00::/8 icmp\n\
         RateLimit = 2500mbit\nListenTCP = 443\n",
        "VLAN = 100\n",
        "Endpoint = tcp://vpn.example:443\nPermit = 10.1.0.0/24 tcp 22,8000-8099\nPermit = 10.1.1.1/32\n",
    ] {
        assert!(canonical.contains(expected), "{canonical}");
    }
    assert_eq!(read(&canonical), read(&file));
    assert_eq!(read(&*source(&file).unwrap().for_wg_quick().0), read(interface("") + &peer("")));
}

#[test]
fn what_could_open_too_much_is_refused_with_its_line() {
    for (lines, cause) in [
        ("Permit =", "is no rule"),
        ("Permit = 10.1.0.5/24", "10.1.0.0/24 for the whole network"),
        ("Permit = 10.1.0.0/24 22", "one protocol on each line"),
        ("Permit = 10.1.0.0/24 tcp 22 udp 53", "one protocol on each line"),
        ("Permit = 10.1.0.0/24 tcp \"\"", "is no rule"),
        ("Deny = 10.1.0.0/24 icmp 8", "is no rule"),
        ("Deny = 10.1.0.0/24 tcp 90-80", "from 90 to 65535"),
        ("RateLimit = 100mbps", "is no rate"),
        ("RateLimit = 100", "is no rate"),
        ("Forward = tcp 80 10.9.0.2:80", "needs NAT"),
        ("NAT = eth0\" accept", "not the name of one link"),
        ("NAT = eth0\nNATAddress = 10.0.0.0/8", "limit is 256"),
        ("NAT = eth0\nForward = tcp 80 10.9.0.2", "is no forwarded port"),
        ("NAT = eth0\nListenTCP = 443\nForward = tcp 443 10.9.0.2:443", "itself listens"),
        ("NAT = eth0\nForward = tcp 1 10.9.0.2:1\nForward = tcp 1 10.9.0.3:1", "forwarded twice"),
        ("NAT = eth0\nForward = tcp 1 10.9.0.2:1\nForward = tcp 2 10.9.0.2:1", "two ports lead to"),
        ("Relay = on\nPostUp = /sbin/iptables -A FORWARD -j DROP", "HostFirewall = bypass"),
    ] {
        let error = parse(interface(lines)).expect_err(lines);
        let line = format!("wg0.conf:{}: ", 2 + lines.lines().count());
        assert!(error.contains(&line) && error.contains(cause), "{lines}: {error}");
    }
    for (lines, cause) in [
        ("NAT = lan", "no [Port] has this name"),
        ("NAT = wan\nNATAddress = 198.51.100.0/30", "the next router's address"),
        ("NAT = wan\nForward = tcp 1 [fd09::2]:1", "no address of the IP version"),
    ] {
        assert!(parse(interface(lines) + PORT).expect_err(lines).contains(cause), "{lines}");
    }
    assert!(parse(format!("{PORT}\n{}", PORT.replace("wan", "lan"))).unwrap_err().contains("its own VLAN"));
}

#[test]
fn a_peers_sections_share_one_limit_of_rules() {
    let prefixes: Vec<_> = (0..2048).map(|at| format!("10.{}.{}.0/24", at / 256, at % 256)).collect();
    let section = peer(&format!("Deny = {}", prefixes.join(", ")));
    assert_eq!(read(interface("") + &section.repeat(2)).peers[0].policy.as_ref().unwrap().deny.len(), 4096);
    let error = parse(interface("") + &section.repeat(3)).unwrap_err();
    assert!(error.contains("earlier sections, the limit is 4096"), "{error}");
}

#[test]
fn metrics_and_failover_take_only_addresses() {
    let file =
        interface("metrics = [::1]:9586\nFailoverAddress = 2001:db8::1\nFailoverAddress = 198.51.100.1/24");
    let canonical = render(&read(&file), Secrets::Shown);
    assert!(
        canonical.contains("Metrics = [::1]:9586\nFailoverAddress = 198.51.100.1, 2001:db8::1\n"),
        "{canonical}"
    );
    assert_eq!(read(&*source(&file).unwrap().for_wg_quick().0), read(interface("Metrics = off")));
    assert!(parse(format!("{file}\n{PORT}")).unwrap_err().contains("cannot move to a DPDK port"));
    for (line, cause) in [
        ("Metrics = 9586", "no address with a port"),
        ("Metrics = localhost:9586", "no address with a port"),
        ("FailoverAddress = fe80::1", "peers cannot send to"),
    ] {
        assert!(parse(interface(line)).expect_err(line).contains(cause), "{line}");
    }
}

#[test]
fn pools_uplinks_and_host_links_refuse_what_cannot_work() {
    let dpdk =
        |n: u8, line: &str| format!("[Port]\nName = p{n}\nDriver = dpdk\nDevice = 0000:03:00.{n}\n{line}\n");
    let uplinks = |second: &str| format!("NAT = p0, p1\n{}{}", dpdk(0, "HostLink = wan0"), dpdk(1, second));
    assert_eq!(read(interface(&uplinks("HostLink = wan1"))).nat_names(), ["p0", "p1"]);
    let named_with_comma = "NAT = a, b\n[Port]\nName = a, b\nDriver = xdp\nDevice = eth0";
    assert_eq!(read(interface(named_with_comma)).nat_names(), ["a, b"]);
    for (lines, cause) in [
        ("ServiceAddress = 192.0.2.1", "add a ListenPort"),
        ("ServiceAddress = 192.0.2.1\nFailoverAddress = 192.0.2.2", "no standby"),
        ("ServiceAddress = 192.0.2.1\nAddress = 192.0.2.1/24", "inside the tunnel"),
        ("AnnounceTable = 254", "routed by this table"),
        ("AnnounceTable = 100\nTable = 100", "routed by this table"),
        ("NAT = eth0, eth0", "stands twice"),
        (&uplinks("Address = 198.51.100.1/24"), "give each DPDK uplink a HostLink"),
        (&uplinks("HostLink = wan0"), "another port has the link wan0"),
        (&dpdk(0, "HostLink = wan0\nGateway = 198.51.100.2"), "takes its Gateway from the kernel"),
        ("[Port]\nDriver = xdp\nDevice = eth0\nHostLink = wan0", "shares its Device"),
    ] {
        assert!(parse(interface(lines)).expect_err(lines).contains(cause), "{lines}");
    }
}
