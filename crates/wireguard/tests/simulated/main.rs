//! The protocol's behaviour, on a simulated clock and network.

mod data;
mod dead_peers;
mod disabled;
mod endurance;
mod handover;
mod handshakes;
mod network;
mod pool;
mod timers;
