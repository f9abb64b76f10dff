//! Prefetches peer state, which with many peers is not in the CPU's cache. While one packet of a batch is handled, a
//! later packet's session is loading, and so is the `CachedPeer` of one later still, which points to its session.

use std::mem::offset_of;
use std::sync::Arc;

use arrayvec::ArrayVec;
use lanegate_packet::BURST;
use lanegate_packet::cache::prefetch_to_write;
use lanegate_packet::tunnel::{Datagram, Inner, TunnelId};
use zerocopy::FromBytes;

use super::WireGuardData;
use crate::message::DataHeader;
use crate::session::Session;

/// With fewer peers than this, prefetching does not pay.
const MIN_PEERS: usize = 256;
/// How many packets each step of the prefetch runs ahead of the next.
const DISTANCE: usize = 8;

/// The tunnels of a batch's first packets. Empty if there are too few peers to prefetch.
pub struct Upcoming {
    tunnels: ArrayVec<TunnelId, { 4 * BURST }>,
    /// Where in a session the cache line for the batch's direction is.
    offset: usize,
}

impl WireGuardData {
    #[inline]
    pub(super) fn upcoming_inbound(&self, datagrams: &[Datagram]) -> Upcoming {
        let index =
            |it: &Datagram| DataHeader::ref_from_prefix(&it.frame).map_or(0, |it| it.0.receiver.get());
        self.upcoming(
            datagrams.iter().map(|it| self.indices.owner(index(it))),
            offset_of!(Session, receiving),
        )
    }

    #[inline]
    pub(super) fn upcoming_outbound(&self, packets: &[Inner]) -> Upcoming {
        self.upcoming(packets.iter().map(|packet| packet.tunnel), offset_of!(Session, sending))
    }

    #[inline(always)]
    fn upcoming(&self, all: impl Iterator<Item = TunnelId>, offset: usize) -> Upcoming {
        let mut upcoming = Upcoming { tunnels: ArrayVec::new(), offset };
        if self.peers.len() >= MIN_PEERS {
            let tunnels = &mut upcoming.tunnels;
            tunnels.extend(all.take(tunnels.capacity()));
            tunnels.iter().take(2 * DISTANCE).for_each(|tunnel| self.prefetch_cached(*tunnel));
            tunnels.iter().take(DISTANCE).for_each(|tunnel| self.prefetch_shared(*tunnel, offset));
        }
        upcoming
    }

    /// Call this before handling the packet at position `at` of the batch.
    #[inline(always)]
    pub(super) fn prefetch_ahead(&self, Upcoming { tunnels, offset }: &Upcoming, at: usize) {
        if let Some(tunnel) = tunnels.get(at + DISTANCE) {
            tunnels.get(at + 2 * DISTANCE).inspect(|later| self.prefetch_cached(**later));
            self.prefetch_shared(*tunnel, *offset);
        }
    }

    #[inline(always)]
    fn prefetch_cached(&self, tunnel: TunnelId) {
        prefetch_to_write(self.peers.as_ptr().wrapping_add(tunnel.index()).cast());
    }

    #[inline(always)]
    fn prefetch_shared(&self, tunnel: TunnelId, offset: usize) {
        if let Some(Some(peer)) = self.peers.get(tunnel.index()) {
            prefetch_to_write(Arc::as_ptr(&peer.shared).cast());
            peer.current
                .iter()
                .for_each(|it| prefetch_to_write(Arc::as_ptr(it).cast::<u8>().wrapping_add(offset)));
        }
    }
}
