//! The routing suite FRR, in a lab's host.

use crate::support::lab::{Host, Lab, eventually, tool};

pub fn start(lab: &Lab, host: &Host, config: &str) {
    let folder = lab.path(&format!("{}.frr", host.namespace)).display().to_string();
    let libraries = tool("zebra").canonicalize().unwrap().ancestors().nth(2).unwrap().display().to_string();
    // The package is only unpacked, so its group and folders are made in the command's own mount namespace.
    let run = lab.script(
        &format!("{}.run", host.namespace),
        &format!(
            "#!/bin/sh -e\nmount --bind group /etc/group; mount -t tmpfs none /var/tmp\n\
             LD_LIBRARY_PATH=$(echo {libraries}/*-linux-gnu/frr) exec \"$@\"\n"
        ),
    );
    lab.write("group", "root:x:0:\nfrrvty:x:0:root\n");
    host.sh(&format!(
        "rm -rf {folder}; mkdir {folder}; echo 'username root nopassword' > {folder}/vtysh.conf"
    ));
    let bfd_socket = format!("--bfdctl {folder}/bfd");
    for (daemon, extra) in [("zebra", ""), ("bfdd", &bfd_socket), ("bgpd", "")] {
        let files = format!("--vty_socket {folder} -z {folder}/zserv -i {folder}/{daemon}.pid -f /dev/null");
        lab.spawn(
            host,
            &format!("{run} {} -u root -g root -P 0 --log stdout {files} {extra}", tool(daemon).display()),
        );
        eventually("the daemon listens", || host.succeeds(&format!("test -S {folder}/{daemon}.vty")));
    }
    let file = lab.write(&format!("{}.frr.conf", host.namespace), config);
    host.sh(&format!(
        "{run} {} --vty_socket {folder} --config_dir {folder} -f {file}",
        tool("vtysh").display()
    ));
}
