//! Serves Prometheus metrics. Threads, memory and work are bounded whatever the clients do.

pub mod http;
mod text;

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use socket2::{Domain, SockRef, Socket, Type};

use self::http::Wish;
use crate::status::Reporter;

/// Further connections are closed at once.
const MAX_CONNECTIONS: usize = 16;
/// For a whole request, and for a whole reply.
const REQUEST_TIME: Duration = Duration::from_secs(5);
const REPLY_TIME: Duration = Duration::from_secs(30);
/// A page is served again for this long, or for many times as long as it took to make.
const FRESH_TIME: Duration = Duration::from_secs(1);
const WORK_SHARE: u32 = 10;

/// It stops listening when it is dropped.
pub struct Server(Arc<TcpListener>);

struct Pages {
    reporter: Reporter,
    /// With the time until which it is fresh.
    latest: Mutex<Option<(Arc<str>, Instant)>>,
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    // The address may be the tunnel's, or a failover pair's, and come later.
    socket.set_freebind_v4(true)?;
    socket.bind(&address.into())?;
    socket.listen(128).map(|()| socket.into())
}

impl Server {
    pub fn start(address: SocketAddr, reporter: Reporter) -> Result<Self> {
        let context = || format!("cannot serve Metrics on {address}");
        let listener = Arc::new(listen(address).with_context(context)?);
        let (server, pages) =
            (Self(listener.clone()), Arc::new(Pages { reporter, latest: Mutex::default() }));
        let accept = move || {
            loop {
                match listener.accept() {
                    Ok((stream, _)) if Arc::strong_count(&pages) <= MAX_CONNECTIONS => {
                        let pages = pages.clone();
                        let _ = std::thread::Builder::new().spawn(move || pages.answer(stream));
                    }
                    Ok(_) => {}
                    // The listener has been shut down.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                    Err(_) => std::thread::sleep(Duration::from_millis(100)),
                }
            }
        };
        std::thread::Builder::new().name("metrics".into()).spawn(accept).with_context(context)?;
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = SockRef::from(&*self.0).shutdown(Shutdown::Both);
    }
}

/// Gives `call` the time that is left. The kernel restarts no call on a socket with a timeout after a signal, so we do.
fn before(deadline: Instant, mut call: impl FnMut(Duration) -> io::Result<usize>) -> io::Result<usize> {
    loop {
        match call(deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

fn read_wish(mut stream: &TcpStream) -> io::Result<Wish> {
    let (deadline, mut request, mut len) = (Instant::now() + REQUEST_TIME, vec![0; http::MAX_REQUEST_LEN], 0);
    loop {
        let read = before(deadline, |left| {
            stream.set_read_timeout(Some(left))?;
            stream.read(&mut request[len..])
        })?;
        len += read;
        match Wish::parse(&request[..len]) {
            Some(wish) => return Ok(wish),
            None if read == 0 => return Ok(Wish::Malformed),
            None => {}
        }
    }
}

impl Pages {
    fn page(&self) -> Option<Arc<str>> {
        let (mut latest, start) =
            (self.latest.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        if latest.as_ref().is_none_or(|(_, fresh_until)| start >= *fresh_until) {
            let page = text::page(&self.reporter.status(None).ok()?).into();
            *latest = Some((page, start + FRESH_TIME.max(start.elapsed() * WORK_SHARE)));
        }
        latest.as_ref().map(|(page, _)| page.clone())
    }

    fn answer(&self, mut stream: TcpStream) -> io::Result<()> {
        let (head, body) = read_wish(&stream)?.reply(|| self.page());
        let deadline = Instant::now() + REPLY_TIME;
        for mut rest in [head.as_bytes(), body.as_bytes()] {
            while !rest.is_empty() {
                let written = before(deadline, |left| {
                    stream.set_write_timeout(Some(left))?;
                    stream.write(rest)
                })?;
                rest = &rest[written..];
            }
        }
        Ok(())
    }
}
