//! The DPDK port driver. All ports share one mbuf pool, so a packet is encrypted and sent in the buffer it arrived in.
#![allow(unsafe_code)]

mod af_packet;
mod eal;
mod ffi;
mod monitor;
mod pool;
mod port;
mod queue;
mod setup;
mod zero_copy_memif;

use std::io;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use lanegate_packet::ethernet::Mac;
use rustix::io::Errno;

use self::af_packet::KernelLink;
use self::monitor::PortMonitor;
use self::pool::MbufPool;
use self::port::Port;
use self::setup::Setup;
use crate::dpdk_device::{DpdkDevice, eal_arguments};
use crate::dpdk_request::{PoolSize, Request};
use crate::{DeviceControl, Queue, pci};

#[derive(Debug, thiserror::Error)]
pub enum DpdkError {
    #[error("this machine is not ready for DPDK; run the indented commands as root\n{}", .0.join("\n"))]
    Unprepared(Vec<String>),
    #[error("DPDK does not start with the arguments `{arguments}`: {cause}")]
    Start { arguments: String, cause: io::Error },
    #[error("DPDK has no memory for {megabytes} MB of packet buffers: {cause}")]
    Memory { megabytes: usize, cause: io::Error },
    #[error(
        "DPDK cannot open the device {0}; check its name and arguments, and that its driver is installed{1}"
    )]
    NoDevice(DpdkDevice, String),
    #[error(
        "the device {0} has several ports; choose one with an argument of its driver, such as `port=` or `mac=`"
    )]
    SeveralPorts(DpdkDevice),
    #[error("the device {device} takes packets of at most {most} bytes; write `MTU = {most}` in its [Port]")]
    Mtu { device: DpdkDevice, most: u16 },
    #[error("DPDK cannot {step} the device {device}: {cause}")]
    Device { device: DpdkDevice, step: String, cause: io::Error },
}

fn last_error() -> io::Error {
    io::Error::from_raw_os_error(ffi::lg_errno())
}

pub struct Opened {
    pub queues: Vec<Queue>,
    pub mac: Mac,
    pub finishes_checksums: bool,
    /// Use it on the thread that has opened the device, whose timers it runs.
    pub control: Box<dyn DeviceControl>,
}

/// Starts DPDK and the devices, once in a process. The pool has `held_frames` extra mbufs for the caller to hold.
pub fn open(
    requests: &[Request],
    held_frames: usize,
    extra_arguments: &[String],
) -> Result<Vec<Opened>, DpdkError> {
    let (root, size) = (Path::new("/"), PoolSize::of(requests, held_frames));
    let devices: Vec<_> =
        requests.iter().map(|it| it.device.sized_for(it.mtu.into(), size.data_len, it.queues)).collect();
    let cpu = pci::main_cpu(root, &devices, &pci::allowed_cpus());
    let obstacles = pci::obstacles(root, &devices, size.eal_megabytes(), cpu, extra_arguments);
    if !obstacles.is_empty() {
        return Err(DpdkError::Unprepared(obstacles));
    }
    devices.iter().filter_map(DpdkDevice::listening_socket).for_each(remove_if_stale);
    let nodes = pci::memory_nodes(root, &devices, cpu);
    eal::start(eal_arguments(&devices, size.eal_megabytes(), &nodes, extra_arguments), cpu)?;

    let mut ids = Vec::new();
    for device in &devices {
        // SAFETY: DPDK has started.
        match unsafe { eal::find_port(device.name()) } {
            Ok(id) if !ids.contains(&id) => ids.push(id),
            Err(Errno::NOTUNIQ) => return Err(DpdkError::SeveralPorts(device.clone())),
            _ => {
                let note = pci::nic(root, device).map(|nic| nic.dpdk_note).filter(|note| !note.is_empty());
                return Err(DpdkError::NoDevice(
                    device.clone(),
                    note.map(|it| format!(". {it}")).unwrap_or_default(),
                ));
            }
        }
    }
    // SAFETY: DPDK has started, and has these ports. Each is opened once.
    unsafe {
        let mbufs = MbufPool::near(ids[0], size)?;
        ids.into_iter().zip(requests).map(|(id, request)| open_port(id, request, mbufs)).collect()
    }
}

fn remove_if_stale(socket: &str) {
    let is_socket = std::fs::symlink_metadata(socket).is_ok_and(|it| it.file_type().is_socket());
    if is_socket && UnixStream::connect(socket).is_err_and(|it| it.kind() == io::ErrorKind::ConnectionRefused)
    {
        // If this fails, the driver reports that the address is in use.
        let _ = std::fs::remove_file(socket);
    }
}

/// # Safety
/// DPDK has this port, and nothing else uses it.
unsafe fn open_port(id: u16, request: &Request, mbufs: MbufPool) -> Result<Opened, DpdkError> {
    let device = &request.device;
    let kernel_link = device.kernel_links().next().map(KernelLink::find);
    let failure =
        |cause| DpdkError::Device { device: device.clone(), step: "find the link of".into(), cause };
    let kernel_link = kernel_link.transpose().map_err(failure)?.map(Arc::new);
    // SAFETY: the port is ours and stopped, and has no queue yet that a thread could use.
    let (setup, started) = unsafe {
        let mut setup = Setup::new(id, request, mbufs)?;
        let started = match device.is_zero_copy_memif() {
            true => zero_copy_memif::start(&mut setup),
            false => setup.start_with_queue_fallback(),
        };
        (setup, started)
    };
    let port = Port::new(id, device.clone(), kernel_link, setup.settings.queues);
    let is_started = match started {
        Err(DpdkError::Device { step, .. })
            if step == setup::START && device.is_memif_client() && !device.is_zero_copy_memif() =>
        {
            monitor::warn_of_absent_server(device);
            false
        }
        started => started.map(|()| true)?,
    };
    let ffi::Settings { queues, ring_size, finishes_checksums, .. } = setup.settings;
    // SAFETY: the port is started, and no other thread knows it yet.
    let accepts_offload = || unsafe { ffi::lg_accepts_checksum_offload(id, mbufs.pool.as_ptr()) };
    let (finishes_checksums, mac) = (is_started && finishes_checksums && accepts_offload(), setup.mac()?);
    // SAFETY: the port has this many queues, and each is opened once.
    let queues = (0..queues).map(|at| unsafe { queue::open(&port, at, ring_size, mbufs) }).collect();
    let control = Box::new(PortMonitor::new(port, setup, mac, request.tuning.always_polls, is_started));
    Ok(Opened { queues, mac, finishes_checksums, control })
}
