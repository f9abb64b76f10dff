//! What is asked of each DPDK device, and the memory that this takes. It needs no DPDK, so any build can check a host.

use std::time::Duration;

use crate::dpdk_device::DpdkDevice;
use crate::{LONGEST_NAP, Tuning};

/// A NIC's ring must hold what arrives during a nap. A virtual device has a queue of its own before it.
const NIC_RING_SIZE: u16 = 2048;
const VIRTUAL_RING_SIZE: u16 = 1024;
/// For each queue, beyond its rings: the batches in progress, and the threads' caches of the pool.
const SPARE_MBUFS: usize = 2048;
const KIB: usize = 1024;
/// Room beyond the MTU for link headers. The sum is rounded up to whole KiB, because drivers round it down.
const LINK_HEADER_ROOM: usize = 128;
/// The shortest Ethernet frame, with its preamble and the gap after it.
const SHORTEST_FRAME_BITS: u64 = 84 * 8;
const PRESUMED_MEGABITS: u32 = 10_000;
/// A shorter sleep costs about as much CPU time as polling does.
const SHORTEST_NAP: Duration = Duration::from_micros(25);

pub struct Request {
    pub device: DpdkDevice,
    pub mtu: u16,
    /// The number of queues wanted. A device that supports fewer gets as many as it supports.
    pub queues: u16,
    pub vlans: Vec<u16>,
    pub has_ipv6: bool,
    pub tuning: Tuning,
}

impl Request {
    pub fn new(device: DpdkDevice, mtu: u16) -> Self {
        Self { device, mtu, queues: 1, vlans: Vec::new(), has_ipv6: false, tuning: Tuning::default() }
    }

    pub fn ring_size(&self) -> u16 {
        self.tuning.descriptors.unwrap_or(if self.device.is_nic() {
            NIC_RING_SIZE
        } else {
            VIRTUAL_RING_SIZE
        })
    }
}

#[derive(Clone, Copy)]
pub struct PoolSize {
    pub mbufs: usize,
    /// The bytes of a frame that each mbuf holds.
    pub data_len: usize,
}

impl PoolSize {
    /// The pool has `held_frames` extra mbufs for the caller to hold.
    pub fn of(requests: &[Request], held_frames: usize) -> Self {
        let longest = requests.iter().map(|it| usize::from(it.mtu)).max().unwrap_or(0);
        let mbufs = |request: &Request| {
            // Each member of a bond has its own receive ring and transmit ring for each queue.
            let rings = 2 * request.device.members().count().max(1);
            usize::from(request.queues) * (rings * usize::from(request.ring_size()) + SPARE_MBUFS)
        };
        Self {
            mbufs: (requests.iter().map(mbufs).sum::<usize>() + held_frames).saturating_sub(1),
            data_len: (longest + LINK_HEADER_ROOM).next_multiple_of(KIB).clamp(2 * KIB, 63 * KIB),
        }
    }

    pub fn megabytes(self) -> usize {
        (self.mbufs * (self.data_len + KIB)) >> 20
    }

    /// All that DPDK needs: the pool, which loses room at the ends of pages, and the drivers' own memory.
    pub fn eal_megabytes(self) -> usize {
        2 * self.megabytes() + 32
    }
}

/// The longest nap after which a NIC's ring is at most half full, of the shortest frames at the link's speed.
/// `megabits` is 0 if that is unknown.
pub fn nap_for_ring(ring_size: u16, megabits: u32) -> Duration {
    let megabits = if megabits == 0 { PRESUMED_MEGABITS } else { megabits };
    let nanos = u64::from(ring_size / 2) * SHORTEST_FRAME_BITS * 1000 / u64::from(megabits);
    Duration::from_nanos(nanos).clamp(SHORTEST_NAP, LONGEST_NAP)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nap_ends_before_the_ring_is_half_full() {
        let micros = |ring_size, megabits| nap_for_ring(ring_size, megabits).as_micros();
        assert_eq!([micros(2048, 10_000), micros(2048, 0), micros(4096, 25_000)], [68, 68, 55]);
        assert_eq!([micros(2048, 100), micros(2048, 100_000)], [1000, 25]);
    }
}
