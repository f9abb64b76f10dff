//! Today's command controls the running gateway of each release, as it must after a package upgrade.

use std::path::{Path, PathBuf};

use rustix::process::{Signal, kill_process};

use super::recording::for_each_release;
use crate::support::lab::{Keys, LANEGATE, eventually, tool};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::variant::Driver;

/// A site whose gateway is a release's program, and has changed the host's routes, rules and settings.
struct OldGateway {
    site: Site,
    version: String,
    /// The host's state before the gateway started.
    clean: String,
}

/// Runs `test` on each release's gateway, with each driver.
fn for_each_old_gateway(test: impl Fn(&OldGateway)) {
    let hooks = ["PreUp", "PostUp", "PreDown", "PostDown"]
        .map(|it| format!("{it} = echo {it} >> $CONFIG_FILE.ran\n"));
    let interface = hooks.concat() + "NAT = wan";
    let peer = format!("{}\nName = berlin\nAllowedIPs = 0.0.0.0/0", INITIATING.peer);
    for_each_release(|recording| {
        let program = tool(&format!("lanegate-{}", recording.version));
        for driver in [Driver::Kernel, Driver::Xdp, Driver::Dpdk] {
            println!("with the driver {driver:?}");
            let site = Site::before_up(driver, Extra { interface: &interface, peer: &peer, ..INITIATING });
            let clean = site.gateway.state();
            // The harness finds a gateway's processes by the program's name.
            site.gateway.sh(&format!("mkdir old; ln -s '{}' old/lanegate", program.display()));
            site.gateway.sh(&format!("LOG_LEVEL=debug old/lanegate up {} >> log 2>&1", site.file));
            site.host.ping("10.9.0.2");
            let old = OldGateway { site, version: recording.version.clone(), clean };
            old.assert_runs(&program);
            assert_ne!(old.site.gateway.state(), old.clean);
            test(&old);
        }
    });
}

impl OldGateway {
    /// Runs a command of today's program, in which `$file` is the gateway's file.
    #[track_caller]
    fn lanegate(&self, arguments: &str) -> String {
        self.site.gateway.sh(&format!("file={}; lanegate {arguments}", self.site.file))
    }

    #[track_caller]
    fn assert_runs(&self, program: &Path) {
        for pid in [self.site.supervisor(), self.site.packet_process()] {
            let running = std::fs::read_link(format!("/proc/{}/exe", pid.as_raw_pid())).unwrap();
            assert_eq!(running, program.canonicalize().unwrap());
        }
    }

    /// Today's program has taken the old one's place, and each hook has run once for the change.
    #[track_caller]
    fn assert_is_replaced(&self) {
        let Site { host, gateway, remote, file, .. } = &self.site;
        self.assert_runs(&PathBuf::from(LANEGATE));
        assert_eq!(gateway.sh(&format!("xargs < {file}.ran")), "PreUp PostUp PreDown PostDown PreUp PostUp");
        host.ping("10.9.0.2");
        host.exchange_file(remote, "10.9.0.2", 1 << 18);
    }

    fn kill(&self) {
        kill_process(self.site.supervisor(), Signal::KILL).unwrap();
    }

    #[track_caller]
    fn assert_down_leaves_the_host_clean(&self) {
        let gateway = &self.site.gateway;
        self.lanegate("down $file");
        eventually("both processes are gone", || gateway.processes("lanegate").is_empty());
        assert_eq!(gateway.state(), self.clean);
        gateway.fails(&format!("ls /var/run/wireguard/{}.*", self.site.link));
    }
}

#[test]
#[ignore = "NOT RUN: needs `make test-releases`"]
fn status_reload_peer_capture_and_down_work() {
    for_each_old_gateway(|old| {
        let site = &old.site;
        let status = site.status();
        assert_eq!(status["program_version"], old.version.as_str());
        assert!(status["healthy"] == true && status["peers"][0]["connected"] == true, "{status}");
        let text = old.lanegate("status $file --peer berlin");
        assert!(text.contains("berlin") && text.contains("198.51.100.2:51821"), "{text}");

        let peers = || site.gateway.sh(&format!("wg show {} peers", site.link));
        let [reloaded, added] = [Keys::new().public, Keys::new().public];
        site.lab.write(
            &format!("{}.conf", site.link),
            format!("{}[Peer]\nPublicKey = {reloaded}\n", site.config),
        );
        old.lanegate("reload $file");
        assert!(peers().contains(&reloaded));
        old.lanegate(&format!("peer add $file paris --public-key {added} --endpoint 198.51.100.1 --no-qr"));
        assert!(peers().contains(&added));
        // `wg set` could not have told the gateway the name.
        assert_eq!(
            site.gateway.status(&format!("{} --peer paris", site.link))["peers"][0]["public_key"],
            added
        );
        old.lanegate("peer set $file paris --permit 10.1.0.5 --dns 10.1.0.53,corp.example");
        let rotated = old.lanegate("peer rotate $file paris --json | jq -r '.peers[0].public_key'");
        assert!(peers().contains(&rotated) && !peers().contains(&added));
        assert_eq!(
            old.lanegate("peer list $file --json | jq -c '[.peers[].connected]'"),
            "[true,false,false]"
        );
        if old.version == "0.1.0" {
            let file_before = site.gateway.sh(&format!("stat -c '%i %z' {}", site.file));
            for command in [
                "peer disable $file paris",
                "peer add $file rome --endpoint a.example --expires 2999-01-01",
                "flows $file",
            ] {
                let word = old.lanegate(&format!("{command} --json | jq -r .error || true"));
                assert_eq!(word, "gateway_too_old");
            }
            assert_eq!(site.gateway.sh(&format!("stat -c '%i %z' {}", site.file)), file_before);
        }
        old.lanegate("peer remove $file paris");
        assert!(!peers().contains(&rotated));

        site.lab.spawn(&site.host, "ping -q -i 0.05 -w 60 10.9.0.2");
        old.lanegate("capture $file --peer berlin --count 20 --write packets");
        let comments = site.gateway.sh("tshark -n -r packets -Y icmp -T fields -e frame.comment | sort -u");
        assert_eq!(comments, "peer: berlin");
        let packets = old.lanegate("capture $file --count 20 --pcap | tcpdump -nr -");
        assert!(packets.contains("10.1.0.2 > 10.9.0.2: ICMP echo request"), "{packets}");
        let text = old.lanegate("status $file --peer berlin --probe");
        assert!(text.contains("get through to 10.9.0.2 and back"), "{text}");
        old.assert_down_leaves_the_host_clean();
    });
}

#[test]
#[ignore = "NOT RUN: needs `make test-releases`"]
fn restart_turns_it_into_todays_program() {
    for_each_old_gateway(|old| {
        let supervisor = old.site.supervisor();
        old.lanegate("restart $file");
        assert_eq!(old.site.supervisor(), supervisor, "a service manager knows it by its process id");
        old.assert_is_replaced();
        old.assert_down_leaves_the_host_clean();
    });
}

#[test]
#[ignore = "NOT RUN: needs `make test-releases`"]
fn upgrade_hands_over_or_names_restart() {
    for_each_old_gateway(|old| {
        let Site { host, gateway, file, .. } = &old.site;
        if old.version == "0.1.0" {
            let said = gateway.fails(&format!("lanegate upgrade {file}"));
            assert!(said.contains("cannot hand over") && said.contains("`lanegate restart"), "{said}");
            old.lanegate("restart $file");
        }
        old.lanegate("upgrade $file");
        old.assert_runs(&PathBuf::from(LANEGATE));
        host.ping("10.9.0.2");
        old.assert_down_leaves_the_host_clean();
    });
}

#[test]
#[ignore = "NOT RUN: needs `make test-releases`"]
fn up_takes_over_after_a_kill() {
    for_each_old_gateway(|old| {
        old.kill();
        old.lanegate("up $file >> log 2>&1");
        old.assert_is_replaced();
        old.assert_down_leaves_the_host_clean();
    });
}

#[test]
#[ignore = "NOT RUN: needs `make test-releases`"]
fn down_cleans_up_after_a_kill() {
    for_each_old_gateway(|old| {
        old.kill();
        old.assert_down_leaves_the_host_clean();
    });
}
