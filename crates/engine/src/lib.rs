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
mod crypto_worker;
mod gather;
mod inbox;
#[cfg(test)]
mod interleavings;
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

pub use crate::control::EngineHandle;
pub use crate::counters::{Counters, PacketCount, Traffic};
pub use crate::crypto_worker::CryptoWorker;
pub use crate::layout::{EngineConfig, Threads, XdpSupport, pin_to_cpus, start};
pub use crate::orders::EngineCommand;
pub use crate::plan::{Architecture, MAX_THREADS, ThreadPlan};
pub use crate::worker::Worker;

/// The cipher and the handshake leave copies of keys below the stack pointer.
fn wipe_stack() {
    zeroize::zeroize_stack::<{ 64 << 10 }>();
}
