//! `lanegate capture`: copies a running gateway's pcapng stream to a file or to standard output, as it is or as pcap.

use std::fs::{File, Permissions};
use std::io::{self, IsTerminal};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::output::unless_closed;
use crate::config::locate;
use crate::control::client::{self, Reply};
use crate::control::{CaptureOptions, Request};
use crate::link_name::LinkName;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_name = "NAME|FILE")]
    target: PathBuf,
    /// Only this peer's packets, by name or public key
    #[arg(long)]
    peer: Option<String>,
    /// Only the packets that are dropped
    #[arg(long)]
    drops: bool,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    write: Option<PathBuf>,
    /// Stop after this many packets
    #[arg(short, long)]
    count: Option<u64>,
    /// Write classic pcap, which tcpdump reads. It has no comments with peers and drop reasons
    #[arg(long)]
    pcap: bool,
}

/// Only its owner may read the file, as it holds the tunnel's packets in plaintext.
fn create_private(path: &Path) -> io::Result<File> {
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    if file.metadata()?.is_file() {
        file.set_permissions(Permissions::from_mode(0o600))?;
    }
    Ok(file)
}

pub fn run(Arguments { target, peer, drops, write, count, pcap }: Arguments) -> Result<()> {
    let (name, path) = (LinkName::of_file(&locate(&target))?, write.filter(|path| path.as_os_str() != "-"));
    ensure!(
        path.is_some() || !io::stdout().is_terminal(),
        "a capture is not for a terminal; add `-w FILE`, `| tshark -r -`, or `--pcap | tcpdump -nr -`"
    );
    let request = Request::Capture(CaptureOptions { peer, only_drops: drops, count });
    let mut packets = match client::ask_within(&name, &request, None)? {
        Reply::Done(packets) => packets,
        Reply::NotRunning => bail!("{name} is not running"),
        Reply::Unsupported => bail!("{name} does not answer as Lanegate does"),
    };
    let create =
        |path: &PathBuf| create_private(path).with_context(|| format!("cannot write {}", path.display()));
    let mut out =
        path.as_ref().map_or_else(|| Ok(io::stdout().as_fd().try_clone_to_owned()?.into()), create)?;
    // At a signal we close our side. The gateway then sends what it has, so that the file ends with a whole packet.
    // A second signal does not wait.
    let (mut signals, connection) = (Signals::new([SIGINT, SIGTERM])?, packets.get_ref().try_clone()?);
    std::thread::spawn(move || {
        let mut steps = signals.forever().zip([Shutdown::Write, Shutdown::Both]);
        steps.try_for_each(|(_, how)| connection.shutdown(how))
    });
    tracing::info!("capturing on {name}");
    if !pcap {
        return Ok(unless_closed(io::copy(&mut packets, &mut out)).map(drop)?);
    }
    if let Some(missed @ 1..) = unless_closed(crate::pcap::convert(packets, out))? {
        tracing::warn!("the capture has missed {missed} packets, as they were not read in time");
    }
    Ok(())
}
