//! Replaces a file that may hold keys: whole or not at all, and with mode 0600.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use zeroize::Zeroizing;

const PRIVATE: u32 = 0o600;

/// Whether the file is mounted by itself, as in a container. It cannot be renamed, and its folder may be read-only.
pub fn is_mount_point(path: &Path) -> bool {
    let about = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::empty());
    about.is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// It follows a symbolic link, and keeps the owner. It is atomic unless the file is a mount point.
pub fn replace_file(path: &Path, text: &[u8]) -> Result<()> {
    let replace = || {
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        if is_mount_point(&path) { overwrite(&path, text) } else { rename_over(&path, text) }
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

fn rename_over(path: &Path, text: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let mut file =
        tempfile::Builder::new().permissions(Permissions::from_mode(PRIVATE)).tempfile_in(folder)?;
    if let Ok(old) = path.metadata() {
        // Only root may give a file away; anyone else who may replace it becomes its owner.
        let _ = std::os::unix::fs::fchown(&file, Some(old.uid()), Some(old.gid()));
    }
    file.write_all(text)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(folder)?.sync_all()
}

fn overwrite(path: &Path, text: &[u8]) -> io::Result<()> {
    let (mut file, mut old) =
        (File::options().read(true).write(true).open(path)?, Zeroizing::new(Vec::new()));
    file.read_to_end(&mut old)?;
    match file.set_permissions(Permissions::from_mode(PRIVATE)) {
        // A user who may write another's file may not change its mode.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
        outcome => outcome?,
    }
    let fill = |text: &[u8]| {
        file.write_all_at(text, 0)?;
        file.set_len(text.len() as u64)?;
        file.sync_all()
    };
    // The old text still fits on a full disk, as its blocks have not been given up.
    fill(text).inspect_err(|_| drop(fill(&old)))
}
