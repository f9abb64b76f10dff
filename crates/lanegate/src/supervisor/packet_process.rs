//! Starts the packet process, sends it requests, and relays its log.
//!
//! That process reads hostile packets, so it may have been taken over. Nothing that it sends or withholds may make the
//! supervisor wait for ever, run out of memory or lose a peer.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use lanegate_dataplane::channel::{Bytes, Channel, MAX_MESSAGE_BYTES, encode, is_hang_up};
use lanegate_dataplane::messages::{
    Change, ExportReply, ImportReply, MAX_NAT_PAGES, OpenPort, Request, StartReply, StartRequest, Statistics,
};
use lanegate_dataplane::peers::Query;
use lanegate_dataplane::recorder::{Filter, Recording};
use lanegate_dataplane::{esp, wireguard};
use lanegate_engine::clock;
use lanegate_esp::{Notice, SaId, SaReport};
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{DropReport, Time, TokenBucket};
use lanegate_router::{MappingEvents, MirrorChanges, NatFlow};
use lanegate_wireguard::{PeerStatus, UnknownSenders};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{logging, program};

pub const FLAG: &str = "--packet-process";
/// A process that has not ended this long after its channel closed is killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// A process that takes longer to answer is stuck, and is killed. Opening NICs or loading a million peers is slow.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(300);
const EXPORT_TIMEOUT: Duration = Duration::from_secs(60);
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
/// A reply may have this many bytes, which is enough for a capture, and `REPLY_BYTES_PER_TUNNEL` more for each tunnel.
const REPLY_BYTES: usize = 32 << 20;
const REPLY_BYTES_PER_TUNNEL: usize = 1 << 10;
/// A longer line of the process's log is relayed in pieces.
const MAX_LINE_LEN: u64 = 4096;
/// The rate limit for the process's log: a burst of `LINE_BURST` lines, and then ten a second.
const LINE_COST: Duration = Duration::from_millis(100);
const LINE_BURST: u32 = 2000;

/// An encoded request, with its descriptors.
type Postponed = (Bytes, Vec<OwnedFd>);

pub struct PacketProcess {
    pub request: StartRequest,
    /// What the next packet process needs to adopt the XDP ports.
    pub xdp_sockets: Vec<OwnedFd>,
    /// Until [`Self::open_ports`], the start request and every change since. Afterwards empty.
    postponed: Vec<Postponed>,
    channel: Channel,
    child: Child,
    log_relay: Option<JoinHandle<()>>,
}

/// Passes each line of the process's log to `relay`, as plain text of bounded length and at a bounded rate.
fn read_log(log: impl Read, mut relay: impl FnMut(&str)) {
    let (mut log, mut rate_limit, mut is_over_limit) = (BufReader::new(log), TokenBucket::default(), false);
    let mut line = Vec::new();
    while log.by_ref().take(MAX_LINE_LEN).read_until(b'\n', &mut line).is_ok_and(|len| len > 0) {
        let now = clock::time();
        is_over_limit &= !rate_limit.is_full(now);
        if rate_limit.take(now, LINE_COST, LINE_BURST) {
            relay(&String::from_utf8_lossy(line.trim_ascii_end()).replace(char::is_control, " "));
        } else if !std::mem::replace(&mut is_over_limit, true) {
            relay("the packet process logs too much, so some of its lines are left out");
        }
        line.clear();
    }
}

fn postpone(request: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<Postponed> {
    Ok((encode(request)?, descriptors.iter().map(BorrowedFd::try_clone_to_owned).collect::<io::Result<_>>()?))
}

fn ask_postponed<Reply: DeserializeOwned>(
    channel: &mut Channel,
    (request, descriptors): Postponed,
) -> io::Result<(Reply, Vec<OwnedFd>)> {
    channel.send_bytes(&request, &descriptors.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
    channel.receive()
}

impl PacketProcess {
    /// The process only waits until [`Self::open_ports`]. `on_exit` runs when it ends, for whatever reason.
    pub fn start(
        request: StartRequest,
        descriptors: &[BorrowedFd],
        on_exit: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let (mut command, start) = (program::this_program(), postpone(&request, descriptors)?);
        command.arg(FLAG).stdin(Stdio::from(OwnedFd::from(theirs)));
        let mut process =
            Self::spawn(request, command, ours, on_exit).context("cannot start the packet process")?;
        process.postponed.push(start);
        Ok(process)
    }

    fn spawn(
        request: StartRequest,
        mut command: Command,
        socket: UnixStream,
        on_exit: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        let (log, log_writer) = std::io::pipe()?;
        let child = command.stdout(log_writer.try_clone()?).stderr(log_writer).spawn()?;
        let log_relay = Some(std::thread::spawn(move || {
            read_log(log, logging::relay);
            on_exit();
        }));
        let channel = Channel { max_len: REPLY_BYTES, ..Channel::new(socket) };
        Ok(Self { request, xdp_sockets: Vec::new(), postponed: Vec::new(), channel, child, log_relay })
    }

    /// Has the process open its ports and confine itself. Only then does it get the changes so far, which hold keys.
    pub fn open_ports(&mut self) -> Result<Vec<OpenPort>> {
        let mut postponed = std::mem::take(&mut self.postponed).into_iter();
        let start = postponed.next().context("the ports are open already")?;
        let reply: StartReply;
        (reply, self.xdp_sockets) = self.talk(CHANGE_TIMEOUT, |channel| ask_postponed(channel, start))?;
        let ports = reply.map_err(|cause| anyhow!(cause))?;
        for change in postponed {
            self.talk(CHANGE_TIMEOUT, |channel| ask_postponed::<()>(channel, change))?;
        }
        Ok(ports)
    }

    /// A process that fails `exchange`, or does not finish it within `timeout`, is killed.
    fn talk<T>(
        &mut self,
        timeout: Duration,
        exchange: impl FnOnce(&mut Channel) -> io::Result<T>,
    ) -> Result<T> {
        ensure!(self.postponed.is_empty(), "the packet process has not opened its ports yet");
        self.channel.deadline = Some(Instant::now() + timeout);
        exchange(&mut self.channel).map_err(|error| match error.kind() {
            _ if is_hang_up(&error) => self.exit_error(),
            ErrorKind::TimedOut => self.kill(&format!("has not answered for {} s", timeout.as_secs())),
            _ => self.kill(&format!("does not answer properly ({error})")),
        })
    }

    fn ask<Reply: DeserializeOwned>(
        &mut self,
        request: &Request,
        descriptors: &[BorrowedFd],
        timeout: Duration,
    ) -> Result<Reply> {
        self.talk(timeout, |channel| {
            Ok(channel.send(request, descriptors).and_then(|()| channel.receive())?.0)
        })
    }

    fn change(&mut self, request: &Request, descriptors: &[BorrowedFd]) -> Result<()> {
        if self.postponed.is_empty() {
            return self.ask(request, descriptors, CHANGE_TIMEOUT);
        }
        self.postponed.push(postpone(request, descriptors)?);
        Ok(())
    }

    /// Ends a process that has failed a request. It may lack a change, and the rest of its reply must not be taken for
    /// the next one.
    fn kill(&mut self, fault: &str) -> anyhow::Error {
        tracing::error!("the packet process {fault}, so it is killed");
        let _ = self.child.kill();
        let _ = self.channel.socket.shutdown(Shutdown::Both);
        anyhow!("the packet process {fault}")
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
        for change in &changes {
            if let Change::WireGuard(wireguard::Change::AddPeer(tunnel, _)) = change {
                let len = REPLY_BYTES + (tunnel.index() + 1) * REPLY_BYTES_PER_TUNNEL;
                self.channel.max_len = self.channel.max_len.max(len);
            }
        }
        if changes.is_empty() { Ok(()) } else { self.change(&Request::Apply(changes), sockets) }
    }

    pub fn change_mirror(&mut self, changes: MirrorChanges) -> Result<()> {
        self.change(&Request::Mirror(changes), &[])
    }

    pub fn statuses(&mut self, tunnels: Vec<TunnelId>) -> Result<Vec<(TunnelId, PeerStatus)>> {
        let request = Request::Peers(Query::Statuses(tunnels.clone()));
        let statuses: Vec<PeerStatus> = self.ask(&request, &[], QUERY_TIMEOUT)?;
        // The peers that a short list leaves out would be missing from `wg show`, and from the file after `SaveConfig`.
        if statuses.len() != tunnels.len() {
            return Err(self.kill(&format!("reports {} peers instead of {}", statuses.len(), tunnels.len())));
        }
        Ok(tunnels.into_iter().zip(statuses).collect())
    }

    pub fn peer_events(&mut self) -> Result<(Vec<(TunnelId, PeerStatus)>, UnknownSenders)> {
        self.ask(&Request::Peers(Query::Events), &[], QUERY_TIMEOUT)
    }

    pub fn moves(&mut self) -> Result<Vec<(TunnelId, Option<Duration>)>> {
        self.ask(&Request::Peers(Query::Moves), &[], QUERY_TIMEOUT)
    }

    pub fn unknown_senders(&mut self) -> Result<UnknownSenders> {
        self.ask(&Request::Peers(Query::UnknownSenders), &[], QUERY_TIMEOUT)
    }

    /// The process writes to this eventfd whenever it has [`Self::notices`].
    pub fn wake_for_notices(&mut self, eventfd: BorrowedFd) -> Result<()> {
        self.change(&Request::Esp(esp::Request::WakeBy), &[eventfd])
    }

    pub fn notices(&mut self) -> Result<Vec<Notice>> {
        self.ask(&Request::Esp(esp::Request::Notices), &[], QUERY_TIMEOUT)
    }

    pub fn sa_reports(&mut self) -> Result<HashMap<SaId, SaReport>> {
        self.ask(&Request::Esp(esp::Request::Reports), &[], QUERY_TIMEOUT)
            .map(|all: Vec<_>| all.into_iter().collect())
    }

    pub fn statistics(&mut self) -> Result<Statistics> {
        self.ask(&Request::Statistics, &[], QUERY_TIMEOUT)
    }

    pub fn tunnel_drops(&mut self, tunnels: Vec<TunnelId>) -> Result<Vec<(TunnelId, DropReport)>> {
        self.ask(&Request::TunnelDrops(tunnels), &[], QUERY_TIMEOUT)
    }

    /// Also returns whether there are more pages.
    pub fn nat_flows(&mut self, page: usize) -> Result<(Vec<NatFlow>, bool)> {
        let (flows, has_more): (_, bool) = self.ask(&Request::NatFlows { page }, &[], QUERY_TIMEOUT)?;
        Ok((flows, has_more && page < MAX_NAT_PAGES))
    }

    pub fn log_mappings(&mut self, stays_on: bool) -> Result<MappingEvents> {
        self.ask(&Request::LogMappings(stays_on), &[], QUERY_TIMEOUT)
    }

    pub fn capture(&mut self, filter: Option<Filter>) -> Result<Recording> {
        self.ask(&Request::Capture(filter), &[], QUERY_TIMEOUT)
    }

    /// Pauses the process, and returns its encoded state and its TCP connections.
    pub fn export(&mut self) -> Result<(Bytes, Vec<OwnedFd>)> {
        let reply: ExportReply = self.ask(&Request::Export, &[], EXPORT_TIMEOUT)?;
        reply.map_err(|cause| anyhow!("the packet process cannot hand over, as {cause}"))?;
        let max_len = std::mem::replace(&mut self.channel.max_len, MAX_MESSAGE_BYTES);
        let state = self.talk(EXPORT_TIMEOUT, Channel::receive_bytes);
        self.channel.max_len = max_len;
        state
    }

    /// Returns when the exporter has paused.
    pub fn import(&mut self, state: &[u8], connections: &[BorrowedFd], are_tunnels_up: bool) -> Result<Time> {
        let (reply, _): (ImportReply, _) = self.talk(CHANGE_TIMEOUT, |channel| {
            channel.send(&Request::Import { are_tunnels_up }, &[])?;
            channel.send_bytes(state, connections).and_then(|()| channel.receive())
        })?;
        reply.map(Into::into).map_err(|cause| anyhow!(cause))
    }

    /// Does nothing to a process that is not paused.
    pub fn resume(&mut self) -> Result<()> {
        self.ask(&Request::Resume, &[], QUERY_TIMEOUT)
    }

    /// Closes the channel and waits for the process to exit. After [`EXIT_TIMEOUT`] the process is killed.
    pub fn stop(&mut self) {
        self.xdp_sockets.clear();
        let _ = self.channel.socket.shutdown(Shutdown::Both);
        let deadline = Instant::now() + EXIT_TIMEOUT;
        while matches!(self.child.try_wait(), Ok(None)) {
            if Instant::now() > deadline {
                let _ = self.child.kill();
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        // The log stays open for good if the process has passed its descriptor on, so this wait is bounded too.
        let (log_relay, deadline) = (self.log_relay.take(), Instant::now() + EXIT_TIMEOUT);
        while log_relay.as_ref().is_some_and(|it| !it.is_finished()) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Drop for PacketProcess {
    fn drop(&mut self) {
        self.stop();
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::process::ExitStatusExt;

    use super::*;
    use crate::supervisor::ports::PreparedPorts;

    /// A fake packet process: the child only sleeps, and `answer` serves the far end of the channel.
    fn impostor(answer: impl FnOnce(Channel) + Send + 'static) -> PacketProcess {
        let (ours, theirs) = UnixStream::pair().unwrap();
        std::thread::spawn(|| {
            let mut channel = Channel::new(theirs);
            channel.receive::<Request>().unwrap();
            answer(channel)
        });
        let mut sleep = Command::new("sleep");
        sleep.arg("60");
        let prepared =
            PreparedPorts::new(&Default::default(), &[], &[], Default::default(), Vec::new(), None).unwrap();
        PacketProcess::spawn(prepared.request, sleep, ours, || ()).unwrap()
    }

    #[track_caller]
    fn assert_killed<T>(outcome: Result<T>, mut process: PacketProcess, fault: &str) {
        let error = outcome.err().expect("the reply is refused").to_string();
        assert!(error.contains(fault), "{error}");
        assert_eq!(process.child.wait().unwrap().signal(), Some(9));
    }

    #[test]
    fn a_short_list_of_peers_is_refused() {
        let mut process = impostor(|mut channel| channel.send(&vec![PeerStatus::default()], &[]).unwrap());
        assert_killed(process.statuses(vec![TunnelId(0), TunnelId(1)]), process, "1 peers instead of 2");
    }

    #[test]
    fn a_dripped_reply_times_out() {
        let mut process = impostor(|mut channel| {
            for byte in 200usize.to_ne_bytes().into_iter().chain([0; 200]) {
                let _ = channel.socket.write_all(&[byte]);
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        let reply = process.ask::<()>(&Request::Statistics, &[], Duration::from_millis(300));
        assert_killed(reply, process, "has not answered");
    }

    #[test]
    fn a_reply_longer_than_the_peers_explain_is_refused() {
        let mut process =
            impostor(|mut channel| channel.socket.write_all(&(REPLY_BYTES + 1).to_ne_bytes()).unwrap());
        assert_killed(process.statistics(), process, "does not answer properly");
    }

    #[test]
    fn the_log_is_relayed_as_bounded_plain_lines() {
        let endless = std::io::repeat(b'x').take(u64::from(2 * LINE_BURST) * MAX_LINE_LEN);
        let mut lines = Vec::new();
        read_log((&b"one\x1b[2J\rline\n"[..]).chain(endless), |line| lines.push(line.to_owned()));
        assert_eq!(lines[0], "one [2J line");
        assert!(lines.iter().all(|line| line.len() as u64 <= MAX_LINE_LEN));
        assert_eq!(lines.iter().filter(|line| line.contains("left out")).count(), 1);
    }
}
