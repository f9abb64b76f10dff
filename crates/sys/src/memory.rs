//! Memory management: tuning of glibc's allocator, NUMA policy, and shared mappings.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU16;

/// Makes `free` return large blocks to the kernel. By default glibc stops doing so after the first one, so the memory
/// that loading many peers needs briefly would stay resident. Call it before other threads start, as they may miss a
/// later change.
pub fn return_large_blocks() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes its arguments by value, and either threshold leaves every block valid.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}

/// Makes this thread, and the threads that it starts, allocate from this NUMA node while the node has free memory.
pub fn prefer_node(node: usize) -> io::Result<()> {
    let mut nodes = [0u64; 16];
    *nodes.get_mut(node / 64).ok_or(io::ErrorKind::InvalidInput)? = 1 << (node % 64);
    // SAFETY: the kernel only reads `nodes`, and no more bits than the last argument, which is its size.
    let result = unsafe {
        libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_PREFERRED, nodes.as_ptr(), 64 * nodes.len())
    };
    crate::check(result as libc::c_int).map(drop)
}

/// Maps the start of a BPF array for the life of the process, as counters shared with the BPF program.
pub fn map_bpf_counters<const N: usize>(table: BorrowedFd) -> io::Result<&'static [AtomicU16; N]> {
    let len = size_of::<[AtomicU16; N]>();
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the kernel picks an unused, page-aligned address, and refuses a length beyond the array's. (If `table` is
    // a short ordinary file instead, an access raises SIGBUS.) The mapping is never removed, any bits are a valid
    // `AtomicU16`, and atomics allow concurrent access.
    unsafe {
        match libc::mmap(std::ptr::null_mut(), len, access, libc::MAP_SHARED, table.as_raw_fd(), 0) {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(&*start.cast()),
        }
    }
}

/// Maps a file in memory, shared and for the life of the process. `len` must not exceed the file's length.
///
/// Most hosts give such a file no huge pages by themselves, so this asks for them, and goes without if there are none.
pub fn map_in_huge_pages(file: BorrowedFd, len: usize) -> io::Result<NonNull<u8>> {
    const HUGE_PAGE: usize = 2 << 20;
    const MADV_COLLAPSE: libc::c_int = 25;
    let map = |at: *mut libc::c_void, len, access, flags, descriptor| {
        // SAFETY: the first call below lets the kernel pick unused addresses. The second replaces only a part of those.
        match unsafe { libc::mmap(at, len, access, flags, descriptor, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(start),
        }
    };
    let anonymous = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let reserved = map(std::ptr::null_mut(), len + HUGE_PAGE, libc::PROT_NONE, anonymous, -1)?;
    let aligned = reserved.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
    let start = map(aligned, len, access, flags, file.as_raw_fd())?;
    for page in (0..len / HUGE_PAGE).map(|number| start.wrapping_byte_add(number * HUGE_PAGE)) {
        // SAFETY: the range lies in the new mapping, and neither advice changes its content.
        unsafe {
            // The kernel collapses only a range that has at least one page.
            libc::madvise(page, 1, libc::MADV_POPULATE_WRITE);
            libc::madvise(page, HUGE_PAGE, MADV_COLLAPSE);
        }
    }
    NonNull::new(start.cast()).ok_or(io::ErrorKind::AddrNotAvailable.into())
}
