//! Overload at a pipeline's entrance. A device whose queue is full drops handshakes and neighbours' questions
//! like anything else, so the entrance makes room by dropping data first, before it has cost any work.

use std::io;
use std::time::Duration;

use lanegate_packet::tunnel::{ControlPlane, DataPlane};
use lanegate_packet::{DropReason, Frame};
use lanegate_ports::MAX_UNDERLAY_DESCRIPTORS;

use super::Worker;
use crate::clock;
use crate::outlets::UDP;
use crate::stages::Stages;

/// While the entrance could be sealing instead, shedding takes one part in this many of all threads' time.
const SHARE: u32 = 64;
const CREDIT: Duration = Duration::from_micros(500);

impl<C: ControlPlane> Worker<C> {
    /// What to do while the conveyor is full. Returns whether there was anything.
    pub fn bear_overload(&mut self) -> io::Result<bool> {
        let mut now = clock::time();
        while self.shedding_paid_until < now + CREDIT && !self.has_room() && self.shed()? {
            let start = std::mem::replace(&mut now, clock::time());
            let price = now.since(start) * SHARE / self.team.plan.threads() as u32;
            // With very many threads the price alone would never end this loop.
            self.shedding_paid_until = self.shedding_paid_until.max(start) + price.max(2 * now.since(start));
        }
        Ok(self.help() || (!self.has_room() && self.shed()?))
    }

    /// Takes one burst from each crowded queue. Returns whether there was one.
    fn shed(&mut self) -> io::Result<bool> {
        let mut has_shed = false;
        for at in 0..self.inlets.queues.len() {
            if self.inlets.queues[at].1.is_nearly_full() {
                let device = self.read_queue(at)?;
                let Stages { router, context, .. } = &mut self.stages;
                self.frames.iter().for_each(Frame::prefetch);
                let data = self.frames.extract_if(.., |it| !router.may_be_control(it, C::Data::is_control));
                data.for_each(|frame| context.sink.discard(frame, DropReason::Overload));
                router.take_from_device(device, &mut self.frames, context);
                has_shed = true;
            }
        }
        for at in 0..MAX_UNDERLAY_DESCRIPTORS {
            let carrier =
                self.outlets.underlays[UDP].as_ref().filter(|_| self.team.plan.receives(self.index));
            if carrier.is_some_and(|carrier| carrier.is_nearly_full(at)) {
                has_shed |= self.read_carrier(UDP, at);
            }
        }
        if has_shed {
            self.advance();
        }
        Ok(has_shed)
    }
}
