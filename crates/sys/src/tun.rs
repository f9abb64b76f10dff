//! Creates and inspects TUN and TAP devices, and turns on their offloads.

use std::fs::OpenOptions;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use crate::{check, ifreq_for};

/// Creates a TUN device that puts a virtio header before each IP packet, and returns a descriptor for each queue. The
/// device exists until the last of them is closed.
pub fn create(name: &str, queues: usize) -> io::Result<Vec<OwnedFd>> {
    let mode = libc::IFF_TUN | libc::IFF_VNET_HDR | if queues > 1 { libc::IFF_MULTI_QUEUE } else { 0 };
    let attach = |queue| attach(name, mode | if queue == 0 { libc::IFF_TUN_EXCL } else { 0 });
    (0..queues).map(attach).collect()
}

/// Creates a TAP device, which carries bare Ethernet frames, or attaches to a persistent one.
pub fn open_tap(name: &str) -> io::Result<OwnedFd> {
    attach(name, libc::IFF_TAP)
}

pub fn set_carrier(device: BorrowedFd, has_carrier: bool) -> io::Result<()> {
    let value = libc::c_int::from(has_carrier);
    // SAFETY: TUNSETCARRIER reads one `int`, and `value` is one.
    check(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETCARRIER, &raw const value) }).map(drop)
}

fn attach(name: &str, flags: libc::c_int) -> io::Result<OwnedFd> {
    let mut request = ifreq_for(name)?;
    let device = OpenOptions::new().read(true).write(true).open("/dev/net/tun")?;
    request.ifr_ifru.ifru_flags = (libc::IFF_NO_PI | flags) as i16;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, and `request` is one.
    check(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    Ok(device.into())
}

pub struct Description {
    pub name: String,
    pub has_virtio_header: bool,
}

/// Returns the device's name and header mode. Fails if its link has been deleted.
pub fn describe(device: impl AsFd) -> io::Result<Description> {
    let mut request = ifreq_for("")?;
    // SAFETY: TUNGETIFF writes one `ifreq`, and on success has set the `ifru_flags` member of its union.
    let flags = unsafe {
        check(libc::ioctl(device.as_fd().as_raw_fd(), libc::TUNGETIFF, &raw mut request))?;
        request.ifr_ifru.ifru_flags
    };
    let name: Vec<u8> =
        request.ifr_name.iter().map(|byte| byte.to_ne_bytes()[0]).take_while(|byte| *byte != 0).collect();
    let has_virtio_header = libc::c_int::from(flags) & libc::IFF_VNET_HDR != 0;
    Ok(Description { name: String::from_utf8_lossy(&name).into_owned(), has_virtio_header })
}

/// The protocols whose packets may cross the device unsegmented (TSO and USO).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloads {
    pub tcp: bool,
    pub udp: bool,
}

/// Turns on every offload that the kernel supports. UDP segmentation needs Linux 6.2.
pub fn enable_offloads(device: BorrowedFd) -> Offloads {
    let enable = |flags: libc::c_uint| {
        // SAFETY: TUNSETOFFLOAD takes its argument by value, so it accesses no memory.
        unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(flags)) == 0 }
    };
    let tcp = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6;
    let udp = enable(tcp | libc::TUN_F_USO4 | libc::TUN_F_USO6);
    Offloads { tcp: udp || enable(tcp), udp }
}

/// The network namespace that the link is in now.
pub fn namespace(device: impl AsFd) -> io::Result<OwnedFd> {
    // SAFETY: TUNGETDEVNETNS takes no argument, and returns a new descriptor that nothing else owns.
    unsafe {
        let descriptor = check(libc::ioctl(device.as_fd().as_raw_fd(), libc::TUNGETDEVNETNS))?;
        Ok(OwnedFd::from_raw_fd(descriptor as libc::c_int))
    }
}
