//! Who has made a change, and by which means.

use std::os::unix::net::UnixStream;

use nix::unistd::Uid;
use serde::Serialize;

/// What `/proc/PID/loginuid` holds for a process that no login has started.
const NO_LOGIN: u32 = u32::MAX;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Via {
    /// `lanegate peer`.
    Peer,
    Reload,
    /// `wg`, or any other client of WireGuard's control protocol.
    Wg,
    /// A peer's `Expires`.
    Clock,
}

#[derive(Clone, Serialize)]
pub struct User {
    uid: u32,
    user: Option<String>,
}

#[derive(Clone, Serialize)]
pub struct Actor {
    pub via: Via,
    #[serde(flatten)]
    pub user: Option<User>,
}

impl User {
    /// Nearly every change is made as root, so this names who has logged in, or else who has run sudo(8).
    fn of_process(process: &str, own_uid: u32) -> Self {
        let read = |name: &str| std::fs::read(format!("/proc/{process}/{name}")).unwrap_or_default();
        let number = |digits: &[u8]| str::from_utf8(digits).ok()?.parse::<u32>().ok();
        let before_sudo =
            || read("environ").split(|byte| *byte == 0).find_map(|it| number(it.strip_prefix(b"SUDO_UID=")?));
        let uid =
            number(&read("loginuid")).filter(|uid| *uid != NO_LOGIN).or_else(before_sudo).unwrap_or(own_uid);
        Self { uid, user: nix::unistd::User::from_uid(Uid::from_raw(uid)).ok().flatten().map(|it| it.name) }
    }

    pub fn of_this_process() -> Self {
        Self::of_process("self", rustix::process::getuid().as_raw())
    }

    /// The name may come from a directory server, so the supervisor's own thread must not call this.
    pub fn of_client(stream: &UnixStream) -> Option<Self> {
        // The process id is 0 for a client outside our PID namespace.
        let client = nix::sys::socket::getsockopt(stream, nix::sys::socket::sockopt::PeerCredentials).ok()?;
        Some(Self::of_process(&client.pid().to_string(), client.uid()))
    }
}
