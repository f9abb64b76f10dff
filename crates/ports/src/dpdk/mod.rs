//! The DPDK port driver. All ports share one mbuf pool, so a packet is encrypted and sent in the buffer it arrived in.
#![allow(unsafe_code)]

mod af_packet;
mod ffi;
mod queue;
mod zero_copy_memif;

use std::ffi::{CStr, CString, c_char};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use lanegate_packet::ethernet::Mac;
use lanegate_packet::{Frame, RawFrame, Recycler, RecyclerHandle};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use self::af_packet::KernelLink;
use self::ffi::ShimFrame;
use self::zero_copy_memif::MemoryFiles;
use crate::dpdk_device::{DpdkDevice, eal_arguments};
use crate::{DeviceStats, Queue, StatsReader};

/// Enough for full receive and transmit rings, and as many again for batches in progress and per-thread caches.
const MBUFS_PER_QUEUE: usize = 4096;
const KIB: usize = 1024;
/// Room beyond the MTU for link headers. The sum is rounded up to whole KiB, because drivers round it down.
const LINK_HEADER_ROOM: usize = 128;

#[derive(Debug, thiserror::Error)]
pub enum DpdkError {
    #[error("this machine is not ready for DPDK; run the indented commands as root\n{}", .0.join("\n"))]
    Unprepared(Vec<String>),
    #[error("DPDK does not start with the arguments `{arguments}`: {cause}")]
    Start { arguments: String, cause: io::Error },
    #[error("DPDK has no memory for {megabytes} MB of packet buffers: {cause}")]
    Memory { megabytes: usize, cause: io::Error },
    #[error(
        "DPDK cannot open the device {0}; check its name and arguments, and that its driver is installed"
    )]
    NoDevice(DpdkDevice),
    #[error("DPDK cannot {step} the device {device}: {cause}")]
    Device { device: DpdkDevice, step: String, cause: io::Error },
}

fn last_error() -> io::Error {
    io::Error::from_raw_os_error(ffi::lg_errno())
}

struct MbufRecycler;

impl Recycler for MbufRecycler {
    unsafe fn recycle(&self, buffers: &[NonNull<u8>]) {
        // SAFETY: only `MbufPool::make_frame` makes frames with this recycler, so each buffer belongs to a direct mbuf,
        // and the caller gives up its ownership.
        unsafe { ffi::lg_free(buffers.as_ptr(), buffers.len()) }
    }
}

#[derive(Clone, Copy)]
struct MbufPool {
    pool: NonNull<ffi::Mempool>,
    recycler: &'static RecyclerHandle,
}

// SAFETY: the pool is never freed, and DPDK's default pool may be used from any thread.
unsafe impl Send for MbufPool {}

impl MbufPool {
    /// # Safety
    /// The mbuf is from this pool, and nothing else owns it. Its packet bounds lie within its buffer: they come from
    /// the device or the memif peer, so `lg_receive` checks them.
    #[inline]
    unsafe fn make_frame(&self, ShimFrame { buffer, capacity, start, end, .. }: ShimFrame) -> Frame {
        let [capacity, start, end]: [u32; 3] = [capacity.into(), start.into(), end.into()];
        // SAFETY: the caller owns the buffer. DPDK's memory is initialised, and stays mapped until the process ends.
        unsafe { Frame::from_raw(RawFrame { buffer, recycler: self.recycler, capacity, start, end }) }
    }

    #[inline]
    fn frame(&self, len: usize) -> Option<Frame> {
        let mut shim = MaybeUninit::uninit();
        // SAFETY: on success the shim has described a new mbuf of this pool.
        let mut frame = unsafe {
            ffi::lg_allocate(self.pool.as_ptr(), shim.as_mut_ptr())
                .then(|| self.make_frame(shim.assume_init()))
        }?;
        frame.push_back(len)?;
        Some(frame)
    }
}

pub struct Request {
    pub device: DpdkDevice,
    pub mtu: u16,
    /// The number of queues wanted. A device that supports fewer gets as many as it supports.
    pub queues: u16,
}

pub struct Opened {
    pub queues: Vec<Queue>,
    pub mac: Mac,
    pub finishes_checksums: bool,
    pub read_stats: StatsReader,
}

/// Starts DPDK and the devices, once in a process. The pool has `held_frames` extra mbufs for the caller to hold.
pub fn open(
    ports: &[Request],
    held_frames: usize,
    extra_arguments: &[String],
) -> Result<Vec<Opened>, DpdkError> {
    let longest = ports.iter().map(|port| usize::from(port.mtu)).max().unwrap_or(0);
    let data_len = (longest + LINK_HEADER_ROOM).next_multiple_of(KIB).clamp(2 * KIB, 63 * KIB);
    let count =
        MBUFS_PER_QUEUE * ports.iter().map(|port| usize::from(port.queues)).sum::<usize>() + held_frames - 1;
    let megabytes = (count * (data_len + KIB)) >> 20;
    let devices: Vec<_> =
        ports.iter().map(|port| port.device.sized_for(port.mtu.into(), data_len, port.queues)).collect();
    let obstacles = crate::pci::obstacles("/".as_ref(), &devices, 2 * megabytes + 32, extra_arguments);
    if !obstacles.is_empty() {
        return Err(DpdkError::Unprepared(obstacles));
    }
    devices.iter().filter_map(DpdkDevice::listening_socket).for_each(remove_if_stale);
    start_eal(eal_arguments(&devices, 2 * megabytes + 32, extra_arguments))?;

    let mut ids = Vec::new();
    for device in &devices {
        let name = CString::new(device.name()).unwrap_or_default();
        let mut id = 0;
        // SAFETY: DPDK has started, and `name` is NUL-terminated.
        if unsafe { ffi::rte_eth_dev_get_port_by_name(name.as_ptr(), &mut id) } != 0 || ids.contains(&id) {
            return Err(DpdkError::NoDevice(device.clone()));
        }
        ids.push(id);
    }
    // SAFETY: DPDK has started, and the port exists.
    let pool =
        unsafe { ffi::lg_pool_create(count as u32, data_len as u16, ffi::rte_eth_dev_socket_id(ids[0])) };
    let pool = NonNull::new(pool).ok_or_else(|| DpdkError::Memory { megabytes, cause: last_error() })?;
    let mbufs = MbufPool { pool, recycler: RecyclerHandle::new(MbufRecycler) };
    ids.into_iter().zip(ports).map(|(id, port)| start_port(id, port, mbufs)).collect()
}

fn remove_if_stale(socket: &str) {
    let is_socket = std::fs::symlink_metadata(socket).is_ok_and(|it| it.file_type().is_socket());
    if is_socket && UnixStream::connect(socket).is_err_and(|it| it.kind() == io::ErrorKind::ConnectionRefused)
    {
        // If this fails, the driver reports that the address is in use.
        let _ = std::fs::remove_file(socket);
    }
}

fn start_eal(mut arguments: Vec<String>) -> Result<(), DpdkError> {
    static STARTED: AtomicBool = AtomicBool::new(false);
    let shown = arguments.join(" ");
    let failure = |cause: io::Error| DpdkError::Start { arguments: shown.clone(), cause };
    if STARTED.swap(true, Ordering::Relaxed) {
        return Err(failure(io::ErrorKind::AlreadyExists.into()));
    }
    // Give DPDK one lcore, or it starts a thread for each CPU. It also pins this thread, which is undone below.
    let affinity = sched_getaffinity(None).map_err(|errno| failure(errno.into()))?;
    let cpu = (0..CpuSet::MAX_CPU).find(|&cpu| affinity.is_set(cpu)).unwrap_or(0);
    arguments.splice(..0, ["lanegate".into(), format!("--lcores=0@{cpu}")]);
    // DPDK may keep pointers to the arguments, so they are never freed.
    let pointers = arguments.into_iter().map(|argument| CString::new(argument).map(CString::into_raw));
    let mut pointers: Vec<*mut c_char> =
        pointers.collect::<Result<_, _>>().map_err(|error| failure(error.into()))?;
    let count = pointers.len() as i32;
    pointers.push(std::ptr::null_mut());
    // SAFETY: `STARTED` makes this the only call. It gets `count` NUL-terminated strings, which are never freed.
    if unsafe { ffi::rte_eal_init(count, pointers.leak().as_mut_ptr()) } < 0 {
        return Err(failure(last_error()));
    }
    sched_setaffinity(None, &affinity).map_err(|errno| failure(errno.into()))
}

/// Stops the port when its last queue is dropped.
struct StartedPort {
    id: u16,
    device: DpdkDevice,
    kernel_link: Option<Arc<KernelLink>>,
}

impl Drop for StartedPort {
    fn drop(&mut self) {
        // DPDK's interrupt thread may be disconnecting a memif port too, without a lock. Process exit closes the port.
        if self.device.is_memif() {
            return;
        }
        // SAFETY: every queue holds an `Arc` of this value, so none is left. Frames stay valid, as the pool lives on.
        unsafe {
            ffi::rte_eth_dev_stop(self.id);
            ffi::rte_eth_dev_close(self.id);
        }
    }
}

fn start_port(id: u16, request: &Request, mbufs: MbufPool) -> Result<Opened, DpdkError> {
    let Request { device, mtu, queues } = request;
    let step = c"".as_ptr();
    let mtu = if device.is_af_packet() { 0 } else { *mtu };
    let mut info =
        ffi::ShimDevice { mac: [0; 6], finishes_checksums: false, queues: *queues, ring_size: 0, step };
    let failure =
        |step: &str, cause: io::Error| DpdkError::Device { device: device.clone(), step: step.into(), cause };
    // SAFETY: DPDK has started, and the memory files that earlier ports closed have been restored.
    let files = device.is_zero_copy_memif().then(|| unsafe { MemoryFiles::duplicate() });
    let files = files.transpose().map_err(|cause| failure("share its memory with", cause))?;
    let kernel_link = device.argument("iface").next().filter(|_| device.is_af_packet()).map(KernelLink::find);
    let kernel_link =
        kernel_link.transpose().map_err(|cause| failure("find the link of", cause))?.map(Arc::new);
    // SAFETY: the port exists, and nothing else uses it.
    let result = unsafe { ffi::lg_port_start(id, mbufs.pool.as_ptr(), mtu, &mut info) };
    let port = Arc::new(StartedPort { id, device: device.clone(), kernel_link });
    if result < 0 {
        // SAFETY: `step` always points to a NUL-terminated string literal, from above or from the shim.
        let step = unsafe { CStr::from_ptr(info.step) }.to_string_lossy();
        return Err(failure(&step, io::Error::from_raw_os_error(-result)));
    }
    if let Some(files) = files {
        files.restore_once_connected(&port).map_err(|cause| failure("connect", cause))?;
    }
    // SAFETY: the shim has set up `info.queues` queues, and each is opened once.
    let queues =
        (0..info.queues).map(|at| unsafe { queue::open(&port, at, info.ring_size, mbufs) }).collect();
    // SAFETY: `port` keeps the device started. A `StatsReader` is not `Sync`, so one thread at a time calls it.
    let read_stats = move || unsafe {
        let (id, link) = (port.id, port.kernel_link.as_ref());
        DeviceStats {
            missed: ffi::lg_missed(id) + link.map_or(0, |link| link.missed()),
            // Some other drivers' errors include the frames that they did not take, which are counted already.
            refused: link.map_or(0, |_| ffi::lg_send_errors(id)),
            is_link_down: ffi::lg_is_link_down(id),
            kernel_link: link.map(|link| link.index),
        }
    };
    let ffi::ShimDevice { mac, finishes_checksums, .. } = info;
    Ok(Opened { queues, mac: Mac(mac), finishes_checksums, read_stats: Box::new(read_stats) })
}
