//! The commands' end of the control socket.

use std::fmt::Write as _;
use std::io::{self, BufReader, Write};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, bail};
use ipnet::IpNet;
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

#[derive(Debug, thiserror::Error)]
#[error("{text}")]
pub struct Refusal {
    pub errno: i32,
    text: String,
}

pub fn ask(name: &LinkName, task: Task) -> Result<Reply> {
    ask_within(name, &Request::Task(task), None)
}

/// `timeout` applies to each read of the reply.
pub fn ask_within(name: &LinkName, request: &Request, timeout: Option<Duration>) -> Result<Reply> {
    exchange(name, &request.text(), timeout, |_, _| ())
}

/// Removes some peers and sets others, as `wg set` would. Each is given with the endpoint to set, if any.
pub fn set_peers(
    name: &LinkName,
    removed: &[PublicKey],
    peers: &[(&Peer, Option<SocketAddr>)],
) -> Result<Reply> {
    let mut request = Zeroizing::new(String::from("set=1\n"));
    removed.iter().try_for_each(|key| writeln!(request, "public_key={}\nremove=true", hex::encode(key.0)))?;
    for (peer, endpoint) in peers {
        writeln!(request, "public_key={}", hex::encode(peer.public_key.0))?;
        writeln!(request, "preshared_key={}", *secret_hex(&peer.preshared_key))?;
        endpoint.iter().try_for_each(|endpoint| writeln!(request, "endpoint={endpoint}"))?;
        writeln!(
            request,
            "persistent_keepalive_interval={}\nreplace_allowed_ips=true",
            peer.persistent_keepalive
        )?;
        peer.allowed_ips.iter().try_for_each(|prefix| writeln!(request, "allowed_ip={prefix}"))?;
    }
    exchange(name, &request, None, |_, _| ())
}

/// Each running peer's key and prefixes, as `wg show` has them.
pub fn running_peers(name: &LinkName) -> Result<Vec<(PublicKey, Vec<IpNet>)>> {
    let mut peers = Vec::<(PublicKey, Vec<IpNet>)>::new();
    exchange(name, "get=1\n", None, |key, value| match (key, peers.last_mut()) {
        ("public_key", _) => {
            peers.extend(hex::FromHex::from_hex(value).map(|key| (PublicKey(key), Vec::new())))
        }
        ("allowed_ip", Some((_, prefixes))) => prefixes.extend(value.parse::<IpNet>()),
        _ => {}
    })?;
    Ok(peers)
}

/// `on_line` gets the keys and values of the reply that are not about its outcome.
fn exchange(
    name: &LinkName,
    request: &str,
    timeout: Option<Duration>,
    mut on_line: impl FnMut(&str, &str),
) -> Result<Reply> {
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
            Some((key, value)) => on_line(key, value),
            None => {}
        }
    }
    match errno {
        Some(0) => Ok(Reply::Done(lines.reader)),
        Some(errno) if errno == Errno::NOTSUP.raw_os_error() => Ok(Reply::Unsupported),
        None => Ok(Reply::Unsupported),
        Some(errno) if errors.is_empty() => bail!("{name} refuses: {}", io::Error::from_raw_os_error(errno)),
        Some(errno) => Err(Refusal { errno, text: errors.join("\n") }.into()),
    }
}
