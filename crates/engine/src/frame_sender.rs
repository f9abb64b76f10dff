//! Gives the engine frames that a device has received outside its queues.

use std::sync::Arc;
use std::sync::mpsc::channel;

use lanegate_packet::tunnel::ControlPlane;

use crate::commands::EngineCommand;
use crate::shared::Shared;

pub struct FrameSender<C: ControlPlane>(pub(crate) Arc<Shared<C>>);

impl<C: ControlPlane> FrameSender<C> {
    /// Each frame comes with the index of its device. Waits until a worker has them, so that none pile up in the
    /// engine.
    pub fn send(&self, frames: Vec<(usize, Vec<u8>)>) {
        let (taken, is_taken) = channel();
        let mailboxes = &self.0.mailboxes[self.0.plan.entrance().unwrap_or(0)];
        mailboxes.commands.post(&mut vec![EngineCommand::Frames(frames, taken)], |_| usize::MAX);
        mailboxes.doorbell.ring();
        let _ = is_taken.recv();
    }
}
