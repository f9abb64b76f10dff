//! Reads and writes on a socket that must all be done by one moment. A socket's own timeout starts anew with each call,
//! so it does not stop a sender that drips its bytes.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{SendFlags, send};

const MAX_WRITE_LEN: usize = 32 << 10;

/// A blocking socket whose calls fail with [`io::ErrorKind::TimedOut`] once the deadline has passed.
pub struct Deadline<'a> {
    socket: BorrowedFd<'a>,
    at: Option<Instant>,
}

impl<'a> Deadline<'a> {
    /// With `None`, calls wait for as long as it takes.
    pub fn new(socket: &'a impl AsFd, at: impl Into<Option<Instant>>) -> Self {
        Self { socket: socket.as_fd(), at: at.into() }
    }

    /// Makes one system call on the socket, which waits in this `direction` for no longer than the time that is left.
    pub fn call<T>(
        &self,
        direction: Timeout,
        mut call: impl FnMut(BorrowedFd) -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        let outcome = retry_on_intr(|| {
            if let Some(at) = self.at {
                let left = at.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
                set_socket_timeout(self.socket, direction, Some(left.ok_or(Errno::AGAIN)?))?;
            }
            call(self.socket)
        });
        outcome.map_err(
            |errno| if errno == Errno::AGAIN { io::ErrorKind::TimedOut.into() } else { errno.into() },
        )
    }
}

impl Read for Deadline<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.call(Timeout::Recv, |socket| rustix::io::read(socket, &mut *bytes))
    }
}

impl Write for Deadline<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // The kernel starts the timeout anew whenever a little room frees up within one call, so each call is short.
        let part = &bytes[..bytes.len().min(MAX_WRITE_LEN)];
        self.call(Timeout::Send, |socket| send(socket, part, SendFlags::NOSIGNAL))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
