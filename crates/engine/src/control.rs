//! The control thread: handshakes, timers and changes of configuration, away from the packets.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{channel, sync_channel};
use std::time::Duration;

use lanegate_packet::Now;
use lanegate_packet::tunnel::ControlPlane;

use crate::clock;
use crate::counters::Counters;
use crate::gather::Gatherer;
use crate::inbox::Work;
use crate::orders::{self, EngineCommand};
use crate::sync::atomic::Ordering;
use crate::team::Team;

const DEADLINES_PER_TURN: usize = 16;
/// Waiting does not count the time that the machine sleeps, so it must not be long.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// The operator's way into a running engine. Dropping it stops all its threads.
pub struct EngineHandle<C: ControlPlane> {
    team: Arc<Team<C>>,
}

impl<C: ControlPlane> EngineHandle<C> {
    pub(crate) fn spawn(control: C, team: Arc<Team<C>>) -> io::Result<Self> {
        let handle = Self { team: team.clone() };
        std::thread::Builder::new().name("control".into()).spawn(move || run(control, &team))?;
        Ok(handle)
    }

    /// Runs `change` on the control thread. Each lane sees all that it does and orders at once.
    pub fn call<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut C, Now, &mut Vec<EngineCommand<C::Data>>) -> T + Send + 'static,
    ) -> T {
        let (answer, answered) = sync_channel(1);
        self.team
            .inbox
            .call(Box::new(move |control, now, orders| drop(answer.send(change(control, now, orders)))));
        answered.recv().expect("the control thread outlives its handle")
    }

    /// How long each packet thread has had work for, in the order in which they are spawned.
    pub fn busy_times(&self) -> Vec<Duration> {
        self.team.busy_times()
    }

    /// Waits until every lane has followed all earlier orders, and returns what they have counted. The lanes and
    /// the control thread also wipe their stacks then.
    pub fn synchronize(&self) -> Counters {
        let (answer, answers) = channel();
        self.call(|_, _, orders| orders.push(EngineCommand::Report(answer)));
        let mut total = Counters::default();
        answers.iter().for_each(|counters| total.merge(&counters));
        total
    }
}

impl<C: ControlPlane> Drop for EngineHandle<C> {
    fn drop(&mut self) {
        self.team.inbox.close();
    }
}

fn run<C: ControlPlane>(mut control: C, team: &Team<C>) {
    let (mut work, mut pending, mut gatherer) = (Work::default(), Vec::new(), Gatherer::default());
    let post = |control: &mut C, pending: &mut Vec<EngineCommand<C::Data>>| {
        pending.extend(std::mem::take(control.outputs()).into_iter().map(EngineCommand::Protocol));
        orders::post(pending, &team.desks);
    };
    post(&mut control, &mut pending);
    while !work.is_closed {
        let timeout = control.next_deadline().map_or(LONGEST_WAIT, |deadline| deadline.since(clock::time()));
        team.inbox.collect(&mut work, timeout.min(LONGEST_WAIT));
        for call in work.calls.drain(..) {
            call(&mut control, clock::now(), &mut pending);
            crate::wipe_stack();
            post(&mut control, &mut pending);
        }
        let now = clock::now();
        let pause = gatherer.pause_after(work.messages.len(), now.time).filter(|_| work.is_last);
        work.events.drain(..).for_each(|event| control.on_event(now, event));
        work.messages.drain(..).for_each(|message| control.on_message(now, message, work.is_crowded));
        for _ in 0..DEADLINES_PER_TURN {
            if control.next_deadline().is_some_and(|deadline| deadline <= now.time) {
                control.on_deadline(now);
            }
        }
        post(&mut control, &mut pending);
        if let Some(pause) = pause {
            std::thread::sleep(pause);
        }
    }
    team.is_stopped.store(true, Ordering::Relaxed);
    for bell in team.desks.iter().map(|desk| &desk.bell).chain(&team.worker_bells) {
        bell.ring();
    }
}
