//! The C library's allocator, and where the kernel takes memory from.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU16;

/// Makes large blocks go back to the kernel when they are freed. By default glibc stops doing so after the
/// first, and the memory that loading many peers needs for a moment would stay in use. Call it before threads
/// start: they may miss a later change.
pub fn return_large_blocks() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes its arguments by value, and either threshold leaves every block valid.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}

/// From now on this thread, and those that it starts, get memory of this NUMA node while it has any.
pub fn prefer_node(node: usize) -> io::Result<()> {
    let mut nodes = [0u64; 16];
    *nodes.get_mut(node / 64).ok_or(io::ErrorKind::InvalidInput)? = 1 << (node % 64);
    // SAFETY: the kernel reads no more bits than the last argument says.
    let result = unsafe {
        libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_PREFERRED, nodes.as_ptr(), 64 * nodes.len())
    };
    crate::checked(result as libc::c_int).map(drop)
}

/// Maps the start of a BPF array for good, as counters that its program reads too.
pub fn shared_counters<const N: usize>(table: BorrowedFd) -> io::Result<&'static [AtomicU16; N]> {
    let (len, access) = (size_of::<[AtomicU16; N]>(), libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the kernel chooses the place, and refuses a length beyond the array's. (With a file that is too
    // short in its stead, an access ends the process.) The mapping is never removed, any bits are valid, and
    // atomics allow others to read and write them.
    unsafe {
        match libc::mmap(std::ptr::null_mut(), len, access, libc::MAP_SHARED, table.as_raw_fd(), 0) {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(&*start.cast()),
        }
    }
}
