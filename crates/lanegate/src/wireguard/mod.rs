//! All that the supervisor knows of WireGuard. Only here does a public key identify a peer; the rest of the supervisor
//! goes by `TunnelId`.

pub mod diagnosis;
pub mod file;
pub mod model;
pub mod saved_state;
pub mod uapi;
