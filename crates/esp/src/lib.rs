//! IPsec's ESP in tunnel mode (RFC 4303), with no I/O and no clock.
//!
//! There is no IKE here. Whoever has negotiated the security associations (SAs) describes each tunnel in a
//! [`TunnelConfig`], and gets a [`Notice`] when the IKE daemon should act.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]
#![forbid(unsafe_code)]

mod cipher;
mod config;
mod control;
mod data;
mod sa;
mod selector;

pub use crate::cipher::{Cipher, GcmLibrary, MAX_OVERHEAD};
pub use crate::config::*;
pub use crate::control::{EspControl, MAX_NOTICES, SaReport, TunnelStatus};
pub use crate::data::{Command, EspData, Notice};
pub use crate::selector::{PortMask, Selector};
