//! The data path and the threads that run it. Start with [`datapath`], which shows every stage that a packet passes.
//! The engine knows the tunnel protocol only through the traits of `lanegate_packet::tunnel`.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]
#![forbid(unsafe_code)]

mod cipher_stage;
pub mod clock;
mod commands;
mod control;
mod counters;
mod crypto_worker;
mod datapath;
mod flood;
mod frame_sender;
mod handoff;
mod host_queue;
mod io;
mod loops;
mod nested_loops;
mod pause;
mod plan;
mod shared;
mod start;
mod sync;
mod tcp;
mod worker;

pub use crate::commands::{EngineCommand, WorkerParts};
pub use crate::control::EngineHandle;
pub use crate::counters::{Counters, PacketCount, Traffic};
pub use crate::crypto_worker::CryptoWorker;
pub use crate::frame_sender::FrameSender;
pub use crate::pause::StillBusy;
pub use crate::plan::{Architecture, MAX_THREADS, ThreadPlan};
pub use crate::start::{EngineConfig, MirrorSupport, Threads, pin_to_cpus, start};
pub use crate::worker::Worker;

/// Erases the copies of keys that the cipher and the handshake leave below the stack pointer.
fn wipe_stack() {
    zeroize::zeroize_stack::<{ 64 << 10 }>();
}
