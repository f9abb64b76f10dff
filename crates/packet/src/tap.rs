//! Shows packets to whoever captures them. Without a tap, this costs one test for each batch.

use serde::{Deserialize, Serialize};

use crate::tunnel::{Datagram, Inner, TunnelId};
use crate::{DropReason, Path};

/// What the bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Layer {
    /// An IP packet inside this tunnel.
    Inner(TunnelId),
    /// A message of the tunnel protocol, without the carrier's headers.
    Outer(Path),
    /// An Ethernet frame or an IP packet, somewhere in the router.
    Router,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Disposition {
    FromPeer,
    ToPeer,
    Dropped(DropReason),
}

pub trait Tap: Send + Sync {
    fn see(&self, layer: Layer, disposition: Disposition, bytes: &[u8]);

    #[cold]
    fn see_datagrams(&self, datagrams: &[Datagram], disposition: Disposition) {
        datagrams.iter().for_each(|it| self.see(Layer::Outer(it.path), disposition, &it.frame));
    }

    #[cold]
    fn see_inner(&self, packets: &[Inner], disposition: Disposition) {
        packets.iter().for_each(|it| self.see(Layer::Inner(it.tunnel), disposition, &it.frame));
    }
}
