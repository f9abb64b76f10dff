//! Messages go to standard error, and to the system log once the gateway has left its terminal.

use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;
use std::sync::OnceLock;

use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::MakeWriter;

use crate::link_name::LinkName;

const PROGRAM: &str = "lanegate: ";
const LABELS: [(Level, &str); 3] =
    [(Level::ERROR, "error: "), (Level::WARN, "warning: "), (Level::DEBUG, "debug: ")];

static DETACHED_AS: OnceLock<LinkName> = OnceLock::new();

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
    /// A log that is gone or full must not stop the gateway, so errors are ignored.
    fn write(&mut self, message: &[u8]) -> io::Result<usize> {
        let label = LABELS.iter().find(|(level, _)| *level == self.0).map_or("", |(_, label)| label);
        let labelled = [label.as_bytes(), message].concat();
        let _ = match DETACHED_AS.get() {
            Some(name) => self.to_system_log(name, &labelled),
            None => io::stderr().write_all(&[PROGRAM.as_bytes(), &labelled].concat()),
        };
        Ok(message.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Sink {
    fn to_system_log(&self, name: &LinkName, message: &[u8]) -> io::Result<()> {
        const DAEMON_FACILITY: u8 = 3 << 3;
        let severity = match self.0 {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 6,
            _ => 7,
        };
        let header = format!("<{}>lanegate[{}]: {name}: ", DAEMON_FACILITY + severity, std::process::id());
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to(&[header.as_bytes(), message.trim_ascii_end()].concat(), "/dev/log").map(drop)
    }
}
