//! A full or stalled disk holds up neither packets nor commands, and the log says what it has lost.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{audit_line, audit_records, json_lines};
use crate::support::hub::{Hub, SERVER};
use crate::support::lab::{await_socket, eventually};
use crate::support::variant::Driver;

#[test]
fn records_wait_for_a_full_disk_and_those_that_are_lost_are_counted() {
    let hub @ Hub { gateway, alice, link, lab, .. } =
        &Hub::before_up(Driver::Kernel, "NAT = wan", "Name = alice");
    let file = lab.write(&hub.file(), format!("{}[Interface]\n{}", hub.config, audit_line(lab)));
    // The gateway's hour begins now, so that no hourly totals are among the lost records.
    lab.step_clock(Duration::from_secs(3600 - jiff::Timestamp::now().as_second() as u64 % 3600));
    // The small disk exists only in the mount namespace that the gateway starts in.
    let on_disk = format!("mkdir logs; mount -t tmpfs -o size=64k disk logs; exec lanegate up -f {file}");
    let pid = lab.spawn(gateway, &format!("bash -ec '{on_disk}'")).as_raw_pid();
    await_socket(link);
    let logs = format!("/proc/{pid}/root{}", lab.path("logs").display());
    let records = || json_lines(&gateway.sh(&format!("cat {logs}/audit.jsonl")));
    let warnings = || gateway.status(link)["warnings"].to_string();
    let add_while_full = |name: &str| {
        gateway.fails(&format!("cat /dev/zero > {logs}/filling"));
        hub.peer("add", &format!("{name}{{1..40}}"));
        eventually("the status warns", || warnings().contains("No space left"));
    };
    let count = |name: &str| {
        records().iter().filter(|it| it["peer"].as_str().is_some_and(|it| it.starts_with(name))).count()
    };
    alice.ping(SERVER[0]);
    eventually("Alice is logged", || gateway.succeeds(&format!("grep -q '\"connect' {logs}/audit.jsonl")));

    add_while_full("waiting");
    alice.ping(SERVER[0]);
    assert!(gateway.status(link)["healthy"] == true);
    gateway.sh(&format!("rm {logs}/filling"));
    eventually("the records have waited", || warnings() == "[]");
    assert_eq!(count("waiting"), 40);

    add_while_full("lost");
    gateway.sh(&format!("lanegate upgrade {link}; rm {logs}/filling"));
    eventually("the next supervisor tells of the gap", || {
        gateway.succeeds(&format!("grep -q '\"event\":\"lost' {logs}/audit.jsonl"))
    });
    let lost = records().iter().find(|it| it["event"] == "lost").unwrap()["records"].as_u64().unwrap();
    assert!(lost > 0 && lost as usize + count("lost") == 40, "{lost} of {:#?}", records());
}

#[test]
fn a_stalled_disk_holds_up_nothing() {
    let hub @ Hub { gateway, internet, alice, link, lab, .. } =
        &Hub::before_up(Driver::Xdp, "NAT = wan\nAuditFlows = on", "");
    // No one reads this pipe, so the gateway's write never returns.
    gateway.sh("mkdir logs; mkfifo logs/audit.jsonl");
    let pipe = std::fs::File::options().read(true).write(true).open(lab.path("logs/audit.jsonl")).unwrap();
    lab.up(gateway, link, &format!("{}[Interface]\n{}", hub.config, audit_line(lab)));
    alice.ping(SERVER[0]);
    for port in 10_000..11_000 {
        alice.udp(&format!("0.0.0.0:{port}")).send_to(b"", (SERVER[0], 9)).unwrap();
    }
    eventually("the pipe is full", || {
        poll(&mut [PollFd::new(&pipe, PollFlags::OUT)], Some(&Timespec::default())) == Ok(0)
    });
    std::thread::sleep(Duration::from_millis(300));
    alice.exchange_file(internet, SERVER[0], 1 << 20);
    hub.peer("add", "carl");
    gateway.sh(&format!("rm logs/audit.jsonl; lanegate restart {}", hub.file()));
    eventually("the log tells of the gap", || {
        audit_records(lab).iter().any(|it| it["records"].as_u64() > Some(100))
    });
}
