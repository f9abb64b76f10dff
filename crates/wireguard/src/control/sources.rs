//! The local addresses to send from, until a peer's own packets show which of ours it uses.

use lanegate_packet::{Address, Path, Via};

/// For an IP version that has no address here, the routes choose.
#[derive(Default)]
pub struct SourceAddresses(pub Vec<Address>);

impl SourceAddresses {
    /// Gives a UDP path that has no local address the first one of its IP version.
    pub fn fill_in(&self, path: Path) -> Path {
        if path.local != Address::UNSPECIFIED || path.via != Via::Udp || !path.remote.is_routable() {
            return path;
        }
        let source = self.0.iter().find(|source| source.is_v4() == path.remote.is_v4());
        source.map_or(path, |&local| Path { local, ..path })
    }
}
