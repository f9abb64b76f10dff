//! The control thread, which keeps handshakes, timers and changes of configuration off the workers.

use std::io;
use std::sync::mpsc::{channel, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use lanegate_packet::tunnel::{ControlOutput, ControlPlane};
use lanegate_packet::{DropReason, Now, TunnelDrops, lock};

use crate::clock;
use crate::commands::{EngineCommand, WorkerParts};
use crate::counters::Counters;
use crate::flood::FloodDetector;
use crate::frame_sender::FrameSender;
use crate::plan::CONTROL_SENDER;
use crate::shared::Shared;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::{MAX_MESSAGES, Work};

const DEADLINES_PER_TURN: usize = 16;
/// A timeout stands still while the machine is suspended, so a longer one could miss a timer by much.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// While a worker has this many commands waiting, expendable messages such as cookie replies are dropped. The answers
/// to a full inbox must fit, because the worker may be waiting for a CPU, and a lost cookie costs a peer five seconds.
const MAX_BEFORE_EXPENDABLE: usize = MAX_MESSAGES;

/// Configures and queries a running engine. Dropping it stops all the engine's threads.
pub struct EngineHandle<C: ControlPlane> {
    pub(crate) shared: Arc<Shared<C>>,
    tunnel_drops: Mutex<TunnelDrops>,
}

impl<C: ControlPlane> EngineHandle<C> {
    pub(crate) fn spawn(control: C, shared: Arc<Shared<C>>) -> io::Result<Self> {
        let handle = Self { shared: shared.clone(), tunnel_drops: Mutex::default() };
        std::thread::Builder::new().name("control".into()).spawn(move || run(control, &shared))?;
        Ok(handle)
    }

    /// Runs `change` on the control thread. Each worker gets all the commands that result from it between two batches.
    pub fn call<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut C, Now, &mut Vec<EngineCommand<C::Data>>) -> T + Send + 'static,
    ) -> T {
        let (answer, answered) = sync_channel(1);
        self.shared.control_inbox.call(Box::new(move |control, now, commands| {
            let result = change(control, now, commands);
            let removed: Vec<_> = commands.iter().filter_map(EngineCommand::removed_tunnel).collect();
            let _ = answer.send((result, removed));
        }));
        let (result, removed) = answered.recv().expect("the control thread outlives its handle");
        removed.into_iter().for_each(|tunnel| lock(&self.tunnel_drops).forget(tunnel));
        result
    }

    /// Runs `visit` on each worker, between two batches. The results are in no particular order.
    pub fn on_workers<T: Send + 'static>(
        &self,
        visit: impl Fn(WorkerParts) -> T + Send + Sync + 'static,
    ) -> Vec<T> {
        let (answer, answers) = channel();
        let visit = Arc::new(move |parts: WorkerParts| drop(answer.send(visit(parts))));
        self.call(|_, _, commands| commands.push(EngineCommand::Visit(visit)));
        answers.into_iter().collect()
    }

    pub fn frame_sender(&self) -> FrameSender<C> {
        FrameSender(self.shared.clone())
    }

    /// How long each packet thread has been busy, in the order of `ThreadPlan::thread_names`.
    pub fn busy_times(&self) -> Vec<Duration> {
        self.shared.busy_times()
    }

    /// Waits until every worker has carried out all earlier commands, and returns the sum of their counters. The
    /// workers and the control thread also wipe their stacks.
    pub fn synchronize(&self) -> Counters {
        let (answer, answers) = channel();
        let of_control = self.call(|control, _, commands| {
            commands.push(EngineCommand::Report(answer));
            control.take_tunnel_drops()
        });
        let (mut total, mut tunnel_drops) = (Counters::default(), lock(&self.tunnel_drops));
        tunnel_drops.merge(of_control, clock::time());
        for (counters, of_worker) in answers {
            total.merge(&counters);
            tunnel_drops.merge(of_worker, clock::time());
        }
        total.drops.add(DropReason::ReplyQueueFull, self.shared.unsent_replies.load(Relaxed) as usize);
        total
    }

    /// Each tunnel's drops, as of the last [`EngineHandle::synchronize`].
    pub fn tunnel_drops(&self) -> MutexGuard<'_, TunnelDrops> {
        lock(&self.tunnel_drops)
    }
}

impl<C: ControlPlane> Drop for EngineHandle<C> {
    fn drop(&mut self) {
        self.shared.control_inbox.close();
    }
}

fn run<C: ControlPlane>(mut control: C, shared: &Shared<C>) {
    let mut work = Work::default();
    let mut flood = FloodDetector::default();
    let next_deadline =
        |control: &C| control.next_deadline().filter(|_| !shared.are_timers_paused.load(Relaxed));
    post(&mut control, Vec::new(), shared);
    while !work.is_closed {
        let timeout = next_deadline(&control).map_or(LONGEST_WAIT, |deadline| deadline.since(clock::time()));
        shared.control_inbox.collect(&mut work, timeout.min(LONGEST_WAIT));
        for call in work.calls.drain(..) {
            let mut commands = Vec::new();
            call(&mut control, clock::now(), &mut commands);
            crate::wipe_stack();
            post(&mut control, commands, shared);
        }
        let now = clock::now();
        let pause = flood.pause_after(work.messages.len(), now.time).filter(|_| work.has_emptied_inbox);
        work.events.drain(..).for_each(|event| control.on_event(now, event));
        work.messages.drain(..).for_each(|message| control.on_message(now, message, work.is_under_load));
        for _ in 0..DEADLINES_PER_TURN {
            if next_deadline(&control).is_some_and(|deadline| deadline <= now.time) {
                control.on_deadline(now);
            }
        }
        post(&mut control, Vec::new(), shared);
        if let Some(pause) = pause {
            std::thread::sleep(pause);
        }
    }
    shared.stop();
}

/// Posts `commands` and the control plane's outputs. Each worker gets all of its commands in one post.
fn post<C: ControlPlane>(control: &mut C, mut commands: Vec<EngineCommand<C::Data>>, shared: &Shared<C>) {
    commands.extend(std::mem::take(control.outputs()).into_iter().map(EngineCommand::Protocol));
    let deliver = |worker: usize, mut commands: Vec<EngineCommand<C::Data>>| {
        if !commands.is_empty() {
            shared.mailboxes[worker].commands.post(&mut commands, |command| match command {
                EngineCommand::Protocol(ControlOutput::Send { is_expendable: true, .. }) => {
                    MAX_BEFORE_EXPENDABLE
                }
                _ => usize::MAX,
            });
            shared.mailboxes[worker].doorbell.ring();
            shared.unsent_replies.fetch_add(commands.len() as u64, Relaxed);
        }
    };
    for worker in (CONTROL_SENDER + 1..shared.mailboxes.len()).rev() {
        deliver(worker, commands.iter_mut().filter_map(|command| command.split_for(worker)).collect());
    }
    // The worker that sends our handshakes comes last, so that the others are ready for the answers.
    deliver(CONTROL_SENDER, commands);
}
