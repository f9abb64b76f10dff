//! Prefetches peer state, which with many peers is not in the CPU's cache. While one packet of a batch is handled, a
//! later packet's session is loading, and so is the `CachedPeer` of one later still, which points to its session.

use arrayvec::ArrayVec;
use lanegate_packet::cache::prefetch;
use lanegate_packet::tunnel::{Datagram, Inner, TunnelId};
use zerocopy::FromBytes;

use super::{CachedPeer, WireGuardData};
use crate::message::DataHeader;

/// With fewer peers than this, prefetching does not pay.
const MIN_PEERS: usize = 256;
/// How many packets each step of the prefetch runs ahead of the next.
const DISTANCE: usize = 6;

/// The tunnels of a batch's first packets. Empty if there are too few peers to prefetch.
pub struct Upcoming(ArrayVec<TunnelId, 128>);

impl WireGuardData {
    #[inline]
    pub(super) fn upcoming_inbound(&self, datagrams: &[Datagram]) -> Upcoming {
        let index =
            |it: &Datagram| DataHeader::ref_from_prefix(&it.frame).map_or(0, |it| it.0.receiver.get());
        self.upcoming(datagrams.iter().map(|it| self.indices.owner(index(it))))
    }

    #[inline]
    pub(super) fn upcoming_outbound(&self, packets: &[Inner]) -> Upcoming {
        self.upcoming(packets.iter().map(|packet| packet.tunnel))
    }

    #[inline(always)]
    fn upcoming(&self, tunnels: impl Iterator<Item = TunnelId>) -> Upcoming {
        let mut upcoming = Upcoming(ArrayVec::new());
        if self.peers.len() >= MIN_PEERS {
            upcoming.0.extend(tunnels.take(upcoming.0.capacity()));
            upcoming.0.iter().take(2 * DISTANCE).for_each(|tunnel| self.prefetch_cached(*tunnel));
            upcoming.0.iter().take(DISTANCE).for_each(|tunnel| self.prefetch_shared(*tunnel));
        }
        upcoming
    }

    /// Call this before handling the packet at position `at` of the batch.
    #[inline(always)]
    pub(super) fn prefetch_ahead(&self, Upcoming(tunnels): &Upcoming, at: usize) {
        if let Some(tunnel) = tunnels.get(at + DISTANCE) {
            tunnels.get(at + 2 * DISTANCE).inspect(|later| self.prefetch_cached(**later));
            self.prefetch_shared(*tunnel);
        }
    }

    #[inline(always)]
    fn prefetch_cached(&self, tunnel: TunnelId) {
        prefetch::<{ size_of::<CachedPeer>() }>(self.peers.as_ptr().wrapping_add(tunnel.index()).cast());
    }

    #[inline(always)]
    fn prefetch_shared(&self, tunnel: TunnelId) {
        if let Some(Some(peer)) = self.peers.get(tunnel.index()) {
            peer.shared.prefetch();
            peer.snapshot.keypairs.current.iter().for_each(|session| session.prefetch());
        }
    }
}
