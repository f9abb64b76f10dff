//! Pauses the engine so that its state can be handed over. Packets then wait in the kernel's queues, and none is left
//! between the threads.

use std::time::{Duration, Instant};

use lanegate_packet::tunnel::ControlPlane;

use crate::commands::EngineCommand;
use crate::control::EngineHandle;
use crate::sync::atomic::Ordering::Relaxed;
use crate::worker::Mode;

/// Every queue in the engine is bounded, and empties in a fraction of this time.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// The engine has not drained in time, and runs on.
#[derive(Debug)]
pub struct StillBusy;

impl<C: ControlPlane> EngineHandle<C> {
    fn set_mode(&self, mode: Mode) {
        let shared = self.shared.clone();
        self.call(move |_, _, commands| {
            shared.are_timers_paused.store(mode != Mode::Running, Relaxed);
            commands.push(EngineCommand::Mode(mode));
        });
    }

    /// Call this before the packet threads are spawned. They then start paused.
    pub fn start_paused(&self) {
        self.set_mode(Mode::Paused);
        // A call returns before its commands are posted. The next one runs after that.
        self.call(|_, _, _| ());
    }

    /// From when this returns until [`Self::resume`], the engine reads nothing, sends nothing and takes no nonce.
    pub fn pause(&self) -> Result<(), StillBusy> {
        self.set_mode(Mode::Draining);
        // A packet may be on its way from one thread to another while we look. So the engine is empty only if we find
        // nothing twice in a row, and no worker has had work in between.
        let (deadline, mut last_when_empty) = (Instant::now() + DRAIN_TIMEOUT, None);
        loop {
            let is_control_idle = !self.shared.control_inbox.has_work_from_workers();
            let workers = self.on_workers(|worker| worker.progress);
            let is_empty = is_control_idle && !workers.iter().any(|it| it.holds_packets);
            let when_empty = is_empty.then(|| workers.iter().map(|it| it.work_done).sum::<u64>());
            if is_empty && std::mem::replace(&mut last_when_empty, when_empty) == when_empty {
                break;
            }
            if Instant::now() > deadline {
                self.resume();
                return Err(StillBusy);
            }
        }
        self.set_mode(Mode::Paused);
        self.synchronize();
        Ok(())
    }

    pub fn resume(&self) {
        self.set_mode(Mode::Running);
    }
}
