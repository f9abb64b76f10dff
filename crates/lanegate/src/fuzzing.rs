//! The program's parsers, for the fuzz targets.

use std::io::{self, BufRead};

pub use crate::config::render::{Secrets, Writer};
pub use crate::config::{Config, Interface, Peer, Source};
pub use crate::gateway::{PrefixUpdate, Update};
pub use crate::metrics::http::Wish;
use crate::resolve::Scopes;
use crate::uapi::lines::Lines;
pub use crate::uapi::request::Incoming;

/// One request to the control socket of a gateway whose only link is the port `wan`, so the host is never asked.
pub fn read_request(reader: impl BufRead) -> io::Result<Option<Incoming>> {
    let mut lines = Lines::new(reader);
    let Some(first) = lines.next()?.map(str::to_owned) else { return Ok(None) };
    Incoming::read(&first, &mut lines, &Scopes::new(vec!["wan".into()], vec![None]))
}
