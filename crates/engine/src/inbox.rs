//! What waits for the control thread.

use std::collections::VecDeque;
use std::sync::PoisonError;
use std::time::Duration;

use lanegate_packet::Now;
use lanegate_packet::tunnel::{ControlPlane, DataPlane, Mail};

use crate::orders::Order;
use crate::sync::{Condvar, Mutex, lock};

/// Further messages are dropped.
pub const MAX_MESSAGES: usize = 4096;
const CROWDED_MESSAGES: usize = MAX_MESSAGES / 8;
/// Signals, timers and the operator get their turn after this many.
const MESSAGES_PER_TURN: usize = 16;

type Message<C> = <<C as ControlPlane>::Data as DataPlane>::Message;
type Signal<C> = <<C as ControlPlane>::Data as DataPlane>::Signal;
pub type Call<C> = Box<dyn FnOnce(&mut C, Now, &mut Vec<Order<<C as ControlPlane>::Data>>) + Send>;
pub type ControlInbox<C> = Inbox<Message<C>, Signal<C>, Call<C>>;

pub struct Work<Message, Signal, Call> {
    pub messages: VecDeque<Message>,
    pub signals: VecDeque<Signal>,
    pub calls: Vec<Call>,
    pub is_crowded: bool,
    /// This turn has left nothing behind.
    pub is_last: bool,
    pub is_closed: bool,
}

impl<Message, Signal, Call> Default for Work<Message, Signal, Call> {
    fn default() -> Self {
        Self {
            messages: VecDeque::new(),
            signals: VecDeque::new(),
            calls: Vec::new(),
            is_crowded: false,
            is_last: false,
            is_closed: false,
        }
    }
}

struct State<Message, Signal, Call> {
    work: Work<Message, Signal, Call>,
    /// Spares the sender a system call while the control thread is busy anyway.
    is_asleep: bool,
}

pub struct Inbox<Message, Signal, Call> {
    state: Mutex<State<Message, Signal, Call>>,
    arrival: Condvar,
}

impl<Message, Signal, Call> Default for Inbox<Message, Signal, Call> {
    fn default() -> Self {
        Self { state: Mutex::new(State { work: Work::default(), is_asleep: false }), arrival: Condvar::new() }
    }
}

impl<Message, Signal, Call> Inbox<Message, Signal, Call> {
    fn add<T>(&self, add: impl FnOnce(&mut Work<Message, Signal, Call>) -> T) -> T {
        let mut state = lock(&self.state);
        let result = add(&mut state.work);
        if std::mem::take(&mut state.is_asleep) {
            drop(state);
            self.arrival.notify_one();
        }
        result
    }

    /// Empties `mail`, and returns how many messages found no room.
    pub fn deliver(&self, mail: &mut Mail<Message, Signal>) -> usize {
        self.add(|work| {
            let (offered, room) = (mail.messages.len(), MAX_MESSAGES - work.messages.len());
            work.messages.extend(mail.messages.drain(..).take(room));
            work.signals.extend(mail.signals.drain(..));
            offered.saturating_sub(room)
        })
    }

    pub fn call(&self, call: Call) {
        self.add(|work| work.calls.push(call));
    }

    pub fn close(&self) {
        self.add(|work| work.is_closed = true);
    }

    /// Moves one turn's work into `turn`, after waiting for some for up to `timeout`.
    pub fn collect(&self, turn: &mut Work<Message, Signal, Call>, timeout: Duration) {
        let mut state = lock(&self.state);
        let Work { messages, signals, calls, is_closed, .. } = &state.work;
        if messages.is_empty() && signals.is_empty() && calls.is_empty() && !is_closed && !timeout.is_zero() {
            state.is_asleep = true;
            state = self.arrival.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner).0;
            state.is_asleep = false;
        }
        let work = &mut state.work;
        (turn.is_crowded, turn.is_closed) = (work.messages.len() >= CROWDED_MESSAGES, work.is_closed);
        turn.messages.extend(work.messages.drain(..work.messages.len().min(MESSAGES_PER_TURN)));
        // A signal may cost as much as a message, and answers to what it sends must not pile up behind many.
        turn.signals.extend(work.signals.drain(..work.signals.len().min(MESSAGES_PER_TURN)));
        turn.calls.append(&mut work.calls);
        turn.is_last = work.messages.is_empty() && work.signals.is_empty();
    }
}
