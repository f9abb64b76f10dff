//! Builds an engine: assigns the devices' queues to the workers, and starts the threads.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use lanegate_packet::Pool;
use lanegate_packet::tunnel::{Context, ControlPlane, DataPlane};
use lanegate_ports::Queue;
use lanegate_router::{Batch, DeviceInfo, EchoIds, PortConfig, Router, Shard};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::cipher_stage::CipherStage;
use crate::control::EngineHandle;
use crate::counters::Traffic;
use crate::crypto_worker::CryptoWorker;
use crate::datapath::DataPath;
use crate::handoff::Handoffs;
use crate::host_queue::HostQueue;
use crate::io::{Io, Transmitter};
use crate::loops::LoopGuard;
use crate::nested_loops::NestedLoopGuard;
use crate::plan::{TCP_OWNER, ThreadPlan};
use crate::shared::{ResolveNeighbour, Shared};
use crate::tcp::TcpUnderlay;
use crate::worker::Worker;

pub struct EngineConfig {
    pub plan: ThreadPlan,
    /// The TUN device's queues, at most `plan.queues()` of them.
    pub host: Vec<Queue>,
    /// The bypass ports. The kernel's sockets come later, as commands.
    pub ports: Vec<(PortConfig, DeviceInfo)>,
    /// The queues of each device that the ports use.
    pub devices: Vec<Vec<Queue>>,
    pub mirror_support: Option<MirrorSupport>,
    pub tunnel_mtu: usize,
    pub pool: &'static Pool,
}

/// What mirrored ports need, because the kernel uses their link too.
pub struct MirrorSupport {
    pub resolve_neighbour: ResolveNeighbour,
    /// The XDP program's table, if there is one.
    pub echo_ids: Option<&'static EchoIds>,
}

/// The packet threads, before they run.
pub struct Threads<C: ControlPlane> {
    pub workers: Vec<Worker<C>>,
    pub crypto_workers: Vec<CryptoWorker<C>>,
}

/// Starts the control thread. The caller spawns the packet threads, or in a test steps them by hand.
pub fn start<C: ControlPlane>(
    control: C,
    data: C::Data,
    config: EngineConfig,
) -> io::Result<(EngineHandle<C>, Threads<C>)> {
    let EngineConfig { plan, host, ports, devices, mirror_support, tunnel_mtu, pool } = config;
    let (resolve_neighbour, echo_ids) = mirror_support.map(|it| (it.resolve_neighbour, it.echo_ids)).unzip();
    let shared = Arc::new(Shared::new(plan, resolve_neighbour)?);
    let needs_tcp_stack = ports.iter().any(|(_, device)| device.kernel_link.is_none());
    let device_count = devices.len();
    let worker = |(index, ((io, shard), protocol))| {
        let path = DataPath {
            shared: shared.clone(),
            io,
            host_queue: HostQueue::default(),
            tcp: TcpUnderlay::new(index == TCP_OWNER, needs_tcp_stack),
            router: Router::new(ports.clone(), tunnel_mtu, shard),
            protocol,
            cipher: CipherStage::new(shared.clone(), index),
            handoffs: Handoffs::new(index, plan.workers()),
            loop_guard: LoopGuard::default(),
            nested_loop_guard: NestedLoopGuard::default(),
            batch: Batch::new(device_count, Context::new(pool.allocator())),
            received: Vec::new(),
            decrypted: Vec::new(),
            encrypted: Vec::new(),
        };
        Worker::new(index, path)
    };
    let shards = Shard::for_workers(plan.workers(), plan.queues(), echo_ids.flatten());
    let parts =
        assign_queues(plan, devices, host).into_iter().zip(shards).zip(data.for_workers(plan.workers()));
    let threads = Threads {
        workers: parts.enumerate().map(worker).collect(),
        crypto_workers: (0..plan.crypto_workers()).map(|it| CryptoWorker::new(it, shared.clone())).collect(),
    };
    Ok((EngineHandle::spawn(control, shared)?, threads))
}

/// Deals the queues out to the workers round-robin, continuing from one device to the next, so that devices with few
/// queues do not all load the first workers. In a pipeline the entrance receives and the exit transmits.
fn assign_queues(plan: ThreadPlan, devices: Vec<Vec<Queue>>, host: Vec<Queue>) -> Vec<Io> {
    let mut workers: Vec<Io> = (0..plan.workers()).map(|_| Io::default()).collect();
    let host_index = devices.len();
    let mut queues_assigned = 0;
    for (device, queues) in devices.into_iter().chain([host]).enumerate() {
        let count = queues.len();
        let transmitter_of = |queue: usize| (queues_assigned + queue) % plan.queues();
        for (worker, io) in workers.iter_mut().enumerate() {
            let other = worker.checked_rem(count).map(transmitter_of);
            io.transmitters.push(other.map_or(Transmitter::Absent, Transmitter::Worker));
            io.device_traffic.push(Traffic::default());
        }
        for (queue, Queue { receiver, sender }) in queues.into_iter().enumerate() {
            let io = &mut workers[plan.entrance().unwrap_or(transmitter_of(queue))];
            if device == host_index {
                io.host = Some(receiver);
            } else {
                io.queues.push((device, receiver));
            }
            if queue < plan.queues() {
                workers[transmitter_of(queue)].transmitters[device] = Transmitter::Own(sender);
            }
        }
        queues_assigned += count;
    }
    workers
}

impl<C: ControlPlane> Threads<C> {
    /// Each thread is pinned to the next set in `cpus`, or with none runs anywhere. A thread that fails calls
    /// `on_failure`, as the others cannot do its work.
    pub fn spawn(self, cpus: &[Vec<usize>], on_failure: fn(io::Error)) -> io::Result<Vec<JoinHandle<()>>> {
        type Main = Box<dyn FnOnce() -> io::Result<()> + Send>;
        let names = self.workers[0].plan().thread_names();
        let workers = self.workers.into_iter().map(|worker| -> Main { Box::new(|| worker.run()) });
        let crypto_workers =
            self.crypto_workers.into_iter().map(|worker| -> Main { Box::new(|| worker.run()) });
        let mut cpus = cpus.iter().cycle();
        let spawn = |(name, main): (String, Main)| {
            let own = cpus.next().cloned();
            let run = move || own.map_or(Ok(()), |own| pin_to_cpus(&own)).and_then(|()| main());
            std::thread::Builder::new().name(name).spawn(move || run().unwrap_or_else(on_failure))
        };
        names.zip(workers.chain(crypto_workers)).map(spawn).collect()
    }
}

pub fn pin_to_cpus(cpus: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|cpu| set.set(*cpu));
    Ok(sched_setaffinity(None, &set)?)
}
