//! What the packet process may do, and where keys may be.

use std::fs::File;
use std::os::unix::fs::FileExt;

use lanegate_wireguard::SecretKey;
use rustix::process::{Pid, Signal, kill_process};

use crate::support::lab::{Keys, Lab, eventually};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::variant::{Driver, Variant, on_each_driver};

on_each_driver!(every_packet_thread_is_confined_and_hooks_still_work);

fn every_packet_thread_is_confined_and_hooks_still_work(variant: Variant) {
    let site =
        Site::new(variant, Extra { interface: "PreDown = ip link set lo alias $(id -u)", ..INITIATING });
    let (gateway, link, pid) = (&site.gateway, &site.link, site.packet_process().as_raw_pid());
    site.host.ping("10.9.0.2");
    let of_threads = |field: &str| {
        gateway.sh(&format!("grep -h '^{field}:' /proc/{pid}/task/*/status | cut -f2- | sort -u"))
    };
    for field in ["Uid", "Gid"] {
        assert!(of_threads(field).split_whitespace().all(|id| id != "0"), "{}", of_threads(field));
    }
    let fields = ["Groups", "CapPrm", "CapEff", "CapAmb", "NoNewPrivs", "Seccomp"].map(of_threads);
    assert_eq!(fields, ["", &"0".repeat(16), &"0".repeat(16), &"0".repeat(16), "1", "2"]);
    // Another process of the same user cannot inspect the packet process.
    let user = gateway.sh(&format!("ps -o uid= -p {pid}"));
    let as_user = format!("setpriv --reuid {user} --regid {user} --clear-groups");
    assert!(gateway.fails(&format!("{as_user} cat /proc/{pid}/maps")).contains("Permission denied"));
    assert!(gateway.fails(&format!("{as_user} wg show {link}")).contains("Permission denied"));
    assert_eq!(gateway.sh(&format!("stat -c '%a %u' /var/run/wireguard/{link}.sock")), "600 0");

    site.lab.write(&format!("{link}.conf"), site.config.replace("51820", "51830"));
    gateway.sh(&format!("lanegate reload {link}"));
    site.host.ping("10.9.0.2");
    gateway.sh(&format!("lanegate down {link}; ip link show lo | grep 'alias 0'"));
}

on_each_driver!(the_seccomp_filter_refuses_no_call_that_the_gateway_needs);

/// A library whose system call the seccomp filter refuses may fall back on a slower one, which no other test would see.
fn the_seccomp_filter_refuses_no_call_that_the_gateway_needs(variant: Variant) {
    let site = Site::before_up(variant, INITIATING);
    let tracing = "strace -f -o trace -e status=successful,failed";
    let tracer = site.lab.spawn(&site.gateway, &format!("{tracing} lanegate up --foreground {}", site.file));
    eventually("it is up", || site.lab.log().contains(" is up"));
    site.host.ping("10.9.0.2");
    let (link, pid) = (&site.link, site.packet_process().as_raw_pid());
    let threads = site.gateway.sh(&format!("ls /proc/{pid}/task"));
    site.gateway.sh(&format!("lanegate status {link}; lanegate reload {link}; lanegate down {link}"));
    assert_eq!(site.lab.wait(tracer), Some(0));

    let trace = std::fs::read_to_string(site.lab.path("trace")).unwrap();
    let confined = trace.split_once(" seccomp(").unwrap().1.lines().filter_map(|line| line.split_once(' '));
    let refused =
        confined.filter(|(id, call)| threads.lines().any(|it| it == *id) && call.contains("ENOSYS"));
    let mut refused: Vec<_> = refused.map(|(_, call)| call.trim()).collect();
    // The C library falls back on `clone`, and frees memory without knowing the overcommit policy.
    // DPDK only notes a thread's NUMA node, for allocations that it never makes.
    let harmless = ["clone3(", "/proc/sys/vm/overcommit_memory", "/sys/devices/system/node/"];
    assert!(!refused.is_empty(), "the trace shows refusals");
    refused.retain(|call| !harmless.iter().any(|it| call.contains(it)));
    assert_eq!(refused, [""; 0]);
}

/// How often half of the key is in the process's memory: as bytes, in base64 or in hexadecimal.
fn copies(pid: Pid, key: &str) -> usize {
    let bytes = *key.parse::<SecretKey>().unwrap().expose();
    let pieces = [&bytes[8..], &key.as_bytes()[16..], &hex::encode(bytes).as_bytes()[20..]]
        .map(|piece| u128::from_ne_bytes(*piece.first_chunk().unwrap()));
    let memory = File::open(format!("/proc/{}/mem", pid.as_raw_pid())).unwrap();
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", pid.as_raw_pid())).unwrap();
    let count = |map: &str| {
        let (start, end) = map.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        // The region may have been unmapped meanwhile.
        let _ = memory.read_exact_at(&mut bytes, start);
        let used = bytes.chunks(4096).filter(|page| *page != [0; 4096]);
        used.flat_map(|page| page.array_windows())
            .filter(|it| pieces.contains(&u128::from_ne_bytes(**it)))
            .count()
    };
    maps.lines().filter(|map| map.contains(" rw")).map(count).sum()
}

#[test]
fn keys_that_are_no_longer_used_leave_no_copy() {
    let preshared = Keys::new().private;
    let line = format!("PresharedKey = {preshared}");
    let peer = format!("{}\n{line}", INITIATING.peer);
    let variant = Variant { driver: Driver::Kernel, architecture: "pipeline", threads: 2 };
    let site = Site::new(variant, Extra { peer: &peer, remotes_peer: &line, ..INITIATING });
    let (link, private) = (&site.link, &site.gateway_keys.private);
    site.host.ping("10.9.0.2");
    site.gateway.sh(&format!("wg showconf {link} > shown; wg syncconf {link} shown; lanegate reload {link}"));
    let processes = [site.supervisor(), site.packet_process()];
    let all_copies = || processes.map(|pid| [private, &preshared].map(|key| copies(pid, key))).concat();
    assert!(all_copies().iter().all(|copies| *copies > 0), "the search finds keys that are in use");

    let config = site.config.replace(private, &Keys::new().private).replace(&line, "");
    site.lab.write(&format!("{link}.conf"), config);
    site.gateway.sh(&format!("lanegate reload {link}"));
    eventually("the old keys are wiped", || all_copies() == [0; 4]);
    let told = site.lab.log() + &site.gateway.sh(&format!("lanegate down {link}; cat state/*/*"));
    assert!(told.contains("their_timestamp") && !told.contains(private) && !told.contains(&preshared));
}

#[test]
fn neither_process_dumps_core() {
    let lab = Lab::new();
    let (host, link) = (lab.host("a"), lab.link("a"));
    // The shell's `wait` reports a core dump wherever the machine stores it.
    let script = lab.write("crash", format!("ulimit -c unlimited; lanegate -f {link} & wait $!"));
    let shell = lab.spawn(&host, &format!("env LC_ALL=C bash {script}"));
    crate::support::lab::await_socket(&link);
    eventually("it has started", || host.succeeds(&format!("wg show {link}")));
    let supervisor = host.processes(&format!("lanegate -f {link}"))[0];
    // The kernel makes root the owner of a non-dumpable process's /proc entries, whichever user it runs as.
    let packets = host.processes("--packet-process")[0].as_raw_pid();
    assert_eq!(host.sh(&format!("stat -c %u /proc/{packets}/mem")), "0");
    kill_process(supervisor, Signal::ABORT).unwrap();
    assert_eq!(lab.wait(shell), Some(134));
    assert!(lab.log().contains("Aborted") && !lab.log().contains("core dumped"));
}

#[test]
fn the_supervisor_does_not_collect_an_endless_log_line() {
    let lab = Lab::new();
    let host = lab.host("a");
    lab.up(&host, &lab.link("a"), "[Interface]\nListenPort = 51820\n");
    let packets = host.processes("--packet-process")[0].as_raw_pid();
    host.sh(&format!("printf '~%.0s' $(seq 9000) > /proc/{packets}/fd/2"));
    let pieces =
        || lab.log().lines().map(|it| it.matches('~').count()).filter(|len| *len > 0).collect::<Vec<_>>();
    eventually("the line is logged in pieces", || pieces() == [4096, 4096]);
}

#[test]
fn it_runs_in_a_user_namespace_as_in_a_rootless_container() {
    let lab = Lab::new();
    let (host, link) = (lab.host("a"), lab.link("a"));
    let peer = format!("[Peer]\nPublicKey = {}\nAllowedIPs = 0.0.0.0/0", Keys::new().public);
    let file = lab
        .write(&format!("{link}.conf"), format!("[Interface]\nPrivateKey = {}\n{peer}", Keys::new().private));
    let script = format!(
        "lanegate up {file} >> log 2>&1; trap \"lanegate down {link}\" EXIT; lanegate status {link}; ip link"
    );
    assert!(host.sh(&format!("unshare --map-root-user --net bash -ec '{script}'")).contains("qlen 4096"));
}
