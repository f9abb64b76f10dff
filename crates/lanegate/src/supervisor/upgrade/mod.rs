//! `lanegate upgrade`: the running supervisor (the *predecessor*) starts the new program as its *successor*, and hands
//! the gateway over to it.
//!
//! ```text
//! predecessor                                   successor
//! holds back changes        ── State ────────►  starts its packet process, paused
//!                           ◄─ Started ───────  configures it
//!                           ◄─ Ready ─────────
//! pauses its packet process ── PacketState ──►  its packet process imports that
//!                           ◄─ Accepted ──────
//! the point of no return    ── Commit ───────►  resumes its packet process, and replaces the XDP program
//! ends both its processes   ◄─ Running ───────
//! ```
//!
//! No nonce can repeat, whichever process is killed when: a paused packet process sends nothing until its own
//! supervisor resumes it. The predecessor does that only if it has not sent `Commit`, and the successor only if it has
//! received it.
//!
//! The two are of different releases, so these messages must stay. All but `PacketState` are JSON.

mod predecessor;
mod state;
mod successor;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use lanegate_dataplane::channel::Channel;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

#[cfg(feature = "fuzzing")]
pub use self::state::State;
pub use self::successor::run_successor;
use crate::host::predecessor::Process;

/// A supervisor's part in an upgrade that is in progress.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Predecessor,
    Successor,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    /// Comes before the new packet process has any key, so that the predecessor can always end it.
    Started(Vec<Process>),
    Ready {
        /// The successor must open the ports anew, so the old packet process must end before `Commit`.
        reopens_ports: bool,
    },
    Accepted,
    Running,
    /// In place of any other answer. The successor then ends.
    Failed(String),
}

/// Has the totals that the supervisor keeps itself. Its descriptors are the control socket's idle connections.
#[derive(Serialize, Deserialize)]
struct Commit {
    uptime: std::time::Duration,
    dropped_log_lines: u64,
    /// For each XDP port, the packets that its program could not hand to a socket.
    missed_by_xdp: Vec<u64>,
}

fn send(channel: &mut Channel, message: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
    channel.send_bytes(&Zeroizing::new(serde_json::to_vec(message)?), descriptors)
}

fn receive<T: DeserializeOwned>(channel: &mut Channel) -> io::Result<(T, Vec<OwnedFd>)> {
    let (bytes, descriptors) = channel.receive_bytes()?;
    Ok((serde_json::from_slice(&bytes)?, descriptors))
}

/// In a debug build, the process stops itself here if a test's file names this step. The test can then kill any of the
/// four processes at a known moment.
fn failpoint(step: &str) {
    if cfg!(debug_assertions)
        && let Some(file) = std::env::var_os("LANEGATE_FAILPOINT_FILE")
        && std::fs::read(file).is_ok_and(|named| named == step.as_bytes())
    {
        let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::STOP);
    }
}
