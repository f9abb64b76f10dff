//! Shows packets to `lanegate capture`. While there is no capture, this costs one test for each batch.

use serde::{Deserialize, Serialize};

use crate::tunnel::{Context, Datagram, Inner, TunnelId};
use crate::{DropReason, Path};

/// The kind of packet that is captured.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Layer {
    /// An IP packet inside this tunnel.
    Inner(TunnelId),
    /// A message of the tunnel protocol, without the outer headers.
    Outer(Path),
    /// An Ethernet frame or an IP packet, that the router has dropped.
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
}

impl Context {
    #[inline]
    pub fn capture_datagrams(&self, datagrams: &[Datagram], disposition: Disposition) {
        if let Some(tap) = &self.sink.tap {
            datagrams.iter().for_each(|it| tap.see(Layer::Outer(it.path), disposition, &it.frame));
        }
    }

    #[inline]
    pub fn capture_inner(&self, packets: &[Inner], disposition: Disposition) {
        if let Some(tap) = &self.sink.tap {
            packets.iter().for_each(|it| tap.see(Layer::Inner(it.tunnel), disposition, &it.frame));
        }
    }
}
