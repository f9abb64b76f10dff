//! Builds an engine: deals the devices' queues out to the lanes, and starts the threads.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use lanegate_packet::Pool;
use lanegate_packet::tunnel::{ControlPlane, DataPlane};
use lanegate_ports::Queue;
use lanegate_ports::tcp::UserTcp;
use lanegate_router::{DIAL_PORTS, DeviceInfo, EchoIds, PortConfig, Router, Shard};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::control::EngineHandle;
use crate::crypto_worker::CryptoWorker;
use crate::outlets::{Outlet, Outlets};
use crate::plan::ThreadPlan;
use crate::stages::Stages;
use crate::team::{AskKernel, Team};
use crate::worker::{Inlets, Worker};

pub struct EngineConfig {
    pub plan: ThreadPlan,
    /// No more than the plan has use for.
    pub host: Vec<Queue>,
    /// With none, the carrier is the kernel's, and arrives as an order.
    pub ports: Vec<(PortConfig, DeviceInfo)>,
    /// Each with any number of queues.
    pub devices: Vec<Vec<Queue>>,
    pub xdp_support: Option<XdpSupport>,
    pub tunnel_mtu: usize,
    pub pool: &'static Pool,
}

/// What ports that are shared with the kernel need.
pub struct XdpSupport {
    pub ask: AskKernel,
    pub echo_ids: &'static EchoIds,
}

/// The packet threads, before they run.
pub struct Threads<C: ControlPlane> {
    pub workers: Vec<Worker<C>>,
    pub crypto_workers: Vec<CryptoWorker<C>>,
}

/// Starts the control thread. The caller spawns the others, or steps them by hand.
pub fn start<C: ControlPlane>(
    control: C,
    data: C::Data,
    layout: EngineConfig,
) -> io::Result<(EngineHandle<C>, Threads<C>)> {
    let EngineConfig { plan, host, ports, devices, xdp_support, tunnel_mtu, pool } = layout;
    let (ask_kernel, echo_ids) = xdp_support.map(|it| (it.ask, it.echo_ids)).unzip();
    let team = Arc::new(Team::new(plan, ask_kernel)?);
    let has_own_ports = ports.iter().any(|(_, device)| device.kernel_link.is_none());
    let seats = Shard::team(plan.workers(), plan.queues(), echo_ids);
    let workers = deal(plan, devices, host).into_iter().zip(seats).enumerate();
    let workers = workers.map(|(index, ((inlets, outlets), seat))| {
        let streams = (index == 0 && has_own_ports).then(|| UserTcp::new(DIAL_PORTS));
        let stages = Stages::new(
            Router::new(ports.clone(), tunnel_mtu, seat),
            data.for_another_worker(),
            pool.allocator(),
        );
        Worker::new(
            index,
            team.clone(),
            stages,
            inlets,
            Outlets::new(outlets, streams, index, plan.workers()),
        )
    });
    let crypto_workers =
        (0..plan.crypto_workers()).map(|index| CryptoWorker::new(index, team.clone())).collect();
    let threads = Threads { workers: workers.collect(), crypto_workers };
    Ok((EngineHandle::spawn(control, team)?, threads))
}

/// Every queue is read by one lane. Devices with few queues begin at different lanes, to spread the load.
fn deal(plan: ThreadPlan, devices: Vec<Vec<Queue>>, host: Vec<Queue>) -> Vec<(Inlets, Vec<Outlet>)> {
    let mut workers: Vec<(Inlets, Vec<Outlet>)> = (0..plan.workers()).map(|_| Default::default()).collect();
    let (host_index, mut first) = (devices.len(), 0);
    for (device, queues) in devices.into_iter().chain([host]).enumerate() {
        let count = queues.len();
        let sender_of = |queue: usize| (first + queue) % plan.queues();
        for (worker, (_, outlets)) in workers.iter_mut().enumerate() {
            outlets.push(
                worker.checked_rem(count).map_or(Outlet::Absent, |queue| Outlet::Worker(sender_of(queue))),
            );
        }
        for (queue, Queue { receiver, sender }) in queues.into_iter().enumerate() {
            let (inlets, _) =
                &mut workers[if plan.is_pipeline() { plan.workers() - 1 } else { sender_of(queue) }];
            if device == host_index {
                inlets.host = Some(receiver);
            } else {
                inlets.queues.push((device, receiver));
            }
            if queue < plan.queues() {
                workers[sender_of(queue)].1[device] = Outlet::Own(sender);
            }
        }
        first += count;
    }
    workers
}

impl<C: ControlPlane> Threads<C> {
    /// The threads take turns at `places`, each a set of CPUs; with none they run anywhere. If one fails, it
    /// calls `on_failure`, as the others cannot do its work.
    pub fn spawn(self, places: &[Vec<usize>], on_failure: fn(io::Error)) -> io::Result<Vec<JoinHandle<()>>> {
        type Work = Box<dyn FnOnce() -> io::Result<()> + Send>;
        let names = self.workers[0].plan().thread_names();
        let workers = self.workers.into_iter().map(|worker| -> Work { Box::new(|| worker.run()) });
        let crypto_workers = self.crypto_workers.into_iter().map(|worker| -> Work {
            Box::new(|| {
                worker.run();
                Ok(())
            })
        });
        let mut places = places.iter().cycle();
        let spawn = |(name, work): (String, Work)| {
            let place = places.next().cloned();
            let run = move || place.map_or(Ok(()), |cpus| pin_to_cpus(&cpus)).and_then(|()| work());
            std::thread::Builder::new().name(name).spawn(move || run().unwrap_or_else(on_failure))
        };
        names.zip(workers.chain(crypto_workers)).map(spawn).collect()
    }
}

/// Keeps the calling thread on these CPUs.
pub fn pin_to_cpus(cpus: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|cpu| set.set(*cpu));
    Ok(sched_setaffinity(None, &set)?)
}
