//! The control thread's queue: handshake messages and events from the workers, and calls from the engine's handle.

use std::collections::VecDeque;
use std::sync::PoisonError;
use std::time::Duration;

use lanegate_packet::tunnel::Punted;

use super::{Condvar, Mutex, lock};

/// The most messages that may wait. Further ones are dropped.
pub const MAX_MESSAGES: usize = 4096;
/// From this many waiting messages on, the protocol is told that it is under load.
const UNDER_LOAD_MESSAGES: usize = MAX_MESSAGES / 8;
/// After this many messages, the events, timers and calls get their turn.
const MESSAGES_PER_TURN: usize = 16;
/// How many events the control thread takes at a time. An event costs far less than a handshake message, and taking
/// many keeps an urgent event from waiting long behind those of all peers.
const EVENTS_PER_TURN: usize = 8192;

pub struct Work<Message, Event, Call> {
    pub messages: VecDeque<Message>,
    pub events: VecDeque<Event>,
    pub calls: Vec<Call>,
    pub is_under_load: bool,
    pub has_emptied_inbox: bool,
    pub is_closed: bool,
}

impl<Message, Event, Call> Default for Work<Message, Event, Call> {
    fn default() -> Self {
        Self {
            messages: VecDeque::new(),
            events: VecDeque::new(),
            calls: Vec::new(),
            is_under_load: false,
            has_emptied_inbox: false,
            is_closed: false,
        }
    }
}

struct State<Message, Event, Call> {
    work: Work<Message, Event, Call>,
    /// Set while the control thread waits. At other times a sender skips the system call that would wake it.
    is_asleep: bool,
}

pub struct Inbox<Message, Event, Call> {
    state: Mutex<State<Message, Event, Call>>,
    arrival: Condvar,
}

impl<Message, Event, Call> Default for Inbox<Message, Event, Call> {
    fn default() -> Self {
        Self { state: Mutex::new(State { work: Work::default(), is_asleep: false }), arrival: Condvar::new() }
    }
}

impl<Message, Event, Call> Inbox<Message, Event, Call> {
    fn add<T>(&self, add: impl FnOnce(&mut Work<Message, Event, Call>) -> T) -> T {
        let mut state = lock(&self.state);
        let result = add(&mut state.work);
        if std::mem::take(&mut state.is_asleep) {
            drop(state);
            self.arrival.notify_one();
        }
        result
    }

    /// Empties `punted`, and returns how many messages found no room.
    pub fn deliver(&self, punted: &mut Punted<Message, Event>) -> usize {
        self.add(|work| {
            let (offered, room) = (punted.messages.len(), MAX_MESSAGES - work.messages.len());
            work.messages.extend(punted.messages.drain(..).take(room));
            work.events.extend(punted.events.drain(..));
            offered.saturating_sub(room)
        })
    }

    pub fn call(&self, call: Call) {
        self.add(|work| work.calls.push(call));
    }

    pub fn has_work_from_workers(&self) -> bool {
        let work = &lock(&self.state).work;
        !work.messages.is_empty() || !work.events.is_empty()
    }

    pub fn close(&self) {
        self.add(|work| work.is_closed = true);
    }

    /// Moves the work for one iteration of the control loop into `turn`. If there is none, waits for up to `timeout`.
    pub fn collect(&self, turn: &mut Work<Message, Event, Call>, timeout: Duration) {
        let mut state = lock(&self.state);
        let Work { messages, events, calls, is_closed, .. } = &state.work;
        if messages.is_empty() && events.is_empty() && calls.is_empty() && !is_closed && !timeout.is_zero() {
            state.is_asleep = true;
            state = self.arrival.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner).0;
            state.is_asleep = false;
        }
        let work = &mut state.work;
        (turn.is_under_load, turn.is_closed) = (work.messages.len() >= UNDER_LOAD_MESSAGES, work.is_closed);
        turn.messages.extend(work.messages.drain(..work.messages.len().min(MESSAGES_PER_TURN)));
        turn.events.extend(work.events.drain(..work.events.len().min(EVENTS_PER_TURN)));
        turn.calls.append(&mut work.calls);
        turn.has_emptied_inbox = work.messages.is_empty() && work.events.is_empty();
    }
}
