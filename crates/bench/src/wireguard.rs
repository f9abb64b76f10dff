//! Starts Lanegate, or any other WireGuard implementation that `wg` can configure, in a network namespace.

use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};

use crate::host::{Host, fresh_link_name, require, taskset};

/// The `program` that stands for the kernel's own WireGuard.
pub const IN_KERNEL: &str = "linux";

/// Returns the tunnel's link, which is still down. `config` is for `wg setconf`, and `cpus` a list for `taskset`.
pub fn start(host: &mut Host, program: &str, config: &str, cpus: Option<&str>) -> Result<String> {
    require("wg")?;
    let link = fresh_link_name();
    if program == IN_KERNEL {
        let added = host.sh(&format!("ip link add {link} type wireguard"));
        added.ok().context("this kernel has no WireGuard")?;
    } else {
        require(program)?;
        let options =
            if ["boringtun-cli", "gotatun"].contains(&program) { "--disable-drop-privileges" } else { "" };
        let pinning = taskset(cpus);
        host.spawn(&format!("{pinning} '{}' {options} --foreground {link}", program.replace('\'', r"'\''")))?;
        // Do not poll with `wg`: it removes a socket that is bound but does not listen yet.
        let socket = format!("/var/run/wireguard/{link}.sock");
        host.wait_until(&format!("{program} listens"), |_| UnixStream::connect(&socket).is_ok())?;
    }
    host.write(&format!("{link}.wg"), config)?;
    host.sh(&format!("wg setconf {link} {link}.wg")).map(|_| link)
}

/// Returns the link once traffic can flow. Its file is `LINK.conf` in the host's folder.
pub fn start_lanegate(host: &mut Host, config: &str) -> Result<String> {
    require("lanegate")?;
    let link = fresh_link_name();
    host.write(&format!("{link}.conf"), config)?;
    host.spawn(&format!("lanegate up --foreground ./{link}.conf"))?;
    host.wait_until("Lanegate is up", |host| host.log().contains(" is up")).map(|()| link)
}
