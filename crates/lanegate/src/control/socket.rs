//! The control socket's listener and its file.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use rustix::fs::Mode;

use crate::accept::Limit;
use crate::folder_lock::FolderLock;
use crate::gate::{Gate, Permit};
use crate::link_name::{LinkName, RUN_FOLDER};

const MAX_CONNECTIONS: Limit = Limit::CloseNewest(256);

/// Removes its file when dropped.
pub struct ControlSocket {
    pub listener: UnixListener,
    path: PathBuf,
    /// That of our file. `None` if we have none.
    pub inode: Option<u64>,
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
        let _lock = FolderLock::around(&path).with_context(context)?;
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

    /// For the listener of another supervisor, whose file we must not remove yet.
    pub fn without_file(listener: UnixListener, name: &LinkName) -> Self {
        Self { listener, inode: None, path: name.socket_path() }
    }

    pub fn file_name(&self) -> Vec<u8> {
        self.path.file_name().unwrap_or_default().as_encoded_bytes().to_vec()
    }

    /// Whether our file was there and no longer is.
    pub fn is_deleted(&self) -> bool {
        self.inode.is_some() && inode(&self.path) != self.inode
    }

    /// `inherited` are connections that the supervisor before us has accepted.
    pub fn serve(
        &self,
        gate: Arc<Gate>,
        inherited: Vec<UnixStream>,
        serve_client: impl Fn(&Arc<UnixStream>, Permit) + Send + Sync + 'static,
    ) -> Result<()> {
        self.listener.set_nonblocking(true)?;
        let (sockets, accept) =
            ((self.listener.try_clone()?, inherited), |it: &UnixListener| Ok(it.accept()?.0));
        Ok(crate::accept::spawn("socket", MAX_CONNECTIONS, gate, sockets, accept, serve_client)?)
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        if self.inode.is_some() && !self.is_deleted() {
            let _ = fs::remove_file(&self.path);
        }
    }
}
