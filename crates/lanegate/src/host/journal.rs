//! The list of what a gateway has put on the host that would outlive it.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::link;
use super::plan::Item;
use super::predecessor::Process;
use crate::config::edit::write_atomically;
use crate::link_name::LinkName;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Journal {
    version: u32,
    /// The items are in this network namespace.
    namespace: Option<u64>,
    pub file: Option<String>,
    pub turned_on_valid_marks: bool,
    /// As in a restart. Otherwise the gateway has crashed.
    #[serde(default)]
    pub ran_down_hooks: bool,
    pub items: Vec<Item>,
    #[serde(default)]
    pub processes: Vec<Process>,
}

impl Journal {
    pub fn new(
        file: &Path,
        turned_on_valid_marks: bool,
        ran_down_hooks: bool,
        items: Vec<Item>,
        processes: Vec<Process>,
    ) -> Self {
        let (namespace, file) = (link::own_namespace(), file.to_str().map(str::to_owned));
        Self { version: VERSION, namespace, file, turned_on_valid_marks, ran_down_hooks, items, processes }
    }

    /// One of another network namespace says nothing about ours, and is removed.
    pub fn read(name: &LinkName) -> Result<Option<Self>> {
        let path = name.journal_path();
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let journal =
            serde_json::from_slice::<Self>(&bytes).ok().filter(|journal| journal.version == VERSION);
        let journal = journal.with_context(|| {
            format!(
                "{} is damaged or from a newer Lanegate; remove what it lists from the host, then the file",
                path.display()
            )
        })?;
        if journal.namespace == link::own_namespace() {
            Ok(Some(journal))
        } else {
            Self::remove(name).map(|()| None)
        }
    }

    pub fn write(&self, name: &LinkName) -> Result<()> {
        write_atomically(&name.journal_path(), &serde_json::to_vec(self)?)
    }

    pub fn remove(name: &LinkName) -> Result<()> {
        let path = name.journal_path();
        Ok(fs::remove_file(&path).or_else(|error| if path.exists() { Err(error) } else { Ok(()) })?)
    }
}
