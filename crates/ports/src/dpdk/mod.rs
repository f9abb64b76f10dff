//! Ports through the system's DPDK. All share one pool of mbufs, so a packet is sealed where it arrived.
#![allow(unsafe_code)]

mod ffi;

use std::ffi::{CStr, CString, c_char};
use std::io;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

use arrayvec::ArrayVec;
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::Context;
use lanegate_packet::{BURST, Checksum, DropReason, Frame, Home, RawFrame, Recycler};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use self::ffi::ShimFrame;
use crate::Port;
use crate::dpdk_device::{DpdkDevice, eal_arguments};

/// Both of a port's rings full, and as much again for batches in progress and the threads' caches.
const MBUFS_PER_PORT: usize = 4096;
/// Drivers round a buffer's size down to whole kibibytes, and need room for link headers.
const DATA_STEP: usize = 1024;
const DATA_SLACK: usize = 128;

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
        // SAFETY: the caller gives up these buffers, which are those of direct mbufs.
        unsafe { ffi::lg_free(buffers.as_ptr(), buffers.len()) }
    }
}

#[derive(Clone, Copy)]
struct Mbufs {
    pool: NonNull<ffi::Mempool>,
    home: &'static Home,
}

// SAFETY: the pool is never freed, and DPDK's default pool may be used from any thread.
unsafe impl Send for Mbufs {}

impl Mbufs {
    /// # Safety
    /// The mbuf is from this pool, and nothing else owns it.
    #[inline]
    unsafe fn own(&self, ShimFrame { buffer, capacity, start, end, .. }: ShimFrame) -> Frame {
        let (home, capacity, start, end) = (self.home, capacity.into(), start.into(), end.into());
        // SAFETY: the caller's promise; DPDK's memory is mapped, and so initialised, for good.
        unsafe { Frame::from_raw(RawFrame { buffer, home, capacity, start, end }) }
    }

    #[inline]
    fn frame(&self, len: usize) -> Option<Frame> {
        let mut shim = MaybeUninit::uninit();
        // SAFETY: on success the shim has described a new mbuf of this pool.
        let mut frame = unsafe {
            ffi::lg_allocate(self.pool.as_ptr(), shim.as_mut_ptr()).then(|| self.own(shim.assume_init()))
        }?;
        frame.push_back(len)?;
        Some(frame)
    }
}

pub struct DpdkPort {
    id: u16,
    mbufs: Mbufs,
    pub mac: Mac,
    pub finishes_checksums: bool,
}

/// Starts DPDK and one port for each device and its MTU. A process can do this once.
pub fn open(ports: &[(DpdkDevice, u16)], extra_arguments: &[String]) -> Result<Vec<DpdkPort>, DpdkError> {
    let longest = ports.iter().map(|(_, mtu)| usize::from(*mtu)).max().unwrap_or(0);
    let data_len = (longest + DATA_SLACK).next_multiple_of(DATA_STEP).clamp(2 * DATA_STEP, 63 * DATA_STEP);
    let count = MBUFS_PER_PORT * ports.len() - 1;
    let megabytes = (count * (data_len + DATA_STEP)) >> 20;
    let devices: Vec<_> =
        ports.iter().map(|(device, mtu)| device.sized_for((*mtu).into(), data_len)).collect();
    let obstacles = crate::pci::obstacles("/".as_ref(), &devices, 2 * megabytes + 32, extra_arguments);
    if !obstacles.is_empty() {
        return Err(DpdkError::Unprepared(obstacles));
    }
    start_eal(eal_arguments(&devices, 2 * megabytes + 32, extra_arguments))?;

    let mut ids = Vec::new();
    for device in &devices {
        let (name, mut id) = (CString::new(device.name()).unwrap_or_default(), 0);
        // SAFETY: DPDK has started, and the name ends in a zero.
        if unsafe { ffi::rte_eth_dev_get_port_by_name(name.as_ptr(), &mut id) } != 0 || ids.contains(&id) {
            return Err(DpdkError::NoDevice(device.clone()));
        }
        ids.push(id);
    }
    // SAFETY: DPDK has started, and the port exists.
    let pool =
        unsafe { ffi::lg_pool_create(count as u32, data_len as u16, ffi::rte_eth_dev_socket_id(ids[0])) };
    let pool = NonNull::new(pool).ok_or_else(|| DpdkError::Memory { megabytes, cause: last_error() })?;
    let mbufs = Mbufs { pool, home: Home::new(MbufRecycler) };
    ids.into_iter()
        .zip(ports)
        .map(|(id, (device, mtu))| {
            DpdkPort::start(id, device, if device.is_af_packet() { 0 } else { *mtu }, mbufs)
        })
        .collect()
}

fn start_eal(mut arguments: Vec<String>) -> Result<(), DpdkError> {
    static STARTED: AtomicBool = AtomicBool::new(false);
    let shown = arguments.join(" ");
    let failure = |cause: io::Error| DpdkError::Start { arguments: shown.clone(), cause };
    if STARTED.swap(true, Ordering::Relaxed) {
        return Err(failure(io::ErrorKind::AlreadyExists.into()));
    }
    // We bring our own threads. Left alone, DPDK would start one for each CPU and pin this one.
    let affinity = sched_getaffinity(None).map_err(|errno| failure(errno.into()))?;
    let cpu = (0..CpuSet::MAX_CPU).find(|&cpu| affinity.is_set(cpu)).unwrap_or(0);
    arguments.splice(..0, ["lanegate".into(), format!("--lcores=0@{cpu}")]);
    // DPDK may keep pointers to the arguments, so they are never freed.
    let pointers = arguments.into_iter().map(|argument| CString::new(argument).map(CString::into_raw));
    let mut pointers: Vec<*mut c_char> =
        pointers.collect::<Result<_, _>>().map_err(|error| failure(error.into()))?;
    let count = pointers.len() as i32;
    pointers.push(std::ptr::null_mut());
    // SAFETY: this is the only call, with `count` strings that end in zeros.
    if unsafe { ffi::rte_eal_init(count, pointers.leak().as_mut_ptr()) } < 0 {
        return Err(failure(last_error()));
    }
    sched_setaffinity(None, &affinity).map_err(|errno| failure(errno.into()))
}

impl DpdkPort {
    fn start(id: u16, device: &DpdkDevice, mtu: u16, mbufs: Mbufs) -> Result<Self, DpdkError> {
        let mut found = ffi::ShimDevice { mac: [0; 6], finishes_checksums: false, step: c"".as_ptr() };
        // SAFETY: the port exists, and nothing else uses it.
        let result = unsafe { ffi::lg_port_start(id, mbufs.pool.as_ptr(), mtu, &mut found) };
        let port = Self { id, mbufs, mac: Mac(found.mac), finishes_checksums: found.finishes_checksums };
        if result < 0 {
            // SAFETY: `step` is always a string literal.
            let step = unsafe { CStr::from_ptr(found.step) }.to_string_lossy().into_owned();
            return Err(DpdkError::Device {
                device: device.clone(),
                step,
                cause: io::Error::from_raw_os_error(-result),
            });
        }
        Ok(port)
    }

    /// A frame of stale bytes that this port can send without a copy.
    pub fn frame(&self, len: usize) -> Option<Frame> {
        self.mbufs.frame(len)
    }

    #[cold]
    fn copy(&self, foreign: Frame, context: &mut Context) -> Option<Frame> {
        let Some(mut frame) = self.frame(foreign.len()) else {
            context.bin.discard(foreign, DropReason::NoBuffer);
            return None;
        };
        frame.copy_from_slice(&foreign);
        frame.checksum = foreign.checksum;
        context.bin.recycle(foreign);
        Some(frame)
    }
}

impl Port for DpdkPort {
    fn attach(&mut self) {
        thread_local! {
            // SAFETY: DPDK has started. If it refuses, the thread only lacks a cache of mbufs.
            static REGISTERED: i32 = unsafe { ffi::rte_thread_register() };
        }
        REGISTERED.with(|_| {});
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, context: &mut Context) -> io::Result<()> {
        let (mut received, mut unusable) = (ArrayVec::<ShimFrame, BURST>::new(), 0);
        // SAFETY: the port is started and ours alone. The shim fills the number of frames that it returns.
        unsafe {
            let count =
                ffi::lg_receive(self.id, self.mbufs.pool.as_ptr(), received.as_mut_ptr(), &mut unusable);
            received.set_len(count.into());
        }
        context.bin.drops.add(DropReason::TooBig, unusable.into());
        frames.extend(received.iter().map(|&shim| {
            // SAFETY: the driver has handed this mbuf over, and the shim has checked its pool.
            let mut frame = unsafe { self.mbufs.own(shim) };
            frame.checksum = if shim.offloaded { Checksum::Verified } else { Checksum::Unchecked };
            frame
        }));
        Ok(())
    }

    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        let mut frames = frames.drain(..);
        while frames.len() > 0 {
            let mut burst = ArrayVec::<ShimFrame, BURST>::new();
            for frame in frames.by_ref().take(BURST) {
                let frame =
                    if frame.is_from(self.mbufs.home) { Some(frame) } else { self.copy(frame, context) };
                let Some(frame) = frame else { continue };
                let offloaded = frame.checksum == Checksum::Unfinished;
                let RawFrame { buffer, capacity, start, end, .. } = frame.into_raw();
                burst.push(ShimFrame {
                    buffer,
                    capacity: capacity as u16,
                    start: start as u16,
                    end: end as u16,
                    offloaded,
                });
            }
            // SAFETY: the port is started and ours alone, and these are mbufs that we own.
            let sent = unsafe { ffi::lg_send(self.id, burst.as_ptr(), burst.len() as u16) };
            for &unsent in &burst[sent.into()..] {
                // SAFETY: the driver did not take this one.
                context.bin.discard(unsafe { self.mbufs.own(unsent) }, DropReason::SendFailed);
            }
        }
    }
}

impl Drop for DpdkPort {
    fn drop(&mut self) {
        // SAFETY: the port is ours alone, and is not used again. Frames stay valid, as the pool stays.
        unsafe {
            ffi::rte_eth_dev_stop(self.id);
            ffi::rte_eth_dev_close(self.id);
        }
    }
}
