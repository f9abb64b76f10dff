//! Messages go to standard error, and to the system log once the gateway has left its terminal.
//!
//! A command writes its messages itself. A gateway must not wait for the log's reader, so the supervisor's messages
//! pass through a [`LogQueue`]. The packet process writes to a pipe, which the supervisor empties into that queue.

use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;
use std::sync::OnceLock;

use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::MakeWriter;

use crate::link_name::LinkName;
use crate::log_queue::LogQueue;

const PROGRAM: &str = "lanegate: ";
const LABELS: [(Level, &str); 3] =
    [(Level::ERROR, "error: "), (Level::WARN, "warning: "), (Level::DEBUG, "debug: ")];

static DETACHED_AS: OnceLock<LinkName> = OnceLock::new();
static DROPPED_EARLIER: OnceLock<u64> = OnceLock::new();
static QUEUE: OnceLock<LogQueue> = OnceLock::new();

/// The level that `LOG_LEVEL` asks for, read as wireguard-go reads it.
pub fn chosen_level() -> Option<LevelFilter> {
    match std::env::var("LOG_LEVEL").ok()?.as_str() {
        "" => None,
        "verbose" | "debug" => Some(LevelFilter::DEBUG),
        "info" => Some(LevelFilter::INFO),
        "silent" => Some(LevelFilter::OFF),
        _ => Some(LevelFilter::ERROR),
    }
}

pub fn start(default: LevelFilter) {
    // The subscriber formats only the message, and the sink adds the rest of the line.
    let subscriber = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
    subscriber.with_max_level(chosen_level().unwrap_or(default)).with_writer(Sink(Level::INFO)).init();
}

/// From now on no message blocks, not even a panic's. Call [`flush`] before the process exits or is replaced.
pub fn write_in_background() -> io::Result<()> {
    std::thread::Builder::new().name("log".into()).spawn(|| QUEUE.wait().write_for_ever(write_line))?;
    QUEUE.get_or_init(LogQueue::default);
    std::panic::set_hook(Box::new(|panic| {
        fatal(&anyhow::anyhow!("the thread `{}` {panic}", std::thread::current().name().unwrap_or_default()));
        flush();
    }));
    Ok(())
}

/// Waits until the log has taken every message, but at most a few seconds.
pub fn flush() {
    QUEUE.get().inspect(|queue| queue.flush());
}

pub fn dropped_lines() -> u64 {
    QUEUE.get().map_or(0, LogQueue::dropped).saturating_add(DROPPED_EARLIER.get().copied().unwrap_or(0))
}

/// Adds the lines that the supervisors before an upgrade have dropped.
pub fn count_dropped_lines(earlier: u64) {
    let _ = DROPPED_EARLIER.set(earlier);
}

pub fn use_system_log(name: &LinkName) {
    let _ = DETACHED_AS.set(name.clone());
}

pub fn uses_system_log() -> bool {
    DETACHED_AS.get().is_some()
}

/// Logs why the program fails, whatever the log level.
pub fn fatal(error: &anyhow::Error) {
    let _ = Sink(Level::ERROR).write(format!("{error:#}\n").as_bytes());
}

/// Logs a line that the packet process wrote, at the level that it had there.
pub fn relay(line: &str) {
    let Some(line) = line.strip_prefix(PROGRAM) else { return tracing::warn!("{line}") };
    match LABELS.iter().find_map(|(level, label)| Some((*level, line.strip_prefix(label)?))) {
        Some((Level::ERROR, message)) => tracing::error!("{message}"),
        Some((Level::WARN, message)) => tracing::warn!("{message}"),
        Some((_, message)) => tracing::debug!("{message}"),
        None => tracing::info!("{line}"),
    }
}

/// Takes one whole message in each write.
struct Sink(Level);

impl MakeWriter<'_> for Sink {
    type Writer = Sink;

    fn make_writer(&self) -> Sink {
        Sink(Level::INFO)
    }

    fn make_writer_for(&self, metadata: &tracing::Metadata<'_>) -> Sink {
        Sink(*metadata.level())
    }
}

impl Write for Sink {
    fn write(&mut self, message: &[u8]) -> io::Result<usize> {
        match QUEUE.get() {
            Some(queue) => queue.push(self.0, message),
            // A command whose standard error is closed has nowhere to say so.
            None => drop(write_line(self.0, message)),
        }
        Ok(message.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Blocks until the log has taken the line.
fn write_line(level: Level, message: &[u8]) -> io::Result<()> {
    let label = LABELS.iter().find(|(labelled, _)| *labelled == level).map_or("", |(_, label)| label);
    let labelled = [label.as_bytes(), message].concat();
    match DETACHED_AS.get() {
        Some(name) => write_to_system_log(level, name, &labelled),
        None => io::stderr().write_all(&[PROGRAM.as_bytes(), &labelled].concat()),
    }
}

fn write_to_system_log(level: Level, name: &LinkName, message: &[u8]) -> io::Result<()> {
    const DAEMON_FACILITY: u8 = 3 << 3;
    let severity = match level {
        Level::ERROR => 3,
        Level::WARN => 4,
        Level::INFO => 6,
        _ => 7,
    };
    let header = format!("<{}>lanegate[{}]: {name}: ", DAEMON_FACILITY + severity, std::process::id());
    UnixDatagram::unbound()?
        .send_to(&[header.as_bytes(), message.trim_ascii_end()].concat(), "/dev/log")
        .map(drop)
}
