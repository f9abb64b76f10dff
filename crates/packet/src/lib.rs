//! What every stage shares: frames and their pool, header views, checksums, drop reasons, and the
//! interface of a tunnel protocol.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]

mod address;
pub mod cache;
pub mod checksum;
mod drops;
pub mod ethernet;
pub mod flow_tuple;
pub mod fragment;
mod frame;
pub mod ip;
mod pool;
pub mod replay;
pub mod simple_ip;
pub mod tap;
mod time;
mod token_bucket;
pub mod transport;
pub mod tunnel;
mod tunnel_drops;

pub use address::{Address, Path, Via};
pub use drops::{DropReason, DropSink, Drops};
pub use frame::{Checksum, Frame, HEADROOM, RawFrame, Recycler, RecyclerHandle, TAILROOM};
pub use pool::{Allocator, MAX_FRAME_LEN, Pool};
pub use time::{Now, Time};
pub use token_bucket::TokenBucket;
pub use tunnel_drops::{DropReport, TunnelDrops};

/// The most frames that one read from a queue gives, unless they are the segments of one GSO or GRO packet.
pub const BURST: usize = 64;
/// The most frames of one bypass port's queue that pass the stages together. A worker reads further bursts while they
/// are full, which spreads each batch's costs under load, and fills the cipher's lanes with packets of like length.
pub const MAX_BATCH: usize = 2 * BURST;

/// Takes a lock even if it is poisoned. A panic ends the whole process, so no thread sees half-changed data.
#[inline]
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
