//! Safe wrappers for the few system calls and C functions that no crate offers in a form that suits us.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]
#![allow(unsafe_code)]

pub mod aes_gcm;
pub mod bpf;
pub mod descriptor;
pub mod ethtool;
#[cfg(feature = "rival-ciphers")]
pub mod ipsec_mb;
pub mod memory;
pub mod mmsg;
pub mod packet_socket;
pub mod signal;
pub mod socket;
#[cfg(feature = "rival-ciphers")]
pub mod sodium;
pub mod tun;

use std::io;

/// Turns a system call's negative result into the error in `errno`.
fn check(result: libc::c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// An `ifreq` that names `link` and is otherwise zero.
fn ifreq_for(link: &str) -> io::Result<libc::ifreq> {
    if link.len() >= libc::IFNAMSIZ || link.contains('\0') {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: an `ifreq` holds only integers and raw pointers, for which zero is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(link.bytes()).for_each(|(slot, byte)| *slot = byte as libc::c_char);
    Ok(request)
}
