//! Loads the state of a batch's peers into the CPU's cache, where with many peers it is not. The CPU overlaps these
//! back-to-back cache misses, whereas lookups that are spread over a batch's work would miss one at a time.

use lanegate_packet::tunnel::{Datagram, Inner, TunnelId};
use zerocopy::FromBytes;

use super::WireGuardData;
use crate::message::DataHeader;
use crate::session::Session;

/// With fewer peers than this, prefetching does not pay.
const MIN_PEERS: usize = 256;

impl WireGuardData {
    #[inline]
    pub(super) fn prefetch_inbound(&self, datagrams: &[Datagram]) {
        let index =
            |it: &Datagram| DataHeader::ref_from_prefix(&it.frame).map_or(0, |it| it.0.receiver.get());
        self.prefetch(datagrams.iter().map(|it| self.indices.owner(index(it))), |it| {
            it.receiving.local_index
        });
    }

    #[inline]
    pub(super) fn prefetch_outbound(&self, packets: &[Inner]) {
        self.prefetch(packets.iter().map(|packet| packet.tunnel), |it| it.sending.remote_index);
    }

    /// `read` reads from the session's cache line for the batch's direction. Each step of the way to that line is taken
    /// for all packets before the next.
    #[inline(always)]
    fn prefetch(&self, tunnels: impl Iterator<Item = TunnelId> + Clone, read: impl Fn(&Session) -> u32) {
        if self.peers.len() < MIN_PEERS {
            return;
        }
        std::hint::black_box(tunnels.clone().fold(0, |all, tunnel| all ^ tunnel.0));
        let peers = tunnels.filter_map(|tunnel| self.peers.get(tunnel.index())?.as_ref());
        std::hint::black_box(peers.clone().count());
        std::hint::black_box(
            peers.fold(0, |all, peer| all ^ peer.shared.version() ^ peer.current.as_deref().map_or(0, &read)),
        );
    }
}
