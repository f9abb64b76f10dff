//! How the program starts and ends: as wireguard-go does, under wg-quick, and as a container's first process.

use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::bare::{Bare, alone, introduce, socket_path, wired};
use crate::support::lab::{Host, Keys, LANEGATE, Lab, await_socket, eventually, process_status};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::variant::Driver;

fn has_link(host: &Host, link: &str) -> bool {
    host.succeeds(&format!("ip link show {link}"))
}

#[track_caller]
fn assert_all_goes(host: &Host, link: &str) {
    eventually("both processes have ended", || host.processes("lanegate").is_empty());
    eventually("the link is gone", || !has_link(host, link));
    assert!(!Path::new(&socket_path(link)).exists());
}

/// Spawns `command`, and returns once the link's control socket answers.
fn start(lab: &Lab, host: &Host, command: &str, link: &str) -> Pid {
    let pid = lab.spawn(host, &format!("{command} {link}"));
    await_socket(link);
    host.sh(&format!("wg show {link}"));
    pid
}

#[test]
fn it_returns_once_the_link_and_the_socket_are_there() {
    let lab = Lab::new();
    let (host, link) = (lab.host("a"), lab.link("a"));
    // This would never return if the background copy kept our pipes.
    let shown = host.sh(&format!("lanegate {link} 2>&1; wg set {link} fwmark 1; ip -o link show {link}"));
    assert!(shown.contains("mtu 1420") && shown.contains("state DOWN") && !shown.contains(",UP"), "{shown}");
    assert_eq!(std::fs::metadata(socket_path(&link)).unwrap().permissions().mode() & 0o077, 0);
    assert_eq!(host.processes("lanegate").len(), 2);
}

#[test]
fn a_failed_start_exits_with_1_and_disturbs_nothing() {
    let (lab, bare) = alone();
    let (running, veth, free) = (&bare.link, lab.link("v"), lab.link("f"));
    bare.sh(&format!("ip link add {veth} type veth; wg set $link fwmark 1"));
    for (command, cause) in [
        (format!("lanegate {running}"), "running already"),
        (format!("lanegate -f {running}"), "running already"),
        (format!("lanegate {veth}"), "exists already"),
        (format!("setpriv --bounding-set -net_admin lanegate {free}"), "NET_ADMIN"),
        (format!("WG_TUN_FD=77 lanegate {free}"), "WG_TUN_FD"),
        (format!("WG_TUN_FD=7 lanegate {free} 7< /dev/null"), "no TUN device"),
        (format!("WG_UAPI_FD=x lanegate {free}"), "WG_UAPI_FD"),
        (format!("WG_UAPI_FD=7 lanegate {free} 7< /dev/null"), "WG_UAPI_FD"),
        (format!("LOG_LEVEL=silent lanegate {running}"), "running already"),
        ("lanegate sixteen-letters-x".into(), "15"),
        ("lanegate -f".into(), "Usage"),
        ("lanegate".into(), "Usage"),
    ] {
        let output = bare.host.run(&command);
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && error.contains(cause), "{command}: {output:?}");
    }
    assert_eq!(bare.show("fwmark"), "0x1");
    assert_eq!(bare.host.processes("lanegate").len(), 2);
    assert!(has_link(&bare.host, &veth) && !has_link(&bare.host, &free));
    assert!([veth, free].iter().all(|link| !Path::new(&socket_path(link)).exists()));
}

#[test]
fn each_way_to_stop_it_is_clean() {
    let lab = Lab::new();
    let (host, link) = (lab.host("a"), lab.link("a"));
    let (delete_link, delete_socket) =
        (format!("ip link delete {link}"), format!("rm {}", socket_path(&link)));
    for (command, stop) in [
        ("lanegate -f", "kill -INT $pid"),
        ("lanegate --foreground", "kill -TERM $pid"),
        ("env WG_PROCESS_FOREGROUND=1 lanegate", "kill -TERM $pid"),
        ("lanegate -f", &delete_link),
        ("lanegate -f", &delete_socket),
    ] {
        let pid = start(&lab, &host, command, &link);
        assert!(host.processes(&link).contains(&pid), "{command} stays in the foreground");
        host.sh(&format!("ip link set {link} up; pid={}; {stop}", pid.as_raw_pid()));
        assert_eq!(lab.wait(pid), Some(0), "{stop}");
        assert_all_goes(&host, &link);
    }
    assert_eq!(lab.log(), "");
}

#[test]
fn neither_process_outlives_the_other() {
    let lab = Lab::new();
    let (host, link) = (lab.host("a"), lab.link("a"));
    let supervisor = start(&lab, &host, "lanegate -f", &link);
    kill_process(supervisor, Signal::KILL).unwrap();
    eventually("all has ended", || host.processes("lanegate").is_empty() && !has_link(&host, &link));

    assert!(Path::new(&socket_path(&link)).exists(), "the next start finds a dead socket");
    let supervisor = start(&lab, &host, "lanegate -f", &link);
    kill_process(host.processes("--packet-process")[0], Signal::KILL).unwrap();
    assert_eq!(lab.wait(supervisor), Some(1));
    assert_all_goes(&host, &link);
    assert!(lab.log().contains("the packet process has ended (signal: 9 (SIGKILL))"));
}

#[test]
fn log_level_decides_what_the_background_copy_prints() {
    let lab = Lab::new();
    let host = lab.host("a");
    let _taken = host.udp("0.0.0.0:4000");
    for (number, (level, has_errors, has_details)) in
        [("", false, false), ("silent", false, false), ("error", true, false), ("verbose", true, true)]
            .into_iter()
            .enumerate()
    {
        let link = lab.link(&number.to_string());
        host.sh(&format!("LOG_LEVEL={level} lanegate {link} > printed 2>&1; ip link set {link} up"));
        host.fails(&format!("wg set {link} listen-port 4000"));
        host.sh(&format!("ip link delete {link}"));
        assert_all_goes(&host, &link);
        let printed = host.sh("cat printed");
        let found = (printed.contains("UDP port 4000"), printed.contains("debug: "));
        assert_eq!(found, (has_errors, has_details), "{level}: {printed}");
    }
}

#[test]
fn it_uses_an_inherited_device_and_socket() {
    let lab = Lab::new();
    let [host, other] = wired(&lab);
    let (link, b) = (lab.link("a"), Bare::new(&lab, &other, "b"));
    let listener = UnixListener::bind(socket_path(&link)).unwrap();
    // The two descriptors are passed as standard streams: any others would leak into other tests' child processes.
    let script = "WG_TUN_FD=7 WG_UAPI_FD=8 exec \"$0\" \"$1\" 7<&0 8<&1 < /dev/null > /dev/null 2>&1";
    let kept = host.enter(|| lanegate_sys::tun::create(&link, 1).unwrap().remove(0));
    let started = host.enter(|| {
        let device = kept.try_clone().unwrap();
        let socket = Stdio::from(OwnedFd::from(listener));
        Command::new("bash").args(["-c", script, LANEGATE, &link]).stdin(device).stdout(socket).status()
    });
    assert!(started.unwrap().success());
    let a = Bare { host, link, keys: Keys::new() };
    introduce(&a, &b);
    a.set_peer(&b, "endpoint 198.51.100.2:51822");
    a.host.exchange_file(&b.host, "10.9.0.2", 1 << 20);
    assert_eq!(a.sh("cat /sys/class/net/$link/mtu"), "1420");
    kill_process(a.host.processes(&a.link)[0], Signal::TERM).unwrap();
    eventually("both processes have ended", || a.host.processes("lanegate").is_empty());
    assert!(has_link(&a.host, &a.link), "the link is the caller's");
    drop(kept);
    assert_all_goes(&a.host, &a.link);
}

/// A file that sends all traffic through `b`, which also answers at 203.0.113.1 and fd77::1.
fn full_tunnel(lab: &Lab, extra: &str) -> (Bare, Bare, String) {
    let [host, other] = wired(lab);
    let (a, b) = (Bare { host, link: lab.link("a"), keys: Keys::new() }, Bare::new(lab, &other, "b"));
    b.set_key();
    b.set(&format!("listen-port 51822 peer {} allowed-ips 10.9.0.1,fd09::1", a.keys.public));
    b.host.add_addresses(&b.link, &["10.9.0.2/24", "fd09::2/64"]);
    b.host.add_addresses("lo", &["192.0.2.1/32", "203.0.113.1/32", "fd77::1/128"]);
    a.sh("ip route add default via 198.51.100.2");
    let config = format!(
        "[Interface]\nPrivateKey = {}\nAddress = 10.9.0.1/24, fd09::1/64\n{extra}\n\
         [Peer]\nPublicKey = {}\nEndpoint = 192.0.2.1:51822\nAllowedIPs = 0.0.0.0/0, ::/0\n",
        a.keys.private, b.keys.public
    );
    let file = lab.write(&format!("{}.conf", a.link), config);
    (a, b, file)
}

fn assert_all_goes_through(a: &Bare, b: &Bare) {
    for (target, source) in [("203.0.113.1", "10.9.0.1"), ("fd77::1", "fd09::1")] {
        assert_eq!(a.host.exchange_file(&b.host, target, 1 << 20).to_string(), source);
    }
}

#[test]
fn stock_wg_quick_brings_it_up_and_down() {
    let lab = Lab::new();
    let (a, b, file) = full_tunnel(&lab, "");
    // wg-quick turns to user space only if it finds no driver in the kernel. It puts its own folder
    // first on the PATH, so a copy of it stands beside our `ip`.
    let real = a.sh("mkdir bin; cp \"$(command -v wg-quick)\" bin; command -v ip");
    lab.script(
        "bin/ip",
        &format!("#!/bin/sh\ncase \"$*\" in *'type wireguard') exit 2;; esac\nexec {real} \"$@\"\n"),
    );
    let quick = "unshare --mount sh -ec 'mount -t tmpfs none /sys/module; exec wg-quick \"$@\"' sh";
    let routing = "ip -4 rule; ip -6 rule; ip route; nft list ruleset";
    let before = a.sh(routing);
    a.sh(&format!("WG_QUICK_USERSPACE_IMPLEMENTATION=lanegate {quick} up {file}"));
    assert_eq!(a.host.processes("lanegate").len(), 2);
    assert_eq!(a.show("fwmark"), "0xca6c");
    assert_all_goes_through(&a, &b);
    let (handshake, old) = (a.show("latest-handshakes"), a.packet_process());
    a.sh("lanegate upgrade $link");
    assert_all_goes_through(&a, &b);
    assert_eq!((a.show("latest-handshakes"), a.show("fwmark")), (handshake, "0xca6c".into()));
    assert!(a.packet_process() != old && a.host.processes("lanegate").len() == 2);
    a.sh(&format!("{quick} down {file}"));
    assert_all_goes(&a.host, &a.link);
    assert_eq!(a.sh(routing), before);
}

#[test]
fn it_runs_as_a_containers_first_process() {
    const CAPABILITIES: &str = "-all,+chown,+dac_override,+fowner,+fsetid,+kill,+setgid,+setuid,+setpcap,\
                                +net_bind_service,+net_raw,+sys_chroot,+mknod,+audit_write,+setfcap,+net_admin";
    let lab = Lab::new();
    let hooks = "PostUp = (sleep 600 &); touch is-up\nPostDown = touch is-down";
    let (a, b, file) = full_tunnel(&lab, hooks);
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..rustix::thread::CpuSet::MAX_CPU).rfind(|cpu| allowed.is_set(*cpu)).unwrap();
    let entry = lab.script(
        "entry",
        &format!(
            "#!/bin/sh -e\nmount --bind -o ro /proc/sys /proc/sys\n\
             exec taskset -c {cpu} setpriv --bounding-set {CAPABILITIES} lanegate up {file}\n"
        ),
    );
    let before = a.host.state();
    let container = lab.spawn(&a.host, &format!("unshare --pid --fork --mount-proc {entry}"));
    eventually("the last hook has run", || lab.path("is-up").exists());
    assert_all_goes_through(&a, &b);
    assert_eq!(process_status(a.packet_process(), "Cpus_allowed_list"), cpu.to_string());

    let is_first = |pid: &Pid| process_status(*pid, "NSpid").ends_with("\t1");
    let init = a.host.processes("lanegate up").into_iter().find(is_first).unwrap();
    let orphan = a.host.processes("sleep 600")[0];
    assert_eq!(process_status(orphan, "PPid"), init.as_raw_pid().to_string());
    kill_process(orphan, Signal::TERM).unwrap();
    eventually("the orphan is reaped", || !Path::new(&format!("/proc/{}", orphan.as_raw_pid())).exists());

    for command in ["upgrade", "restart", "upgrade"] {
        a.sh(&format!("lanegate {command} {file}"));
        assert_all_goes_through(&a, &b);
    }
    eventually("the first process is the only shim", || a.host.processes("--shim") == [init]);
    a.sh("rm is-down");

    assert!(UnixStream::connect(socket_path(&a.link)).is_ok());
    kill_process(init, Signal::TERM).unwrap();
    assert_eq!(lab.wait(container), Some(0));
    assert!(lab.path("is-down").exists());
    assert_all_goes(&a.host, &a.link);
    assert_eq!(a.host.state(), before);
}

#[test]
fn a_gateway_that_can_start_no_more_threads_still_reloads_and_saves_as_it_stops() {
    let site = Site::before_up(Driver::Kernel, Extra { interface: "SaveConfig = true", ..INITIATING });
    let pid = site.lab.spawn(&site.gateway, &format!("lanegate up --foreground {}", site.file));
    eventually("it is up", || site.lab.log().contains(" is up"));
    // The main thread's calls now fail as they do at a cgroup's limit of tasks.
    let failing = "-e trace=clone,clone3 -e inject=clone,clone3:error=EAGAIN";
    site.lab.spawn(&site.gateway, &format!("strace -o trace {failing} -p {}", pid.as_raw_pid()));
    eventually("strace is attached", || site.lab.log().contains("attached"));
    kill_process(pid, Signal::HUP).unwrap();
    eventually("it has reloaded", || site.lab.log().contains("reloaded"));

    let added = Keys::new().public;
    site.gateway.sh(&format!("wg set {} peer {added} endpoint 198.51.100.9:7", site.link));
    kill_process(pid, Signal::TERM).unwrap();
    assert_eq!(site.lab.wait(pid), Some(0));
    assert!(site.gateway.sh("cat trace").contains("INJECTED"));
    for file in [site.file.clone().into(), site.gateway.state_folder().join(format!("{}.json", site.link))] {
        assert!(std::fs::read_to_string(&file).unwrap().contains(&added), "{file:?}");
    }
}
