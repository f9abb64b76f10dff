//! What `up` does to the host, and how it is undone.

mod dns;
mod firewall;
pub mod hooks;
pub mod journal;
pub mod link;
pub mod nat;
pub mod nat_ports;
pub mod netlink;
pub mod plan;
pub mod predecessor;
mod setup;
mod tool;
pub mod xdp;

pub use self::setup::{Setup, undo_leftovers};
