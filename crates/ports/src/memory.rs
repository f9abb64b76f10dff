//! A port in memory, for tests and benchmarks.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};

use lanegate_packet::tunnel::Context;
use lanegate_packet::{BURST, DropReason, Frame, lock};

use crate::{Queue, Receive, Transmit};

/// The frames in flight in one direction.
#[derive(Clone)]
struct SharedQueue {
    frames: Arc<Mutex<VecDeque<Frame>>>,
    capacity: usize,
}

/// Returns two ports connected back to back. Like a NIC's ring, each direction drops what exceeds `capacity` frames.
pub fn cable(capacity: usize) -> [Queue; 2] {
    let [there, back] = [(); 2].map(|()| SharedQueue { frames: Arc::default(), capacity });
    [Queue::new(back.clone(), there.clone()), Queue::new(there, back)]
}

impl Receive for SharedQueue {
    fn receive(&mut self, frames: &mut Vec<Frame>, _: &mut Context) -> io::Result<()> {
        let mut waiting = lock(&self.frames);
        let count = waiting.len().min(BURST);
        frames.extend(waiting.drain(..count));
        Ok(())
    }

    fn is_nearly_full(&self) -> bool {
        lock(&self.frames).len() > crate::nearly_full_level(self.capacity)
    }
}

impl Transmit for SharedQueue {
    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        let mut waiting = lock(&self.frames);
        let room = (self.capacity - waiting.len()).min(frames.len());
        frames.drain(room..).for_each(|frame| context.sink.discard(frame, DropReason::SendFailed));
        waiting.extend(frames.drain(..));
    }
}
