//! The audit log's file, which logrotate may rename, delete or truncate at any time.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Access, OFlags};

pub struct LogFile {
    pub path: PathBuf,
    file: Option<File>,
}

/// Why the file could not be written, as far as that can be told without making it.
pub fn obstacle(path: &Path) -> Option<String> {
    let nearest = path.ancestors().find(|it| it.exists())?;
    let fault = match rustix::fs::access(nearest, Access::WRITE_OK) {
        Err(error) => error.to_string(),
        Ok(()) if path.is_dir() => "it is a folder".into(),
        Ok(()) if nearest != path && !nearest.is_dir() => format!("{} is no folder", nearest.display()),
        Ok(()) => return None,
    };
    Some(format!("cannot write the AuditLog {}: {fault}; choose another path", path.display()))
}

impl LogFile {
    /// The file is opened when it is first written.
    pub fn at(path: &Path) -> Self {
        Self { path: path.to_owned(), file: None }
    }

    pub fn open(path: &Path) -> Result<Self> {
        let mut this = Self::at(path);
        this.current().with_context(|| format!("cannot open the AuditLog {}", path.display()))?;
        Ok(this)
    }

    /// The file that the path names now.
    fn current(&mut self) -> io::Result<&File> {
        let identity = |about: io::Result<std::fs::Metadata>| about.ok().map(|it| (it.dev(), it.ino()));
        if let Some(file) =
            self.file.take_if(|file| identity(file.metadata()) == identity(self.path.metadata()))
        {
            return Ok(self.file.insert(file));
        }
        self.file = None;
        DirBuilder::new().recursive(true).mode(0o700).create(self.path.parent().unwrap_or(&self.path))?;
        // Opening a named pipe must fail if it has no reader, and writing to it must wait for a slow one.
        let nonblocking = OFlags::NONBLOCK.bits() as i32;
        let file = File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(nonblocking)
            .open(&self.path)?;
        rustix::fs::fcntl_setfl(&file, OFlags::APPEND)?;
        Ok(self.file.insert(file))
    }

    /// Removes from `lines` what it has written. After an error, the file still ends with a whole line.
    pub fn append(&mut self, lines: &mut &[u8]) -> io::Result<()> {
        let (mut file, all) = (self.current()?, *lines);
        while !lines.is_empty() {
            let error = match file.write(lines) {
                Ok(0) => ErrorKind::WriteZero.into(),
                Ok(len) => {
                    *lines = &lines[len..];
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => error,
            };
            let written = &all[..all.len() - lines.len()];
            let partial = written.iter().rev().take_while(|byte| **byte != b'\n').count();
            if partial > 0 {
                let _ = file.metadata().and_then(|it| file.set_len(it.len().saturating_sub(partial as u64)));
                *lines = &all[written.len() - partial..];
            }
            return Err(error);
        }
        Ok(())
    }
}
