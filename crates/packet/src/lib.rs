//! What every stage shares: frames and their pool, header views, checksums, drop reasons, and the
//! interface of a tunnel protocol.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]

mod address;
mod bin;
pub mod cache;
pub mod checksum;
pub mod ends;
pub mod ethernet;
pub mod fragment;
mod frame;
pub mod ip;
pub mod plain;
mod pool;
pub mod tap;
mod time;
mod token_bucket;
pub mod transport;
pub mod tunnel;

pub use address::{Address, Path, Via};
pub use bin::{Bin, DropReason, Drops};
pub use frame::{Checksum, Frame, HEADROOM, Home, RawFrame, Recycler, TAILROOM};
pub use pool::{Allocator, MAX_FRAME_LEN, Pool};
pub use time::{Now, Time};
pub use token_bucket::TokenBucket;

/// The most frames that a port hands over at once, unless they come from one offloaded read.
pub const BURST: usize = 64;
