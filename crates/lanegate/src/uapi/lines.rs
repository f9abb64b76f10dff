//! Reads `key=value` lines up to an empty one, in bounded memory.

use std::io::{self, BufRead, Read};

use zeroize::Zeroizing;

/// No valid line is nearly as long.
const MAX_LINE_LEN: u64 = 16 << 10;

pub struct Lines<R> {
    pub reader: R,
    line: Zeroizing<Vec<u8>>,
}

impl<R: BufRead> Lines<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, line: Zeroizing::new(Vec::with_capacity(256)) }
    }

    /// `None` for the empty line, and for the end of the stream, which some clients send instead.
    pub fn next(&mut self) -> io::Result<Option<&str>> {
        self.line.clear();
        let len = self.reader.by_ref().take(MAX_LINE_LEN).read_until(b'\n', &mut self.line)?;
        if len > 0 && self.line.pop() != Some(b'\n') {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok((!self.line.is_empty()).then(|| str::from_utf8(&self.line).unwrap_or("\u{fffd}")))
    }
}
