//! A port in memory, for tests and benchmarks.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lanegate_packet::tunnel::Context;
use lanegate_packet::{BURST, DropReason, Frame};

use crate::Port;

#[derive(Clone, Default)]
struct Queue(Arc<Mutex<VecDeque<Frame>>>);

impl Queue {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Frame>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One end of a cable. Like a NIC, it drops what the other end has no room for.
pub struct MemoryPort {
    incoming: Queue,
    outgoing: Queue,
    capacity: usize,
}

impl MemoryPort {
    /// Each direction holds `capacity` frames.
    pub fn pair(capacity: usize) -> [Self; 2] {
        let (there, back) = (Queue::default(), Queue::default());
        [
            Self { incoming: back.clone(), outgoing: there.clone(), capacity },
            Self { incoming: there, outgoing: back, capacity },
        ]
    }
}

impl Port for MemoryPort {
    fn receive(&mut self, frames: &mut Vec<Frame>, _: &mut Context) -> io::Result<()> {
        let mut queue = self.incoming.lock();
        let count = queue.len().min(BURST);
        frames.extend(queue.drain(..count));
        Ok(())
    }

    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        let mut queue = self.outgoing.lock();
        let room = (self.capacity - queue.len()).min(frames.len());
        frames.drain(room..).for_each(|frame| context.bin.discard(frame, DropReason::SendFailed));
        queue.extend(frames.drain(..));
    }
}
