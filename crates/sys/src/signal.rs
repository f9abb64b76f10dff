//! The dispositions of the signals that a gateway acts on.

use std::sync::atomic::{AtomicI32, Ordering};

const SIGNALS: [libc::c_int; 3] = [libc::SIGHUP, libc::SIGINT, libc::SIGTERM];

/// Ignores SIGHUP from now on. Unlike a handler, that outlasts `exec`.
pub fn ignore_hangup() {
    // SAFETY: no handler is installed, so no code of ours runs on the signal.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
}

/// Blocks or unblocks SIGHUP, SIGINT and SIGTERM for this thread. A blocked signal waits, even through `exec`.
pub fn set_blocked(is_blocked: bool) {
    let how = if is_blocked { libc::SIG_BLOCK } else { libc::SIG_UNBLOCK };
    // SAFETY: a `sigset_t` is plain integers, and the calls access only that one.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&raw mut set);
        SIGNALS.iter().for_each(|signal| _ = libc::sigaddset(&raw mut set, *signal));
        libc::pthread_sigmask(how, &raw const set, std::ptr::null_mut());
    }
}

/// From now on, SIGHUP, SIGINT and SIGTERM go on to that process at once, and to no earlier handler.
pub fn forward_to(process: std::num::NonZeroI32) {
    static TARGET: AtomicI32 = AtomicI32::new(0);
    extern "C" fn forward(signal: libc::c_int) {
        // SAFETY: `kill` is async-signal-safe, and the interrupted code gets its own thread's `errno` back.
        unsafe {
            let errno = libc::__errno_location().read();
            libc::kill(TARGET.load(Ordering::SeqCst), signal);
            libc::__errno_location().write(errno);
        }
    }
    TARGET.store(process.get(), Ordering::SeqCst);
    for signal in SIGNALS {
        // SAFETY: the handler has the right signature, and does only what a handler may.
        unsafe { libc::signal(signal, forward as extern "C" fn(libc::c_int) as libc::sighandler_t) };
    }
}
