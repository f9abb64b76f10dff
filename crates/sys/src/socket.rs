//! Socket options that `socket2` and `rustix` lack.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use libc::c_int;

use crate::check;

fn set(socket: impl AsFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let descriptor = socket.as_fd().as_raw_fd();
    let len = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the kernel only reads `len` bytes, which is the size of `value`.
    check(unsafe { libc::setsockopt(descriptor, level, name, (&raw const value).cast(), len) }).map(drop)
}

/// Makes the kernel report each received datagram's destination address, link and traffic class.
pub fn enable_packet_info(socket: impl AsFd, is_v4: bool) -> io::Result<()> {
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

/// Turns on UDP GRO, so that one received message may hold many datagrams.
pub fn enable_gro(socket: impl AsFd) -> io::Result<()> {
    set(socket, libc::SOL_UDP, libc::UDP_GRO, 1)
}

/// Whether the kernel has UDP GSO. An older one would ignore the segment size, and send many datagrams as one.
pub fn has_gso(socket: impl AsFd) -> bool {
    set(socket, libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok()
}

/// Without `CAP_NET_ADMIN`, the kernel caps the size at `rmem_max`.
pub fn set_receive_buffer(socket: impl AsFd, bytes: c_int) -> io::Result<()> {
    set(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, bytes)
        .or_else(|_| set(&socket, libc::SOL_SOCKET, libc::SO_RCVBUF, bytes))
}

/// Without `CAP_NET_ADMIN`, the kernel caps the size at `wmem_max`.
pub fn set_send_buffer(socket: impl AsFd, bytes: c_int) -> io::Result<()> {
    set(&socket, libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, bytes)
        .or_else(|_| set(&socket, libc::SOL_SOCKET, libc::SO_SNDBUF, bytes))
}

pub fn set_buffers(socket: impl AsFd, bytes: c_int) -> io::Result<()> {
    set_receive_buffer(&socket, bytes).and_then(|()| set_send_buffer(&socket, bytes))
}

/// The bytes in use in the receive buffer, and the buffer's size.
pub fn receive_buffer_use(socket: impl AsFd) -> io::Result<(usize, usize)> {
    meminfo(socket).map(|[used, size, ..]| (used as usize, size as usize))
}

/// How many messages the kernel has dropped because the receive buffer was full.
pub fn receive_drops(socket: impl AsFd) -> io::Result<u32> {
    meminfo(socket).map(|[.., drops]| drops)
}

/// The socket's memory counters, in the order of the kernel's `SK_MEMINFO_*`.
fn meminfo(socket: impl AsFd) -> io::Result<[u32; 9]> {
    let mut counts = [0u32; 9];
    let descriptor = socket.as_fd().as_raw_fd();
    let mut len = size_of_val(&counts) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, which is the size of `counts`.
    check(unsafe {
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_MEMINFO, counts.as_mut_ptr().cast(), &mut len)
    })?;
    Ok(counts)
}
