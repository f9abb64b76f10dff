//! The control socket: WireGuard's cross-platform protocol, which `wg` speaks, and two requests of our own.

pub mod client;
mod get;
mod lines;
mod server;
mod set;

pub use self::server::{Answer, Control, ControlSocket, Task};
