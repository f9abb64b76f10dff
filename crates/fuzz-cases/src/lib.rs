//! The bodies of the fuzz targets. Each takes any bytes, and panics if a property does not hold.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]
#![forbid(unsafe_code)]

pub mod cipher;
pub mod config;
pub mod control;
pub mod esp;
pub mod fragments;
pub mod handover;
pub mod nat;
pub mod router;
#[cfg(test)]
mod seeded;
mod support;
pub mod tcp;
pub mod tun;
pub mod wireguard;
pub mod xfrm;
