//! The *shim*: a process that only passes signals on to the gateway, and ends with its exit code.
//!
//! A container's first process is one from the start, and also reaps the orphans of hooks. A gateway in the foreground
//! becomes one at its first upgrade, because whoever has started it, such as systemd, knows it by that process id.
//!
//! The shim and the supervisor share a socket. A supervisor that takes over in an upgrade sends its process id, a
//! space and its program's path, and the shim then becomes that program too. Later releases must keep that message, and
//! the arguments of [`FLAG`].

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use rustix::io::{Errno, FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, test_kill_process, wait};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::program::{self, SHIM_VARIABLE};

/// Its arguments are the supervisor's process id, and the number of the socket's descriptor.
pub const FLAG: &str = "--shim";
const MAX_MESSAGE_LEN: usize = 8192;

/// The supervisor's end of the socket, if it has a shim.
static SOCKET: OnceLock<OwnedFd> = OnceLock::new();

/// The shim's end, and then the supervisor's.
pub fn socket_pair() -> std::io::Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub fn socket() -> Option<BorrowedFd<'static>> {
    SOCKET.get().map(AsFd::as_fd)
}

/// For the supervisor. If the shim is killed, the gateway ends as if it had been killed itself.
pub fn attach(socket: OwnedFd) -> std::io::Result<()> {
    let socket = SOCKET.get_or_init(|| socket);
    let watch = move || {
        let _ = retry_on_intr(|| rustix::io::read(socket, &mut [0]));
        tracing::error!("the gateway's first process has been killed, so the gateway ends");
        crate::logging::flush();
        std::process::exit(1);
    };
    std::thread::Builder::new().name("shim".into()).spawn(watch).map(drop)
}

/// Lets the supervisor that `command` runs find `socket`.
pub fn pass_socket(socket: BorrowedFd, command: &mut Command) -> std::io::Result<()> {
    command.env(SHIM_VARIABLE, socket.as_raw_fd().to_string());
    Ok(fcntl_setfd(socket, FdFlags::empty())?)
}

/// For a supervisor that takes over, and has a shim.
pub fn register(socket: BorrowedFd) {
    let program = std::env::current_exe().unwrap_or_default();
    let message = [format!("{} ", std::process::id()).as_bytes(), program.as_os_str().as_bytes()].concat();
    // If the shim is gone, `attach` notices that.
    let _ = rustix::net::send(socket, &message, SendFlags::NOSIGNAL);
}

fn read_registration(socket: &OwnedFd) -> Option<(Pid, PathBuf)> {
    let mut message = [0; MAX_MESSAGE_LEN];
    let (len, _) = rustix::net::recv(socket, &mut message, RecvFlags::DONTWAIT).ok()?;
    let mut parts = message[..len].splitn(2, |byte| *byte == b' ');
    let successor = Pid::from_raw(str::from_utf8(parts.next()?).ok()?.parse().ok()?)?;
    Some((successor, OsStr::from_bytes(parts.next()?).into()))
}

/// Replaces this process with the shim of `program`, or else with that of this program. Returns only on failure.
pub fn become_shim(socket: &OwnedFd, supervisor: Pid, program: &Path) -> anyhow::Error {
    // A supervisor outlives its parent, the supervisor before it, and must then become our child.
    let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
    let _ = fcntl_setfd(socket, FdFlags::empty());
    lanegate_sys::signal::set_blocked(true);
    let arguments = [FLAG.into(), supervisor.as_raw_pid().to_string(), socket.as_raw_fd().to_string()];
    let _ = program::at(program).args(&arguments).exec();
    anyhow::Error::new(program::this_program().args(&arguments).exec()).context("cannot run the shim")
}

/// As a container's first process: runs `gateway` as a child.
pub fn run_as_init(mut gateway: Command) -> Result<ExitCode> {
    let (signals, (ours, theirs)) = (catch_signals()?, socket_pair()?);
    pass_socket(theirs.as_fd(), &mut gateway)?;
    let supervisor = Pid::from_child(&gateway.spawn().context("cannot start")?);
    drop(theirs);
    run(signals, ours, supervisor)
}

/// The program's `main` after [`FLAG`].
pub fn main() -> Result<ExitCode> {
    let number = |position| std::env::args().nth(position)?.parse::<i32>().ok();
    let (supervisor, socket) = number(2).and_then(Pid::from_raw).zip(number(3)).context("wrong arguments")?;
    let (signals, socket) = (catch_signals()?, lanegate_sys::descriptor::inherited(socket)?);
    lanegate_sys::signal::set_blocked(false);
    run(signals, socket, supervisor)
}

fn catch_signals() -> std::io::Result<Signals> {
    Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGTERM])
}

fn run(mut signals: Signals, socket: OwnedFd, mut supervisor: Pid) -> Result<ExitCode> {
    let mut caught = signals.pending();
    loop {
        let mut ended = Vec::new();
        while let Ok(Some(child)) = wait(WaitOptions::NOHANG) {
            ended.push(child);
        }
        // A successor registers before its predecessor ends, so the registration is read second.
        let mut program = None;
        while let Some((successor, path)) = read_registration(&socket) {
            (supervisor, program) = (successor, Some(path));
            lanegate_sys::signal::set_blocked(true);
        }
        if let Some((_, status)) = ended.into_iter().find(|(child, _)| *child == supervisor) {
            return Ok(ExitCode::from(status.exit_status().map_or(1, |code| code as u8)));
        }
        // A successor that fails is collected by its predecessor, which then ends too.
        if test_kill_process(supervisor) == Err(Errno::SRCH) {
            return Ok(ExitCode::FAILURE);
        }
        for signal in caught.chain(signals.pending()).filter(|signal| *signal != SIGCHLD) {
            Signal::from_named_raw(signal).map(|signal| kill_process(supervisor, signal));
        }
        if let Some(program) = program {
            return Err(become_shim(&socket, supervisor, &program));
        }
        caught = signals.wait();
    }
}
