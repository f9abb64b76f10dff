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
use lanegate_engine::{Handle, Layout, Order, Single};
use lanegate_packet::{Pool, Time};
use lanegate_ports::Carrier;
use lanegate_ports::tcp::KernelStreams;
use lanegate_ports::tun::Tun;
use lanegate_ports::udp::{Sockets, UdpCarrier};
use lanegate_wireguard::{Device, Entropy, Transport};
use rustix::io::Errno;
use rustix::thread::{CpuSet, sched_setaffinity};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

pub use self::client::{FLAG, PacketProcess};
use self::protocol::{Change, Channel, Request, Start, Statuses};

pub fn main() -> Result<()> {
    // A signal for the whole group is the supervisor's to handle: it still needs us while it stops.
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let _ = rustix::process::setsid();
    let mut channel = Channel(io::stdin().as_fd().try_clone_to_owned()?.into());
    let (request, descriptors) = channel.receive()?;
    let started = start(request, descriptors);
    channel.send(&started.as_ref().map(drop).map_err(|error| format!("{error:#}")), &[])?;
    let Ok((engine, packet_thread)) = started else { return Ok(()) };

    let ending = serve(&mut channel, &engine);
    drop(engine);
    let _ = packet_thread.join();
    match ending.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => Ok(()),
        _ => Err(ending).context("cannot talk to the supervisor"),
    }
}

fn start(request: Start, mut descriptors: Vec<OwnedFd>) -> Result<(Handle<Device>, JoinHandle<()>)> {
    let choice = Kernel::choose();
    if let Some(faulty) = choice.faulty {
        tracing::error!(
            "the {} cipher kernel failed its self-check, so the slower library is used",
            faulty.name()
        );
    }
    tracing::debug!("cipher kernel: {}", choice.kernel.name());
    let tun = Tun::new(descriptors.pop().context("no TUN device was sent")?)
        .context("cannot use the TUN device")?;
    let mut layout = Layout {
        host: Some(Box::new(tun)),
        ports: Vec::new(),
        devices: Vec::new(),
        tunnel_mtu: 0,
        pool: Pool::new(),
    };
    if !request.ports.is_empty() {
        ports::open(&request, &mut layout)?;
    }
    let entropy = Entropy::new(|bytes| getrandom::fill(bytes).expect("the kernel gives random bytes"));
    let (device, transport) = Device::new(entropy);
    let (engine, single) = lanegate_engine::start(device, transport, layout)?;
    let thread =
        std::thread::Builder::new().name("packets".into()).spawn(move || run_packets(single, request.cpu))?;
    Ok((engine, thread))
}

fn run_packets(single: Single<Device>, cpu: Option<usize>) {
    let pinned = cpu.map_or(Ok(()), |cpu| {
        let mut set = CpuSet::new();
        set.set(cpu);
        sched_setaffinity(None, &set)
    });
    match pinned.map_err(io::Error::from).and_then(|()| single.run()) {
        Ok(()) => return,
        // The link was deleted, which the supervisor sees too.
        Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::BADFD | Errno::FAULT)) => {}
        Err(error) => tracing::error!("the packet thread has stopped: {error}"),
    }
    std::process::exit(1);
}

fn serve(channel: &mut Channel, engine: &Handle<Device>) -> io::Error {
    loop {
        let replied = channel.receive().and_then(|(request, descriptors)| match request {
            Request::Apply(changes) => {
                let mut carrier: Option<Box<dyn Carrier>> = match changes[..] {
                    [Change::Streams { mark: Some(mark) }] => {
                        Some(Box::new(KernelStreams::new(descriptors, mark)?))
                    }
                    _ if descriptors.is_empty() => None,
                    _ => Some(Box::new(UdpCarrier::new(Sockets(descriptors)))),
                };
                engine.call(move |device, now, orders| {
                    changes
                        .into_iter()
                        .for_each(|change| apply(change, device, now.time, &mut carrier, orders));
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
    carrier: &mut Option<Box<dyn Carrier>>,
    orders: &mut Vec<Order<Transport>>,
) {
    match change {
        Change::PrivateKey(key) => device.set_private_key(&key, now),
        Change::LinkUp(is_up) => device.set_up(is_up, now),
        Change::Sockets => orders.push(Order::UdpCarrier(carrier.take())),
        Change::Streams { .. } => orders.push(Order::TcpCarrier(carrier.take())),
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
