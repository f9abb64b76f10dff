//! Keeps a flood towards one peer from filling the TUN device's queue, where the kernel would drop every peer's packets
//! alike.
//!
//! Reading a packet costs much less than encrypting and sending it. So when the queue has not been empty for a while,
//! the worker reads all that is in it, keeps a share for each tunnel, and drops the rest. `lanegate-bench fairness`
//! measures what another peer still loses.

use std::collections::{HashMap, VecDeque};
use std::io;

use lanegate_packet::ip::{self, IpView};
use lanegate_packet::tunnel::{Context, TunnelId};
use lanegate_packet::{BURST, DropReason, Frame};
use lanegate_router::Router;

use crate::io::Io;

/// The queue is emptied at once after this many packets have been read without reaching its end. That is a quarter of
/// its length, so it overflows before then only at five times the rate that the worker can forward.
const STANDING_QUEUE: usize = 1024;
/// How many packets each tunnel keeps when the queue is emptied. It is what the queue of a TUN device holds by default.
const SHARE: usize = 512;
/// Emptying the queue ends early when this many frames have been kept, or after this many reads.
const MAX_KEPT: usize = 4 * SHARE;
const MAX_READS: usize = 4 * STANDING_QUEUE;

#[derive(Default)]
pub struct HostQueue {
    /// With a single tunnel there is no one to protect, and dropping would only take time from forwarding.
    has_several_tunnels: bool,
    read_since_empty: usize,
    kept: VecDeque<Frame>,
    kept_by_tunnel: HashMap<Option<TunnelId>, usize>,
}

/// Whether `frames` end with an offloaded TCP packet: the last is TCP, and there are more than the `singles` that the
/// read gives without offload. Such a packet takes one place in the queue, and its sender adapts to our rate, so it is
/// no sign of a flood.
fn ends_with_tcp_offload(frames: &mut [Frame], singles: usize) -> bool {
    let is_tcp = |frame: &mut Frame| {
        IpView::parse(frame).is_ok_and(|packet| packet.upper().is_some_and(|it| it.protocol == ip::TCP))
    };
    frames.len() > singles && frames.last_mut().is_some_and(is_tcp)
}

impl HostQueue {
    /// Notes that this tunnel exists. Identifiers start at zero, and are reused.
    pub fn on_tunnel(&mut self, tunnel: TunnelId) {
        self.has_several_tunnels |= tunnel.index() > 0;
    }

    /// Whether [`Self::read`] has frames even if the TUN device has none.
    #[inline]
    pub fn has_frames(&self) -> bool {
        !self.kept.is_empty()
    }

    /// Fills the empty `frames` with the next burst from the host.
    pub fn read(
        &mut self,
        io: &mut Io,
        router: &Router,
        frames: &mut Vec<Frame>,
        context: &mut Context,
    ) -> io::Result<()> {
        if self.read_since_empty >= STANDING_QUEUE && self.has_several_tunnels && !self.has_frames() {
            self.empty_the_queue(io, router, frames, context)?;
        }
        if self.has_frames() {
            frames.extend(self.kept.drain(..self.kept.len().min(BURST)));
            return Ok(());
        }
        io.read_host(frames, context)?;
        if frames.len() < BURST {
            self.read_since_empty = 0;
        } else if !ends_with_tcp_offload(frames, BURST) {
            self.read_since_empty = self.read_since_empty.saturating_add(frames.len());
        }
        Ok(())
    }

    #[cold]
    fn empty_the_queue(
        &mut self,
        io: &mut Io,
        router: &Router,
        frames: &mut Vec<Frame>,
        context: &mut Context,
    ) -> io::Result<()> {
        self.kept_by_tunnel.clear();
        let mut has_dropped = false;
        for _ in 0..MAX_READS {
            let mut tunnel = None;
            let has_its_share = |packet: &mut [u8]| {
                tunnel = router.tunnel_for(packet);
                self.kept_by_tunnel.get(&tunnel).is_some_and(|kept| *kept >= SHARE)
            };
            let skipped = io.read_one_from_host(has_its_share, frames, context)?;
            has_dropped |= skipped > 0;
            match (skipped, tunnel) {
                (0, _) if frames.is_empty() => break,
                (0, _) => {
                    let count = if ends_with_tcp_offload(frames, 1) { 1 } else { frames.len() };
                    *self.kept_by_tunnel.entry(tunnel).or_default() += count;
                    self.kept.extend(frames.drain(..));
                }
                (_, Some(tunnel)) => context.sink.count_for(tunnel, DropReason::Overload, skipped),
                (_, None) => context.sink.drops.add(DropReason::NoRoute, skipped),
            }
            if self.kept.len() >= MAX_KEPT {
                break;
            }
        }
        // While a flood lasts, the queue is emptied again as soon as the kept packets have left.
        if !has_dropped {
            self.read_since_empty = 0;
        }
        Ok(())
    }
}
