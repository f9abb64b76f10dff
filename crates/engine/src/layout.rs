//! Builds an engine: deals the devices' queues out to the lanes, and starts the threads.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use lanegate_packet::Pool;
use lanegate_packet::tunnel::{ControlPlane, DataPlane};
use lanegate_ports::Queue;
use lanegate_ports::tcp::OwnStreams;
use lanegate_router::{DIAL_PORTS, Device, EchoIds, PortConfig, Router, Seat};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::control::Handle;
use crate::lane::{Inlets, Lane};
use crate::outlets::{Outlet, Outlets};
use crate::plan::Plan;
use crate::stages::Stages;
use crate::team::{AskKernel, Team};
use crate::worker::Worker;

pub struct Layout {
    pub plan: Plan,
    /// No more than the plan has use for.
    pub host: Vec<Queue>,
    /// With none, the carrier is the kernel's, and arrives as an order.
    pub ports: Vec<(PortConfig, Device)>,
    /// Each with any number of queues.
    pub devices: Vec<Vec<Queue>>,
    pub kernel_side: Option<KernelSide>,
    pub tunnel_mtu: usize,
    pub pool: &'static Pool,
}

/// What ports that are shared with the kernel need.
pub struct KernelSide {
    pub ask: AskKernel,
    pub echo_ids: &'static EchoIds,
}

/// The packet threads, before they run.
pub struct Threads<C: ControlPlane> {
    pub lanes: Vec<Lane<C>>,
    pub workers: Vec<Worker<C>>,
}

/// Starts the control thread. The caller spawns the others, or steps them by hand.
pub fn start<C: ControlPlane>(
    control: C,
    data: C::Data,
    layout: Layout,
) -> io::Result<(Handle<C>, Threads<C>)> {
    let Layout { plan, host, ports, devices, kernel_side, tunnel_mtu, pool } = layout;
    let (ask_kernel, echo_ids) = kernel_side.map(|it| (it.ask, it.echo_ids)).unzip();
    let team = Arc::new(Team::new(plan, ask_kernel)?);
    let has_own_ports = ports.iter().any(|(_, device)| device.kernel_link.is_none());
    let seats = Seat::team(plan.lanes(), plan.queues(), echo_ids);
    let lanes = deal(plan, devices, host).into_iter().zip(seats).enumerate();
    let lanes = lanes.map(|(index, ((inlets, outlets), seat))| {
        let streams = (index == 0 && has_own_ports).then(|| OwnStreams::new(DIAL_PORTS));
        let stages =
            Stages::new(Router::new(ports.clone(), tunnel_mtu, seat), data.sibling(), pool.allocator());
        Lane::new(index, team.clone(), stages, inlets, Outlets::new(outlets, streams, index, plan.lanes()))
    });
    let workers = (0..plan.workers()).map(|index| Worker::new(index, team.clone())).collect();
    let threads = Threads { lanes: lanes.collect(), workers };
    Ok((Handle::spawn(control, team)?, threads))
}

/// Every queue is read by one lane. Devices with few queues begin at different lanes, to spread the load.
fn deal(plan: Plan, devices: Vec<Vec<Queue>>, host: Vec<Queue>) -> Vec<(Inlets, Vec<Outlet>)> {
    let mut lanes: Vec<(Inlets, Vec<Outlet>)> = (0..plan.lanes()).map(|_| Default::default()).collect();
    let (host_index, mut first) = (devices.len(), 0);
    for (device, queues) in devices.into_iter().chain([host]).enumerate() {
        let count = queues.len();
        let sender_of = |queue: usize| (first + queue) % plan.queues();
        for (lane, (_, outlets)) in lanes.iter_mut().enumerate() {
            outlets
                .push(lane.checked_rem(count).map_or(Outlet::Absent, |queue| Outlet::Lane(sender_of(queue))));
        }
        for (queue, Queue { receiver, sender }) in queues.into_iter().enumerate() {
            let (inlets, _) =
                &mut lanes[if plan.is_pipeline() { plan.lanes() - 1 } else { sender_of(queue) }];
            if device == host_index {
                inlets.host = Some(receiver);
            } else {
                inlets.queues.push((device, receiver));
            }
            if queue < plan.queues() {
                lanes[sender_of(queue)].1[device] = Outlet::Own(sender);
            }
        }
        first += count;
    }
    lanes
}

impl<C: ControlPlane> Threads<C> {
    /// The threads take turns at `places`, each a set of CPUs; with none they run anywhere. If one fails, it
    /// calls `on_failure`, as the others cannot do its work.
    pub fn spawn(self, places: &[Vec<usize>], on_failure: fn(io::Error)) -> io::Result<Vec<JoinHandle<()>>> {
        type Work = Box<dyn FnOnce() -> io::Result<()> + Send>;
        let names = self.lanes[0].plan().thread_names();
        let lanes = self.lanes.into_iter().map(|lane| -> Work { Box::new(|| lane.run()) });
        let workers = self.workers.into_iter().map(|worker| -> Work {
            Box::new(|| {
                worker.run();
                Ok(())
            })
        });
        let mut places = places.iter().cycle();
        let spawn = |(name, work): (String, Work)| {
            let place = places.next().cloned();
            let run = move || place.map_or(Ok(()), |cpus| confine(&cpus)).and_then(|()| work());
            std::thread::Builder::new().name(name).spawn(move || run().unwrap_or_else(on_failure))
        };
        names.zip(lanes.chain(workers)).map(spawn).collect()
    }
}

/// Keeps the calling thread on these CPUs.
pub fn confine(cpus: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|cpu| set.set(*cpu));
    Ok(sched_setaffinity(None, &set)?)
}
