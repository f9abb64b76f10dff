//! Messages go to standard error, and to the system log once the gateway has left its terminal.

use std::fmt;
use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;
use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::{FormatEvent, FormatFields, Writer};
use tracing_subscriber::fmt::{FmtContext, MakeWriter};
use tracing_subscriber::registry::LookupSpan;

use crate::link_name::LinkName;

const PROGRAM: &str = "lanegate: ";
const LABELS: [(Level, &str); 3] =
    [(Level::ERROR, "error: "), (Level::WARN, "warning: "), (Level::DEBUG, "debug: ")];

static DETACHED_AS: OnceLock<LinkName> = OnceLock::new();

/// `LOG_LEVEL`, as wireguard-go reads it.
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
    let level = chosen_level().unwrap_or(default);
    tracing_subscriber::fmt().with_max_level(level).with_writer(Sinks).event_format(Plain).init();
}

pub fn use_system_log(name: &LinkName) {
    let _ = DETACHED_AS.set(name.clone());
}

pub fn uses_system_log() -> bool {
    DETACHED_AS.get().is_some()
}

/// The reason for a failure is given at every log level.
pub fn fatal(error: &anyhow::Error) {
    let _ = Sink(Level::ERROR).write(format!("{PROGRAM}error: {error:#}\n").as_bytes());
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

struct Plain;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N>
    for Plain
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let label =
            LABELS.iter().find(|(level, _)| level == event.metadata().level()).map_or("", |(_, label)| label);
        write!(out, "{PROGRAM}{label}")?;
        context.format_fields(out.by_ref(), event)?;
        writeln!(out)
    }
}

struct Sinks;

/// Takes one whole message in each write.
struct Sink(Level);

impl MakeWriter<'_> for Sinks {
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
        let _ = match DETACHED_AS.get() {
            Some(name) => self.to_system_log(name, message),
            None => io::stderr().write_all(message),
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
        let message = message.strip_prefix(PROGRAM.as_bytes()).unwrap_or(message);
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to(&[header.as_bytes(), message.trim_ascii_end()].concat(), "/dev/log").map(drop)
    }
}
