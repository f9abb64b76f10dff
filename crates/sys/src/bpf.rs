//! BPF links that attach an XDP program to a network link. The crate `aya` has them too, but does not give out their
//! descriptors, which an upgrade passes to another process.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use crate::check;

const BPF_LINK_CREATE: libc::c_int = 28;
const BPF_LINK_UPDATE: libc::c_int = 29;
const BPF_XDP: u32 = 37;
const XDP_FLAGS_SKB_MODE: u32 = 1 << 1;
const XDP_FLAGS_DRV_MODE: u32 = 1 << 2;

/// `attributes` are the leading fields of the command's member of `union bpf_attr`. The kernel zeroes the rest.
fn link_command(command: libc::c_int, attributes: [u32; 4]) -> io::Result<usize> {
    // SAFETY: the kernel reads only the given size, and neither command finds a pointer in these fields.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(&attributes)) };
    check(result as libc::c_int)
}

/// The program stays attached until the last copy of the returned descriptor is closed.
pub fn attach_xdp(program: BorrowedFd, link: u32, is_native: bool) -> io::Result<OwnedFd> {
    let mode = if is_native { XDP_FLAGS_DRV_MODE } else { XDP_FLAGS_SKB_MODE };
    let attachment = link_command(BPF_LINK_CREATE, [program.as_raw_fd() as u32, link, BPF_XDP, mode])?;
    // SAFETY: the command has returned a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(attachment as libc::c_int) })
}

/// Each packet sees either the old program or the new one.
pub fn replace_program(attachment: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    link_command(BPF_LINK_UPDATE, [attachment.as_raw_fd() as u32, program.as_raw_fd() as u32, 0, 0]).map(drop)
}
