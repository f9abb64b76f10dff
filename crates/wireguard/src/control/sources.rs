//! The addresses to send from while a peer has not chosen one of ours.

use lanegate_packet::{Address, Path, Via};

/// For an IP version without one, the routes choose.
#[derive(Default)]
pub struct Sources(pub Vec<Address>);

impl Sources {
    pub fn complete(&self, path: Path) -> Path {
        let is_open = path.local == Address::UNSPECIFIED && path.via == Via::Udp && path.remote.is_routable();
        let source = self.0.iter().find(|source| is_open && source.is_v4() == path.remote.is_v4());
        source.map_or(path, |&local| Path { local, ..path })
    }
}
