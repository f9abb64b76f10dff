//! The program's parsers, for the fuzz targets.

pub use crate::config::render::{Secrets, Writer};
pub use crate::config::{Config, Interface, Peer, Source};
