//! What `up` does to the host, and how it is undone.

pub mod dns;
pub mod firewall;
pub mod hooks;
pub mod journal;
pub mod link;
mod nat;
pub mod nat_links;
pub mod nat_ports;
pub mod netlink;
pub mod plan;
pub mod predecessor;
pub mod ruleset;
mod setup;
mod sysctl;
pub mod tool;
pub mod xdp;

pub use self::setup::{Area, Drift, Object, Setup, SetupState, remove_hook_rules, undo_leftovers};
