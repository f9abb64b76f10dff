//! With many peers, their state is not in the CPU's cache. So while one packet of a batch is handled, a later one's
//! session is on its way, and the view of one later still.

use arrayvec::ArrayVec;
use lanegate_packet::cache::prefetch;
use lanegate_packet::tunnel::{Datagram, Inner, TunnelId};
use zerocopy::FromBytes;

use super::{View, WireGuardData};
use crate::message::DataHeader;

/// From this many peers on, it pays.
const COLD_PEERS: usize = 256;
/// In packets, from one step to the next.
const DISTANCE: usize = 6;

/// The tunnels of a batch's first packets, or none if there is no need.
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
        if self.views.len() >= COLD_PEERS {
            upcoming.0.extend(tunnels.take(upcoming.0.capacity()));
            upcoming.0.iter().take(2 * DISTANCE).for_each(|tunnel| self.prefetch_view(*tunnel));
            upcoming.0.iter().take(DISTANCE).for_each(|tunnel| self.prefetch_shared(*tunnel));
        }
        upcoming
    }

    /// Call it before handling the batch's packet `at`.
    #[inline(always)]
    pub(super) fn warm(&self, Upcoming(tunnels): &Upcoming, at: usize) {
        if let Some(tunnel) = tunnels.get(at + DISTANCE) {
            tunnels.get(at + 2 * DISTANCE).inspect(|later| self.prefetch_view(**later));
            self.prefetch_shared(*tunnel);
        }
    }

    #[inline(always)]
    fn prefetch_view(&self, tunnel: TunnelId) {
        prefetch::<{ size_of::<View>() }>(self.views.as_ptr().wrapping_add(tunnel.index()).cast());
    }

    #[inline(always)]
    fn prefetch_shared(&self, tunnel: TunnelId) {
        if let Some(Some(view)) = self.views.get(tunnel.index()) {
            view.link.prefetch();
            view.snapshot.keypairs.current.iter().for_each(|session| session.prefetch());
        }
    }
}
