//! Keeps keys out of core dumps and of dead stack frames.

use rustix::process::{DumpableBehavior, set_dumpable_behavior};

/// Forbids core dumps, and debuggers that lack `CAP_SYS_PTRACE`. Call it again after a change of user.
pub fn forbid_core_dumps() {
    // The call fails only for an invalid argument.
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
}

/// Zeroes the 64 KiB of stack below the caller. Call it after returning from a function that has handled a key.
pub fn wipe_stack() {
    zeroize::zeroize_stack::<{ 64 << 10 }>();
}
