//! What waits for the control thread.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use lanegate_packet::Now;
use lanegate_packet::tunnel::{ControlPlane, DataPlane, Mail};

use crate::orders::Order;

/// Further messages are dropped.
const MAX_MESSAGES: usize = 4096;
const CROWDED_MESSAGES: usize = MAX_MESSAGES / 8;
/// Signals, timers and the operator get their turn after this many.
const MESSAGES_PER_TURN: usize = 16;

type Message<C> = <<C as ControlPlane>::Data as DataPlane>::Message;
type Signal<C> = <<C as ControlPlane>::Data as DataPlane>::Signal;
pub type Call<C> = Box<dyn FnOnce(&mut C, Now, &mut Vec<Order<<C as ControlPlane>::Data>>) + Send>;

pub struct Work<C: ControlPlane> {
    pub messages: VecDeque<Message<C>>,
    pub signals: VecDeque<Signal<C>>,
    pub calls: Vec<Call<C>>,
    pub is_crowded: bool,
    pub is_closed: bool,
}

impl<C: ControlPlane> Default for Work<C> {
    fn default() -> Self {
        Self {
            messages: VecDeque::new(),
            signals: VecDeque::new(),
            calls: Vec::new(),
            is_crowded: false,
            is_closed: false,
        }
    }
}

struct State<C: ControlPlane> {
    work: Work<C>,
    /// Spares the sender a system call while the control thread is busy anyway.
    is_asleep: bool,
}

pub struct Inbox<C: ControlPlane> {
    state: Mutex<State<C>>,
    arrival: Condvar,
}

impl<C: ControlPlane> Default for Inbox<C> {
    fn default() -> Self {
        Self { state: Mutex::new(State { work: Work::default(), is_asleep: false }), arrival: Condvar::new() }
    }
}

impl<C: ControlPlane> Inbox<C> {
    fn lock(&self) -> MutexGuard<'_, State<C>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add<T>(&self, add: impl FnOnce(&mut Work<C>) -> T) -> T {
        let mut state = self.lock();
        let result = add(&mut state.work);
        if std::mem::take(&mut state.is_asleep) {
            drop(state);
            self.arrival.notify_one();
        }
        result
    }

    /// Empties `mail`, and returns how many messages found no room.
    pub fn deliver(&self, mail: &mut Mail<Message<C>, Signal<C>>) -> usize {
        self.add(|work| {
            let (offered, room) = (mail.messages.len(), MAX_MESSAGES - work.messages.len());
            work.messages.extend(mail.messages.drain(..).take(room));
            work.signals.extend(mail.signals.drain(..));
            offered.saturating_sub(room)
        })
    }

    pub fn call(&self, call: Call<C>) {
        self.add(|work| work.calls.push(call));
    }

    pub fn close(&self) {
        self.add(|work| work.is_closed = true);
    }

    /// Moves one turn's work into `turn`, after waiting for some for up to `timeout`.
    pub fn collect(&self, turn: &mut Work<C>, timeout: Duration) {
        let mut state = self.lock();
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
    }
}
