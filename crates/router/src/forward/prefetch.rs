//! Loads the table entries of a batch's packets into the CPU's cache, when there are too many peers or NAT flows for
//! them to stay there. The CPU overlaps these back-to-back cache misses, whereas lookups that are spread over a batch's
//! work would miss one at a time.

use lanegate_packet::ethernet;
use lanegate_packet::ip::IpView;
use lanegate_packet::tunnel::Inner;
use lanegate_packet::{Frame, ip};

use crate::Router;
use crate::flows::Direction;

/// With fewer allowed prefixes than this, the entries stay in the cache.
const MIN_PREFIXES: usize = 512;

#[inline(always)]
fn without_link_header(frame: &mut Frame) -> Option<&mut [u8]> {
    let header_len = ethernet::header_len(frame);
    frame.get_mut(header_len..)
}

impl Router {
    #[inline]
    pub(super) fn prefetch_for_device(&self, device: usize, frames: &mut [Frame]) {
        let is_on_device = |port: u16| self.port(port).device.index == device;
        let nat = self.nat.as_ref().filter(|nat| {
            nat.exceeds_cpu_cache() && nat.config.uplinks.iter().any(|it| is_on_device(it.port))
        });
        let has_many_peers = self.fib.tunnels.len() >= MIN_PREFIXES;
        if nat.is_some() || has_many_peers {
            frames.iter().for_each(Frame::prefetch);
        }
        for packet in frames.iter_mut().take_while(|_| has_many_peers).filter_map(without_link_header) {
            let Ok(packet) = IpView::parse(packet) else { continue };
            match packet.flow_tuple() {
                Some(tuple)
                    if (tuple.upper.protocol, tuple.destination.port) == (ip::UDP, self.listen_ports.udp) =>
                {
                    self.fast_path.prefetch_sender(tuple.source)
                }
                _ => self.route_cache.prefetch(packet.destination()),
            }
        }
        if let Some(nat) = nat {
            let packets = frames.iter_mut().filter_map(without_link_header);
            nat.prefetch(packets, Direction::ToPeer, |inside| self.route_cache.prefetch(inside));
        }
    }

    #[inline]
    pub(super) fn prefetch_for_tunnels(&self, packets: &mut [Inner]) {
        if self.fib.tunnels.len() >= MIN_PREFIXES {
            for Inner { frame, tunnel, .. } in packets.iter_mut() {
                self.policies.table.prefetch(*tunnel);
                IpView::parse(frame).iter().for_each(|packet| self.route_cache.prefetch(packet.source()));
            }
        }
        if let Some(nat) = &self.nat {
            nat.prefetch(packets.iter_mut().map(|packet| &mut *packet.frame), Direction::FromPeer, |_| {});
        }
    }
}
