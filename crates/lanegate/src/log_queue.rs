//! The lines that wait for the thread that writes the log. Only that thread waits for the log's reader.

use std::collections::VecDeque;
use std::io;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use lanegate_packet::lock;
use tracing::Level;

/// Beyond this, the oldest lines are dropped. The newest stay, as they say why a gateway has stopped.
const MAX_BYTES: usize = 256 << 10;
/// A reader that takes this long for one line has stalled, and [`LogQueue::flush`] does not wait for it.
const STALL_TIME: Duration = Duration::from_secs(2);
const LONGEST_FLUSH: Duration = Duration::from_secs(5);

#[derive(Default)]
struct State {
    lines: VecDeque<(Level, Vec<u8>)>,
    bytes: usize,
    dropped: u64,
    /// When the writer took the line that it is writing.
    writing_since: Option<Instant>,
}

#[derive(Default)]
pub struct LogQueue {
    state: Mutex<State>,
    changed: Condvar,
}

impl LogQueue {
    pub fn push(&self, level: Level, line: &[u8]) {
        let mut state = lock(&self.state);
        while state.bytes + line.len() > MAX_BYTES
            && let Some((_, oldest)) = state.lines.pop_front()
        {
            state.bytes -= oldest.len();
            state.dropped += 1;
        }
        state.bytes += line.len();
        state.lines.push_back((level, line.to_vec()));
        self.changed.notify_all();
    }

    /// How many lines have found no room in the queue, or could not be written.
    pub fn dropped(&self) -> u64 {
        lock(&self.state).dropped
    }

    /// Waits until every line is written, unless the reader has stalled or is too slow.
    pub fn flush(&self) {
        let (mut state, end) = (lock(&self.state), Instant::now() + LONGEST_FLUSH);
        while state.writing_since.is_some() || !state.lines.is_empty() {
            let deadline = state.writing_since.map_or(end, |since| end.min(since + STALL_TIME));
            let Some(patience) = deadline.checked_duration_since(Instant::now()) else { return };
            state = self.changed.wait_timeout(state, patience).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Passes each line to `write`, which may block. Where lines are missing, one more says how many.
    pub fn write_for_ever(&self, mut write: impl FnMut(Level, &[u8]) -> io::Result<()>) -> ! {
        let (mut reported, mut state) = (0, lock(&self.state));
        loop {
            let Some((level, line)) = state.lines.pop_front() else {
                state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            state.bytes -= line.len();
            state.writing_since = Some(Instant::now());
            let dropped = state.dropped;
            self.changed.notify_all();
            drop(state);

            if dropped > reported {
                let notice =
                    format!("{} lines are missing here, as the log did not take them\n", dropped - reported);
                if write(Level::WARN, notice.as_bytes()).is_ok() {
                    reported = dropped;
                }
            }
            let is_lost = write(level, &line).is_err();
            state = lock(&self.state);
            state.dropped += u64::from(is_lost);
            state.writing_since = None;
            self.changed.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn the_newest_lines_wait_and_a_flush_waits_for_a_slow_reader() {
        const LINE_LEN: usize = MAX_BYTES / 4;
        let (queue, (log, written)) = (&*Box::leak(Box::<LogQueue>::default()), channel());
        (b'a'..=b'j').for_each(|letter| queue.push(Level::INFO, &[letter; LINE_LEN]));
        std::thread::spawn(move || {
            queue.write_for_ever(|_, line| {
                std::thread::sleep(Duration::from_millis(10));
                log.send(String::from_utf8_lossy(&line[..7]).into_owned()).map_err(io::Error::other)
            })
        });
        queue.flush();
        assert_eq!(
            Vec::from_iter(written.try_iter()),
            ["6 lines", "ggggggg", "hhhhhhh", "iiiiiii", "jjjjjjj"]
        );
        assert_eq!(queue.dropped(), 6);
    }
}
