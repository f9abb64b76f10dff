//! Descriptors that the parent process left open for us.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use crate::checked;

/// A copy of descriptor `number`. The original stays open, but not in programs that we start.
/// A wrong number may be one of our own, which is then shared but never closed. So check what the copy is.
pub fn inherited(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: these calls touch no memory, and fail if the number is not open.
    let copy = unsafe {
        checked(libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC))?;
        checked(libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3))?
    };
    // SAFETY: the copy is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy as RawFd) })
}
