//! The control socket, from both ends. It speaks WireGuard's protocol for `wg`, and some requests of our own.

pub mod client;
pub mod request;
mod socket;

pub use self::request::{CaptureOptions, Request, Responder, Task};
pub use self::socket::ControlSocket;
