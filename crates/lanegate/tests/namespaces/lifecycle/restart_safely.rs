//! A restart that cannot work is refused, and one that goes ahead loses no command, signal or connection.

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::{Signal, kill_process};

use crate::support::hub::{Hub, SERVER};
use crate::support::lab::{Host, Keys, Lab, PATIENCE, eventually};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::traffic::SILENCE;
use crate::support::variant::Driver;

/// A hook that holds up its stage from when the file `hold` exists until it is gone, and meanwhile has made `held`.
const HOLD: &str = "if [ -e ${CONFIG_FILE%/*}/hold ]; then cd ${CONFIG_FILE%/*}; touch held; \
                    timeout 60 sh -c 'while [ -e hold ]; do sleep 0.02; done'; fi";

/// Restarts the gateway in the background, and runs `meanwhile` while its [`HOLD`] hook waits.
fn during_restart<T>(lab: &Lab, gateway: &Host, link: &str, meanwhile: impl FnOnce() -> T) -> T {
    gateway.sh("rm -f held; touch hold");
    let restart = lab.spawn(gateway, &format!("lanegate restart {link}"));
    eventually("the hook runs", || lab.path("held").exists());
    let result = meanwhile();
    gateway.sh("rm hold");
    assert_eq!(lab.wait(restart), Some(0));
    result
}

#[test]
fn a_file_that_cannot_start_on_this_host_is_refused_and_the_gateway_stays() {
    let listeners = "ListenTCP = 443\nMetrics = 127.0.0.1:9586";
    let site = Site::new(Driver::Xdp, Extra { interface: listeners, ..INITIATING });
    let Site { gateway, link, lab, config, .. } = &site;
    let (packets, _taken) =
        (site.packet_process(), (gateway.udp("0.0.0.0:51999"), gateway.listen("0.0.0.0:8443")));
    gateway.sh("ip route add 10.7.0.0/16 dev lan");
    for (edited, cause) in [
        (config.replace("Device = wan", "Device = wna"), "there is no link wna"),
        (config.replace("ListenTCP", "CPUs = 1000\nListenTCP"), "CPU 1000"),
        (config.replace("ListenPort = 51820", "ListenPort = 51999"), "UDP port 51999"),
        (config.replace("ListenTCP = 443", "ListenTCP = 8443"), "TCP port 8443"),
        (format!("{config}AllowedIPs = 10.7.0.0/16\n"), "a route to 10.7.0.0/16"),
        (config.replace(", fd09::1/64", "\nMTU = 576"), "takes no IPv6 route"),
    ] {
        lab.write(&format!("{link}.conf"), edited);
        let said = gateway.fails(&format!("lanegate restart {link}"));
        assert!(said.contains(cause) && said.contains("stays up"), "{said}");
        assert_eq!(site.packet_process(), packets);
    }
    // The gateway's own ports are no obstacle, even if they change places.
    let swapped = "ListenTCP = 9586\nMetrics = 127.0.0.1:443";
    lab.write(&format!("{link}.conf"), config.replace(listeners, swapped));
    gateway.sh(&format!("lanegate restart {link}"));
    site.host.ping("10.9.0.2");
}

#[test]
fn a_full_run_folder_is_refused() {
    let site = Site::before_up(Driver::Kernel, INITIATING);
    // Each script has a mount namespace of its own.
    let said = site.gateway.sh(&format!(
        "mkdir -p /var/run/wireguard; mount -t tmpfs -o size=64k tmpfs /var/run/wireguard; lanegate up {0}
         cat /dev/zero > /var/run/wireguard/filler || true
         ! lanegate restart {0} 2>&1; lanegate status {1}",
        site.file, site.link
    ));
    assert!(said.contains("is full") && said.contains("stays up"), "{said}");
}

#[test]
fn a_hangup_during_a_restart_is_a_reload() {
    for stage in ["PreDown", "PostDown", "PreUp", "PostUp"] {
        // With a port, PreUp runs before anything else of the new gateway.
        let site = Site::new(Driver::Xdp, Extra { interface: &format!("{stage} = {HOLD}"), ..INITIATING });
        let key = Keys::new().public;
        during_restart(&site.lab, &site.gateway, &site.link, || {
            site.lab
                .write(&format!("{}.conf", site.link), format!("{}[Peer]\nPublicKey = {key}\n", site.config));
            kill_process(site.supervisor(), Signal::HUP).unwrap();
        });
        let peers = format!("wg show {} peers", site.link);
        eventually(&format!("the edit during {stage} is applied"), || site.gateway.sh(&peers).contains(&key));
    }
}

#[test]
fn commands_wait_for_a_restart_and_a_hook_may_still_run_them() {
    for stage in ["PreDown", "PostDown"] {
        let hooks = format!("SaveConfig = true\n{stage} = {HOLD}\nPostDown = lanegate reload %i || true");
        let site = Site::new(Driver::Kernel, Extra { interface: &hooks, ..INITIATING });
        let (gateway, key) = (&site.gateway, Keys::new().public);
        let commands = during_restart(&site.lab, gateway, &site.link, || {
            let add =
                format!("lanegate peer add {} late --public-key {key} --endpoint 198.51.100.1", site.file);
            let commands =
                [add, format!("lanegate reload {}", site.link)].map(|it| site.lab.spawn(gateway, &it));
            std::thread::sleep(SILENCE);
            commands
        });
        assert_eq!(commands.map(|command| site.lab.wait(command)), [Some(0); 2]);
        assert!(gateway.sh(&format!("wg show {} peers", site.link)).contains(&key), "{stage}");
        assert!(std::fs::read_to_string(&site.file).unwrap().contains(&key), "{stage}");
    }
}

#[test]
fn a_connection_through_the_kernels_nat_outlasts_a_restart() {
    for stage in ["PostDown", "PreUp"] {
        let hub = Hub::new(Driver::Kernel, &format!("NAT = wan\n{stage} = {HOLD}"), "");
        let listener = hub.internet.listen((SERVER[0], 80));
        let mut client = hub.alice.enter(|| TcpStream::connect((SERVER[0], 80)).unwrap());
        let mut server = listener.accept().unwrap().0;
        let arrived = hub.gateway.count_arrivals("wan", "tcp sport 80 tcp flags & psh == psh");
        during_restart(&hub.lab, &hub.gateway, &hub.link, || {
            server.write_all(b"before").unwrap();
            eventually("the data reaches the gateway", || arrived() > 0);
        });
        server.write_all(b" and after").expect("the connection was not reset");
        drop(server);
        let mut text = String::new();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client.read_to_string(&mut text).unwrap();
        assert_eq!(text, "before and after");
    }
}

#[test]
fn a_restart_without_nat_in_the_file_removes_the_old_one() {
    let hub = Hub::before_up(Driver::Kernel, "NAT = wan\nNATAddress = 198.51.100.8", "");
    let before = hub.gateway.state();
    hub.up();
    hub.lab
        .write(&format!("{}.conf", hub.link), hub.config.replace("NAT = wan\nNATAddress = 198.51.100.8", ""));
    hub.gateway.sh(&format!("lanegate restart {}", hub.link));
    let state = hub.gateway.state();
    assert!(!state.contains("table inet") && !state.contains("198.51.100.8"), "{state}");
    hub.gateway.sh(&format!("lanegate down {}", hub.link));
    assert_eq!(hub.gateway.state(), before);
}

#[test]
fn a_restart_and_a_reload_name_the_peers_from_wg_that_they_drop() {
    let site = Site::new(Driver::Kernel, INITIATING);
    for command in ["restart", "reload"] {
        let (link, key) = (&site.link, Keys::new().public);
        let said = site.gateway.sh(&format!("wg set {link} peer {key}; lanegate {command} {link} 2>&1"));
        assert!(said.contains(&format!("lacks the peer {key},")), "{said}");
        assert!(!site.gateway.sh(&format!("lanegate {command} {link} 2>&1")).contains("lacks"));
    }
}

/// The NAT's table drops what the uplink sends past it only if forwarding is on for the NAT's sake alone.
#[test]
fn a_restart_leaves_the_host_as_up_does_whatever_the_hooks_do_to_it() {
    for hooks in [
        "PreUp = sysctl -qw net.ipv4.ip_forward=1\nPostDown = sysctl -qw net.ipv4.ip_forward=0",
        "PostDown = nft flush ruleset",
        "PostUp = ip route replace 10.7.0.0/16 dev wan\nPreDown = ip route delete 10.7.0.0/16",
    ] {
        let hub = Hub::new(Driver::Kernel, &format!("NAT = wan\n{hooks}"), "AllowedIPs = 10.7.0.0/16");
        // An unreachable route's metric holds the link's index, which a restart changes.
        let routes = "ip route show 10.7.0.0/16 | sed 's/metric 4[0-9]*//'";
        let state = || hub.gateway.sh(&format!("nft list ruleset; {routes}; sysctl net.ipv4.ip_forward"));
        let after_up = state();
        hub.gateway.sh(&format!("lanegate restart {}", hub.link));
        assert_eq!(state(), after_up, "{hooks}");
    }
}
