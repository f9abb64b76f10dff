//! Running copies of this program and other programs, and what we pass to them in the environment.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

/// Holds the descriptor of the pipe on which a gateway in the background reports that it is ready.
pub const READY_VARIABLE: &str = "LANEGATE_READY_FD";

// The rest pass from one release to a later one in a restart or an upgrade, so they must keep their meaning.

/// Holds the connection of the client that has asked for a restart.
pub const RESTART_VARIABLE: &str = "LANEGATE_RESTART_FD";
/// Says that the program is to take over from the supervisor at the other end of its standard input.
pub const UPGRADE_VARIABLE: &str = "LANEGATE_UPGRADE";
/// Holds the name under which to write to the system log.
pub const SYSTEM_LOG_VARIABLE: &str = "LANEGATE_SYSTEM_LOG";
/// Says that the gateway has gone to the background, so that no one waits for its process.
pub const DETACHED_VARIABLE: &str = "LANEGATE_DETACHED";
/// Holds the descriptor of the socket to the gateway's shim.
pub const SHIM_VARIABLE: &str = "LANEGATE_SHIM_FD";
/// Tells `check` that a gateway is about to restart with the file, and holds what that has on the host, as JSON. The
/// check then covers the host too. Release 0.1.0 ignores it.
pub const HELD_VARIABLE: &str = "LANEGATE_RESTART_HOLDS";

pub fn without_our_variables(command: &mut Command) -> &mut Command {
    [
        READY_VARIABLE,
        RESTART_VARIABLE,
        UPGRADE_VARIABLE,
        SYSTEM_LOG_VARIABLE,
        DETACHED_VARIABLE,
        SHIM_VARIABLE,
    ]
    .into_iter()
    .fold(command, Command::env_remove)
}

pub fn at(path: &Path) -> Command {
    let mut command = Command::new(path);
    without_our_variables(&mut command).arg0("lanegate");
    command
}

/// A command that runs this very program, even if another has been installed in its place.
pub fn this_program() -> Command {
    at("/proc/self/exe".as_ref())
}

/// Fails unless the Lanegate program at `path` accepts the configuration file, and could start with it on this host.
/// `held` is the value of [`HELD_VARIABLE`].
pub fn check_with(path: &Path, file: &Path, held: &str) -> Result<()> {
    let mut command = at(path);
    command.arg("check").arg(file).env("LOG_LEVEL", "error").env(HELD_VARIABLE, held);
    let output = command.stdout(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {}", path.display()))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let complaint = complaint.trim_start_matches("lanegate: error: ").trim_end();
    anyhow::ensure!(output.status.success(), "{complaint}");
    Ok(())
}
