//! The atomics and the lock of a `SharedPeer`. The modules that make up one import them, and each other, through
//! `super`, so that `loom_tests` can compile the same files a second time with loom's types.

pub use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
pub use std::sync::{Mutex, MutexGuard};

pub use lanegate_packet::lock;
