//! Load shedding at a pipeline's entrance. A NIC whose receive queue is full drops handshakes, ARP and NDP like
//! anything else. So while the job ring is full, the entrance keeps reading, and drops data before routing it.

use std::io;
use std::time::Duration;

use lanegate_packet::tunnel::ControlPlane;
use lanegate_ports::MAX_UNDERLAY_DESCRIPTORS;

use super::Worker;
use crate::clock;
use crate::datapath::Input;
use crate::io::UDP;

/// While the entrance could be encrypting instead, shedding gets one part in this many of all threads' time.
const SHARE: u32 = 64;
/// The burst allowance of that budget: how far `shedding_paid_until` may be ahead of the clock.
const CREDIT: Duration = Duration::from_micros(500);

impl<C: ControlPlane> Worker<C> {
    /// Sheds load within the budget, then helps with the cipher or else sheds more. Returns whether there was work.
    pub fn handle_overload(&mut self) -> io::Result<bool> {
        let mut now = clock::time();
        while self.shedding_paid_until < now + CREDIT && !self.has_room() && self.shed()? {
            let start = std::mem::replace(&mut now, clock::time());
            let cost = now.since(start) * SHARE / self.plan().threads() as u32;
            // Charge at least twice the time spent, or with very many threads the budget would never run out.
            self.shedding_paid_until = self.shedding_paid_until.max(start) + cost.max(2 * now.since(start));
        }
        Ok(self.run_cipher_job() || (!self.has_room() && self.shed()?))
    }

    /// Reads one batch from each queue and UDP socket that is nearly full. Returns whether any was.
    fn shed(&mut self) -> io::Result<bool> {
        let mut has_shed = false;
        for queue in 0..self.datapath.io.queues.len() {
            if self.datapath.io.queues[queue].1.is_nearly_full() {
                self.datapath.forward(Input::OverloadedQueue(queue))?;
                has_shed = true;
            }
        }
        for descriptor in 0..MAX_UNDERLAY_DESCRIPTORS {
            let sockets = self.datapath.io.sockets[UDP].as_ref().filter(|_| self.roles.receives);
            if sockets.is_some_and(|sockets| sockets.is_nearly_full(descriptor)) {
                self.datapath.forward(Input::Socket { underlay: UDP, descriptor })?;
                has_shed = true;
            }
        }
        Ok(has_shed)
    }
}
