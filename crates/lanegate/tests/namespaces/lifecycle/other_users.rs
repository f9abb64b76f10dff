//! Nothing that a local user without privileges locks or holds open keeps the gateway's commands or metrics waiting.

use std::io::Read;
use std::net::TcpStream;

use crate::monitoring::metrics::{SCRAPE, ask};
use crate::support::lab::{Keys, Lab, PATIENCE, eventually};
use crate::support::traffic::{SILENCE, uninterrupted};

const AS_USER: &str = "setpriv --reuid 4242 --regid 4242 --clear-groups";

#[test]
fn a_users_locks_hold_up_no_command() {
    let lab = Lab::new();
    let (host, link, key) = (lab.host("a"), lab.link("a"), Keys::new().private);
    let config = format!(
        "[Interface]\nPrivateKey = {key}\nListenPort = 1\nAddress = 10.9.0.1/24\nSaveConfig = true\n"
    );
    let file = lab.write(&format!("{link}.conf"), config);
    // The lab's folder `run` stands in for the control sockets' folder, so that no other test meets these locks.
    host.sh(&format!("chmod 755 .; chmod 644 {file}; mkdir -p -m 755 run /var/run/wireguard"));
    for path in ["run", ".", &file] {
        lab.spawn(&host, &format!("{AS_USER} flock --no-fork --shared {path} sleep 200"));
        eventually("the user has the lock", || !host.succeeds(&format!("flock --nonblock {path} true")));
    }
    let run_all = || {
        host.sh(&format!(
            "unshare --mount timeout {} bash -ec 'mount --bind run /var/run/wireguard
                 lanegate up {file}; lanegate peer add {file} phone --endpoint 192.0.2.1 --no-qr
                 lanegate restart {file}; lanegate peer remove {file} phone; lanegate down {file}' >> log 2>&1",
            PATIENCE.as_secs()
        ))
    };
    run_all();
    assert_eq!(host.sh("find . -name '*.lock'"), "");

    // In a folder like /tmp, the user can also take the name of our lock file.
    host.sh("chmod 1777 .");
    lab.spawn(&host, &format!("{AS_USER} flock --no-fork .lanegate.lock sleep 200"));
    eventually("the user has the lock", || {
        !host.succeeds("test ! -e .lanegate.lock || flock -n 0 < .lanegate.lock")
    });
    run_all();
}

#[test]
fn idle_connections_keep_no_scrape_out() {
    let lab = Lab::new();
    let (host, address) = (lab.host("a"), "127.0.0.1:9586");
    lab.up(&host, &lab.link("a"), &format!("[Interface]\nMetrics = {address}\n"));
    let mut idle: Vec<_> = host.enter(|| (0..40).map(|_| TcpStream::connect(address).unwrap()).collect());
    assert!(ask(&host, address, SCRAPE).starts_with("HTTP/1.1 200"));
    // This is less than the time after which any idle connection is closed.
    idle[0].set_read_timeout(Some(3 * SILENCE)).unwrap();
    assert_eq!(uninterrupted(|| idle[0].read(&mut [0])).unwrap(), 0, "the oldest connection has made room");
}
