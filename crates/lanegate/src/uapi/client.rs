//! Asks a running gateway for something.

use std::fmt::Write as _;
use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use lanegate_wireguard::PublicKey;
use rustix::io::Errno;
use zeroize::Zeroizing;

use super::get::secret_hex;
use super::lines::Lines;
use super::{Request, Task};
use crate::config::Peer;
use crate::link_name::LinkName;

pub enum Reply {
    /// With the connection, on which more may follow.
    Done(BufReader<UnixStream>),
    NotRunning,
    /// It was not started by `lanegate up`, and may be another implementation.
    Unsupported,
}

pub fn ask(name: &LinkName, task: Task) -> Result<Reply> {
    ask_within(name, &Request::Task(task), None)
}

/// `patience` holds for each part of the reply.
pub fn ask_within(name: &LinkName, request: &Request, patience: Option<Duration>) -> Result<Reply> {
    exchange(name, &request.text(), patience)
}

/// Adds a peer as `wg set` would, or removes it if there is none to describe.
pub fn set_peer(name: &LinkName, key: &PublicKey, peer: Option<&Peer>) -> Result<Reply> {
    let mut request = Zeroizing::new(String::with_capacity(4096));
    writeln!(request, "set=1\npublic_key={}", hex::encode(key.0))?;
    match peer {
        None => writeln!(request, "remove=true")?,
        Some(peer) => {
            writeln!(request, "preshared_key={}", *secret_hex(&peer.preshared_key))?;
            peer.allowed_ips.iter().try_for_each(|prefix| writeln!(request, "allowed_ip={prefix}"))?;
        }
    }
    exchange(name, &request, None)
}

/// `None` if no one listens.
pub fn connect(name: &LinkName) -> Result<Option<UnixStream>> {
    let path = name.socket_path();
    match UnixStream::connect(&path) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
            Ok(None)
        }
        stream => stream.map(Some).with_context(|| format!("cannot open {}; only root may", path.display())),
    }
}

fn exchange(name: &LinkName, request: &str, patience: Option<Duration>) -> Result<Reply> {
    let Some(mut stream) = connect(name)? else { return Ok(Reply::NotRunning) };
    stream.set_read_timeout(patience)?;
    let is_sent = stream.write_all(request.as_bytes()).and_then(|()| stream.write_all(b"\n")).is_ok();
    let (mut lines, mut errors, mut errno) = (Lines::new(BufReader::new(stream)), Vec::new(), None);
    loop {
        let line = match lines.next() {
            Ok(Some(line)) if is_sent => line,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => bail!("{name} does not answer"),
            _ => break,
        };
        match line.split_once('=') {
            Some(("note", note)) => eprintln!("{note}"),
            Some(("error", error)) => errors.push(error.to_owned()),
            Some(("errno", number)) => errno = number.parse::<i32>().ok().map(i32::abs),
            _ => {}
        }
    }
    match errno {
        Some(0) => Ok(Reply::Done(lines.reader)),
        Some(errno) if errno == Errno::NOTSUP.raw_os_error() => Ok(Reply::Unsupported),
        None => Ok(Reply::Unsupported),
        Some(errno) if errors.is_empty() => bail!("{name} refuses: {}", io::Error::from_raw_os_error(errno)),
        Some(_) => bail!("{}", errors.join("\n")),
    }
}
