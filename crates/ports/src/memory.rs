//! A port in memory, for tests and benchmarks.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lanegate_packet::tunnel::Context;
use lanegate_packet::{BURST, DropReason, Frame};

use crate::{Queue, Receive, Transmit};

/// One direction of a cable.
#[derive(Clone)]
struct Wire {
    frames: Arc<Mutex<VecDeque<Frame>>>,
    capacity: usize,
}

impl Wire {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Frame>> {
        self.frames.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The two ends of a cable. Like a NIC, each direction drops what exceeds `capacity` frames.
pub fn cable(capacity: usize) -> [Queue; 2] {
    let [there, back] = [(); 2].map(|()| Wire { frames: Arc::default(), capacity });
    [Queue::new(back.clone(), there.clone()), Queue::new(there, back)]
}

impl Receive for Wire {
    fn receive(&mut self, frames: &mut Vec<Frame>, _: &mut Context) -> io::Result<()> {
        let mut waiting = self.lock();
        let count = waiting.len().min(BURST);
        frames.extend(waiting.drain(..count));
        Ok(())
    }

    fn is_nearly_full(&self) -> bool {
        self.lock().len() > crate::nearly_full_level(self.capacity)
    }
}

impl Transmit for Wire {
    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        let mut waiting = self.lock();
        let room = (self.capacity - waiting.len()).min(frames.len());
        frames.drain(room..).for_each(|frame| context.sink.discard(frame, DropReason::SendFailed));
        waiting.extend(frames.drain(..));
    }
}
