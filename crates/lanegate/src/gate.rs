//! Holds back the clients of the control socket and of the metrics during an upgrade, so that each request is answered
//! whole by one supervisor.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use lanegate_packet::lock;

/// What a request may do. A gate that is closed for reading is closed for changes too.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Access {
    Read,
    Change,
}

#[derive(Default)]
struct State {
    closed_from: Option<Access>,
    /// By [`Access`], the requests that are being answered.
    in_progress: [usize; 2],
    /// The control socket's connections that are between two requests, and so can be handed over.
    idle: Vec<Arc<UnixStream>>,
}

#[derive(Default)]
pub struct Gate {
    state: Mutex<State>,
    changed: Condvar,
}

/// Counts one request as in progress, until it is dropped.
pub struct Permit(Arc<Gate>, Access);

impl Drop for Permit {
    fn drop(&mut self) {
        lock(&self.0.state).in_progress[self.1 as usize] -= 1;
        self.0.changed.notify_all();
    }
}

impl Gate {
    fn await_open(&self, access: Access) -> MutexGuard<'_, State> {
        let is_closed = |state: &mut State| state.closed_from.is_some_and(|closed| access >= closed);
        let mut state =
            self.changed.wait_while(lock(&self.state), is_closed).unwrap_or_else(PoisonError::into_inner);
        state.in_progress[access as usize] += 1;
        state
    }

    /// Waits until the gate is open for `access`.
    pub fn enter(self: &Arc<Self>, access: Access) -> Permit {
        drop(self.await_open(access));
        Permit(self.clone(), access)
    }

    /// Trades `last` for the permit of the connection's next request. `await_request` must read nothing, as the
    /// connection may go to another process meanwhile.
    pub fn enter_next(
        last: Permit,
        stream: &Arc<UnixStream>,
        await_request: impl FnOnce() -> Access,
    ) -> Permit {
        let gate = last.0.clone();
        lock(&gate.state).idle.push(stream.clone());
        drop(last);
        let access = await_request();
        gate.await_open(access).idle.retain(|other| !Arc::ptr_eq(other, stream));
        Permit(gate, access)
    }

    /// Holds back further requests of this kind. Returns whether those in progress have ended within `timeout`.
    pub fn close(&self, access: Access, timeout: Duration) -> bool {
        let mut state = lock(&self.state);
        state.closed_from = Some(access);
        let is_busy = |state: &mut State| state.in_progress[access as usize..].iter().any(|count| *count > 0);
        self.changed.wait_timeout_while(state, timeout, is_busy).is_ok_and(|(_, waited)| !waited.timed_out())
    }

    pub fn open(&self) {
        lock(&self.state).closed_from = None;
        self.changed.notify_all();
    }

    pub fn idle_connections(&self) -> Vec<Arc<UnixStream>> {
        lock(&self.state).idle.clone()
    }
}
