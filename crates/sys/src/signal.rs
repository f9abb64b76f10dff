//! Signal dispositions.

/// Ignores SIGHUP from now on. Unlike a handler, that outlasts `exec`.
pub fn ignore_hangup() {
    // SAFETY: no handler is installed, so no code of ours runs on the signal.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
}
