//! `--locks`: the cost of designs that take a peer's lock to get each packet's nonce.
//!
//! The gateway has no such lock, so the benchmark adds one where a worker hands its encrypted packets to the port.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use lanegate_packet::Frame;
use lanegate_packet::tunnel::Context;
use lanegate_ports::{Queue, Transmit};

use crate::forward::setup::Lock;
use crate::forward::traffic::receiving_peer;

/// One peer's packet counter and its locks, on a cache line of their own.
#[derive(Default)]
#[repr(align(64))]
struct PeerCounter {
    mutex: Mutex<()>,
    is_spin_locked: AtomicBool,
    packets: AtomicU64,
}

impl PeerCounter {
    fn increment_under(&self, lock: Lock) {
        // A separate load and store: only the lock keeps the count right.
        let increment = || self.packets.store(self.packets.load(Relaxed) + 1, Relaxed);
        if lock == Lock::Mutex {
            let _guard = super::lock(&self.mutex);
            return increment();
        }
        while self.is_spin_locked.swap(true, Acquire) {
            while self.is_spin_locked.load(Relaxed) {
                std::hint::spin_loop();
            }
        }
        increment();
        self.is_spin_locked.store(false, Release);
    }
}

struct LockingSender {
    sender: Box<dyn Transmit>,
    lock: Lock,
    /// By peer, shared by all workers.
    counters: Arc<[PeerCounter]>,
}

/// The in-memory senders that this wraps override no other method.
impl Transmit for LockingSender {
    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        for peer in frames.iter().filter_map(|frame| receiving_peer(frame)) {
            self.counters[peer].increment_under(self.lock);
        }
        self.sender.send(frames, context);
    }
}

/// Makes the outside port's `queues` take `lock` for each data message. [`Lock::None`] leaves them as they are.
pub fn add(lock: Lock, peers: usize, queues: Vec<Queue>) -> Vec<Queue> {
    if lock == Lock::None {
        return queues;
    }
    let counters: Arc<[PeerCounter]> = (0..peers).map(|_| PeerCounter::default()).collect();
    let wrap = |Queue { receiver, sender }| {
        let sender = Box::new(LockingSender { sender, lock, counters: counters.clone() });
        Queue { receiver, sender }
    };
    queues.into_iter().map(wrap).collect()
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, SocketAddrV4};

    use lanegate_packet::Pool;
    use lanegate_ports::memory::cable;

    use super::*;
    use crate::forward::network::Macs;

    fn frame(kind: u8, peer: u8) -> Vec<u8> {
        let message = [&[kind, 0, 0, 0, peer, 0, 0, 0xff][..], &[0; 24]].concat();
        let mut frame = Vec::new();
        Macs::default().encapsulate(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 1), &message, &mut frame).unwrap();
        frame
    }

    #[test]
    fn two_workers_count_each_data_message_under_its_peer_s_lock() {
        const BATCHES: u64 = 20_000;
        let batch = [frame(4, 1), frame(4, 2), frame(4, 1), frame(2, 0)];
        let pool = Pool::new();
        for lock in [Lock::Mutex, Lock::Spin] {
            let counters: Arc<[PeerCounter]> = Arc::new(<[PeerCounter; 3]>::default());
            let work = || {
                let [Queue { sender, .. }, _] = cable(0);
                let mut sender = LockingSender { sender, lock, counters: counters.clone() };
                let mut context = Context::new(pool.allocator());
                for _ in 0..BATCHES {
                    let mut frames = batch.iter().map(|it| context.allocator.copy(it).unwrap()).collect();
                    sender.send(&mut frames, &mut context);
                    assert!(frames.is_empty());
                    context.sink.flush();
                }
            };
            std::thread::scope(|scope| {
                scope.spawn(work);
                work();
            });
            let counted: Vec<_> = counters.iter().map(|it| it.packets.load(Relaxed)).collect();
            assert_eq!(counted, [0, 4 * BATCHES, 2 * BATCHES], "{lock:?}");
        }
    }
}
