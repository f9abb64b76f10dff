//! The packet process as the supervisor sees it.

use std::io::{BufRead, BufReader, ErrorKind};
use std::net::Shutdown;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use lanegate_packet::tunnel::TunnelId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::{
    Change, Channel, News, OpenPort, Report, Request, Start, Started, Statuses, is_hang_up,
};
use crate::capture::{Catch, Filter};
use crate::{logging, process};

pub const FLAG: &str = "--packet-process";
/// After this long without its channel, the process is killed.
const EXIT_TIME: Duration = Duration::from_secs(5);
/// A process that takes longer to answer is stuck, and is killed. Opening NICs or loading a million peers is slow.
const LONGEST_WORK: Duration = Duration::from_secs(300);
const LONGEST_LOOK: Duration = Duration::from_secs(10);

pub struct PacketProcess {
    channel: Channel,
    child: Child,
    log_relay: Option<JoinHandle<()>>,
}

impl PacketProcess {
    /// `on_exit` runs when the process ends, for whatever reason.
    pub fn start(
        start: &Start,
        descriptors: &[BorrowedFd],
        on_exit: impl FnOnce() + Send + 'static,
    ) -> Result<(Self, Vec<OpenPort>)> {
        let (ours, theirs) = UnixStream::pair()?;
        let (log, log_writer) = std::io::pipe()?;
        let child = process::this_program()
            .arg(FLAG)
            .stdin(Stdio::from(OwnedFd::from(theirs)))
            .stdout(log_writer.try_clone()?)
            .stderr(log_writer)
            .spawn()
            .context("cannot start the packet process")?;
        let log_relay = std::thread::spawn(move || {
            let lines = BufReader::new(log).split(b'\n').map_while(Result::ok);
            lines.for_each(|line| logging::relay(&String::from_utf8_lossy(&line)));
            on_exit();
        });
        let mut process = Self { channel: Channel(ours), child, log_relay: Some(log_relay) };
        let ports =
            process.ask::<Started>(start, descriptors, LONGEST_WORK)?.map_err(|cause| anyhow!(cause))?;
        Ok((process, ports))
    }

    fn ask<Reply: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
        descriptors: &[BorrowedFd],
        patience: Duration,
    ) -> Result<Reply> {
        self.channel.0.set_write_timeout(Some(patience))?;
        self.channel.0.set_read_timeout(Some(patience))?;
        let reply = self.channel.send(request, descriptors).and_then(|()| self.channel.receive());
        if reply.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            tracing::error!(
                "the packet process has not answered for {} s, so it is killed",
                patience.as_secs()
            );
            let _ = self.child.kill();
            // A late answer must not be taken for that of the next request.
            let _ = self.channel.0.shutdown(Shutdown::Both);
        }
        match reply {
            Err(error) if is_hang_up(&error) => Err(self.ending()),
            reply => Ok(reply.context("the packet process does not answer")?.0),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Says how it has ended. What it has printed is in the log by then.
    pub fn ending(&mut self) -> anyhow::Error {
        self.stop();
        let how = self.child.wait().map(|status| format!(" ({status})")).unwrap_or_default();
        anyhow!("the packet process has ended{how}")
    }

    pub fn apply(&mut self, changes: &[Change], sockets: &[BorrowedFd]) -> Result<()> {
        if changes.is_empty() { Ok(()) } else { self.ask(&Request::Apply(changes), sockets, LONGEST_WORK) }
    }

    pub fn status(&mut self, tunnels: Vec<TunnelId>) -> Result<Statuses> {
        self.ask(&Request::<()>::Status(tunnels), &[], LONGEST_LOOK)
    }

    pub fn report(&mut self) -> Result<Report> {
        self.ask(&Request::<()>::Report, &[], LONGEST_LOOK)
    }

    pub fn news(&mut self) -> Result<News> {
        self.ask(&Request::<()>::News, &[], LONGEST_LOOK)
    }

    pub fn capture(&mut self, filter: Option<Filter>) -> Result<Catch> {
        self.ask(&Request::<()>::Capture(filter), &[], LONGEST_LOOK)
    }

    /// Returns when the process is gone.
    pub fn stop(&mut self) {
        let _ = self.channel.0.shutdown(Shutdown::Both);
        let deadline = Instant::now() + EXIT_TIME;
        while matches!(self.child.try_wait(), Ok(None)) {
            if Instant::now() > deadline {
                let _ = self.child.kill();
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        let _ = self.log_relay.take().map(JoinHandle::join);
    }
}

impl Drop for PacketProcess {
    fn drop(&mut self) {
        self.stop();
    }
}
