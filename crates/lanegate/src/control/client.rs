//! The commands' end of the control socket.

use std::fmt::Write as _;
use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, bail};
use lanegate_wireguard::PublicKey;
use rustix::io::Errno;
use zeroize::Zeroizing;

use super::{Request, Task};
use crate::config::Peer;
use crate::link_name::LinkName;
use crate::wireguard::uapi::{Lines, secret_hex};

pub enum Reply {
    /// The request has succeeded. JSON or pcapng may follow on the connection.
    Done(BufReader<UnixStream>),
    NotRunning,
    /// The gateway was not started by `lanegate up`, and may be another implementation.
    Unsupported,
}

pub fn ask(name: &LinkName, task: Task) -> Result<Reply> {
    ask_within(name, &Request::Task(task), None)
}

/// `timeout` applies to each read of the reply.
pub fn ask_within(name: &LinkName, request: &Request, timeout: Option<Duration>) -> Result<Reply> {
    exchange(name, &request.text(), timeout)
}

/// Adds a peer as `wg set` would, or removes it if `peer` is `None`.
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

fn exchange(name: &LinkName, request: &str, timeout: Option<Duration>) -> Result<Reply> {
    let Some(mut stream) = name.connect()? else { return Ok(Reply::NotRunning) };
    stream.set_read_timeout(timeout)?;
    let is_sent = stream.write_all(request.as_bytes()).and_then(|()| stream.write_all(b"\n")).is_ok();
    let (mut lines, mut errors, mut errno) = (Lines::new(BufReader::new(stream)), Vec::new(), None);
    loop {
        let line = match lines.next() {
            Ok(Some(line)) if is_sent => line,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                bail!(
                    "{name} does not answer; its process is stopped or stuck, so see its log, or kill it and run `up`"
                )
            }
            _ => break,
        };
        match line.split_once('=') {
            Some(("note", note)) => _ = writeln!(io::stderr(), "{note}"),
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
