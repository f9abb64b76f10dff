//! The protocol's behaviour, on a simulated clock and network.

mod data;
mod endurance;
mod handshakes;
mod network;
mod timers;
