//! The TUN driver's ioctls.

use std::fs::OpenOptions;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use crate::{checked, request_for};

/// Makes a link that carries IP packets behind a virtio header, and lives while a descriptor is open.
/// Returns a descriptor for each queue.
pub fn create(name: &str, queues: usize) -> io::Result<Vec<OwnedFd>> {
    let kind = if queues > 1 { libc::IFF_MULTI_QUEUE } else { 0 };
    (0..queues).map(|queue| attach(name, kind | if queue == 0 { libc::IFF_TUN_EXCL } else { 0 })).collect()
}

fn attach(name: &str, flags: libc::c_int) -> io::Result<OwnedFd> {
    let mut request = request_for(name)?;
    let device = OpenOptions::new().read(true).write(true).open("/dev/net/tun")?;
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR | flags) as i16;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    Ok(device.into())
}

pub struct Description {
    pub name: String,
    pub has_virtio_header: bool,
}

/// Fails once the link has been deleted.
pub fn describe(device: impl AsFd) -> io::Result<Description> {
    let mut request = request_for("")?;
    // SAFETY: TUNGETIFF writes one `ifreq`, and fills in the union's flags.
    let flags = unsafe {
        checked(libc::ioctl(device.as_fd().as_raw_fd(), libc::TUNGETIFF, &raw mut request))?;
        request.ifr_ifru.ifru_flags
    };
    let name: Vec<u8> =
        request.ifr_name.iter().map(|byte| byte.to_ne_bytes()[0]).take_while(|byte| *byte != 0).collect();
    let has_virtio_header = libc::c_int::from(flags) & libc::IFF_VNET_HDR != 0;
    Ok(Description { name: String::from_utf8_lossy(&name).into_owned(), has_virtio_header })
}

/// Which protocols may cross the device as packets of many segments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloads {
    pub tcp: bool,
    pub udp: bool,
}

/// Turns on as much as the kernel has. UDP needs Linux 6.2.
pub fn enable_offloads(device: BorrowedFd) -> Offloads {
    let enable = |flags: libc::c_uint| {
        // SAFETY: TUNSETOFFLOAD takes its argument by value.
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
        let descriptor = checked(libc::ioctl(device.as_fd().as_raw_fd(), libc::TUNGETDEVNETNS))?;
        Ok(OwnedFd::from_raw_fd(descriptor as libc::c_int))
    }
}
