//! `restart`, crashes, and what a gateway remembers across them. `--nocapture` shows how long traffic stops.

use std::net::UdpSocket;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Signal, kill_process};

use crate::support::bare::socket_path;
use crate::support::lab::{Keys, LANEGATE, Lab, PATIENCE, eventually, stop};
use crate::support::site::{Extra, INITIATING, RESPONDING, Site};
use crate::support::traffic::{BEFORE_THE_PEER_NOTICES, receive, stays_silent, uninterrupted};
use crate::support::variant::{Driver, Variant, on_each_driver};

on_each_driver!(
    the_gateway_starts_a_handshake_after_a_restart_and_after_a_crash,
    commands_work_at_once_after_a_kill
);

fn saved(site: &Site) -> String {
    std::fs::read_to_string(site.gateway.state_folder().join(format!("{}.json", site.link)))
        .unwrap_or_default()
}

fn crash(site: &Site) {
    kill_process(site.supervisor(), Signal::KILL).unwrap();
    eventually("both processes are gone", || site.gateway.processes("lanegate").is_empty());
    // A process that ends leaves its namespace before its sockets close.
    eventually("the socket is dead", || UnixStream::connect(socket_path(&site.link)).is_err());
}

fn the_gateway_starts_a_handshake_after_a_restart_and_after_a_crash(variant: Variant) {
    let site = Site::new(variant, RESPONDING);
    site.remote.ping("10.1.0.2");
    let (supervisor, start) = (site.supervisor(), Instant::now());
    site.gateway.sh(&format!("lanegate restart {}", site.link));
    let after_restart = site.remote.time_to_resume("10.1.0.2", start);
    assert_eq!(site.supervisor(), supervisor, "a service manager knows it by its process id");

    site.remote.sh(&format!("wg set {} listen-port 51999", site.remote_link));
    site.remote.ping("10.1.0.2");
    eventually("the new endpoint is saved", || saved(&site).contains("198.51.100.2:51999"));
    let start = Instant::now();
    crash(&site);
    assert!(site.status()["problems"][0].as_str().unwrap().contains("crashed"));
    site.lab.up(&site.gateway, &site.link, &site.config);
    let after_crash = site.remote.time_to_resume("10.1.0.2", start);
    println!("resumed {after_restart:.2?} after the restart, {after_crash:.2?} after the crash");
    assert!(after_restart.max(after_crash) < BEFORE_THE_PEER_NOTICES);
}

fn commands_work_at_once_after_a_kill(variant: Variant) {
    let site = Site::new(variant, INITIATING);
    let (gateway, file) = (&site.gateway, &site.file);
    let ids = || [site.supervisor(), site.packet_process()].map(|it| it.as_raw_pid());
    for command in ["up", "restart"] {
        let [supervisor, packets] = ids();
        gateway.sh(&format!("kill -9 {supervisor} {packets}; lanegate {command} {file}"));
        site.host.ping("10.9.0.2");
    }

    // A packet process may be slow to end, and holds the link until then.
    let [supervisor, packets] = ids();
    gateway.sh(&format!(
        "kill -STOP {packets}; kill -9 {supervisor}; (sleep 1; kill -CONT {packets}) & lanegate up {file}"
    ));
    site.host.ping("10.9.0.2");

    // A supervisor that is being killed still takes connections.
    let [supervisor, _] = ids();
    stop(site.supervisor());
    gateway.sh(&format!("(sleep 0.3; kill -9 {supervisor}) & lanegate down {file}; wait"));
    assert!(gateway.processes("lanegate").is_empty());
    gateway.fails(&format!("ip link show {}", site.link));
}

#[test]
fn a_restart_checks_the_file_runs_the_hooks_and_takes_the_callers_program() {
    let hooks = ["PreUp", "PostUp", "PreDown", "PostDown"]
        .map(|it| format!("{it} = echo {it} >> $CONFIG_FILE.ran\n"));
    let site = Site::before_up(Driver::Kernel, Extra { interface: &hooks.concat(), ..INITIATING });
    let (gateway, link, name) = (&site.gateway, &site.link, format!("{}.conf", site.link));
    gateway.sh(&format!("lanegate restart {}", site.file));
    let packets = site.packet_process();
    site.lab.write(&name, site.config.clone() + "Nonsense = 1\n");
    let said = gateway.fails(&format!("lanegate restart {link}"));
    assert!(said.contains("Nonsense") && said.contains("stays up"), "{said}");
    assert_eq!(site.packet_process(), packets);

    site.lab.write(
        &name,
        site.config.clone() + "[Interface]\nArchitecture = workers\nThreads = 2\nSaveConfig = true\n",
    );
    gateway.sh(&format!("cp {LANEGATE} newer; ./newer restart {link}"));
    let program = std::fs::read_link(format!("/proc/{}/exe", site.supervisor().as_raw_pid())).unwrap();
    assert_eq!(program, site.lab.path("newer"));
    assert_eq!(site.status()["threads"].as_array().unwrap().len(), 2);
    assert_eq!(gateway.sh(&format!("xargs < {name}.ran")), "PreUp PostUp PreDown PostDown PreUp PostUp");
    site.host.ping("10.9.0.2");

    // What a hook has added is removed before it runs again.
    crash(&site);
    let ran = gateway.sh(&format!("rm {name}.ran; lanegate up {name}; xargs < {name}.ran"));
    assert_eq!(ran, "PreDown PostDown PreUp PostUp");

    // An edit outlives `SaveConfig`, and a start that fails is reported to the caller.
    site.lab.write(&name, site.config.clone() + "[Interface]\nPostUp = false\n");
    let said = gateway.fails(&format!("lanegate restart {link}"));
    assert!(
        said.contains("was edited") && said.contains("PostUp command 2") && said.contains("is refused"),
        "{said}"
    );
    assert!(gateway.cannot_ping("10.9.0.2").contains("No route to host"));
}

#[test]
fn nothing_leaves_in_the_clear_while_it_restarts_or_recovers() {
    for prefixes in ["0.0.0.0/0", "192.0.2.0/24"] {
        let site = Site::before_up(Driver::Kernel, INITIATING);
        let (before, config) = (site.gateway.state(), format!("{}AllowedIPs = {prefixes}\n", site.config));
        site.remote.add_addresses("lo", &["192.0.2.1"]);
        site.lab.up(&site.gateway, &site.link, &config);
        let (sender, listener, is_over) =
            (site.gateway.udp("0.0.0.0:0"), site.remote.udp("192.0.2.1:9"), AtomicBool::new(false));
        let (rules, deadline) = (site.gateway.sh("ip rule"), Instant::now() + 2 * PATIENCE);
        listener.set_read_timeout(Some(Duration::from_millis(1))).unwrap();
        let sources = std::thread::scope(|scope| {
            let probe = scope.spawn(|| {
                let mut sources = std::collections::BTreeSet::new();
                while !is_over.load(Ordering::Relaxed) && Instant::now() < deadline {
                    let _ = sender.send_to(b"secret", "192.0.2.1:9");
                    sources.extend(listener.recv_from(&mut [0; 16]).map(|(_, from)| from.ip().to_string()));
                }
                sources
            });
            site.gateway.sh(&format!("lanegate restart {}", site.link));
            crash(&site);
            site.lab.write(
                &format!("{}.conf", site.link),
                format!("{config}[Interface]\nPreUp = sleep 0.2; false"),
            );
            site.gateway.fails(&format!("lanegate up {}", site.file));
            site.lab.up(&site.gateway, &site.link, &config);
            site.gateway.ping("192.0.2.1");
            std::thread::sleep(Duration::from_millis(200));
            is_over.store(true, Ordering::Relaxed);
            probe.join().unwrap()
        });
        assert_eq!(Vec::from_iter(sources), ["10.9.0.1"]);
        assert_eq!(site.gateway.sh("ip rule"), rules);

        // What someone has removed by hand after a crash is put up again.
        crash(&site);
        site.gateway.run("ip rule delete not fwmark 51820 table 51820");
        site.lab.up(&site.gateway, &site.link, &config);
        assert!(site.gateway.sh("ip route get 192.0.2.1").contains(&site.link));
        assert!(site.gateway.sh("ip route get 10.1.0.2").contains("lan"));
        site.gateway.sh(&format!("lanegate down {}", site.link));
        assert_eq!(site.gateway.state(), before);
    }
}

#[test]
fn a_signal_ends_a_restart() {
    let site = Site::before_up(Driver::Kernel, Extra { interface: "PostDown = kill $PPID", ..INITIATING });
    let (before, config) = (site.gateway.state(), site.config.clone() + "AllowedIPs = 0.0.0.0/0\n");
    let restart = format!("lanegate restart {}", site.link);
    site.lab.up(&site.gateway, &site.link, &config);
    assert!(site.gateway.fails(&restart).contains("told to stop"));
    eventually("all is undone", || site.gateway.state() == before);
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn a_virtual_device_gets_its_socket_again() {
    let lab = Lab::new();
    let (host, link) = (lab.host("a"), lab.link("a"));
    let device = format!("net_memif0,role=server,socket-abstract=no,socket={}", lab.path("memif").display());
    let port = format!("[Port]\nName = lan\nDriver = dpdk\nDevice = {device}\nAddress = 10.1.0.1/24\n");
    lab.up(&host, &link, &format!("[Interface]\nPrivateKey = {}\n{port}", Keys::new().private));
    host.sh(&format!("test -S memif; lanegate restart {link}; ss -xl | grep memif"));
    assert!(host.status(&link)["problems"][0].as_str().unwrap().starts_with("the link of lan is down: "));
}

/// A real initiation of the remote, which has not reached the gateway.
fn intercept_initiation(site: &Site) -> (Vec<u8>, UdpSocket) {
    let socket = site.remote.udp("198.51.100.2:0");
    let (link, key, address) = (&site.remote_link, &site.gateway_keys.public, socket.local_addr().unwrap());
    site.remote.sh(&format!("wg set {link} peer {key} endpoint {address} persistent-keepalive 60"));
    let initiation = receive(&socket).0;
    site.remote.sh(&format!("wg set {link} peer {key} remove"));
    (initiation, socket)
}

#[test]
fn an_old_initiation_is_still_a_replay_after_a_restart() {
    let site = Site::new(Driver::Kernel, Extra::default());
    let (initiation, socket) = intercept_initiation(&site);
    socket.send_to(&initiation, "198.51.100.1:51820").unwrap();
    assert_eq!(receive(&socket).0[0], 2);
    site.gateway.sh(&format!("lanegate restart {}", site.link));
    socket.send_to(&initiation, "198.51.100.1:51820").unwrap();
    eventually("it is refused", || site.status()["drops"]["stale_timestamp"] == 1);
    assert!(site.status()["peers"][0]["diagnosis"].as_str().unwrap().contains("its clock went back"));
    assert!(stays_silent(&socket));

    // With a damaged state file the gateway still starts, and has only forgotten the timestamp.
    site.gateway.sh(&format!("lanegate down {0}; truncate -s 40 state/*/{0}.json", site.link));
    site.lab.up(&site.gateway, &site.link, &site.config);
    assert!(site.lab.log().contains(".json.unread"));
    socket.send_to(&initiation, "198.51.100.1:51820").unwrap();
    assert_eq!(receive(&socket).0[0], 2);
}

#[test]
fn the_files_endpoint_is_tried_if_the_saved_one_is_silent() {
    let site = Site::new(Driver::Kernel, INITIATING);
    site.host.ping("10.9.0.2");
    site.remote.sh(&format!("wg set {} listen-port 51999", site.remote_link));
    site.remote.ping("10.1.0.2");
    site.gateway.sh(&format!("lanegate down {}", site.link));
    site.remote.sh(&format!("wg set {} listen-port 51821", site.remote_link));
    site.lab.up(&site.gateway, &site.link, &site.config);
    assert_eq!(site.show("endpoints"), "198.51.100.2:51999");
    site.host.ping("10.9.0.2");
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn a_tunnel_that_moves_to_dpdk_does_not_send_from_the_hosts_address() {
    let site = Site::before_up(Driver::Dpdk, INITIATING);
    site.gateway
        .sh(&format!("ip link add uplink up type veth peer name eth1 netns {}", site.remote.namespace));
    site.remote.sh("ip link set eth1 up");
    site.gateway.add_addresses("uplink", &["192.0.2.1/24"]);
    site.remote.add_addresses("eth1", &["192.0.2.2/24"]);
    site.remote.sh("ip route add 192.0.2.1 dev eth1 src 198.51.100.2");
    site.gateway.sh("ip route add default via 192.0.2.2");
    let (ports, peer) = (site.config.find("[Port]").unwrap(), site.config.find("[Peer]").unwrap());
    site.lab.up(&site.gateway, &site.link, &[&site.config[..ports], &site.config[peer..]].concat());
    site.gateway.ping("10.9.0.2");

    site.gateway.sh(&format!("lanegate down {}", site.link));
    assert!(saved(&site).contains("192.0.2.1"));

    site.remote.sh(&format!("wg set {} listen-port 51999", site.remote_link));
    let socket = site.remote.udp("198.51.100.2:51821");
    site.lab.up(&site.gateway, &site.link, &site.config);
    assert_eq!(receive(&socket).1.to_string(), "198.51.100.1:51820");
}

/// Starts the gateway as a service manager would, and returns once it reports that it is ready.
fn start_as_service(site: &Site) -> rustix::process::Pid {
    let manager = UnixDatagram::bind(site.lab.path("notify")).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let command =
        format!("env NOTIFY_SOCKET={} lanegate up -f {}", site.lab.path("notify").display(), site.file);
    let (pid, mut message) = (site.lab.spawn(&site.gateway, &command), [0; 64]);
    let len = uninterrupted(|| manager.recv(&mut message)).unwrap();
    assert_eq!(message[..len].trim_ascii(), b"READY=1");
    site.gateway.sh(&format!("ip route get 10.9.0.2 | grep {}", site.link));
    pid
}

fn assert_it_fails_closed(site: &Site, service: rustix::process::Pid) {
    assert_eq!(site.lab.wait(service), Some(1));
    assert!(site.gateway.processes("lanegate").is_empty());
    assert!(site.gateway.cannot_ping("10.9.0.2").contains("No route to host"));
}

#[test]
fn a_packet_thread_that_dies_takes_the_gateway_down() {
    let site =
        Site::before_up(Variant { driver: Driver::Kernel, architecture: "pipeline", threads: 3 }, INITIATING);
    let (service, pid) = (start_as_service(&site), site.packet_process().as_raw_pid());
    // The signal goes to the thread whose id it names.
    site.gateway.sh(&format!("kill -ILL $(grep -lx 'cipher 0' /proc/{pid}/task/*/comm | cut -d/ -f5)"));
    assert_it_fails_closed(&site, service);
}

#[test]
fn a_packet_process_that_hangs_takes_the_gateway_down() {
    let site = Site::before_up(Driver::Kernel, INITIATING);
    let service = start_as_service(&site);
    stop(site.packet_process());
    assert!(site.gateway.fails(&format!("lanegate status {}", site.link)).contains("unhealthy"));
    assert_it_fails_closed(&site, service);
    assert!(site.lab.log().contains("has not answered"));
}
