//! The TCP underlay, for networks that block UDP. Each datagram is preceded by its length, in two big-endian bytes. A
//! connection is identified by its remote address and TCP port, so a peer roams to it as to any other endpoint.

mod connections;
pub mod framing;
mod in_transit;
mod kernel;
mod socket_supply;
mod syn_cookies;
mod userspace;

use std::time::Duration;

pub use self::kernel::{KernelTcp, MAX_CONNECTIONS, listen, raise_descriptor_limit, set_mark};
pub use self::socket_supply::SocketSupply;
pub use self::userspace::UserTcp;

/// The idle time before TCP keepalive probes start. After twice this time without an acknowledgement, we disconnect.
const KEEPALIVE_TIME: Duration = Duration::from_secs(20);
/// The buffer size for each connection and direction. A datagram that does not fit is dropped whole.
const BUFFER_LEN: usize = 128 << 10;
