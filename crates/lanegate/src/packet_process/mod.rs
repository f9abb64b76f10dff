//! The process that alone reads the network. It does what the supervisor says, and ends with it.

mod client;
mod ports;
pub mod protocol;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use lanegate_aead::Kernel;
use lanegate_engine::{Handle, Layout, Order, Plan};
use lanegate_packet::{Pool, Time};
use lanegate_ports::Carrier;
use lanegate_ports::tcp::KernelStreams;
use lanegate_ports::tun;
use lanegate_ports::udp::{Sockets, UdpCarrier};
use lanegate_wireguard::{Device, Entropy, Transport};
use rustix::io::Errno;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

pub use self::client::{FLAG, PacketProcess};
use self::protocol::{Change, Channel, OpenPort, Request, Start, Started, Statuses};

pub fn main() -> Result<()> {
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
    let Ok(Running { engine, threads, .. }) = started else { return Ok(()) };

    let ending = serve(&mut channel, &engine, request.plan);
    drop(engine);
    threads.into_iter().for_each(|thread| drop(thread.join()));
    match ending.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => Ok(()),
        _ => Err(ending).context("cannot talk to the supervisor"),
    }
}

struct Running {
    engine: Handle<Device>,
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
    let mut layout = Layout {
        plan: request.plan,
        host: Vec::new(),
        ports: Vec::new(),
        devices: Vec::new(),
        kernel_side: None,
        tunnel_mtu: 0,
        pool: Pool::beside(request.plan.held_frames()),
    };
    let ports = ports::open(request, &mut descriptors, &mut layout)?;
    layout.host = descriptors
        .into_iter()
        .map(tun::open)
        .collect::<io::Result<_>>()
        .context("cannot use the TUN device")?;
    let entropy = Entropy::new(|bytes| getrandom::fill(bytes).expect("the kernel gives random bytes"));
    let (device, transport) = Device::new(entropy);
    let (engine, threads) = lanegate_engine::start(device, transport, layout)?;
    let threads = threads.spawn(&request.places, fail).context("cannot start the packet threads")?;
    Ok(Running { engine, threads, ports })
}

/// One thread less would be half a gateway.
fn fail(error: io::Error) {
    // With these the link was deleted, which the supervisor sees too.
    if !matches!(Errno::from_io_error(&error), Some(Errno::BADFD | Errno::FAULT)) {
        tracing::error!("a packet thread has stopped: {error}");
    }
    std::process::exit(1);
}

/// The carriers that the descriptors of a request are for.
fn carriers(
    changes: &[Change],
    descriptors: Vec<OwnedFd>,
    lanes: usize,
) -> io::Result<Vec<Box<dyn Carrier>>> {
    if let [Change::Streams { mark: Some(mark) }] = changes {
        return Ok(vec![Box::new(KernelStreams::new(descriptors, *mark)?)]);
    }
    let sets =
        changes.iter().find_map(|it| if let Change::Sockets { sets } = it { Some(*sets) } else { None });
    let sets = descriptors.chunks(descriptors.len().checked_div(sets.unwrap_or(0)).unwrap_or(1));
    let carrier = |set: &[OwnedFd]| {
        let sockets = Sockets(set.iter().map(OwnedFd::try_clone).collect::<io::Result<_>>()?);
        Ok(Box::new(UdpCarrier::new(sockets)) as Box<dyn Carrier>)
    };
    sets.cycle().take(lanes).map(carrier).collect()
}

fn serve(channel: &mut Channel, engine: &Handle<Device>, plan: Plan) -> io::Error {
    loop {
        let replied = channel.receive::<Request>().and_then(|(request, descriptors)| match request {
            Request::Apply(changes) => {
                let mut carriers = carriers(&changes, descriptors, plan.lanes())?;
                engine.call(move |device, now, orders| {
                    changes
                        .into_iter()
                        .for_each(|change| apply(change, device, now.time, &mut carriers, orders));
                });
                engine.settle();
                channel.send(&(), &[])
            }
            Request::Status(tunnels) => {
                let statuses: Statuses = engine.call(move |device, _, _| {
                    tunnels.iter().map(|&it| device.status(it).unwrap_or_default()).collect()
                });
                channel.send(&statuses, &[])
            }
        });
        if let Err(error) = replied {
            return error;
        }
    }
}

fn apply(
    change: Change,
    device: &mut Device,
    now: Time,
    carriers: &mut Vec<Box<dyn Carrier>>,
    orders: &mut Vec<Order<Transport>>,
) {
    match change {
        Change::PrivateKey(key) => device.set_private_key(&key, now),
        Change::LinkUp(is_up) => device.set_up(is_up, now),
        Change::Sockets { .. } => orders.push(Order::UdpCarriers(std::mem::take(carriers))),
        Change::Streams { .. } => orders.push(Order::TcpCarrier(carriers.pop())),
        Change::AddPeer(tunnel, key) => device.add_peer(tunnel, key),
        Change::RemovePeer(tunnel) => {
            device.remove_peer(tunnel);
            orders.push(Order::Router(lanegate_router::Change::Closed(tunnel)));
        }
        Change::PresharedKey(tunnel, key) => device.set_preshared_key(tunnel, &key),
        Change::Endpoint(tunnel, path) => device.set_endpoint(tunnel, path, now),
        Change::Keepalive(tunnel, seconds) => device.set_persistent_keepalive(tunnel, seconds, now),
        Change::ForgetSource(tunnel) => device.forget_source(tunnel),
        Change::Router(change) => orders.push(Order::Router(change)),
    }
}
