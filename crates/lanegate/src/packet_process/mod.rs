//! The process that alone reads the network. It does what the supervisor says, and ends with it.

mod account;
mod client;
mod ports;
pub mod protocol;
mod seccomp;
mod server;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use lanegate_aead::Kernel;
use lanegate_engine::EngineConfig;
use lanegate_packet::Pool;
use lanegate_ports::dpdk_device::DpdkDevice;
use lanegate_ports::{tcp, tun};
use lanegate_wireguard::{Entropy, WireGuardControl};
use rustix::io::Errno;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

pub use self::account::Account;
pub use self::client::{FLAG, PacketProcess};
use self::protocol::{Channel, OpenPort, PortDevice, Start, Started, is_hang_up};
use self::server::Server;

pub fn main() -> Result<()> {
    // One thread less would be half a gateway, however the program was built.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("the thread `{}` {panic}", std::thread::current().name().unwrap_or_default());
        std::process::abort();
    }));
    // A signal for the whole group is the supervisor's to handle: it still needs us while it stops.
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let _ = rustix::process::setsid();
    let mut channel = Channel(io::stdin().as_fd().try_clone_to_owned()?.into());
    let (request, descriptors): (Start, _) = channel.receive()?;
    let started = start(&request, descriptors);
    let reply: Started = started.as_ref().map(|it| it.ports.clone()).map_err(|error| format!("{error:#}"));
    channel.send(&reply, &[])?;
    let Ok(Running { server, threads, .. }) = started else { return Ok(()) };

    let ending = server.serve(&mut channel);
    threads.into_iter().for_each(|thread| drop(thread.join()));
    if is_hang_up(&ending) { Ok(()) } else { Err(ending).context("cannot talk to the supervisor") }
}

struct Running {
    server: Server,
    threads: Vec<JoinHandle<()>>,
    ports: Vec<OpenPort>,
}

fn start(request: &Start, mut descriptors: Vec<OwnedFd>) -> Result<Running> {
    let choice = Kernel::choose();
    if let Some(faulty) = choice.faulty {
        tracing::error!(
            "the {} cipher kernel failed its self-check, so the slower library is used",
            faulty.name()
        );
    }
    tracing::debug!("cipher kernel: {}", choice.kernel.name());
    if let Some(node) = request.numa_node
        && let Err(error) = lanegate_sys::memory::prefer_node(node)
    {
        tracing::warn!("cannot ask for memory on NUMA node {node}: {error}");
    }
    let mut layout = EngineConfig {
        plan: request.plan,
        host: Vec::new(),
        ports: Vec::new(),
        devices: Vec::new(),
        xdp_support: None,
        tunnel_mtu: 0,
        pool: Pool::beside(request.plan.held_frames()),
    };
    let (ports, stats_readers) = ports::open(request, &mut descriptors, &mut layout)?;
    layout.host = descriptors
        .into_iter()
        .map(tun::open)
        .collect::<io::Result<_>>()
        .context("cannot use the TUN device")?;
    confine(request)?;
    let pool = layout.pool;
    let entropy = Entropy::new(|bytes| getrandom::fill(bytes).expect("the kernel gives random bytes"));
    let (device, transport) = WireGuardControl::new(entropy);
    let (engine, threads) = lanegate_engine::start(device, transport, layout)?;
    let threads = threads.spawn(&request.places, fail).context("cannot start the packet threads")?;
    Ok(Running { server: Server::new(engine, request.plan, stats_readers, pool), threads, ports })
}

/// Before any packet is read, and before any key is here.
fn confine(request: &Start) -> Result<()> {
    let dpdk_devices = request.ports.iter().filter_map(|(device, _)| match device {
        PortDevice::Dpdk { name, .. } => name.parse::<DpdkDevice>().ok(),
        PortDevice::Xdp(..) => None,
    });
    let dpdk_devices: Vec<_> = dpdk_devices.collect();
    // The first reading looks for the vDSO. Confined, it would find none, and every reading would be a system call.
    lanegate_engine::clock::time();
    tcp::raise_descriptor_limit().context("cannot raise the limit of open files")?;
    request.account.assume(dpdk_devices.iter().any(|device| !device.pci_devices().is_empty()))?;
    if let Err(error) = seccomp::install(!dpdk_devices.is_empty()) {
        tracing::warn!("the packet process runs without a filter for its system calls: {error:#}");
    }
    Ok(())
}

fn fail(error: io::Error) {
    // With these the link was deleted, which the supervisor sees too.
    if !matches!(Errno::from_io_error(&error), Some(Errno::BADFD | Errno::FAULT)) {
        tracing::error!("a packet thread has stopped: {error}");
    }
    std::process::exit(1);
}
