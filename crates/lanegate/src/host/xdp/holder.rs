//! Finds the process that has attached an XDP program to a link.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::host::link::own_namespace;

/// The value of a line of a file in `/proc/PID/fdinfo`.
fn field<'a>(info: &'a str, name: &str) -> Option<&'a str> {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
}

fn advice_for(process: &Path, link: u32) -> Option<String> {
    // A link's index means something only within one network namespace.
    fs::metadata(process.join("ns/net")).ok().filter(|namespace| Some(namespace.ino()) == own_namespace())?;
    let files = fs::read_dir(process.join("fdinfo")).ok()?.flatten();
    let descriptors: Vec<_> = files.filter_map(|file| fs::read_to_string(file.path()).ok()).collect();
    let is_attachment = |info: &&String| {
        field(info, "link_type") == Some("xdp") && field(info, "ifindex") == Some(&link.to_string())
    };
    descriptors.iter().find(is_attachment)?;
    // A gateway's supervisor also holds its TUN device, which has the gateway's name.
    Some(match descriptors.iter().find_map(|info| field(info, "iff")) {
        Some(name) => format!(
            "that of the gateway {name}, and two gateways cannot share an XDP port; \
             run `lanegate down {name}`, or give this one another link"
        ),
        None => {
            let name = fs::read_to_string(process.join("comm")).ok()?;
            format!("that of process {} ({:?}); stop it first", process.file_name()?.display(), name.trim())
        }
    })
}

/// Whose program is on the link, and how to free it. `None` if no process holds it, as after `ip link set xdp`.
pub fn advice(link: u32) -> Option<String> {
    let is_process =
        |entry: &fs::DirEntry| entry.file_name().to_str().is_some_and(|it| it.parse::<u32>().is_ok());
    fs::read_dir("/proc").ok()?.flatten().filter(is_process).find_map(|entry| advice_for(&entry.path(), link))
}
