//! The name of a link, which also names its files.

use std::fmt;
use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

pub const RUN_FOLDER: &str = "/var/run/wireguard";

/// A name that wg-quick allows, which makes it safe in a path, a command and a firewall rule.
#[derive(Clone, Debug, PartialEq)]
pub struct LinkName(String);

impl LinkName {
    pub fn of_file(path: &Path) -> Result<Self> {
        let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".conf"));
        let name = stem.context("it does not end in .conf").and_then(str::parse);
        name.with_context(|| {
            format!("the file {} must be called NAME.conf, as NAME names the link", path.display())
        })
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn socket_path(&self) -> PathBuf {
        format!("{RUN_FOLDER}/{self}.sock").into()
    }

    /// Connects to the link's control socket. `None` if no one listens.
    pub fn connect(&self) -> Result<Option<UnixStream>> {
        let path = self.socket_path();
        match UnixStream::connect(&path) {
            Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => Ok(None),
            stream => {
                stream.map(Some).with_context(|| format!("cannot open {}; only root may", path.display()))
            }
        }
    }

    pub fn lock_path(&self) -> PathBuf {
        format!("{RUN_FOLDER}/{self}.lock").into()
    }

    pub fn audit_gap_path(&self) -> PathBuf {
        format!("{RUN_FOLDER}/{self}.audit-gap").into()
    }

    pub fn journal_path(&self) -> PathBuf {
        format!("{RUN_FOLDER}/{self}.journal").into()
    }
}

impl FromStr for LinkName {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_safe = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_=+.-".contains(&byte));
        ensure!(
            is_safe && (1..=15).contains(&text.len()) && !matches!(text, "." | ".."),
            "a link's name has 1 to 15 characters, which are letters, digits or any of _ = + . -"
        );
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for LinkName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}
