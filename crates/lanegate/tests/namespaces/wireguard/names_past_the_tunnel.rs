//! While a tunnel that carries the host's DNS is down, its endpoint's name is looked up past it, and nothing else is.

use rustix::process::{Signal, kill_process};

use crate::support::lab::eventually;
use crate::support::name_server::{NAME, NameServer, with_own_resolver};
use crate::support::site::{Extra, Site};
use crate::support::variant::Driver;

/// The name server is beyond the gateway's default route, so a full tunnel covers it.
const RESOLVER: &str = "192.0.2.53";
const IN_CLEAR: &str = "198.51.100.1";
const IN_TUNNEL: &str = "10.9.0.1";
const FULL_TUNNEL: &str = "Endpoint = remote.test:51821\nAllowedIPs = 0.0.0.0/0\nPersistentKeepalive = 1";

fn site(driver: Driver, interface: &str, peer: &str) -> Site {
    let site = Site::before_up(driver, Extra { interface, peer, ..Extra::default() });
    site.remote.add_addresses("lo", &[RESOLVER]);
    site.lab.write("resolv.conf", format!("nameserver {RESOLVER}\n"));
    site
}

fn up(site: &Site) {
    site.gateway.sh(&with_own_resolver(&format!("LOG_LEVEL=debug lanegate up {} >> log 2>&1", site.file)));
}

#[track_caller]
fn await_tunnel(site: &Site, endpoint: &str) {
    eventually("the name is found", || site.show("endpoints") == endpoint);
    eventually("the peer answers", || site.gateway.succeeds("ping -n -c 1 -W 1 10.9.0.2"));
}

#[test]
fn a_resolver_that_starts_late_is_reached_and_only_for_the_endpoint() {
    let site = site(Driver::Kernel, "", FULL_TUNNEL);
    site.gateway.sh("sysctl net.ipv4.conf.all.rp_filter=1");
    up(&site);
    assert_eq!(site.show("endpoints"), "(none)");
    let server = NameServer::start(&site.remote, RESOLVER, "198.51.100.2");
    site.gateway
        .fails(&with_own_resolver("RES_OPTIONS=\"timeout:1 attempts:1\" getent ahostsv4 private.test"));
    await_tunnel(&site, "198.51.100.2:51821");

    // Through a tunnel that works, not even an endpoint's name leaves in the clear.
    site.lab.write(&format!("{}.conf", site.link), site.config.replace(NAME, "unknown.test"));
    assert!(site.gateway.sh(&format!("lanegate reload {} 2>&1", site.link)).contains("cannot look up"));
    assert!(server.asked_by(IN_TUNNEL).contains(&"unknown.test".into()));
    assert_eq!(server.asked_by(IN_CLEAR), [NAME]);
}

#[test]
fn a_name_is_found_behind_a_stub_in_a_restart_and_after_a_crash() {
    let site = site(Driver::Kernel, "", &FULL_TUNNEL.replace(NAME, "198.51.100.2"));
    let (gateway, file) = (&site.gateway, format!("{}.conf", site.link));
    // Nothing listens at the stub's address, which fails a lookup as a stub without a way out would.
    site.lab.write("resolv.conf", "nameserver 127.0.0.53\n");
    gateway.sh(&format!(
        "mkdir -p run/systemd/resolve; printf 'nameserver {RESOLVER}\nsearch test\n' > run/systemd/resolve/resolv.conf"
    ));
    let server = NameServer::start(&site.remote, RESOLVER, "198.51.100.2");
    up(&site);
    site.lab.write(&file, site.config.replace("198.51.100.2:", "remote:"));
    gateway.sh(&format!("lanegate restart {}", site.link));
    await_tunnel(&site, "198.51.100.2:51821");
    assert_eq!(server.asked_by(IN_CLEAR), [NAME]);

    // `up` itself must find the name. It is repeated only in case a busy machine has made a lookup time out.
    let assert_found_after_a_crash = |endpoint: &str| {
        eventually("`up` finds the name", || {
            kill_process(site.supervisor(), Signal::KILL).unwrap();
            eventually("both processes are gone", || gateway.processes("lanegate").is_empty());
            gateway.sh("rm -rf state");
            up(&site);
            site.show("endpoints") == endpoint
        })
    };
    server.0.lock().unwrap().needs_tcp = true;
    assert_found_after_a_crash("198.51.100.2:51821");

    // The reverse-path filter drops the server's answers unless the firewall rules give them the mark.
    server.0.lock().unwrap().needs_tcp = false;
    gateway.sh("sysctl net.ipv4.conf.all.rp_filter=2");
    assert_found_after_a_crash("198.51.100.2:51821");
    await_tunnel(&site, "198.51.100.2:51821");

    site.lab.write("hosts", "2001:db8::2 remote\n");
    assert_found_after_a_crash("[2001:db8::2]:51821");
    assert_eq!(gateway.sh(&format!("lanegate down {}; nft list ruleset", site.link)), "");
}

#[test]
fn a_server_that_has_moved_is_found_although_dns_names_a_server_in_the_tunnel() {
    let site = site(Driver::Xdp, "DNS = 10.9.0.2", FULL_TUNNEL);
    site.lab.script("bin/resolvconf", "#!/bin/sh\nif [ $1 = -a ]; then cat > /etc/resolv.conf; fi\n");
    let server = NameServer::start(&site.remote, RESOLVER, "198.51.100.3");
    up(&site);
    assert_eq!(site.gateway.sh("cat resolv.conf"), "nameserver 10.9.0.2");
    assert_eq!(site.show("endpoints"), "198.51.100.3:51821");
    server.0.lock().unwrap().address = [198, 51, 100, 2].into();
    await_tunnel(&site, "198.51.100.2:51821");
}

#[test]
fn a_name_that_the_hosts_resolver_denies_does_not_leave_in_the_clear() {
    // The host's resolver is reached through the LAN, and the peer with the default route is idle.
    let site = site(Driver::Kernel, "", "Endpoint = unknown.test:51821\nAllowedIPs = 0.0.0.0/0");
    site.lab.write("resolv.conf", "nameserver 10.1.0.2\n");
    site.gateway.sh(&format!(
        "mkdir -p run/systemd/resolve; echo nameserver {RESOLVER} > run/systemd/resolve/resolv.conf"
    ));
    let own = NameServer::start(&site.host, "10.1.0.2", "198.51.100.2");
    let outside = NameServer::start(&site.remote, RESOLVER, "198.51.100.2");
    up(&site);
    site.lab.write(&format!("{}.conf", site.link), site.config.replace("unknown.test", "other.test"));
    assert!(site.gateway.sh(&format!("lanegate reload {} 2>&1", site.link)).contains("cannot look up"));
    assert!(own.asked_by("10.1.0.1").contains(&"other.test".into()));
    assert!(outside.asked_by(IN_CLEAR).is_empty());
}
