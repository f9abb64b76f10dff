//! Serves a listening socket with one thread for each connection, so that a stalled client holds up no other.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{Shutdown, shutdown};

use crate::gate::{Access, Gate, Permit};

/// How many connections may be open, and which one is closed when another comes.
#[derive(Clone, Copy)]
pub enum Limit {
    /// For trusted clients, whose connections may rightly last long.
    CloseNewest(usize),
    /// For a socket that anyone can connect to. Idle connections then cannot keep a client out.
    CloseOldest(usize),
}

/// Accepts on a thread called `name`, until the listener is shut down. The listener must not block. The connections in
/// `inherited` are served first. Each comes to `serve` with a permit to read.
pub fn spawn<Listener: AsFd + Send + 'static, Stream: AsFd + Send + Sync + 'static>(
    name: &str,
    limit: Limit,
    gate: Arc<Gate>,
    (listener, mut inherited): (Listener, Vec<Stream>),
    accept: fn(&Listener) -> io::Result<Stream>,
    serve: impl Fn(&Arc<Stream>, Permit) + Send + Sync + 'static,
) -> io::Result<()> {
    let (serve, mut open) = (Arc::new(serve), VecDeque::<Weak<Stream>>::new());
    let run = move || {
        loop {
            // We wait in `poll` and not in `accept`, so that connections stay in the backlog while the gate is closed.
            if inherited.is_empty() {
                let _ = poll(&mut [PollFd::new(&listener, PollFlags::IN)], None);
            }
            let permit = gate.enter(Access::Read);
            let stream = match inherited.pop().map_or_else(|| accept(&listener), Ok) {
                Ok(stream) => Arc::new(stream),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                // We are probably out of descriptors.
                Err(_) => {
                    std::thread::sleep(Duration::from_millis(100));
                    continue;
                }
            };
            open.retain(|stream| stream.strong_count() > 0);
            match limit {
                Limit::CloseNewest(limit) if open.len() >= limit => continue,
                Limit::CloseOldest(limit) if open.len() >= limit => {
                    if let Some(oldest) = open.pop_front().and_then(|stream| stream.upgrade()) {
                        let _ = shutdown(&oldest, Shutdown::Both);
                    }
                    // A closed connection's thread may take a while to notice, and threads must be bounded too.
                    while Arc::strong_count(&serve) > 2 * limit {
                        std::thread::sleep(Duration::from_millis(1));
                    }
                }
                _ => {}
            }
            open.push_back(Arc::downgrade(&stream));
            let serve = serve.clone();
            let _ = std::thread::Builder::new().spawn(move || serve(&stream, permit));
        }
    };
    std::thread::Builder::new().name(name.into()).spawn(run).map(drop)
}
