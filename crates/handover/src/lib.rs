//! The state that a packet process gives to its successor in an upgrade. Every later release must read it.
//!
//! The encoding is postcard's, which names no field. So the records here are built only from each other and from the
//! standard library's types, and a released one never changes. To change the format, raise [`VERSION`], keep the old
//! records in a module of their own, and convert them in [`PacketState::decode`].
//!
//! The writer has read hostile packets, so whoever imports a record must cope with any value in it.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]
#![forbid(unsafe_code)]

mod basic;
pub mod esp;
pub mod ports;
pub mod routing;
pub mod totals;
pub mod wireguard;

use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

pub use self::basic::{Moment, Path, ReplayWindow, Secret};

/// The version of all that passes in an upgrade: these records, the supervisor's state, and their messages.
pub const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub struct PacketState {
    /// When the writer stopped reading packets.
    pub paused_at: Moment,
    pub wireguard: wireguard::State,
    pub routing: routing::State,
    /// Each comes with a descriptor, in this order.
    pub tcp_connections: Vec<ports::TcpConnection>,
    pub devices: Vec<ports::Device>,
    pub totals: totals::Totals,
    pub esp: esp::State,
}

#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error("the state has version {0}, and this program reads only up to {VERSION}")]
    Version(u32),
    #[error("the state is damaged: {0}")]
    Damaged(#[from] postcard::Error),
    #[error("the state is damaged: it has {0} bytes too many")]
    Surplus(usize),
}

/// A record that does not fit the gateway that imports it.
#[derive(Debug, thiserror::Error)]
#[error("the state does not fit this gateway: {0}")]
pub struct Mismatch(pub &'static str);

impl PacketState {
    pub fn encode(&self) -> Result<Zeroizing<Vec<u8>>, FormatError> {
        let versioned = (VERSION, self);
        // A buffer of the exact size never reallocates, so it leaves no copy of a key behind.
        let mut bytes = Zeroizing::new(vec![0; postcard::experimental::serialized_size(&versioned)?]);
        postcard::to_slice(&versioned, &mut bytes)?;
        Ok(bytes)
    }

    /// Takes up to 16 times as much memory as `bytes`, so it is not for a privileged process.
    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        match postcard::take_from_bytes(after_version(bytes)?)? {
            (state, []) => Ok(state),
            (_, rest) => Err(FormatError::Surplus(rest.len())),
        }
    }

    /// Checks the version, and reads only the first field.
    pub fn decode_paused_at(bytes: &[u8]) -> Result<Moment, FormatError> {
        Ok(postcard::from_bytes(after_version(bytes)?)?)
    }
}

fn after_version(bytes: &[u8]) -> Result<&[u8], FormatError> {
    match postcard::take_from_bytes(bytes)? {
        (VERSION, body) => Ok(body),
        (other, _) => Err(FormatError::Version(other)),
    }
}
