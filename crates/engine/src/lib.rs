//! The stages that a batch passes, and the threads that run them. It reaches the tunnel protocol only
//! through the traits of `lanegate_packet::tunnel`.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]
#![forbid(unsafe_code)]

mod bell;
pub mod clock;
mod control;
mod conveyor;
mod counters;
mod gather;
mod inbox;
#[cfg(test)]
mod interleavings;
mod lane;
mod layout;
mod loops;
mod mailbox;
mod orders;
mod outlets;
mod pace;
mod plan;
mod stages;
mod sync;
mod team;
mod worker;

pub use crate::control::Handle;
pub use crate::counters::{Counters, Tally, Traffic};
pub use crate::lane::Lane;
pub use crate::layout::{KernelSide, Layout, Threads, confine, start};
pub use crate::orders::Order;
pub use crate::plan::{Architecture, MAX_THREADS, Plan};
pub use crate::worker::Worker;

/// The cipher and the handshake leave copies of keys below the stack pointer.
fn wipe_stack() {
    zeroize::zeroize_stack::<{ 64 << 10 }>();
}
