//! Packet capture. The packet process records, and the supervisor fetches the records and writes pcapng.

mod pcapng;
mod recorder;
mod stream;

pub use self::recorder::{Catch, Filter, Recorder};
pub use self::stream::{Capture, Options};
