//! The file's `DNS`.

use rustix::process::{Signal, kill_process};

use super::wg_quick::mock_resolvconf;
use crate::support::lab::Lab;

#[test]
fn a_name_server_may_name_its_link() {
    let lab = Lab::new();
    let (host, link) = (lab.host("a"), lab.link("a"));
    mock_resolvconf(&lab, &host);
    let file = lab.up(&host, &link, "[Interface]\nDNS = fe80::1%eth0, [fe80::2%br-lan.7], 10.9.0.53\n");
    let servers = ["fe80::1%eth0", "fe80::2%br-lan.7", "10.9.0.53"];
    assert_eq!(host.sh("cat dns"), servers.map(|it| format!("nameserver {it}")).join("\n"));
    for command in ["check", "strip"] {
        assert!(host.sh(&format!("lanegate {command} {file}")).contains(&servers.join(", ")));
    }
    // The journal of a crash holds them too.
    kill_process(host.processes("lanegate up")[0], Signal::KILL).unwrap();
    assert_eq!(host.sh(&format!("lanegate down {link}; cat dns")), "");

    for wrong in ["fe80::1%", "fe80::1%a/b", "10.0.0.1:53%eth0"] {
        let file = lab.write("wrong.conf", format!("[Interface]\nDNS = {wrong}\n"));
        assert!(host.fails(&format!("lanegate check {file}")).contains("like fe80::1%eth0"));
    }
}
