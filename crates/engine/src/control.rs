//! The control thread: handshakes, timers and changes of configuration, away from the packets.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::sync_channel;
use std::time::Duration;

use lanegate_packet::tunnel::ControlPlane;
use lanegate_packet::{Drops, Now};

use crate::clock;
use crate::inbox::{Inbox, Work};
use crate::orders::{Order, Orders};

const DEADLINES_PER_TURN: usize = 16;
/// Waiting does not count the time that the machine sleeps, so it must not be long.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// The operator's way into a running engine. Dropping it stops both threads.
pub struct Handle<C: ControlPlane> {
    inbox: Arc<Inbox<C>>,
}

impl<C: ControlPlane> Handle<C> {
    pub(crate) fn spawn(control: C, inbox: Arc<Inbox<C>>, orders: Arc<Orders<C::Data>>) -> io::Result<Self> {
        let handle = Self { inbox: inbox.clone() };
        std::thread::Builder::new().name("control".into()).spawn(move || run(control, &inbox, &orders))?;
        Ok(handle)
    }

    /// Runs `change` on the control thread. The packets see all that it does and orders at once.
    pub fn call<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut C, Now, &mut Vec<Order<C::Data>>) -> T + Send + 'static,
    ) -> T {
        let (answer, answered) = sync_channel(1);
        self.inbox
            .call(Box::new(move |control, now, orders| drop(answer.send(change(control, now, orders)))));
        answered.recv().expect("the control thread outlives its handle")
    }

    /// Waits until the packet thread has followed all earlier orders, and returns what it has dropped.
    pub fn settle(&self) -> Option<Drops> {
        let (answer, answered) = sync_channel(1);
        self.call(|_, _, orders| orders.push(Order::Report(answer)));
        answered.recv().ok()
    }
}

impl<C: ControlPlane> Drop for Handle<C> {
    fn drop(&mut self) {
        self.inbox.close();
    }
}

fn run<C: ControlPlane>(mut control: C, inbox: &Inbox<C>, orders: &Orders<C::Data>) {
    let (mut work, mut pending) = (Work::default(), Vec::new());
    let post = |control: &mut C, pending: &mut Vec<Order<C::Data>>| {
        pending.extend(std::mem::take(control.outputs()).into_iter().map(Order::Protocol));
        orders.post(pending);
    };
    post(&mut control, &mut pending);
    while !work.is_closed {
        let timeout = control.next_deadline().map_or(LONGEST_WAIT, |deadline| deadline.since(clock::time()));
        inbox.collect(&mut work, timeout.min(LONGEST_WAIT));
        for call in work.calls.drain(..) {
            call(&mut control, clock::now(), &mut pending);
            post(&mut control, &mut pending);
        }
        let now = clock::now();
        work.signals.drain(..).for_each(|signal| control.on_signal(now, signal));
        work.messages.drain(..).for_each(|message| control.on_message(now, message, work.is_crowded));
        for _ in 0..DEADLINES_PER_TURN {
            if control.next_deadline().is_some_and(|deadline| deadline <= now.time) {
                control.on_deadline(now);
            }
        }
        post(&mut control, &mut pending);
    }
    orders.post(&mut vec![Order::Stop]);
}
