//! The AF_XDP port driver, for links that the kernel keeps using too. The supervisor holds the XDP [`Program`] that
//! selects our packets, and the packet process opens a socket for each receive queue.

mod device;
mod early_fragments;
mod partial_checksum;
mod program;
mod queue;
mod ring;
mod umem;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use aya::maps::{Map, MapData, XskMap};
use lanegate_sys::ethtool::Driver;
use rustix::io::Errno;
use rustix::net::sockopt::xdp_options;
use rustix::net::xdp::{
    SocketAddrXdp, SocketAddrXdpFlags as Flags, SocketAddrXdpWithSharedUmem, XdpOptionsFlags,
};
use serde::{Deserialize, Serialize};

use self::device::Device;
pub use self::early_fragments::EarlyFragments;
pub use self::program::{PortEntry, Program, class};
pub use self::queue::can_map_again;
use self::queue::{RingSizes, Socket};
use self::umem::Umem;
pub use self::umem::{MAX_MTU, max_mtu_for};
use crate::{DeviceControl, Queue, Tuning, nics};

pub const MAX_QUEUES: u16 = 256;
/// How long to retry a busy queue. The kernel frees a queue only some time after its socket closes, as in a restart.
const BIND_TIMEOUT: Duration = Duration::from_secs(3);

/// The supervisor's state for an upgrade has this, so the fields' names must stay.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkSpec {
    pub name: String,
    pub link: u32,
    pub mtu: usize,
    pub queues: u16,
    /// The index of the port's first queue in the program's map of sockets.
    pub first_socket: u16,
    pub is_native: bool,
    pub is_bridge: bool,
    /// The size of each of the NIC's own receive rings, or 0.
    pub device_ring_size: u32,
    /// See [`nics::NativeXdp::rounds_buffers`].
    pub rounds_buffers: bool,
    pub tuning: Tuning,
}

impl LinkSpec {
    /// Describe the `driver` after the program is attached, as virtio adds queues then.
    pub fn new(name: &str, link: u32, mtu: usize, driver: &Driver, is_native: bool) -> Self {
        let native = nics::of_kernel_driver(&driver.name).and_then(|nic| nic.native_xdp());
        Self {
            name: name.into(),
            link,
            mtu,
            queues: driver.receive_queues.unwrap_or(1) as u16,
            first_socket: 0,
            is_native,
            is_bridge: driver.name == "bridge",
            device_ring_size: driver.receive_ring_size,
            rounds_buffers: native.is_some_and(|it| it.rounds_buffers),
            tuning: Tuning::default(),
        }
    }

    fn may_be_zero_copy(&self) -> bool {
        self.is_native && !self.tuning.avoids_zero_copy
    }
}

/// How a port's sockets were made. The supervisor's state for an upgrade has this, so the fields' names must stay.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Layout {
    chunk_len: usize,
    rings: RingSizes,
}

pub struct Opened {
    pub queues: Vec<Queue>,
    pub is_zero_copy: bool,
    pub control: Box<dyn DeviceControl>,
    pub layout: Layout,
    /// What [`adopt`] needs: for the first port the UMEM's file, and then for any port its sockets.
    pub descriptors: Vec<OwnedFd>,
}

#[derive(Debug, thiserror::Error)]
pub enum XdpError {
    #[error("there is no memory for the frames of the XDP ports: {0}")]
    Memory(io::Error),
    #[error("cannot use the XDP program's table of {0}: {1}")]
    Table(&'static str, io::Error),
    #[error("cannot open queue {queue} of {link} with AF_XDP: {cause}{}", remedy(cause))]
    Queue { link: String, queue: u16, cause: io::Error },
}

fn remedy(cause: &io::Error) -> &'static str {
    match Errno::from_io_error(cause) {
        Some(Errno::AFNOSUPPORT) => "; the kernel needs CONFIG_XDP_SOCKETS",
        Some(Errno::BUSY) => "; another program has this queue",
        Some(Errno::NOMEM) => "; give the link fewer queues, with `ethtool -L`",
        Some(Errno::NOBUFS) => "; allow more locked memory, with `ulimit -l unlimited` or IPC_LOCK",
        Some(Errno::PERM) => "; run as root, and in a container with NET_RAW",
        _ => "",
    }
}

/// Opens a socket for each queue of each port, and enters it in `sockets`, the program's XSKMAP. The caller sends on up
/// to `senders` queues of each port, and may hold up to `held_frames` at once.
pub fn open(
    ports: &[LinkSpec],
    sockets: OwnedFd,
    senders: usize,
    held_frames: usize,
) -> Result<Vec<Opened>, XdpError> {
    let chunks = ports.iter().map(|port| (usize::from(port.queues), RingSizes::of(port).chunks as usize));
    let chunks: usize =
        chunks.map(|(queues, each)| queues * each + queues.min(senders) * queue::TX_CHUNKS).sum();
    let chunk_len = umem::chunk_len(ports);
    let umem = Umem::new(chunks + held_frames, chunk_len).map_err(XdpError::Memory)?;
    let ports = ports.iter().map(|port| (port, Layout { chunk_len, rings: RingSizes::of(port) }));
    open_ports(ports, umem, sockets, false, |port, _, queue, first| bind(port, queue, umem, first))
}

/// As [`open`], with the `descriptors` that another process has opened the ports with. The queues must stay unused
/// until that process has stopped for good, and each port has had [`DeviceControl::import`].
pub fn adopt(
    ports: &[LinkSpec],
    layouts: &[Layout],
    sockets: OwnedFd,
    descriptors: Vec<OwnedFd>,
) -> Result<Vec<Opened>, XdpError> {
    let mut descriptors = descriptors.into_iter();
    let mut next = || descriptors.next().ok_or(io::Error::from(Errno::BADF));
    let chunk_len = layouts.first().map_or(0, |layout| layout.chunk_len);
    let umem = next().and_then(|file| Umem::map(file, chunk_len)).map_err(XdpError::Memory)?;
    let ports = ports.iter().zip(layouts.iter().copied());
    open_ports(ports, umem, sockets, true, |_, layout, _, _| Socket::map(next()?, umem, layout.rings))
}

/// `open_socket` gets the queue's number, and the socket of the port's first queue.
fn open_ports<'a>(
    ports: impl Iterator<Item = (&'a LinkSpec, Layout)>,
    umem: Umem,
    table: OwnedFd,
    is_adopted: bool,
    mut open_socket: impl FnMut(&LinkSpec, Layout, u16, Option<BorrowedFd>) -> io::Result<Socket>,
) -> Result<Vec<Opened>, XdpError> {
    let table = MapData::from_fd(table).and_then(|table| XskMap::try_from(Map::XskMap(table)));
    let mut table = table.map_err(|error| XdpError::Table("sockets", io::Error::other(error)))?;
    let open_port = |(at, (port, layout)): (usize, (&LinkSpec, Layout))| {
        let (umem, mut sockets, mut is_zero_copy) = ((at == 0).then_some(umem), Vec::<Socket>::new(), false);
        let file = umem.map(|umem| umem.file().try_clone_to_owned()).transpose().map_err(XdpError::Memory)?;
        let mut descriptors = Vec::from_iter(file);
        for queue in 0..port.queues {
            let mut open_queue = || {
                let socket = open_socket(port, layout, queue, sockets.first().map(Socket::descriptor))?;
                is_zero_copy =
                    xdp_options(socket.descriptor())?.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY);
                let index = u32::from(port.first_socket + queue);
                table.set(index, socket.descriptor(), 0).map_err(io::Error::other)?;
                descriptors.push(socket.descriptor().try_clone_to_owned()?);
                Ok(socket)
            };
            let socket =
                open_queue().map_err(|cause| XdpError::Queue { link: port.name.clone(), queue, cause })?;
            sockets.push(socket);
        }
        let control =
            Box::new(Device { sockets: sockets.iter().map(Socket::counts).collect(), umem, is_adopted });
        let queues =
            sockets.into_iter().map(|it| it.into_queue(is_zero_copy, port.tuning.always_polls)).collect();
        Ok(Opened { queues, is_zero_copy, control, layout, descriptors })
    };
    ports.enumerate().map(open_port).collect()
}

/// Opens and binds the socket of one queue. A link's later sockets share the UMEM and the mode of its `first`.
fn bind(port: &LinkSpec, queue: u16, umem: Umem, first: Option<BorrowedFd>) -> io::Result<Socket> {
    let socket = Socket::new(umem, RingSizes::of(port), first.is_none())?;
    let deadline = Instant::now() + BIND_TIMEOUT;
    let address = |flags| SocketAddrXdp::new(flags, port.link, queue.into());
    // Given neither mode, the kernel tries zero-copy and falls back.
    let mode = if port.may_be_zero_copy() { Flags::empty() } else { Flags::XDP_COPY };
    loop {
        let bound = match first {
            None => rustix::net::bind(socket.descriptor(), &address(mode | Flags::XDP_USE_NEED_WAKEUP)),
            Some(shared_umem_fd) => {
                let addr = address(Flags::XDP_SHARED_UMEM);
                rustix::net::bind(socket.descriptor(), &SocketAddrXdpWithSharedUmem { addr, shared_umem_fd })
            }
        };
        match bound {
            Err(Errno::BUSY) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(20)),
            bound => return Ok(bound.map(|()| socket)?),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nic_that_rounds_its_buffers_down_gets_whole_pages() {
        let port = |driver: &str| {
            LinkSpec::new("eth0", 2, 1500, &Driver { name: driver.into(), ..Driver::default() }, true)
        };
        for driver in ["ixgbe", "igb", "igc"] {
            assert_eq!(max_mtu_for([&port("ice"), &port(driver)]), MAX_MTU, "{driver}");
        }
        let copying =
            LinkSpec { tuning: Tuning { avoids_zero_copy: true, ..Tuning::default() }, ..port("ixgbe") };
        assert_eq!(max_mtu_for([&port("ice"), &copying]), 1746);
    }

    #[test]
    fn a_descriptor_that_is_no_table_of_sockets_is_not_blamed_on_memory() {
        let (not_a_table, _) = io::pipe().unwrap();
        let error = open(&[], not_a_table.into(), 1, 1).err().unwrap().to_string();
        assert!(error.starts_with("cannot use the XDP program's table of sockets"), "{error}");
    }
}
