//! The audit log: its records, and the thread that appends them to the file.

mod actor;
mod file;
mod log;
mod record;

pub use self::actor::{Actor, User, Via};
pub use self::file::{LogFile, obstacle};
pub use self::log::Log;
pub use self::record::{Cause, Event, Identity, PeerSettings, Record};
