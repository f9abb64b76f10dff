//! Starts the packet process, sends it requests, and relays its log.

use std::io::{BufRead, BufReader, ErrorKind};
use std::net::Shutdown;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use lanegate_dataplane::channel::{Channel, is_hang_up};
use lanegate_dataplane::messages::{Change, OpenPort, Request, StartReply, StartRequest, Statistics};
use lanegate_dataplane::recorder::{Filter, Recording};
use lanegate_dataplane::wireguard::Query;
use lanegate_packet::DropReport;
use lanegate_packet::tunnel::TunnelId;
use lanegate_wireguard::{PeerStatus, UnknownSenders};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{logging, program};

pub const FLAG: &str = "--packet-process";
/// A process that has not ended this long after its channel closed is killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// A process that takes longer to answer is stuck, and is killed. Opening NICs or loading a million peers is slow.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(300);
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);

pub struct PacketProcess {
    channel: Channel,
    child: Child,
    log_relay: Option<JoinHandle<()>>,
}

impl PacketProcess {
    /// `on_exit` runs when the process ends, for whatever reason.
    pub fn start(
        start: &StartRequest,
        descriptors: &[BorrowedFd],
        on_exit: impl FnOnce() + Send + 'static,
    ) -> Result<(Self, Vec<OpenPort>)> {
        let (ours, theirs) = UnixStream::pair()?;
        let (log, log_writer) = std::io::pipe()?;
        let child = program::this_program()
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
            process.ask::<StartReply>(start, descriptors, CHANGE_TIMEOUT)?.map_err(|cause| anyhow!(cause))?;
        Ok((process, ports))
    }

    fn ask<Reply: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
        descriptors: &[BorrowedFd],
        timeout: Duration,
    ) -> Result<Reply> {
        self.channel.0.set_write_timeout(Some(timeout))?;
        self.channel.0.set_read_timeout(Some(timeout))?;
        let reply = self.channel.send(request, descriptors).and_then(|()| self.channel.receive());
        if reply.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            let seconds = timeout.as_secs();
            tracing::error!("the packet process has not answered for {seconds} s, so it is killed");
            let _ = self.child.kill();
            // A late answer must not be taken for that of the next request.
            let _ = self.channel.0.shutdown(Shutdown::Both);
        }
        match reply {
            Err(error) if is_hang_up(&error) => Err(self.exit_error()),
            reply => Ok(reply.context("the packet process does not answer")?.0),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Stops the process, and returns an error with its exit status. Its last output is in the log by then.
    pub fn exit_error(&mut self) -> anyhow::Error {
        self.stop();
        let how = self.child.wait().map(|status| format!(" ({status})")).unwrap_or_default();
        anyhow!("the packet process has ended{how}")
    }

    pub fn apply(&mut self, changes: Vec<Change>, sockets: &[BorrowedFd]) -> Result<()> {
        if changes.is_empty() { Ok(()) } else { self.ask(&Request::Apply(changes), sockets, CHANGE_TIMEOUT) }
    }

    pub fn statuses(&mut self, tunnels: Vec<TunnelId>) -> Result<Vec<(TunnelId, PeerStatus)>> {
        let request = Request::WireGuard(Query::Statuses(tunnels.clone()));
        let statuses: Vec<PeerStatus> = self.ask(&request, &[], QUERY_TIMEOUT)?;
        Ok(tunnels.into_iter().zip(statuses).collect())
    }

    pub fn peer_events(&mut self) -> Result<(Vec<(TunnelId, PeerStatus)>, UnknownSenders)> {
        self.ask(&Request::WireGuard(Query::Events), &[], QUERY_TIMEOUT)
    }

    pub fn unknown_senders(&mut self) -> Result<UnknownSenders> {
        self.ask(&Request::WireGuard(Query::UnknownSenders), &[], QUERY_TIMEOUT)
    }

    pub fn statistics(&mut self) -> Result<Statistics> {
        self.ask(&Request::Statistics, &[], QUERY_TIMEOUT)
    }

    pub fn tunnel_drops(&mut self, tunnels: Vec<TunnelId>) -> Result<Vec<(TunnelId, DropReport)>> {
        self.ask(&Request::TunnelDrops(tunnels), &[], QUERY_TIMEOUT)
    }

    pub fn capture(&mut self, filter: Option<Filter>) -> Result<Recording> {
        self.ask(&Request::Capture(filter), &[], QUERY_TIMEOUT)
    }

    /// Closes the channel and waits for the process to exit. After [`EXIT_TIMEOUT`] the process is killed.
    pub fn stop(&mut self) {
        let _ = self.channel.0.shutdown(Shutdown::Both);
        let deadline = Instant::now() + EXIT_TIMEOUT;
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
