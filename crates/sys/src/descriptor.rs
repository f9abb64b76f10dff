//! Takes over file descriptors that the parent process left open.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use crate::check;

/// Duplicates descriptor `number`. The original stays open, and becomes close-on-exec. A wrong number may name a
/// descriptor that this process opened itself, so the caller must check what kind of file it got.
pub fn inherited(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: these calls access no memory and close nothing, and they fail if `number` is not open.
    let copy = unsafe {
        check(libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC))?;
        check(libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3))?
    };
    // SAFETY: the copy is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy as RawFd) })
}
