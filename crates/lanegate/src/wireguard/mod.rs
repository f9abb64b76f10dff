//! WireGuard's keys and peers in the supervisor. Only these modules map a public key to a tunnel; the rest of the
//! supervisor uses `TunnelId`.

pub mod diagnosis;
pub mod file;
pub mod handover;
pub mod model;
pub mod saved_state;
pub mod uapi;
