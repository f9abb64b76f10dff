//! The control socket: WireGuard's cross-platform protocol, which `wg` speaks, and some requests of our own.

pub mod client;
mod conversation;
mod get;
pub mod lines;
pub mod request;
mod set;
mod socket;

pub use self::conversation::{Answer, Control};
pub use self::request::{Request, Task};
pub use self::socket::ControlSocket;
