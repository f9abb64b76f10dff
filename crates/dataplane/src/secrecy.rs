//! Keeps keys out of core dumps and of dead stack frames.

use rustix::process::{DumpableBehavior, set_dumpable_behavior};

/// This also keeps out debuggers that lack `CAP_SYS_PTRACE`. A change of user undoes it.
pub fn forbid_core_dumps() {
    // The call fails only for an invalid argument.
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
}

/// Call it after returning from whatever has handled a key.
pub fn wipe_stack() {
    zeroize::zeroize_stack::<{ 64 << 10 }>();
}
