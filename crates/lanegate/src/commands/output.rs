//! Standard output, whose reader may leave early, as `head` does. That is no error.

use std::io::{self, BufWriter, StdoutLock, Write};

use anyhow::{Context, Result};

/// `None` if the reader has closed its end of the pipe.
pub fn unless_closed<T>(written: io::Result<T>) -> io::Result<Option<T>> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(None),
        written => written.map(Some),
    }
}

/// Returns whether the reader is still there.
pub fn print(write: impl FnOnce(&mut BufWriter<StdoutLock>) -> io::Result<()>) -> Result<bool> {
    let mut out = BufWriter::new(io::stdout().lock());
    let written = unless_closed(write(&mut out).and_then(|()| out.flush()));
    Ok(written.context("cannot write to standard output")?.is_some())
}
