//! Starting copies of this program: going to the background, and standing in as a container's init.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::level_filters::LevelFilter;

use crate::link_name::LinkName;
use crate::logging;

/// Tells the background copy where to say that it is ready. Hooks do not inherit it.
pub const READY_VARIABLE: &str = "LANEGATE_READY_FD";

/// The running file, even if another has been installed in its place.
pub fn this_program() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("lanegate").env_remove(READY_VARIABLE);
    command
}

fn this_command() -> Command {
    let mut command = this_program();
    command.args(std::env::args_os().skip(1));
    command
}

/// Where the gateway runs.
pub enum Place {
    Foreground,
    /// The process that the user started waits at the other end of this pipe.
    Background(File),
}

impl Place {
    /// Runs `gateway` in the right process, which may be another one.
    pub fn run(foreground: bool, gateway: impl FnOnce(Self) -> Result<()>) -> Result<ExitCode> {
        let place = match std::env::var(READY_VARIABLE).ok().and_then(|number| number.parse().ok()) {
            Some(number) => Self::Background(lanegate_sys::descriptor::inherited(number)?.into()),
            None if std::process::id() == 1 => return act_as_init(),
            None if foreground || std::env::var_os(INIT_VARIABLE).is_some_and(|_| is_child_of_init()) => {
                Self::Foreground
            }
            None => return start_in_background(),
        };
        gateway(place).map(|()| ExitCode::SUCCESS)
    }

    pub fn report_ready(self, name: &LinkName) -> Result<()> {
        let Self::Background(mut pipe) = self else { return Ok(()) };
        rustix::process::setsid()?;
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

const INIT_VARIABLE: &str = "LANEGATE_UNDER_INIT";

fn is_child_of_init() -> bool {
    rustix::process::getppid() == Some(Pid::INIT)
}

/// Until it is ready the copy shares our terminal, so it reports its own errors, and hooks can prompt.
fn start_in_background() -> Result<ExitCode> {
    let (mut ready, ready_writer) = std::io::pipe()?;
    fcntl_setfd(&ready_writer, FdFlags::empty())?;
    let mut command = this_command();
    let mut child =
        command.env(READY_VARIABLE, ready_writer.as_raw_fd().to_string()).spawn().context("cannot start")?;
    drop(ready_writer);
    // An interrupt reaches the copy too, and we wait for it to undo its work.
    signal_hook::flag::register(SIGINT, std::sync::Arc::default())?;
    if ready.read_exact(&mut [0]).is_ok() {
        return Ok(ExitCode::SUCCESS);
    }
    let status = child.wait()?;
    anyhow::ensure!(status.code().is_some(), "the gateway ended while it started, with {status}");
    Ok(ExitCode::FAILURE)
}

/// The first process of a container must stay, pass signals on, and collect whatever hooks leave behind.
fn act_as_init() -> Result<ExitCode> {
    let mut signals = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGTERM])?;
    let gateway = Pid::from_child(&this_command().env(INIT_VARIABLE, "1").spawn().context("cannot start")?);
    loop {
        for signal in signals.wait().filter(|signal| *signal != SIGCHLD).filter_map(Signal::from_named_raw) {
            let _ = kill_process(gateway, signal);
        }
        while let Ok(Some((ended, status))) = wait(WaitOptions::NOHANG) {
            if ended == gateway {
                return Ok(ExitCode::from(status.exit_status().map_or(1, |code| code as u8)));
            }
        }
    }
}
