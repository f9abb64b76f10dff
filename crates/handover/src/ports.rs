//! The state that goes with the sockets that both processes use.

use serde::{Deserialize, Serialize};

use crate::{Moment, Path};

/// A connection of the kernel's that carries a tunnel.
#[derive(Serialize, Deserialize)]
pub struct TcpConnection {
    pub path: Path,
    /// Until then, a full table does not evict the connection.
    pub protected_until: Moment,
    /// The start of a datagram that is not complete yet, with its length prefix.
    pub received: Vec<u8>,
    /// The bytes that the socket has not taken yet.
    pub unsent: Vec<u8>,
}

/// The device of one or more bypass ports.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Device {
    /// The losses that the device has counted since it was opened, and those of earlier openings.
    pub losses: Losses,
    pub earlier_losses: Losses,
    pub xdp: Option<XdpSockets>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Losses {
    pub missed: u64,
    pub refused: u64,
}

/// Who has the UMEM's chunks. The rings are shared memory, and need no record.
#[derive(Clone, Serialize, Deserialize)]
pub struct XdpSockets {
    pub queues: Vec<XdpQueue>,
    /// A bit for each chunk, set if the kernel does not have it. All devices share the UMEM, so only one has this.
    pub free_chunks: Vec<u8>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct XdpQueue {
    /// How many chunks the kernel has to receive into, and how many to send.
    pub receiving: u32,
    pub sending: u32,
    /// How many frames the link has dropped in copy mode.
    pub refused: u64,
}
