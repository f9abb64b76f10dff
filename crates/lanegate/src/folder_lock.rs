//! Lets one Lanegate process at a time change the files of a folder.
//!
//! Whoever can open a file can lock it, and every user can open most folders. So the lock is on a file that only its
//! owner may open. The file exists only while it is locked.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};

use crate::replace_file::is_mount_point;

const FILE_NAME: &str = ".lanegate.lock";

/// The lock is held until this is dropped.
pub struct FolderLock {
    _file: Option<File>,
    /// The file to remove afterwards.
    path: Option<PathBuf>,
}

impl FolderLock {
    /// Waits for the lock of the folder that holds `path`. A file that is a mount point is its own lock: it is never
    /// replaced, and others may see it in another folder.
    pub fn around(path: &Path) -> Result<Self> {
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        if is_mount_point(&path) {
            let file = File::open(&path).and_then(|file| file.lock().map(|()| file));
            return Ok(Self {
                _file: Some(file.with_context(|| format!("cannot lock {}", path.display()))?),
                path: None,
            });
        }
        let folder = path.parent().unwrap_or(&path);
        Self::named(&folder.join(FILE_NAME))
            .with_context(|| format!("cannot lock the folder {}", folder.display()))
    }

    /// Waits for a lock that guards only some of a folder's files, and has a file of its own at `path`.
    pub fn named(path: &Path) -> io::Result<Self> {
        let (folder, path) = (path.parent().unwrap_or(path).metadata()?, path.to_owned());
        // In a folder like /tmp, any user can put a file in the way, and hold its lock.
        let is_shared = Mode::from_raw_mode(folder.mode()).contains(Mode::SVTX);
        let is_private =
            |it: &Metadata| it.uid() == rustix::process::geteuid().as_raw() && it.mode() & 0o077 == 0;
        let flags = OFlags::CREATE | OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        loop {
            let file = rustix::fs::open(&path, flags, Mode::RUSR | Mode::WUSR).map(File::from);
            let found = file.as_ref().map_or_else(|_| path.symlink_metadata(), File::metadata);
            if is_shared && !found.as_ref().is_ok_and(is_private) {
                tracing::warn!("{} is not ours, so the folder is changed without a lock", path.display());
                return Ok(Self { _file: None, path: None });
            }
            let (file, found) = (file?, found?);
            // The folder's owner may have put one of root's other files under this name, so that we would `chown` it.
            if !is_shared && found.is_file() && found.len() == 0 && found.nlink() == 1 {
                // The folder's owner must be able to wait for root, and to take the lock after root has crashed.
                let _ = std::os::unix::fs::fchown(&file, Some(folder.uid()), None);
            }
            file.lock()?;
            // The holder that we have waited for has removed its file, and another may be there by now.
            if path.symlink_metadata().is_ok_and(|now| now.ino() == found.ino()) {
                return Ok(Self { _file: Some(file), path: Some(path) });
            }
        }
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            let _ = fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_file_under_the_locks_name_is_not_given_to_the_folders_owner() {
        let folder = tempfile::tempdir().unwrap();
        let secret = folder.path().join("secret");
        fs::write(&secret, "key")
            .and_then(|()| fs::hard_link(&secret, folder.path().join(FILE_NAME)))
            .unwrap();
        std::os::unix::fs::chown(&folder, Some(4321), None).expect("CANNOT RUN: this test needs root");
        drop(FolderLock::around(&secret).unwrap());
        assert_eq!(secret.metadata().unwrap().uid(), 0);
    }

    #[test]
    fn holders_take_turns_and_leave_no_file() {
        let folder = tempfile::tempdir().unwrap();
        let counter = folder.path().join("counter");
        fs::write(&counter, "0").unwrap();
        let count = || {
            let _lock = FolderLock::around(&counter).unwrap();
            let before: u32 = fs::read_to_string(&counter).unwrap().parse().unwrap();
            fs::write(&counter, (before + 1).to_string()).unwrap();
        };
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| (0..50).for_each(|_| count()))));
        assert_eq!(fs::read_to_string(&counter).unwrap(), "200");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}
