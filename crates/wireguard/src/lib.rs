//! The WireGuard protocol, with no I/O, no clock and no random source of its own.
//!
//! [`WireGuardControl`] is the control plane: configuration, handshakes and timers. [`WireGuardData`] is the data plane
//! of one worker thread. They meet in a `SharedPeer` for each peer. The router holds the allowed IPs, so this crate
//! never looks inside a packet.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]
#![forbid(unsafe_code)]

mod activity;
mod control;
mod data;
mod indices;
mod key;
mod last_heard;
mod limits;
#[cfg(test)]
mod loom_tests;
mod message;
mod one_way;
mod session;
mod shared_peer;
mod sharing;
mod staged;
mod stray_filter;
mod sync;

pub use control::{
    ENDPOINT_LIFETIME, Entropy, HandshakeFailure, PeerStatus, SavedPeer, Timestamps, UnknownSender,
    UnknownSenders, WireGuardControl,
};
pub use data::{Command, Event, WireGuardData};
pub use key::{KeyError, PublicKey, SecretKey};
pub use limits::MAX_PEERS;
pub use message::HandshakeMessage;
pub use one_way::OneWay;
