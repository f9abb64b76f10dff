//! The records that wait for the disk. Only the thread that writes them ever waits for it.
//!
//! While the disk is slow or full, records wait up to a bound. Further ones are counted, and a `lost` record takes
//! their place once there is room.

use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use lanegate_packet::lock;
use serde::{Deserialize, Serialize};

use super::{Event, LogFile, Record};
use crate::link_name::LinkName;
use crate::replace_file::replace_file;
use crate::wall_clock;

const MAX_BYTES: usize = 128 << 20;
/// The NAT's records may fill only a part of that, so that a peer with many flows cannot crowd out the others' records.
const MAX_BYTES_FOR_NAT: usize = 16 << 20;
/// The records are counted as written after each piece of about this size.
const PIECE_LEN: usize = 64 << 10;
/// A buffer for lines is used again, since fresh pages cost more than the lines do. Beyond this size it is freed.
const KEPT_CAPACITY: usize = 2 << 20;
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// A disk that takes this long for one piece has stalled, and [`Log::close`] does not wait for it.
const STALL_TIME: Duration = Duration::from_secs(2);
/// Nor does it wait longer than this for a disk that is only slow.
const LONGEST_CLOSE: Duration = Duration::from_secs(5);

/// Records that are lost, and that no `lost` record has told of yet.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Gap {
    records: u64,
    since: Timestamp,
}

/// A gap that a supervisor has left for the next one to report. It is kept beside the control socket, which is in
/// memory, as the log's own disk may be full.
#[derive(Serialize, Deserialize)]
struct StoredGap {
    version: u32,
    #[serde(flatten)]
    gap: Gap,
}

const STORED_GAP_VERSION: u32 = 1;

#[derive(Default)]
struct Queue {
    /// The lines that the writer has not taken yet.
    lines: Vec<u8>,
    /// These two also count the lines that it has taken and not written.
    unwritten_bytes: usize,
    unwritten_records: u64,
    /// The time of the first record since the queue was last empty.
    behind_since: Option<Timestamp>,
    /// The sum of each queued `lost` record's count, less one. With `unwritten_records`, it gives the number of missing
    /// records.
    reported_in_queue: u64,
    gap: Option<Gap>,
    lost_in_all: u64,
    failure: Option<String>,
    is_closed: bool,
}

impl Queue {
    fn push(&mut self, gateway: &LinkName, record: &Record) {
        let len = self.lines.len();
        record.append_line(gateway.as_str(), &mut self.lines);
        self.unwritten_bytes += self.lines.len() - len;
        self.unwritten_records += 1;
        self.behind_since.get_or_insert(record.0);
    }

    fn widen_gap(&mut self, Gap { records, since }: Gap) {
        let gap = self.gap.get_or_insert(Gap { records: 0, since });
        *gap = Gap { records: gap.records.saturating_add(records), since: gap.since.min(since) };
    }

    fn report_gap(&mut self, gateway: &LinkName) {
        if let Some(Gap { records, since }) = self.gap.take() {
            self.push(gateway, &Record(wall_clock::now(), Event::Lost { records, since }));
            self.reported_in_queue += records.saturating_sub(1);
            self.behind_since = self.behind_since.min(Some(since));
        }
    }
}

struct Shared {
    gateway: LinkName,
    queue: Mutex<Queue>,
    changed: Condvar,
}

pub struct Log {
    pub path: PathBuf,
    shared: Arc<Shared>,
    /// `None` once the writer has it.
    file: Option<LogFile>,
}

impl Log {
    /// Records wait until [`Self::start_writing`].
    pub fn new(gateway: &LinkName, file: LogFile, lost_earlier: u64) -> Self {
        let queue = Mutex::new(Queue { lost_in_all: lost_earlier, ..Queue::default() });
        let shared = Arc::new(Shared { gateway: gateway.clone(), queue, changed: Condvar::new() });
        Self { path: file.path.clone(), shared, file: Some(file) }
    }

    /// Call this only once the supervisor before us has closed its log.
    pub fn start_writing(&mut self) -> Result<()> {
        let (Some(file), shared) = (self.file.take(), self.shared.clone()) else { return Ok(()) };
        let path = shared.gateway.audit_gap_path();
        let stored =
            std::fs::read(&path).ok().and_then(|json| serde_json::from_slice::<StoredGap>(&json).ok());
        if let Some(StoredGap { version: STORED_GAP_VERSION, gap }) = stored {
            lock(&shared.queue).widen_gap(gap);
            std::fs::remove_file(path)?;
        }
        std::thread::Builder::new().name("audit".into()).spawn(move || shared.write_until_closed(file))?;
        Ok(())
    }

    /// The writer gets the records with the next [`Self::flush`], or as soon as they fill a piece.
    pub fn write(&self, time: Timestamp, event: Event) {
        let mut queue = lock(&self.shared.queue);
        if queue.unwritten_bytes >= if event.is_of_nat() { MAX_BYTES_FOR_NAT } else { MAX_BYTES } {
            drop(queue);
            return self.count_lost(1, time);
        }
        queue.report_gap(&self.shared.gateway);
        let had_piece = queue.lines.len() >= PIECE_LEN;
        queue.push(&self.shared.gateway, &Record(time, event));
        if !had_piece && queue.lines.len() >= PIECE_LEN {
            self.flush();
        }
    }

    pub fn count_lost(&self, records: u64, since: Timestamp) {
        if records > 0 {
            let mut queue = lock(&self.shared.queue);
            queue.lost_in_all = queue.lost_in_all.saturating_add(records);
            queue.widen_gap(Gap { records, since });
        }
    }

    /// Wakes the writer, and does not wait for it.
    pub fn flush(&self) {
        self.shared.changed.notify_all();
    }

    pub fn lost_records(&self) -> u64 {
        lock(&self.shared.queue).lost_in_all
    }

    pub fn warning(&self) -> Option<String> {
        lock(&self.shared.queue).failure.clone()
    }

    /// Waits a little for the disk. What it has not taken is left for the next log to report.
    pub fn close(mut self) {
        self.start_writing().unwrap_or_else(|error| tracing::error!("cannot write the AuditLog: {error}"));
        let mut queue = lock(&self.shared.queue);
        queue.report_gap(&self.shared.gateway);
        self.flush();
        let deadline = Instant::now() + LONGEST_CLOSE;
        while let left @ 1.. = queue.unwritten_bytes {
            let patience = STALL_TIME.min(deadline.saturating_duration_since(Instant::now()));
            let waited =
                self.shared.changed.wait_timeout_while(queue, patience, |it| it.unwritten_bytes == left);
            queue = waited.unwrap_or_else(PoisonError::into_inner).0;
            if queue.unwritten_bytes == left {
                break;
            }
        }
        queue.is_closed = true;
        self.flush();
        let Some(since) = queue.behind_since else { return };
        let gap = Gap { records: queue.unwritten_records + queue.reported_in_queue, since };
        tracing::error!("{} has not taken its last {} records", self.path.display(), gap.records);
        let stored = serde_json::to_vec(&StoredGap { version: STORED_GAP_VERSION, gap }).map_err(Into::into);
        let stored = stored.and_then(|json| replace_file(&self.shared.gateway.audit_gap_path(), &json));
        stored.unwrap_or_else(|error| tracing::error!("{error:#}"));
    }
}

impl Shared {
    fn write_until_closed(&self, mut file: LogFile) {
        let mut lines = Vec::new();
        loop {
            lines.clear();
            lines.shrink_to(KEPT_CAPACITY);
            let is_idle = |it: &mut Queue| it.lines.is_empty() && it.gap.is_none() && !it.is_closed;
            let mut queue =
                self.changed.wait_while(lock(&self.queue), is_idle).unwrap_or_else(PoisonError::into_inner);
            if queue.is_closed {
                return;
            }
            queue.report_gap(&self.gateway);
            std::mem::swap(&mut lines, &mut queue.lines);
            let reported = queue.reported_in_queue;
            drop(queue);
            let mut rest = &lines[..];
            while !rest.is_empty() {
                let to_line_end = rest.iter().skip(PIECE_LEN).position(|byte| *byte == b'\n');
                let piece = &rest[..to_line_end.map_or(rest.len(), |len| PIECE_LEN + len + 1)];
                let mut unwritten = piece;
                let outcome = file.append(&mut unwritten);
                let written;
                (written, rest) = rest.split_at(piece.len() - unwritten.len());
                let failure = outcome.err().map(|error| {
                    format!(
                        "cannot write the AuditLog {}: {error}; its records wait in memory",
                        file.path.display()
                    )
                });
                if !self.note_progress(written, if rest.is_empty() { reported } else { 0 }, failure) {
                    return;
                }
            }
        }
    }

    /// Pauses after a failure. Returns whether to go on.
    fn note_progress(&self, written: &[u8], reported: u64, failure: Option<String>) -> bool {
        let records = memchr::memchr_iter(b'\n', written).count() as u64;
        let mut queue = lock(&self.queue);
        queue.unwritten_bytes -= written.len();
        queue.unwritten_records -= records;
        queue.reported_in_queue -= reported;
        if queue.unwritten_records == 0 {
            queue.behind_since = None;
        }
        failure.as_ref().filter(|_| queue.failure.is_none()).inspect(|failure| tracing::error!("{failure}"));
        queue.failure = failure;
        self.changed.notify_all();
        if queue.failure.is_some() {
            let waited = self.changed.wait_timeout_while(queue, RETRY_INTERVAL, |it| !it.is_closed);
            queue = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        !queue.is_closed
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn every_record_is_written_or_counted_and_the_nat_leaves_room_for_the_rest() {
        const OFFERED: u64 = 150_000;
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("audit.jsonl");
        // The writer starts only with `close`, so until then the disk is as good as stalled.
        let log = Log::new(&"audit-unit-test".parse().unwrap(), LogFile::at(&path), 0);
        let end = "192.0.2.1:1".parse().unwrap();
        for _ in 0..OFFERED {
            log.write(
                Timestamp::UNIX_EPOCH,
                Event::NatEnd { protocol: "udp", inside: end, outside: end, remote: None },
            );
        }
        log.write(Timestamp::UNIX_EPOCH, Event::Stop { by: None });
        let lost = log.lost_records();
        log.close();
        let text = std::fs::read_to_string(path).unwrap();
        let mut lines = text.lines().rev().map(|line| serde_json::from_str::<Value>(line).unwrap());
        assert_eq!(lines.next().unwrap()["event"], "stop");
        let gap = lines.next().unwrap();
        assert_eq!((&gap["records"], &gap["since"]), (&lost.into(), &"1970-01-01T00:00:00.000Z".into()));
        assert!(lost > 0 && text.lines().count() as u64 - 2 + lost == OFFERED);
    }
}
