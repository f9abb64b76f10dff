//! The crash journal: a file that lists what a gateway has put on the host, for clean-up after a crash.

use std::{fs, io};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::link;
use super::netlink::RuleInfo;
use super::plan::Item;
use super::predecessor::Process;
use crate::link_name::LinkName;
use crate::replace_file::replace_file;

const VERSION: u32 = 1;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Journal {
    pub version: u32,
    /// The items are in this network namespace.
    pub namespace: Option<u64>,
    pub file: Option<String>,
    pub turned_on_valid_marks: bool,
    /// A restart sets this. A journal that is left behind without it means that the gateway has crashed.
    #[serde(default)]
    pub ran_down_hooks: bool,
    pub items: Vec<Item>,
    /// The supervisor and the packet process, whose end the next start must wait for.
    #[serde(default)]
    pub processes: Vec<Process>,
    /// The routing rules among `items`, with the priorities that the kernel has given them.
    #[serde(default)]
    pub rules: Vec<RuleInfo>,
    /// The routing rules that hooks have added into our table. They are removed once the down hooks have run.
    #[serde(default)]
    pub hook_rules: Vec<RuleInfo>,
}

impl Journal {
    /// A journal from another network namespace says nothing about ours, and is removed.
    pub fn read(name: &LinkName) -> Result<Option<Self>> {
        let path = name.journal_path();
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let journal = serde_json::from_slice::<Self>(&bytes).ok().filter(|it| it.version == VERSION);
        let advice = "remove what it lists from the host, then the file";
        let damaged = || format!("{} is damaged or from a newer Lanegate; {advice}", path.display());
        let journal = journal.with_context(damaged)?;
        if journal.namespace == link::own_namespace() {
            Ok(Some(journal))
        } else {
            Self::remove(name).map(|()| None)
        }
    }

    pub fn write(&self, name: &LinkName, items: Vec<Item>) -> Result<()> {
        let journal = Self { version: VERSION, namespace: link::own_namespace(), items, ..self.clone() };
        replace_file(&name.journal_path(), &serde_json::to_vec(&journal)?)
    }

    pub fn remove(name: &LinkName) -> Result<()> {
        let path = name.journal_path();
        Ok(fs::remove_file(&path).or_else(|error| if path.exists() { Err(error) } else { Ok(()) })?)
    }
}
