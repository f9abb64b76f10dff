//! Answers the supervisor's requests.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use lanegate_engine::{EngineCommand, clock};
use lanegate_packet::Pool;
use lanegate_packet::tap::Tap;
use lanegate_ports::Underlay;
use lanegate_ports::tcp::{KernelTcp, SocketSupply};
use lanegate_ports::udp::{Sockets, UdpUnderlay};
use lanegate_router::{MappingLog, MirrorWriter, NatFlow, RouterChange};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Engine;
use crate::channel::Channel;
use crate::devices::Devices;
use crate::messages::{Change, ExportReply, ImportReply, Request, SLOTS_PER_PAGE};
use crate::recorder::{Filter, Recorder, Recording};
use crate::totals::EarlierTotals;

pub struct Server {
    pub engine: Engine,
    pub workers: usize,
    pub devices: Devices,
    pub pool: &'static Pool,
    pub mirror: MirrorWriter,
    pub recorder: Option<Arc<Recorder>>,
    /// `None` until it is first needed.
    pub mapping_log: Option<Arc<MappingLog>>,
    pub earlier: EarlierTotals,
}

impl Server {
    /// Runs until the channel fails or closes, and returns that error. The engine then stops.
    pub fn serve(mut self, channel: &mut Channel) -> io::Error {
        loop {
            self.monitor_until_request(channel);
            if let Err(error) = self.answer(channel) {
                return error;
            }
            crate::secrecy::wipe_stack();
        }
    }

    /// Returns at once if no device needs monitoring.
    fn monitor_until_request(&mut self, channel: &Channel) {
        while let Some(due) = self.devices.next_monitoring {
            let left = due.saturating_duration_since(Instant::now());
            let mut source = [PollFd::new(&channel.socket, PollFlags::IN)];
            if !left.is_zero() {
                if poll(&mut source, Timespec::try_from(left).ok().as_ref()).is_ok_and(|ready| ready > 0) {
                    return;
                }
            } else if let Err(error) = self.devices.monitor() {
                // The device is not stopped first, as one that has failed may never answer.
                tracing::error!("{error}, so the gateway must start anew");
                std::process::exit(1);
            }
        }
    }

    #[inline(never)]
    fn answer(&mut self, channel: &mut Channel) -> io::Result<()> {
        let (request, descriptors) = channel.receive()?;
        match request {
            Request::Apply(changes) => self.apply(changes, descriptors).and_then(|()| channel.send(&(), &[])),
            Request::Mirror(changes) => {
                self.mirror.apply(&changes, |version| {
                    self.engine.call(|_, _, commands| commands.push(EngineCommand::Mirror(version)));
                    self.engine.synchronize();
                });
                channel.send(&(), &[])
            }
            Request::Statistics => channel.send(&self.statistics(), &[]),
            Request::TunnelDrops(tunnels) => {
                let (totals, now) = (self.engine.tunnel_drops(), clock::time());
                let report = |tunnel| Some((tunnel, totals.report(tunnel, now)?));
                channel.send(&tunnels.into_iter().filter_map(report).collect::<Vec<_>>(), &[])
            }
            Request::Capture(filter) => channel.send(&self.capture(filter), &[]),
            Request::NatFlows { page } => channel.send(&self.nat_flows(page), &[]),
            Request::LogMappings(stays_on) => {
                let ask = || self.engine.on_workers(|worker| worker.router.mapping_log()).swap_remove(0);
                channel.send(&self.mapping_log.get_or_insert_with(ask).take(stays_on), &[])
            }
            Request::Peers(query) => query.answer(&self.engine, channel),
            Request::Esp(request) => request.answer(&self.engine, descriptors, channel),
            Request::Export => match self.export() {
                Ok((state, sockets)) => {
                    channel.send(&ExportReply::Ok(()), &[])?;
                    channel.send_bytes(&state, &sockets.iter().map(AsFd::as_fd).collect::<Vec<_>>())
                }
                Err(error) => channel.send(&ExportReply::Err(format!("{error:#}")), &[]),
            },
            Request::Import { are_tunnels_up } => {
                let (state, sockets) = channel.receive_bytes()?;
                let imported = self.import(&state, sockets, are_tunnels_up);
                let reply: ImportReply = imported.map_err(|error| format!("{error:#}"));
                channel.send(&reply, &[])
            }
            Request::Resume => {
                self.engine.resume();
                self.engine.synchronize();
                channel.send(&(), &[])
            }
        }
    }

    fn apply(&mut self, changes: Vec<Change>, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        let mut underlays = underlays(&changes, descriptors, self.workers)?;
        for change in &changes {
            if let Change::Router(RouterChange::Nat(nat)) = change {
                self.devices.join_groups(nat.as_deref());
            }
        }
        self.engine.call(move |protocols, now, commands| {
            for change in changes {
                match change {
                    Change::TunnelsUp(is_up) => protocols.set_up(is_up, now),
                    Change::UdpSockets(_) => {
                        commands.push(EngineCommand::UdpUnderlays(std::mem::take(&mut underlays)))
                    }
                    Change::TcpSockets => commands.push(EngineCommand::TcpUnderlay(underlays.pop())),
                    Change::Router(change) => commands.push(EngineCommand::Router(change)),
                    Change::WireGuard(change) => change.apply(&mut protocols.wireguard, now.time, commands),
                    Change::Esp(change) => change.apply(&mut protocols.esp, now, commands),
                }
            }
        });
        self.engine.synchronize();
        Ok(())
    }

    fn nat_flows(&self, page: usize) -> (Vec<NatFlow>, bool) {
        let slots = page * SLOTS_PER_PAGE..(page + 1) * SLOTS_PER_PAGE;
        let parts = self.engine.on_workers(move |worker| worker.router.list_nat_flows(slots.clone()));
        let has_more = parts.iter().any(|(_, has_more)| *has_more);
        (parts.into_iter().flat_map(|(flows, _)| flows).collect(), has_more)
    }

    fn capture(&mut self, filter: Option<Filter>) -> Recording {
        let recorder = self.recorder.clone().unwrap_or_default();
        let tunnel = filter.as_ref().and_then(|filter| Some(filter.peer.as_ref()?.tunnel));
        let endpoint =
            self.engine.call(move |protocols, now, _| protocols.status(tunnel?, now.time).endpoint);
        let is_wanted = filter.is_some();
        let recording = recorder.take(filter, endpoint);
        if is_wanted != self.recorder.is_some() {
            self.recorder = is_wanted.then_some(recorder);
            let tap = self.recorder.clone().map(|recorder| recorder as Arc<dyn Tap>);
            self.engine.call(|protocols, _, commands| {
                protocols.wireguard.tap.clone_from(&tap);
                commands.push(EngineCommand::Tap(tap));
            });
            self.engine.synchronize();
        }
        recording
    }
}

/// Makes the request's descriptors into the TCP underlay, or into one UDP underlay for each worker.
fn underlays(
    changes: &[Change],
    mut descriptors: Vec<OwnedFd>,
    workers: usize,
) -> io::Result<Vec<Box<dyn Underlay>>> {
    if let [Change::TcpSockets] = changes {
        let Some((v6, v4)) = descriptors.pop().zip(descriptors.pop()) else { return Ok(Vec::new()) };
        return Ok(vec![Box::new(KernelTcp::new(descriptors, SocketSupply([v4, v6]))?)]);
    }
    let sets =
        changes.iter().find_map(|it| if let Change::UdpSockets(sets) = it { Some(*sets) } else { None });
    let sets = descriptors.chunks(descriptors.len().checked_div(sets.unwrap_or(0)).unwrap_or(1));
    let underlay = |set: &[OwnedFd]| {
        let sockets = Sockets(set.iter().map(OwnedFd::try_clone).collect::<io::Result<_>>()?);
        Ok(Box::new(UdpUnderlay::new(sockets)) as Box<dyn Underlay>)
    };
    sets.cycle().take(workers).map(underlay).collect()
}
