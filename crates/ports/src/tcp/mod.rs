//! The carrier over TCP, for networks that block UDP. Each datagram follows its length, in two big-endian
//! bytes. A connection is known by its remote address and port, so a peer roams to it as to any endpoint.

mod connections;
pub mod framing;
mod kernel;
mod own_stack;
mod stock;

use std::time::Duration;

pub use self::kernel::{KernelTcp, listen, raise_descriptor_limit, set_mark};
pub use self::own_stack::UserTcp;
pub use self::stock::SocketSupply;

/// A connection is probed after this much silence, and ends if the other side acknowledges nothing for
/// twice as long.
const PROBE_TIME: Duration = Duration::from_secs(20);
/// For each connection and direction. A datagram that finds no room is dropped whole.
const BUFFER_LEN: usize = 128 << 10;
