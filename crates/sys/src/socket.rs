//! Socket options that `socket2` and `rustix` lack.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use libc::c_int;

use crate::checked;

fn set(socket: impl AsFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let (descriptor, len) = (socket.as_fd().as_raw_fd(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes of `value`.
    checked(unsafe { libc::setsockopt(descriptor, level, name, (&raw const value).cast(), len) }).map(drop)
}

/// Each received datagram then tells its destination address, its interface and its traffic class.
pub fn report_arrival(socket: impl AsFd, is_v4: bool) -> io::Result<()> {
    let (level, names) = match is_v4 {
        true => (libc::IPPROTO_IP, [libc::IP_PKTINFO, libc::IP_RECVTOS]),
        false => (libc::IPPROTO_IPV6, [libc::IPV6_RECVPKTINFO, libc::IPV6_RECVTCLASS]),
    };
    names.into_iter().try_for_each(|name| set(&socket, level, name, 1))
}

/// Clears the don't-fragment bit of IPv4 datagrams.
pub fn allow_fragments(socket: impl AsFd) -> io::Result<()> {
    set(socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DONT)
}

/// One received message may then hold many datagrams.
pub fn enable_coalescing(socket: impl AsFd) -> io::Result<()> {
    set(socket, libc::SOL_UDP, libc::UDP_GRO, 1)
}

/// A kernel without it would ignore the request, and send many datagrams as one.
pub fn has_segmentation(socket: impl AsFd) -> bool {
    set(socket, libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok()
}

/// Goes past the system's limit if we may, and up to it if not.
pub fn set_buffers(socket: impl AsFd, bytes: c_int) -> io::Result<()> {
    [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)]
        .into_iter()
        .try_for_each(|(forced, capped)| {
            set(&socket, libc::SOL_SOCKET, forced, bytes)
                .or_else(|_| set(&socket, libc::SOL_SOCKET, capped, bytes))
        })
}

/// How many bytes of the receive buffer are in use, and how many it has.
pub fn receive_buffer_use(socket: impl AsFd) -> io::Result<(usize, usize)> {
    memory_counts(socket).map(|[used, size, ..]| (used as usize, size as usize))
}

/// How many messages have found the receive buffer full.
pub fn overflows(socket: impl AsFd) -> io::Result<u32> {
    memory_counts(socket).map(|[.., drops]| drops)
}

/// In the order of the kernel's `SK_MEMINFO_*`.
fn memory_counts(socket: impl AsFd) -> io::Result<[u32; 9]> {
    let mut counts = [0u32; 9];
    let (descriptor, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&counts) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes.
    checked(unsafe {
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_MEMINFO, counts.as_mut_ptr().cast(), &mut len)
    })?;
    Ok(counts)
}
