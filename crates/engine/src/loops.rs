//! Stops a routing loop in which the kernel keeps routing our own tunnel datagrams back into our tunnels.
//!
//! One tunnel may run inside another, so a datagram that comes back once is no fault. We remember which tunnel the
//! datagrams for each endpoint were routed into. It is a loop if following that chain from tunnel to tunnel never ends.

use std::collections::HashMap;
use std::time::Duration;

use lanegate_packet::tap::Disposition;
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Address, DropReason, Path, Time};
use lanegate_router::Batch;

/// When the loop guard knows this many destinations, it forgets them all.
const MAX_DESTINATIONS: usize = 4096;
const MAX_DEPTH: usize = 8;
const LIFETIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct LoopGuard {
    /// The tunnel that datagrams for each destination were last routed into, and when.
    routed_into: HashMap<(Address, u16), (TunnelId, Time)>,
}

impl LoopGuard {
    /// Moves the packets of `batch.to_loop_check` to `batch.to_encrypt`, but for those that are in a loop.
    #[inline]
    pub fn check(&mut self, batch: &mut Batch, endpoint: impl Fn(TunnelId) -> Option<Path>) {
        for (packet, destination) in batch.to_loop_check.drain(..) {
            if self.closes_a_loop(&destination, packet.tunnel, batch.context.now, &endpoint) {
                batch.context.capture_inner(std::slice::from_ref(&packet), Disposition::ToPeer);
                batch.context.sink.discard_inner(packet, DropReason::RoutingLoop);
            } else {
                batch.to_encrypt.push(packet);
            }
        }
    }

    fn closes_a_loop(
        &mut self,
        destination: &Path,
        mut tunnel: TunnelId,
        now: Time,
        endpoint: impl Fn(TunnelId) -> Option<Path>,
    ) -> bool {
        if self.routed_into.len() >= MAX_DESTINATIONS {
            self.routed_into.clear();
        }
        self.routed_into.insert((destination.remote, destination.port), (tunnel, now));
        for _ in 0..MAX_DEPTH {
            match endpoint(tunnel).and_then(|path| self.routed_into.get(&(path.remote, path.port))) {
                Some(&(outer, seen)) if now < seen + LIFETIME => tunnel = outer,
                _ => return false,
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nesting_passes_and_cycles_do_not() {
        let path = |peer: u16| Path::to(([192, 0, 2, 1], peer).into());
        let mut guard = LoopGuard::default();
        let mut check = |peer, through, now| {
            guard.closes_a_loop(&path(peer), TunnelId(through), now, |tunnel| Some(path(tunnel.0 as u16)))
        };
        assert!(check(9, 9, Time(0)));
        assert!(!check(1, 2, Time(0)) && !check(2, 3, Time(0)) && !check(1, 2, Time(0)));
        assert!(check(3, 1, Time(0)));
        assert!(!check(3, 1, Time(0) + LIFETIME));
    }
}
