//! Which process runs the gateway: going to the background, and passing that on in a restart or an upgrade.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use signal_hook::consts::SIGINT;
use tracing::level_filters::LevelFilter;

use crate::control::Responder;
use crate::link_name::LinkName;
use crate::program::{
    self, DETACHED_VARIABLE, READY_VARIABLE, RESTART_VARIABLE, SHIM_VARIABLE, SYSTEM_LOG_VARIABLE,
    UPGRADE_VARIABLE, this_program,
};
use crate::{logging, shim};

static IS_DETACHED: AtomicBool = AtomicBool::new(false);

/// Whether the gateway has gone to the background.
pub fn is_detached() -> bool {
    IS_DETACHED.load(Ordering::Relaxed)
}

/// A command for the program that is to run this gateway next. That calls [`inherit_surroundings`].
fn next_program(path: &Path, name: &LinkName) -> Command {
    let mut command = program::at(path);
    command.envs(logging::uses_system_log().then_some((SYSTEM_LOG_VARIABLE, name.as_str())));
    command.envs(is_detached().then_some((DETACHED_VARIABLE, "1")));
    command
}

fn inherit_surroundings() {
    if let Some(name) = std::env::var(SYSTEM_LOG_VARIABLE).ok().and_then(|name| name.parse().ok()) {
        logging::use_system_log(&name);
    }
    // Release 0.1.0 shows that it is in the background only by its use of the system log.
    let is_detached = std::env::var_os(DETACHED_VARIABLE).is_some() || logging::uses_system_log();
    IS_DETACHED.store(is_detached, Ordering::Relaxed);
}

/// Replaces this process with `up` of the program at `path`, which then answers `client`. The process id, by which
/// systemd or a container knows the gateway, stays. Returns only on failure.
pub fn restart_as(path: &Path, name: &LinkName, file: &Path, client: &Responder) -> anyhow::Error {
    let mut command = next_program(path, name);
    command
        .args(["up", "--foreground"])
        .arg(file)
        .env(RESTART_VARIABLE, client.stream.as_raw_fd().to_string());
    // SIGHUP would kill the new program until that handles it, which it does before it reads the file.
    lanegate_sys::signal::ignore_hangup();
    let passed = shim::socket().map_or(Ok(()), |socket| shim::pass_socket(socket, &mut command));
    let passed = passed.and(fcntl_setfd(&client.stream, FdFlags::empty()).map_err(Into::into));
    anyhow::Error::new(passed.err().unwrap_or_else(|| command.exec()))
        .context(format!("cannot run {}", path.display()))
}

/// The command that starts the program at `path` as this supervisor's successor in an upgrade.
pub fn successor_command(path: &Path, name: &LinkName) -> Command {
    let mut command = next_program(path, name);
    // systemd takes notifications only from the process that it has started.
    command.args(std::env::args_os().skip(1)).env(UPGRADE_VARIABLE, "1").env_remove("NOTIFY_SOCKET");
    command
}

pub fn is_successor() -> bool {
    std::env::var_os(UPGRADE_VARIABLE).is_some()
}

pub fn run_successor(gateway: impl FnOnce() -> Result<()>) -> Result<ExitCode> {
    inherit_surroundings();
    logging::write_in_background().context("cannot start the log's thread")?;
    gateway().map(|()| ExitCode::SUCCESS)
}

fn this_command() -> Command {
    let mut command = this_program();
    command.args(std::env::args_os().skip(1));
    command
}

/// The descriptor whose number is in this variable of the environment.
pub fn inherited(variable: &str) -> Result<Option<OwnedFd>> {
    let Some(number) = std::env::var(variable).ok().filter(|number| !number.is_empty()) else {
        return Ok(None);
    };
    let descriptor = number.parse().ok().and_then(|number| lanegate_sys::descriptor::inherited(number).ok());
    descriptor.with_context(|| format!("{variable} names no open descriptor")).map(Some)
}

/// How the gateway was started, which decides whom it tells that it is ready.
pub enum StartMode {
    Foreground,
    /// The process that the user started waits at the other end of this pipe.
    Background(File),
    /// This client has asked for a restart. The gateway stays in the foreground or background, as it was.
    Restarted(Responder),
}

impl StartMode {
    /// Runs `gateway` in the right process, which may be another one.
    pub fn run(foreground: bool, gateway: impl FnOnce(Self) -> Result<()>) -> Result<ExitCode> {
        let gateway = |mode| {
            logging::write_in_background().context("cannot start the log's thread")?;
            gateway(mode)
        };
        let has_shim = inherited(SHIM_VARIABLE)?.map(shim::attach).transpose()?.is_some();
        if let Some(client) = inherited(RESTART_VARIABLE)? {
            return Self::run_restarted(client, gateway);
        }
        let mode = match inherited(READY_VARIABLE)? {
            Some(pipe) => Self::Background(pipe.into()),
            None if std::process::id() == 1 => return shim::run_as_init(this_command()),
            None if foreground || has_shim => Self::Foreground,
            None => return start_in_background(),
        };
        gateway(mode).map(|()| ExitCode::SUCCESS)
    }

    fn run_restarted(client: OwnedFd, gateway: impl FnOnce(Self) -> Result<()>) -> Result<ExitCode> {
        inherit_surroundings();
        let outcome = gateway(Self::Restarted(Responder::new(client.try_clone()?)));
        outcome
            .or_else(|error| Responder::new(client).report(Errno::IO, Err(error)))
            .map(|()| ExitCode::SUCCESS)
    }

    pub fn report_ready(self, name: &LinkName) -> Result<()> {
        if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
            tracing::warn!("cannot tell the service manager that {name} is ready: {error}");
        }
        // Whoever waits for the gateway expects its warnings first, and standard error may be about to close.
        logging::flush();
        let mut pipe = match self {
            Self::Foreground => return Ok(()),
            Self::Restarted(client) => return client.report(Errno::IO, Ok(())),
            Self::Background(pipe) => pipe,
        };
        rustix::process::setsid()?;
        IS_DETACHED.store(true, Ordering::Relaxed);
        std::env::set_current_dir("/")?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdin(&null)?;
        if logging::chosen_level().is_none_or(|level| level == LevelFilter::OFF) {
            logging::use_system_log(name);
            rustix::stdio::dup2_stdout(&null)?;
            rustix::stdio::dup2_stderr(&null)?;
        }
        // If the user's process has been killed meanwhile, the gateway still runs.
        let _ = pipe.write_all(b"r");
        Ok(())
    }
}

/// Starts the gateway as a child. Until it is ready it shares our terminal, for its errors and for hooks' prompts.
fn start_in_background() -> Result<ExitCode> {
    let (mut ready, ready_writer) = std::io::pipe()?;
    fcntl_setfd(&ready_writer, FdFlags::empty())?;
    let mut command = this_command();
    let mut child =
        command.env(READY_VARIABLE, ready_writer.as_raw_fd().to_string()).spawn().context("cannot start")?;
    drop(ready_writer);
    // SIGINT reaches the child too. Ignore it here, and wait for the child to undo its work.
    signal_hook::flag::register(SIGINT, std::sync::Arc::default())?;
    if ready.read_exact(&mut [0]).is_ok() {
        return Ok(ExitCode::SUCCESS);
    }
    let status = child.wait()?;
    anyhow::ensure!(status.code().is_some(), "the gateway ended while it started, with {status}");
    Ok(ExitCode::FAILURE)
}
