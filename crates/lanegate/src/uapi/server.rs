//! Serves the control socket, with one thread for each connection, so that a stalled client holds up no other.

use std::fs::{self, DirBuilder};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use lanegate_wireguard::PublicKey;
use rustix::fs::Mode;
use rustix::io::Errno;

use super::lines::Lines;
use super::{get, set};
use crate::gateway::{SharedGateway, UpdateError};
use crate::link_name::{LinkName, RUN_FOLDER};
use crate::resolve::Scopes;

/// Further connections are closed at once.
const MAX_CONNECTIONS: usize = 256;
/// A client may take this long over each part of a request or a reply. Between requests it may rest.
const STALL_TIME: Duration = Duration::from_secs(30);

/// A request that concerns the file or the host.
pub enum Task {
    Down,
    Reload,
    /// Reload one peer only, if this is the gateway's file.
    ReloadPeer(PublicKey, PathBuf),
}

/// The connection on which a [`Task`] came.
pub struct Answer(UnixStream);

impl Answer {
    pub fn send(self, notes: &[String], outcome: Result<(), (Errno, String)>) {
        let (errno, error) =
            outcome.err().map_or((0, String::new()), |(errno, text)| (-errno.raw_os_error(), text));
        let notes = notes.iter().flat_map(|note| note.lines()).map(|line| format!("note={line}\n"));
        let text: String = notes.chain(error.lines().map(|line| format!("error={line}\n"))).collect();
        // The task is done whether or not its client still listens.
        let _ = write!(&self.0, "{text}errno={errno}\n\n");
    }
}

pub struct Control {
    pub gateway: SharedGateway,
    pub scopes: Scopes,
    pub on_task: Box<dyn Fn(Task, Answer) + Send + Sync>,
}

/// Removes its file when dropped.
pub struct ControlSocket {
    listener: UnixListener,
    path: PathBuf,
    inode: Option<u64>,
}

fn inode(path: &Path) -> Option<u64> {
    path.symlink_metadata().ok().map(|metadata| metadata.ino())
}

impl ControlSocket {
    /// Call it before any thread starts: it changes the umask for a moment.
    pub fn bind(name: &LinkName) -> Result<Self> {
        let path = name.socket_path();
        let context = || format!("cannot create {}; Lanegate must run as root", path.display());
        DirBuilder::new().recursive(true).mode(0o755).create(RUN_FOLDER).with_context(context)?;
        // Two starts at once must not both find the socket dead.
        let _lock = crate::config::edit::lock_folder(&path)?;
        match UnixStream::connect(&path) {
            Ok(_) => bail!("{name} is running already; `lanegate down {name}` stops it"),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(_) => fs::remove_file(&path).with_context(context)?,
        }
        // `wg` removes a socket that does not listen yet, so ours gets its name only once it does.
        let draft = path.with_extension("sock.new");
        let _ = fs::remove_file(&draft);
        let umask = rustix::process::umask(Mode::XUSR | Mode::RWXG | Mode::RWXO);
        let listener = UnixListener::bind(&draft);
        rustix::process::umask(umask);
        let listener = listener.and_then(|listener| fs::rename(&draft, &path).map(|()| listener));
        Ok(Self::new(listener.with_context(context)?, name))
    }

    pub fn new(listener: UnixListener, name: &LinkName) -> Self {
        Self { listener, inode: inode(&name.socket_path()), path: name.socket_path() }
    }

    pub fn file_name(&self) -> Vec<u8> {
        self.path.file_name().unwrap_or_default().as_encoded_bytes().to_vec()
    }

    /// Whether our file was there and no longer is.
    pub fn is_deleted(&self) -> bool {
        self.inode.is_some() && inode(&self.path) != self.inode
    }

    pub fn serve(&self, control: Control) -> Result<()> {
        let (listener, control) = (self.listener.try_clone()?, Arc::new(control));
        listener.set_nonblocking(false)?;
        std::thread::Builder::new().name("socket".into()).spawn(move || {
            for stream in listener.incoming() {
                match stream {
                    Ok(stream) if Arc::strong_count(&control) <= MAX_CONNECTIONS => {
                        let control = control.clone();
                        let _ = std::thread::Builder::new().spawn(move || control.converse(stream));
                    }
                    Ok(_) => {}
                    // Out of descriptors, probably.
                    Err(_) => std::thread::sleep(Duration::from_millis(100)),
                }
            }
        })?;
        Ok(())
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        if self.inode.is_some() && !self.is_deleted() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Control {
    fn converse(&self, stream: UnixStream) -> io::Result<()> {
        stream.set_write_timeout(Some(STALL_TIME))?;
        let (mut lines, mut out) = (Lines::new(BufReader::new(&stream)), BufWriter::new(&stream));
        loop {
            stream.set_read_timeout(None)?;
            let Some(request) = lines.next()?.map(str::to_owned) else { return Ok(()) };
            stream.set_read_timeout(Some(STALL_TIME))?;
            let errno = match request.as_str() {
                "get=1" if lines.next()?.is_none() => self.get(&mut out)?,
                "set=1" => set::read(&mut lines, &self.scopes)?.and_then(|update| self.set(update)),
                _ => {
                    if let Some(task) = read_task(&request, &mut lines)? {
                        (self.on_task)(task, Answer(stream.try_clone()?));
                    }
                    return Ok(());
                }
            };
            write!(out, "errno={}\n\n", errno.err().map_or(0, |errno| -errno.raw_os_error()))?;
            out.flush()?;
        }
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

fn read_task(request: &str, lines: &mut Lines<impl io::BufRead>) -> io::Result<Option<Task>> {
    let mut value = |key: &str| {
        Ok::<_, io::Error>(lines.next()?.and_then(|line| hex::decode(line.strip_prefix(key)?).ok()))
    };
    let task = match request {
        "down=1" => Some(Task::Down),
        "reload=1" => Some(Task::Reload),
        "reload_peer=1" => value("public_key=")?.zip(value("file=")?).and_then(|(key, file)| {
            Some(Task::ReloadPeer(PublicKey(key.try_into().ok()?), std::ffi::OsString::from_vec(file).into()))
        }),
        _ => None,
    };
    Ok(if task.is_some() && lines.next()?.is_none() { task } else { None })
}
