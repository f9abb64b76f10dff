//! The protocol's behaviour, on a simulated clock and link.

mod data;
mod endurance;
mod handshakes;
mod network;
mod timers;
