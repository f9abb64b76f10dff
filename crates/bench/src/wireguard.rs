//! Starts Lanegate, or any other WireGuard implementation that `wg` can configure, in a network namespace.

use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};

use crate::host::{Host, fresh_link_name, require, taskset};

/// The `program` that stands for the kernel's own WireGuard.
pub const IN_KERNEL: &str = "linux";

/// The text as one word of a shell command.
fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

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
        host.spawn(&format!("{pinning} {} {options} --foreground {link}", quoted(program)))?;
        // Do not poll with `wg`: it removes a socket that is bound but does not listen yet.
        let socket = format!("/var/run/wireguard/{link}.sock");
        host.wait_until(&format!("{program} listens"), |_| UnixStream::connect(&socket).is_ok())?;
    }
    host.write(&format!("{link}.wg"), config)?;
    host.sh(&format!("wg setconf {link} {link}.wg")).map(|_| link)
}

/// Returns the link once traffic can flow. Its file is `LINK.conf` in the host's folder.
pub fn start_lanegate(host: &mut Host, config: &str) -> Result<String> {
    start_build(host, "lanegate", config)
}

/// As [`start_lanegate`], with the build that has this name or absolute path.
pub fn start_build(host: &mut Host, program: &str, config: &str) -> Result<String> {
    require(program)?;
    let link = fresh_link_name();
    host.write(&format!("{link}.conf"), config)?;
    host.spawn(&format!("{} up --foreground ./{link}.conf", quoted(program)))?;
    host.wait_until("Lanegate is up", |host| host.log().contains(" is up")).map(|()| link)
}
