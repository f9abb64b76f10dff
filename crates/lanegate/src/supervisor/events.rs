//! How other threads reach the supervisor, and how it waits.
//!
//! [`Event`]s are handled one at a time. A call through a [`Handle`] is also served in the middle of an event, whenever
//! the supervisor waits for something slow: a hook may itself run `wg` or `lanegate status` on this gateway.

use std::collections::VecDeque;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use rustix::process::Signal;

use super::Supervisor;
use super::watch::SignalThread;
use crate::control::{Responder, Task};
use crate::resolve::Lookups;

/// How often the packet process is asked which peers have changed. That query is also the watchdog.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
pub const STOPPING: &str = "the gateway is stopping, restarting or being upgraded; try again";

pub enum Event {
    /// SIGINT or SIGTERM.
    Terminate,
    Hangup,
    Task(Task, Responder),
    Resolved(Lookups),
    PacketProcessEnded,
    HostChanged,
}

enum Message {
    Event(Event),
    Call(Box<dyn FnOnce(&mut Supervisor) + Send>),
    /// The work of [`Supervisor::wait_for`] has ended.
    WorkDone,
}

#[derive(Clone)]
pub struct Handle(Sender<Message>);

impl Handle {
    /// Returns false if the supervisor is gone.
    pub fn send(&self, event: Event) -> bool {
        self.0.send(Message::Event(event)).is_ok()
    }

    /// Runs `call` on the supervisor's thread and returns its result. `call` must not use [`Supervisor::wait_for`].
    pub(super) fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Supervisor) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, replied) = mpsc::sync_channel(1);
        let _ = self.0.send(Message::Call(Box::new(move |supervisor| drop(reply.send(call(supervisor))))));
        replied.recv().ok().context("the gateway is stopping")?
    }
}

pub struct Inbox {
    pub handle: Handle,
    /// Set by SIGINT and SIGTERM. A restart checks it once the supervisor has stopped reading events.
    pub must_stop: Arc<AtomicBool>,
    pub signal_thread: Option<SignalThread>,
    messages: Receiver<Message>,
    /// Events that have arrived and wait for their turn.
    events: VecDeque<Event>,
    next_poll: Instant,
    /// The socket of [`Supervisor::wait_unless_stopped`].
    awaited: Option<UnixStream>,
}

impl Inbox {
    pub fn new() -> Self {
        let (sender, messages) = mpsc::channel();
        let next_poll = Instant::now() + POLL_INTERVAL;
        Self {
            handle: Handle(sender),
            must_stop: Arc::default(),
            signal_thread: None,
            messages,
            events: VecDeque::new(),
            next_poll,
            awaited: None,
        }
    }

    /// Makes every call fail at once from now on, refuses the tasks that wait, and returns the signals that do.
    /// [`Supervisor::wait_for`] must not be used after this.
    pub fn close(&mut self) -> Vec<Signal> {
        self.signal_thread.take().into_iter().for_each(SignalThread::finish);
        let messages = std::mem::replace(&mut self.messages, mpsc::channel().1);
        let unread = messages
            .try_iter()
            .filter_map(|it| if let Message::Event(event) = it { Some(event) } else { None });
        let mut signals = Vec::new();
        for event in self.events.drain(..).chain(unread) {
            match event {
                Event::Task(_, client) => client.refuse(Errno::INTR, STOPPING),
                Event::Hangup => signals.push(Signal::HUP),
                Event::Terminate => signals.push(Signal::TERM),
                Event::Resolved(_) | Event::PacketProcessEnded | Event::HostChanged => {}
            }
        }
        signals
    }
}

impl Supervisor {
    /// Serves calls until there is an event, and returns it. Returns `None` if `deadline` comes first.
    pub(super) fn next_event(&mut self, deadline: Option<Instant>) -> Option<Event> {
        while self.inbox.events.is_empty() && deadline.is_none_or(|it| Instant::now() < it) {
            self.receive(deadline);
        }
        self.inbox.events.pop_front()
    }

    /// Runs slow `work` on another thread, and meanwhile serves calls, which may change the gateway's state. If no
    /// thread can be started, `work` runs on this one, as the gateway must still be able to reload and to stop.
    pub(super) fn wait_for<T: Send>(&mut self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let Handle(sender) = self.inbox.handle.clone();
        let mut work = Some(work);
        let mut run = || work.take().context("the work has run already")?();
        let outcome = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, || {
                let outcome = catch_unwind(AssertUnwindSafe(&mut run));
                // The work may have read keys, and the C library keeps a thread's stack for the next thread.
                lanegate_dataplane::secrecy::wipe_stack();
                let _ = sender.send(Message::WorkDone);
                outcome
            });
            while thread.is_ok() && !self.receive(None) {}
            thread.map(|thread| thread.join().flatten().unwrap_or_else(|panic| resume_unwind(panic)))
        });
        outcome.unwrap_or_else(|_| run())
    }

    /// As [`Self::wait_for`], for `work` that waits on `socket`. SIGINT and SIGTERM shut that down.
    pub(super) fn wait_unless_stopped<T: Send>(
        &mut self,
        socket: UnixStream,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        const STOPPED: &str = "SIGINT or SIGTERM has arrived";
        ensure!(!self.inbox.must_stop.load(Ordering::SeqCst), STOPPED);
        self.inbox.awaited = Some(socket);
        let outcome = self.wait_for(work);
        self.inbox.awaited = None;
        ensure!(!self.inbox.must_stop.load(Ordering::SeqCst), STOPPED);
        outcome
    }

    /// Serves calls until one of them has made `is_done` true, or until `deadline`.
    pub(super) fn serve_calls_until(&mut self, deadline: Instant, is_done: impl Fn(&Self) -> bool) {
        while !is_done(self) && Instant::now() < deadline {
            self.receive(Some(deadline));
        }
    }

    /// Takes at most one message, and returns whether it was [`Message::WorkDone`].
    fn receive(&mut self, deadline: Option<Instant>) -> bool {
        if Instant::now() >= self.inbox.next_poll {
            self.poll_packet_process();
            self.poll_routing();
            self.poll_ipsec();
            self.inbox.next_poll = Instant::now() + POLL_INTERVAL;
        }
        let until = [deadline, self.expire_peers(), self.announce(), self.audit_mappings_if_due()]
            .into_iter()
            .flatten()
            .fold(self.inbox.next_poll, Instant::min);
        match self.inbox.messages.recv_timeout(until.saturating_duration_since(Instant::now())) {
            Ok(Message::WorkDone) => return true,
            Ok(Message::Event(event)) => {
                if let (Event::Terminate, Some(socket)) = (&event, &self.inbox.awaited) {
                    let _ = socket.shutdown(Shutdown::Both);
                }
                self.inbox.events.push_back(event);
            }
            Ok(Message::Call(call)) => {
                call(self);
                lanegate_dataplane::secrecy::wipe_stack();
            }
            Err(_) => {}
        }
        false
    }

    pub(super) fn poll_packet_process(&mut self) {
        // If the packet process has ended, an event says so.
        let Ok((changed, unknown_senders)) = self.packet_process.peer_events() else { return };
        self.log_events(&changed, &unknown_senders);
        self.audit_connections(&changed);
        if self.saved_state.is_due(&changed)
            && let Some(write) = self.prepare_saved_state()
        {
            self.saved_state.write_in_background(write);
        }
    }
}
