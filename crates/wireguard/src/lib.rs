//! The WireGuard protocol, with no I/O, no clock and no random source of its own.
//!
//! [`WireGuardControl`] is the control plane: configuration, handshakes and timers. [`WireGuardData`] is the data plane
//! of one packet thread. They share a `Link` for each peer. Which addresses a peer owns is the router's
//! business, so this crate never looks inside a packet.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]
#![forbid(unsafe_code)]

mod activity;
mod control;
mod data;
mod key;
mod limits;
mod link;
mod message;
mod replay;
mod session;
mod staged;

pub use control::{
    Entropy, HandshakeFailure, PeerStatus, SavedPeer, Stranger, Strangers, Timestamps, WireGuardControl,
};
pub use data::{Command, Event, WireGuardData};
pub use key::{KeyError, PublicKey, SecretKey};
pub use limits::MAX_PEERS;
pub use message::HandshakeMessage;
