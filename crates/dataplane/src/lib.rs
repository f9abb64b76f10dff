//! The packet process: the only part of Lanegate that forwards packets. It opens its ports, gives up its privileges,
//! and then answers the supervisor's requests until the supervisor closes the channel.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]
#![forbid(unsafe_code)]

pub mod account;
pub mod channel;
pub mod deadline;
mod devices;
pub mod esp;
mod handover;
pub mod messages;
pub mod peers;
mod ports;
pub mod protocols;
pub mod recorder;
mod seccomp;
pub mod secrecy;
mod server;
mod totals;
pub mod wireguard;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use lanegate_aead::Kernel;
use lanegate_engine::{EngineCommand, EngineConfig, EngineHandle};
use lanegate_packet::Pool;
use lanegate_ports::dpdk_device::DpdkDevice;
use lanegate_ports::{tcp, tun};
use rustix::io::Errno;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::channel::{Channel, MAX_DESCRIPTORS, is_hang_up};
use crate::messages::{OpenPort, PortDevice, StartReply, StartRequest};
pub use crate::ports::{NO_DPDK, dpdk_requests};
use crate::ports::{Ports, XdpParts};
use crate::protocols::{Protocols, ProtocolsData};
use crate::server::Server;

type Engine = EngineHandle<Protocols>;
type Commands = Vec<EngineCommand<ProtocolsData>>;

/// Runs the packet process. Its standard input is the channel to the supervisor.
pub fn main() -> Result<()> {
    // A thread that panics must end the process even in a build that unwinds, or half a gateway would run on.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("the thread `{}` {panic}", std::thread::current().name().unwrap_or_default());
        std::process::abort();
    }));
    // Ignore these signals. The supervisor handles them, and still needs this process while it stops.
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let _ = rustix::process::setsid();
    tcp::raise_descriptor_limit(MAX_DESCRIPTORS).context("cannot raise the limit of open files")?;
    let mut channel = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
    let (request, descriptors): (StartRequest, _) = channel.receive()?;
    let Running { server, threads, ports, xdp_descriptors } = match start(&request, descriptors) {
        Ok(running) => running,
        Err(error) => return Ok(channel.send(&StartReply::Err(format!("{error:#}")), &[])?),
    };
    channel.send(&StartReply::Ok(ports), &xdp_descriptors.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
    drop(xdp_descriptors);

    let ending = server.serve(&mut channel);
    threads.into_iter().for_each(|thread| drop(thread.join()));
    if is_hang_up(&ending) { Ok(()) } else { Err(ending).context("cannot talk to the supervisor") }
}

struct Running {
    server: Server,
    threads: Vec<JoinHandle<()>>,
    ports: Vec<OpenPort>,
    xdp_descriptors: Vec<OwnedFd>,
}

fn start(request: &StartRequest, mut descriptors: Vec<OwnedFd>) -> Result<Running> {
    let choice = Kernel::choose();
    if let Some(faulty) = choice.faulty.map(|kernel| kernel.name()) {
        tracing::error!("the {faulty} cipher kernel failed its self-check, so the library is used");
    }
    tracing::debug!("cipher kernel: {}", choice.kernel.name());
    if let Some(node) = request.numa_node
        && let Err(error) = lanegate_sys::memory::prefer_node(node)
    {
        tracing::warn!("cannot ask for memory on NUMA node {node}: {error}");
    }
    let mut engine_config = EngineConfig {
        plan: request.plan,
        host: Vec::new(),
        ports: Vec::new(),
        devices: Vec::new(),
        mirror_support: None,
        tunnel_mtu: 0,
        pool: Pool::with_extra_frames(request.plan.held_frames()),
    };
    let Ports { open: ports, devices, xdp } = ports::open(request, &mut descriptors, &mut engine_config)?;
    let tun_queues: io::Result<_> = descriptors.into_iter().map(tun::open).collect();
    engine_config.host = tun_queues.context("cannot use the TUN device")?;
    // A reload may add the first IPsec tunnel, and a confined process cannot load a library.
    let library = (!request.ports.is_empty()).then(esp::choose_library).unwrap_or_default();
    tracing::debug!("AES-GCM library: {}", library.name());
    confine(request)?;
    let pool = engine_config.pool;
    let (control_plane, data_plane) = Protocols::new(library);
    let (engine, threads) = lanegate_engine::start(control_plane, data_plane, engine_config)?;
    if request.is_paused {
        engine.start_paused();
    }
    let threads = threads.spawn(&request.cpu_sets, fail).context("cannot start the packet threads")?;
    let mut xdp_descriptors = Vec::new();
    if let Some(XdpParts { early_fragments, descriptors }) = xdp {
        ports::pass_on_early_fragments(early_fragments, request, &ports, engine.frame_sender())?;
        xdp_descriptors = descriptors;
    }
    let server = Server {
        engine,
        workers: request.plan.workers(),
        devices,
        pool,
        mirror: Default::default(),
        recorder: None,
        mapping_log: None,
        earlier: Default::default(),
    };
    Ok(Running { server, threads, ports, xdp_descriptors })
}

/// Gives up root and most system calls. It runs before any packet is read, and before any key arrives.
fn confine(request: &StartRequest) -> Result<()> {
    let dpdk_devices = request.ports.iter().filter_map(|(device, _)| match device {
        PortDevice::Dpdk { name, .. } => name.parse::<DpdkDevice>().ok(),
        PortDevice::Xdp(..) => None,
    });
    let dpdk_devices: Vec<_> = dpdk_devices.collect();
    // The first clock read looks for the vDSO. Once confined it would find none, and every read would be a system call.
    lanegate_engine::clock::time();
    request.account.switch_to(dpdk_devices.iter().any(DpdkDevice::is_nic))?;
    if let Err(error) = seccomp::install(!dpdk_devices.is_empty()) {
        tracing::warn!("the packet process runs without a filter for its system calls: {error:#}");
    }
    Ok(())
}

fn fail(error: io::Error) {
    // These errors mean that the TUN link was deleted, which the supervisor sees for itself.
    if !matches!(Errno::from_io_error(&error), Some(Errno::BADFD | Errno::FAULT)) {
        tracing::error!("a packet thread has stopped: {error}");
    }
    std::process::exit(1);
}
