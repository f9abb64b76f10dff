//! Queries about the AF_PACKET sockets that a library has opened in this process, and about their link.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use crate::{check, descriptor};

fn is_bound_to(number: RawFd, link: u32) -> bool {
    // SAFETY: a `sockaddr_ll` holds only integers, for which zero is valid.
    let mut address: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
    let mut len = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `address`, and fails if `number` is no socket.
    let result = unsafe { libc::getsockname(number, (&raw mut address).cast(), &mut len) };
    result == 0 && i32::from(address.sll_family) == libc::AF_PACKET && address.sll_ifindex as u32 == link
}

/// Duplicates this process's packet sockets on the link with this index.
pub fn bound_to(link: u32) -> io::Result<Vec<OwnedFd>> {
    let files = std::fs::read_dir("/proc/self/fd")?.flatten();
    let numbers = files.filter_map(|file| file.file_name().to_str()?.parse().ok());
    let numbers: Vec<RawFd> = numbers.filter(|number| is_bound_to(*number, link)).collect();
    numbers.into_iter().map(descriptor::inherited).collect()
}

/// How many packets have found the socket's receive ring full since anyone last asked.
pub fn take_drops(socket: BorrowedFd) -> io::Result<u32> {
    let mut stats = libc::tpacket_stats { tp_packets: 0, tp_drops: 0 };
    let (pointer, mut len) = ((&raw mut stats).cast(), size_of_val(&stats) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes to `stats`.
    check(unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_PACKET, libc::PACKET_STATISTICS, pointer, &mut len)
    })?;
    Ok(stats.tp_drops)
}

/// The MTU of the link with this index, in the socket's network namespace.
pub fn link_mtu(socket: BorrowedFd, link: u32) -> io::Result<usize> {
    let mut request = crate::ifreq_for("")?;
    request.ifr_ifru.ifru_ifindex = link as i32;
    // SAFETY: both calls access only `request`. The first fills in the link's name, and the second its MTU.
    unsafe {
        check(libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFNAME as _, &raw mut request))?;
        check(libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request))?;
        Ok(request.ifr_ifru.ifru_mtu as usize)
    }
}
