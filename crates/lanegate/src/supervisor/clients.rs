//! Serves one connection of the control socket, on that connection's own thread: `wg`, status, a capture or a task.

use std::collections::HashMap;
use std::io::{BufReader, BufWriter, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lanegate_dataplane::recorder::{Filter, PeerFilter, Record, Recording};
use lanegate_packet::tap::Layer;
use lanegate_packet::tunnel::TunnelId;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::RecvFlags;

use super::events::{Event, Handle, STOPPING};
use super::reconcile::{Desired, TooLarge};
use super::underlay::SocketError;
use super::{Supervisor, flows};
use crate::audit::{Actor, User, Via};
use crate::config::Peer;
use crate::control::request::Incoming;
use crate::control::{CaptureOptions, Request, Responder, Task};
use crate::gate::{Access, Gate, Permit};
use crate::pcapng::{LocalPorts, Writer};
use crate::resolve::Scopes;
use crate::wireguard::model::Update;
use crate::wireguard::uapi::{Lines, Snapshot, write_get};

/// How long a client may stall within a request or a reply. Between requests it may stay idle for any time.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// Waits for a request without reading it, and returns what it needs.
fn await_request(stream: &UnixStream) -> Access {
    let mut start = [0; 8];
    let _ = stream.set_read_timeout(None);
    let peeked = retry_on_intr(|| rustix::net::recv(stream, &mut start, RecvFlags::PEEK));
    let has_ended = !matches!(peeked, Ok((1.., _)));
    if has_ended || ["get=", "status=", "flows="].iter().any(|it| start.starts_with(it.as_bytes())) {
        Access::Read
    } else {
        Access::Change
    }
}

pub fn serve(stream: &Arc<UnixStream>, permit: Permit, handle: &Handle, scopes: &Scopes) {
    let mut last = stream.set_write_timeout(Some(STALL_TIMEOUT)).is_ok().then_some(permit);
    while let Some(permit) = last {
        let permit = Gate::enter_next(permit, stream, || await_request(stream));
        last = answer_requests(stream, permit, handle, scopes).unwrap_or(None);
        lanegate_dataplane::secrecy::wipe_stack();
    }
}

/// Answers a request and all that came with it. Returns the permit if more may follow. The buffers have held keys, so
/// they are freed before the next wait.
#[inline(never)]
fn answer_requests(
    stream: &UnixStream,
    permit: Permit,
    handle: &Handle,
    scopes: &Scopes,
) -> Result<Option<Permit>> {
    let (mut lines, mut out) = (Lines::new(BufReader::new(stream)), BufWriter::new(stream));
    stream.set_read_timeout(Some(STALL_TIMEOUT))?;
    loop {
        let Some(first) = lines.next()?.map(str::to_owned) else { return Ok(None) };
        let errno = match Incoming::read(&first, &mut lines, scopes)? {
            Some(Incoming::Get) => match handle.call(Supervisor::snapshot) {
                Ok(snapshot) => Ok(write_get(&snapshot, &mut out)?),
                Err(_) => Err(Errno::IO),
            },
            Some(Incoming::Set(update)) => update.and_then(|update| set(*update, stream, handle)),
            Some(Incoming::Own(request)) => {
                return answer_own(request, stream, permit, handle).map(|()| None);
            }
            None => return Ok(None),
        };
        write!(out, "errno={}\n\n", errno.err().map_or(0, |errno| -errno.raw_os_error()))?;
        out.flush()?;
        if lines.reader.buffer().is_empty() {
            return Ok(Some(permit));
        }
    }
}

fn answer_own(request: Request, stream: &UnixStream, permit: Permit, handle: &Handle) -> Result<()> {
    let mut client = Responder::new(stream.try_clone()?);
    match request {
        Request::Task(task) => {
            // A reload may be what turns the audit log on.
            client.user =
                if task == Task::Reload { User::of_client(stream) } else { audited_user(stream, handle) };
            if !handle.send(Event::Task(task, client)) {
                Responder::new(stream.try_clone()?).refuse(Errno::INTR, STOPPING);
            }
        }
        Request::Status(peer) => {
            let status = handle.call(move |supervisor| supervisor.status(peer.as_deref()));
            let mut out = BufWriter::new(stream);
            serde_json::to_writer(&mut out, &client.report(Errno::INVAL, status)?)?;
            out.flush()?;
        }
        Request::PeerKeys(file) => {
            let Ok(false) = handle.call(|supervisor| Ok(supervisor.is_bare())) else {
                client.refuse(Errno::NOTSUP, "");
                return Ok(());
            };
            client
                .report(Errno::INVAL, handle.call(move |supervisor| supervisor.check_is_our_file(&file)))?;
            serde_json::to_writer(stream, &Peer::key_names().collect::<Vec<_>>())?;
        }
        Request::Flows(peer) => flows::answer(peer, client, stream, handle)?,
        Request::Capture(options) => {
            let capture = client.report(Errno::INVAL, Capture::start(handle, options))?;
            // An upgrade does not wait for a capture, but ends it.
            drop(permit);
            capture.stream(stream)?
        }
    }
    Ok(())
}

/// `None` without an audit log, as looking a user up may be slow.
fn audited_user(stream: &UnixStream, handle: &Handle) -> Option<User> {
    handle.call(|supervisor| Ok(supervisor.audit.is_some())).ok()?.then(|| User::of_client(stream))?
}

fn set(wireguard: Update, stream: &UnixStream, handle: &Handle) -> Result<(), Errno> {
    let by = Some(Actor { via: Via::Wg, user: audited_user(stream, handle) });
    let desired = Desired { wireguard, by, ..Desired::default() };
    let outcome = handle.call(|supervisor| {
        ensure!(!supervisor.is_stopping, "a change by `wg` is refused, as the gateway is stopping");
        // Only a change that has come in one piece with a reading request gets this far.
        ensure!(
            supervisor.upgrade_part.is_none(),
            "a change by `wg` is refused, as the gateway is being upgraded"
        );
        supervisor.reconcile(desired)
    });
    outcome.inspect_err(|error| tracing::error!("{error:#}")).map_err(|error| match error {
        _ if error.is::<TooLarge>() => Errno::INVAL,
        _ if error.is::<SocketError>() => Errno::ADDRINUSE,
        _ => Errno::IO,
    })
}

impl Supervisor {
    pub(super) fn snapshot(&mut self) -> Result<Snapshot> {
        // The link may have just come up, and the kernel's notification of that may not have arrived yet.
        self.follow_link();
        let statuses = self.packet_process.statuses(self.tunnels.ids())?;
        let (listen_port, fwmark) = (self.underlay.port, self.underlay.mark);
        Ok(Snapshot { listen_port, fwmark, ..self.wireguard.snapshot(&self.tunnels, statuses) })
    }

    /// Fetches the captured packets. It sends the filter again each time, as the peer's prefixes may have changed.
    fn fetch_recording(&mut self, options: &CaptureOptions) -> Result<Recording> {
        let filter = |identity: &String| {
            let tunnel = self.find_identity(identity).context("the peer has been removed")?;
            let routed = self.tunnels.settings(tunnel).routed_ips.iter().copied();
            anyhow::Ok(PeerFilter {
                tunnel,
                prefixes: self.tunnels.prefixes_of(tunnel).chain(routed).collect(),
            })
        };
        let peer = options.peer.as_ref().map(filter).transpose()?;
        self.packet_process.capture(Some(Filter { only_drops: options.only_drops, peer }))
    }
}

/// How often a capture fetches what the packet process has recorded.
const FETCH_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// A running capture. The packet process records packets until this is dropped.
struct Capture<'a> {
    handle: &'a Handle,
    /// `options.peer` holds an identity, not a `TunnelId`, as `wg setconf` gives the same peer a new tunnel.
    options: CaptureOptions,
}

fn tunnel_of(record: &Record) -> Option<TunnelId> {
    if let Layer::Inner(tunnel) = record.layer { Some(tunnel) } else { None }
}

impl<'a> Capture<'a> {
    fn start(handle: &'a Handle, mut options: CaptureOptions) -> Result<Self> {
        let options = handle.call(|supervisor| {
            let tunnels =
                options.peer.map(|peer| supervisor.find_tunnels(&peer)).transpose()?.unwrap_or_default();
            ensure!(tunnels.len() <= 1, "several peers have this name; give the public key of one");
            options.peer = tunnels.first().and_then(|tunnel| supervisor.identity(*tunnel));
            ensure!(!supervisor.is_capturing, "another capture is running; stop it first");
            supervisor.fetch_recording(&options)?;
            supervisor.is_capturing = true;
            Ok(options)
        })?;
        Ok(Self { handle, options })
    }

    /// Runs until it has written enough packets, or the client closes its side.
    fn stream(self, client: &UnixStream) -> Result<()> {
        let mut writer = Writer::new(BufWriter::new(client))?;
        let (mut remaining, mut missed, mut is_last) = (self.options.count.unwrap_or(u64::MAX), 0, false);
        writer.flush()?;
        while !is_last && remaining > 0 {
            is_last =
                poll(&mut [PollFd::new(client, PollFlags::IN)], Some(&FETCH_INTERVAL)).is_ok_and(|it| it > 0);
            let options = self.options.clone();
            let (recording, labels, ports) = self.handle.call(move |supervisor| {
                let (recording, mut labels) = (supervisor.fetch_recording(&options)?, HashMap::new());
                for tunnel in recording.records.iter().filter_map(tunnel_of) {
                    labels.entry(tunnel).or_insert_with(|| supervisor.label(tunnel));
                }
                let ports = LocalPorts {
                    wireguard: supervisor.underlay.port,
                    esp: supervisor.routing.listeners.udp_port().unwrap_or(0),
                };
                Ok((recording, labels, ports))
            })?;
            for record in recording.records.into_iter().take(remaining.try_into().unwrap_or(usize::MAX)) {
                let label = tunnel_of(&record).and_then(|tunnel| labels.get(&tunnel)?.as_deref());
                writer.write(record, label, ports, std::mem::take(&mut missed))?;
                remaining -= 1;
            }
            missed += recording.missed;
            writer.flush()?;
        }
        Ok(())
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        // This fails only if the gateway is stopping.
        let _ = self.handle.call(|supervisor| {
            supervisor.is_capturing = false;
            supervisor.packet_process.capture(None)
        });
    }
}
