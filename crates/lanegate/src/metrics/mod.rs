//! Serves Prometheus metrics. Threads, memory and work are bounded whatever the clients do.

pub mod http;
mod text;

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use socket2::{Domain, SockRef, Socket, Type};

use self::http::Request;
use crate::accept::Limit;
use crate::gate::Gate;
use crate::status::Status;

const MAX_CONNECTIONS: Limit = Limit::CloseOldest(16);
/// How long a client may take to send its whole request, and to read the whole reply.
const REQUEST_TIME: Duration = Duration::from_secs(5);
const REPLY_TIME: Duration = Duration::from_secs(30);
/// A page is cached for `FRESH_TIME`, or for `WORK_SHARE` times as long as it took to make if that is longer.
const FRESH_TIME: Duration = Duration::from_secs(1);
const WORK_SHARE: u32 = 10;

/// The server stops listening when it is dropped.
pub struct Server {
    pub address: SocketAddr,
    pub listener: Arc<TcpListener>,
}

struct Pages {
    status: Box<dyn Fn() -> Result<Status> + Send + Sync>,
    /// The latest page, and the time until which it is fresh. The lock makes scrapes that come together share one page.
    latest: Mutex<Option<(Arc<str>, Instant)>>,
}

pub fn listen(address: SocketAddr) -> Result<TcpListener> {
    let listen = || {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        // The address may be the tunnel's, or a failover pair's, which the host may not have yet.
        socket.set_freebind_v4(true)?;
        socket.bind(&address.into())?;
        socket.listen(128).map(|()| socket.into())
    };
    let cure = "stop what uses that port, or choose another";
    listen().map_err(|error| anyhow!("cannot serve Metrics on {address}: {error}; {cure}"))
}

impl Server {
    /// `listener` listens on `address`.
    pub fn start(
        address: SocketAddr,
        listener: TcpListener,
        gate: Arc<Gate>,
        status: impl Fn() -> Result<Status> + Send + Sync + 'static,
    ) -> Result<Self> {
        listener.set_nonblocking(true)?;
        let server = Self { address, listener: Arc::new(listener) };
        let pages = Pages { status: Box::new(status), latest: Mutex::default() };
        let (sockets, accept) =
            ((server.listener.clone(), Vec::new()), |it: &Arc<TcpListener>| Ok(it.accept()?.0));
        let serve = move |stream: &Arc<TcpStream>, _permit| _ = pages.answer(stream);
        crate::accept::spawn("metrics", MAX_CONNECTIONS, gate, sockets, accept, serve)
            .context("cannot serve Metrics")?;
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = SockRef::from(&*self.listener).shutdown(Shutdown::Both);
    }
}

/// Calls `call` with the time left until `deadline`. Retries on EINTR, which `SA_RESTART` does not with a timeout.
fn before(deadline: Instant, mut call: impl FnMut(Duration) -> io::Result<usize>) -> io::Result<usize> {
    loop {
        match call(deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

fn read_request(mut stream: &TcpStream) -> io::Result<Request> {
    let (deadline, mut request, mut len) = (Instant::now() + REQUEST_TIME, vec![0; http::MAX_REQUEST_LEN], 0);
    loop {
        let read = before(deadline, |left| {
            stream.set_read_timeout(Some(left))?;
            stream.read(&mut request[len..])
        })?;
        len += read;
        match Request::parse(&request[..len]) {
            Some(parsed) => return Ok(parsed),
            None if read == 0 => return Ok(Request::Malformed),
            None => {}
        }
    }
}

impl Pages {
    fn page(&self) -> Option<Arc<str>> {
        let (mut latest, start) = (lanegate_packet::lock(&self.latest), Instant::now());
        if latest.as_ref().is_none_or(|(_, fresh_until)| start >= *fresh_until) {
            let page = text::page(&(self.status)().ok()?).into();
            *latest = Some((page, start + FRESH_TIME.max(start.elapsed() * WORK_SHARE)));
        }
        latest.as_ref().map(|(page, _)| page.clone())
    }

    fn answer(&self, mut stream: &TcpStream) -> io::Result<()> {
        let (head, body) = read_request(stream)?.reply(|| self.page());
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
