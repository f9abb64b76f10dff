//! Answers the requests of one connection.

use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;
use rustix::io::Errno;

use super::lines::Lines;
use super::request::Incoming;
use super::{Request, Task, get};
use crate::capture::Capture;
use crate::gateway::{SharedGateway, UpdateError};
use crate::resolve::Scopes;
use crate::status::Reporter;

/// A client may take this long over each part of a request or a reply. Between requests it may rest.
const STALL_TIME: Duration = Duration::from_secs(30);

/// The connection on which one of our own requests came.
pub struct Answer(UnixStream);

impl Answer {
    /// The task is done whether or not its client still listens.
    pub fn send_notes(&self, notes: &[String]) {
        let notes: String =
            notes.iter().flat_map(|note| note.lines()).map(|line| format!("note={line}\n")).collect();
        let _ = (&self.0).write_all(notes.as_bytes());
    }

    pub fn send(self, notes: &[String], outcome: Result<(), (Errno, String)>) {
        self.send_notes(notes);
        let (errno, error) =
            outcome.err().map_or((0, String::new()), |(errno, text)| (-errno.raw_os_error(), text));
        let error: String = error.lines().map(|line| format!("error={line}\n")).collect();
        let _ = write!(&self.0, "{error}errno={errno}\n\n");
    }

    fn tell<T>(self, outcome: Result<T>) -> Result<T> {
        self.send(&[], outcome.as_ref().map(drop).map_err(|error| (Errno::INVAL, format!("{error:#}"))));
        outcome
    }
}

impl From<OwnedFd> for Answer {
    fn from(connection: OwnedFd) -> Self {
        Self(connection.into())
    }
}

impl AsFd for Answer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub struct Control {
    pub gateway: SharedGateway,
    pub reporter: Reporter,
    pub scopes: Scopes,
    pub on_task: Box<dyn Fn(Task, Answer) + Send + Sync>,
}

impl Control {
    pub(super) fn converse(&self, stream: UnixStream) {
        let mut is_open = stream.set_write_timeout(Some(STALL_TIME)).is_ok();
        while is_open {
            is_open = self.answer_waiting(&stream).unwrap_or(false);
            crate::secrecy::wipe_stack();
        }
    }

    /// Waits for a request, and answers it and all that came with it. Returns whether more may follow. The buffers
    /// have held keys, so they go before the next wait.
    #[inline(never)]
    fn answer_waiting(&self, stream: &UnixStream) -> Result<bool> {
        let (mut lines, mut out) = (Lines::new(BufReader::new(stream)), BufWriter::new(stream));
        loop {
            stream.set_read_timeout(None)?;
            let Some(first) = lines.next()?.map(str::to_owned) else { return Ok(false) };
            stream.set_read_timeout(Some(STALL_TIME))?;
            let errno = match Incoming::read(&first, &mut lines, &self.scopes)? {
                Some(Incoming::Get) => self.get(&mut out)?,
                Some(Incoming::Set(update)) => update.and_then(|update| self.set(*update)),
                Some(Incoming::Own(request)) => return self.answer_own(request, stream).map(|()| false),
                None => return Ok(false),
            };
            write!(out, "errno={}\n\n", errno.err().map_or(0, |errno| -errno.raw_os_error()))?;
            out.flush()?;
            if lines.reader.buffer().is_empty() {
                return Ok(true);
            }
        }
    }

    fn answer_own(&self, request: Request, stream: &UnixStream) -> Result<()> {
        let answer = Answer(stream.try_clone()?);
        match request {
            Request::Task(task) => (self.on_task)(task, answer),
            Request::Status(peer) => {
                let (status, mut out) =
                    (answer.tell(self.reporter.status(peer.as_deref()))?, BufWriter::new(stream));
                serde_json::to_writer(&mut out, &status)?;
                out.flush()?;
            }
            Request::Capture(options) => {
                answer.tell(Capture::start(&self.gateway, options))?.stream(stream)?
            }
        }
        Ok(())
    }

    fn get(&self, out: &mut impl Write) -> io::Result<Result<(), Errno>> {
        let mut gateway = self.gateway.lock();
        // The news that the link is up may still be on its way. A failure to follow is logged when it comes.
        let _ = gateway.follow_link();
        let snapshot = gateway.snapshot();
        drop(gateway);
        snapshot.map_or(Ok(Err(Errno::IO)), |snapshot| get::write(&snapshot, out).map(Ok))
    }

    fn set(&self, update: crate::gateway::Update) -> Result<(), Errno> {
        let mut gateway = self.gateway.lock();
        let outcome =
            if gateway.follow_link().is_ok() { gateway.update(update) } else { gateway.update_stuck(update) };
        outcome.map_err(|error| {
            tracing::error!("{error:#}");
            match error {
                UpdateError::TooLarge => Errno::INVAL,
                UpdateError::Listen { .. } | UpdateError::ListenTcp { .. } | UpdateError::Mark { .. } => {
                    Errno::ADDRINUSE
                }
                UpdateError::Lost(_) => Errno::IO,
            }
        })
    }
}
