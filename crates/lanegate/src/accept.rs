//! Serves a listening socket with one thread for each connection, so that a stalled client holds up no other.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::net::{Shutdown, shutdown};

/// How many connections may be open, and which one is closed when another comes.
#[derive(Clone, Copy)]
pub enum Limit {
    /// For trusted clients, whose connections may rightly last long.
    CloseNewest(usize),
    /// For a socket that anyone can connect to. Idle connections then cannot keep a client out.
    CloseOldest(usize),
}

/// Accepts on a thread called `name`, until the listener is shut down.
pub fn spawn<Stream: AsFd + Send + Sync + 'static>(
    name: &str,
    limit: Limit,
    accept: impl Fn() -> io::Result<Stream> + Send + 'static,
    serve: impl Fn(&Stream) + Send + Sync + 'static,
) -> io::Result<()> {
    let (serve, mut open) = (Arc::new(serve), VecDeque::<Weak<Stream>>::new());
    let run = move || {
        loop {
            let stream = match accept() {
                Ok(stream) => Arc::new(stream),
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
            let _ = std::thread::Builder::new().spawn(move || serve(&stream));
        }
    };
    std::thread::Builder::new().name(name.into()).spawn(run).map(drop)
}
