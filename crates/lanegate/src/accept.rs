//! Serves a listening socket with one thread for each connection, so that a stalled client holds up no other.

use std::io;
use std::sync::Arc;
use std::time::Duration;

/// Accepts on a thread called `name`, until the listener is shut down. Connections beyond `limit` are closed at once.
pub fn spawn<Stream: Send + 'static>(
    name: &str,
    limit: usize,
    accept: impl Fn() -> io::Result<Stream> + Send + 'static,
    serve: impl Fn(Stream) + Send + Sync + 'static,
) -> io::Result<()> {
    let serve = Arc::new(serve);
    let run = move || {
        loop {
            match accept().map(|stream| (stream, serve.clone())) {
                Ok((stream, serve)) if Arc::strong_count(&serve) <= limit + 1 => {
                    let _ = std::thread::Builder::new().spawn(move || serve(stream));
                }
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                // We are probably out of descriptors.
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
        }
    };
    std::thread::Builder::new().name(name.into()).spawn(run).map(drop)
}
