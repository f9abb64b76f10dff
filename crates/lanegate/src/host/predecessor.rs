//! A gateway that was killed holds its socket, link, ports and devices until both of its processes are gone.

use std::io::Read;
use std::net::Shutdown;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use super::journal::Journal;
use crate::link_name::LinkName;

/// After this long we go on, and whatever is still held fails with its own error.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Indices of fields of `/proc/PID/stat`, counted from the first after the command's name.
const STATE: usize = 0;
const THREADS: usize = 17;
const START_TIME: usize = 19;

/// A process. Its start time distinguishes it from a later one with the same id.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Process {
    id: u32,
    start_time: u64,
}

impl Process {
    pub fn find(id: u32) -> Option<Self> {
        let stat = std::fs::read(format!("/proc/{id}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let start_time = fields.get(START_TIME)?.parse().ok()?;
        // The main thread is a zombie even while another is still closing the descriptors.
        let has_ended = matches!(fields[STATE], "Z" | "X") && matches!(fields[THREADS], "0" | "1");
        (!has_ended).then_some(Self { id, start_time })
    }

    fn is_running(self) -> bool {
        Self::find(self.id) == Some(self)
    }

    pub fn kill(self) {
        if let Some(id) = Pid::from_raw(self.id as i32).filter(|_| self.is_running()) {
            let _ = kill_process(id, Signal::KILL);
        }
    }
}

/// Waits for the processes of a killed gateway to end. Returns at once if the gateway is running, or there was none.
pub fn await_end(name: &LinkName) {
    if !name.journal_path().exists() || !is_socket_dead(name) {
        return;
    }
    // Our caller reads the journal too, and says what is wrong with it.
    let Ok(Some(Journal { mut processes, .. })) = Journal::read(name) else { return };
    // A restart keeps the process id, so the journal may name this very process.
    processes.retain(|process| process.id != std::process::id());
    let deadline = Instant::now() + TIMEOUT;
    while processes.iter().any(|process| process.is_running()) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A dying gateway's socket still takes connections. So we wait until a first, empty connection is hung up, which a
/// live gateway does at once and a dying one as its socket closes. A second connection then tells the two apart.
fn is_socket_dead(name: &LinkName) -> bool {
    if let Ok(Some(mut stream)) = name.connect()
        && stream.set_read_timeout(Some(TIMEOUT)).is_ok()
        && stream.shutdown(Shutdown::Write).is_ok()
    {
        let _ = stream.read_exact(&mut [0]);
    }
    matches!(name.connect(), Ok(None))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_has_ended_before_its_parent_collects_it() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let process = Process::find(child.id()).unwrap();
        assert!(process.is_running());
        assert!(!Process { start_time: process.start_time + 1, ..process }.is_running());

        child.kill().unwrap();
        let id = rustix::process::WaitId::Pid(rustix::process::Pid::from_child(&child));
        let ended = rustix::process::WaitIdOptions::EXITED | rustix::process::WaitIdOptions::NOWAIT;
        rustix::process::waitid(id, ended).unwrap();
        assert!(!process.is_running());
        child.wait().unwrap();
    }
}
