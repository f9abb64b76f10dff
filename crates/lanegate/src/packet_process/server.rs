//! Answers the supervisor's requests.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use lanegate_engine::{EngineCommand, EngineHandle, ThreadPlan};
use lanegate_packet::tap::Tap;
use lanegate_packet::{Pool, Time};
use lanegate_ports::tcp::{KernelTcp, SocketSupply};
use lanegate_ports::udp::{Sockets, UdpUnderlay};
use lanegate_ports::{StatsReader, Underlay};
use lanegate_wireguard::{WireGuardControl, WireGuardData};

use super::protocol::{Change, Channel, News, Report, Request, Statuses};
use crate::capture::{Catch, Filter, Recorder};

pub struct Server {
    engine: EngineHandle<WireGuardControl>,
    plan: ThreadPlan,
    stats_readers: Vec<StatsReader>,
    pool: &'static Pool,
    recorder: Option<Arc<Recorder>>,
}

impl Server {
    pub fn new(
        engine: EngineHandle<WireGuardControl>,
        plan: ThreadPlan,
        stats_readers: Vec<StatsReader>,
        pool: &'static Pool,
    ) -> Self {
        Self { engine, plan, stats_readers, pool, recorder: None }
    }

    /// Returns what ended the conversation. The engine then stops.
    pub fn serve(mut self, channel: &mut Channel) -> io::Error {
        loop {
            if let Err(error) = self.answer(channel) {
                return error;
            }
            crate::secrecy::wipe_stack();
        }
    }

    #[inline(never)]
    fn answer(&mut self, channel: &mut Channel) -> io::Result<()> {
        match channel.receive::<Request>()? {
            (Request::Apply(changes), descriptors) => {
                self.apply(changes, descriptors)?;
                channel.send(&(), &[])
            }
            (Request::Status(tunnels), _) => {
                let statuses: Statuses = self.engine.call(move |device, now, _| {
                    tunnels.iter().map(|&it| device.status(it, now.time).unwrap_or_default()).collect()
                });
                channel.send(&statuses, &[])
            }
            (Request::Report, _) => channel.send(&self.report(), &[]),
            (Request::News, _) => {
                self.engine.synchronize();
                let news = self.engine.call(|device, now, _| News {
                    peers: device.take_changed_peers(now.time),
                    strangers: device.strangers(),
                });
                channel.send(&news, &[])
            }
            (Request::Capture(filter), _) => channel.send(&self.capture(filter), &[]),
        }
    }

    fn apply(&self, changes: Vec<Change>, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        let mut underlays = underlays(&changes, descriptors, self.plan.workers())?;
        self.engine.call(move |device, now, orders| {
            changes.into_iter().for_each(|change| apply(change, device, now.time, &mut underlays, orders));
        });
        self.engine.synchronize();
        Ok(())
    }

    fn report(&self) -> Report {
        let mut counters = self.engine.synchronize();
        let frames_in_use = self.pool.outstanding().saturating_sub(counters.spare_frames);
        let (drops, strangers) =
            self.engine.call(|device, _, _| (device.drops().clone(), device.strangers()));
        counters.drops.merge(&drops);
        let readings = self.stats_readers.iter().map(|read| read()).collect();
        Report { counters, readings, busy_times: self.engine.busy_times(), frames_in_use, strangers }
    }

    fn capture(&mut self, filter: Option<Filter>) -> Catch {
        let recorder = self.recorder.clone().unwrap_or_default();
        let tunnel = filter.as_ref().and_then(|filter| Some(filter.peer.as_ref()?.tunnel));
        let endpoint = self.engine.call(move |device, now, _| device.status(tunnel?, now.time)?.endpoint);
        let is_wanted = filter.is_some();
        let catch = recorder.take(filter, endpoint);
        if is_wanted != self.recorder.is_some() {
            self.recorder = is_wanted.then_some(recorder);
            let tap = self.recorder.clone().map(|recorder| recorder as Arc<dyn Tap>);
            self.engine.call(|device, _, orders| {
                device.tap.clone_from(&tap);
                orders.push(EngineCommand::Tap(tap));
            });
            self.engine.synchronize();
        }
        catch
    }
}

/// The carriers that the descriptors of a request are for.
fn underlays(
    changes: &[Change],
    mut descriptors: Vec<OwnedFd>,
    workers: usize,
) -> io::Result<Vec<Box<dyn Underlay>>> {
    if let [Change::Streams] = changes {
        let Some((v6, v4)) = descriptors.pop().zip(descriptors.pop()) else { return Ok(Vec::new()) };
        return Ok(vec![Box::new(KernelTcp::new(descriptors, SocketSupply([v4, v6]))?)]);
    }
    let sets =
        changes.iter().find_map(|it| if let Change::Sockets { sets } = it { Some(*sets) } else { None });
    let sets = descriptors.chunks(descriptors.len().checked_div(sets.unwrap_or(0)).unwrap_or(1));
    let carrier = |set: &[OwnedFd]| {
        let sockets = Sockets(set.iter().map(OwnedFd::try_clone).collect::<io::Result<_>>()?);
        Ok(Box::new(UdpUnderlay::new(sockets)) as Box<dyn Underlay>)
    };
    sets.cycle().take(workers).map(carrier).collect()
}

fn apply(
    change: Change,
    device: &mut WireGuardControl,
    now: Time,
    underlays: &mut Vec<Box<dyn Underlay>>,
    orders: &mut Vec<EngineCommand<WireGuardData>>,
) {
    match change {
        Change::PrivateKey(key) => {
            device.set_private_key(&key, now);
            // The unused bytes of the next peer would carry pieces of it into the heap.
            crate::secrecy::wipe_stack();
        }
        Change::LinkUp(is_up) => device.set_up(is_up, now),
        Change::Sockets { .. } => orders.push(EngineCommand::UdpUnderlays(std::mem::take(underlays))),
        Change::Streams => orders.push(EngineCommand::TcpUnderlay(underlays.pop())),
        Change::AddPeer(tunnel, key) => device.add_peer(tunnel, key),
        Change::RemovePeer(tunnel) => {
            device.remove_peer(tunnel);
            orders.push(EngineCommand::Router(lanegate_router::RouterChange::Closed(tunnel)));
        }
        Change::PresharedKey(tunnel, key) => device.set_preshared_key(tunnel, &key),
        Change::Endpoint(tunnel, path) => device.set_endpoint(tunnel, path, now),
        Change::Keepalive(tunnel, seconds) => device.set_persistent_keepalive(tunnel, seconds, now),
        Change::ForgetSource(tunnel) => device.forget_source(tunnel),
        Change::Sources(addresses) => device.set_sources(addresses),
        Change::Recall(tunnel, memory) => device.restore_peer(tunnel, &memory, now),
        Change::Router(change) => orders.push(EngineCommand::Router(change)),
    }
}
