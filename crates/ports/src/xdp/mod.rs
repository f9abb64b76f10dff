//! Ports through AF_XDP, on links that the kernel keeps. The supervisor holds the [`Program`] that chooses our
//! packets, and the packet process opens a socket for each receive queue.

mod program;
mod queue;
mod ring;
mod umem;
mod unfinished;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use aya::maps::{Map, MapData, XskMap};
use rustix::io::Errno;
use rustix::net::sockopt::xdp_options;
use rustix::net::xdp::{
    SocketAddrXdp, SocketAddrXdpFlags as Flags, SocketAddrXdpWithSharedUmem, XdpOptionsFlags,
};
use serde::{Deserialize, Serialize};

pub use self::program::{PortEntry, Program, class};
use self::queue::{Sizes, Socket};
use self::umem::Umem;
pub use self::umem::{MAX_MTU, mtu_served};
use crate::{DeviceStats, Queue, StatsReader};

pub const MAX_QUEUES: u16 = 256;
/// The kernel frees a queue some time after its last socket has closed, as in a restart.
const RELEASE_TIME: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub name: String,
    pub link: u32,
    pub mtu: usize,
    pub queues: u16,
    /// The place of the first queue in the program's table of sockets.
    pub first_socket: u16,
    pub is_native: bool,
    pub is_bridge: bool,
    /// The slots of each of the NIC's own receive rings, or 0.
    pub device_ring: u32,
}

pub struct Opened {
    pub queues: Vec<Queue>,
    pub is_zero_copy: bool,
    pub read_stats: StatsReader,
}

#[derive(Debug, thiserror::Error)]
pub enum XdpError {
    #[error("there is no memory for the frames of the XDP ports: {0}")]
    Memory(io::Error),
    #[error("cannot open queue {queue} of {link} with AF_XDP: {cause}{}", cure(cause))]
    Queue { link: String, queue: u16, cause: io::Error },
}

fn cure(cause: &io::Error) -> &'static str {
    match Errno::from_io_error(cause) {
        Some(Errno::AFNOSUPPORT) => "; the kernel needs CONFIG_XDP_SOCKETS",
        Some(Errno::BUSY) => "; another program has this queue",
        Some(Errno::NOMEM) => "; give the link fewer queues, with `ethtool -L`",
        Some(Errno::NOBUFS) => "; allow more locked memory, with `ulimit -l unlimited` or IPC_LOCK",
        Some(Errno::PERM) => "; run as root, and in a container with NET_RAW",
        _ => "",
    }
}

/// `sockets` is the program's table of them. The caller sends on up to `senders` queues of each port, and may
/// hold up to `held_frames` at once.
pub fn open(
    ports: &[Request],
    sockets: OwnedFd,
    senders: usize,
    held_frames: usize,
) -> Result<Vec<Opened>, XdpError> {
    let chunks = ports.iter().map(|port| (usize::from(port.queues), Sizes::of(port).chunks as usize));
    let chunks: usize =
        chunks.map(|(queues, each)| queues * each + queues.min(senders) * queue::CHUNKS_TO_SEND).sum();
    let mtu = ports.iter().map(|port| port.mtu).max().unwrap_or(0);
    let umem = Umem::new(chunks + held_frames, mtu).map_err(XdpError::Memory)?;
    let table = MapData::from_fd(sockets).and_then(|table| XskMap::try_from(Map::XskMap(table)));
    let mut table = table.map_err(|error| XdpError::Memory(io::Error::other(error)))?;
    let open_port = |port: &Request| {
        let (mut sockets, mut is_zero_copy) = (Vec::<Socket>::new(), false);
        for queue in 0..port.queues {
            let mut open_queue = || {
                let socket = bind(port, queue, umem, sockets.first().map(Socket::descriptor))?;
                is_zero_copy =
                    xdp_options(socket.descriptor())?.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY);
                table
                    .set((port.first_socket + queue).into(), socket.descriptor(), 0)
                    .map_err(io::Error::other)?;
                Ok(socket)
            };
            let socket =
                open_queue().map_err(|cause| XdpError::Queue { link: port.name.clone(), queue, cause })?;
            sockets.push(socket);
        }
        let counters: Vec<_> = sockets.iter().map(Socket::missed_counter).collect();
        let read =
            move || DeviceStats { missed: counters.iter().map(|count| count()).sum(), is_link_down: false };
        Ok(Opened {
            read_stats: Box::new(read),
            queues: sockets.into_iter().map(|it| it.into_queue(is_zero_copy)).collect(),
            is_zero_copy,
        })
    };
    ports.iter().map(open_port).collect()
}

/// A link's further sockets share the memory and the mode of its `first`.
fn bind(port: &Request, queue: u16, umem: Umem, first: Option<BorrowedFd>) -> io::Result<Socket> {
    let (socket, deadline) =
        (Socket::new(umem, Sizes::of(port), first.is_none())?, Instant::now() + RELEASE_TIME);
    let address = |flags| SocketAddrXdp::new(flags, port.link, queue.into());
    // Given neither mode, the kernel tries zero-copy and falls back.
    let mode = if port.is_native { Flags::empty() } else { Flags::XDP_COPY };
    loop {
        let bound = match first {
            None => rustix::net::bind(socket.descriptor(), &address(mode | Flags::XDP_USE_NEED_WAKEUP)),
            Some(first) => rustix::net::bind(
                socket.descriptor(),
                &SocketAddrXdpWithSharedUmem {
                    addr: address(Flags::XDP_SHARED_UMEM),
                    shared_umem_fd: first.as_fd(),
                },
            ),
        };
        match bound {
            Err(Errno::BUSY) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(20)),
            bound => return Ok(bound.map(|()| socket)?),
        }
    }
}
