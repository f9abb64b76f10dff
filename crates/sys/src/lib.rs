//! Safe wrappers for the few system calls and C functions that no crate offers in a form that suits us.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]
#![allow(unsafe_code)]

pub mod descriptor;
pub mod memory;
pub mod messages;
pub mod socket;
#[cfg(feature = "sodium")]
pub mod sodium;
pub mod tun;

use std::io;

fn checked(result: libc::c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
